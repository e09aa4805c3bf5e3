"""Finding sessions, inspecting a turn and the overview; and a team on two replicas."""

import asyncio
import re

import pytest
import pytest_asyncio
from aiohttp import test_utils, web
from playwright.async_api import expect

from tests.console.kit import (
    PHONE,
    SESSION,
    button,
    card,
    opened,
    overflows,
    replies,
    team_app,
    visit,
    waits,
)
from tests.kit import Gate, agent_of, held_before_building
from tests.server.live import served
from turnlog import Agent, Price, demo
from turnlog.demo.samples import add_samples
from turnlog.feed.search import SEARCH
from turnlog.models import OpenAIChat, Retry
from turnlog.reports.tables import REPORT_TABLES
from turnlog.stores import MemoryStore
from turnlog.testing import call, replay_test

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def samples():
    await add_samples(store := MemoryStore())
    return store


@pytest.fixture
def support(samples):
    tools = [demo.look_up_order, demo.refund, demo.pick_date, demo.respond]
    return Agent(demo.SupportScript(), name="support", tools=tools, store=samples)


def results(page):
    return page.locator(".results li")


async def test_a_search_and_its_filters_are_kept_in_the_address(console, support):
    async with console(support, "#sessions") as page:
        await expect(results(page)).to_have_count(50)
        await page.get_by_role("link", name="Next page").click()
        await expect(results(page)).to_have_count(len(await support.sessions()) - 50)
        await page.get_by_role("searchbox").fill("退款")
        await page.keyboard.press("Enter")
        await expect(results(page)).to_contain_text(["台灯坏了"])
        await page.get_by_role("searchbox").fill("")
        await page.get_by_label("Label").fill("channel:web, sample:yes")
        await page.get_by_label("User").fill("lena")
        await page.get_by_label("Status").select_option("waiting")
        await expect(page).to_have_url(re.compile("status=waiting"))
        await page.reload()
        await expect(results(page)).to_have_count(1)
        await expect(results(page)).to_contain_text(["Book a pickup"])
        await page.go_back()
        await expect(page.get_by_role("searchbox")).to_have_value("退款")


async def test_each_chart_leads_to_what_is_behind_it(console, support):
    failed = await support.sessions(reason="failed")
    async with console(support, "#overview") as page:

        async def follow(chart, name):
            await visit(page, "#overview")
            region = page.get_by_role("region", name=chart, exact=True)
            await region.get_by_role("link", name=name).first.click()

        await follow("Outcomes", f"failed {len(failed)}")
        await expect(results(page).locator(".badge")).to_have_text(["failed"] * len(failed))
        await follow("Failing tools", "look_up_order")
        wrong = await support.search("receipt")
        await expect(results(page).locator(".name")).to_have_text([each.title for each in wrong])
        await follow("Age of waits", "Over 1 d")
        await expect(waits(page)).to_contain_text(["Book a pickup"])
        await follow("Turns", re.compile(r": [1-9]"))
        oldest = (await support.sessions())[-1]
        await expect(results(page).last.locator("a")).to_have_attribute(
            "href", f"#session={oldest.session}&user={oldest.user}"
        )


async def test_a_cost_with_a_request_that_was_cut_off_is_a_lower_bound(console, shop):
    gate = Gate()
    agent = agent_of(call("lookup"), gate.line("Never"), tools=shop.tools)
    agent.model.price = Price(input=1000, output=1000)
    turn = await agent.start("Where?", session="s")
    await gate.reached.wait()
    await agent.cancel("s")
    await turn.result()
    async with console(agent, "#overview") as page:
        await expect(page.locator(".figures")).to_contain_text("At least $")
        chart = page.get_by_role("region", name="Cost")
        await expect(chart).to_contain_text("requests cut off: 1")
        await expect(chart.get_by_role("link", name="At least $")).to_have_count(1)
        await visit(page, f"{SESSION}&turn=1")
        await expect(page.locator(".inspector .figures")).to_contain_text("At least $")


async def test_a_day_with_no_turns_has_no_time(console):
    await (agent := agent_of("Hi")).run("Hello")
    async with console(agent, "#overview") as page:
        days = page.get_by_role("region", name="Time of a turn").get_by_role("link")
        await expect(days.first).to_have_accessible_name(re.compile(": no turns$"))


