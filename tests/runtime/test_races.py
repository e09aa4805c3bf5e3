"""Races between a session's writer and the work that goes on beside it."""

import asyncio
import threading
from contextlib import suppress

import pytest

from tests.kit import Gate, Process, S, agent_of, on_entry, results_of, statuses, until
from turnlog import (
    Approve,
    Context,
    Key,
    Middleware,
    ModelError,
    NotDone,
    Provide,
    SessionBusy,
    Sessions,
    StoreError,
    tool,
)
from turnlog.runtime import call_leases
from turnlog.stores import MemoryStore
from turnlog.testing import call

KEY = Key("default", "s")


async def lose_lease(store, id):
    """Let the lease of a background call run out, as it does when its worker is frozen."""
    key, owner = next(lease for lease in store.leases if lease[0].session == id)
    await store.shared.renew(key, owner, 0)


class Leasing(Process):
    leases = ()

    async def lease(self, key, owner, seconds):
        self.leases += ((key, owner),)
        return await super().lease(key, owner, seconds)


@pytest.mark.parametrize("background", [False, True])
async def test_a_parent_that_lost_the_end_of_its_sub_agent_is_told_the_truth(shop, background):
    def desk(*script, store):
        lines = [call("lookup"), call("refund", cents=5)]
        clerk = agent_of(*lines, name="clerk", tools=shop.tools)
        return agent_of(
            *script, then="OK", tools=[clerk.as_tool(background=background)], store=store
        )

    store = MemoryStore()
    async with desk(call("clerk", task="Pay"), store=store) as first:
        await first.run("Go", **S)
    dying = Process(store, lambda batch: "die_before" if batch.info else None)
    with pytest.raises(StoreError):
        await desk(store=dying).run("Never mind", rewind=1, **S)
    async with desk(store=store) as agent:
        await agent.run(Approve((await agent.pending("s"))[0].id), **S)
    [result] = await results_of(agent)
    assert result.output == "The sub-agent ended as cancelled. It had run lookup, and that stands."
    assert shop.ran == ["lookup"]


async def test_a_cancel_that_races_with_a_background_sub_agent_still_ends_it(shop):
    class Overtaken(Process):
        async def append(self, key, batch):
            if key.part.startswith("call") and not shop.gate.opened.is_set():
                shop.gate.opened.set()
                while (await self.shared.read(key, 0, 0)).version == batch.expected:
                    await asyncio.sleep(0)
            return await super().append(key, batch)

    async def forever(request):
        await asyncio.Future()

    clerk = agent_of(call("slow"), forever, name="clerk", tools=shop.tools)
    tools = [clerk.as_tool(background=True)]
    async with agent_of(call("clerk", task="x"), "Begun", tools=tools) as agent:
        await agent.run("Go", **S)
        await shop.gate.reached.wait()
        try:
            await agent_of(store=Overtaken(agent.store)).cancel("s", background=True)
        finally:
            await agent.aclose(timeout=0)
    [result] = await results_of(agent)
    assert (result.status, "It had run slow" in result.reason) == ("unknown", True)


async def test_a_replaced_worker_does_not_fail_the_sub_agent_that_another_has_taken_over(shop):
    def desk(*script, clerk, store):
        tools = [agent_of(clerk, name="clerk").as_tool(background=True)]
        return agent_of(*script, then="OK", tools=tools, store=store)

    old, new = shop.gate, type(shop.gate)()
    store = Leasing()
    store.watch = lambda key, wake: lambda: None  # so it does not hear that it was replaced
    first = desk(call("clerk", task="x"), clerk=old.line("Stale"), store=store)
    await first.run("Go", **S)
    await old.reached.wait()
    await lose_lease(store, (await until(agent_of(store=store.shared), "deferred")).id)
    async with desk(clerk=new.line("Fresh"), store=store.shared) as other:
        await other.recover()
        await new.reached.wait()
        old.opened.set()
        await first.aclose()
        new.opened.set()
    assert [result.output for result in await results_of(other)] == ["Fresh"]


