"""Notes, resolutions, silences, blocks and the audit trail, in the browser, the API and the CLI."""

import csv
import json
import time

import pytest
from typer.testing import CliRunner

from cisa.cli.app import app
from cisa.synthetic.traffic import BASE_TIME_SECONDS
from tests.namespaces import require_programs
from tests.support import TOKEN, Daemon, append_text, format_port_scan_log, wait_until, wait_until_equal
from tests.web.browser import LAPTOP_VIEWPORT, PHONE_VIEWPORT
from tests.web.scenario import FORMULA_PAYLOAD, HTML_PAYLOAD

CONFIG = """
incidents.eve_events = ["alert", "blocked"]
[response]
enabled = true
allow = ["198.18.0.1"]
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    require_programs("ip")
    directory = tmp_path_factory.mktemp("triage")
    log = directory / "ufw.log"
    log.touch()
    with Daemon(directory, "--follow", log, config=CONFIG) as daemon:
        daemon.followed_log = log
        yield daemon


@pytest.fixture
def browser(chromium, daemon):
    chromium.sign_in(daemon)
    chromium.set_viewport(*LAPTOP_VIEWPORT)
    return chromium


def raise_incident(daemon, source):
    """Log a scan by `source` at the current time, and return the id of its incident."""
    start = time.time() - BASE_TIME_SECONDS
    append_text(daemon.followed_log, format_port_scan_log(source, range(1, 30), start, gap=0.001))
    return wait_until(lambda: daemon.get(f"/api/incidents?q={source}"))[0]["id"]


def open_page(browser, daemon, path):
    browser.get(f"http://{daemon.address}{path}")


def submit_form(browser, form_id, **values):
    form = wait_until(lambda: browser.find_elements("id", form_id))[0]
    wait_until(lambda: browser.execute_script("return document.readyState") == "complete")
    for name, value in values.items():
        form.find_element("name", name).clear()
        form.find_element("name", name).send_keys(value)
    form.find_element("tag name", "button").click()


def press_button(browser, selector, expected_message):
    """Use the keyboard, because a click on a button that has just appeared is ignored."""
    browser.query_selector(selector).send_keys("\n")
    wait_for_message(browser, expected_message)


def wait_for_message(browser, expected_text):
    wait_until(lambda: expected_text in "".join(browser.get_texts("#message")))


def run_command(daemon, *arguments):
    return CliRunner().invoke(app, [*arguments, "--listen", daemon.address], env={"CISA_TOKEN": TOKEN})


def read_blocklist(daemon):
    return (daemon.state / "blocklist.txt").read_text().split()


def check_page_on_a_phone(browser):
    browser.set_viewport(*PHONE_VIEWPORT)
    assert browser.get_horizontal_overflow() == 0
    assert browser.get_texts(".injected") == []
    assert HTML_PAYLOAD in browser.get_texts("main")[0]


def test_notes_and_resolution_are_saved_as_text_and_can_be_undone(daemon, browser):
    incident_id = raise_incident(daemon, "203.0.113.1")
    note = f"{FORMULA_PAYLOAD}\n{HTML_PAYLOAD}"
    open_page(browser, daemon, f"/incidents/{incident_id}")
    submit_form(browser, "add-note", text=note)
    wait_for_message(browser, "The note was added.")
    assert browser.get_texts(".note p") == [note]
    assert len({link.location["y"] for link in browser.find_elements("css selector", "nav a")}) == 1
    press_button(browser, "#false_positive", "Resolved as a false positive.")
    check_page_on_a_phone(browser)
    [row] = csv.DictReader(
        daemon.send_request("/api/incidents.csv?status=false_positive")[1].splitlines(True)
    )
    assert (row["notes"], row["resolution"]) == (f"'{note}", "false_positive")
    press_button(browser, "#unresolve", "The resolution was removed.")
    press_button(browser, ".note button", "The note was deleted.")
    assert not daemon.get(f"/api/incidents/{incident_id}").keys() & {"notes", "resolution"}
    browser.click_link("Audit trail")
    expected_actions = ["Remove note", "Unresolve", "Resolve", "Acknowledge", "Add note"]
    wait_until_equal(lambda: browser.get_texts("#audit-entries .class"), expected_actions)
    assert set(browser.get_texts("#audit-entries td small")) == {"console from 127.0.0.1"}
    check_page_on_a_phone(browser)


def test_silence_from_an_incident_applies_at_once_and_is_reversible(daemon, browser):
    incident_id = raise_incident(daemon, "203.0.113.2")
    open_page(browser, daemon, f"/incidents/{incident_id}")
    browser.click_link("Silence…")
    submit_form(browser, "add-silence", reason=HTML_PAYLOAD, ports="ssh")
    wait_for_message(browser, "ports: 'ssh' is not a port")
    submit_form(browser, "add-silence", ports="1-100/tcp")
    wait_for_message(browser, "The silence was added.")
    assert "from 203.0.113.2 on 1-100/tcp" in browser.get_texts("#silence-list")[0]
    assert daemon.get(f"/api/incidents/{incident_id}")["suppressed"] == f"{HTML_PAYLOAD} (silence:1)"
    check_page_on_a_phone(browser)
    browser.click_link("Incidents of silence 1")
    wait_until_equal(lambda: browser.get_texts(".subject .address"), ["203.0.113.2"])
    open_page(browser, daemon, "/silences")
    press_button(browser, "#silence-list button", "The silence was removed.")
    assert "suppressed" not in daemon.get(f"/api/incidents/{incident_id}")


def test_block_from_an_incident_is_shown_and_can_be_lifted(daemon, browser):
    incident_id = raise_incident(daemon, "203.0.113.3")
    open_page(browser, daemon, f"/incidents/{incident_id}")
    browser.click_link("Block…")
    submit_form(browser, "add-block", reason=HTML_PAYLOAD)
    wait_for_message(browser, "The block was added.")
    assert "scans are not blocked" in browser.get_texts("#response-warning")[0]
    assert read_blocklist(daemon) == ["203.0.113.3"]
    check_page_on_a_phone(browser)
    [event] = wait_until(
        lambda: [record for record in daemon.read_alerts() if record["cisa"]["id"] == incident_id][1:]
    )
    assert (event["event_type"], event["cisa"]["blocks"][0]["reason"]) == ("cisa_blocked", HTML_PAYLOAD)
    open_page(browser, daemon, f"/incidents/{incident_id}")
    assert browser.get_texts(".heading .chip.blocked") == ["blocked"]
    press_button(browser, "#incident-blocks button", "was lifted")
    assert (read_blocklist(daemon), browser.get_texts(".chip.blocked")) == ([], [])


def test_dry_run_lists_a_block_without_enforcing_it(daemon, browser):
    daemon.reload_config(f"{CONFIG}dry_run = true")
    open_page(browser, daemon, "/blocks")
    submit_form(browser, "add-block", source="203.0.113.200", reason="trial")
    wait_for_message(browser, "The block was added.")
    assert browser.get_texts("#response-dry-run b, #block-list .chip") == ["Dry run.", "dry run"]
    assert read_blocklist(daemon) == []
    press_button(browser, "#block-list button", "was lifted")
    daemon.reload_config(CONFIG)


def test_blocks_command_adds_lists_and_removes(daemon):
    assert run_command(daemon, "blocks", "add", "2001:db8::/64", "--dry-run").stdout.startswith("Would block")
    assert read_blocklist(daemon) == []
    run_command(daemon, "blocks", "add", "2001:db8::/64", "--reason", "phishing", "--minutes", "5")
    assert json.loads(run_command(daemon, "blocks", "list", "--json").stdout)["reason"] == "phishing"
    assert "is protected" in str(run_command(daemon, "blocks", "add", "198.18.0.1").exception)
    assert run_command(daemon, "blocks", "remove", "2001:db8::/64").stdout.startswith("Lifted")
    assert run_command(daemon, "blocks", "list").stdout == "No source is blocked.\n"


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_error"),
    [
        ("silences", '{"reason": "x", "minutes": 5}', 400, "give at least one of"),
        ("silences", '{"classes": ["portscan"], "reason": "x", "minutes": 5}', 400, "nearest is 'port_scan'"),
        ("silences", '{"source": ["192.0.2.1"]}', 400, "`sources`"),
        ("silences", '{"ports": [22], "reason": "x"}', 400, "expires: "),
        ("silences", '{"ports": [22], "reason": "x", "expires": "2001-01-01T00:00:00Z"}', 400, "expires: "),
        ("silences", "[", 400, "body: "),
        ("blocks", '{"source": "x", "reason": "x"}', 400, "source: "),
        ("blocks", '{"source": "192.0.2.1", "reason": "x", "minutes": 0}', 400, "minutes: "),
        ("incidents/none/notes", '{"text": "x"}', 404, "no such incident"),
        ("incidents/none/resolution", '{"resolution": "maybe"}', 400, "resolution: "),
    ],
)
def test_invalid_action_is_refused_with_its_cause(daemon, path, body, expected_status, expected_error):
    status, text = daemon.send_request(f"/api/{path}", "POST", body)
    assert status == expected_status
    assert expected_error in json.loads(text)["error"]


def test_reload_with_new_prices_blocks_and_unblocks_an_open_incident(daemon, tmp_path):
    raise_incident(daemon, "203.0.113.4")
    (tmp_path / "costs.toml").write_text("[damage]\nport_scan = 100\n")
    daemon.reload_config(f"{CONFIG}costs = '{tmp_path / 'costs.toml'}'")
    wait_until(lambda: "blocks" in daemon.get_verdict("203.0.113.4"))
    assert "Blocked 203.0.113.4 until" in run_command(daemon, "explain", "203.0.113.4").stdout
    daemon.reload_config(CONFIG)
    wait_until_equal(lambda: read_blocklist(daemon), [])
