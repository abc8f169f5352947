import csv
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from selenium.webdriver.support.select import Select

from tests.support import ENVIRONMENT, append_text, format_port_scan_log, run_cli, wait_until
from tests.web.browser import LAPTOP_VIEWPORT, PHONE_VIEWPORT
from tests.web.scenario import FORMULA_PAYLOAD, HTML_PAYLOAD

INTERNAL_SCANNER = "10.1.7.23"
GROUP_MEMBER = "198.51.100.70"
GROUP_PREFIX = "198.51.100.64/27"
ROW_ADDRESSES = ".subject .address"


@pytest.fixture
def browser(chromium, daemon):
    chromium.sign_in(daemon)
    chromium.get("about:blank")
    chromium.set_viewport(*LAPTOP_VIEWPORT)
    chromium.drain_errors()
    return chromium


def test_the_source_page_is_reached_from_the_overview_through_its_incident(daemon, browser):
    browser.get(daemon.url)
    browser.query_selector("a.tile.high").click()
    wait_until(lambda: set(browser.get_texts("main .badge")) == {"High"})
    browser.click_link(INTERNAL_SCANNER)
    wait_until(lambda: browser.get_texts("h1 a") == [INTERNAL_SCANNER])
    browser.click_link(INTERNAL_SCANNER)
    wait_until(lambda: browser.get_texts(".opinion"))
    page = browser.get_texts("main")[0]
    for expected_text in (
        "IP scan",
        "2025-06-15 15:40:00",
        "on 254 hosts",
        "445/tcp",
        "10.2.0.4",
        "Failed targets\n248",
    ):
        assert expected_text in page
    assert browser.get_texts(".opinion small")[0].startswith("rules")
    assert browser.get_texts(".timeline li")[0].startswith("IP scan by rules")


def test_every_page_fits_a_phone_loads_only_local_resources_and_escapes_text(daemon, browser):
    browser.set_viewport(*PHONE_VIEWPORT)
    page_texts = {}
    for path in ("", "incidents", "sources", "sources/203.0.113.50", "clusters", "algorithms"):
        browser.get(f"{daemon.url}/{path}")
        resource_urls = browser.execute_script(
            "return performance.getEntriesByType('resource').map(entry => entry.name)"
        )
        assert all(url.startswith(daemon.url) for url in resource_urls)
        assert browser.get_horizontal_overflow() == 0, path
        assert browser.drain_errors() == [], path
        assert browser.get_texts(".injected") == [], path
        page_texts[path] = browser.get_texts("main")[0]
    assert all(
        HTML_PAYLOAD in page_texts[path] for path in ("", "incidents", "sources", "sources/203.0.113.50")
    )
    assert "Busiest ports" in page_texts["algorithms"]


def test_the_search_text_is_escaped(daemon, browser):
    browser.get(f"{daemon.url}/incidents?q={HTML_PAYLOAD}")
    assert browser.query_selector("main [name=q]").get_property("value") == HTML_PAYLOAD
    assert browser.get_texts(".injected") == []


def test_incidents_can_be_searched_and_sorted(daemon, browser):
    browser.get(f"{daemon.url}/incidents")
    browser.query_selector("main [name=q]").send_keys("203.0.113.0/27\n")
    wait_until(lambda: browser.get_texts(ROW_ADDRESSES) == ["203.0.113.10", "203.0.113.30", "203.0.113.20"])
    assert "Suppressed: uptime monitor" in browser.get_texts("tbody tr")[-1]
    Select(browser.query_selector("[name=sort]")).select_by_visible_text("By address")
    wait_until(lambda: browser.get_texts(ROW_ADDRESSES) == ["203.0.113.10", "203.0.113.20", "203.0.113.30"])


def test_the_csv_export_has_the_listed_incidents_and_escapes_formulas(daemon, browser, tmp_path):
    browser.get(f"{daemon.url}/incidents?q=203.0.113.0/27&sort=source")
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)}
    )
    browser.click_link("Export CSV")
    csv_path = tmp_path / "incidents.csv"
    text = wait_until(lambda: csv_path.exists() and csv_path.read_text("utf-8-sig"))
    rows = [(row["source"], row["owner"]) for row in csv.DictReader(text.splitlines())]
    assert len(rows) == 3
    assert rows == [(source, f"'{FORMULA_PAYLOAD}") for source in browser.get_texts(ROW_ADDRESSES)]