async def test_a_result_that_comes_from_a_replaced_worker_brings_its_timer(shop):
    @tool(background=True)
    async def book(ctx: Context):
        await ctx.schedule("Check in", after=60)
        await shop.gate.hold()

    store = Leasing()
    store.watch = lambda key, wake: lambda: None
    other = agent_of("OK", tools=[book], store=store.shared)
    async with agent_of(call("book"), then="OK", tools=[book], store=store) as first:
        await first.run("Go", **S)
        await lose_lease(store, (await until(other, "deferred")).id)
        await other.recover()
        shop.gate.opened.set()
    assert (await until(other, "resolved")).happened
    assert [timer.text for timer in await other.timers("s")] == ["Check in"]


async def test_a_timer_that_is_set_in_a_step_outlasts_a_question():
    @tool(resumable=True)
    async def book(ctx: Context):
        await ctx.step("hold", lambda: ctx.schedule("Release the seat", after=60))
        await ctx.input("Sure?")

    agent = agent_of(call("book"), tools=[book])
    await agent.run("Go", **S)
    assert [timer.text for timer in await agent.timers("s")] == ["Release the seat"]


class DiesAtAResult(Process):
    """Dies before it stores any result, even in the log of a sub-agent in the background."""

    async def append(self, key, batch):
        self.dead |= any(data.startswith(b'{"type":"settled"') for data in batch.entries)
        return await super().append(key, batch)


@pytest.mark.parametrize("key", [None, "parcel"])
@pytest.mark.parametrize("background", [False, True])
async def test_a_sub_agents_call_that_runs_again_does_not_set_its_timer_again(background, key):
    @tool(idempotent=True)
    async def ship(ctx: Context):
        await ctx.schedule("Has it come?", after=0, key=key)

    def desk(store, *script):
        clerk = agent_of(*script[1:], then="Shipped", name="clerk", tools=[ship])
        tools = [clerk.as_tool(background=background)]
        return agent_of(*script[:1], then="OK", tools=tools, store=store, lease_seconds=0.2)

    shared = MemoryStore()
    dying = DiesAtAResult(shared)
    with suppress(StoreError):
        async with desk(dying, call("clerk", task="Ship"), call("ship")) as first:
            await first.run("Go", **S)
    async with desk(shared) as other:
        sweeping = asyncio.create_task(other.recover(every=0.01))
        await until(other, "tool_result")
        sweeping.cancel()
    kinds = [event.type for event in await other.events("s")]
    assert (dying.dead, kinds.count("scheduled")) == (True, 1)


async def test_a_sub_agents_timer_waits_for_the_answer_to_its_question():
    @tool(resumable=True)
    async def book(ctx: Context):
        await ctx.schedule("Check in", after=60)
        await ctx.input("Sure?")

    clerk = agent_of(call("book"), "Booked", name="clerk", tools=[book])
    agent = agent_of(call("clerk", task="Book"), "Done", tools=[clerk.as_tool()])
    [question] = (await agent.run("Go", **S)).pending
    assert await agent.timers("s") == []
    await agent.run(Provide(question.id, "Yes"), **S)
    assert [timer.text for timer in await agent.timers("s")] == ["Check in"]


async def test_a_timer_is_not_left_in_the_inbox_of_a_writer_that_died_at_rest():
    agent = agent_of("Hello", "Woken")
    await agent.run("Hi", **S)
    await agent.store.lease(KEY, "a writer that has died", 0.5)
    await agent.schedule("Wake up", after=0, **S)
    assert [result.text for result in await agent.recover()] == ["Woken"]


class StallsAtTheEnd(Process):
    """Stalls before the write that ends a turn, and dies just after it."""

    def __init__(self):
        super().__init__(fault=on_entry("ended", "die_after"))
        self.gate = Gate()

    async def append(self, key, batch):
        if batch.release:
            await self.gate.hold()
        return await super().append(key, batch)


