"""What an idle sweep costs with no timer and with a million: `python -m benchmarks.timers`.

Each timer is in a session of its own. Only the index is loaded, in bulk: a sweep reads nothing else
of a session that is not due.
"""

import argparse
import asyncio
import sqlite3
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import asyncpg
import redis

from benchmarks.cpu import Site, sites
from turnlog import Agent, SessionInfo
from turnlog.stores import listing
from turnlog.stores.keys import session_id
from turnlog.stores.redis.buckets import BUCKETS
from turnlog.testing import ScriptedModel

ROUNDS = 300
DAY = 86400


def _rows(count: int) -> Iterator[tuple[Any, ...]]:
    now = time.time()
    for n in range(count):
        info = SessionInfo(f"u{n}", f"s{n}", "idle", now - n, now - n, "agent", due=now + DAY + n)
        yield session_id(info), *listing.row(info)


async def _load(site: Site, count: int) -> None:
    if site.name == "SQLite":
        with closing(sqlite3.connect(site.url.removeprefix("sqlite:///"))) as db, db:
            db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -2000000")
            db.executemany("INSERT INTO turnlog_sessions VALUES (?, ?, ?, ?, ?, ?)", _rows(count))
    elif site.name == "Postgres":
        connection = await asyncpg.connect(site.url)
        await connection.copy_records_to_table("turnlog_sessions", records=_rows(count))
        await connection.execute("VACUUM ANALYZE")
        await connection.close()
    else:
        with redis.Redis.from_url(site.url.partition("?")[0]) as client:
            [real] = client.keys("*:due")  # that of the one timer which was set in the usual way
            prefix, later = real.decode().partition("{")[0], time.time() + DAY
            for bucket in range(BUCKETS):
                timers = {f"{n:082}": later + n for n in range(bucket, count, BUCKETS)}
                client.zadd(f"{prefix}{{{bucket}}}:due", timers)


async def _idle_sweep(site: Site, agent: Agent) -> float:
    rounds = []
    for _ in range(ROUNDS):
        before = site.cpu_seconds()
        assert await agent.recover() == []
        rounds.append(site.cpu_seconds() - before)
    return statistics.median(rounds)


async def _measure(site: Site, count: int) -> None:
    async with Agent(ScriptedModel(then="Hello."), store=site.url) as agent:
        session = (await agent.run("Hi")).session
        none = await _idle_sweep(site, agent)
        await agent.schedule("Wake up.", after=DAY, key="real", session=session)
        began = time.monotonic()
        await _load(site, count)
        print(f"{site.name}: loaded {count:,} in {time.monotonic() - began:.0f} s", flush=True)
        many = await _idle_sweep(site, agent)
        await agent.schedule("Wake up.", after=0, key="real", session=session)
        assert len(await agent.recover()) == 1
    print(f"| {site.name} | {none * 1e3:.2f} | {many * 1e3:.2f} | {many / none:.2f} |", flush=True)


def main() -> None:
    """Print a sweep's milliseconds of CPU without the timers and with them, and the ratio."""
    parser = argparse.ArgumentParser("python -m benchmarks.timers", description=__doc__)
    parser.add_argument("--timers", type=int, default=1_000_000)
    parser.add_argument("--stores", nargs="+", default=["SQLite", "Postgres", "Redis"])
    options = parser.parse_args()
    for site in sites(options.stores):
        asyncio.run(_measure(site, options.timers))


if __name__ == "__main__":
    main()
