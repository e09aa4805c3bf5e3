"""The inbox, and answering waits while others do too."""

from dataclasses import asdict, dataclass
from typing import Literal

import pytest
from playwright.async_api import expect

import turnlog
from tests.console.kit import (
    SESSION,
    button,
    card,
    click_here,
    opened,
    point_at,
    replies,
    say,
    tab_to,
    team_app,
    visit,
    waits,
)
from tests.kit import Gate, agent_of, held_before_building, results_of
from tests.server.live import served
from turnlog import Approve, Deny, Message, tool
from turnlog.feed.worklist import WORKLIST
from turnlog.server.worklist import version_of
from turnlog.testing import call

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def asking_for_refunds(shop, *users):
    """An agent for which each of the users waits, for 1 cent, 2 cents and so on."""
    refunds = [call("refund", cents=n) for n, _ in enumerate(users, 1)]
    agent = agent_of(*refunds, then="ok", tools=shop.tools)
    for user in users:
        await agent.run("go", session="s", user=user)
    return agent


async def answer(agent, user, kind=Approve):
    [wait] = await agent.pending("s", user=user)
    await agent.run(kind(wait.id, by="ann"), session="s", user=user)


async def test_it_edits_denies_and_provides(console, shop):
    long = 2**63 + 1
    calls = call("refund", cents=long), call("refund", cents=7), call("pick_date")
    agent = agent_of(*calls, then="ok", tools=shop.tools)
    for user in ("mei", "omar", "lena"):
        await agent.run("go", session="../a/b", user=user)
    async with console(agent, "#inbox") as page:
        mei, omar, lena = (card(page, user) for user in ("mei", "omar", "lena"))
        await expect(mei).to_contain_text(str(long))
        await button(mei, "Edit").click()
        await expect(mei.get_by_label("cents")).to_have_value(str(long))
        await mei.get_by_label("cents").fill(str(long + 1))
        await button(mei, "Approve with edits").click()
        await expect(mei).to_contain_text(f"Approved by youcents → {long + 1}")
        await button(omar, "Deny").click()
        await page.keyboard.type("Too late\n")
        await expect(omar).to_contain_text("Denied by you")
        await lena.get_by_role("textbox").fill("2027")
        await button(lena, "Provide").click()
        await expect(page.locator("hgroup")).to_contain_text("0 waiting")
        await button(page, "Clear finished").click()
        await expect(page.get_by_text("Nothing is waiting.")).to_be_visible()
    assert shop.ran == [f"refund {long + 1}"]
    assert (await results_of(agent, "../a/b", user="omar"))[0].reason == "Too late"
    assert (await results_of(agent, "../a/b", user="lena"))[0].output == "2027"


@dataclass
class Line:
    sku: str
    count: int


async def test_the_form_of_an_edit_follows_the_tools_schema(console):
    @tool(approval=True)
    def ship(lines: list[Line], speed: Literal["slow", "fast"], gift: bool, to: Line | None = None):
        return [list(map(asdict, lines)), speed, gift, to]

    asked = {"lines": [{"sku": "a", "count": 1}, {"sku": "b", "count": 2}], "speed": "slow"}
    agent = agent_of(call("ship", **asked, gift=False), "ok", tools=[ship])
    await agent.run("go", session="s")
    async with console(agent, SESSION) as page:
        await button(page, "Edit").click()
        await button(page, "Remove").first.click()
        await button(page, "Add lines").click()
        await page.get_by_label("sku").last.fill("007")
        await page.get_by_label("speed").select_option("fast")
        await page.get_by_label("gift").select_option("Yes")
        await button(page, "Approve with edits").click()
        await expect(page.get_by_label("count").last).to_be_focused()  # it is required
        await page.keyboard.type("3\n")
        await expect(replies(page)).to_have_text(["ok"])
    lines = [{"sku": "b", "count": 2}, {"sku": "007", "count": 3}]
    assert (await results_of(agent))[0].output == [lines, "fast", True, None]


async def test_nothing_moves_under_the_pointer_when_someone_else_answers(console, shop):
    agent = await asking_for_refunds(shop, "mei", "omar", "lena")
    async with console(agent, "#inbox") as page:
        await button(card(page, "mei"), "Edit").click()
        await expect(page.get_by_label("cents")).to_be_visible()
        place = await point_at(page, aim := button(card(page, "omar"), "Approve"))
        await answer(agent, "mei", Deny)
        await expect(card(page, "mei")).to_contain_text("Already denied by ann")
        assert await aim.bounding_box() == place
        await click_here(page)
        await click_here(page, 2)
        await expect(card(page, "omar")).to_contain_text("Approved by you")
        await expect(waits(page)).to_contain_text(["lena"])
    assert shop.ran == ["refund 2"]


