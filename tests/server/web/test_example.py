"""`examples/web`, built as its README says and used in Chromium."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from examples.airline import Airline, Script, service_desk
from examples.web.server import HERE, site
from tests.server.dictated import Dictated
from tests.server.live import served
from tests.server.web.node import PACKAGES, require_packages
from turnlog import Message


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    require_packages()
    built, modules = tmp_path_factory.mktemp("web") / "page.js", PACKAGES / "node_modules"
    package = json.loads((HERE / "package.json").read_text())
    tested = json.loads((PACKAGES / "package.json").read_text())["dependencies"]
    assert package["dependencies"] == {name: f"^{tested[name]}" for name in package["dependencies"]}
    tool, *arguments = shlex.split(package["scripts"]["build"])
    command = [modules / ".bin" / tool, *arguments, f"--outfile={built}"]
    subprocess.run(command, cwd=HERE, env=os.environ | {"NODE_PATH": str(modules)}, check=True)
    return built


@pytest.fixture
async def visit(script):
    """The desk, a supervisor's client, and a customer's page, in which no script may fail."""
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    desk, errors = service_desk(Script(), Airline(), store="memory://"), []
    async with served(site(desk, "token", script)) as client, async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=path)).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        client.headers = {"authorization": "Bearer token"}
        await page.goto(client.url)
        yield desk, client, page
    assert errors == []


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_role("button", name="Send").click()


async def shows(page, text):
    await expect(page.get_by_role("log")).to_contain_text(text)


async def confirm(page, question):
    await page.get_by_role("group").filter(has_text=question).get_by_text("Yes").click()


async def test_a_customer_changes_a_flight_buys_a_bag_and_gets_a_refund(visit):
    desk, supervisor, page = visit
    await say(page, "Change TL100 to another day <b>please</b>")
    await shows(page, "Go ahead?")
    await page.reload()
    await confirm(page, "Go ahead?")
    await shows(page, "Checked bags: 0.")
    await say(page, "Add a bag to TL100")
    await confirm(page, "for a bag")
    await shows(page, "Checked bags: 1.")

    await say(page, "Refund TL200")
    await shows(page, "Please confirm the refund.")
    await say(page, "Show my bookings")
    await shows(page, "TL200 is")
    await confirm(page, "Cancel TL200")
    await shows(page, "Waiting for a supervisor.")
    [wait] = await desk.waiting()
    answers = {"answers": [{"type": "approve", "id": wait.id}]}
    await supervisor.post(f"/desk/api/sessions/trip/answers?user={wait.user}", answers)
    await shows(page, "The refund for TL200 is on its way.")
    await shows(page, "<b>please</b>")
    await expect(page.locator("fieldset, .note, [role=alert]")).to_have_count(0)


async def test_a_reload_resumes_the_reply_and_stop_stops_it(visit):
    desk, _, page = visit
    with desk.override(model=(model := Dictated())):
        model.say("One, ")
        await say(page, "Count")
        await shows(page, "One,")
        await page.reload()
        model.say("two")
        await shows(page, "One, two")
        await page.get_by_role("button", name="Stop").click()
        await expect(page.get_by_role("button", name="Send")).to_be_enabled()
    [session] = await desk.sessions()
    assert session.reason == "cancelled"
    await shows(page, "One, two")


async def test_an_erased_conversation_leaves_the_page_and_the_next_one_is_followed(visit):
    desk, _, page = visit
    await say(page, "Show my bookings")
    await shows(page, "TL200 is")
    [session] = await desk.sessions()
    await desk.erase_user(session.user)
    await expect(page.locator(".user, .assistant")).to_have_count(0)
    await say(page, "Show my bookings")
    await shows(page, "TL200 is")
    await expect(page.get_by_role("button", name="Send")).to_be_enabled()
    await desk.append(Message.assistant("Anything else?"), session="trip", user=session.user)
    await shows(page, "Anything else?")
