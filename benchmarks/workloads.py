"""The measurements of the comparison. Each is a job that runs inside a runtime's worker."""

import asyncio
import gc
import itertools
import resource
import sys
import time
from collections.abc import Callable

from benchmarks.runtimes import Heard, Runtime, Setup, connected
from benchmarks.script import Plan

TURN = Plan()
MESSAGES_A_TURN = 6
WARM_UP = 2

_sessions = (f"session-{number}" for number in itertools.count())

after_set_up: list[Callable[[], object]] = []


def end_set_up() -> None:
    """Keep what a job has done so far out of its figures, and out of its profile."""
    gc.collect()
    for forget in after_set_up:
        forget()


def peak_mib() -> float:
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


async def converse(runtime: Runtime, plan: Plan, session: str | None = None) -> None:
    """Run one turn, in a new session unless one is named, and check what it streamed."""
    heard = Heard()
    await runtime.say(session or next(_sessions), plan.message, heard)
    plan.check("".join(heard.text))


async def first_turn(name: str, url: str) -> float:
    """The system's clock when the first turn of this process has ended."""
    async with connected(name, Setup(url, one_turn=True)) as runtime:
        await converse(runtime, TURN)
        return time.time()


async def turns(name: str, url: str, database: str | None, plan: dict, least: int) -> float:
    """CPU seconds for a turn in a new session: the mean of `least` turns, or of 0.4 s if more."""
    planned = Plan(**plan)
    async with connected(name, Setup(url, database)) as runtime:
        for _ in range(WARM_UP):
            await converse(runtime, TURN)
        end_set_up()
        count, began, deadline = 0, time.process_time(), time.monotonic() + 0.4
        while count < least or time.monotonic() < deadline:
            await converse(runtime, planned)
            count += 1
        return (time.process_time() - began) / count


async def fill(name: str, url: str, database: str, messages: int) -> None:
    """Store a long session, by running its turns. The warm-up of `long_turns` completes it."""
    async with connected(name, Setup(url, database)) as runtime:
        for _ in range(-(-messages // MESSAGES_A_TURN) - WARM_UP):
            await converse(runtime, TURN, "long")


async def long_turns(
    name: str, url: str, database: str, messages: int, cached: bool, count: int
) -> float:
    """CPU seconds for a turn in the session that `fill` stored."""
    plan = Plan(history=messages)
    async with connected(name, Setup(url, database, cached)) as runtime:
        for _ in range(WARM_UP):
            await converse(runtime, TURN, "long")
        end_set_up()
        began = time.process_time()
        for _ in range(count):
            await converse(runtime, plan, "long")
        return (time.process_time() - began) / count


async def crowd(name: str, url: str, database: str | None, sessions: int) -> dict[str, float]:
    """CPU and wall seconds for a turn in many sessions at once, and the peak of memory."""
    async with connected(name, Setup(url, database)) as runtime:
        await converse(runtime, TURN)
        end_set_up()
        cpu, wall = time.process_time(), time.perf_counter()
        await asyncio.gather(*(converse(runtime, TURN) for _ in range(sessions)))
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        return {"cpu": cpu, "wall": wall, "memory": peak_mib()}
