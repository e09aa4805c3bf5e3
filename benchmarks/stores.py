"""What a turn costs on each store: `python -m benchmarks.stores` fills in docs/performance.md."""

import asyncio
import re
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import NamedTuple

from benchmarks import page
from benchmarks.load import AT_ONCE, TURNS_IN_SESSION
from tests.servers import PostgresServer, RedisServer
from tests.stores.processes import together
from tests.stores.relay import Relay
from turnlog import Agent, Message, Reply, Request, Text, ToolCall
from turnlog.models.protocol import Deltas, Model
from turnlog.stores import Store, open_store

SECONDS = 3
LONG_SESSION = 5000
QUESTION = "Where are my three orders, and when will they arrive?"
ANSWER = "All three have shipped, and they arrive on Monday. " * 2


class Instant(Model):
    """Asks for three calls and then answers, at no cost."""

    id = "bench:instant"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        if request.messages[-1].role == "tool":
            return Reply((Text(ANSWER),))
        calls = (ToolCall(deltas.call("track"), "track", f'{{"order":"A{n}"}}') for n in range(3))
        return Reply(tuple(calls))


async def track(order: str) -> str:
    """Say where an order is."""
    return f"{order} has shipped."


def instant_agent(store: str | Store) -> Agent:
    return Agent(Instant(), tools=[track], store=store)


async def instant_turn(agent: Agent, session: str | None) -> str:
    result = await agent.run(QUESTION, session=session)
    if result.text != ANSWER:
        raise RuntimeError(f"The turn ended with {result!r}.")
    return result.session


async def _load(barrier, _number: int, url: str) -> tuple[int, float]:
    """The turns that one process runs, and the seconds that they take."""

    async def converse(deadline: float) -> int:
        session, turns = None, 0
        while not turns or time.monotonic() < deadline:
            session = await instant_turn(agent, session if turns % TURNS_IN_SESSION else None)
            turns += 1
        return turns

    async with instant_agent(url) as agent:
        await asyncio.gather(*(converse(0) for _ in range(AT_ONCE)))
        barrier.wait()
        began = time.monotonic()
        turns = await asyncio.gather(*(converse(began + SECONDS) for _ in range(AT_ONCE)))
        return sum(turns), time.monotonic() - began


async def _traffic(url: str, messages: int) -> str:
    """The round trips and bytes of a turn, on a cached session that had this many messages."""
    with Relay(url) if "127.0.0.1" in url else nullcontext() as relay:
        meter = relay or _Meter(open_store(url))
        async with instant_agent(relay.url if relay else meter.store) as agent:
            session, samples = f"after {messages:05}", []
            await agent.append(*[Message.user(QUESTION)] * messages, session=session)
            for _ in range(9):
                trips, size = meter.round_trips, meter.bytes
                await instant_turn(agent, session)
                samples.append((meter.round_trips - trips, meter.bytes - size))
    trips, size = sorted(samples)[len(samples) // 2]
    return f"{trips}, {size:,} B"


class _Meter:
    """Counts the calls to a store that has no wire, and the bytes of entries in and out."""

    def __init__(self, store: Store) -> None:
        self.store, self.round_trips, self.bytes, self._inside = store, 0, 0, False
        for name in "acquire", "read", "append", "renew":
            setattr(store, name, self._counted(getattr(store, name)))

    def _counted(self, method):
        async def counted(*arguments):
            if self._inside:
                return await method(*arguments)
            self._inside = True
            try:
                result = await method(*arguments)
            finally:
                self._inside = False
            self.round_trips += 1
            for carrier in arguments[-1], result:
                self.bytes += sum(map(len, getattr(carrier, "entries", ())))
            return result

        return counted


Site = tuple[str, Callable[[], int] | None]


@contextmanager
def _memory() -> Iterator[Site]:
    yield "memory://", None


@contextmanager
def _sqlite() -> Iterator[Site]:
    def size() -> int:
        with closing(sqlite3.connect(f"{folder}/sessions.db")) as db:
            [(size,)] = db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            )
        return size

    with tempfile.TemporaryDirectory() as folder:
        yield f"sqlite:///{folder}/sessions.db", size


@contextmanager
def _redis() -> Iterator[Site]:
    with RedisServer() as server:
        yield server.url, lambda: int(re.search(r"used_memory:(\d+)", server.cli("INFO"))[1])


@contextmanager
def _postgres() -> Iterator[Site]:
    with PostgresServer() as server:
        yield server.empty_store(), lambda: int(server.sql("SELECT pg_database_size('postgres')"))


STORES = {"Memory": _memory, "SQLite": _sqlite, "Redis": _redis, "Postgres": _postgres}


class Figures(NamedTuple):
    """One store's results. `stored` is the growth in bytes for each turn."""

    rates: list[float]
    traffic: list[str]
    stored: float | None


async def _measure(url: str, size: Callable[[], int] | None) -> Figures:
    traffic = [await _traffic(url, messages) for messages in (1, LONG_SESSION)]
    before = size() if size else 0
    runs = [await together(processes, _load, url) for processes in (1, 2)]
    rates = [sum(turns / seconds for turns, seconds in run) for run in runs]
    turns = sum(turns + AT_ONCE for run in runs for turns, _ in run)
    return Figures(rates, traffic, (size() - before) / turns if size else None)


def _report(results: dict[str, Figures]) -> str:
    head = ["Store", "Turns/s, 1 process", "Turns/s, 2 processes"]
    head += ["Round trips and bytes, short session", f"With {LONG_SESSION:,} messages", "Stored"]
    rows = [
        [name, *map(page.number, rates), *traffic, f"{stored:,.0f} B" if stored else ""]
        for name, (rates, traffic, stored) in results.items()
    ]
    redis, postgres = results["Redis"], results["Postgres"]
    turns = 10_000_000 * TURNS_IN_SESSION
    peak = turns / 10 / 86_400 * 5
    return (
        f"{page.table(head, rows)}\n\n{page.machine()}\n\n"
        f"Ten million sessions of {TURNS_IN_SESSION} such turns take about "
        f"{turns * postgres.stored / 1e9:,.0f} GB of disk in Postgres, or "
        f"{turns * redis.stored / 1e9:,.0f} GB of memory in Redis; longer messages add their own "
        "size. A session at rest costs nothing else: no lease, task or connection. If a tenth of "
        f"them have {TURNS_IN_SESSION} turns in a day, and the peak is five times the mean, the "
        f"store sees {peak:,.0f} turns a second. That is {peak / max(postgres.rates):.0%} of what "
        f"Postgres did here and {peak / max(redis.rates):.0%} of what Redis did, on cores shared "
        "with the workers. These are projections, not a run of that size."
    )


def main() -> None:
    results = {}
    for name, site in STORES.items():
        with site() as (url, size):
            results[name] = asyncio.run(_measure(url, size))
    report = _report(results)
    print(report)
    page.write("stores", report)


if __name__ == "__main__":
    main()
