"""A message that is sent before the page has had the end of its last stream."""

from contextlib import AsyncExitStack

import pytest

from tests.kit import Gate, statuses
from tests.server.live import by_header, served
from tests.server.web.test_ai_sdk import (
    AT,
    BEGIN,
    EDIT,
    GIVE,
    SAY,
    SETTLED,
    NoPasswords,
    essence,
    module,
    page,
)
from turnlog import Agent, Middleware
from turnlog.server import Policy, create_app
from turnlog.testing import call

__all__ = ["module", "page"]

TOOLS = {"tools": {"locate": {}}}
POLICY = Policy(answer=["refund"])
# Sends a message to the server at `value[1]`, and returns when that has taken the request.
ALSO = """
    const { fetch } = chat.transport;
    await new Promise((go) => {
        chat.transport.fetch = (url, init) => fetch(`${value[1]}/ai-sdk`, init).finally(go);
        chat.sent = [...(chat.sent ?? []), chat.sendMessage({ text: value[0] })];
    });
    chat.transport.fetch = fetch;
"""
RESUME = """
    const before = chat.messages;
    globalThis.sending = chat.resumeStream();
    await until(() => chat.messages !== before);
"""
ENDED = "await sending; await Promise.all(chat.sent ?? [])"
# The next stream gets as far as the first chunk with `value` in it, and then waits for `chat.flow`.
STALL = """
    const { fetch } = chat.transport;
    const flows = new Promise((go) => (chat.flow = go));
    chat.stalled = new Promise((stall) => (chat.transport.fetch = async (url, init) => {
        chat.transport.fetch = fetch;
        const chunks = (await (await fetch(url, init)).text()).split(/(?<=\\n\\n)/);
        const rest = chunks.splice(chunks.findIndex((chunk) => chunk.includes(value)));
        return new Response(ReadableStream.from(async function* () {
            yield chunks.join("");
            setImmediate(stall);
            if (!(await flows)) throw new TypeError("network error");
            yield rest.join("");
        }()).pipeThrough(new TextEncoderStream()));
    }));
    globalThis.sending = chat.sendMessage({ text: "Hi" });
    await chat.stalled;
"""


class WholeTurns(Middleware):
    """With this, a message is not stored until the running turn has ended."""

    async def on_agent(self, ctx, inputs, next):
        return await next(inputs)


@pytest.fixture
async def replicas(serve, shop):
    """Serves a script twice over one store. Gives an agent, its client and the other's URL."""
    async with AsyncExitStack() as stack:

        async def replicas(*script, **options):
            agent, client = await serve(*script, policy=POLICY, **options)
            other = Agent(agent.model, tools=shop.tools, store=agent.store, **options)
            app = create_app(other, authenticate=by_header, policy=POLICY, recover_every=None)
            return agent, client, (await stack.enter_async_context(served(app))).url

        yield replicas


async def has_the_last_reply(tab):
    await tab.do("await until(() => !chat.openRequests)")
    assert (tab.status, tab.error, tab.words[-1]) == ("ready", None, "Noted.")
    assert essence(tab.messages[-1:]) == essence((await tab.client.get("/ai-sdk/s/messages"))[-1:])


@pytest.mark.parametrize("middleware", [[], [WholeTurns()]], ids=["queued", "held_up"])
@pytest.mark.parametrize("more", [["Well?"], ["Well?", "Hello?"]], ids=["one", "two"])
@pytest.mark.parametrize("asked", ["locate", "slow_locate", "refund"])
async def test_a_page_with_several_streams_is_asked_once(
    replicas, page, shop, asked, more, middleware
):
    last = call("refund", cents=5) if asked == "refund" else call("locate")
    script = ["Looking.", call("slow"), last], "Noted."
    agent, client, elsewhere = await replicas(*script, middleware=middleware)
    tab = await page(client, outputs={"locate": "Oslo"} if asked == "locate" else {}, body=TOOLS)
    await tab.do(BEGIN, "Looking.")
    await shop.gate.reached.wait()
    for words in more:
        await tab.do(ALSO, [words, elsewhere])
    shop.gate.opened.set()
    await tab.do(ENDED)
    assert tab.called == ([] if asked == "refund" else ["locate"])
    if asked == "refund":
        assert [state for _, state in tab.calls].count("approval-requested") == 1
        await tab.answer(True, "Noted.")
    elif asked == "slow_locate":
        await tab.do(GIVE, "Oslo")
    await has_the_last_reply(await tab.do(SETTLED, "Noted."))
    assert await statuses(agent, **AT) == [("slow", "ok"), (last.name, "ok")]


@pytest.mark.parametrize("middleware", [[], [WholeTurns()]], ids=["queued", "held_up"])
async def test_a_resumed_stream_leaves_the_call_to_a_later_message(
    replicas, page, shop, middleware
):
    script = ["Looking.", call("slow")], call("locate"), "Noted."
    agent, client, elsewhere = await replicas(*script, middleware=middleware)
    tab = await page(client, outputs={"locate": "Oslo"}, body=TOOLS)
    await tab.do(f"{BEGIN}; await chat.stop()", "Looking.")
    await shop.gate.reached.wait()
    await (await tab.load()).do(RESUME)
    await tab.do(ALSO, ["Well?", elsewhere])
    shop.gate.opened.set()
    await has_the_last_reply(await tab.do(f"{ENDED}; {SETTLED}", "Noted."))
    assert tab.called == ["locate"]
    assert await statuses(agent, **AT) == [("slow", "ok"), ("locate", "ok")]


