"""The ways to run a turn. Each approves whatever waits, and gives back the text that it got."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from turnlog import Agent, Approve, Result


class Line(NamedTuple):
    """`talk(session, message)` runs a turn. `clock` gives the CPU seconds that count so far."""

    talk: Callable[[str, str], Awaitable[str]]
    clock: Callable[[], float] = time.process_time


def _until_answered(run: Callable[..., Awaitable[Result[Any]]]) -> Line:
    async def talk(session: str, message: str) -> str:
        result = await run(message, session=session)
        if result.pending:
            result = await run(*(Approve(wait.id) for wait in result.pending), session=session)
        return result.text

    return Line(talk)


async def run(agent: Agent, stack: AsyncExitStack) -> Line:
    """`Agent.run`."""
    return _until_answered(agent.run)


async def stream(agent: Agent, stack: AsyncExitStack) -> Line:
    """`Agent.stream`, read to its end. The text is that of the deltas."""

    async def read(*inputs: Any, session: str) -> Result[Any]:
        events = [event async for event in agent.stream(*inputs, session=session)]
        text = "".join(event.text for event in events if event.type == "text_delta")
        return events[-1].result.replace(text=text)

    return _until_answered(read)


async def run_sync(agent: Agent, stack: AsyncExitStack) -> Line:
    """`Agent.run_sync`."""

    async def block(*inputs: Any, session: str) -> Result[Any]:
        return agent.run_sync(*inputs, session=session)

    return _until_answered(block)


INTERFACES = {"`run`": run, "`stream`": stream, "`run_sync`": run_sync}