@pytest.mark.parametrize("verb", ["schedule", "notify"])
async def test_nothing_is_left_in_the_inbox_of_a_writer_that_dies_as_its_turn_ends(
    verb, monkeypatch
):
    monkeypatch.setattr("turnlog.runtime.writer.OWN_RUN_SECONDS", 0)
    store, sender = StallsAtTheEnd(), Sessions(Process())
    sender.store.shared = store.shared
    sender.store.fingerprint = store.fingerprint  # even in the writer's own process
    turn = await agent_of("Hello", store=store).start("Hi", **S)
    await store.gate.reached.wait()

    async def after_its_first_look(changed, seconds):
        store.gate.opened.set()
        await asyncio.gather(turn.result(), return_exceptions=True)

    monkeypatch.setattr("turnlog.runtime.writer.next_change", after_its_first_look)
    await getattr(sender, verb)("Wake up", **S, **{"after": 0} if verb == "schedule" else {})
    await after_its_first_look(None, None)
    assert [r.text for r in await agent_of("Woken", store=store.shared).recover()] == ["Woken"]


async def test_what_a_writer_has_put_off_keeps_the_session_due():
    gate, store = Gate(), Process(fault=on_entry("ended", "die_after"))
    other = agent_of("Woken", store=store.shared)
    turn = await agent_of(gate.line(ModelError("no", "auth")), store=store).start("Hi", **S)
    await gate.reached.wait()
    await other.steer("This must wait for the reply", **S)
    await other.schedule("Wake up", after=0, **S)
    copy = await other.fork("s")
    gate.opened.set()
    await asyncio.gather(turn.result(), return_exceptions=True)
    results = [*await other.recover(), *await other.recover()]
    assert [result.text for result in results] == ["Woken"]
    assert (await other.latest_turn(copy)).due is None


async def test_a_middleware_may_schedule_in_its_own_session(monkeypatch):
    monkeypatch.setattr("turnlog.runtime.writer.OWN_RUN_SECONDS", 0)

    class FollowUp(Middleware):
        async def on_agent(self, ctx, inputs, next):
            result = await next(inputs)
            await agent.schedule("Still there?", after=60, **S)
            return result

    await (agent := agent_of("Hello", middleware=[FollowUp()])).run("Hi", **S)
    assert len(await agent.timers("s")) == 1


async def test_a_sender_is_told_if_a_live_writer_never_reads_its_inbox():
    await (agent := agent_of("Hello", lease_seconds=0.1, busy_seconds=0)).run("Hi", **S)
    await agent.store.lease(KEY, "a writer that hangs", 600)
    with pytest.raises(SessionBusy, match="has not read its inbox"):
        await agent.schedule("Wake up", after=0, **S)


def never_done(ctx, args):
    raise NotDone


async def test_another_process_knows_that_the_thread_of_a_background_call_runs_on(monkeypatch):
    release = threading.Event()

    @tool(background=True, timeout=0.05, reconcile=never_done)
    def charge():
        release.wait()

    async with agent_of(call("charge"), then="OK", tools=[charge]) as first:
        await first.run("Pay", **S)
    other = agent_of("OK", tools=[charge], store=Process(first.store))
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(call_leases, "lingering", {})
        await other.run("Well?", **S)
    unresolved = await other.unresolved()
    release.set()
    assert ((await until(other, "resolved")).happened, len(unresolved)) == (True, 1)


@pytest.mark.parametrize("background", [False, True])
async def test_not_done_is_ignored_while_a_body_resists_its_cancel(shop, background, monkeypatch):
    monkeypatch.setattr("turnlog.runtime.supervisor.GRACE_SECONDS", 0)
    monkeypatch.setattr("turnlog.runtime.job.GRACE_SECONDS", 0)

    @tool(background=background, reconcile=never_done)
    async def charge():
        try:
            await shop.gate.hold()
        except asyncio.CancelledError:
            await shop.gate.opened.wait()

    async with agent_of(call("charge"), then="OK", tools=[charge]) as agent:
        await agent.start("Pay", **S)
        await shop.gate.reached.wait()
        await agent.cancel("s", background=True)
    await agent.run("Well?", **S)
    shop.gate.opened.set()
    assert (await until(agent, "resolved")).happened


