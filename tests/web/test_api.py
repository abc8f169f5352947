import json
import time
from contextlib import closing
from http import client
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import HTTPConnection

from cisa.web.access import SESSION_SECONDS, AccessPolicy
from tests.support import TOKEN


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("incidents?severity=urgent", "severity"),
        ("incidents?status=gone", "status"),
        ("incidents?sort=body;--", "sort"),
        ("incidents?limit=1001", "limit"),
        ("incidents?offset=1e3", "offset"),
        ("incidents?severty=high", "severty"),
        ("incidents?severity=high&severity=low", "severity"),
        ("incidents?q=" + "x" * 201, "q"),
        ("sources?class=x", "class"),
        ("sources/10.0.0.256", "address"),
    ],
)
def test_an_invalid_query_is_a_400_that_names_the_parameter(daemon, path, name):
    status, body = daemon.send_request(f"/api/{path}")
    assert status == 400
    assert json.loads(body)["error"].startswith(f"{name}:")
    status, body = daemon.send_request(f"/{path}")
    assert status == 400
    assert f"<p>{name}: " in body


@settings(max_examples=20)
@given(st.text(max_size=30) | st.sampled_from(["%", "'", "\0", "::/0", "fe80::1%x", "::ffff:10.1.7.23"]))
def test_arbitrary_text_causes_no_server_error(daemon, text):
    for path in ("/incidents?q=", "/api/incidents.csv?class=", "/sources/", "/api/incidents/", "/search?q="):
        assert daemon.send_request(path + quote(text, ""))[0] < 500


def test_verdicts_incidents_and_alerts_include_the_origin(daemon):
    origin = {"country": "DE", "asn": 64499, "owner": "Beispiel Netz"}
    [incident] = daemon.get("/api/incidents?q=beispiel+AS64499")
    alert = next(alert for alert in daemon.read_alerts() if alert["cisa"]["id"] == incident["id"])
    for verdict in (incident, alert["cisa"], daemon.get_verdict("2001:db8:bad::1")):
        assert verdict["origin"] == origin
        assert verdict["modifiers"][-1] == "foreign"
    assert "foreign" in alert["alert"]["metadata"]["modifiers"]


def test_a_source_in_a_domestic_country_gets_the_modifier(daemon):
    assert daemon.get_verdict("203.0.113.50")["modifiers"] == ["slow", "domestic"]


def test_a_source_missing_from_the_geoip_database_has_no_origin(daemon):
    assert "origin" not in daemon.get_verdict("10.1.7.23")


def test_the_json_export_contains_the_search_results(daemon):
    query = "?q=203.0.113.0/24&sort=source"
    exported_ids = [incident["id"] for incident in daemon.get(f"/api/incidents.json{query}")]
    expected_ids = [incident["id"] for incident in daemon.get(f"/api/incidents{query}")]
    assert expected_ids
    assert exported_ids == expected_ids
    assert daemon.get("/api/incidents.json?q=nothing-like-this") == []


@pytest.mark.parametrize(
    "host", ["evil.example", "localhost.evil.example", "evil.example@localhost", "127.0.0.1.x", ""]
)
def test_a_non_loopback_host_header_is_rejected_on_loopback(daemon, host):
    assert {daemon.send_request(path, Host=host)[0] for path in ("/", "/api/incidents", "/metrics")} == {400}


def get_rejection_status(access, method="POST", **headers):
    """Return the status with which `access` rejects a request to `sensor:1`, or None if it is allowed."""
    raw_headers = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    scope = {
        "type": "http",
        "method": method,
        "path": "/x",
        "query_string": b"",
        "server": ("", 1),
        "headers": [(b"host", b"sensor:1"), *raw_headers],
    }
    rejection = access.check_request(HTTPConnection(scope))
    return rejection.status_code if rejection else None


@pytest.fixture
def access():
    return AccessPolicy(on_loopback=False, token="secret")


@pytest.fixture
def cookie(access):
    return f"cisa_1={access.create_session()}"


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"origin": "http://sensor:1"}, None),
        ({"origin": "http://sensor:2"}, 403),
        ({"origin": "http://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec_fetch_site": "same-site"}, 403),
    ],
)
def test_a_session_allows_a_post_only_from_the_same_origin(access, cookie, headers, expected_status):
    assert get_rejection_status(access, cookie=cookie, **headers) == expected_status


def test_a_session_with_a_modified_id_is_rejected(access, cookie):
    assert get_rejection_status(access, cookie=cookie.replace("=", "=9")) == 401


def test_an_expired_session_is_rejected(access, cookie, monkeypatch):
    time_after_expiry = time.time() + SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: time_after_expiry)
    assert get_rejection_status(access, cookie=cookie) == 401


def test_a_browser_without_a_session_is_redirected(access):
    assert get_rejection_status(access, "GET", accept="text/html") == 303


def test_a_new_token_ends_every_session(access, cookie):
    access.set_token("secret")
    assert get_rejection_status(access, cookie=cookie) is None
    access.set_token("another")
    assert get_rejection_status(access, cookie=cookie) == 401


def test_a_copied_cookie_is_rejected_after_sign_out(daemon):
    with closing(client.HTTPConnection(daemon.address)) as connection:
        connection.request("GET", f"/login?token={TOKEN}")
        cookie = connection.getresponse().getheader("Set-Cookie").partition(";")[0]
    assert daemon.send_request("/api/status", token=None, Cookie=cookie)[0] == 200
    assert daemon.send_request("/logout", "POST", token=None, Cookie=cookie)[0] == 303
    assert daemon.send_request("/api/status", token=None, Cookie=cookie)[0] == 401
