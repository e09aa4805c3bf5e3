"""Short ways to write to a store and to wait for it."""

import asyncio
import time

from turnlog.stores import Batch, Key, SessionInfo

KEY = Key("ada", "s1")


async def write(store, key=KEY, entry=b"entry", status="idle", due=None):
    """Lease, append one entry with a row for the list, and release."""
    page = await store.acquire(key, "writer", 0.2, 0, 0)
    info = SessionInfo(key.user, key.session, status, 1.0, time.time(), due=due)
    await store.append(key, Batch("log", page.version, [entry], "writer", info, release=True))


async def entries(store, key=KEY):
    return list((await store.read(key, 0, 10_000)).entries)


async def until(condition):
    """Wait for `await condition()`. The suite's time-out ends a wait that is in vain."""
    while not await condition():
        await asyncio.sleep(0.02)


async def grown(store, key, version):
    """Wait, looking only when the store says so, until a log has this many entries."""
    woken = asyncio.Event()
    stop = store.watch(key, woken.set)
    try:
        while (await store.read(key, 0, 0)).version < version:
            await woken.wait()
            woken.clear()
    finally:
        stop()
