"""The usual turn through each front end, beside `Agent.stream`."""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack

from benchmarks.contenders import TURNLOG
from benchmarks.processes import Worker
from benchmarks.serving import connected, listen
from benchmarks.wide.features import Case
from benchmarks.wide.interfaces import CLIENTS, stream
from benchmarks.workloads import TURN, end_set_up
from turnlog.server import create_app

STREAM = "`stream`"
ROUNDS = 20
TURNS_A_ROUND = 30


async def talk(way: str, port: int, sessions: list[str]) -> None:
    """A job: run a turn in each session, as a client of one front end."""
    with connected(port) as post:
        for session in sessions:
            TURN.check(CLIENTS[way](post, session, TURN.message))


async def turns(url: str) -> dict[str, float]:
    """A job: the median CPU seconds of a turn, each way. The client is another process.

    The ways take short rounds in turn, so that a machine whose speed drifts treats them alike.
    """
    samples: dict[str, list[float]] = {way: [] for way in (STREAM, *CLIENTS)}
    async with Case().agent(url) as agent, AsyncExitStack() as stack:
        line, port = await stream(agent, stack), listen(create_app(agent, a2a=True), stack)
        client = stack.enter_context(Worker(TURNLOG))
        end_set_up()
        for number, way in enumerate([*samples] * ROUNDS):
            sessions = [f"{number}-{each}" for each in range(TURNS_A_ROUND)]
            began = time.process_time()
            if way == STREAM:
                for session in sessions:
                    TURN.check(await line.talk(session, TURN.message))
            else:
                await asyncio.to_thread(client.run, talk, way=way, port=port, sessions=sessions)
            samples[way].append((time.process_time() - began) / TURNS_A_ROUND)
    return {way: statistics.median(each) for way, each in samples.items()}
