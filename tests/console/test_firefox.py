"""One pass through the main screens in Debian's Firefox, which Playwright cannot drive."""

import asyncio

from marionette_driver import By, Keys, Wait
from marionette_driver.errors import NoSuchElementException, StaleElementException
from marionette_driver.marionette import Marionette

from tests.console.kit import program
from tests.server.live import served
from turnlog import demo
from turnlog.demo.samples import add_samples
from turnlog.server import create_app

OFFLINE = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "app.normandy.enabled": False,
}


def walk_through(firefox, url):
    wait = Wait(firefox, 30, ignored_exceptions=(NoSuchElementException, StaleElementException))

    def find(selector, text=""):
        def shown(firefox):
            found = firefox.find_elements(By.CSS_SELECTOR, selector)
            return next((each for each in found if text in each.text), None)

        return wait.until(shown, message=f"No {selector} says {text!r}.")

    firefox.set_window_rect(width=1400, height=900)
    firefox.navigate(url)
    find(".composer textarea").send_keys("Where is order A1002?", Keys.ENTER)
    find(".message.agent", "on its way")
    find(".turn a", "Turn 1").click()
    find(".request", "Where is order A1002?")
    find("nav a", "Inbox").click()
    find(".wait button", "Edit").click()
    (cents := find("input[aria-label=cents]")).clear()
    cents.send_keys("100")
    find(".wait button", "Approve with edits").click()
    find(".verdict", "Approved by you")
    find("nav .sessions a:first-child", "mei").click()
    find(".message.agent", "$1.00")
    find("nav a", "Overview").click()
    find(".amount", "failed").click()
    find(".results", "Do you ship to Norway?")


async def test_the_main_screens_work(tmp_path):
    binary = program("firefox-esr")

    def browse(url):
        firefox = Marionette(
            bin=binary, port=0, headless=True, prefs=OFFLINE,
            workspace=str(tmp_path), gecko_log=str(tmp_path / "firefox.log"),
        )  # fmt: skip
        try:
            firefox.start_session()
            walk_through(firefox, url)
        finally:
            firefox.cleanup()

    with demo.agent.override(model=demo.SupportScript(), store="memory://"):
        await add_samples(demo.agent.store)
        async with served(create_app(demo.agent)) as client:
            await asyncio.to_thread(browse, client.url)
