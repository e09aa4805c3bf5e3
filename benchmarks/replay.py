"""Whether a replay takes time linear in a session's turns: `python -m benchmarks.replay`."""

import asyncio
import time

from turnlog import Agent, Model, Reply, Request, ToolCall
from turnlog.models.protocol import Deltas
from turnlog.testing import replay


class Instant(Model):
    """Looks one thing up in each turn, and never reads more than the last message."""

    id = "instant:model"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        if request.messages[-1].role == "user":
            return Reply((ToolCall(deltas.call("look_up"), "look_up", "{}"),))
        return Reply.of("Found it.")


async def look_up() -> str:
    return "x" * 300


async def main() -> None:
    for turns in 250, 1000, 4000:
        agent = Agent(Instant(), tools=[look_up], instructions="x" * 8000, store="memory://")
        for _ in range(turns):
            await agent.run("Find it", session="s")
        began = time.process_time()
        report = await replay(agent, agent)
        each = (time.process_time() - began) / turns
        print(f"{report.headline} {each * 1000:.2f} ms of CPU for each.")


if __name__ == "__main__":
    asyncio.run(main())
