"""Timers, reminders, notices, and messages that come while a turn runs."""

import asyncio
from datetime import timedelta

import pytest

from tests.kit import Gate, Process, S, agent_of, on_entry, texts
from turnlog import (
    Context,
    Deny,
    InvalidInput,
    Key,
    Message,
    Middleware,
    ModelError,
    NotDone,
    Resolve,
    Sessions,
    StoreError,
    Suspend,
    UnknownSession,
    tool,
)
from turnlog.harness import Permissions
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel, call


async def follow_up(ctx: Context):
    await ctx.schedule("Ask how it went", after=0)


class NoPasswords(Middleware):
    async def on_input(self, ctx, message):
        return ctx.stop("No passwords") if "password" in message.text else message


async def test_a_timer_fires_once_among_many_workers(sqlite_url):
    async with agent_of(call("follow_up"), "Bye", tools=[follow_up], store=sqlite_url) as agent:
        await agent.run("Hi", **S)
        workers = [agent_of("How was it?", tools=[follow_up], store=agent.store) for _ in range(4)]
        results = await asyncio.gather(*(worker.recover() for worker in workers * 2))
        assert [result.text for each in results for result in each] == ["How was it?"]
        assert [m.role for m in await agent.history("s")][-2:] == ["system", "assistant"]


async def test_a_timer_is_stored_with_its_calls_result_or_not_at_all():
    store = MemoryStore()
    dying = Process(store, on_entry("settled", "die_before"))
    with pytest.raises(StoreError):
        await agent_of(call("follow_up"), tools=[follow_up], store=dying).run("Hi", **S)
    assert await Sessions(store).timers("s") == []


class Payments:
    """A worker dies in a tool that has set its follow-up, and another takes over."""

    def __init__(self, where, reconcile=None):
        self.store, self.where, self.gate = MemoryStore(), where, Gate()

        async def pay(ctx: Context):
            await ctx.schedule("Send the receipt", after=60, key="receipt")
            await ctx.schedule("Still there?", after=90, unless_reply=True)
            await self.gate.hold()

        async def pay_in_a_step(ctx: Context):
            await ctx.step("pay", pay, ctx)

        body = pay_in_a_step if where == "step" else pay
        options = {"background": where == "background", "resumable": where == "step"}
        self.tool = tool(body, name="pay", reconcile=reconcile, **options)

    def worker(self, *script):
        if self.where != "sub-agent":
            return agent_of(*script, then="OK", tools=[self.tool], store=self.store)
        clerk = agent_of(*script, then="OK", name="clerk", tools=[self.tool])
        script = [call("clerk", task="Pay") for _ in script]
        return agent_of(*script, then="OK", tools=[clerk], store=self.store)

    async def crash(self):
        first = self.worker(call("pay"))
        await first.start("Pay", **S)
        await self.gate.reached.wait()
        await first.aclose(timeout=0)
        assert await first.timers("s") == []
        async with self.worker() as other:
            await other.recover()
        return other


async def timer_texts(agent, session="s"):
    return [timer.text for timer in await agent.timers(session)]


WHERE = pytest.mark.parametrize("where", ["turn", "step", "background", "sub-agent"])


@WHERE
@pytest.mark.parametrize("happened", [True, False])
async def test_the_timers_of_a_call_that_was_cut_off_wait_for_its_resolution(where, happened):
    agent = await Payments(where).crash()
    [unknown], copy = await agent.unresolved(), await agent.fork("s")
    await agent.run("Hello?", **S)
    assert await timer_texts(agent) == []
    for session in "s", copy:
        await agent.run(Resolve(unknown.id, happened=happened), session=session)
    assert (await timer_texts(agent), await timer_texts(agent, copy)) == (
        ["Send the receipt"] * happened,
        [],
    )


