"""Agents for the command line to load. What the user says picks what the model does."""

import asyncio
from pathlib import Path

from turnlog import Agent, Context, Gate, ModelError, OutcomeUnknown, Redact, tool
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


@tool(background=True, idempotent=True)
async def crawl() -> str:
    while not Path("go").exists():
        await asyncio.sleep(0.01)
    return "crawled"


@tool(background=True, approval=True)
def repay() -> str:
    return "repaid"


@tool(resumable=True)
async def seats(ctx: Context) -> list:
    return [await ctx.input("How many?", int), await ctx.input("Together?", bool)]


def charge() -> None:
    raise OutcomeUnknown("no reply")


def reply(request):
    last = request.messages[-1]
    if last.results:
        return "got " + ", ".join(f"{r.status} {r.output or r.reason!r}" for r in last.results)
    if last.text.startswith("["):  # a notice, or a background result
        return f"heard {last.text.splitlines()[-1]}"
    first_try = sum(each.messages == request.messages for each in model.requests) == 1
    match last.text.split():
        case ["pay", *amounts]:
            return [call("pay", cents=int(cents)) for cents in amounts]
        case ["pick" | "wire" | "hang" | "boom" | "crawl" | "repay" | "seats" | "charge" as name]:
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
tools = [pay, wire, pick, hang, boom, crawl, repay, seats, charge, support]
agent = Agent(model, tools=tools, lease_seconds=2)
guarded = Agent(model, name="guarded", middleware=[Redact()])
