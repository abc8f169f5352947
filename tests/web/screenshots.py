"""Screenshots of every page at two widths, light and dark: `python -m tests.web.screenshots DIRECTORY`."""

import sys
import tempfile
from pathlib import Path

from tests.support import Daemon, wait_until
from tests.web.browser import LAPTOP_VIEWPORT, PHONE_VIEWPORT, Browser
from tests.web.scenario import write_scenario

PAGE_PATHS = {
    "overview": "/",
    "incidents": "/incidents",
    "sources": "/sources?limit=12",
    "source": "/sources/10.1.7.23",
    "member": "/sources/198.51.100.70",
    "target": "/targets/10.2.0.5",
    "exposed": "/exposed",
    "connections": "/connections?limit=12",
    "clusters": "/clusters",
    "algorithms": "/algorithms",
    "missing": "/sources/192.0.2.222",
}


def save_screenshots(browser, url, path_prefix):
    for name, (width, height) in {"laptop": LAPTOP_VIEWPORT, "phone": PHONE_VIEWPORT}.items():
        browser.set_viewport(width, height)
        browser.get(url)
        browser.set_viewport(width, browser.execute_script("return document.documentElement.scrollHeight"))
        for scheme in ("light", "dark"):
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            browser.save_screenshot(f"{path_prefix}-{name}-{scheme}.png")


def main(output_directory):
    output_directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, Browser() as browser:
        capture, config = write_scenario(Path(directory))
        with Daemon(Path(directory), "--replay", capture, "--rate", 2000, config=config) as daemon:
            wait_until(lambda: daemon.get("/api/status")["inputs"][0]["silent_seconds"] > 4, 300)
            browser.sign_in(daemon)
            incident_paths = {
                name: f"/incidents/{daemon.get_verdict(source)['incident']}"
                for name, source in (("incident", "10.1.7.23"), ("group", "198.51.100.70"))
            }
            for name, path in (PAGE_PATHS | incident_paths).items():
                save_screenshots(browser, f"http://{daemon.address}{path}", output_directory / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
