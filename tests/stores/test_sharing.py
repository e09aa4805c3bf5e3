"""One store, used by several processes."""

import asyncio
import multiprocessing
from contextlib import aclosing

import pytest

from tests.servers import STORES
from tests.stores.logs import KEY, entries, grown, write
from tests.stores.processes import Child, elsewhere, together
from turnlog.stores import Batch, Key, Query, open_store


@pytest.fixture(params=[*STORES[1:], "cluster", "pgbouncer"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


async def count_up(barrier, number, url):
    async with aclosing(open_store(url)) as store:
        barrier.wait()
        for _ in range(5):
            while not (page := await store.acquire(KEY, f"owner{number}", 600, 0, 0)):
                await asyncio.sleep(0.005)
            entry = b"%d" % page.version
            batch = Batch("log", page.version, [entry], f"owner{number}", release=True)
            await store.append(KEY, batch)


async def test_eight_processes_create_the_store_at_once_and_take_turns(url, connect):
    await together(8, count_up, url)
    assert await entries(connect(url)) == [b"%d" % number for number in range(40)]


async def write_all(url, keys):
    async with aclosing(open_store(url)) as store:
        await asyncio.gather(*(store.append(key, Batch("log", 0, [b"a"])) for key in keys))


async def test_many_watchers_see_another_processs_writes(url, connect):
    store = connect(url)
    keys = [Key("ada", f"s{n}", part) for n in range(100) for part in ("", "inbox")]
    await asyncio.gather(*(grown(store, key, 1) for key in keys), elsewhere(write_all, url, keys))
    assert [await entries(store, key) for key in keys[-2:]] == [[b"a"], [b"a"]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_store_in_use_works_on_both_sides_of_a_fork(url, connect):
    store, fork = connect(url), multiprocessing.get_context("fork")
    child_wrote, parent_closed = fork.Event(), fork.Event()

    async def in_child():
        await asyncio.gather(grown(store, KEY, 2), write(store, entry=b"child"))
        child_wrote.set()
        parent_closed.wait()
        await write(store, entry=b"child again")

    await asyncio.gather(grown(store, KEY, 1), write(store, entry=b"parent"))
    with Child(in_child, context=fork) as child:
        await grown(store, KEY, 2)
        await asyncio.to_thread(child_wrote.wait, 120)
        await store.aclose()  # Were it SQLite's last connection, this would remove the child's WAL.
        parent_closed.set()
        await child.result()
    assert await entries(store) == [b"parent", b"child", b"child again"]


async def test_an_entry_of_64_mib(store_url, connect):
    store = connect(store_url)
    entry = bytes(range(256)) * (1 << 18)
    await write(store, entry=entry)
    intact = await entries(store) == [entry]
    assert intact
    await store.delete(KEY)


async def test_cancelled_calls_leave_the_store_usable(store_url, connect):
    store = connect(store_url)
    for number in range(30):
        call = asyncio.create_task(write(store, Key("bob", f"s{number}")))
        for _ in range(number):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        await write(store, entry=b"%d" % number)
    assert await entries(store) == [b"%d" % number for number in range(30)]
    assert len(await store.sessions(Query(user="ada"))) == 1
