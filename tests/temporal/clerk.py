"""The agent of the worker processes. Its tools write to `ledger`, in the working directory."""

import asyncio
import os
import signal
from pathlib import Path

from turnlog import Agent, Middleware, __version__, tool
from turnlog.testing import ScriptedModel, call


def note(line):
    with open("ledger", "a") as ledger:
        ledger.write(line + "\n")


async def ship() -> str:
    note("ship")
    while not Path("go").exists():
        await asyncio.sleep(0.01)
    return "shipped"


@tool(approval=True)
def refund() -> str:
    note("refund")
    return "refunded"


def reply(request):
    """Calls the tool that the user names, and then says how the call was settled."""
    last = request.messages[-1]
    if last.text.startswith("[The background call"):
        return "heard"
    return last.results[0].status if last.results else call(last.text)


class Poison(Middleware):
    async def on_model_call(self, ctx, request, next):
        if request.messages[-1].text == "poison":
            note("poison")
            os.kill(os.getpid(), signal.SIGKILL)
        return await next(request)


Path("versions").write_text(f"turnlog {__version__}")
tools = [ship, tool(ship, name="resend", idempotent=True), refund]
tools.append(tool(ship, name="hold", approval=True, expires_in=3600))
if not __version__.startswith("0.1"):
    tools.append(tool(ship, name="ship_later", background=True))
    tools.append(tool(ship, name="resend_later", background=True, idempotent=True))
agent = Agent(
    ScriptedModel(then=reply),
    name=os.environ["CLERK"],
    tools=tools,
    middleware=[Poison()],
    lease_seconds=2,
)
