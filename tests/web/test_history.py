"""The history's API and pages, on a daemon and on a cluster's console, which get the same log."""

import csv
import json
from contextlib import ExitStack

import pytest

from cisa.history.reader import read_records
from tests.cluster.support import Cluster, Server, wait_until_joined
from tests.support import Daemon, append_text, format_log_line, wait_until, wait_until_equal
from tests.web.browser import LAPTOP_VIEWPORT, PHONE_VIEWPORT
from tests.web.scenario import HTML_PAYLOAD

SCANNER = "203.0.113.9"
CLIENT = "10.0.9.1"
SERVER = "10.0.0.3"
HOST_COUNT = 240
OPEN_HOSTS = [f"10.0.0.{index}" for index in range(3, HOST_COUNT + 1, 3)]
GROUP_MEMBERS = [f"198.51.100.{index}" for index in range(64, 96)]
PORTS_PER_MEMBER = 4
CONNECTION_COUNT = HOST_COUNT + 2 + len(GROUP_MEMBERS) * PORTS_PER_MEMBER


def format_answered(seconds, src, dst, port):
    options = {"prefix": "[UFW ALLOW]"}
    request = format_log_line(seconds, src, dst, port, **options)
    return request + format_log_line(seconds + 0.001, dst, src, 40000, sport=port, flags="ACK SYN", **options)


def format_log():
    lines = [format_answered(0, CLIENT, SERVER, 443), format_answered(1, "2001:db8::5", "fd00::3", 443)]
    for index in range(1, HOST_COUNT + 1):
        host = f"10.0.0.{index}"
        format_line = format_answered if host in OPEN_HOSTS else format_log_line
        lines.append(format_line(10 + index, SCANNER, host, 22))
    for index, member in enumerate(GROUP_MEMBERS * PORTS_PER_MEMBER):
        lines.append(format_log_line(300 + index, member, "10.0.1.1", 1000 + index))
    return "".join(lines)


def get_stored_count(console):
    return console.get("/api/status")["history"]["connections"]