def test_an_incident_can_be_acknowledged_and_unacknowledged(daemon, browser):
    browser.get(f"{daemon.url}/incidents?q=203.0.113.0/27&sort=source")
    for label, expected_sources in (("Acknowledge", ["203.0.113.10"]), ("Undo", [])):
        wait_until(lambda label=label: browser.get_texts("tbody button")[0] == label)
        browser.query_selector("tbody button").send_keys("\n")
        wait_until(lambda label=label: browser.get_texts("tbody button")[0] != label)
        incidents = daemon.get("/api/incidents?status=acknowledged")
        assert [incident["source"] for incident in incidents] == expected_sources


def test_a_page_updates_itself_and_preserves_form_input(daemon, browser):
    browser.get(f"{daemon.url}/incidents?q=192.0.2.77")
    browser.query_selector("main [name=q]").send_keys(" unfinished")
    append_text(daemon.followed_log, format_port_scan_log("192.0.2.77", range(1, 30), start=70_000))
    wait_until(lambda: browser.get_texts(ROW_ADDRESSES) == ["192.0.2.77"])
    assert "unfinished" in browser.query_selector("main [name=q]").get_property("value")


def test_clusters_have_profiles_and_link_to_their_outliers(daemon, browser):
    browser.get(f"{daemon.url}/clusters")
    wait_until(
        lambda: (
            browser.get_texts(".scatter-plot .name") and "203.0.113.10" in browser.get_texts(".outlier h3")
        )
    )
    assert all("Share of attempts" in text for text in browser.get_texts(".profile:not(.outlier)"))
    assert any("203.0.113.10" in text and "Services\n1,000" in text for text in browser.get_texts(".outlier"))
    script = "document.getElementById(arguments[0]).dispatchEvent(new MouseEvent('click'))"
    browser.execute_script(script, "point-203.0.113.10")
    wait_until(lambda: browser.get_texts("h1") == ["203.0.113.10"])


def test_a_cluster_lists_members_whose_pages_name_it(daemon, browser):
    browser.get(f"{daemon.url}/clusters")
    wait_until(lambda: browser.get_texts(".profile summary"))
    card = browser.query_selector(".profile:has(summary)")
    cluster_id = card.get_attribute("id").removeprefix("cluster-")
    card.find_element("css selector", "summary").click()
    browser.click_visible("details a", -1)
    wait_until(lambda: f"sources of cluster {cluster_id}." in browser.get_texts("main")[0])
    browser.click_link(f"See cluster {cluster_id}")
    wait_until(lambda: browser.get_texts(":target h3") == [f"Cluster {cluster_id}"])


def test_a_member_links_to_its_group(daemon, browser):
    wait_until(lambda: daemon.get(f"/api/incidents?q={GROUP_MEMBER}"))
    browser.get(daemon.url)
    browser.query_selector("header [name=q]").send_keys(f"{GROUP_MEMBER}\n")
    wait_until(lambda: browser.get_texts("h1") == [GROUP_MEMBER])
    browser.click_link(GROUP_PREFIX)
    wait_until(lambda: browser.get_texts("h1") == [GROUP_PREFIX])
    assert GROUP_MEMBER in browser.get_texts(".list a")


def test_a_cross_site_form_cannot_acknowledge(daemon, browser, tmp_path):
    incident_id = daemon.get_verdict(INTERNAL_SCANNER)["incident"]
    url = f"{daemon.url}/api/incidents/{incident_id}/acknowledge"
    form = f'<form method="post" action="{url}"><button>Go</button></form>'
    (tmp_path / "index.html").write_text(form)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            browser.get(f"http://127.0.0.1:{server.server_port}/")
            browser.query_selector("button").click()
            wait_until(lambda: "another site" in browser.page_source)
        finally:
            server.shutdown()
    assert daemon.get(f"/api/incidents/{incident_id}")["acknowledged"] is None