async def test_a_call_that_outlives_a_rewind_is_not_given_to_another_reply(shop):
    script = [call("lookup"), "Found", call("slow"), "Begun", "Done"]
    tools = [shop.lookup, tool(shop.slow, background=True)]
    async with agent_of(*script, tools=tools) as agent:
        await agent.run("Find", **S)
        await agent.run("Go", **S)
        await agent.rewind("s", turn=2)
        shop.gate.opened.set()
    assert await statuses(agent) == [("lookup", "ok")]


async def test_a_background_sub_agent_does_not_begin_after_it_was_cancelled(shop):
    class Frozen(Process):
        async def read(self, key, after, limit):
            if key.part.startswith("call"):
                await shop.gate.hold()
            return await super().read(key, after, limit)

        def watch(self, key, wake):
            return lambda: None

    clerk = agent_of(call("lookup"), "Found", name="clerk", tools=shop.tools)
    tools, store = [clerk.as_tool(background=True)], Frozen()
    async with agent_of(call("clerk", task="x"), then="OK", tools=tools, store=store) as agent:
        await agent.run("Go", **S)
        await shop.gate.reached.wait()
        await agent_of(store=store.shared).cancel("s", background=True)
        shop.gate.opened.set()
    assert shop.ran == []


async def test_a_hiccup_in_sending_a_call_off_does_not_cut_off_the_one_beside_it(shop):
    class Hiccup(Process):
        failures = 1

        async def lease(self, key, owner, seconds):
            if key != KEY and self.failures:
                self.failures -= 1
                await shop.gate.reached.wait()
                raise StoreError("The connection was lost.")
            if key != KEY:
                shop.gate.opened.set()
            return await super().lease(key, owner, seconds)

    line, tools = [call("slow"), call("lookup")], [shop.slow, tool(shop.lookup, background=True)]
    async with agent_of(line, then="OK", tools=tools, store=Hiccup()) as agent:
        await agent.run("Go", **S)
    assert await statuses(agent) == [("slow", "ok"), ("lookup", "ok")]


async def test_a_sub_agent_whose_log_a_failover_has_lost_asks_again(shop):
    def model(request):
        return "Paid" if request.messages[-1].results else call("refund", cents=5)

    tools = [agent_of(then=model, name="clerk", tools=shop.tools)]
    agent = agent_of(call("clerk", task="Pay"), "OK", tools=tools)
    [wait] = (await agent.run("Go", **S)).pending
    await agent.store.delete(KEY.sibling((await until(agent, "tool_call")).id))
    [wait] = (await agent.run(Approve(wait.id), **S)).pending
    await agent.run(Approve(wait.id), **S)
    assert (shop.ran, await statuses(agent)) == (["refund 5"], [("clerk", "ok")])


async def test_a_result_that_is_staged_behind_a_failing_write_outlasts_the_outage(shop):
    class Slow(Process):
        async def append(self, key, batch):
            if b'"deferred"' in b"".join(batch.entries) and not shop.gate.opened.is_set():
                await shop.gate.reached.wait()
                shop.gate.opened.set()
                for _ in range(20):  # passes of the loop, in which the result is staged
                    await asyncio.sleep(0)
                raise StoreError("The connection was lost.")
            return await super().append(key, batch)

    line, tools = [call("slow"), call("lookup")], [shop.slow, tool(shop.lookup, background=True)]
    async with agent_of(line, then="OK", tools=tools, store=Slow(), store_retry_seconds=0) as agent:
        await asyncio.gather(agent.run("Go", **S), return_exceptions=True)
        await agent.aclose(timeout=60)
    assert await statuses(agent) == [("slow", "ok"), ("lookup", "ok")]
