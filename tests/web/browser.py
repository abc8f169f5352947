"""A Selenium driver for Debian's Chromium, configured to resolve only localhost."""

import shutil

from selenium import webdriver

from tests.support import TOKEN

LAPTOP_VIEWPORT = (1366, 768)
PHONE_VIEWPORT = (390, 844)
CHROMIUM_PATH = shutil.which("chromium")
DRIVER_PATH = shutil.which("chromedriver")
CHROMIUM_FLAGS = (
    "--headless",
    "--no-sandbox",  # CI runs as root
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = CHROMIUM_PATH
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        for flag in CHROMIUM_FLAGS:
            options.add_argument(flag)
        super().__init__(options, webdriver.ChromeService(DRIVER_PATH))
        self.set_viewport(*LAPTOP_VIEWPORT)

    def sign_in(self, daemon):
        self.get(f"http://{daemon.address}/login?token={TOKEN}")

    def set_viewport(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def query_selector(self, selector):
        return self.find_element("css selector", selector)

    def get_texts(self, selector):
        """Return the text of each visible match. One script reads them all, since the page updates itself."""
        script = """
            return [...document.querySelectorAll(arguments[0])]
                .filter(element => element.checkVisibility())
                .map(element => element.innerText ?? element.textContent)
        """
        return self.execute_script(script, selector)

    def click_link(self, text):
        self.find_element("link text", text).click()

    def click_visible(self, selector, index=0):
        script = "return [...document.querySelectorAll(arguments[0])].filter(link => link.checkVisibility())"
        self.execute_script(script, selector)[index].click()

    def get_horizontal_overflow(self):
        return self.execute_script("return document.documentElement.scrollWidth - innerWidth")

    def drain_errors(self):
        """Return the console errors logged since the previous call."""
        return [entry["message"] for entry in self.get_log("browser")]