@WHERE
@pytest.mark.parametrize("happened", [True, False])
async def test_reconcile_brings_the_timers_of_its_call_and_its_own(where, happened):
    async def find(ctx, args):
        await ctx.schedule("Say sorry", after=30)
        if not happened:
            raise NotDone

    agent = await Payments(where, find).crash()
    assert await timer_texts(agent) == ["Say sorry", "Send the receipt", "Still there?"] * happened


@WHERE
async def test_a_later_reconcile_sets_a_timer_once_though_it_repeats_the_body(where):
    async def find(ctx, args):
        if is_down:
            raise ConnectionError
        await ctx.schedule("Send it now", after=0, key="receipt")

    is_down = True
    agent = await Payments(where, find).crash()
    is_down = False
    await agent.run("Hello?", **S)
    assert [e.text for e in await agent.events("s") if e.type == "scheduled"] == ["Send it now"]


@pytest.mark.parametrize("verb", ["run", "steer", "append", "queue", "takeover"])
async def test_a_timer_that_a_message_drops_gives_an_event(verb):
    gate = Gate()
    async with agent_of("Hello", gate.line("OK"), then="OK") as agent:
        await agent.run("Hi", **S)
        await agent.schedule("Still there?", after=60, key="k", unless_reply=True, **S)
        if verb == "queue":
            await agent.notify("News", wait=False, **S)
            await gate.reached.wait()
            await agent.start("Yes", if_running="queue", **S)
        gate.opened.set()
        if verb == "takeover":
            await agent.takeover("s")
        if verb != "queue":
            await getattr(agent, verb.replace("takeover", "run"))(Message.user("Yes"), **S)
    dropped = [(e.key, e.fired) for e in await agent.events("s") if e.type == "unscheduled"]
    assert (dropped, await agent.timers("s")) == ([("k", False)], [])


@pytest.mark.parametrize("ending", ["cancel", "rewind", "deny"])
async def test_a_message_behind_a_wait_is_answered_once_unless_it_is_taken_back(shop, ending):
    agent = agent_of(call("refund", cents=5), "At nine", tools=shop.tools)
    [wait] = (await agent.run("Go", **S)).pending
    await agent.run("When do you open?", if_pending="queue", **S)
    await agent.fork("s")  # which owes no reply
    if ending == "deny":
        await agent.run(Deny(wait.id), **S)
    await (agent.rewind("s", turn=1) if ending == "rewind" else agent.cancel("s"))
    assert [r.session for r in await agent.recover()] == ["s"] * (ending == "cancel")
    assert await agent.recover() == []
    assert (await texts(agent))[1:] == ["When do you open?", "At nine"] * (ending != "rewind")


async def test_a_sub_agents_timer_is_the_sessions():
    clerk = agent_of(call("follow_up"), "Set", name="clerk", tools=[follow_up])
    agent = agent_of(call("clerk", task="x"), "Bye", "How was it?", tools=[clerk])
    await agent.run("Hi", **S)
    assert [result.text for result in await agent.recover()] == ["How was it?"]


async def test_timers_are_replaced_dropped_and_not_live_in_a_fork():
    agent = agent_of(then="OK")
    await agent.run("Hi", **S)
    await agent.schedule("Old", after=-5, key="k", **S)
    await agent.schedule("New", after=timedelta(hours=1), key="k", **S)
    await agent.schedule("Still there?", after=0, unless_reply=True, **S)
    await agent.run("Yes", **S)
    assert ([timer.text for timer in await agent.timers("s")], await agent.recover()) == (
        ["New"],
        [],
    )
    assert await agent.timers(await agent.fork("s")) == []
    assert (await agent.prune(0), await agent.unschedule("k", **S)) == (1, True)
    assert (await agent.timers("s"), await agent.unschedule("k", **S)) == ([], False)


@pytest.mark.parametrize("after", ["soon", float("nan"), None, True])
async def test_what_is_no_time_is_refused(after):
    await (agent := agent_of("OK")).run("Hi", **S)
    with pytest.raises(InvalidInput, match="after must be"):
        await agent.schedule("Later", after=after, **S)


