import pytest

from tests.support import Daemon, format_log_line, wait_until
from tests.web.browser import CHROMIUM_PATH, DRIVER_PATH, Browser
from tests.web.scenario import FORMULA_PAYLOAD, GEOIP_NETWORKS, HTML_PAYLOAD, write_scenario


@pytest.fixture(scope="package")
def daemon(tmp_path_factory):
    """Start a daemon that has replayed the scenario and follows `daemon.followed_log`.

    Its text inputs (network owners, the log's name and its fields) contain injection payloads.
    """
    directory = tmp_path_factory.mktemp("console")
    networks = GEOIP_NETWORKS | {
        "203.0.113.0/27": ("NL", 64496, FORMULA_PAYLOAD),
        "203.0.113.32/27": ("US", 64497, HTML_PAYLOAD),
    }
    capture, config = write_scenario(directory, networks)
    log = directory / f"{HTML_PAYLOAD}.log"
    log.write_text(
        format_log_line(0, HTML_PAYLOAD, FORMULA_PAYLOAD, 22)
        + format_log_line(0, "192.0.2.1", "10.0.0.1", 22, prefix=HTML_PAYLOAD)
    )
    with Daemon(directory, "--replay", capture, "--follow", log, config=config) as daemon:
        daemon.url = f"http://{daemon.address}"
        daemon.capture = capture
        daemon.followed_log = log
        wait_until(lambda: daemon.get_verdict("203.0.113.50")["features"].get("attempts") == 40)
        wait_until(lambda: daemon.get("/api/incidents?q=203.0.113.50"))
        yield daemon


@pytest.fixture(scope="package")
def chromium():
    if not (CHROMIUM_PATH and DRIVER_PATH):
        pytest.skip("needs chromium and chromium-driver")
    with Browser() as browser:
        yield browser
