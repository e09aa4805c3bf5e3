"""A request counts once, whatever becomes of the write that was to hold it."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.accounting.models import Moderation, agent_with, ask, dime, reply
from tests.kit import Gate, Process, S, until
from turnlog import Conflict, Context, Key, Sessions, StoreError, tool
from turnlog.testing import call


class Outage(Process):
    """The store goes away at the first write of any usage, before or after that write lands."""

    def __init__(self, fault):
        faults = [fault]
        super().__init__(fault=lambda batch: faults.pop() if faults and has_usage(batch) else None)


def has_usage(batch):
    return any(b'"charges"' in entry for entry in batch.entries)


async def counted(store):
    return (await Sessions(store.shared).usage()).requests


@pytest.mark.parametrize("fault", ["die_before", "die_after"])
@pytest.mark.parametrize("is_moderated", [False, True])
async def test_a_request_whose_write_failed_counts_once(fault, is_moderated):
    store, model = Outage(fault), dime()
    guards = [Moderation(model)] if is_moderated else []
    async with agent_with(model, *guards, store=store, store_retry_seconds=0) as agent:
        with pytest.raises(StoreError):
            await agent.run("Hi", key="k", **S)
        store.dead = False
        assert (await agent.run("Hi", key="k", **S)).reason == "completed"
        assert (await agent.usage()).requests == len(model.requests)
    assert await counted(store) == len(model.requests)


async def test_it_is_stored_when_the_store_is_back_though_nobody_asks():
    store = Outage("die_before")
    async with agent_with(dime(), store=store, store_retry_seconds=0) as agent:
        with pytest.raises(StoreError):
            await agent.run("Hi", **S)
        booked = Gate()
        store.dead, store.fault = False, lambda batch: booked.reached.set()
        await booked.reached.wait()
        assert await counted(store) == 1


@pytest.mark.parametrize("fault", ["die_before", "die_after"])
async def test_what_a_guard_spent_on_a_blocked_message_outlasts_an_outage(fault):
    store = Outage(fault)
    async with agent_with(dime(), Moderation(dime()), store=store, store_retry_seconds=0) as agent:
        assert (await agent.run("rude", **S)).reason == "stopped"
        store.dead = False
    assert await counted(store) == 1


async def test_a_worker_that_was_replaced_still_counts_its_request():
    gate, store = Gate(), Process()
    async with agent_with(dime(gate.line(reply("Late"))), store=store) as slow:
        turn = await slow.start("Hi", **S)
        await gate.reached.wait()
        await store.shared.renew(Key("default", "s"), store.appends[-1].owner, 0)
        await agent_with(dime(), store=Process(store.shared)).recover()
        gate.opened.set()
        with pytest.raises(Conflict):
            await turn.result()
    assert await counted(store) == 2


async def test_a_session_that_was_deleted_meanwhile_is_not_made_again():
    store = Outage("die_before")
    async with agent_with(dime(), store=store, store_retry_seconds=0) as agent:
        with pytest.raises(StoreError):
            await agent.run("Hi", **S)
        await Sessions(store.shared).delete("s")
        store.dead = False
    assert await Sessions(store.shared).sessions() == []


async def test_a_request_of_a_background_call_outlasts_an_outage():
    gate, store = Gate(), Process()

    @tool(background=True)
    async def think(ctx: Context) -> str:
        await gate.hold()
        faults = ["fail"]
        store.fault = lambda batch: faults.pop() if faults and has_usage(batch) else None
        return (await ask(ctx, thinker, "thought")).text

    thinker, model = dime(), dime(reply(call("think")))
    async with agent_with(model, tools=[think], store=store, store_retry_seconds=0) as agent:
        await agent.run("Hi", **S)
        gate.opened.set()
        await until(agent, "tool_result")
    assert await counted(store) == len(model.requests) + 1


async def stranded(shop, store):
    """An agent whose reply and tool wait for the store, which has gone away."""
    store.fault = lambda batch: "fail" if has_usage(batch) else None
    model = dime(reply(call("lookup")))
    agent = agent_with(model, tools=shop.tools, store=store, store_retry_seconds=0)
    with pytest.raises(StoreError):
        await agent.run("Hi", **S)
    return agent


async def test_closing_stores_what_a_turn_that_it_gives_up_had_spent(shop):
    store = Process()
    agent = await stranded(shop, store)
    store.fault = lambda batch: "fail" if b"lookup" in b"".join(batch.entries) else None
    await agent.aclose(timeout=0)
    assert await counted(store) == 1


async def test_closing_logs_what_it_cannot_store(shop, caplog):
    agent = await stranded(shop, Process())
    await agent.aclose(timeout=0)
    [lost] = [r.getMessage() for r in caplog.records if "does not count" in r.getMessage()]
    assert all(part in lost for part in ("'s'", "own:dime", "input_tokens=900", "dollars=0.1"))


async def test_closing_tries_more_than_once():
    store = Outage("die_before")
    async with agent_with(dime(), store=store, store_retry_seconds=0) as agent:
        with pytest.raises(StoreError):
            await agent.run("Hi", **S)
        faults = ["fail"]
        store.dead, store.fault = False, lambda batch: faults.pop() if faults else None
    assert await counted(store) == 1


PROGRAM = """
import asyncio, atexit, contextlib
from tests.accounting.test_outages import *

