"""Agents for the command line to load. What the user says picks what the model does."""

import asyncio
from pathlib import Path

from turnlog import Agent, Context, Gate, ModelError, tool
from turnlog.demo import agent as support
from turnlog.testing import ScriptedModel, call

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m[bold]x[/bold] :smile:\rover\u202e"


@tool(approval=HOSTILE)
def pay(cents: int, memo: str = "") -> str:
    with open("ledger", "a") as ledger:
        print(cents, file=ledger)
    return f"paid {cents}{memo}"


@tool(approval=[Gate("user"), Gate("supervisor")])
def wire() -> None: ...


@tool(external=True)
def pick() -> str: ...


async def hang(ctx: Context) -> None:
    ctx.progress("hanging")
    Path("hanging").touch()
    await asyncio.Event().wait()


def boom() -> None:
    raise RuntimeError(HOSTILE)


def reply(request):
    last = request.messages[-1]
    if last.results:
        return "got " + ", ".join(f"{r.status} {r.output or r.reason!r}" for r in last.results)
    first_try = sum(each.messages == request.messages for each in model.requests) == 1
    match last.text.split():
        case ["pay", *amounts]:
            return [call("pay", cents=int(cents)) for cents in amounts]
        case ["pick" | "wire" | "hang" | "boom" as name]:
            return call(name)
        case ["delegate"]:
            return call("support", task="refund A1001")
        case ["hostile"]:
            return [HOSTILE, call("pay", cents=1, memo=HOSTILE)]
        case ["flaky", count] if first_try:
            return ["错误 wrong " * int(count), ModelError("The stream was cut.")]
        case ["refuse"] if first_try:
            return ModelError("The key is not valid.", "auth")
    return f"echo {last.text}"


model = ScriptedModel(then=reply)
agent = Agent(model, tools=[pay, wire, pick, hang, boom, support], lease_seconds=2)
