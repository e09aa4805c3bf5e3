"""Agents in several processes, on one session."""

import asyncio
import os
import signal
import time
from contextlib import aclosing

import pytest

from tests.stores.logs import until
from tests.stores.processes import Child, elsewhere, together
from tests.stores.relay import Relay
from turnlog import Agent, Approve, PendingCalls, SessionBusy, Sessions, StoreError, tool
from turnlog.testing import ScriptedModel, call

S = {"session": "s1"}


class World:
    """What the processes share outside the store: effects, and a gate that tools wait at."""

    def __init__(self, url, folder):
        self.url, self._effects, self._gate = url, folder / "effects", folder / "gate"
        self._effects.touch()

    @property
    def effects(self):
        return self._effects.read_text().split()

    def open_gate(self):
        self._gate.touch()

    async def reaches(self, effect):
        async def reached():
            return effect in self.effects

        await until(reached)

    def agent(self, *script, then="Done.", **options):
        def note(effect):
            with self._effects.open("a") as file:
                file.write(effect + "\n")
            return effect

        @tool(approval=True)
        def refund() -> str:
            return note("refund")

        def ship() -> str:
            return note("ship")

        async def wait() -> str:
            note("wait")
            while not self._gate.exists():
                await asyncio.sleep(0.01)
            return "waited"

        async def block() -> str:
            note("block")
            while not self._gate.exists():
                time.sleep(0.01)
            return "blocked"

        async def die() -> str:
            note("die")
            os.kill(os.getpid(), signal.SIGKILL)

        model = ScriptedModel(*script, then=then)
        tools = [refund, ship, wait, block, die]
        return Agent(model, tools=tools, **{"store": self.url} | options)


@pytest.fixture
def world(shared_store_url, tmp_path):
    return World(shared_store_url, tmp_path)


async def turn(world, text, script=(), options=None):
    """Run a turn. Returns its result, and the texts in the model's last request."""
    async with world.agent(*script, **options or {}) as agent:
        return await agent.run(text, **S), texts(agent.model.requests[-1].messages)


def texts(messages):
    return [message.text for message in messages if message.text]


async def statuses(agent):
    return [result.status for message in await agent.history("s1") for result in message.results]


async def approve(barrier, number, world, id):
    async with world.agent() as agent:
        await agent.pending("s1")
        barrier.wait()
        return await agent.run(Approve(id, by=f"operator {number}"), **S)


async def test_racing_approvals_run_the_tool_once(world):
    suspended, _ = await turn(world, "Refund me.", [call("refund")])
    results = await together(4, approve, world, suspended.pending[0].id)
    assert [(result.reason, result.text) for result in results] == [("completed", "Done.")] * 4
    assert world.effects == ["refund"]


async def chat(barrier, number, world):
    async def echo(request):
        await asyncio.sleep(0.005)
        return request.messages[-1].text + "!"

    async with world.agent(then=echo) as agent:
        barrier.wait()
        return [(await agent.run(f"{number}.{count}", **S)).text for count in range(4)]


async def test_racing_messages_all_get_a_turn_of_their_own(world):
    replies = [reply for replies in await together(3, chat, world) for reply in replies]
    async with world.agent() as agent:
        said = texts(await agent.history("s1"))
    assert said[1::2] == [question + "!" for question in said[::2]]
    assert sorted(said[1::2]) == replies


async def test_a_waiter_reads_the_log_once_it_has_the_lease(world):
    with Child(turn, world, "first", [call("wait")]):
        await world.reaches("wait")
        with pytest.raises(SessionBusy):
            await turn(world, "impatient", options={"busy_seconds": 0.05})
        second = asyncio.create_task(turn(world, "second"))
        world.open_gate()
        assert (await second)[1] == ["first", "Done.", "second"]


async def test_a_waiter_finds_that_the_turn_before_it_waits(world):
    with Child(turn, world, "first", [call("wait"), call("refund")]):
        await world.reaches("wait")
        second = asyncio.create_task(turn(world, "second"))
        world.open_gate()
        with pytest.raises(PendingCalls):
            await second


async def test_a_writer_that_wakes_after_a_takeover_commits_and_starts_nothing(world):
    script = [call("wait"), call("ship")]
    with Child(turn, world, "first", script, {"lease_seconds": 0.3}) as first:
        await world.reaches("wait")
        while True:
            first.freeze()
            try:
                result, _ = await turn(world, "second")
                break
            except StoreError:  # It froze while it held the SQLite file, to renew its lease.
                first.thaw()
                await asyncio.sleep(0.01)
        async with world.agent() as agent:
            before = await agent.events("s1")
            world.open_gate()
            first.thaw()
            with pytest.raises(StoreError, match=r"lease|taken over"):
                await first.result()
            assert await agent.events("s1") == before
            assert await statuses(agent) == ["unknown"]
    assert (result.reason, world.effects) == ("completed", ["wait"])


