"""Crashes, store failures and lost leases."""

import asyncio
import signal
import subprocess
import sys

import pytest

from tests.kit import Gate, Process, S, agent_of, on_entry, results_of, statuses, texts
from turnlog import (
    Approve,
    Context,
    Middleware,
    OutcomeUnknown,
    PendingCalls,
    SessionBusy,
    StoreError,
    result_text,
    tool,
)
from turnlog.stores import Batch, Key, MemoryStore
from turnlog.testing import call


async def crash(shared, kind, when, *script, inputs=("Go",), **options):
    store = Process(shared, on_entry(kind, when))
    with pytest.raises(StoreError):
        await agent_of(*script, store=store, **options).run(*inputs, **S)


CHARGE = """
import os, signal, sys
from turnlog import Agent, Context, tool
from turnlog.testing import ScriptedModel, call

@tool(idempotent=sys.argv[2] == "True")
def charge(ctx: Context):
    print(ctx.call_id, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

agent = Agent(ScriptedModel(call("charge")), tools=[charge], store=sys.argv[1], lease_seconds=0.5)
agent.run_sync("Pay", session="s")
"""


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_process_killed_inside_a_tool(tmp_path, idempotent):
    url, ran = f"sqlite:///{tmp_path}/db", []
    dead = subprocess.run(
        [sys.executable, "-c", CHARGE, url, str(idempotent)], capture_output=True, text=True
    )
    assert dead.returncode == -signal.SIGKILL

    @tool(idempotent=idempotent)
    def charge(ctx: Context):
        ran.append(ctx.call_id)

    async with agent_of("OK", tools=[charge], store=url) as agent:
        assert (await agent.run(**S)).text == "OK"
        assert await statuses(agent) == [("charge", "ok" if idempotent else "unknown")]
    assert ran == [dead.stdout.strip()] * idempotent


async def test_the_model_may_not_repeat_a_call_that_was_cut_off(shop):
    shared = MemoryStore()
    await crash(shared, "settled", "die_before", call("lookup", order="A"), tools=shop.tools)
    script = [
        call("lookup", '{ "order" : "A" }'),
        call("lookup", order="B"),
        "OK",
        call("lookup", order="A"),
        "OK",
    ]
    agent = agent_of(*script, tools=shop.tools, store=shared)
    await agent.run(**S)
    await agent.run("Yes, try again", **S)
    assert [r.status for r in await results_of(agent)] == ["unknown", "skipped", "ok", "skipped"]
    assert "may have happened" in result_text(agent.model.requests[0].messages[-1].results[0])


async def test_an_idempotent_call_starts_three_times_at_most(shop):
    shared, tools = MemoryStore(), [tool(shop.lookup, idempotent=True)]
    await crash(shared, "settled", "die_before", call("lookup"), tools=tools)
    for _ in range(2):
        await crash(shared, "settled", "die_before", inputs=(), tools=tools)
    agent = agent_of("OK", tools=tools, store=shared)
    await agent.run(**S)
    assert (await statuses(agent), len(shop.ran)) == ([("lookup", "unknown")], 3)


async def test_a_call_that_began_before_a_crash_is_never_reported_as_denied(shop):
    class Refuse(Middleware):
        async def on_acting(self, ctx, call, next):
            return call.deny()

    shared, tools = MemoryStore(), [tool(shop.lookup, idempotent=True)]
    await crash(shared, "settled", "die_before", call("lookup"), tools=tools)
    agent = agent_of("OK", tools=tools, store=shared, middleware=[Refuse()])
    await agent.run(**S)
    assert await statuses(agent) == [("lookup", "unknown")]


async def test_a_new_message_after_a_crash_runs_nothing_old(shop):
    shared = MemoryStore()
    await crash(
        shared,
        "started",
        "die_after",
        [call("lookup"), call("respond", content="x")],
        tools=shop.tools,
    )
    agent = agent_of("OK", tools=shop.tools, store=shared)
    assert (await agent.run("Hello?", **S)).turn == 2
    assert (await statuses(agent), shop.ran) == (
        [("lookup", "unknown"), ("respond", "cancelled")],
        [],
    )


async def test_a_wait_outlives_a_crash(shop):
    shared = MemoryStore()
    await crash(
        shared, "started", "die_after", [call("refund", cents=5), call("lookup")], tools=shop.tools
    )
    agent = agent_of("OK", tools=shop.tools, store=shared)
    with pytest.raises(PendingCalls):
        await agent.run("Hello?", **S)
    [recovered] = await agent.recover()
    assert await agent.recover() == []
    await agent.run(Approve(recovered.pending[0].id), **S)
    assert shop.ran == ["refund 5"]


@pytest.mark.parametrize(
    ("fault", "status"),
    [("fail", "ok"), ("lose_reply", "ok"), ("die_after", "ok"), ("die_before", "unknown")],
)
async def test_an_approved_tool_runs_once_whatever_befalls_its_result(shop, fault, status):
    first = agent_of(call("refund", cents=5), tools=shop.tools)
    answer = Approve((await first.run("Go", **S)).pending[0].id)
    if fault.startswith("die"):
        await crash(first.store, "settled", fault, inputs=[answer], tools=shop.tools)
    agent = agent_of(
        "OK",
        tools=shop.tools,
        store=Process(first.store, on_entry("settled", fault, fault[0] != "d")),
    )
    assert (await agent.run(answer, **S)).text == "OK"
    assert (await statuses(agent), shop.ran) == ([("refund", status)], ["refund 5"])


