"""The console, in Chromium."""

import re
import shutil
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

import turnlog
from tests.kit import Gate, agent_of, results_of, texts
from tests.server.dictated import Dictated
from tests.server.live import served
from turnlog import Media, Message, Middleware, ModelError, Source, tool
from turnlog.server import Caller, create_app
from turnlog.testing import call

pytestmark = pytest.mark.asyncio(loop_scope="module")

SESSION = "#session=s&user=default"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
HOSTILE = (
    '<img src="/leak" onerror="window.owned=1"><script>window.owned=1</script> '
    "![pixel](http://127.0.0.1/leak) [click](javascript:window.owned=1) [d](data:text/html,x)"
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=path)


@pytest.fixture
def console(browser):
    """Opens the console of an agent. A script error, or a request elsewhere, fails the test."""

    @asynccontextmanager
    async def console(agent, address="", app=None, **device):
        faults = []

        async def guard(route):
            if route.request.url.startswith(f"{client.url}/") and "leak" not in route.request.url:
                return await route.continue_()
            faults.append(route.request.url)
            return await route.abort()

        app = app or create_app(agent, drain_seconds=0)
        async with served(app) as client, await browser.new_context(**device) as context:
            page = await context.new_page()
            await page.route(re.compile(r"^(?!.*/(api|console)/)"), guard)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
            await page.goto(f"{client.url}/{address}")
            yield page
        assert faults == []

    return console


def box(page):
    return page.locator(".composer textarea")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def replies(page):
    return page.locator(".items > .message.agent")


async def say(page, text):
    await box(page).fill(text)
    await box(page).press("Enter")


async def tab_to(page, target, key="Tab"):
    await expect(target).to_be_visible()
    for _ in range(30):
        if await target.evaluate("node => node === document.activeElement"):
            return
        await page.keyboard.press(key)
    raise AssertionError(f"The keyboard does not reach {target}.")


async def test_a_chat_shows_its_calls_its_timeline_and_its_place_in_the_list(console, shop):
    agent = agent_of(call("lookup", order="B7"), call("respond", content="It **shipped**."),
                     tools=shop.tools)  # fmt: skip
    async with console(agent) as page:
        await say(page, "Where is B7?")
        await expect(replies(page).locator("strong")).to_have_text("shipped")
        await expect(page.locator(".message")).to_have_text(["Where is B7?", "It shipped."])
        await page.locator(".call summary").click()
        await expect(page.get_by_text("B7 shipped")).to_be_visible()
        turn = page.locator(".turn")
        await expect(turn).to_contain_text(re.compile(r"terminal tool.*\d+ tokens"))
        await expect(turn.locator("li")).to_contain_text(["Model", "lookup", "Model", "respond"])
        await expect(page.locator("nav a[aria-current]")).to_contain_text("Where is B7?")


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
            await expect(page.locator(".turn")).to_contain_text("completed")
            await expect(page.locator(".message")).to_have_text(["Count", "One two"])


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
        await expect(page.locator(".call summary")).to_contain_text("approved by default")
    assert shop.ran == ["refund 5"]


async def test_the_inbox_edits_denies_and_provides(console, shop):
    long = 2**63 + 1
    calls = call("refund", cents=long), call("refund", cents=7), call("pick_date")
    agent = agent_of(*calls, then="ok", tools=shop.tools)
    for user in ("mei", "omar", "lena"):
        await agent.run("go", session="../a/b", user=user)
    async with console(agent, "#inbox") as page:
        mei, omar, lena = (page.locator(".wait", has_text=u) for u in ("mei", "omar", "lena"))
        await expect(mei).to_contain_text(str(long))
        await button(mei, "Edit").click()
        for wrong, problem in (("{", "not JSON"), ('{"cents": "x"}', "refused")):
            await mei.get_by_label("Arguments").fill(wrong)
            await button(mei, "Approve with edits").click()
            await expect(mei.get_by_role("alert")).to_contain_text(problem)
        await mei.get_by_label("Arguments").fill(f'{{"cents": {long + 1}}}')
        await button(mei, "Approve with edits").click()
        await expect(mei).to_have_count(0)
        await button(omar, "Deny").click()
        await page.keyboard.type("Too late\n")
        await expect(omar).to_have_count(0)
        await lena.get_by_role("textbox").fill("2027")
        await button(lena, "Provide").click()
        await expect(page.get_by_text("Nothing is waiting.")).to_be_visible()
    assert shop.ran == [f"refund {long + 1}"]
    assert (await results_of(agent, "../a/b", user="omar"))[0].reason == "Too late"
    assert (await results_of(agent, "../a/b", user="lena"))[0].output == "2027"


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
        await expect(page.locator(".turn")).to_contain_text("已完成")
    assert await texts(agent, (await agent.sessions())[0].session) == ["你好", "你好！"]