async def test_a_reminder_is_given_once_and_wakes_no_model(shop):
    agent = agent_of(call("refund", cents=5), tools=[tool(shop.refund, remind_after=0)])
    [wait] = (await agent.run("Go", **S)).pending
    assert (await agent.recover(), await agent.recover()) == ([], [])
    assert [event.wait for event in await agent.events("s") if event.type == "reminder"] == [wait]
    assert (await agent.sessions())[0].due is None


@pytest.mark.parametrize("background", [False, True])
async def test_a_reminder_is_remembered_only_while_anything_waits(shop, background):
    refund = tool(shop.refund, remind_after=0, background=background)
    agent = agent_of(call("refund", cents=5), then="OK", tools=[refund])
    await agent.run("Go", **S)
    await agent.recover()
    await agent.run("And now?", if_pending="cancel", **S)
    await agent.recover()
    assert [event.type for event in await agent.events("s")].count("reminder") == 1
    async with agent._logs.reading(Key("default", "s")) as log:
        assert len(log.state.reminded) == background


async def test_a_notice_is_the_applications_and_is_answered_once():
    agent = agent_of("Hello", "It has shipped", middleware=[NoPasswords()])
    with pytest.raises(UnknownSession):
        await agent.notify("Shipped", **S)
    await agent.run("Hi", **S)
    results = [await agent.notify("Shipped", key="k", **S) for _ in range(2)]
    assert [result.text for result in results] == ["It has shipped"] * 2
    assert [m.role for m in await agent.history("s")] == [
        "user",
        "assistant",
        "system",
        "assistant",
    ]
    for verb in agent.notify, lambda text, **where: agent.schedule(text, after=0, **where):
        with pytest.raises(InvalidInput, match="No passwords"):
            await verb("The password is 1", **S)


async def test_a_notice_that_is_not_yet_answered_outlasts_a_rewind():
    agent = agent_of("Hello", "It has shipped")
    await agent.run("Hi", **S)
    await Sessions(agent.store).notify("Shipped", **S)
    await agent.rewind("s", turn=1)
    assert [result.text for result in await agent.recover()] == ["It has shipped"]
    assert [m.text for m in agent.model.requests[-1].messages] == ["[System message]\nShipped"]


async def test_a_session_that_is_deleted_before_its_notice_is_answered_logs_no_error(caplog):
    async with agent_of("Hello") as agent:
        await agent.run("Hi", **S)
        await agent.notify("Shipped", wait=False, **S)
        await agent.delete("s")
    assert (caplog.messages, await agent.sessions()) == ([], [])


async def test_a_sweep_answers_a_notice_but_does_not_try_a_failed_turn_again():
    agent = agent_of(ModelError("no", "auth"), ModelError("no", "auth"))
    await asyncio.gather(agent.run("Hi", **S), return_exceptions=True)
    await Sessions(agent.store).notify("Shipped", **S)
    assert [(result.turn, result.reason) for result in await agent.recover()] == [(2, "failed")]
    assert await agent.recover() == []


async def test_a_notice_and_a_timer_wait_behind_a_wait_and_for_the_handback(shop):
    agent = agent_of(call("refund", cents=5), "Seen", "Back", tools=shop.tools)
    [wait] = (await agent.run("Go", **S)).pending
    assert (await agent.notify("One", **S)).reason == "suspended"
    await agent.run(Deny(wait.id), **S)
    assert agent.model.requests[-1].messages[-1].text.endswith("One")
    await agent.takeover("s")
    await agent.schedule("Two", after=0, **S)
    assert (await agent.recover(), (await agent.notify("Three", **S)).reason) == ([], "taken_over")
    await agent.handback("s")
    assert [result.text for result in await agent.recover()] == ["Back"]


