"""A request counts once, whatever becomes of the write that was to hold it."""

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
