"""An analyst's tasks in a browser, against a daemon, a cluster's console and the report of one log."""

import csv
import ipaddress
import itertools
import json
import re
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select

from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.cluster.support import Cluster, Server, wait_until_joined
from tests.support import (
    Daemon,
    append_text,
    format_log_line,
    format_port_scan_log,
    parse_json_lines,
    run_cli,
    wait_until,
    wait_until_equal,
)
from tests.web.browser import LAPTOP_VIEWPORT, PHONE_VIEWPORT
from tests.web.investigation import (
    CONFIG,
    DAY,
    END_SECONDS,
    GROUP_MEMBERS,
    GROUP_PREFIX,
    INCIDENT_COUNT,
    IPV6_SCANNER,
    NIGHT_SCANNERS,
    REPEAT_SCANNER,
    SSH_SCANNER,
    VICTIM,
    WITHDRAWN_SOURCE,
    format_investigation_log,
)

ROW_ADDRESSES = ".subject .address"
FIRST_DAY_END = datetime.fromtimestamp(BASE_TIME_SECONDS + DAY, UTC).isoformat()
SEARCHES = [
    ({"q": "22/tcp"}, {SSH_SCANNER, "198.51.100.8"}),
    ({"q": "5622/TCP"}, {NIGHT_SCANNERS[1]}),
    ({"q": "22/udp"}, set()),
    ({"q": f"[{IPV6_SCANNER}]:40000"}, {IPV6_SCANNER}),
    ({"q": "100.64.0.0/24"}, set()),
    ({"q": "100.64.2.0/23"}, {GROUP_PREFIX}),
    ({"q": "100.64.1[.]2"}, {GROUP_PREFIX}),
    ({"q": "10.9.0.33"}, {REPEAT_SCANNER}),
    ({"q": f"target:{VICTIM}"}, {"198.51.100.8"}),
    ({"q": f"source:{VICTIM}"}, {VICTIM}),
    ({"q": "192.0.2.10:7001/tcp"}, {REPEAT_SCANNER}),
    ({"until": FIRST_DAY_END}, {REPEAT_SCANNER}),
    ({"since": FIRST_DAY_END, "q": "7001/tcp"}, set()),
    ({"status": "withdrawn"}, {WITHDRAWN_SOURCE}),
    ({"severity": "high", "class": "port_scan", "sort": "-last_seen"}, set(NIGHT_SCANNERS)),
]


def wait_until_loaded(daemon):
    wait_until_equal(lambda: len(daemon.get("/api/incidents")), INCIDENT_COUNT)
    wait_until_equal(
        lambda: [row["source"] for row in daemon.get("/api/incidents?status=open")], [GROUP_PREFIX]
    )


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    directory = tmp_path_factory.mktemp("investigation")
    log = directory / "ufw.log"
    log.write_text(format_investigation_log())
    with Daemon(directory, "--follow", log, config=CONFIG) as daemon:
        daemon.url = f"http://{daemon.address}"
        daemon.followed_log = log
        wait_until_loaded(daemon)
        daemon.initial_incidents = daemon.get("/api/incidents")
        yield daemon


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    (directory / "ufw.log").write_text(format_investigation_log())
    (directory / "cisa.toml").write_text(CONFIG)
    result = run_cli(
        "analyze", directory / "ufw.log", "--html", directory / "r.html", "--config", directory / "cisa.toml"
    )
    assert result.returncode == 0, result.stderr
    return (directory / "r.html").as_uri()


@pytest.fixture(scope="module")
def signed_in_browser(chromium, console):
    chromium.sign_in(console)
    return chromium


@pytest.fixture
def browser(signed_in_browser, console):
    signed_in_browser.set_viewport(*LAPTOP_VIEWPORT)
    signed_in_browser.drain_errors()
    yield signed_in_browser
    signed_in_browser.get("about:blank")
    signed_in_browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {})
    for incident_id in get_acknowledged_ids(console):
        console.send_request(f"/api/incidents/{incident_id}/acknowledge", "DELETE")