async def test_hostile_text_stays_text_everywhere(console):
    @tool(approval=HOSTILE)
    def pay(to: str) -> str: ...

    def fetch() -> str:
        return HOSTILE

    script = call("fetch"), [HOSTILE, call("pay", to=f"\u202e{HOSTILE}")]
    agent = agent_of(*script, tools=[fetch, pay])
    asked = Message.user(HOSTILE, Media("image/png", url="http://127.0.0.1/leak"))
    await agent.run(asked, session="<b>s</b>", user="<i>u</i>")
    async with console(agent, "#inbox") as page:
        await expect(page.locator(".wait dd")).to_have_text(f"\\u202e{HOSTILE}")
        await page.locator(".wait a").click()
        await expect(page.locator(".user .said")).to_have_text(HOSTILE)
        await expect(replies(page)).to_contain_text("<script>window.owned=1</script>")
        await expect(replies(page).locator("a")).to_have_text(["Image: pixel"])
        await expect(page.locator(".call pre").nth(1)).to_have_text(HOSTILE)
        await expect(page.locator("body :is(script, hgroup b, hgroup i), main img")).to_have_count(
            0
        )
        assert await page.evaluate("window.owned") is None
        markup = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }"
        assert await page.evaluate(markup) == "TypeError"


MARKDOWN = {
    "**a** *b* `c` ~~d~~": "<p><strong>a</strong> <em>b</em> <code>c</code> <del>d</del></p>",
    "**a *b* c**": "<p><strong>a <em>b</em> c</strong></p>",
    "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
    "***a***": "<p><strong><em>a</em></strong></p>",
    "是**“对”**的": "<p>是<strong>“对”</strong>的</p>",
    "look_up_order, 2 * 3 * 4, \\*": "<p>look_up_order, 2 * 3 * 4, *</p>",
    "# A\r\nb\n\n---": "<h2>A</h2><p>b</p><hr>",
    "```py\n<b>\n\n**x**": "<pre><code>&lt;b&gt;\n\n**x**</code></pre>",
    "> a\n> b": "<blockquote><p>a\nb</p></blockquote>",
    "3. a\n   - b\n\n4. c": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>",
    "a|b\n-|-\n1|x\\|y": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td>1</td><td>x|y</td></tr></tbody></table></div>",
    "See https://a.example/b.": "<p>See <a>https://a.example/b</a>.</p>",
    "(https://a.example/x_(y))": "<p>(<a>https://a.example/x_(y)</a>)</p>",
    "[a](https://a.example/x_(y)) z": "<p><a>a</a> z</p>",
}


async def test_markdown(console):
    render = """async (texts) => {
        const { markdown } = await import("./console/markdown.js");
        return texts.map((text) => markdown(text).innerHTML.replace(/ [a-z-]+="[^"]*"/g, ""));
    }"""
    async with console(agent_of()) as page:
        assert await page.evaluate(render, list(MARKDOWN)) == list(MARKDOWN.values())
        unclosed = [mark * 20_000 for mark in ("> ", "- ", "[", "*a ", "`", "_a ", "[a](", "|-\n")]
        assert all(await page.evaluate(render, unclosed))


async def test_a_sub_agents_work_and_waits_are_nested_under_its_call(console, shop):
    child = agent_of(call("slow"), call("refund", cents=5), "Inner", name="clerk", tools=shop.tools)
    async with console(agent_of(call("clerk", task="Pay"), "Outer", tools=[child])) as page:
        await say(page, "Go")
        nested = page.get_by_role("group", name="Sub-agent clerk")
        await expect(nested.locator("summary")).to_contain_text(["running"])
        shop.gate.opened.set()
        await expect(page.locator(".wait header")).to_contain_text("clerk › refund")
        await button(page, "Approve").click()
        await expect(nested.locator(".message.agent")).to_have_text("Inner")
        await expect(replies(page)).to_have_text(["Outer"])


async def test_an_operator_takes_over_replies_and_hands_back(console):
    await (agent := agent_of("Hi", "Back")).run("Hello", session="s", user="mei")
    async with console(agent, "#session=s&user=mei") as page:
        await expect(box(page)).to_be_disabled()
        await button(page, "Take over").click()
        await say(page, "Ann here")
        await expect(page.locator(".human")).to_contain_text("Operator · defaultAnn here")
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


