"""Agents nested three deep, whose tools write to a ledger. As a program, it runs one turn."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from turnlog import Agent, Approve, result_text, tool
from turnlog.testing import ScriptedModel, call


def following(*lines):
    """A model with no memory: it gives the line for its place in the turn, and then reports."""

    def answer(request):
        step = sum(message.role == "assistant" for message in request.messages)
        if step < len(lines):
            return lines[step]
        return " + ".join(map(result_text, request.messages[-1].results))

    return ScriptedModel(then=answer)


def team(store, ledger, *, die_in=None, **options):
    """`agent` hands over to `manager`, that to `clerk`, and that to `teller`, who does the work."""

    def note(name):
        with Path(ledger).open("a") as file:
            print(name, file=file)
        if name == die_in:
            os.kill(os.getpid(), signal.SIGKILL)

    def lookup() -> str:
        note("lookup")
        return "found"

    @tool(approval="Refunds need a manager")
    def refund(cents: int) -> str:
        note("refund")
        return f"refunded {cents}"

    model = following(call("lookup"), call("refund", cents=500))
    agent = Agent(model, name="teller", tools=[lookup, refund])
    for name in "clerk", "manager":
        agent = Agent(following(call(agent.name, task="Refund A1.")), name=name, tools=[agent])
    model = following(call("manager", task="Refund A1."))
    return Agent(model, tools=[agent], store=store, **options)


async def main(store, ledger, die_in):
    async with team(store, ledger, die_in=die_in, lease_seconds=1 if die_in else 15) as agent:
        waits = await agent.waiting()
        result = await agent.run(Approve(waits[0].id) if waits else "Refund A1.", session="s")
        print(result.reason, result.text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
