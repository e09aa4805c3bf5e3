"""A message is sent once, always; and the screen says what became of it."""

import pytest
from playwright.async_api import expect

from tests.console.kit import SESSION, box, button, replies, say, turn, visit
from tests.kit import Gate, agent_of, texts
from tests.server.dictated import Dictated
from turnlog import Agent, Middleware, ModelError
from turnlog.testing import ScriptedModel, call

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def said_in(agent):
    [info] = await agent.sessions()
    return [m.text for m in await agent.history(info.session) if m.role == "user"]


async def test_a_reload_picks_up_a_running_turn_and_an_unsent_message(console):
    agent = agent_of()
    with agent.override(model=(model := Dictated())):
        async with console(agent) as page:
            await say(page, "Count")
            model.say("One ")
            await expect(replies(page)).to_have_text(["One"])
            await box(page).fill("not yet")
            await page.reload()
            await expect(replies(page)).to_have_text(["One"])
            await expect(box(page)).to_have_value("not yet")
            model.say("two")
            await expect(replies(page)).to_have_text(["One two"])
            model.say(None)
            await expect(turn(page)).to_contain_text("completed")
            await expect(page.locator(".message")).to_have_text(["Count", "One two"])


async def test_enter_that_picks_a_chinese_word_does_not_send(console):
    async with console(agent := agent_of("你好！"), locale="zh-CN") as page:
        await expect(box(page)).to_be_focused()
        ime = await page.context.new_cdp_session(page)
        composing = {"text": "nihao", "selectionStart": 5, "selectionEnd": 5}
        await ime.send("Input.imeSetComposition", composing)
        enter = {"type": "rawKeyDown", "key": "Enter", "code": "Enter"}
        await ime.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 13})
        await ime.send("Input.insertText", {"text": "你好"})
        # Safari ends the composition first, and then sends this.
        await ime.send("Input.dispatchKeyEvent", enter | {"windowsVirtualKeyCode": 229})
        await expect(box(page)).to_have_value("你好")
        await page.keyboard.press("Enter")
        await expect(turn(page)).to_contain_text("已完成")
    assert await texts(agent, (await agent.sessions())[0].session) == ["你好", "你好！"]


async def test_a_message_whose_response_was_lost_is_not_sent_twice(console):
    async def lose(route):
        await route.fetch()
        await route.abort()

    async with console(agent := agent_of((gate := Gate()).line("Hi"))) as page:
        await page.route("**/messages?*", lose, times=1)
        async with page.expect_response("**/messages?*"):
            await say(page, "Hello")
        gate.opened.set()
        await expect(page.locator(".message")).to_have_text(["Hello", "Hi"])
    assert [info.turns for info in await agent.sessions()] == [1]


async def test_follow_ups_arrive_once_after_a_reload_and_leave_stop_working(console):
    agent, words = agent_of((gate := Gate()).line("Never"), then="Noted"), [*"0123456"]
    async with console(agent) as page:
        await say(page, words[0])
        await gate.reached.wait()
        for word in words[1:]:
            await say(page, word)
        await page.reload()
        await expect(page.locator(".message.user .said")).to_have_text(words)
        await expect(page.locator(".held")).to_have_count(6)
        await expect(box(page)).to_have_value("")
        await button(page, "Stop").click()
        await expect(page.locator(".ending")).to_contain_text("cancelled")
        await expect(page.locator(".outgoing")).to_have_count(0)
        await expect(page.locator(".message.user .said")).to_have_text(words)
        await expect(page.locator(".message").last).to_have_text("Noted")
    assert await said_in(agent) == words


async def test_a_follow_up_arrives_though_its_writer_has_left_and_the_turn_is_long(console):
    agent = agent_of((gate := Gate()).line("One"), "Two", busy_seconds=0.2)
    async with console(agent) as page:
        await say(page, "First")
        await gate.reached.wait()
        async with page.expect_response(lambda reply: "Second" in (reply.request.post_data or "")):
            await say(page, "Second")
            await visit(page, "#sessions")
        gate.opened.set()
        await expect(page.locator(".results")).to_contain_text("Turns: 2")
    assert await said_in(agent) == ["First", "Second"]


async def test_a_blocked_message_is_kept_and_a_held_one_is_marked(console, shop):
    class NoCards(Middleware):
        async def on_input(self, ctx, message):
            return ctx.stop("No card numbers.") if "6222" in message.text else message

    agent = agent_of(call("refund", cents=5), "Paid", tools=shop.tools, middleware=[NoCards()])
    async with console(agent) as page:
        await say(page, "Refund to 6222 0000")
        await expect(page.get_by_role("alert")).to_have_text("Not sent: No card numbers.")
        await expect(box(page)).to_have_value("Refund to 6222 0000")
        await expect(page.locator(".message, .blank", has_text="deleted")).to_have_count(0)
        await say(page, "Refund")
        await expect(button(page, "Approve")).to_be_visible()
        await say(page, "Hurry")
        await expect(page.locator(".held")).to_contain_text("HurryHeld")
        await button(page, "Approve").click()
        await expect(replies(page)).to_have_text(["Paid"])
        await expect(page.locator(".held")).to_have_count(0)


async def test_a_message_that_cannot_be_taken_says_why_and_is_kept(console):
    class Keyless(ScriptedModel):
        def check(self, messages):
            raise ModelError("No key is set.", "auth")

    async with console(Agent(Keyless(), store="memory://")) as page:
        await say(page, "Hello")
        await expect(page.get_by_role("alert")).to_have_text("Not sent: The model failed (auth).")
        await expect(box(page)).to_have_value("Hello")


async def test_a_session_that_is_deleted_elsewhere_goes_and_can_begin_anew(console):
    await (agent := agent_of("Old", "New", "Newer")).run("Before", session="s")
    async with console(agent, SESSION) as page:
        await expect(replies(page)).to_have_text(["Old"])
        await agent.delete("s")
        await expect(page.locator(".blank")).to_contain_text("has been deleted")
        await say(page, "After")
        await expect(page.locator(".message")).to_have_text(["After", "New"])
        await agent.delete("s")
        await agent.run("Elsewhere", session="s")
        await expect(page.locator(".message")).to_have_text(["Elsewhere", "Newer"])


async def test_a_session_that_is_begun_anew_between_its_page_and_its_stream_is_read_again(console):
    await (agent := agent_of("Old", "New")).run("Before", session="s")

    async def begin_anew(route):
        await agent.delete("s")
        await agent.run("Elsewhere", session="s")
        await route.continue_()

    async with console(agent, "#inbox") as page:
        await page.route("**/stream?*", begin_anew, times=1)
        await visit(page, SESSION)
        await expect(page.locator(".message")).to_have_text(["Elsewhere", "New"])