async def test_a_card_that_slides_under_a_resting_pointer_takes_no_click(console, shop):
    agent = await asking_for_refunds(shop, *"abcdefgh")
    async with console(agent, "#inbox") as page:
        first, second = (button(page, "Approve").nth(n) for n in (0, 1))
        place = await point_at(page, first)
        distance = (await second.bounding_box())["y"] - place["y"]
        await page.locator(".scroller").evaluate("(node, by) => node.scrollBy(0, by)", distance)
        await click_here(page)
        await button(page, "Approve").nth(2).click()
        await expect(waits(page)).to_have_count(7)
    assert shop.ran == ["refund 3"]


async def test_a_double_click_answers_neither_twice_nor_the_next_call(console, shop):
    refunds = [call("refund", cents=1), call("refund", cents=2)]
    await (agent := agent_of(refunds, "Paid", tools=shop.tools)).run("go", session="s")
    async with console(agent, SESSION) as page:
        await expect(waits(page)).to_have_count(2)
        await point_at(page, button(page, "Approve").first)
        place = await button(page, "Approve").last.bounding_box()
        await click_here(page)
        await expect(page.locator(".call summary").first).to_contain_text("done")
        await expect(page.locator(".working")).to_have_count(0)
        assert await button(page, "Approve").bounding_box() == place
        await click_here(page, 2)
        await click_here(page)
        await expect(button(page, "Approve")).to_be_enabled()
    assert shop.ran == ["refund 1"]


async def test_the_second_half_of_a_double_click_does_not_undo_the_first(console):
    await (agent := agent_of("Hi")).run("Hello", session="s")
    async with console(agent, SESSION) as page:
        await button(page, "Take over").click()
        await expect(button(page, "Hand back")).to_be_enabled()
        await click_here(page, 2)
        await say(page, "Ann here")
        await expect(replies(page)).to_have_count(2)
    assert (await agent.latest_turn("s")).operator == "default"


async def test_all_waits_are_paged_oldest_first_and_typing_survives_a_new_one(console, shop):
    users = [f"user{n:03}" for n in range(150)]
    agent = await asking_for_refunds(shop, *users)
    async with console(agent, "#inbox") as page:
        await expect(page.locator("nav .count")).to_have_text("150")
        await expect(waits(page).first.locator("time")).to_have_text("now")
        await button(waits(page).first, "Deny").click()
        await page.keyboard.type("Half a rea")
        agent.model.script.append(call("refund", cents=151))
        await agent.run("go", session="s", user="user150")
        await expect(page.locator("hgroup")).to_contain_text("151 waiting")
        await page.keyboard.type("son")
        await expect(page.get_by_label("Reason (optional)")).to_have_value("Half a reason")
        for start in range(0, 150, 25):
            await expect(page.locator(".wait > a")).to_contain_text(users[start : start + 25])
            await page.get_by_role("link", name="Next page").click()
        await expect(page.locator(".wait > a")).to_contain_text(["user150"])


async def test_the_oldest_waits_are_answered_while_the_index_is_built(console, shop, monkeypatch):
    users = [f"user{n:02}" for n in range(30)]
    agent = await asking_for_refunds(shop, *users)
    building = held_before_building(monkeypatch, WORKLIST)
    async with console(agent, "#inbox") as page:
        await expect(waits(page)).to_contain_text(users[:25])
        await expect(page.locator("hgroup")).to_contain_text("The rest is being gathered")
        await button(card(page, "user00"), "Approve").click()
        await expect(card(page, "user00")).to_contain_text("Approved by you")
        building.opened.set()
        await expect(page.locator("hgroup")).to_contain_text("29 waiting")


async def test_a_wait_that_came_and_went_between_two_frames_goes(console, shop):
    agent = agent_of(call("refund", cents=1), "ok", tools=shop.tools)
    empty = f'data: {{"type": "inbox", "total": 0, "version": "{version_of([])}"}}\n\n'
    async with console(agent, "#sessions") as page:
        await page.route("**/api/changes?*", lambda route: route.fulfill(body=empty))
        await page.reload()
        await agent.run("go", session="s", user="mei")
        await visit(page, "#inbox")
        await expect(page.locator("hgroup")).to_contain_text("1 waiting")
        await answer(agent, "mei")
        await expect(card(page, "mei")).to_contain_text("Already approved by ann")


async def test_the_other_wait_stays_while_an_approved_tool_runs(console, shop):
    @tool(approval=True)
    async def wire() -> str:
        await shop.gate.hold()
        return "sent"

    agent = agent_of([call("wire"), call("refund", cents=2)], "ok", tools=[wire, shop.refund])
    await agent.run("go", session="s")
    async with console(agent, "#inbox") as page:
        await button(card(page, "wire"), "Approve").click()
        await shop.gate.reached.wait()
        await expect(page.locator("hgroup")).to_contain_text("1 waiting")
        await page.reload()
        await expect(waits(page)).to_contain_text(["refund"])
        await button(page, "Approve").click()
        shop.gate.opened.set()
        await expect(card(page, "refund")).to_contain_text("Approved by you")


