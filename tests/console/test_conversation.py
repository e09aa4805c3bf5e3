"""What a conversation shows."""

import re
from dataclasses import dataclass

import pytest
from playwright.async_api import expect

import turnlog
from tests.console.kit import (
    PHONE,
    SESSION,
    box,
    button,
    opened,
    overflows,
    replies,
    say,
    tab_to,
    team_app,
    turn,
    waits,
)
from tests.kit import agent_of
from tests.server.dictated import Dictated
from tests.server.live import served
from turnlog import Approve, Message, Middleware, ModelError, tool
from turnlog.server import Caller, create_app
from turnlog.testing import call

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_chat_shows_its_calls_its_timeline_and_its_place_in_the_list(console, shop):
    agent = agent_of(call("lookup", order="B7"), call("respond", content="It **shipped**."),
                     tools=shop.tools)  # fmt: skip
    async with console(agent) as page:
        await say(page, "Where is B7?")
        await expect(replies(page).locator("strong")).to_have_text("shipped")
        await expect(page.locator(".message")).to_have_text(["Where is B7?", "It shipped."])
        await page.locator(".call summary").click()
        await expect(page.locator(".call").get_by_text("B7 shipped")).to_be_visible()
        await expect(turn(page)).to_contain_text(re.compile(r"answered.*\d+ tokens"))
        await expect(turn(page).locator("li:not([data-kind=other])")).to_contain_text(
            ["Model", "lookup", "Model", "respond"]
        )
        await expect(page.locator("nav a[aria-current]")).to_contain_text("Where is B7?")


async def test_stop_keeps_the_text_as_interrupted_and_a_failure_can_be_tried_again(console):
    agent = agent_of()
    with agent.override(model=(model := Dictated())):
        async with console(agent) as page:
            await say(page, "Go")
            model.say("Half")
            await expect(replies(page)).to_have_text(["Half"])
            await button(page, "Stop").click()
            await expect(page.locator(".ending")).to_have_text("cancelled")
            await expect(replies(page)).to_have_text(["HalfInterrupted"])
            model.say(ModelError("no credit", "quota"), "Whole", None)
            await say(page, "Again")
            await expect(page.locator(".ending").last).to_contain_text("no credit")
            await button(page, "Try again").click()
            await expect(replies(page)).to_have_text(["HalfInterrupted", "Whole"])


async def test_a_refund_is_asked_for_and_approved_by_keyboard_alone(console, shop):
    async with console(agent_of(call("refund", cents=5), "Paid", tools=shop.tools)) as page:
        await expect(box(page)).to_be_focused()
        await page.keyboard.type("Refund")
        await page.keyboard.press("Shift+Enter")
        await page.keyboard.type("me\n")
        await expect(page.locator(".wait")).to_contain_text("Refunds need a manager")
        await page.reload()
        await tab_to(page, button(page, "Approve"), "Shift+Tab")
        assert shop.ran == [] and await page.locator(".message").inner_text() == "Refund\nme"
        await page.keyboard.press("Enter")
        await expect(replies(page)).to_have_text(["Paid"])
        await expect(box(page)).to_be_focused()
        await expect(page.locator(".call summary")).to_contain_text("Approved by you")
    assert shop.ran == ["refund 5"]


async def test_a_sub_agents_work_and_waits_are_nested_under_its_call(console, shop):
    child = agent_of(call("slow"), call("refund", cents=5), "Inner", name="clerk", tools=shop.tools)
    async with console(agent_of(call("clerk", task="Pay"), "Outer", tools=[child])) as page:
        await say(page, "Go")
        nested = page.get_by_role("group", name="Sub-agent clerk")
        await expect(nested.locator("summary")).to_contain_text(["running"])
        shop.gate.opened.set()
        await expect(page.locator(".wait header")).to_contain_text("clerk › refund")
        await expect(nested.locator("summary")).to_contain_text(["done", "waiting"])
        await button(page, "Approve").click()
        await expect(nested.locator(".message.agent")).to_have_text("Inner")
        await expect(replies(page)).to_have_text(["Outer"])


async def test_an_operator_takes_over_replies_and_hands_back(console):
    await (agent := agent_of("Hi", "Back")).run("Hello", session="s", user="mei")
    async with console(agent, "#session=s&user=mei") as page:
        await expect(box(page)).to_be_disabled()
        await button(page, "Take over").click()
        await say(page, "Ann here")
        await expect(page.locator(".human")).to_contain_text("Operator · Local userAnn here")
        await agent.append(Message.user("Thanks"), session="s", user="mei")
        await button(page, "Hand back").click()
        await expect(replies(page)).to_contain_text(["Hi", "Ann here", "Back"])
        await expect(box(page)).to_be_disabled()


async def test_an_end_user_sees_a_status_where_an_operator_has_buttons(console, shop):
    agent = agent_of(call("refund", cents=987654), tools=shop.tools)
    app = create_app(agent, authenticate=lambda request: Caller("mei"))
    async with console(agent, app=app) as page:
        await say(page, "Refund")
        await expect(page.locator(".wait")).to_contain_text("Waiting for an operator.")
        await expect(page.locator(".wait button, .handover")).to_have_count(0)
        assert "987654" not in await page.content()