async def test_a_token_comes_from_the_dialog_or_the_address(console):
    app = create_app(agent := agent_of("Hi"), token="s3cret")
    async with console(agent, "#token=wrong", app) as page:
        await page.get_by_role("textbox", name="Access token").fill("s3cret")
        await page.keyboard.press("Enter")
        await say(page, "Hello")
        await expect(replies(page)).to_have_text(["Hi"])
    async with console(agent, "#token=s3cret", app) as page:
        await expect(page.locator(".sessions")).to_contain_text("Hello")
        assert "s3cret" not in page.url


async def test_a_message_whose_response_was_lost_is_not_sent_twice(console):
    async def lose(route):
        await route.fetch()
        await route.abort()

    async with console(agent := agent_of((gate := Gate()).line("Hi"))) as page:
        await page.route("**/messages?*", lose, times=1)
        await say(page, "Hello")
        await expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
        await box(page).press("Enter")
        gate.opened.set()
        await expect(page.locator(".message")).to_have_text(["Hello", "Hi"])
    assert [info.turns for info in await agent.sessions()] == [1]


async def test_a_rewind_a_fork_and_a_delete_show(console):
    agent = agent_of("A", "B")
    for text in "ab":
        await agent.run(text, session="s")
    async with console(agent, SESSION) as page:
        await expect(replies(page)).to_have_text(["A", "B"])
        await agent.rewind("s", turn=2)
        await expect(page.locator(".message")).to_have_text(["a", "A"])
        await button(page, "Fork").click()
        await expect(page.locator("hgroup")).to_contain_text("session_")
        await button(page, "Delete").click()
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
        overflows = "nodes => nodes.some((node) => node.scrollWidth > node.clientWidth)"
        assert not await page.locator("html, body, .scroller").evaluate_all(overflows)
        await button(page, "Timeline").tap()
        await expect(page.locator(".turn")).to_be_in_viewport()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 27)")
        await button(page, "Menu").tap()
        await button(page, "Light or dark").tap()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.parametrize("count", [1, 2])
async def test_a_second_click_does_not_answer_the_card_that_slid_under_it(console, shop, count):
    refunds = [call("refund", cents=1), call("refund", cents=2)]
    await (agent := agent_of(refunds, "Paid", tools=shop.tools)).run("go", session="s")
    async with console(agent, SESSION) as page:
        await expect(page.locator(".wait")).to_have_count(2)
        await page.clock.install()
        await page.clock.pause_at(await page.evaluate("Date.now() / 1000 + 1"))
        await button(page, "Approve").first.click()
        while await page.locator(".wait").count() > 1:
            await page.clock.run_for(1)  # frames go on, far slower than the server does
        place = await button(page, "Approve").bounding_box()
        await page.mouse.move(place["x"] + 5, place["y"] + 5)
        await page.mouse.down(click_count=count)
        await page.mouse.up(click_count=count)
        await expect(button(page, "Approve")).to_be_enabled()
        assert shop.ran == ["refund 1"]
        await page.clock.resume()
        await button(page, "Approve").click()
        await expect(page.locator(".wait")).to_have_count(0)


async def test_the_page_starts_anew_when_the_cookie_is_someone_elses(console):
    await (agent := agent_of("Private")).run("Hello", session="s", user="mei")
    app = create_app(agent, authenticate=lambda request: Caller(request.cookies.get("me", "mei")))
    async with console(agent, "#session=s", app) as page:
        await expect(replies(page)).to_have_text(["Private"])
        await page.evaluate("document.cookie = 'me=omar'")
        await expect(page.locator("hgroup")).to_contain_text("omar")
        assert "Private" not in await page.content()


async def test_sources_are_listed_under_a_reply_as_text_and_links(console):
    def search() -> list[Source]:
        return [Source("A.", HOSTILE, id="a"), Source("B.", "Help", "https://shop.example/", "b")]

    async with console(agent_of(call("search"), "Yes [^a] [^b].", tools=[search])) as page:
        await say(page, "Go")
        await expect(page.locator(".source")).to_have_text([f"[^a] {HOSTILE}", "[^b] Help"])
        await expect(page.locator(".source a")).to_have_attribute("href", "https://shop.example/")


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
        for role in ("user", "supervisor"):
            await expect(page.locator(".wait")).to_contain_text(f"Role: {role}")
            await button(page, "Approve").click()
        await expect(page.locator(".wait")).to_contain_text("The bank confirms")
        await button(page, "Deny").click()
        await page.keyboard.press("Enter")
        await expect(page.locator(".call summary")).to_contain_text("what it had done stands")
        await expect(replies(page)).to_have_text(["SORRY"])
