"""What the feed costs a turn, and how fast it drains: `python -m benchmarks.feed`."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable
from operator import truediv

from benchmarks.cpu import Site, sites
from benchmarks.stores import AT_ONCE, QUESTION, Instant, track
from turnlog import Agent
from turnlog.stores.changes import Reader

ROUNDS = 30
TURNS = 64  # in a round
BACKLOG = 1500  # sessions of one turn, which is the worst case for the feed

# How to take the trigger away and put it back, to see what a store without a feed would cost.
_TRIGGER = {
    "SQLite": "SELECT sql FROM sqlite_master WHERE name = 'turnlog_mark'",
    "Postgres": "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname = 'turnlog_mark'",
}
_DROP = {
    "SQLite": "DROP TRIGGER turnlog_mark",
    "Postgres": "DROP TRIGGER turnlog_mark ON turnlog_logs",
}


async def _timed(site: Site, work: Awaitable[object]) -> tuple[float, float]:
    """Seconds on the wall, and of CPU."""
    wall, cpu = time.monotonic(), site.cpu_seconds()
    await work
    return time.monotonic() - wall, site.cpu_seconds() - cpu


async def _write(agent: Agent, turns: int, at_once: int = 1) -> None:
    async def lane() -> None:
        for _ in range(turns // at_once):
            await agent.run(QUESTION)

    await asyncio.gather(*(lane() for _ in range(at_once)))


async def _drain(agent: Agent, name: str) -> None:
    async for _ in agent.feed(name, follow=False):
        pass


async def _turn_costs(site: Site, agent: Agent) -> str:
    costs: dict[str, list[float]] = {}

    async def measure(label: str) -> None:
        await _write(agent, 4)
        costs.setdefault(label, []).append((await _timed(site, _write(agent, TURNS)))[1] / TURNS)

    for _ in range(ROUNDS):
        if site.name in _TRIGGER:
            db = agent.store.database()
            [(trigger,)] = await db.fetch(_TRIGGER[site.name])
            await db.write([(_DROP[site.name], [()])])
            await measure("no feed")
            await db.write([(trigger, [()])])
        await measure("no reader")
        for label, names in ("one reader", "a"), ("three readers", "bc"):
            for name in names:
                await agent.store.changes().register(Reader(name, time.time(), reads_past=False))
            await measure(label)
        for name in "abc":
            await agent.drop_feed(name)
    first, *others = costs
    extras = (
        f"{label} {statistics.median(map(truediv, costs[label], costs[first])) - 1:+.1%}"
        for label in others
    )
    return f"{statistics.median(costs[first]) * 1000:.2f} ms with {first}; {', '.join(extras)}"


async def _drain_rates(site: Site, agent: Agent) -> str:
    await _drain(agent, "audit")
    await agent.search("orders")
    turns = BACKLOG // AT_ONCE * AT_ONCE
    written = await _timed(site, _write(agent, turns, AT_ONCE))
    parts = [
        f"a worker writes {turns / written[0]:,.0f} turns a second",
        f"at {written[1] / turns * 1000:.2f} ms of CPU each",
    ]
    for label, work in ("the feed", _drain(agent, "audit")), ("the index", agent.search("orders")):
        wall, cpu = await _timed(site, work)
        parts.append(
            f"{label} takes in {turns / wall:,.0f} ({written[0] / wall:.1f} times as fast; "
            f"{written[1] / cpu:.1f} times by CPU)"
        )
    return ", ".join(parts)


async def _measure(site: Site, parts: list[str]) -> None:
    for name, measure in ("turn", _turn_costs), ("drain", _drain_rates):
        async with Agent(Instant(), tools=[track], store=site.url) as agent:
            if name in parts:
                print(f"{site.name}, {name}: {await measure(site, agent)}", flush=True)


def main() -> None:
    """Print a turn's CPU with and without readers, and the rates of writing and reading."""
    parser = argparse.ArgumentParser("python -m benchmarks.feed", description=__doc__)
    parser.add_argument("--stores", nargs="+", default=["SQLite", "Postgres", "Redis"])
    parser.add_argument("--parts", nargs="+", default=["turn", "drain"])
    options = parser.parse_args()
    for site in sites(options.stores):
        asyncio.run(_measure(site, options.parts))


if __name__ == "__main__":
    main()
