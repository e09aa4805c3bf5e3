"""The agent that the tests' server processes run. Its tool waits for the file `open` to appear."""

import asyncio
from pathlib import Path

from turnlog import Agent, tool
from turnlog.server import Caller, create_app
from turnlog.testing import ScriptedModel, call


@tool(idempotent=True)
async def slow() -> str:
    while not Path("open").exists():
        await asyncio.sleep(0.02)
    return "finally"


def line(request):
    return "done" if request.messages[-1].results else ["One moment.", call("slow")]


agent = Agent(ScriptedModel(then=line), tools=[slow], lease_seconds=1.5)
app = create_app(agent, recover_every=0.1)
shared = create_app(agent, authenticate=lambda request: Caller(request.headers["x-user"]))
