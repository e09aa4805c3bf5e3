"""A hold sees a call that was cut off, wherever the news of it has got to."""

import asyncio
from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.kit import Gate, Process, S, agent_of, on_entry, statuses
from turnlog import Approve, Key, Middleware, OutcomeUnknown, StoreError, tool
from turnlog.stores import MemoryStore
from turnlog.testing import call

PAY = call("pay", cents=500)
CLERK = call("clerk", task="Pay")


class Bank:
    """Only the first payment is cut off, once it has passed the gate."""

    def __init__(self):
        self.paid, self.gate = [], Gate()

    async def pay(self, cents: int):
        self.paid.append(cents)
        if len(self.paid) == 1:
            await self.gate.hold()
            raise OutcomeUnknown("the bank hung up")


class Clerk:
    """A background sub-agent that tries to pay when it is told to."""

    def __init__(self, pay, name="clerk", cents=500):
        self._go, self._tried = Gate(), asyncio.Future()
        script = self._go.line(call("pay", cents=cents)), self._note
        agent = agent_of(*script, name=name, description="Pays.", tools=[pay])
        self.tool = agent.as_tool(background=True)

    async def _note(self, request):
        self._tried.set_result(request.messages[-1].results[0].status)
        return "Done"

    async def tries(self):
        self._go.opened.set()
        return await self._tried


class Worker(Process):
    """A process whose leases run out as it dies."""

    def __init__(self, shared):
        super().__init__(shared)
        self._leases = []

    async def lease(self, key, owner, seconds):
        self._leases.append((key, owner))
        return await super().lease(key, owner, seconds)

    async def die(self):
        self.dead = True
        for key, owner in self._leases:
            await self.shared.renew(key, owner, 0)


@pytest.fixture
def bank():
    return Bank()


async def mail(store):
    """Wait until something is in the session's inbox."""
    while not (await store.read(Key("default", "s", "inbox"), 0, 0)).version:
        await asyncio.sleep(0)


async def crash_in_a_background_payment(bank, store):
    dying = Worker(store)
    agent = agent_of(PAY, "Sent", tools=[tool(bank.pay, background=True)], store=dying)
    await agent.run("Pay", **S)
    await bank.gate.reached.wait()
    await dying.die()
    await agent.aclose(timeout=0)


def slow_to_reconcile(bank, **options):
    async def look(ctx, args):
        await gate.hold()
        raise ConnectionError

    gate = Gate()
    return gate, tool(bank.pay, reconcile=look, **options)


@pytest.mark.parametrize(("cents", "status"), [(500, "skipped"), (700, "ok")])
@pytest.mark.parametrize("resumable", [False, True])
async def test_a_result_in_the_inbox_holds_back_a_background_sub_agent(
    bank, store_url, cents, status, resumable
):
    clerk, thinking = Clerk(bank.pay, cents=cents), Gate()
    tools = [tool(bank.pay, background=True, resumable=resumable), clerk.tool]
    script = CLERK, PAY, thinking.line("Sent")  # a result is put off while the model is asked
    async with agent_of(*script, then="Done", tools=tools, store=store_url) as agent:
        turn = asyncio.ensure_future(agent.run("Pay", **S))
        await thinking.reached.wait()
        bank.gate.opened.set()
        await mail(agent.store)
        tried = await clerk.tries()
        thinking.opened.set()
        await turn
    assert (tried, bank.paid.count(500)) == (status, 1)


@pytest.mark.parametrize("where", ["turn", "background", "approved", "sub-agent"])
async def test_a_call_is_held_by_what_was_cut_off_while_its_middleware_ran(bank, where):
    class Slow(Middleware):
        async def on_acting(self, ctx, use, next):
            if use.name == "pay" and bank.paid and (use.approval or where != "approved"):
                bank.gate.opened.set()
                await has_ended.wait()
            elif use.name == "pay" and bank.paid:
                return use.ask()
            return await next(use)

    async def goes_on(request):
        has_ended.set()
        await is_over.wait()
        return "Done"

    async def again(request):
        await bank.gate.reached.wait()
        return call("other", task="Pay") if where == "sub-agent" else PAY

    has_ended, is_over = asyncio.Event(), asyncio.Event()
    clerk = agent_of(PAY, goes_on, name="clerk", description="Pays.", tools=[bank.pay])
    other = agent_of(PAY, "Done", name="other", description="Pays.", tools=[bank.pay])
    pay = tool(bank.pay, background=where in ("background", "approved"))
    tools = [pay, clerk.as_tool(background=True), other.as_tool()]
    async with agent_of(CLERK, again, then="Done", tools=tools, middleware=[Slow()]) as agent:
        await agent.run("Pay", **S)
        for wait in await agent.pending("s"):
            await agent.run(Approve(wait.id), **S)
        is_over.set()
    assert has_ended.is_set() and bank.paid == [500]