def test_the_token_signs_in_until_it_is_changed(daemon, browser, tmp_path):
    token_path = tmp_path / "token"
    token_path.write_text("correct+horse\n")
    config = daemon.config.read_text()
    daemon.reload_config(f'token_file = "{token_path}"\n{config}')
    try:
        browser.get(f"{daemon.url}/sources/{INTERNAL_SCANNER}")
        browser.query_selector("[name=token]").send_keys("wrong\n")
        wait_until(lambda: browser.get_texts(".notice") == ["That is not the token."])
        browser.query_selector("[name=token]").send_keys("correct+horse\n")
        wait_until(lambda: browser.get_texts("h1") == [INTERNAL_SCANNER])
        [cookie] = browser.get_cookies()
        assert cookie["httpOnly"]
        assert "horse" not in cookie["value"] + daemon.log + daemon.send_request("/metrics")[1]
        assert daemon.send_request("/api/incidents.csv", token=None)[0] == 401
        assert daemon.send_request("/api/incidents.csv", Authorization="Bearer correct+horse")[0] == 200
        token_path.write_text("another")
        daemon.reload_config()
        wait_until(lambda: browser.get_texts("h1") == ["Sign in"])
    finally:
        daemon.reload_config(config)


@pytest.fixture(scope="module")
def report_url(daemon, tmp_path_factory):
    report_path = tmp_path_factory.mktemp("report") / "report.html"
    result = run_cli("analyze", daemon.capture, "--html", report_path, "--config", daemon.config)
    assert result.returncode == 0, result.stderr
    assert "1 suppressed" in result.stdout
    return report_path.as_uri()


def test_the_report_filters_sorts_and_links_incidents(report_url, browser):
    browser.get(report_url)
    browser.query_selector("a.tile.high").click()
    wait_until(lambda: browser.get_texts("h1") == ["Incidents"])
    assert browser.get_texts(ROW_ADDRESSES) == ["10.3.0.80", INTERNAL_SCANNER]
    Select(browser.query_selector("[name=sort]")).select_by_visible_text("Oldest first")
    wait_until(lambda: browser.get_texts(ROW_ADDRESSES) == [INTERNAL_SCANNER, "10.3.0.80"])
    browser.query_selector("[name=q]").send_keys("ip scan")
    assert browser.get_texts(ROW_ADDRESSES) == [INTERNAL_SCANNER]
    browser.query_selector("#incidents .subject a").click()
    wait_until(lambda: browser.get_texts("h1") == [INTERNAL_SCANNER])
    assert all(
        expected_text in browser.get_texts("main")[0] for expected_text in ("445/tcp", "IP scan by rules")
    )
    assert browser.drain_errors() == []


def test_the_report_views_fit_a_phone(report_url, browser):
    browser.get(report_url)
    browser.set_viewport(*PHONE_VIEWPORT)
    for view, expected_text in (
        ("Sources", HTML_PAYLOAD),
        ("Clusters", "Share of attempts"),
        ("Algorithms", "Busiest ports"),
    ):
        browser.click_link(view)
        wait_until(lambda expected_text=expected_text: expected_text in browser.get_texts("main")[0])
        assert browser.get_horizontal_overflow() == 0
    assert browser.drain_errors() == []


def test_the_report_is_self_contained_and_has_no_broken_source_links(report_url, browser):
    browser.get(report_url)
    assert browser.find_elements("css selector", "img, [src], link[href^=http]") == []
    find_broken_links = """
        return [...document.querySelectorAll('a[href^="#source-"]')]
            .map(link => link.getAttribute("href"))
            .filter(href => !document.getElementById(href.slice(1)))
    """
    assert browser.execute_script(find_broken_links) == []


def test_a_report_never_overwrites_an_input(tmp_path):
    log = tmp_path / "ufw.log"
    text = format_port_scan_log("192.0.2.1", range(1, 30))
    log.write_text(text)
    result = run_cli("analyze", "--html", log, log)
    assert result.returncode == 2
    assert "--html" in result.stderr
    assert log.read_text() == text


def test_analyze_imports_no_web_modules():
    script = "import sys, cisa.cli.app, cisa.cli.reading, cisa.offline.analysis; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT, text=True).split()
    assert not {"jinja2", "starlette", "uvicorn", "maxminddb", "cisa.web"} & set(modules)
