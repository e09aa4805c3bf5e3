"""The agent under test. Its model asks for each effect of a job once, so a second is a fault."""

import asyncio
import random
import re
import time

from chaos.ledger import Effect, Ledger, Wrong
from turnlog import Agent, Context, NotDone, Store, ToolCall, tool
from turnlog.harness import Compaction
from turnlog.models.protocol import Deltas, Model, Reply, Request
from turnlog.testing import ScriptedModel, call, check_paired

LEASE_SECONDS = 0.3
TIMER_SECONDS = 2  # at most
WAIT_SECONDS = 4 * 3600  # longer than any round, and shorter than a worker's clock is wrong by

# For each kind of job, the tools that the model calls in each step.
PLANS = {
    "sell": [["charge", "look_up", "notify"], ["ship"], ["respond"]],
    "refund": [["notify", "refund"]],
    "delegate": [["charge", "clerk"], ["respond"]],
    "ask": [["pick_date"], ["ship"]],
    "move": [["rebook"]],
    "defer": [["payout", "rebook_later"], ["look_up"]],
    "dispatch": [["clerk_later", "remind"]],
    "escalate": [["transfer"], ["remind_later"]],
}


class Planner(Model):
    """Takes the next step of the latest job, which is a message such as `sell job12`."""

    id = "chaos:planner"

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        try:
            check_paired(request.messages)
        except AssertionError as error:
            self._ledger.note(Wrong("unpaired request", str(error)))
            raise
        await asyncio.sleep(_latency())
        return await ScriptedModel(_next_line).generate(request, deltas)


def _next_line(request: Request) -> object:
    if request.purpose != "step":
        return "Earlier jobs are done."
    steps = 0
    for message in reversed(request.messages):
        steps += message.role == "assistant"
        if message.role == "user" and (order := re.fullmatch(r"(\w+) (job\S+)", message.text)):
            kind, job = order.groups()
            if steps >= len(PLANS[kind]):
                return f"Finished {job}."
            return [_call(request, name, job) for name in PLANS[kind][steps]]
    return "Nothing to do."


def _call(request: Request, name: str, job: str) -> ToolCall:
    if name == "transfer":
        return call(next(each.name for each in request.tools if each.name.startswith(name)))
    return call(name, task=f"refund {job}/clerk") if "clerk" in name else call(name, job=job)


def _latency() -> float:
    return random.uniform(0, 0.02)


def shop(store: Store, ledger: Ledger, busy_seconds: float) -> Agent:
    """An agent with every kind of call, a sub-agent, a colleague to hand to, and compaction."""

    async def act(ctx: Context, name: str, job: str, step: str = "") -> str:
        await asyncio.sleep(_latency())
        ledger.note(Effect(ctx.session, job, name, ctx.call_id, step))
        await asyncio.sleep(_latency())
        return f"{name} {job}"

    def effect(name: str, **options: object):
        async def body(ctx: Context, job: str) -> str:
            return await act(ctx, name, job)

        return tool(name=name, description=name, **options)(body)

    def look_in_ledger(ctx: Context, args: dict[str, object]) -> str:
        if f'"call":"{ctx.call_id}","step"'.encode() not in ledger.path.read_bytes():
            raise NotDone
        return "found"

    @tool
    async def remind(ctx: Context, job: str) -> str:
        """Sets a timer."""
        await ctx.schedule(f"timer_{ctx.call_id}", after=random.uniform(0, TIMER_SECONDS))
        return await act(ctx, "remind", job)

    @tool(resumable=True)
    async def rebook(ctx: Context, job: str) -> str:
        """Takes steps around a question."""
        await ctx.step("hold", act, ctx, "rebook", job, "hold")
        await ctx.input("Which day?", expires_in=WAIT_SECONDS)
        await ctx.step("book", act, ctx, "rebook", job, "book")
        return await ctx.step("confirm", act, ctx, "rebook", job, "confirm")

    @tool
    def notify(ctx: Context, job: str) -> str:
        """Runs in a thread, where a cancel cannot stop it."""
        time.sleep(_latency())
        ledger.note(Effect(ctx.session, job, "notify", ctx.call_id))
        return "sent"

    @tool(external=True)
    def pick_date(job: str) -> str:
        """The caller answers it."""

    refund = effect("refund", approval=True, expires_in=WAIT_SECONDS)
    clerk = Agent(Planner(ledger), name="clerk", tools=[notify, refund], store="memory://")
    later = [remind, rebook, clerk.as_tool()]
    tools = [
        *(effect("charge"), effect("look_up", idempotent=True), effect("respond", terminal=True)),
        *(notify, refund, pick_date, effect("ship", reconcile=look_in_ledger), *later),
        *(each.replace(name=f"{each.name}_later", background=True) for each in later),
        effect("payout", approval=True, background=True, reconcile=look_in_ledger),
    ]
    return Agent(
        Planner(ledger),
        tools=tools,
        handoffs=[Agent(Planner(ledger), name="expert", tools=tools, store="memory://")],
        middleware=[Compaction(max_tokens=700)],
        store=store,
        lease_seconds=LEASE_SECONDS,
        busy_seconds=busy_seconds,
        store_retry_seconds=0.5,
    )