@pytest.mark.parametrize("loads", [False, True])
@pytest.mark.parametrize("asked", [call("locate"), call("refund", cents=5)], ids=["tool", "gate"])
async def test_a_message_from_another_tab_takes_nothing_from_the_first(
    replicas, page, shop, asked, loads
):
    agent, client, elsewhere = await replicas(["Looking.", call("slow")], asked, "Noted.")
    one, two = await page(client, body=TOOLS), await page(client, body=TOOLS)
    await one.do(BEGIN, "Looking.")
    await shop.gate.reached.wait()
    if loads:
        await two.load()
    await two.do(ALSO, ["Well?", elsewhere])
    shop.gate.opened.set()
    await two.do(ENDED)
    await one.do(ENDED)
    await (one.do(GIVE, "Oslo") if asked.name == "locate" else one.answer(True, "Noted."))
    assert await statuses(agent, **AT) == [("slow", "ok"), (asked.name, "ok")]
    assert (one.status, one.error, one.words[-1]) == ("ready", None, "Noted.")


async def test_a_blocked_message_leaves_the_call_to_the_first_stream(replicas, page, shop):
    script = ["Looking.", call("slow")], call("locate")
    _, client, elsewhere = await replicas(*script, middleware=[NoPasswords()])
    tab = await (await page(client, body=TOOLS)).do(BEGIN, "Looking.")
    await shop.gate.reached.wait()
    await tab.do(f"{ALSO}; await chat.sent[0]", ["My password", elsewhere])
    shop.gate.opened.set()
    assert (await tab.do(ENDED)).called == ["locate"]


async def test_a_second_message_before_the_session_exists_has_no_tool_run_twice(replicas, page):
    door = Gate()

    class Slow(Middleware):
        async def on_input(self, ctx, message):
            if message.text == "Hi":
                await door.hold()
            return message

    agent, client, elsewhere = await replicas(call("locate"), "Noted.", middleware=[Slow()])
    tab = await (await page(client, body=TOOLS)).do(
        "globalThis.sending = chat.sendMessage(value)", {"text": "Hi"}
    )
    await door.reached.wait()
    await tab.do(ALSO, ["Well?", elsewhere])
    door.opened.set()
    assert (await tab.do(ENDED)).called == ["locate"]
    assert [wait.name for wait in await agent.pending(**AT)] == ["locate"]


async def test_blocked_messages_leave_nothing_in_the_store(serve, page):
    agent, client = await serve(middleware=[NoPasswords()])
    await (await (await page(client)).do(SAY, "My password")).do(SAY, "My other password")
    assert [key async for key in agent.store.logs()] == []


async def test_a_call_that_crosses_a_message_on_the_way_is_not_handed_over_again(replicas, page):
    agent, client, elsewhere = await replicas(["Looking.", call("locate")], "Noted.")
    tab = await page(client, outputs={"locate": "Oslo"}, body=TOOLS)
    await tab.do(STALL, "tool-input")
    await tab.do(f"{ALSO}; await chat.sent[0]; chat.flow(true); {ENDED}", ["Well?", elsewhere])
    await has_the_last_reply(tab)
    assert (tab.called, await statuses(agent, **AT)) == (["locate"], [("locate", "cancelled")])


async def test_an_edit_of_a_message_that_was_overtaken_is_asked_again(replicas, page, shop):
    script = ["Looking.", call("slow")], "a1", "a2", call("locate"), "Noted."
    _, client, elsewhere = await replicas(*script)
    tab = await (await page(client, outputs={"locate": "Oslo"}, body=TOOLS)).do(BEGIN, "Looking.")
    await tab.do(ALSO, ["Well?", elsewhere])
    shop.gate.opened.set()
    await (await tab.do(ENDED)).do(EDIT, ["Where am I?", 0])
    await (await tab.do(SETTLED, "Noted.")).agrees_with_the_log()


@pytest.mark.parametrize(
    "chunk", ["text-end", "tool-input", "tool-approval", "data-wait", "finish"]
)
async def test_a_stream_that_is_cut_off_at_an_approval_keeps_its_text(serve, page, chunk):
    agent, client = await serve(["Looking.", call("refund", cents=5)], "Noted.", policy=POLICY)
    tab = await (await page(client)).do(STALL, chunk)
    await tab.do(f"chat.flow(false); await sending; {SAY}", "Well?")
    if chunk in ("text-end", "tool-input", "tool-approval"):  # it was not shown, so it is now
        await tab.answer(True, "Noted.")
    await has_the_last_reply(tab)
    assert tab.words == ["Hi", "Looking.", "Well?", "Noted."]
    assert not await agent.pending(**AT)