async def test_a_rewind_a_fork_and_a_delete_show(console):
    agent = agent_of("A", "B")
    for text in "ab":
        await agent.run(text, session="s")
    async with console(agent, SESSION) as page:
        await expect(replies(page)).to_have_text(["A", "B"])
        await agent.rewind("s", turn=2)
        await expect(page.locator(".message")).to_have_text(["a", "A"])
        await button(page, "Make a copy").click()
        await expect(page.locator("hgroup")).to_contain_text("session_")
        await button(page, "Delete").click()
        await expect(page.get_by_role("dialog")).to_contain_text("aLocal user · session_")
        await button(page.get_by_role("dialog"), "Delete").click()
        await expect(page.get_by_role("heading", name="New chat")).to_be_visible()
    assert [info.session for info in await agent.sessions()] == ["s"]


async def test_on_a_dark_phone_everything_fits_and_is_in_reach(console, shop):
    wide = f"{'w' * 300}\n```\n{'x' * 300}\n```\n{'a|' * 60}\n{'-|' * 60}\n" + "more\n\n" * 40
    await (agent := agent_of([wide, call("pick_date")], tools=shop.tools)).run("Hi", session="s")
    async with console(agent, color_scheme="dark", **PHONE) as page:
        await button(page, "Menu").tap()
        await page.locator(".sessions a").tap()
        await expect(button(page, "Provide")).to_be_in_viewport()
        assert not await overflows(page)
        await button(page, "Notes and turns").tap()
        await expect(turn(page)).to_be_in_viewport()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 27)")
        await button(page, "Menu").tap()
        await button(page, "Light or dark").tap()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


async def test_a_gates_role_a_partial_call_and_a_revised_answer_show(console, shop):
    class Revise(Middleware):
        async def on_agent(self, ctx, inputs, next):
            result = await next(inputs)
            return result.replace(text=result.text.upper())

    @tool(approval=[turnlog.Gate("user"), turnlog.Gate("supervisor")])
    def wire() -> str:
        raise turnlog.Suspend("The bank confirms")

    script = call("wire"), call("respond", content="sorry")
    agent = agent_of(*script, tools=[wire, shop.respond], middleware=[Revise()])
    async with console(agent) as page:
        await say(page, "Pay")
        for role in ("customer", "supervisor"):
            await expect(waits(page)).to_contain_text(f"Role: {role}")
            await button(page, "Approve").click()
        await expect(waits(page)).to_contain_text("The bank confirms")
        await button(page, "Deny").click()
        await page.keyboard.press("Enter")
        await expect(page.locator(".call summary")).to_contain_text("what it had done stands")
        await expect(page.locator(".call summary")).to_contain_text("it may have run")
        await expect(replies(page)).to_have_text(["SORRY"])


async def test_an_edited_terminal_call_shows_the_call_the_edit_and_the_result(console):
    @tool(terminal=True, approval=True)
    def close(code: str) -> str:
        return f"closed as {code}"

    agent = agent_of(call("close", code="spam"), tools=[close])
    [wait] = (await agent.run("go", session="s")).pending
    await agent.run(Approve(wait.id, {"code": "solved"}, by="ann"), session="s")
    async with console(agent, SESSION) as page:
        shown = ["spam", "solved", "Approved by ann", "closed as solved"]
        await expect(page.locator(".call :is(dd, pre)")).to_have_text(shown, use_inner_text=True)


@dataclass
class Ticket:
    topic: str


async def test_structured_output_is_shown(console):
    agent = agent_of(lambda request: call(request.tools[0].name, topic="billing"), output=Ticket)
    async with console(agent) as page:
        await say(page, "Sort this")
        await expect(page.locator(".output dd")).to_have_text(["billing"])


async def test_a_long_conversation_loads_from_its_end_and_forgets_what_is_redacted(console):
    agent = agent_of(then="ok")
    for n in range(60):
        await agent.run(f"Message {n}", session="s")
    async with console(agent, SESSION) as page:
        said = page.locator(".message.user")
        await expect(said.last).to_be_in_viewport()
        await expect(said).to_have_count(25)
        await button(page, "Show earlier messages").click()
        await expect(said).to_have_text([f"Message {n}" for n in range(10, 60)])
        await expect(said.nth(25)).to_be_in_viewport()
        await agent.redact("s", (await agent.history("s"))[-2].id)
        await expect(said.last).to_have_text("[redacted]")
        await page.get_by_role("link", name="Turn 60").click()
        await expect(page.locator(".seen")).to_have_count(20)
        await button(page, "Show earlier messages").click()
        await expect(page.locator(".seen")).to_have_count(119)


async def test_notes_and_ratings_reach_other_operators_and_not_the_customer(browser):
    await (agent := agent_of("Hi")).run("Hello", session="s", user="mei")
    address = "#session=s&user=mei"
    async with (
        served(team_app(agent)) as client,
        opened(browser, client.url, address, user="ann") as ann,
        opened(browser, client.url, address, user="bob") as bob,
        opened(browser, client.url, address, user="mei") as mei,
    ):
        await ann.get_by_label("Add a note").fill("Asked twice before")
        await ann.keyboard.press("Enter")
        await expect(bob.locator(".notes")).to_contain_text("Asked twice beforeann")
        await button(ann, "Bad reply").click()
        await button(mei, "Good reply").click()
        await expect(button(mei, "Good reply")).to_have_attribute("aria-pressed", "true")
        await expect(bob.locator(".opinion")).to_have_count(2)
        await expect(bob.locator(".feedback")).to_contain_text("mei: Good reply")
        await expect(mei.locator(".notes, .opinion")).to_have_count(0)
