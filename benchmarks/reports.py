"""What a month's report costs as a store grows: `python -m benchmarks.reports`.

A few thousand sessions are stored and read into the report's tables in the usual way. The rows that
they leave there and in the feed are then copied by SQL, to other users and days, up to each size.
Their logs are not copied: a report reads only the logs that have changed.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from tests.servers import PostgresServer
from turnlog import Message, Result, Sessions, ToolCall, ToolResult, Usage
from turnlog.feed.projection import catch_up
from turnlog.reports import tables as t
from turnlog.reports.facts import Amounts
from turnlog.session import entries as e
from turnlog.stores.database import Database

SEED = 2000
DAYS = 30
FIRST_DAY = 20_800
MONTH = {"since": FIRST_DAY * t.DAY, "until": (FIRST_DAY + DAYS) * t.DAY}
MODELS = ("openai:gpt-6-luna", "anthropic:claude-haiku-5-5")
QUESTIONS = {
    "by day": {"by": "day"},
    "by model": {"by": "model"},
    "by tool": {"by": "tool"},
    "by tenant": {"by": "label:tenant"},
    "one tenant by day": {"by": "day", "labels": {"tenant": "t3"}},
    "one user by day": {"by": "day", "user": "u3"},
}


def _session(n: int, rng: random.Random) -> Iterator[e.Entry]:
    """One turn with one call."""
    at = (FIRST_DAY + n % DAYS) * t.DAY + rng.uniform(0, 80_000)
    end, model = at + rng.lognormvariate(1, 0.5), rng.choice(MODELS)
    call, usage = ToolCall(f"call_{n}", f"tool{n % 7}"), Usage(1500, 100, requests=1)
    status = "ok" if rng.random() < 0.95 else "error"
    yield e.Labeled({"tenant": f"t{rng.randrange(10)}"}, at=at)
    yield e.Began(1, "shop", at=at)
    yield e.Said(Message.user("Where is my order?"), at=at)
    yield e.Replied(Message("assistant", (call,), f"a{n}", model), usage, at=at)
    yield e.Started(call.id, at=at)
    yield e.Settled(ToolResult(call.id, call.name, status, "shipped"), at, at=at + 0.1)
    yield e.Replied(Message.assistant("Shipped.", id=f"b{n}").replace(model=model), usage, at=end)
    yield e.Ended(Result("completed" if rng.random() < 0.95 else "cancelled", 1), at=end)


async def _copy(db: Database, copy: int) -> None:
    """One more copy of the first sessions, whose ids are the only ones that begin with a digit."""

    def renamed(column: str) -> str:
        return f"'x{copy:05}' || {column}"

    day = f"{FIRST_DAY} + (day + {copy}) % {DAYS}"
    statements = [
        f"{t.SESSIONS} SELECT {renamed('id')}, labels, reader FROM {t.SESSIONS} WHERE id < 'x'",
        f"{t.LABELS} SELECT {renamed('session')}, label, value, pair FROM {t.LABELS}"
        " WHERE session < 'x'",
        f"{t.FACTS} SELECT {renamed('session')}, {renamed('id')}, {renamed('owner')}, counted,"
        f" at + ({day} - day) * {t.DAY}.0, {day}, {t.CELL}, {t.AMOUNTS} FROM {t.FACTS}"
        " WHERE session < 'x'",
        f"turnlog_feed (reader, session) SELECT reader, {renamed('session')} FROM turnlog_feed"
        " WHERE reader = (SELECT min(name) FROM turnlog_readers) AND session < 'x'",
    ]
    await db.write([(f"INSERT INTO {sql}", [()]) for sql in statements])


async def _total(db: Database) -> None:
    """Work the totals out anew from all facts, a day at a time."""
    sums = ", ".join(f"SUM({name})" for name in Amounts._fields)
    cells = f"day, {t.CELL}"
    await db.write([(f"DELETE FROM {t.TOTALS}", [()])])
    for day in range(FIRST_DAY, FIRST_DAY + DAYS):
        by_label = (
            f"INSERT INTO {t.TOTALS} SELECT label, value, pair, {cells}, {sums} FROM {t.FACTS}"
            f" JOIN {t.LABELS} USING (session)"
            f" WHERE at >= {day * t.DAY} AND at < {(day + 1) * t.DAY}"
            f" GROUP BY label, value, pair, {cells}"
        )
        await db.write([(by_label, [()])])
    everyone = f"'{t.digest()}', 'null', '{t.digest()}'"
    whole = f"INSERT INTO {t.TOTALS} SELECT {everyone}, {cells}, {sums} FROM {t.TOTALS}"
    await db.write([(f"{whole} GROUP BY {cells}", [()])])


async def _milliseconds(work: Callable[[], Awaitable[object]]) -> float:
    times = []
    for _ in range(9):
        began = time.perf_counter()
        await work()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


async def _measure(name: str, url: str, sizes: list[int]) -> None:
    rng, copies = random.Random(0), 1
    async with Sessions(url) as sessions:
        for start in range(0, SEED, 50):
            made = (
                sessions.create(_session(n, rng), session=f"s{n}", user=f"u{n % 100}")
                for n in range(start, start + 50)
            )
            await asyncio.gather(*made)
        began = time.perf_counter()
        db = await catch_up(sessions._logs, t.REPORT_TABLES)
        print(
            f"{name}: the first report reads {SEED / (time.perf_counter() - began):,.0f} sessions/s"
        )
        for size in sizes:
            for copy in range(copies, size // SEED):
                await _copy(db, copy)
            copies = size // SEED
            if db.dialect == "postgres":
                await db.write([("ANALYZE", [()])])
            await _total(db)
            assert (await sessions.report(**MONTH)).total.turns == copies * SEED
            for question, options in QUESTIONS.items():
                took = await _milliseconds(partial(sessions.report, **options, **MONTH))
                print(f"{name}, {size:,} sessions, {question}: {took:.1f} ms", flush=True)


def main() -> None:
    """Time six reports on each SQL store, at each size."""
    parser = argparse.ArgumentParser("python -m benchmarks.reports", description=__doc__)
    parser.add_argument("--sessions", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = sorted(parser.parse_args().sessions)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_measure("SQLite", f"sqlite:///{folder}/reports.db", sizes))
    with PostgresServer() as server:
        asyncio.run(_measure("Postgres", server.empty_store(), sizes))


if __name__ == "__main__":
    main()
