"""Many sessions that go on and on, with the CPU time of their process and of their server."""

import asyncio
import itertools
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from benchmarks.runtimes import Setup, connected
from benchmarks.workloads import TURN, converse, end_set_up

AT_ONCE = 32
TURNS_IN_SESSION = 10


def server_seconds(pid: int | str) -> float:
    """The CPU time of a process and of all its descendants, alive or not."""
    with suppress(FileNotFoundError, ProcessLookupError):
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(server_seconds, children))
    return 0.0


async def sustain(
    turn: Callable[[str], Awaitable[object]], server: int, seconds: float
) -> dict[str, float]:
    """What each turn takes, in seconds: on the wall, of our CPU, and of the server's.

    Sessions are begun for `seconds`, and each is finished.
    """
    names = (f"{os.getpid()}-{number}" for number in itertools.count())

    async def converse_until(deadline: float) -> int:
        turns = 0
        while time.monotonic() < deadline:
            session = next(names)
            for _ in range(TURNS_IN_SESSION):
                await turn(session)
            turns += TURNS_IN_SESSION
        return turns

    def clocks() -> dict[str, float]:
        return {
            "wall": time.monotonic(),
            "own": time.process_time(),
            "server": server_seconds(server),
        }

    await asyncio.gather(*(turn(next(names)) for _ in range(AT_ONCE)))
    end_set_up()
    began = clocks()
    counts = await asyncio.gather(
        *(converse_until(began["wall"] + seconds) for _ in range(AT_ONCE))
    )
    return {name: (now - began[name]) / sum(counts) for name, now in clocks().items()}


async def streamed(name: str, url: str, database: str, server: int) -> dict[str, float]:
    """A job: `sustain` for a runtime's usual turn."""
    async with connected(name, Setup(url, database)) as runtime:
        return await sustain(lambda session: converse(runtime, TURN, session), server, 2)


async def instant(name: str, url: str, database: str, server: int) -> dict[str, float]:
    """A job: `sustain` for turnlog, with a model that costs nothing."""
    from benchmarks.stores import instant_agent, instant_turn

    async with instant_agent(database) as agent:
        return await sustain(lambda session: instant_turn(agent, session), server, 2)
