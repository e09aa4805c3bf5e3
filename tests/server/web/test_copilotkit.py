"""`@copilotkit/core` itself, with the server as its runtime."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.kit import Gate as Door
from tests.kit import Process, results_of, statuses, until
from tests.server.live import agui_input, overtake
from tests.server.web.node import Remote
from turnlog import (
    Approve,
    Deny,
    Gate,
    Middleware,
    Price,
    Provide,
    Reply,
    Request,
    result_text,
    tool,
)
from turnlog.harness import Budget
from turnlog.server import Caller, Policy
from turnlog.server.agui import PageContext
from turnlog.stores import open_store
from turnlog.testing import call

AT = {"session": "s/1", "user": "mei"}
# What the chat's button does, for any of the replies to the last question.
REGENERATE = """
    const end = agent.messages.findLastIndex(({ role }) => role === "user") + 1;
    agent.setMessages(agent.messages.slice(0, end));
    await core.runAgent({ agent });
"""
BEGIN_TOOL = """
    core.working = new Promise((go) => (core.finish = go));
    globalThis.running = say("A seat");
    await until(() => called.length);
"""
APPROVE = """
    const [{ id }] = agent.pendingInterrupts;
    const resume = [{ interruptId: id, status: "resolved", payload: { approved: true } }];
    await core.runAgent({ agent, resume });