async def test_recovery_finishes_a_killed_turn_without_repeating_its_tool(world):
    with pytest.raises(EOFError):
        await elsewhere(turn, world, "first", [call("die")], {"lease_seconds": 0.1})
    async with world.agent() as agent:
        while not (results := await agent.recover()):
            await asyncio.sleep(0.02)
        assert [result.text for result in results] == ["Done."]
        assert (await statuses(agent), world.effects) == (["unknown"], ["die"])


async def test_a_tool_that_blocks_the_loop_keeps_the_lease(world):
    with Child(turn, world, "first", [call("block")], {"lease_seconds": 2}) as first:
        await world.reaches("block")
        with pytest.raises(SessionBusy):
            await turn(world, "second", options={"busy_seconds": 2.5})
        world.open_gate()
        assert (await first.result())[0].reason == "completed"


async def test_a_cancel_reaches_another_process_and_no_later_turn(world):
    with Child(turn, world, "first", [call("wait")]) as first:
        await world.reaches("wait")
        async with Sessions(world.url) as sessions:
            assert await sessions.cancel("s1")
        assert (await first.result())[0].reason == "cancelled"
    assert (await turn(world, "second"))[0].reason == "completed"


async def test_a_steer_reaches_another_process_at_its_next_step(world):
    with Child(turn, world, "first", [call("wait")]) as first:
        await world.reaches("wait")
        async with Sessions(world.url) as sessions:
            await sessions.steer("Be brief.", **S)
        world.open_gate()
        assert (await first.result())[1] == ["first", "Be brief."]


async def start_over(world):
    async with world.agent() as agent:
        await agent.delete("s1")
        for text in "new", "newer":
            await agent.run(text, **S)


async def test_a_cached_session_is_not_mistaken_for_a_new_one_of_its_name(world):
    async with world.agent() as agent:
        await agent.run("secret", **S)
        await elsewhere(start_over, world)
        await agent.run("again", **S)
    assert texts(agent.model.requests[-1].messages) == ["new", "Done.", "newer", "Done.", "again"]


async def read_turn(events):
    seen = [await anext(events)]
    while seen[-1].type != "turn_finished":
        seen.append(await anext(events))
    return seen


async def test_a_follower_sees_each_event_of_another_process_once(world):
    await turn(world, "first")
    async with Sessions(world.url) as sessions:
        [*old, last] = await sessions.events("s1")
        async with aclosing(sessions.follow("s1", after=old[-1].seq)) as events:
            assert await anext(events) == last
            writer = elsewhere(turn, world, "second", [call("ship")])
            new, _ = await asyncio.gather(read_turn(events), writer)
        assert [*old, last, *new] == await sessions.events("s1")


@pytest.fixture(params=["redis", "postgres"])
def relayed(request, tmp_path):
    world = World(request.getfixturevalue(f"{request.param}_url"), tmp_path)
    with Relay(world.url) as relay:
        yield world, relay


@pytest.mark.parametrize("outage", [0, 0.6])
async def test_a_follower_has_no_gap_or_repeat_across_a_lost_connection(relayed, outage):
    world, relay = relayed
    await turn(world, "first")
    async with Sessions(relay.url) as sessions, aclosing(sessions.follow("s1")) as events:
        seen = await read_turn(events)
        reading = asyncio.create_task(read_turn(events))
        relay.refusing = outage > 0
        relay.cut()
        await asyncio.gather(turn(world, "second", [call("ship")]), asyncio.sleep(outage))
        relay.refusing = False
        seen += await reading
        new, _ = await asyncio.gather(read_turn(events), turn(world, "third"))
        assert seen + new == await sessions.events("s1")


@pytest.mark.parametrize("entry", ["began", "started", "settled", "ended"])
async def test_an_append_whose_reply_is_lost_is_stored_once(relayed, entry):
    world, relay = relayed
    await turn(world, "first")
    relay.lose_reply_to = f'"type":"{entry}"'.encode()
    result, _ = await turn(world, "second", [call("ship")], {"store": relay.url})
    assert (relay.lose_reply_to, result.reason, world.effects) == (None, "completed", ["ship"])
    async with world.agent() as agent:
        assert texts(await agent.history("s1")) == ["first", "Done.", "second", "Done."]
        assert await statuses(agent) == ["ok"]