def get_acknowledged_ids(daemon):
    return [incident["id"] for incident in daemon.get("/api/incidents?status=acknowledged")]


def get_row_ids(browser):
    script = """
        return [...document.querySelectorAll("tr[data-key]")]
            .filter(row => row.checkVisibility())
            .map(row => row.dataset.key)
    """
    return browser.execute_script(script)


def get_page_text(browser):
    return browser.get_texts("main")[0]


def find_incident(daemon, **query):
    [incident] = daemon.get(f"/api/incidents?{urlencode(query)}")
    return incident


def check_overview(browser):
    assert browser.get_texts(ROW_ADDRESSES)[:2] == list(reversed(NIGHT_SCANNERS))
    assert browser.get_texts("#queue .status")[:2] == ["Closed", "Closed"]
    assert browser.get_texts(".tile.high b") == ["2"]
    assert browser.get_texts("#queue .count") == [f"5 of {INCIDENT_COUNT - 1}"]


def check_incident_pages(browser, list_url):
    """Check that each of one source's two incidents has a page with its own evidence."""
    for row_index, (own_text, other_text) in enumerate(itertools.permutations(["445/tcp", "7000-7039/tcp"])):
        browser.get(f"{list_url}?q={REPEAT_SCANNER}&sort=last_seen")
        wait_until(lambda: len(get_row_ids(browser)) == 2)
        browser.click_visible(".subject a", row_index)
        [coverage] = wait_until(lambda: browser.get_texts(".coverage"))
        assert own_text in coverage
        assert other_text not in coverage
        assert browser.get_texts(".heading .class") == [("IP scan", "Port scan")[row_index]]
        assert len(get_row_ids(browser)) == 1


def check_member_page(browser):
    wait_until_equal(lambda: browser.get_texts(".heading a.class"), ["Member of a distributed scan"])
    browser.click_link("Member of a distributed scan")
    wait_until_equal(lambda: browser.get_texts("h1"), [GROUP_PREFIX])
    assert browser.get_texts(".list a") == list(GROUP_MEMBERS)


def test_closed_incidents_lead_the_overview_until_acknowledged(console, report_url, browser):
    for url in (console.url, report_url):
        browser.get(url)
        check_overview(browser)


@pytest.mark.parametrize(("query", "expected_sources"), SEARCHES)
def test_a_search_has_one_meaning(console, report_url, browser, query, expected_sources):
    incidents = console.get(f"/api/incidents?{urlencode(query)}")
    assert {incident["source"] for incident in incidents} == expected_sources
    for url in (f"{console.url}/incidents", f"{report_url}#incidents"):
        browser.get(f"{url}?{urlencode(query)}")
        assert browser.get_texts(ROW_ADDRESSES) == [incident["source"] for incident in incidents], url


def test_the_report_and_the_api_agree_on_generated_terms(console, report_url, browser):
    addresses = ("10.9.0.33", "203.0.113.22", "100.64.2.1", "2001:db8::5")
    terms = [
        f"{address}/{length}"
        for address in addresses
        for length in range(0, ipaddress.ip_address(address).max_prefixlen + 2, 3)
    ]
    terms += ["2001:DB8:0::5", "10.9.0.033", "65536/tcp", "10.9.0.33/icmp", "source:", "::", "10.9.", "scan"]
    browser.get(report_url)
    script = "return arguments[0].map(q => findIncidents(new URLSearchParams({q})).length)"
    expected_counts = [len(console.get(f"/api/incidents?{urlencode({'q': term})}")) for term in terms]
    assert dict(zip(terms, browser.execute_script(script, terms), strict=True)) == dict(
        zip(terms, expected_counts, strict=True)
    )


