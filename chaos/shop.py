"""The agent under test. Its model asks for each effect of a job once, so a second is a fault."""

import asyncio
import random
import re
import time

from chaos.ledger import Effect, Ledger, Wrong
from turnlog import Agent, Context, Store, tool
from turnlog.harness import Compaction
from turnlog.models.protocol import Deltas, Model, Reply, Request
from turnlog.testing import ScriptedModel, call, check_paired

LEASE_SECONDS = 0.3
WAIT_SECONDS = 4 * 3600  # longer than any round, and shorter than a worker's clock is wrong by

# For each kind of job, the tools that the model calls in each step.
PLANS = {
    "sell": [["charge", "look_up", "notify"], ["ship"], ["respond"]],
    "refund": [["notify", "refund"]],
    "delegate": [["charge", "clerk"], ["respond"]],
    "ask": [["pick_date"], ["ship"]],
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
            return [
                call(name, task=f"refund {job}/clerk") if name == "clerk" else call(name, job=job)
                for name in PLANS[kind][steps]
            ]
    return "Nothing to do."


def _latency() -> float:
    return random.uniform(0, 0.02)


def shop(store: Store, ledger: Ledger, busy_seconds: float) -> Agent:
    """An agent with every kind of call, a sub-agent that needs approvals, and compaction."""

    def effect(name: str, **options: float):
        async def body(ctx: Context, job: str) -> str:
            await asyncio.sleep(_latency())
            ledger.note(Effect(ctx.session, job, name, ctx.call_id))
            await asyncio.sleep(_latency())
            return f"{name} {job}"

        return tool(name=name, description=name, **options)(body)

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
    tools = [effect("charge"), effect("ship"), effect("look_up", idempotent=True)]
    return Agent(
        Planner(ledger),
        tools=[*tools, effect("respond", terminal=True), notify, refund, pick_date, clerk],
        middleware=[Compaction(max_tokens=700)],
        store=store,
        lease_seconds=LEASE_SECONDS,
        busy_seconds=busy_seconds,
        store_retry_seconds=0.5,
    )