@pytest.fixture(scope="module", params=["daemon", "cluster"])
def console(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    log = directory / "ufw.log"
    log.write_text(format_log())
    with ExitStack() as stack:
        if request.param == "daemon":
            console = stack.enter_context(Daemon(directory, "--replay", log))
        else:
            cluster = stack.enter_context(Cluster(directory, stack.enter_context(Server(directory))))
            console, *_ = wait_until_joined(
                cluster.launch_role("console", "console"),
                cluster.launch_role("worker", "worker"),
                cluster.launch_role("sensor", "sensor", "--replay", log),
            )
        console.url = f"http://{console.address}"
        wait_until_equal(lambda: get_stored_count(console), CONNECTION_COUNT)
        wait_until_equal(lambda: len(console.get("/api/exposed")), len(OPEN_HOSTS))
        yield console


@pytest.fixture
def browser(chromium, console):
    chromium.sign_in(console)
    chromium.set_viewport(*LAPTOP_VIEWPORT)
    chromium.drain_errors()
    return chromium


def click_next(browser, section):
    previous_texts = browser.get_texts(f"{section} .heading .muted")
    browser.query_selector(f"{section} .controls a:last-child").click()
    wait_until(lambda: browser.get_texts(f"{section} .heading .muted") not in (previous_texts, []))


def test_connections_are_filtered_paged_and_exported(console):
    path = f"/api/connections?src_ip={SCANNER}&dest_ip=10.0.0.0/28&dest_port=22"
    assert [row["dest_ip"] for row in console.get(f"{path}&offset=1&limit=2")] == ["10.0.0.14", "10.0.0.13"]
    rows = console.get(path)
    assert console.get(f"{path}&since={rows[3]['time']}&until={rows[2]['time']}") == rows[2:4]
    assert [row["outcome"] for row in console.get(f"{path}&outcome=accepted")] == ["accepted"] * 5
    assert [row["dest_ip"] for row in console.get("/api/connections?src_ip=2001:db8::/32")] == ["fd00::3"]
    assert json.loads(console.send_request(path.replace("?", ".json?"))[1]) == rows
    for _ in range(3):  # more than the limit of concurrent exports
        exported = list(csv.DictReader(console.send_request("/api/connections.csv")[1].splitlines()))
        assert len(exported) == CONNECTION_COUNT
    assert console.get_metric("cisa_history_connections") == CONNECTION_COUNT
    assert console.get_metric("cisa_history_connections_shed_total") == 0


def test_an_invalid_parameter_is_named(console):
    for query in ("src_ip=10.0.0", "dest_port=65536", "since=noon", "proto=x", "offset=100001", "source=1"):
        status, body = console.send_request(f"/api/connections?{query}")
        assert (status, json.loads(body)["error"].partition(":")[0]) == (400, query.partition("=")[0])


def test_a_target_lists_who_tried_it_and_what_answered_whom(console):
    target = console.get(f"/api/targets/{SERVER}")
    answers = {(row["service"], row["src_ip"]) for row in target["answers"]}
    assert answers == {("22/tcp", SCANNER), ("443/tcp", CLIENT)}
    prefix = console.get("/api/targets/10.0.0.0/24?limit=1")
    assert (prefix["source_count"], prefix["service_count"]) == (2, HOST_COUNT + 1)
    assert [(row["src_ip"], row["hosts"], row["failed"]) for row in prefix["sources"]] == [
        (SCANNER, 240, 160)
    ]
    assert console.get("/api/targets/10.7.7.7")["attempts"] == 0


def test_the_exposed_services_are_those_that_a_scanner_reached(console, browser):
    assert {(row["dest_ip"], row["service"], *row["scanners"]) for row in console.get("/api/exposed")} == {
        (host, "22/tcp", SCANNER) for host in OPEN_HOSTS
    }
    browser.click_link("Exposed")
    wait_until(lambda: browser.get_texts("#exposed .heading .muted") == ["1 to 50 of 80"])
    browser.click_link(SERVER)
    wait_until(lambda: browser.get_texts("#sources .key") == [CLIENT, SCANNER])
    assert browser.get_texts("#services .list") == [SCANNER, CLIENT]


def test_a_source_page_reaches_every_answered_target(console, browser):
    browser.get(f"{console.url}/sources/{SCANNER}")
    assert browser.get_texts("#hosts h2") == [f"Hosts that it tried {HOST_COUNT}"]
    hosts = browser.get_texts("#reached .key a")
    for _ in range(3):
        click_next(browser, "#reached")
        hosts += browser.get_texts("#reached .key a")
    assert hosts == OPEN_HOSTS


def test_a_group_page_lists_what_its_members_covered(console, browser):
    def find_group():
        incidents = console.get(f"/api/incidents?q={GROUP_MEMBERS[0]}")
        return next((row for row in incidents if row["features"].get("targets") == 128), None)

    group = wait_until(find_group)
    browser.get(f"{console.url}/incidents/{group['id']}?members_offset=30")
    assert browser.get_texts("#ports h2") == ["Ports that it tried 128"]
    assert browser.get_texts("#hosts .key") == ["10.0.1.1"]
    assert browser.get_texts("#members .address") == group["members"][30:]


def test_the_timeline_leads_to_a_list_that_can_be_filtered(console, browser):
    browser.get(f"{console.url}/sources/{SCANNER}")
    browser.query_selector(".histogram a:nth-of-type(2)").click()
    wait_until(lambda: len(browser.get_texts("#connections tbody tr")) == 5)
    browser.query_selector("[name=dest_ip]").send_keys("10.0.0.6\n")
    wait_until(lambda: len(browser.get_texts("#connections tbody tr")) == 1)
    export_url = browser.query_selector("a[download]").get_dom_attribute("href")
    [row] = csv.DictReader(console.send_request(export_url)[1].splitlines())
    assert (row["dest_ip"], row["outcome"]) == ("10.0.0.6", "accepted")


def test_the_pages_fit_a_phone_and_escape_text(console, browser):
    browser.set_viewport(*PHONE_VIEWPORT)
    for path in ("connections", "exposed", "targets/10.0.0.0/16", "sources/fd00::3", f"sources/{SCANNER}"):
        browser.get(f"{console.url}/{path}")
        assert browser.get_texts(".records"), path
        assert (browser.get_horizontal_overflow(), browser.drain_errors()) == (0, []), path
    browser.get(f"{console.url}/connections?since={HTML_PAYLOAD}")
    assert HTML_PAYLOAD in browser.get_texts("main")[0]
    assert browser.get_texts(".injected") == []


def test_the_history_survives_a_kill_and_can_be_switched_off(tmp_path):
    log = tmp_path / "ufw.log"
    log.touch()
    with Daemon(tmp_path, "--follow", log) as daemon:
        append_text(log, format_log())
        wait_until(lambda: list(daemon.state.glob("history/*.journal")))
        wait_until_equal(lambda: len(read_records(daemon.state)), CONNECTION_COUNT)
    with Daemon(tmp_path, "--follow", log) as daemon:
        wait_until_equal(lambda: get_stored_count(daemon), CONNECTION_COUNT)
    with Daemon(tmp_path, "--follow", log, config="history.enabled = false") as daemon:
        status, body = daemon.send_request("/api/connections")
        assert (status, "history is off" in body) == (404, True)