def test_the_command_searches_like_the_api(console):
    arguments = ("incidents", "--listen", console.address)
    result = run_cli(*arguments, "22/tcp", "--since", FIRST_DAY_END, "--json")
    assert parse_json_lines(result.stdout) == console.get("/api/incidents?q=22/tcp")
    result = run_cli(*arguments, "--severity", "high", "--limit", 1)
    assert result.stdout.splitlines()[1].split()[1:5] == ["high", "closed", NIGHT_SCANNERS[1], "port_scan"]
    assert "More than 1" in result.stderr
    result = run_cli(*arguments, "--until", "yesterday")
    assert result.returncode != 0
    assert "until: must be a time" in result.stderr


def test_each_incident_has_its_own_page(console, report_url, browser):
    check_incident_pages(browser, f"{console.url}/incidents")
    check_incident_pages(browser, f"{report_url}#incidents")


def test_a_member_opens_the_incident_of_its_group(console, report_url, browser):
    assert console.get_verdict(GROUP_MEMBERS[0])["group"] == GROUP_PREFIX
    browser.get(f"{console.url}/sources/{GROUP_MEMBERS[0]}")
    check_member_page(browser)
    browser.get(f"{report_url}#incidents?q={GROUP_MEMBERS[0]}")
    assert browser.get_texts(ROW_ADDRESSES) == [GROUP_PREFIX]


def test_progressions_and_withdrawals_are_shown(console, browser):
    browser.get(f"{console.url}/incidents/{find_incident(console, **{'class': 'beacon'})['id']}")
    assert browser.get_texts(".steps .class") == ["Brute force", "Beacon"]
    browser.get(f"{console.url}/incidents/{find_incident(console, status='withdrawn')['id']}")
    assert "Withdrawn. It is a reputation service." in get_page_text(browser)
    assert browser.get_texts(".reason") == ["Long names."]
    assert browser.get_texts("main button[data-incidents]") == []


def test_a_failing_plugin_is_shown_as_failing(console, browser):
    browser.get(f"{console.url}/algorithms")
    wait_until_equal(lambda: browser.get_texts("#algorithm-always_failing .badge"), ["Failing"])
    assert browser.get_texts("#algorithm-always_failing h2") == ["Always failing"]
    assert "the feed is unreachable" in get_page_text(browser)
    assert "The attempts in its log" in get_page_text(browser)
    counts = [str(count) for count in console.get("/api/status")["sources_by_class"].values()]
    assert browser.get_texts("#algorithm-rules td.number") == counts


def test_the_overview_shows_each_senders_clock(console, browser):
    browser.get(console.url)
    assert re.fullmatch(
        r"gate\s.*ufw\.log\s.* behind\s\d+", browser.get_texts("#senders tbody tr")[0], re.DOTALL
    )


def test_a_double_click_acknowledges_one_incident(console, browser):
    browser.get(console.url)
    first_id = get_row_ids(browser)[0]
    clicks = ActionChains(browser).move_to_element(browser.query_selector("tbody button")).click()
    clicks.pause(0.25).click().perform()
    wait_until(lambda: first_id not in get_row_ids(browser))
    wait_until(lambda: browser.get_texts("#message span") == ["Acknowledged 1 incident."])
    assert get_acknowledged_ids(console) == [first_id]


def test_a_click_on_a_row_that_has_just_moved_does_nothing(console, browser):
    browser.get(console.url)
    first_id, second_id, *_ = get_row_ids(browser)
    second_row = browser.query_selector(f'[data-key="{second_id}"]')
    browser.execute_script("performance.now = () => 0")  # no time passes between the update and the click
    console.send_request(f"/api/incidents/{first_id}/acknowledge", "POST")
    browser.execute_script("return refreshPage({ force: true })")
    wait_until(lambda: get_row_ids(browser)[0] == second_id)
    assert second_row.get_attribute("data-key") == second_id
    browser.query_selector("tbody button").click()
    assert "nothing was done" in browser.get_texts("#message")[0]
    assert get_acknowledged_ids(console) == [first_id]


