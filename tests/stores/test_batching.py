"""Requests that are made together share a round trip, and each still has its own outcome."""

import asyncio
import random

import pytest

from tests.stores.relay import Relay
from turnlog import Batch, Conflict, Key, StoreError
from turnlog.stores import MemoryStore, Query, SessionInfo

KEYS = [Key("ann", f"s{number}") for number in range(12)]


@pytest.fixture(params=["redis_server", "postgres_server"])
def url(request):
    return request.getfixturevalue(request.param).empty_store()


def first(key):
    return Batch("log", 0, [key.session.encode()])


def append_to_all(store, keys=KEYS):
    return asyncio.gather(*(store.append(key, first(key)) for key in keys), return_exceptions=True)


async def stored(store, keys=KEYS):
    pages = await asyncio.gather(*(store.read(key, 0, 9) for key in keys))
    return [b"".join(page.entries).decode() for page in pages]


async def test_appends_share_a_round_trip(url, connect):
    with Relay(url) as relay:
        store = connect(relay.url)
        await append_to_all(store, [key._replace(user="bob") for key in KEYS])
        before = relay.round_trips
        assert await append_to_all(store) == [0] * len(KEYS)
        assert relay.round_trips - before == 1
        assert await stored(store) == [key.session for key in KEYS]


async def test_requests_that_are_a_few_passes_apart_share_a_round_trip(url, connect, monkeypatch):
    async def append(passes, key):
        for _ in range(passes):
            await asyncio.sleep(0)
        await store.append(key, first(key))

    monkeypatch.setattr("turnlog.stores.batching.LINGER_SECONDS", 600)
    with Relay(url) as relay:
        store = connect(relay.url)
        await append_to_all(store, [key._replace(user="bob") for key in KEYS])
        before = relay.round_trips
        await asyncio.gather(*map(append, range(4), KEYS))
        assert relay.round_trips - before == 1


async def test_leases_reads_and_appends_in_one_trip_each_get_their_own_answer(url, connect):
    store, (key, other, *_) = connect(url), KEYS
    await store.lease(other, "holder", 600)
    taken, refused, _, page, _, fenced = await asyncio.gather(
        store.acquire(key, "first", 600, 0, 9),
        store.acquire(key, "second", 600, 0, 9),
        store.append(key, Batch("log", 0, [b"a", b"", b"bc"], "first")),
        store.read(key, 1, 9),
        store.append(other, Batch("log", 0, [b"d"], "holder", release=True)),
        store.append(other, Batch("log", 1, [b"e"], "holder")),
        return_exceptions=True,
    )
    assert (taken.version, refused, page.entries, type(fenced)) == (0, None, [b"", b"bc"], Conflict)
    assert await stored(store, [key, other]) == ["abc", "d"]


async def anything(store, key, step):
    """One request, which may well be refused, and what came of it."""
    pick = random.Random(f"{step} {key.session}").choice
    log, owner = key.sibling(pick(["", "", "inbox", "call_1"])), pick("aab")
    page = await store.read(log, 0, 0)
    labels = pick([{}, {"team": "red"}, {"team": "blue", "tier": "gold"}])
    info = SessionInfo(*key[:2], pick(["idle", "running"]), 0, step, labels=labels)
    own = {"info": pick([info, None]), "release": pick([False, True]), "mail": pick([None, 0, 3])}
    batch = Batch(
        pick(["log"] * 5 + ["other"]), page.version + pick([0] * 5 + [1]),
        pick([[b"%d" % step], [b"a", b"", b"bc"]]), pick([owner, None]),
        **({} if log.part else own),
    )  # fmt: skip
    span = pick([0, 1, 50]), pick([0, 2, 50])
    try:
        match pick(["read", "acquire", "append", "append"]):
            case "append":
                return await store.append(log, batch)
            case "acquire":
                page = await store.acquire(log, owner, 600, *span)
            case "read":
                page = await store.read(log, *span)
    except Conflict as conflict:
        return str(conflict)
    return page and (page.log_id, page.version, list(page.entries), page.mail)


async def test_requests_in_a_crowd_fare_as_they_would_in_memory(url, connect):
    async def outcomes(store):
        for step in range(80):
            yield await asyncio.gather(*(anything(store, key, step) for key in KEYS))
            for query in Query(status="running"), Query(labels={"team": "red"}):
                yield sorted(await store.sessions(query), key=lambda info: info.session)

    expected = [each async for each in outcomes(MemoryStore())]
    assert [each async for each in outcomes(connect(url))] == expected


@pytest.mark.parametrize("part", ["", "inbox"])
async def test_an_append_in_a_crowd_wakes_its_watcher(url, connect, part):
    keys, woken = [key.sibling(part) for key in KEYS], asyncio.Event()
    stop = connect(url).watch(keys[5], woken.set)
    await woken.wait()  # the subscription stands
    woken.clear()
    await append_to_all(connect(url), keys)
    await woken.wait()
    stop()


async def test_an_append_checks_the_inbox_beside_other_requests_of_its_session(url, connect):
    store, (key, other, *_) = connect(url), KEYS
    await append_to_all(store, [key.sibling("inbox")])
    refused, page, accepted = await asyncio.gather(
        store.append(key, first(key).replace(mail=0)),
        store.read(key, 0, 9),
        store.append(other, first(other).replace(mail=0)),
        return_exceptions=True,
    )
    assert (type(refused), page.mail, accepted) == (Conflict, 1, 0)
    assert await stored(store, [key, other]) == ["", "s1"]


async def test_a_conflict_fails_only_its_own_append(url, connect):
    store = connect(url)
    *others, again = await append_to_all(store, [*KEYS, KEYS[3]])
    assert others == [0] * len(KEYS) and isinstance(again, Conflict)
    assert await stored(store) == [key.session for key in KEYS]


async def test_a_request_that_postgres_refuses_fails_alone(postgres_server, connect):
    store = connect(postgres_server.empty_store())
    refused, *others = await append_to_all(store, [Key("ann", "s", "nul\0"), *KEYS])
    assert isinstance(refused, StoreError) and others == [0] * len(KEYS)
    assert await stored(store) == [key.session for key in KEYS]


async def test_an_append_that_is_cancelled_before_it_leaves_is_not_sent(url, connect):
    store = connect(url)
    await stored(store)
    cancelled, *others = [asyncio.create_task(store.append(key, first(key))) for key in KEYS]
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.gather(*others)
    assert await stored(store) == ["", *(key.session for key in KEYS[1:])]


async def test_a_lost_reply_is_never_reported_as_a_conflict(url, connect):
    with Relay(url) as relay:
        store = connect(relay.url)
        await append_to_all(store, [Key("bob", f"t{number}") for number in range(len(KEYS))])
        relay.lose_reply_to = b"s11"
        for error in await append_to_all(store):
            assert type(error) is StoreError and "may have been written" in str(error)
        assert await stored(store) == [key.session for key in KEYS]


async def test_batches_in_opposite_orders_both_finish(url, connect):
    one, other = connect(url), connect(url)
    await asyncio.gather(stored(one), stored(other))
    outcomes = await asyncio.gather(append_to_all(one), append_to_all(other, KEYS[::-1]))
    assert sum(outcome.count(0) for outcome in outcomes) == len(KEYS)
    assert await stored(one) == [key.session for key in KEYS]