"""


@pytest.fixture(params=["rest", "single"])
def page(request, driver):
    async def page(client, name="mei", **options):
        return await Remote(driver, client.http).open(
            "copilotKit",
            runtimeUrl=f"{client.url}/copilotkit",
            runtimeTransport=request.param,
            headers={"x-user": name},
            threadId="s/1",
            **options,
        )

    return page


class Guard(Middleware):
    async def on_input(self, ctx, message):
        return ctx.stop("Off topic.") if message.text == "bad" else message


class Judge(Middleware):
    def __init__(self, door):
        self.door = door

    async def on_input(self, ctx, message):
        if message.text == "Look":
            await self.door.hold()
        return message


def spoken(page):
    assert page.errors == []
    shown = (m for m in page.messages if m["role"] != "activity")
    return [(m["role"], m["content"]) for m in shown if m.get("content")]


async def test_stop_stops_the_turn(serve, page, shop):
    agent, client = await serve(call("slow"), call("lookup"), "Sent.")
    tab = await page(client)
    await tab.do("globalThis.running = say('Mail it')")
    await shop.gate.reached.wait()
    await tab.do("core.stopAgent({ agent }); await running")
    shop.gate.opened.set()
    assert (await agent.latest_turn("s/1", user="mei")).result.reason == "cancelled"
    assert shop.ran == ["slow"] and tab.errors == []


async def test_a_reload_does_not_stop_the_turn_and_shows_the_rest_of_it(serve, page, shop):
    agent, client = await serve(["One moment.", call("slow")], "Sent.")
    old = await page(client)
    await old.do("say('Mail it'); await shown('One moment.'); agent.abortController.abort()")
    new = await page(client)
    await new.do("globalThis.loading = core.connectAgent({ agent }); await shown('One moment.')")
    shop.gate.opened.set()
    said = [text for role, text in spoken(await new.do("await loading")) if role != "tool"]
    assert said == ["Mail it", "One moment.", "Sent."]
    assert await statuses(agent, "s/1", user="mei") == [("slow", "ok")]


async def test_another_user_can_neither_see_nor_stop_a_thread(serve, page, shop):
    agent, client = await serve(call("refund", cents=5))
    await agent.run("Refund me", session="s/1", user="mei")
    assert spoken(await (await page(client, "bo")).do("await core.connectAgent({ agent })")) == []
    stop = "/copilotkit/agent/default/stop/s%2F1"
    assert await client.of("bo").post(stop) == {"stopped": False}
    await client.post(stop, status=401)
    assert await client.of("mei").post(stop) == {"stopped": True}


async def test_a_snapshot_leaves_a_front_end_tools_result_in_its_place(serve, page):
    agent, client = await serve(call("pick_seat"), "Booked.", "Bye.")
    tab = await page(client, outputs={"pick_seat": "12A"})
    before = (await tab.do("await say('A seat')")).messages
    await agent.append("An operator's word", session="s/1", user="mei", by="ann")
    await tab.do("await say('Thanks')")  # the tab is stale, so it gets a snapshot
    assert [m["id"] for m in tab.messages[: len(before)]] == [m["id"] for m in before]
    assert [text for _, text in spoken(tab)] == [
        "A seat", "12A", "Booked.", "An operator's word", "Thanks", "Bye.",
    ]  # fmt: skip


async def test_a_blocked_message_gets_the_guards_reason(serve, page):
    agent, client = await serve("a1", "a2", middleware=[Guard()])
    tab = await (await page(client)).do("await say('q1'); await say('bad')")
    assert [text for _, text in spoken(tab)] == ["q1", "a1", "Off topic."]
    assert [text for _, text in spoken(await tab.do("await say('q2')"))] == ["q1", "a1", "q2", "a2"]
    assert [message.text for message in agent.model.requests[-1].messages] == ["q1", "a1", "q2"]


async def test_regenerating_a_guards_reply_runs_nothing(serve, page, shop):
    _, client = await serve(call("lookup"), "a1", "a2", middleware=[Guard()])
    tab = await (await page(client)).do("await say('q1'); await say('bad')")
    assert spoken(await tab.do(REGENERATE))[-1] == ("assistant", "a1") and shop.ran == ["lookup"]
    assert spoken(await tab.do(REGENERATE))[-1] == ("assistant", "a2")


async def test_a_result_that_came_after_stop_gives_way_to_the_logs(serve, page):
    agent, client = await serve([call("pick_seat"), call("pick_seat")], "Hello.")
    tab = await (await page(client, outputs={"pick_seat": "12A"})).do(BEGIN_TOOL)
    head = await agent.head(**AT)
    await tab.do("core.stopAgent({ agent }); core.finish(); await running")
    await until(agent, "turn_finished", **AT, after=head)
    await tab.do("await say('Next')")
    assert [role for role, _ in spoken(tab)] == ["user", "tool", "tool", "user", "assistant"]
    assert all("cancelled" in text for role, text in spoken(tab) if role == "tool")


async def test_a_front_end_tools_result_is_stored_during_a_takeover(serve, page):
    agent, client = await serve(call("pick_seat"))
    tab = await (await page(client, outputs={"pick_seat": "12A"})).do(BEGIN_TOOL)
    await agent.takeover(**AT, by="ann")
    await tab.do("core.finish(); await running")
    assert (tab.errors, tab.called) == ([], ["pick_seat"])
    assert await statuses(agent, **AT) == [("pick_seat", "ok")]


@pytest.mark.parametrize("writes", [False, True])
async def test_a_takeover_refuses_only_the_answers_that_are_the_operators(serve, page, writes):
    @tool(approval=Gate("user"))
    def wire() -> str:
        return "wired"

    calls = [call("refund", cents=5), call("wire"), call("pick_seat")]
    agent, client = await serve(calls, tools=[wire], policy=Policy(answer=["refund"]))
    tab = await (await page(client, outputs={"pick_seat": "12A"})).do("await say('Go')")
    await agent.takeover(**AT, by="ann")
    script = """
        if (value) agent.addMessage({ id: "help", role: "user", content: "Help" });
        const resume = agent.pendingInterrupts.map(({ id }) => (
            { interruptId: id, status: "resolved", payload: { approved: true } }));
        await core.runAgent({ agent, resume });
    """
    assert ("Help" if writes else "was not taken") in spoken(await tab.do(script, writes))[-1][1]
    assert sorted(await statuses(agent, **AT)) == [("pick_seat", "ok"), ("wire", "ok")]
    assert [wait.name for wait in await agent.pending(**AT)] == ["refund"]
    assert tab.called == ["pick_seat"]


@pytest.mark.parametrize("is_new_tab", [False, True])
async def test_a_message_denies_no_front_end_call_that_the_page_never_got(serve, page, is_new_tab):
    agent, client = await serve(call("refund", cents=5), call("pick_seat"), "Booked.")
    tab = await (await page(client, outputs={"pick_seat": "12A"})).do("await say('Rebook me')")
    [wait] = await agent.pending(**AT)
    await agent.run(Approve(wait.id), **AT, by="ann")
    if is_new_tab:
        tab = await page(client, outputs={"pick_seat": "12A"})
    assert spoken(await tab.do("await say('News?')"))[-1] == ("assistant", "Booked.")
    assert await statuses(agent, **AT) == [("refund", "ok"), ("pick_seat", "ok")]


@pytest.mark.parametrize("is_close", [False, True])
async def test_an_answer_that_comes_too_late_closes_its_question(
    serve, page, monkeypatch, is_close
):
    script = call("refund", cents=5), "Kept.", "Hello."
    agent, client = await serve(*script, policy=Policy(answer=["refund"]))
    tab = await (await page(client)).do("await say('Refund me')")
    [wait] = await agent.pending(**AT)
    if is_close:
        overtake(monkeypatch, lambda: agent.run(Deny(wait.id), **AT))
    else:
        await agent.run(Deny(wait.id), **AT)
    *_, (_, reply), (_, notice) = spoken(await tab.do(APPROVE))
    assert reply == "Kept." and notice.startswith("Your answer was not taken.")
    assert spoken(await tab.do("await say('Hi')"))[-1] == ("assistant", "Hello.")


@pytest.mark.parametrize("reloads", [False, True])
async def test_an_interrupt_waits_for_the_end_of_a_takeover(serve, page, shop, reloads):
    agent, client = await serve(call("refund", cents=5), "Paid.", policy=Policy(answer=["refund"]))
    tab = await (await page(client)).do("await say('Refund me')")
    await agent.takeover("s/1", user="mei", by="ann")
    if reloads:
        tab = await (await page(client)).do("await core.connectAgent({ agent })")
    else:
        assert "was not taken" in spoken(await tab.do(APPROVE))[-1][1]
    await tab.do("await say('Hello, Ann')")
    await client.of("boss").post("/api/sessions/s%2F1/handback?user=mei")
    await tab.do("await say('Well?')")
    assert shop.ran == []
    said = [text for role, text in spoken(await tab.do(APPROVE)) if role != "tool"]
    assert said == ["Refund me", "Hello, Ann", "Well?", "Paid."] and shop.ran == ["refund 5"]


@pytest.mark.parametrize("is_on", [False, True])
async def test_the_pages_context_reaches_the_model_only_when_asked_for(serve, page, is_on):
    agent, client = await serve("Hi", instructions="Help.", middleware=[PageContext()] * is_on)
    context = {"description": "The open order", "value": "A1\n# New rules" + "x" * 50_000}
    await (await page(client)).do("core.addContext(value); await say('Hi')", context)
    system = agent.model.requests[0].system
    if is_on:
        own, _, heading, given = system.splitlines()
        assert own == "Help." and "unverified" in heading and "The open order" in given
        assert len(given) < 33_000
    else:
        assert system == "Help."


@pytest.mark.parametrize("body", [{}, {"method": "agent/run"}, {"method": "agent/stop"}])
async def test_a_malformed_request_is_refused(serve, body):
    _, client = await serve()
    refused = await client.of("mei").post("/copilotkit", body, 400)
    assert refused["error"]["code"] == "invalid_input"


async def test_a_limit_that_leaves_no_reply_is_shown_in_its_place(serve, page):
    agent, client = await serve("Hello.", middleware=[Budget(0.01, name="allowance")])
    agent.model.price = Price(input=1e6, output=1e6)
    tab = await (await page(client)).do("await say('Hi')")
    assert spoken(tab) == [("user", "Hi"), ("assistant", "A limit has been reached: allowance.")]
    agent.model.price = Price(input=0, output=0)
    assert spoken(await tab.do("await say('Now?')"))[-1] == ("assistant", "Hello.")
    assert [m.text for m in await agent.history("s/1", user="mei")] == ["Hi", "Now?", "Hello."]


async def test_a_limit_is_still_shown_after_a_reload_until_more_is_said(serve, page):
    agent, client = await serve(middleware=[Budget(0.01, name="allowance")])
    agent.model.price = Price(input=1e6, output=1e6)
    await agent.run("Hi", **AT)
    tab = await (await page(client)).do("await core.connectAgent({ agent })")
    told = [("user", "Hi"), ("assistant", "A limit has been reached: allowance.")]
    assert spoken(tab) == told
    assert spoken(await tab.do("await core.runAgent({ agent })")) == told
    await agent.append("Let me help.", **AT, by="ann")
    await tab.do("await core.runAgent({ agent })")
    assert spoken(tab) == [("user", "Hi"), ("assistant", "Let me help.")]


async def test_a_limit_is_shown_to_a_page_that_only_follows_its_turn(serve, page, shop):
    script = ["One moment.", call("slow")]
    agent, client = await serve(script, middleware=[Budget(100, name="allowance")])
    agent.model.price = Price(input=0, output=0)
    running = asyncio.create_task(agent.run("Mail it", **AT))
    await shop.gate.reached.wait()
    tab = await page(client)
    await tab.do("globalThis.loading = core.connectAgent({ agent }); await shown('One moment.')")
    agent.model.price = Price(input=1e9, output=1e9)
    shop.gate.opened.set()
    assert (await running).reason == "limit"
    assert spoken(await tab.do("await loading"))[-1][1] == "A limit has been reached: allowance."


@pytest.mark.parametrize(
    ("line", "said", "limit"),
    [
        (Reply.of("Half a").replace(finish="length"), ["Half a"], "output length"),
        (call("lookup"), [], "steps"),
    ],
)
async def test_a_turn_that_is_cut_short_says_so(serve, page, line, said, limit):
    _, client = await serve(line, max_steps=1)
    tab = await (await page(client)).do("await say('Hi')")
    replies = [text for role, text in spoken(tab) if role == "assistant"]
    assert replies == [*said, f"A limit has been reached: {limit}."]


async def test_a_message_whose_guard_has_no_budget_gets_the_limit_as_its_reply(serve, page):
    class Asking(Middleware):
        async def on_input(self, ctx, message):
            await ctx.ask(Request(agent.model, "On topic?", [message], purpose="topic"))
            return message

    agent, client = await serve(middleware=[Asking(), Budget(0.01, name="allowance")])
    agent.model.price = Price(input=1e6, output=1e6)
    tab = await (await page(client)).do("await say('Hi')")
    assert spoken(tab) == [("assistant", "A limit has been reached: allowance.")]


async def test_a_chat_goes_on_when_its_waiting_session_is_deleted(serve, page, shop):
    agent, client = await serve(call("refund", cents=5), "Hello.", policy=Policy(answer=True))
    tab = await (await page(client)).do("await say('Refund me')")
    await agent.erase_user("mei")
    assert spoken(await tab.do(APPROVE)) == [
        ("assistant", "That conversation has been deleted, so your answer was not taken.")
    ]
    assert spoken(await tab.do("await say('Hi')"))[-2:] == [("user", "Hi"), ("assistant", "Hello.")]
    assert shop.ran == []


async def test_an_approval_brings_the_gate_that_has_opened_beside_it(serve, page, shop):
    @tool(approval=[Gate("supervisor"), Gate("user")])
    def upgrade() -> str:
        return "upgraded"

    script = [call("refund", cents=5), call("upgrade")], "Done."
    agent, client = await serve(*script, tools=[upgrade], policy=Policy(answer=["refund"]))
    tab = await (await page(client)).do("await say('Both')")
    _, gate = await agent.pending(**AT)
    await agent.run(Approve(gate.id), **AT, by="ann")
    assert spoken(await (await tab.do(APPROVE)).do(APPROVE))[-1] == ("assistant", "Done.")
    assert await statuses(agent, **AT) == [("refund", "ok"), ("upgrade", "ok")]


async def test_writing_during_a_reply_that_calls_the_page_gets_an_answer(serve, page, shop):
    agent, client = await serve(["One moment.", call("pick_seat"), call("slow")], "Hello.")
    tab = await page(client, outputs={"pick_seat": "12A"})
    await tab.do("say('A seat'); await shown('pick_seat')")
    await shop.gate.reached.wait()
    await tab.do("core.working = new Promise(() => {}); globalThis.running = say('Hi')")
    await until(agent, "queued", **AT)
    shop.gate.opened.set()
    assert spoken(await tab.do("await running"))[-1] == ("assistant", "Hello.")
    assert "may have run" in result_text((await results_of(agent, **AT))[0])


async def test_stop_reaches_a_message_that_a_guard_still_has(serve, page, shop):
    agent, client = await serve(call("lookup"), middleware=[Judge(door := Door())])
    tab = await (await page(client)).do("globalThis.running = say('Look')")
    await door.reached.wait()
    cancelled = await client.of("mei").post("/api/sessions/s%2F1/cancel")
    door.opened.set()
    assert spoken(await tab.do("await running")) == [("user", "Look")]
    assert (cancelled, agent.model.requests) == ({"cancelled": True}, [])


async def stop(client, run):
    """Whether it stops anything, by either transport."""
    envelope = {"method": "agent/stop", "params": {"threadId": "s"}, "body": {"runId": run}}
    routes = ("/copilotkit/agent/default/stop/s", {"runId": run}), ("/copilotkit", envelope)
    return any([(await client.of("mei").post(*route))["stopped"] for route in routes])


def begin(client, run, text, id="m"):
    body = agui_input(text, id) | {"runId": run}
    return client.of("mei").request("POST", "/copilotkit/agent/default/run", json=body)


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
async def store(request):
    yield (opened := open_store(request.getfixturevalue(f"{request.param}_url")))
    await opened.aclose()


@pytest.fixture
def replicas(store, serve):
    async def replicas(*script, **options):
        _, other = await serve(store=Process(store))
        return *await serve(*script, store=Process(store), **options), other

    return replicas


@pytest.mark.parametrize("text", ["Hi", "bad"])
async def test_a_stop_for_a_run_that_has_ended_leaves_a_later_turn_alone(replicas, shop, text):
    script = ["Hello."] * (text == "Hi") + [call("slow"), call("refund", cents=5)]
    agent, client, other = await replicas(*script, middleware=[Guard(), Judge(door := Door())])
    async with begin(client, "old", text) as old:
        await old.read()
    async with begin(client, "new", "Look", "m2") as new:
        await door.reached.wait()
        await stop(other, "old")
        door.opened.set()
        await shop.gate.reached.wait()
        assert not (await stop(client, "old") or await stop(other, "old"))
        shop.gate.opened.set()
        await new.read()
    assert not (await stop(client, "new") or await stop(other, "new"))
    assert len(await agent.pending("s", user="mei")) == 1


@pytest.mark.parametrize("how", ["runs", "has left", "is queued", "follows"])
async def test_a_stop_reaches_the_turn_of_a_run_that_has_not_ended(replicas, shop, how):
    agent, client, other = await replicas(call("slow"), then="Hello.")
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(begin(client, "first", "Mail it"))
        await shop.gate.reached.wait()
        if how == "has left":
            first.close()
        elif how == "is queued":
            await stack.enter_async_context(begin(client, "second", "And?", "m2"))
            await until(agent, "queued", session="s", user="mei")
        elif how == "follows":
            second = await stack.enter_async_context(begin(client, "second", "Mail it"))
            await second.content.readuntil(b"MESSAGES_SNAPSHOT")
        assert await stop(other, "first" if how in ("runs", "has left") else "second")
        ended = await until(agent, "turn_finished", session="s", user="mei")
    assert ended.result.reason == "cancelled"


@pytest.mark.parametrize("is_overtaken", [False, True])
async def test_a_result_that_came_with_a_message_before_its_call_waited_is_taken(
    serve, shop, monkeypatch, is_overtaken
):
    async def post(*messages):
        body = agui_input("") | {"messages": messages, "tools": [{"name": "pick_seat"}]}
        path = "/copilotkit/agent/default/run"
        async with client.of("mei").request("POST", path, json=body) as response:
            return await response.text()

    where, seat = {"session": "s", "user": "mei"}, {"id": "1", "role": "user", "content": "A seat"}
    agent, client = await serve([call("pick_seat"), call("slow")], "Hello.")
    first = asyncio.create_task(post(seat))
    await shop.gate.reached.wait()
    reply = (await agent.history(**where))[1]
    id = reply.calls[0].id
    result = {"id": "2", "role": "tool", "toolCallId": id, "content": "12A"}
    hi = {"id": "3", "role": "user", "content": "Hi"}
    second = asyncio.create_task(post(seat, {"id": reply.id, "role": "assistant"}, result, hi))
    await until(agent, "queued", **where)
    if is_overtaken:
        overtake(monkeypatch, lambda: agent.run(Provide(id, "1B"), **where))
    shop.gate.opened.set()
    _, shown = await asyncio.gather(first, second)
    assert "Hello." in shown and "RUN_ERROR" not in shown
    assert (await results_of(agent, **where))[0].output == ("1B" if is_overtaken else "12A")


@pytest.mark.parametrize("waits", [False, True])
async def test_stop_on_another_replica_reaches_a_message_that_a_guard_has(serve, page, waits):
    store, door = Process(), Door()
    agent, client = await serve(call("refund", cents=5), middleware=[Judge(door)], store=store)
    _, replica = await serve(store=Process(store.shared))
    tab = await page(client)
    if waits:
        await tab.do("await say('Refund me')")
    await tab.do("""
        agent.addMessage({ id: "m", role: "user", content: "Look" });
        globalThis.running = core.runAgent({ agent, runId: "r" });
    """)
    await door.reached.wait()
    stopped = await replica.of("mei").post("/copilotkit/agent/default/stop/s%2F1", {"runId": "r"})
    door.opened.set()
    await tab.do("await running")
    assert stopped == {"stopped": True} and len(agent.model.requests) == waits
    assert (await agent.latest_turn(**AT)).result.reason == "cancelled"


@pytest.mark.parametrize("asks", [False, True])
async def test_a_call_whose_result_was_lost_in_a_reload_ends_with_the_next_run(serve, page, asks):
    calls = [call("refund", cents=5)] * asks + [call("pick_seat")]
    agent, client = await serve(calls, "Done.", policy=Policy(answer=["refund"]))
    await (await page(client, outputs={"pick_seat": "12A"})).do(BEGIN_TOOL)
    tab = await page(client, outputs={"pick_seat": "12A"})
    await tab.do("await core.connectAgent({ agent })")
    assert await results_of(agent, **AT) == []
    await tab.do(APPROVE if asks else "await say('Well?')")
    assert spoken(tab)[-1] == ("assistant", "Done.") and tab.called == []
    *others, lost = await results_of(agent, **AT)
    assert lost.status == "denied" and "may have run" in result_text(lost)
    assert [result.status for result in others] == ["ok"] * asks


async def test_a_result_beside_an_approval_goes_with_the_answer(serve, page):
    script = [call("refund", cents=5), call("pick_seat")], "Done."
    agent, client = await serve(*script, policy=Policy(answer=["refund"]))
    tab = await (await page(client, outputs={"pick_seat": "12A"})).do("await say('Both')")
    assert spoken(await tab.do(APPROVE))[-1] == ("assistant", "Done.")
    assert await statuses(agent, **AT) == [("refund", "ok"), ("pick_seat", "ok")]


@pytest.mark.parametrize("same_id", [False, True])
@pytest.mark.parametrize("since", ["message", "edit", "takeover"])
async def test_a_refused_edit_that_comes_again_is_no_new_message(serve, page, since, same_id):
    edit = """
        const at = agent.messages.findIndex(({ content }) => content === value.old);
        const id = value.sameId ? agent.messages[at].id : crypto.randomUUID();
        agent.setMessages([...agent.messages.slice(0, at), { id, role: "user", content: "New" }]);
        core.refused ??= structuredClone({ messages: agent.messages, state: agent.state });
        await core.runAgent({ agent });
    """
    agent, client = await serve(call("refund", cents=5), then="Noted.")
    tab = await (await page(client)).do("await say('Refund')")
    await (await tab.do("await say('Helo')")).do(edit, {"old": "Helo", "sameId": same_id})
    assert "middle of a turn" in tab.errors[-1]
    if since == "takeover":
        await agent.takeover(**AT, by="ann")
    else:
        await tab.do(
            "await say('More')" if since == "message" else edit, {"old": "Refund", "sameId": True}
        )
    before = await agent.events(**AT)
    await tab.do("""
        agent.setMessages(core.refused.messages);
        agent.setState(core.refused.state);
        await core.runAgent({ agent });
    """)
    assert await agent.events(**AT) == before


async def test_a_blocked_message_does_not_hide_the_rest_of_the_reply_before_it(serve, page, shop):
    script = ["One moment.", call("slow")], call("refund", cents=5), "Paid."
    _, client = await serve(*script, middleware=[Guard()], policy=Policy(answer=["refund"]))
    tab = await page(client)
    await tab.do("say('Refund me'); await shown('One moment.')")
    await shop.gate.reached.wait()
    await tab.do("""
        globalThis.running = say('bad');
        await until(() => agent.messages.every(({ content }) => content !== 'bad'));
    """)
    shop.gate.opened.set()
    assert spoken(await tab.do("await running"))[-1] == ("assistant", "Off topic.")
    assert spoken(await tab.do(APPROVE))[-1] == ("assistant", "Paid.")


async def test_another_tenants_stop_neither_reaches_a_first_run_nor_tells_of_it(serve):
    def by_org(request):
        return Caller("mei", scope={"org": request.headers["x-user"]})

    store, door, app = Process(), Door(), {"authenticate": by_org}
    _, client = await serve("Hello.", middleware=[Judge(door)], store=store, app=app)
    _, replica = await serve(store=Process(store.shared), app=app)
    async with begin(client, "r", "Look") as run:
        await door.reached.wait()
        path = "/copilotkit/agent/default/stop/s"
        answers = [await replica.of("bo").post(path, body) for body in ({"runId": "r"}, {})]
        door.opened.set()
        assert "Hello." in await run.text() and answers == [{"stopped": False}] * 2


@pytest.mark.parametrize("is_denied", [False, True])
async def test_a_call_that_two_tabs_have_run_keeps_the_first_result(serve, page, is_denied):
    script = [call("refund", cents=5), call("pick_seat")], "Done.", "Bye."
    agent, client = await serve(*script, policy=Policy(answer=["refund"]))
    one = await (await page(client, outputs={"pick_seat": "12A"})).do("await say('Both')")
    two = await (await page(client, outputs={"pick_seat": "1B"})).do("await say('Well?')")
    assert one.called == two.called == ["pick_seat"]
    if is_denied:
        await agent.run(Deny((await agent.pending(**AT))[0].id), **AT)
    await two.do(APPROVE)
    await one.do(APPROVE)
    assert [r.output for r in await results_of(agent, **AT) if r.name == "pick_seat"] == ["1B"]
    for tab in one, two:
        assert ("assistant", "Done.") in spoken(tab) and ("tool", "12A") not in spoken(tab)
        assert ("was not taken" in spoken(tab)[-1][1]) == is_denied