async def test_after_acting_runs_again_after_a_crash(shop):
    class Stop(Middleware):
        async def after_acting(self, ctx, results):
            ctx.stop("reviewed")

    shared, options = MemoryStore(), {"tools": shop.tools, "middleware": [Stop()]}
    await crash(shared, "settled", "die_after", call("lookup"), **options)
    assert (await agent_of(store=shared, **options).run(**S)).stop_reason == "reviewed"


async def test_recovery_takes_only_its_own_dead_turns_and_gives_up_on_a_deadly_one():
    shared, gate = MemoryStore(), Gate()
    await crash(shared, "said", "die_after")
    alive = await agent_of(gate.line("Alive"), store=shared).start("Go", session="other")
    assert await agent_of(store=shared, name="another").recover() == []
    for _ in range(3):
        await crash(shared, "resumed", "die_after", inputs=())
    [result] = await agent_of(store=shared).recover()
    assert (result.session, result.reason) == ("s", "failed")
    gate.opened.set()
    assert (await alive.result()).text == "Alive"


async def test_a_periodic_sweep_finishes_a_turn():
    shared = MemoryStore()
    agent = agent_of("Recovered", store=shared)
    sweep = asyncio.create_task(agent.recover(every=0.01))
    await crash(shared, "said", "die_after")
    async for event in agent.follow("s"):
        if event.type == "turn_finished":
            break
    sweep.cancel()
    assert event.result.text == "Recovered"


async def test_a_cancel_survives_a_takeover(shop):
    shared = MemoryStore()
    await crash(shared, "started", "die_after", call("lookup"), tools=shop.tools)
    await shared.lease(Key("default", "s"), "the dead writer", 60)
    agent = agent_of(tools=shop.tools, store=shared)
    await agent.cancel("s")
    await shared.renew(Key("default", "s"), "the dead writer", 0)
    assert (await agent.run(**S)).reason == "cancelled"


async def test_a_writer_that_loses_its_lease_cancels_its_tools_and_raises(shop):
    store = Process()
    turn = await agent_of(call("slow"), tools=shop.tools, store=store, lease_seconds=0.2).start(
        "Go", **S
    )
    await shop.gate.reached.wait()
    await store.shared.renew(Key("default", "s"), store.appends[0].owner, 0)
    other = agent_of("Mine", store=store.shared)
    await other.run("Hi", **S)
    with pytest.raises(StoreError):
        await turn.result()
    assert await texts(other) == ["Go", "Hi", "Mine"]


async def test_a_second_caller_waits_its_turn_or_is_told():
    gate = Gate()
    agent = agent_of(gate.line("a"), "b")
    await agent.start("1", **S)
    with pytest.raises(SessionBusy):
        await agent_of(store=agent.store, busy_seconds=0.01).run("x", **S)
    second = asyncio.create_task(agent.run("2", **S))
    gate.opened.set()
    await second
    assert await texts(agent) == ["1", "a", "2", "b"]


async def test_closing_with_a_timeout_leaves_the_turn_for_recovery():
    gate = Gate()
    agent = agent_of(gate.line("never"), "Recovered")
    await agent.start("Go", **S)
    await gate.reached.wait()
    await agent.aclose(timeout=0)
    assert [result.text for result in await agent.recover()] == ["Recovered"]


async def test_a_repeat_of_a_cut_off_call_is_known_however_it_is_spelt():
    def charge(cents: int, currency: str = "usd"):
        raise OutcomeUnknown

    script = [
        call("charge", cents=5),
        call("charge", cents="5"),
        call("charge", cents=5, currency="usd"),
    ]
    agent = agent_of(*script, "OK", tools=[charge])
    await agent.run("Pay", **S)
    assert [r.status for r in await results_of(agent)] == ["unknown", "skipped", "skipped"]


async def test_a_snapshot_spares_a_cold_load_and_is_only_a_cache():
    first = agent_of(then="OK")
    for n in range(150):
        await first.run(str(n), key=str(n), **S)

    async def cold_turn():
        agent = agent_of("OK", store=Process(first.store))
        assert (await agent.run("again", key="7", **S)).turn == 8
        await agent.run("more", **S)
        assert agent.model.requests[0].messages == (await first.history("s"))[:-1]
        return agent.store.entries_read

    assert await cold_turn() > 600
    assert await cold_turn() < 10
    snapshot = Key("default", "s", "snapshot")
    await first.store.delete(snapshot)
    await first.store.append(snapshot, Batch("log", 0, [b"not a snapshot"]))
    assert await cold_turn() > 600


async def test_a_wait_of_a_turn_that_was_stopped_before_a_crash_holds_nothing_up(shop):
    async def stop(ctx: Context):
        ctx.stop()
        await shop.gate.hold()

    async def nudge():  # its result is committed, and the stop with it
        await shop.gate.reached.wait()

    shared, tools = MemoryStore(), [*shop.tools, stop, nudge]
    calls = [call("refund", cents=5), call("stop"), call("nudge")]
    await crash(shared, "stopped", "die_after", calls, tools=tools)
    assert (await agent_of("OK", tools=tools, store=shared).run("Hello?", **S)).turn == 2
