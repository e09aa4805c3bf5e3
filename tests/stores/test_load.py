"""Many turns, large entries, few connections and tools that hog the process."""

import asyncio
import ctypes
import re
import time
from contextlib import suppress

import pytest

from tests.kit import Gate, agent_of, statuses
from tests.stores.logs import KEY, until
from tests.stores.relay import Relay
from turnlog import Agent, SessionBusy, Sessions, StoreError
from turnlog.stores import Batch, Key, MemoryStore, RedisStore
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.pool import Pool, PoolTerms
from turnlog.testing import ScriptedModel, call


@pytest.fixture(params=["redis", "postgres"])
def server_url(request):
    return request.getfixturevalue(f"{request.param}_url")


class Crowd:
    """Turns that each stay in a tool until they are let go."""

    def __init__(self, store, size, **options):
        self.size, self.inside, self.gate = size, 0, Gate()

        async def stay() -> str:
            self.inside += 1
            await self.gate.hold()
            return "stayed"

        def line(request):
            return "Done." if request.messages[-1].role == "tool" else call("stay")

        self.agent = Agent(ScriptedModel(then=line), tools=[stay], store=store, **options)

    async def gather(self):
        async def all_inside():
            return self.inside == self.size or any(turn.done() for turn in self.turns)

        runs = (self.agent.run("Hello", session=str(number)) for number in range(self.size))
        self.turns = list(map(asyncio.create_task, runs))
        await until(all_inside)

    async def finish(self):
        """The status of each call."""
        self.gate.opened.set()
        await asyncio.gather(*self.turns)
        found = await asyncio.gather(*(statuses(self.agent, str(n)) for n in range(self.size)))
        return [status for [(_, status)] in found]


async def test_the_leases_of_many_turns_are_renewed_in_a_few_round_trips(server_url, connect):
    with Relay(server_url) as relay:
        crowd, rival = Crowd(connect(relay.url), 200, lease_seconds=2), connect(server_url)
        await crowd.gather()
        relay.delay, before, began = 0.05, relay.round_trips, time.monotonic()
        await asyncio.sleep(2.5)
        taken = [await rival.lease(Key("default", str(n)), "rival", 1) for n in range(200)]
        rounds = (time.monotonic() - began) / 0.5
        # Beside the renewals, each turn may look at its inbox once, on first watching it.
        assert relay.round_trips - before < 200 + 10 * rounds
        relay.delay = 0
        assert not any(taken)
        assert await crowd.finish() == ["ok"] * 200


async def test_turns_share_a_server_that_allows_few_connections(
    postgres_server, postgres_url, connect
):
    rival = connect(postgres_url)
    await rival.lease(KEY, "rival", 1)
    role = re.search(r"//(\w+)", postgres_url)[1]
    postgres_server.sql(f"ALTER ROLE {role} CONNECTION LIMIT 7")
    crowd = Crowd(connect(postgres_url), 30, lease_seconds=2)
    await crowd.gather()
    await asyncio.sleep(2.5)
    assert not any([await rival.lease(Key("default", str(n)), "rival", 1) for n in range(30)])
    assert await crowd.finish() == ["ok"] * 30


async def test_a_process_never_takes_over_its_own_turn(shared_store_url, connect):
    gate = Gate()

    async def hog() -> str:
        for _ in range(3):
            ctypes.PyDLL(None).usleep(250_000)  # holds the GIL, so nothing renews the lease
            assert await other.recover() == []
            with pytest.raises(SessionBusy):
                await other.run("Me too", session="s")
        return "done"

    options = {"tools": [hog], "lease_seconds": 0.1, "busy_seconds": 0}
    other = agent_of(then=gate.line("Mine."), store=connect(shared_store_url), **options)
    agent = agent_of(call("hog"), "Done.", store=connect(shared_store_url), **options)
    assert (await agent.run("Go", session="s")).text == "Done."
    assert await statuses(agent) == [("hog", "ok")]


async def test_a_lease_is_kept_though_the_loop_blocks_as_it_is_granted(redis_url, connect):
    rival, taken = connect(redis_url), []

    class Blocked(RedisStore):
        async def acquire(self, key, *arguments):
            page = await super().acquire(key, *arguments)
            time.sleep(2.5)
            taken.append(await rival.lease(key, "rival", 1))
            return page

    await rival.lease(KEY, "rival", 1)
    agent = agent_of("Done.", store=connect(Blocked(redis_url)), lease_seconds=2)
    assert (await agent.run("Go")).text == "Done."
    assert taken == [False]


async def test_pages_are_bounded_in_bytes(shared_store_url, connect):
    store, large = connect(shared_store_url), b"x" * 5_000_000
    await store.append(KEY, Batch("log", 0, [b"small", large, large, large]))
    page = await store.acquire(KEY, "writer", 1, 0, 100)
    assert (page.version, list(map(len, page.entries))) == (4, [5, len(large)])
    assert len((await store.read(KEY, 2, 100)).entries) == 1


async def test_a_session_of_large_messages_is_read_whole(shared_store_url, connect):
    texts = [letter * 3_000_000 for letter in "abcde"]
    await Sessions(connect(shared_store_url)).append(*texts, session="s")
    cold = agent_of("Read.", store=connect(shared_store_url))
    assert [len(event.text) for event in await cold.events("s")] == list(map(len, texts))
    await cold.run("And?", session="s")
    assert [message.text[0] for message in await cold.history("s")] == [*"abcde", "A", "R"]


async def test_followers_of_a_store_that_is_down_take_turns_to_try_it():
    class Flaky(MemoryStore):
        down, failures = False, 0

        async def read(self, key, after, limit):
            self.failures += self.down
            if self.down:
                raise StoreError("down")
            return await super().read(key, after, limit)

    store = Flaky()
    sessions = Sessions(store)
    await sessions.append("one", session="s")
    followers = [sessions.follow("s") for _ in range(200)]
    await asyncio.gather(*map(anext, followers))
    await sessions.append("two", session="s")
    store.down = True
    seconds = asyncio.gather(*map(anext, followers))
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(seconds), 1)
    assert 200 <= store.failures < 220
    store.down = False
    assert {event.text for event in await seconds} == {"two"}
    for follower in followers:
        await follower.aclose()


async def test_a_busy_pool_keeps_its_connections():
    opened = []

    class Connection:
        async def abort(self):
            pass

    async def connect():
        opened.append(Connection())
        return opened[-1]

    pool = Pool(connect, (), PoolTerms(Endpoint("redis://127.0.0.1?connections=3", "Redis", ())))
    await asyncio.gather(*(pool.run(lambda _: asyncio.sleep(0)) for _ in range(30)))
    await pool.aclose()
    assert len(opened) == 3
