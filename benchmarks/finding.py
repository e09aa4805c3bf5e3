"""What a label query and a search cost as a store grows: `python -m benchmarks.finding`.

The list of sessions and the search index are loaded in bulk, since a query reads nothing else.
"""

import argparse
import asyncio
import random
import sqlite3
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cache
from typing import Any

import asyncpg

from benchmarks.cpu import Site, sites
from turnlog import SessionInfo, Sessions
from turnlog.feed.search import attributes_of, place_of
from turnlog.feed.terms import hashed, terms_of
from turnlog.stores import listing
from turnlog.stores.keys import label_ids, session_id

CHUNK = 50_000
TENANTS = 100
WORDS = [f"word{n}" for n in range(5000)]
ROUNDS = 30

Tables = dict[str, list[tuple[Any, ...]]]

# Each query, with the number of sessions that it gives at any size.
QUERIES: dict[str, tuple[int, Callable[[Sessions], Awaitable[list[SessionInfo]]]]] = {
    "A tenant's label": (100, lambda s: s.sessions(labels={"tenant": "t7"})),
    "A rare label, in a scope": (
        1,
        lambda s: s.scoped({"tenant": "t7"}).sessions(labels={"booking": "BK-50007"}),
    ),
    "Search: a code": (1, lambda s: s.search("BK-50007")),
    "Search: a code and a common word": (1, lambda s: s.search("please BK-50007")),
    "Search: a common word": (100, lambda s: s.search("please")),
    "Search: Chinese, in 2% of sessions": (100, lambda s: s.search("退款")),
    "Search: a common word, in a scope": (
        100,
        lambda s: s.scoped({"tenant": "t7"}).search("please"),
    ),
}


@cache
def _terms(text: str) -> set[int]:
    return hashed("said", terms_of(text))


def _rows(numbers: range) -> Tables:
    tables: Tables = {"turnlog_sessions": [], "turnlog_labels": [], "turnlog_search": []}
    pick = random.Random(numbers.start).choices
    for n in numbers:
        at, labels = 1.7e9 + n, {"tenant": f"t{n % TENANTS}", "booking": f"BK-{n}"}
        info = SessionInfo(f"u{n // 5}", f"s{n}", "idle", at, at, "agent", "Please", 1, "completed")
        info = info.replace(labels=labels)
        words = ["please", "我想退款" if n % 50 == 0 else "hello", *pick(WORDS, k=8)]
        terms = attributes_of(info).union(hashed("said", terms_of(f"BK-{n}")), *map(_terms, words))
        id, row = session_id(info), listing.row(info)
        tables["turnlog_sessions"].append((id, *row))
        tables["turnlog_labels"] += [(id, label, at) for label in label_ids(labels)]
        tables["turnlog_search"].append((place_of(at), id, row[-1], list(terms)))
    return tables


async def _load(site: Site, numbers: range) -> None:
    chunks = (_rows(numbers[n : n + CHUNK]) for n in range(0, len(numbers), CHUNK))
    if site.name == "SQLite":
        with closing(sqlite3.connect(site.url.removeprefix("sqlite:///"))) as db, db:
            db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -2000000")
            for tables in chunks:
                found = [(*row[:3], " ".join(map(str, row[3]))) for row in tables["turnlog_search"]]
                for table, rows in (tables | {"turnlog_search": found}).items():
                    markers = ",".join("?" * len(rows[0]))
                    db.executemany(f"INSERT INTO {table} VALUES ({markers})", rows)
                index = "INSERT INTO turnlog_terms (rowid, terms) VALUES (?, ?)"
                db.executemany(index, [(row[0], row[3]) for row in found])
        return
    db = await asyncpg.connect(site.url)
    await db.execute("SET maintenance_work_mem = '1GB'")
    indexes = await db.fetch("SELECT * FROM pg_indexes WHERE indexname LIKE 'turnlog_by_%'")
    for each in indexes:
        await db.execute(f"DROP INDEX {each['indexname']}")
    for tables in chunks:
        for table, rows in tables.items():
            await db.copy_records_to_table(table, records=rows)
    for sql in [*(each["indexdef"] for each in indexes), "VACUUM ANALYZE"]:
        await db.execute(sql)
    await db.close()


async def _measure(site: Site, sizes: list[int]) -> None:
    costs: dict[str, list[float]] = {name: [] for name in QUERIES}
    async with Sessions(site.url) as sessions:
        await sessions.reindex()
    for start, size in zip([0, *sizes], sizes, strict=False):
        began = time.monotonic()
        await _load(site, range(start, size))
        print(f"{site.name}: loaded {size:,} in {time.monotonic() - began:.0f} s", flush=True)
        async with Sessions(site.url) as sessions:
            for name, (count, ask) in QUERIES.items():
                rounds = []
                for _ in range(ROUNDS):
                    before = site.cpu_seconds()
                    assert len(await ask(sessions)) == count
                    rounds.append(site.cpu_seconds() - before)
                costs[name].append(statistics.median(rounds))
    for name, each in costs.items():
        cells = " | ".join(f"{seconds * 1000:.2f}" for seconds in each)
        print(f"| {site.name} | {name} | {cells} | {each[-1] / each[0]:.2f} |", flush=True)


def main() -> None:
    """Print each query's milliseconds of CPU at each size, and the ratio of last to first."""
    parser = argparse.ArgumentParser("python -m benchmarks.finding", description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--stores", nargs="+", default=["SQLite", "Postgres"])
    options = parser.parse_args()
    for site in sites(options.stores):
        asyncio.run(_measure(site, options.sizes))


if __name__ == "__main__":
    main()