@pytest.mark.parametrize("verb", ["Approve", "Deny"])
async def test_an_answer_that_comes_second_says_whose_stands(console, shop, verb):
    agent, gate = await asking_for_refunds(shop, "mei"), Gate()

    async def delay(route):
        await gate.hold()
        await route.continue_()

    async with console(agent, "#inbox") as page:
        await page.route("**/answers?*", delay)
        await button(page, verb).click()
        if verb == "Deny":
            await page.keyboard.press("Enter")
        await gate.reached.wait()
        await answer(agent, "mei")
        async with page.expect_response("**/answers?*"):
            gate.opened.set()
        await expect(page.locator("hgroup")).to_contain_text("0 waiting")
        verdict = "Already approved by annYour answer was not used."
        await expect(page.get_by_role("status")).to_have_text(verdict)
    assert shop.ran == ["refund 1"]


async def test_a_slow_answer_leaves_the_focus_where_the_reader_has_gone(console, shop):
    refunds, gate = [call("refund", cents=111), call("refund", cents=222)], Gate()
    await (agent := agent_of(refunds, "Paid", tools=shop.tools)).run("go", session="s")

    async def delay(route):
        await gate.hold()
        await route.continue_()

    async with console(agent, SESSION) as page:
        await page.route("**/answers?*", delay)
        await button(card(page, "111"), "Approve").click()
        await button(card(page, "222"), "Deny").click()
        async with page.expect_request("**/conversation?*"):  # it asks whose answer stands
            gate.opened.set()
        await expect(page.get_by_label("Reason (optional)")).to_be_focused()


async def test_it_is_worked_by_keyboard_alone(console, shop):
    async with console(await asking_for_refunds(shop, "mei", "omar")) as page:
        await tab_to(page, page.get_by_role("link", name="Inbox"))
        await page.keyboard.press("Enter")
        await expect(page.locator(".inbox .scroller")).to_be_focused()
        await tab_to(page, button(card(page, "mei"), "Approve"))
        await page.keyboard.press("Enter")
        await expect(card(page, "mei")).to_be_focused()
        await page.keyboard.press("Enter")
        await tab_to(page, button(card(page, "omar"), "Edit"))
        await page.keyboard.press("Enter")
        await expect(page.get_by_label("cents")).to_be_focused()
        await page.keyboard.press("Escape")
        await expect(button(card(page, "omar"), "Approve")).to_be_focused()
        await expect(card(page, "mei")).to_contain_text("Approved by you")
    assert shop.ran == ["refund 1"]


async def test_a_customer_confirms_their_own_wait_during_a_takeover(console):
    @tool(approval=[turnlog.Gate("user")])
    def wire() -> str:
        return "sent"

    await (agent := agent_of(call("wire"), tools=[wire])).run("Pay", session="s", user="mei")
    await agent.takeover("s", user="mei", by="ann")
    async with console(agent, "#session=s", team_app(agent), user="mei") as page:
        await button(page, "Approve").click()
        await expect(page.locator(".call summary")).to_contain_text("done")


async def test_a_conversation_with_a_person_in_it_is_a_queue_for_the_team(browser, shop):
    agent, mei = await asking_for_refunds(shop, "mei"), {"session": "s", "user": "mei"}
    async with (
        served(team_app(agent)) as client,
        opened(browser, client.url, "#session=s&user=mei", user="ann") as ann,
        opened(browser, client.url, "#inbox", user="bob") as bob,
    ):
        await expect(button(bob, "Approve")).to_be_visible()
        await button(ann, "Take over").click()
        await expect(bob.locator("nav .sessions")).to_contain_text("with ann")
        await expect(waits(bob)).to_contain_text(["Waiting for ann, who has taken over."])
        await button(ann, "Approve").click()
        await expect(ann.locator(".call summary")).to_contain_text("done")
        await agent.run(Message.user("Is anyone there?"), **mei)
        await expect(waits(bob)).to_contain_text(["Is anyone there?"])
        await bob.get_by_role("link", name="Open the conversation").click()
        await button(bob, "Take over").click()
        await expect(bob.get_by_role("dialog")).to_contain_text("Take over from ann?")
        assert (await agent.latest_turn(**mei)).operator == "ann"
        await button(bob.get_by_role("dialog"), "Take over").click()
        await expect(bob.get_by_role("dialog")).to_be_hidden()
        await expect(ann.locator(".banner")).to_contain_text("Taken over by bob")
        await visit(ann, "#inbox")
        await expect(waits(ann)).to_have_count(1)
        await say(bob, "Bob here")
        await expect(waits(ann)).to_have_count(0)
        await expect(ann).to_have_title("turnlog")
