"""A server that is down, frozen or cut off."""

import asyncio
import time
import traceback

import pytest

from tests.servers import PostgresServer, RedisServer, serve
from tests.stores.logs import KEY, entries, grown, write
from tests.stores.relay import Relay
from turnlog.errors import Conflict, StoreError
from turnlog.stores import Batch, Query
from turnlog.stores.batching import MAX_REQUESTS

PASSWORD = PostgresServer.PASSWORD


@pytest.fixture(scope="module", params=["redis", "postgres"])
def server(request):
    """A server of this module's own, since it gets killed."""
    yield from serve(
        RedisServer(requirepass=PASSWORD) if request.param == "redis" else PostgresServer()
    )


@pytest.fixture
def url(server):
    return server.empty_store().replace("redis://", f"redis://:{PASSWORD}@")


def impatient(url, seconds=1.5):
    return f"{url}{'&' if '?' in url else '?'}timeout={seconds}"


async def every_call_fails(store, cause):
    outcomes = await asyncio.gather(
        store.read(KEY, 0, 1),
        store.append(KEY, Batch("log", 99, [b"late"])),
        store.lease(KEY.sibling("child"), "writer", 0.01),
        store.renew(KEY, "nobody", 1),
        store.delete(KEY.sibling("child")),
        store.sessions(Query()),
        return_exceptions=True,
    )
    for error in outcomes:
        assert type(error) is StoreError
        assert "127.0.0.1" in str(error)
        assert cause in str(error)
        assert PASSWORD not in "".join(traceback.format_exception(error))


async def test_calls_fail_while_it_is_down_and_nothing_is_lost(server, url, connect):
    store, unaware = connect(url), connect(url)
    await write(store)
    await asyncio.gather(*(entries(unaware) for _ in range(4)))
    server.kill()
    try:
        await every_call_fails(store, "")
    finally:
        server.start()
    await write(store, entry=b"after")
    await unaware.append(KEY, Batch("log", 2, [b"on a dead connection"]))
    assert await entries(unaware) == [b"entry", b"after", b"on a dead connection"]
    assert len(await store.sessions(Query())) == 1


async def test_calls_fail_in_time_while_it_is_frozen(server, url, connect):
    await write(connect(url))
    store = connect(impatient(url))
    await entries(store)
    server.freeze()
    try:
        await every_call_fails(store, "no answer in 1.5 s")
    finally:
        server.thaw()
    assert await entries(store) == [b"entry"]


async def test_a_blocked_loop_is_not_taken_for_a_silent_server(url, connect):
    await write(connect(url))
    reading = asyncio.create_task(entries(connect(impatient(url))))
    await asyncio.sleep(0)
    time.sleep(1.6)
    assert await reading == [b"entry"]


async def test_a_wrong_password_is_not_repeated(url, connect):
    await every_call_fails(connect(url.replace(PASSWORD, PASSWORD + "%21")), "password")


async def test_an_append_whose_reply_is_lost_is_neither_doubled_nor_called_refused(url, connect):
    with Relay(url) as relay:
        store = connect(relay.url)
        await write(store)
        relay.lose_reply_to = b"unanswered"
        with pytest.raises(StoreError, match="may have been written") as raised:
            await store.append(KEY, Batch("log", 1, [b"unanswered"]))
        assert not isinstance(raised.value, Conflict)
        assert await entries(store) == [b"entry", b"unanswered"]


async def test_a_watcher_learns_of_what_happened_while_it_was_cut_off(url, connect):
    with Relay(url) as relay:
        store, direct = connect(relay.url), connect(url)
        woken = asyncio.Event()
        stop = store.watch(KEY, woken.set)
        await woken.wait()
        relay.refusing = True
        relay.cut()
        await write(direct)
        woken.clear()
        relay.refusing = False
        await woken.wait()
        await asyncio.gather(grown(store, KEY, 2), write(direct))
        stop()


async def test_each_operation_is_one_round_trip(url, connect):
    with Relay(url) as relay:
        store = connect(relay.url)
        for _ in range(2):
            before = relay.round_trips
            await write(store)
            await entries(store)
            await store.renew(KEY, "writer", 1)
            await store.delete(KEY)
        assert relay.round_trips - before == 5


async def test_connections_that_go_silent_cost_one_failure(url, connect):
    with Relay(url) as relay:
        store = connect(impatient(relay.url))
        await write(store)
        await asyncio.gather(*(entries(store) for _ in range(5)))
        relay.silence()
        with pytest.raises(StoreError, match="no answer"):
            await entries(store)
        assert await asyncio.gather(*(entries(store) for _ in range(5))) == [[b"entry"]] * 5


async def test_a_queue_for_connections_is_not_taken_for_a_silent_server(url, connect):
    with Relay(url) as relay:
        store = connect(impatient(relay.url) + "&connections=1")
        await write(store)
        relay.delay, calls = 0.05, 40 * MAX_REQUESTS
        assert await asyncio.gather(*(entries(store) for _ in range(calls))) == [[b"entry"]] * calls


async def test_a_queue_for_connections_fails_together_while_it_is_frozen(server, url, connect):
    store = connect(impatient(url) + "&connections=1")
    await write(connect(url))
    server.freeze()
    try:  # One after another, these would outlast the suite's time-out.
        calls = (entries(store) for _ in range(500 * MAX_REQUESTS))
        assert set(map(type, await asyncio.gather(*calls, return_exceptions=True))) == {StoreError}
    finally:
        server.thaw()