def test_a_bulk_acknowledgement_can_be_undone(console, browser):
    earlier_id = find_incident(console, q=NIGHT_SCANNERS[0])["id"]
    console.send_request(f"/api/incidents/{earlier_id}/acknowledge", "POST")
    browser.get(f"{console.url}/incidents?class=port_scan")
    browser.query_selector("#acknowledge-all").click()
    wait_until(lambda: browser.get_texts("#message button"))
    assert set(get_acknowledged_ids(console)) == set(get_row_ids(browser))
    browser.query_selector("#message button").click()
    wait_until_equal(lambda: get_acknowledged_ids(console), [earlier_id])


def test_the_keyboard_focus_survives_updates_and_filters(console, browser):
    browser.get(console.url)
    second_id = get_row_ids(browser)[1]
    browser.query_selector("tbody button").send_keys("\n")
    get_focused_key = "return document.activeElement.closest('tr')?.dataset.key"
    wait_until_equal(lambda: browser.execute_script(get_focused_key), second_id)
    browser.get(f"{console.url}/incidents")
    browser.query_selector("[name=severity]").send_keys("H")
    wait_until(lambda: "severity=high" in browser.current_url)
    wait_until_equal(lambda: browser.execute_script("return document.activeElement.name"), "severity")


def test_selecting_text_pauses_updates(console, browser):
    browser.get(console.url)
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('h1'))")
    wait_until_equal(lambda: browser.get_texts("#connection-status"), ["Paused"])
    browser.execute_script("getSelection().empty()")
    wait_until_equal(lambda: browser.get_texts("#connection-status"), ["Live"])


def test_back_restores_controls_that_match_the_list(console, report_url, browser):
    for url in (f"{console.url}/incidents", f"{report_url}#incidents"):
        browser.get(url)
        Select(browser.query_selector("[name=severity]")).select_by_value("high")
        wait_until(lambda: len(get_row_ids(browser)) == 2)
        browser.back()
        wait_until(lambda: len(get_row_ids(browser)) == INCIDENT_COUNT)
        wait_until_equal(lambda: browser.query_selector("[name=severity]").get_property("value"), "")


def test_the_report_keeps_its_search_and_scroll_position(report_url, browser):
    browser.get(f"{report_url}#incidents")
    browser.query_selector("[name=q]").send_keys("port_scan")
    row_ids = get_row_ids(browser)
    link = browser.query_selector("#incidents tr:last-child .subject a")
    scroll_y = browser.execute_script("arguments[0].scrollIntoView(); return scrollY", link)
    link.click()
    wait_until(lambda: browser.get_texts(".coverage"))
    browser.back()
    wait_until_equal(lambda: get_row_ids(browser), row_ids)
    assert browser.query_selector("[name=q]").get_property("value") == "port_scan"
    assert browser.execute_script("return scrollY") == scroll_y > 0


def test_the_report_exports_the_matches(report_url, browser, tmp_path):
    browser.get(f"{report_url}#incidents?q=22/tcp")
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    for suffix, decode in (("csv", lambda text: csv.DictReader(text.splitlines())), ("json", json.loads)):
        browser.click_link(f"Export {suffix.upper()}")
        path = tmp_path / f"incidents.{suffix}"
        text = wait_until(lambda path=path: path.exists() and path.read_text("utf-8-sig"))
        assert [row["id"] for row in decode(text)] == get_row_ids(browser)
    assert len(get_row_ids(browser)) == 2


def test_the_report_prints_its_bars_and_patterns_failures(report_url, browser):
    browser.get(f"{report_url}#source-{SSH_SCANNER}")
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    bar = browser.query_selector(f'[id="source-{SSH_SCANNER}"] .track .state-failed')
    assert bar.value_of_css_property("print-color-adjust") == "exact"
    assert "repeating-linear-gradient" in bar.value_of_css_property("background-image")