@pytest.mark.parametrize(
    ("index", "address", "part"),
    [(SEARCH, "#sessions&q=hello", ".results"), (REPORT_TABLES, "#overview", ".figures")],
)
async def test_a_screen_says_how_far_its_index_is(console, monkeypatch, index, address, part):
    await (agent := agent_of("Hi")).run("Hello")
    building = held_before_building(monkeypatch, index)
    async with console(agent, address) as page:
        await expect(page.get_by_text("sessions for the first time: 0%")).to_be_visible()
        building.opened.set()
        await expect(page.locator(part)).to_be_visible()


@pytest.mark.parametrize("locale", ["en-US", "zh-CN"])
async def test_every_screen_fits_a_phone(console, support, locale):
    screens = {
        "#inbox": ".wait",
        "#sessions": ".results",
        "#overview": ".amount",
        "#session=sample-1": ".child",
        "#session=sample-1&turn=1": ".seen",
    }
    async with console(support, locale=locale, **PHONE) as page:
        for address, part in screens.items():
            await visit(page, address)
            await expect(page.locator(part).first).to_be_visible()
            assert not await overflows(page), address


async def test_a_providers_retries_and_a_sub_agents_steps_are_in_the_waterfall(console, shop):
    statuses = [429, 429, 200]

    async def complete(request):
        if (status := statuses.pop(0)) == 429:
            return web.json_response({"error": {"message": "Slow down"}}, status=status)
        choice = '{"index": 0, "delta": {"content": "Inner"}, "finish_reason": "stop"}'
        frames = f'data: {{"choices": [{choice}]}}\n\ndata: [DONE]\n\n'
        return web.Response(text=frames, content_type="text/event-stream")

    provider = web.Application()
    provider.router.add_post("/chat/completions", complete)
    async with test_utils.TestServer(provider) as server:
        url, retry = str(server.make_url("")), Retry(delay=0.1)
        model = OpenAIChat("small", base_url=url, api_key="key", retry=retry)
        clerk = Agent(model, name="clerk", instructions="Be a clerk.")
        agent = agent_of(call("clerk", task="Look"), "Outer", tools=[clerk])
        await agent.run("Go", session="s")
    async with console(agent, SESSION) as page:
        await page.get_by_role("link", name="Turn 1").click()
        rows = page.locator(".inspector .waterfall li:not([data-kind=other]) .name")
        retried = ["Failed requestrate 429", "Pause before retrying"]
        await expect(rows).to_contain_text(["Model", "clerk", *retried * 2, "Model", "Model"])
        await expect(page.locator(".seen")).to_have_text(["UserGo"])
        await button(page, "Model").nth(1).click()
        await expect(page.locator(".request")).to_contain_text("Be a clerk.")
        await button(page, "Model").last.click()
        await expect(page.locator(".seen").last).to_contain_text("clerk (done): Inner")


async def test_a_saved_conversation_is_a_test_that_can_fail(console, shop):
    agent = agent_of(call("lookup"), "Shipped", tools=shop.tools)
    await agent.run("Where?", session="s")
    async with console(agent, f"{SESSION}&turn=1") as page:
        await button(page, "Save as a test").click()
        await expect(page.get_by_role("dialog")).to_contain_text('replay_test(agent, "s.jsonl")')
        async with page.expect_download() as download:
            await button(page, "Download").click()
        path = await (await download.value).path()
        same = agent_of(call("lookup"), "Shipped", tools=shop.tools)
        await asyncio.to_thread(replay_test(same, path))
        with pytest.raises(AssertionError):
            await asyncio.to_thread(replay_test(agent_of("No idea", tools=shop.tools), path))


async def test_two_operators_work_on_two_replicas_over_postgres(browser, postgres_url, shop):
    def line(request):
        return "Paid" if request.messages[-1].results else call("refund", cents=5)

    one, two = (agent_of(then=line, tools=shop.tools, store=postgres_url) for _ in range(2))
    async with (
        served(team_app(one)) as first,
        served(team_app(two)) as second,
        opened(browser, first.url, "#inbox", user="ann") as ann,
        opened(browser, second.url, "#inbox", user="bob") as bob,
    ):
        await expect(bob.get_by_text("Nothing is waiting.")).to_be_visible()
        for user in ("mei", "omar"):
            await one.run("Refund", session="s", user=user)
        await expect(waits(bob)).to_contain_text(["mei", "omar"])
        await button(card(ann, "mei"), "Approve").click()
        await expect(card(bob, "mei")).to_contain_text("Already approved by ann")
        await card(ann, "omar").get_by_role("link").click()
        await button(card(bob, "omar"), "Approve").click()
        await expect(replies(ann)).to_have_text(["Paid"])
        await expect(ann.locator(".call summary")).to_contain_text("Approved by bob")
    assert shop.ran == ["refund 5", "refund 5"]