async def test_a_call_is_held_by_a_sub_agent_of_the_same_reply(bank):
    async def is_large(ctx, args):
        await has_ended.wait()
        return False

    async def goes_on(request):
        has_ended.set()
        return "Done"

    has_ended = asyncio.Event()
    bank.gate.opened.set()
    clerk = agent_of(PAY, goes_on, name="clerk", description="Pays.", tools=[bank.pay])
    tools = [tool(bank.pay, approval=is_large), clerk.as_tool()]
    agent = agent_of([CLERK, PAY], "Done", tools=tools)
    await agent.run("Pay", **S)
    assert (bank.paid, (await statuses(agent))[-1]) == ([500], ("pay", "skipped"))


@pytest.mark.parametrize("background", [False, True])
async def test_a_call_is_held_while_its_recovery_looks_into_it(bank, background):
    store, clerk = MemoryStore(), Clerk(bank.pay)
    looking, pay = slow_to_reconcile(bank, background=background)
    async with agent_of(CLERK, then="Done", tools=[clerk.tool], store=Process(store)) as agent:
        await agent.run("Go", **S)
        if background:
            await crash_in_a_background_payment(bank, store)
        else:
            bank.gate.opened.set()
            dying = Process(store, on_entry("settled", "die_before"))
            with pytest.raises(StoreError):
                await agent_of(PAY, tools=[bank.pay], store=dying).run("Pay", **S)
        async with agent_of(then="Done", tools=[pay], store=Process(store)) as heir:
            recovery = asyncio.ensure_future(heir.run(**S))
            await looking.reached.wait()
            tried = await clerk.tries()
            looking.opened.set()
            await recovery
    assert (tried, bank.paid) == ("skipped", [500])


class Asking(Process):
    """A process that stands still when it first asks whether a lost call still runs."""

    is_armed = False

    def __init__(self, shared, has_lease):
        super().__init__(shared)
        self.gate, self._has_lease = Gate(), has_lease

    async def lease(self, key, owner, seconds):
        stands_still = self.is_armed and key.session != "s"
        self.is_armed &= not stands_still
        if stands_still and not self._has_lease:
            await self.gate.hold()
        is_taken = await super().lease(key, owner, 600 if stands_still else seconds)
        if stands_still and self._has_lease:
            await self.gate.hold()
        return is_taken


async def test_a_call_is_held_that_is_recovered_while_the_hold_asks_about_it(bank):
    store, clerk = MemoryStore(), Clerk(bank.pay)
    asking = Asking(store, has_lease=False)
    async with agent_of(CLERK, then="Done", tools=[clerk.tool], store=asking) as agent:
        await agent.run("Go", **S)
        await crash_in_a_background_payment(bank, store)
        asking.is_armed, trying = True, asyncio.ensure_future(clerk.tries())
        await asking.gate.reached.wait()
        async with agent_of(then="Done", tools=[bank.pay], store=Process(store)) as heir:
            await heir.run(**S)
        asking.gate.opened.set()
    assert (await trying, bank.paid) == ("skipped", [500])


async def test_one_who_asks_about_a_lost_call_is_not_taken_for_its_worker(bank):
    store, clerk = MemoryStore(), Clerk(bank.pay)
    asking = Asking(store, has_lease=True)
    async with agent_of(CLERK, then="Done", tools=[clerk.tool], store=asking) as agent:
        await agent.run("Go", **S)
        await crash_in_a_background_payment(bank, store)
        asking.is_armed, trying = True, asyncio.ensure_future(clerk.tries())
        await asking.gate.reached.wait()
        await agent_of(PAY, "Held", tools=[bank.pay], store=Process(store)).run("Again", **S)
        asking.gate.opened.set()
    assert (await trying, bank.paid) == ("skipped", [500])


@pytest.mark.parametrize("where", ["background", "sub-agents"])
async def test_no_call_is_compared_with_those_that_this_process_still_runs(where):
    async def pay(cents: Annotated[int, AfterValidator(lambda n: validated.append(n) or n)]):
        await all_run.wait()

    def clerk_says(request):
        last = request.messages[-1]
        return "Paid" if last.results else call("pay", cents=int(last.text))

    validated, many = [], range(20)
    all_run = asyncio.Barrier(len(many))
    clerk = agent_of(then=clerk_says, name="clerk", description="Pays.", tools=[pay])
    calls = {
        "background": [call("pay", cents=n) for n in many],
        "sub-agents": [call("clerk", task=str(n)) for n in many],
    }
    tools = [tool(pay, background=True, approval=True), clerk]
    async with agent_of(calls[where], then="Done", tools=tools) as agent:
        await agent.run("Pay", **S)
        await agent.run(*(Approve(wait.id) for wait in await agent.pending("s")), **S)
    assert {status for _, status in await statuses(agent)} == {"ok"}
    assert validated.count(many[0]) == validated.count(many[-1])