def test_the_report_agrees_with_the_daemon(console, report_url, browser):
    browser.get(report_url)
    entries = browser.execute_script("return Object.values(searchData.incidents).map(entry => entry.json)")
    fields = ("source", "class", "severity", "status", "first_seen", "last_seen")
    reported, stored = (
        sorted([incident[field] for field in fields] for incident in incidents)
        for incidents in (map(json.loads, entries), console.initial_incidents)
    )
    assert reported == stored


def test_every_page_fits_a_phone_and_links_every_address(console, report_url, browser):
    incident_ids = [
        find_incident(console, **query)["id"] for query in ({"class": "beacon"}, {"q": "800/tcp"})
    ]
    paths = [
        "",
        "incidents",
        "sources",
        "clusters",
        "algorithms",
        "exposed",
        "connections",
        "targets/10.9.0.33",
    ]
    paths += [f"sources/{IPV6_SCANNER}", *(f"incidents/{incident_id}" for incident_id in incident_ids)]
    urls = [f"{console.url}/{path}" for path in paths]
    urls += [f"{report_url}#{view}" for view in ("overview", "incidents", "sources", f"source-{SSH_SCANNER}")]
    find_unlinked_text = """
        const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
        const texts = [];
        while (walker.nextNode()) {
            if (!walker.currentNode.parentElement.closest("a, h1")) texts.push(walker.currentNode.data);
        }
        return texts.join(" ");
    """
    browser.set_viewport(*PHONE_VIEWPORT)
    dark_mode = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark_mode)
    for url in urls:
        browser.get(url)
        assert browser.get_horizontal_overflow() == 0, url
        assert (
            re.findall(r"\d+\.\d+\.\d+\.\d+|2001:db8\S*", browser.execute_script(find_unlinked_text)) == []
        ), url
        assert browser.drain_errors() == [], url


def test_a_cluster_console_has_the_same_pages(browser, tmp_path):
    log = tmp_path / "ufw.log"
    log.write_text(format_investigation_log())
    with Server(tmp_path) as server, Cluster(tmp_path, server, CONFIG) as cluster:
        roles = [cluster.launch_role("console", "console"), cluster.launch_role("worker", "worker")]
        console, _ = wait_until_joined(*roles)
        cluster.start_role("sensor", "sensor", "--follow", log)
        wait_until_loaded(console)
        url = f"http://{console.address}"
        browser.sign_in(console)
        check_overview(browser)
        check_incident_pages(browser, f"{url}/incidents")
        browser.get(f"{url}/incidents?q=22/tcp")
        assert set(browser.get_texts(ROW_ADDRESSES)) == SEARCHES[0][1]
        browser.get(f"{url}/sources/{GROUP_MEMBERS[0]}")
        check_member_page(browser)
        browser.get(f"{url}/algorithms")
        wait_until_equal(lambda: browser.get_texts("#algorithm-always_failing .badge"), ["Failing"])


def test_an_acknowledged_incident_returns_when_its_source_scans_again(console, browser):
    """This test extends the log, so it is the last."""
    incident_id = find_incident(console, q=NIGHT_SCANNERS[0])["id"]
    browser.get(f"{console.url}/incidents/{incident_id}")
    browser.query_selector(".heading button[data-incidents]").click()
    wait_until_equal(lambda: get_acknowledged_ids(console), [incident_id])
    browser.get(console.url)
    assert incident_id not in get_row_ids(browser)
    text = format_port_scan_log(NIGHT_SCANNERS[0], range(2900, 2940), END_SECONDS + 60)
    append_text(
        console.followed_log, text + format_log_line(END_SECONDS + 90, "192.0.2.200", "192.0.2.10", 80)
    )
    wait_until(lambda: get_row_ids(browser)[0] == incident_id)
    wait_until(lambda: sum(alert["cisa"]["id"] == incident_id for alert in console.read_alerts()) == 2)
