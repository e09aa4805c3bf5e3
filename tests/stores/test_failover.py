"""A store that goes back in time, and a worker whose clock is wrong."""

import asyncio
import time
from contextlib import ExitStack, aclosing, contextmanager
from unittest import mock

import pytest

from tests.kit import agent_of, texts
from tests.servers import PostgresServer, RedisServer, serve
from tests.stores.relay import Relay
from turnlog import Approve, Batch, Key, Sessions, StoreError, tool
from turnlog.stores import MemoryStore
from turnlog.testing import call

KEY = Key("default", "s")


@pytest.fixture(params=[RedisServer, PostgresServer])
def primary(request):
    yield from serve(request.param())


async def test_no_cache_is_trusted_after_a_lagging_replica_is_promoted(primary, connect):
    with ExitStack() as stack:
        relay = stack.enter_context(Relay(primary.empty_store()))
        a, b = (agent_of(then="Yes.", store=connect(relay.url)) for _ in range(2))
        await a.run("First", session="s")
        replica = stack.enter_context(primary.replica())
        replica.promote()
        await a.run("Lost", session="s")
        primary.kill()
        relay.redirect(replica.port)
        await b.run("Kept", session="s")  # the log is now as long as it was in A's cache
        await a.run("Last", session="s")
        expected = ["First", "Yes.", "Kept", "Yes.", "Last"]
        assert [message.text for message in a.model.requests[-1].messages] == expected
        assert await texts(b) == [*expected, "Yes."]


async def test_a_background_sub_agent_whose_start_was_lost_runs_no_tool(primary, connect, shop):
    asked, replaced = asyncio.Event(), asyncio.Event()

    async def once_replaced(request):
        asked.set()
        await replaced.wait()
        return call("lookup")

    with ExitStack() as stack:
        relay = stack.enter_context(Relay(primary.empty_store()))
        store = connect(relay.url)
        store.watch = lambda key, changed: lambda: None  # as while it has yet to subscribe again
        await Sessions(store).append("First", session="s")
        replica = stack.enter_context(primary.replica())
        replica.promote()
        clerk = agent_of(once_replaced, "Found", name="clerk", tools=shop.tools)
        tools = [clerk.as_tool(background=True)]
        async with agent_of(call("clerk", task="x"), "Begun", tools=tools, store=store) as agent:
            await agent.run("Go", session="s")
            await asked.wait()
            [id] = [event.id for event in await agent.events("s") if event.type == "deferred"]
            page = await store.read(KEY.sibling(id), 0, 100)
            primary.kill()
            relay.redirect(replica.port)
            # Its own log is whole, as if it had been written only after the failover.
            await connect(relay.url).append(KEY.sibling(id), Batch(page.log_id, 0, page.entries))
            replaced.set()
        assert (await texts(agent), shop.ran) == (["First"], [])


async def roll_back(store, count):
    """Take the latest entries off the session's own log, and leave its other parts."""
    page, parts = await store.read(KEY, 0, 10_000), KEY.sibling("snapshot")
    snapshot = await store.read(parts, 0, 1)
    await store.delete(KEY)
    await store.append(KEY, Batch(page.log_id, 0, page.entries[:-count]))
    if snapshot.entries:
        await store.append(parts, Batch(snapshot.log_id, 0, snapshot.entries))
    return snapshot.version


async def test_a_snapshot_of_entries_that_were_lost_is_passed_over():
    store = MemoryStore()
    await Sessions(store).append(*map(str, range(600)), session="s")
    await Sessions(store).append(session="s", state={"history": "lost"})
    assert await roll_back(store, 1)
    other = Sessions(MemoryStore())
    await other.append(session="s", state={"history": "kept"})
    log_id, entries = (
        (await store.read(KEY, 0, 0)).log_id,
        (await other.store.read(KEY, 0, 9)).entries,
    )
    await store.append(KEY, Batch(log_id, 600, entries))
    assert await Sessions(store).state("s") == {"history": "kept"}


@pytest.mark.parametrize("then", [[], ["Other", "Another"]])
async def test_a_follower_is_told_that_what_it_read_is_gone(then):
    sessions = Sessions(MemoryStore())
    await sessions.append("Kept", "Lost", session="s")
    async with aclosing(sessions.follow("s")) as follower:
        assert [(await anext(follower)).text for _ in range(2)] == ["Kept", "Lost"]
        await roll_back(sessions.store, 1)
        await sessions.append(*then, session="s")
        with pytest.raises(StoreError, match="lost entries"):
            await anext(follower)


@contextmanager
def clock_ahead_by(hours):
    true_time = time.time
    with mock.patch("time.time", lambda: true_time() + hours * 3600):
        yield


@pytest.mark.parametrize("server_url", ["redis_url", "postgres_url"])
@pytest.mark.parametrize(("asker", "answerer"), [(0, 8), (-8, 0)])
async def test_deadlines_follow_the_stores_clock(request, connect, server_url, asker, answerer):
    @tool(approval=True, expires_in=3600)
    def refund() -> str:
        return "refunded"

    store = connect(request.getfixturevalue(server_url))
    agent = agent_of(call("refund"), "Done.", tools=[refund], store=store)
    with clock_ahead_by(asker):
        [wait] = (await agent.run("Refund me", session="s")).pending
        await agent.append("Hello", session="idle")
    with clock_ahead_by(answerer):
        assert await agent.recover() == []
        assert await agent.pending("s") == await agent.waiting() == [wait]
        assert await agent.prune(3600) == 0
        await agent.run(Approve(wait.id), session="s")
    assert [r.status for m in await agent.history("s") for r in m.results] == ["ok"]


async def test_a_worker_whose_clock_is_behind_still_expires_waits(redis_url, connect):
    @tool(approval=True, expires_in=0.01)
    def refund() -> str: ...

    agent = agent_of(call("refund"), "Too late.", tools=[refund], store=connect(redis_url))
    await agent.run("Refund me", session="s")
    await asyncio.sleep(0.02)
    with clock_ahead_by(-8):
        assert [result.text for result in await agent.recover()] == ["Too late."]