store = Outage("die_before")
agent = agent_with(dime(), store=store, store_retry_seconds=0)
atexit.register(lambda: print(sum(map(has_usage, store.appends))))

async def main(stays_away):
    with contextlib.suppress(StoreError):
        await agent.run("Hi")
    store.dead = stays_away
"""


@pytest.mark.parametrize(
    ("ending", "is_stored"),
    [
        ("asyncio.run(main(False))", True),
        ("asyncio.run(main(True))", False),
        ("with contextlib.suppress(StoreError): agent.run_sync('Hi')\nstore.dead = False", True),
    ],
)
def test_a_program_that_never_closes_its_agent_stores_it_or_says_so(ending, is_stored):
    command = [sys.executable, "-c", PROGRAM + ending]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (ran.stdout.strip(), ran.returncode) == (str(int(is_stored)), 0), ran.stderr
    assert ("does not count" in ran.stderr) != is_stored


async def left_in_a_request(*before, **options):
    """An agent on the store of a worker that has died while it waited for its model."""
    gate = Gate()
    worker = agent_with(dime(*before, gate.line("Never")), **options)
    await worker.start("Hi", **S)
    await gate.reached.wait()
    await worker.aclose(timeout=0)
    return agent_with(dime(), **options | {"store": worker.store})


@pytest.mark.parametrize(
    ("take_up", "requests"),
    [
        (lambda agent: agent.recover(), 2),
        (lambda agent: agent.run("Hello?", **S), 2),
        (lambda agent: agent.cancel("s"), 1),
        (lambda agent: agent.rewind("s", turn=1), 1),
    ],
)
async def test_the_request_of_a_worker_that_died_is_marked_once(shop, take_up, requests):
    agent = await left_in_a_request(reply(call("lookup")), tools=shop.tools)
    await take_up(agent)
    await agent.recover()
    for usage in await agent.usage("s"), await agent.usage():
        assert (usage.requests, usage.cut_off_requests) == (requests, 1)
        assert usage.cost == pytest.approx(requests * 0.1)
    [row] = (await agent.report(["model", "purpose"])).rows
    assert (row.requests, row.cut_off_requests) == (requests, 1)


async def test_that_of_a_subagent_is_marked_once_in_its_parent():
    gate = Gate()
    clerk = agent_with(dime(gate.line("Never")), name="clerk")
    agent = agent_with(dime(reply(call("clerk", task="Look"))), tools=[clerk])
    await agent.start("Hi", **S)
    await gate.reached.wait()
    await agent.aclose(timeout=0)
    await agent.recover()
    marks = {name: u.cut_off_requests for name, u in (await agent.usage()).by("purpose").items()}
    assert marks == {"step": 0, "subagent": 1}


async def test_a_crash_in_a_tool_marks_nothing(shop):
    agent = agent_with(dime(reply(call("slow"))), tools=shop.tools)
    await agent.start("Hi", **S)
    await shop.gate.reached.wait()
    await agent.aclose(timeout=0)
    [result] = await agent.recover()
    assert (result.usage.requests, result.usage.cut_off_requests) == (2, 0)


async def test_a_request_that_is_cancelled_is_marked():
    gate = Gate()
    agent = agent_with(dime(gate.line("Never")))
    turn = await agent.start("Hi", **S)
    await gate.reached.wait()
    await agent.cancel("s")
    for usage in (await turn.result()).usage, await agent.usage():
        assert (usage.requests, usage.cut_off_requests) == (0, 1)


async def test_what_a_guard_has_spent_counts_if_the_caller_gives_up():
    gate = Gate()

    class Slow(Moderation):
        async def on_input(self, ctx, message):
            await super().on_input(ctx, message)
            await gate.hold()

    async with agent_with(dime(), Slow(dime())) as agent:
        caller = asyncio.create_task(agent.run("Hi", **S))
        await gate.reached.wait()
        caller.cancel()
        await asyncio.wait([caller])
        assert (await agent.usage()).requests == 1