async def test_three_quick_messages_are_stored_at_once_and_get_one_reply(sqlite_url):
    gate = Gate()
    async with agent_of(gate.line("A"), "B", store=sqlite_url, middleware=[NoPasswords()]) as agent:
        first = await agent.start("0", if_running="queue", **S)
        await gate.reached.wait()
        turns = [await agent.start(n, key=n, if_running="queue", **S) for n in "1223"]
        blocked = await agent.run("my password", if_running="queue", **S)
        assert await agent.notify("Shipped", **S) is None
        queued = [e.message.text for e in await agent.events("s") if e.type == "queued"]
        assert (queued, blocked.reason) == (["1", "2", "3", "Shipped"], "stopped")
        gate.opened.set()
        assert [(await turn.result()).text for turn in (first, *turns)] == ["A", *"BBBB"]
        assert await texts(agent) == ["0", "A", "1", "2", "3", "Shipped", "B"]


async def test_a_burst_on_a_new_session_loses_nothing():
    async with agent_of(then="OK") as agent:
        await asyncio.gather(*(agent.run(n, if_running="queue", **S) for n in "12345"))
    assert sorted(text for text in await texts(agent) if text != "OK") == [*"12345"]


@pytest.mark.parametrize("own_model", [False, True])
async def test_a_queued_message_outlives_its_sender_and_keeps_its_set_up(own_model):
    gate = Gate()
    first = agent_of(gate.line("never"))
    await first.start("0", **S)
    await gate.reached.wait()
    await first.start("1", if_running="queue", model=ScriptedModel() if own_model else None, **S)
    await first.aclose(timeout=0)
    results = await agent_of("A", "B", store=first.store).recover()
    assert [r.text or r.reason for r in results] == ["A", "failed" if own_model else "B"]


async def test_a_guard_in_on_agent_keeps_a_message_from_being_queued():
    seen, gate = [], Gate()

    class Old(Middleware):
        async def on_agent(self, ctx, inputs, next):
            seen.extend(inputs)
            return await next(inputs)

    agent = agent_of(gate.line("A"), "B", middleware=[Old()])
    await agent.start("0", **S)
    second = asyncio.create_task(agent.run("1", if_running="queue", **S))
    await gate.reached.wait()
    gate.opened.set()
    assert ((await second).text, seen) == ("B", ["0", "1"])
    assert "queued" not in [event.type for event in await agent.events("s")]


async def test_the_key_of_a_held_message_names_the_turn_that_answered_it(shop):
    agent = agent_of(call("refund", cents=5), "At nine.", tools=shop.tools)
    await agent.run("Refund", **S)
    await agent.run("When do you open?", key="k", if_pending="queue", **S)
    await agent.cancel("s")
    await agent.recover()
    assert (await agent.run("When do you open?", key="k", **S)).text == "At nine."


async def test_no_message_of_a_burst_gets_the_reply_to_a_timer_that_came_due_after_it():
    gate = Gate()
    script = gate.line("Hello"), call("follow_up"), "To both", "To the timer"
    agent = agent_of(*script, tools=[follow_up])
    await agent.start("Hi", **S)
    await gate.reached.wait()
    burst = [await agent.start(text, if_running="queue", **S) for text in ("One", "Two")]
    gate.opened.set()
    assert [(await each.result()).text for each in burst] == ["To both", "To both"]
    assert [result.text for result in await agent.recover()] == ["To the timer"]


@pytest.mark.parametrize("middleware", [[], [Permissions(allow=["wire"])]])
async def test_a_sub_agents_tool_keeps_its_timer_when_it_waits(middleware):
    async def wire(ctx: Context):
        await ctx.schedule("Chase the bank", after=60, key="chase")
        raise Suspend("The bank has it")

    clerk = agent_of(call("wire"), name="clerk", tools=[wire], middleware=middleware)
    agent = agent_of(call("clerk", task="Pay"), tools=[clerk.as_tool()])
    assert (await agent.run("Go", **S)).reason == "suspended"
    assert [timer.key for timer in await agent.timers("s")] == ["chase"]
