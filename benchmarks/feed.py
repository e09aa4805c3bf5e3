"""What the feed costs a turn, and how fast it drains: `python -m benchmarks.feed`."""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from operator import truediv
from typing import NamedTuple

from benchmarks.cpu import Site, sites
from benchmarks.processes import mock
from benchmarks.script import INSTRUCTIONS, Plan, lookup
from benchmarks.stores import AT_ONCE, instant_agent
from turnlog import Agent
from turnlog.models import OpenAIChat
from turnlog.stores.changes import Reader

ROUNDS = 80
TURNS = 12  # in a round
DRAINS = 4
BACKLOG = 48 * AT_ONCE  # sessions of one turn, which is the worst case for the feed

READERS = {"no reader": 0, "one reader": 1, "three readers": 3}

# What makes a store without a feed.
_DROP = {
    "SQLite": "DROP TRIGGER turnlog_mark",
    "Postgres": "DROP TRIGGER turnlog_mark ON turnlog_logs",
}


async def _timed(site: Site, work: Awaitable[object]) -> tuple[float, float]:
    """Seconds on the wall, and of CPU."""
    wall, cpu = time.monotonic(), site.cpu_seconds()
    await work
    return time.monotonic() - wall, site.cpu_seconds() - cpu


class Shape(NamedTuple):
    """The sessions of a backlog."""

    turns: int = 1
    question: str = Plan().message


PLAIN = Shape()
_NUMBERS = " ".join(map(str, random.Random(0).sample(range(10**9), 2000)))
SHAPES = {"long": Shape(turns=10), "large": Shape(question=f"{PLAIN.question} {_NUMBERS}")}


async def _write(agent: Agent, turns: int, at_once: int = 1, shape: Shape = PLAIN) -> None:
    async def lane() -> None:
        session = None
        for number in range(turns // at_once):
            session = session if number % shape.turns else None
            session = (await agent.run(shape.question, session=session)).session

    await asyncio.gather(*(lane() for _ in range(at_once)))


async def _drain(agent: Agent, name: str) -> None:
    async for _ in agent.feed(name, follow=False):
        pass


async def _turn_costs(site: Site) -> str:
    """Each case has a store of its own, and they take turns in a random order."""
    cases = ({"no feed": 0} if site.name in _DROP else {}) | READERS
    costs: dict[str, list[float]] = {case: [] for case in cases}
    async with AsyncExitStack() as stack:
        agents = {
            case: await stack.enter_async_context(instant_agent(site.another())) for case in cases
        }
        for case, agent in agents.items():
            if case == "no feed":
                await agent.store.database().write([(_DROP[site.name], [()])])
            for name in "abc"[: cases[case]]:
                await agent.store.changes().register(Reader(name, time.time(), reads_past=False))
            await _write(agent, 4 * TURNS)
        for _ in range(ROUNDS):
            for case in random.sample([*cases], len(cases)):
                costs[case].append((await _timed(site, _write(agents[case], TURNS)))[1] / TURNS)
    first, *others = costs
    extras = (
        f"{label} {statistics.median(map(truediv, costs[label], costs[first])) - 1:+.1%}"
        for label in others
    )
    return f"{statistics.median(costs[first]) * 1000:.2f} ms with {first}; {', '.join(extras)}"


async def _rates(
    site: Site, agent: Agent, read: Callable[[], Awaitable[object]], shape: Shape
) -> str:
    """Writing and reading take turns, so that both meet the same load on the machine."""
    await _write(agent, AT_ONCE, AT_ONCE)
    await read()
    rounds = [
        (*await _timed(site, _write(agent, BACKLOG, AT_ONCE, shape)), *await _timed(site, read()))
        for _ in range(DRAINS)
    ]
    write_wall, write_cpu, wall, cpu = (statistics.mean(each) for each in zip(*rounds, strict=True))
    return (
        f"it takes in {BACKLOG / wall:,.0f} turns a second, and a worker writes "
        f"{BACKLOG / write_wall:,.0f} ({write_wall / wall:.1f} times as fast; "
        f"{write_cpu / cpu:.1f} times by CPU)"
    )


async def _measure(site: Site, parts: list[str], url: str) -> None:
    if "turn" in parts:
        print(f"{site.name}, turn: {await _turn_costs(site)}", flush=True)
    model = OpenAIChat("mock", base_url=url, api_key="none")
    workers = {
        "the mock": Agent(model, instructions=INSTRUCTIONS, tools=[lookup], store=site.another()),
        "no model": instant_agent(site.url),
    }
    for title, agent in workers.items():
        readings = {
            **dict.fromkeys(["drain", *SHAPES], partial(_drain, agent, "audit")),
            "index": partial(agent.search, "orders"),
        }
        async with agent:
            for part in filter(parts.__contains__, readings):
                rates = await _rates(site, agent, readings[part], SHAPES.get(part, PLAIN))
                print(f"{site.name}, {part}, {title}: {rates}", flush=True)


def main() -> None:
    """Print a turn's CPU with and without readers, and the rates of writing and reading."""
    parser = argparse.ArgumentParser("python -m benchmarks.feed", description=__doc__)
    parser.add_argument("--stores", nargs="+", default=["SQLite", "Postgres", "Redis"])
    parser.add_argument(
        "--parts", nargs="+", default=["turn", "drain", "index"], help="also: long, large"
    )
    options = parser.parse_args()
    with mock() as url:
        for site in sites(options.stores):
            asyncio.run(_measure(site, options.parts, url))


if __name__ == "__main__":
    main()
