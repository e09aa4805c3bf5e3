"""An unknown call is listed, held and resolved across sub-agents that have not ended."""

import asyncio

import msgspec
import pytest

from tests.kit import Gate, Process, S, agent_of, on_entry, results_of, statuses, until
from turnlog import (
    Approve,
    Key,
    NotDone,
    OutcomeUnknown,
    Resolve,
    Sessions,
    StoreError,
    tool,
)
from turnlog.log.logs import read_stored
from turnlog.session.entries import decode
from turnlog.session.fold import fold
from turnlog.stores import MemoryStore
from turnlog.testing import call

PAY, ASK, WORK = call("pay", cents=500), call("ask"), call("work")
CLERK = call("clerk", task="Pay")


class Office:
    """Only its first payment loses touch with the bank."""

    def __init__(self):
        self.paid, self.gate = [], Gate()
        self.tools = [self.pay, self.ask, self.work]

    async def pay(self, cents: int):
        self.paid.append(cents)
        if len(self.paid) == 1:
            raise OutcomeUnknown("the bank hung up")

    @tool(approval=True)
    async def ask(self):
        pass

    async def work(self):
        await self.gate.hold()

    def agent(self, *script, name="desk", staff=(), **options):
        options |= {"name": name, "description": name, "tools": [*self.tools, *staff]}
        return agent_of(*script, then="Done", **options)

    def clerk(self, *script, nested=False, background=False):
        clerk = self.agent(*script, name="clerk")
        self.clerks_model = clerk.model
        if nested:
            clerk = self.agent(CLERK, name="clerk", staff=[clerk])
        return clerk.as_tool(background=background)


@pytest.fixture
def office():
    return Office()


def heard(model):
    return " ".join(message.text for message in model.requests[-1].messages)


async def check_that_an_older_reader_agrees(agent):
    """It passes over the fields that it does not know."""
    stored = await read_stored(agent.store, Key("default", "s"))
    older = [msgspec.json.decode(data) for data in stored]
    for entry in older:
        entry.pop({"waited": "unresolved", "said": "resolved"}.get(entry["type"]), None)
    old, new = fold(map(decode, map(msgspec.json.encode, older))), fold(map(decode, stored))
    assert (old.messages, old.unresolved) == (new.messages, new.unresolved)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("happened", [False, True])
async def test_it_is_listed_and_resolved_while_the_sub_agent_waits(
    office, nested, background, happened
):
    clerk = office.clerk(PAY, ASK, PAY, nested=nested, background=background)
    async with office.agent(CLERK, staff=[clerk]) as agent:
        await agent.run("Pay", **S)
    [unknown], [wait] = await Sessions(agent.store).unresolved(), await agent.pending("s")
    assert (unknown.name, unknown.path) == ("pay", ("clerk",) * (1 + nested))

    async with office.agent(store=agent.store) as other:
        for _ in range(2):
            await other.run(Resolve(unknown.id, "Receipt 7", happened), **S)
    assert (await agent.unresolved(), await agent.pending("s")) == ([], [wait])
    async with agent:
        await agent.run(Approve(wait.id), **S)
    assert (office.paid, await agent.unresolved()) == ([500, 500], [])
    news = "Receipt 7" if happened else "did not happen"
    assert news in heard(office.clerks_model) and news in heard(agent.model)
    assert [e.id for e in await agent.events("s") if e.type == "resolved"] == [unknown.id]
    await check_that_an_older_reader_agrees(agent)


@pytest.mark.parametrize("nested", [False, True])
async def test_a_resolution_outlasts_the_cancel_of_the_sub_agent(office, nested):
    agent = office.agent(CLERK, staff=[office.clerk(PAY, ASK, nested=nested)])
    await agent.run("Pay", **S)
    await agent.run(Resolve((await agent.unresolved())[0].id, "Receipt 7"), **S)
    await agent.cancel("s")
    assert await agent.unresolved() == []
    assert "It had run pay" in (await results_of(agent))[0].reason
    await check_that_an_older_reader_agrees(agent)

    await agent.redact("s", (await agent.history("s"))[1].id)
    assert "Receipt 7" not in str(await agent.export("s"))


@pytest.mark.parametrize("then", [[], [ASK]])
async def test_it_is_resolved_while_the_sub_agent_is_at_work_again(office, then):
    clerk = office.clerk(PAY, ASK, WORK, *then, background=True)
    async with office.agent(CLERK, staff=[clerk]) as agent:
        await agent.run("Pay", **S)
    async with agent:
        await agent.run(Approve((await agent.pending("s"))[0].id), **S)
        await office.gate.reached.wait()
        await agent.run(Resolve((await agent.unresolved())[0].id), **S)
        office.gate.opened.set()
    assert await agent.unresolved() == []
    await check_that_an_older_reader_agrees(agent)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("then", [ASK, WORK], ids=["waits", "works"])
async def test_a_parent_elsewhere_may_not_repeat_a_background_sub_agents(office, nested, then):
    clerk = office.clerk(PAY, then, nested=nested, background=True)
    async with office.agent(CLERK, staff=[clerk]) as agent:
        await agent.run("Pay", **S)
        await (until(agent, "background_wait") if then is ASK else office.gate.reached.wait())
        await office.agent(PAY, store=agent.store).run("Pay it yourself", **S)
        office.gate.opened.set()
    assert (office.paid, (await statuses(agent))[-1]) == ([500], ("pay", "skipped"))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("then", [ASK, WORK], ids=["waits", "works"])
async def test_a_sibling_may_not_repeat_it(office, background, then):
    async def pay_next(request):
        await office.gate.reached.wait()
        return PAY

    async def end(request):
        office.gate.opened.set()
        return "Done"

    sibling = office.agent(*([ASK, PAY] if then is ASK else [pay_next, end]), name="sibling")
    staff = [office.clerk(PAY, then, background=background), sibling.as_tool(background=background)]
    async with office.agent([CLERK, call("sibling", task="Pay")], staff=staff) as agent:
        await agent.run("Pay", **S)
    async with agent:
        for wait in await agent.pending("s"):
            if wait.path == ("sibling",):
                await agent.run(Approve(wait.id), **S)
    assert office.paid == [500]
    assert sibling.model.requests[-1].messages[-1].results[0].status == "skipped"


async def test_a_background_sub_agent_may_not_repeat_its_parents(office):
    async with office.agent(CLERK, PAY, staff=[office.clerk(WORK, PAY, background=True)]) as agent:
        await agent.run("Pay", **S)
        office.gate.opened.set()
    assert office.paid == [500]


async def test_a_background_sub_agent_may_repeat_what_has_since_been_resolved(office):
    async with office.agent(PAY, CLERK, staff=[office.clerk(WORK, PAY, background=True)]) as agent:
        await agent.run("Pay", **S)
        await agent.run(Resolve((await agent.unresolved())[0].id, happened=False), **S)
        office.gate.opened.set()
    assert office.paid == [500, 500]


async def test_a_sub_agent_may_repeat_what_it_has_found_not_to_have_happened(office):
    def look(ctx, args):
        raise NotDone if office.gate.opened.is_set() else ConnectionError

    office.tools[0] = tool(office.pay, reconcile=look)
    agent = office.agent(CLERK, staff=[office.clerk(PAY, ASK, PAY, ASK)])
    result = await agent.run("Pay", **S)
    office.gate.opened.set()
    await agent.run(Approve(result.pending[0].id), **S)
    assert (office.paid, await agent.unresolved()) == ([500, 500], [])


@pytest.mark.parametrize("sent", [CLERK, call("pay_later", cents=500)], ids=["clerk", "call"])
async def test_a_background_call_is_held_from_its_crash_until_its_recovery(office, sent):
    async def pay(cents: int):
        office.paid.append(cents)
        await office.gate.hold()

    store, leases = Process(), []

    async def lease(key, owner, seconds):
        leases.append((key, owner))
        return await store.shared.lease(key, owner, seconds)

    store.lease, office.tools[0] = lease, pay
    staff = [office.clerk(PAY, background=True), tool(pay, name="pay_later", background=True)]
    first = office.agent(sent, staff=staff, store=store)
    await first.run("Pay", **S)
    await office.gate.reached.wait()
    store.dead = True
    for key, owner in leases:
        await store.shared.renew(key, owner, 0)

    office.gate.opened.set()
    again = PAY if sent is CLERK else sent
    async with office.agent(again, staff=staff, store=store.shared) as second:
        await second.run("Pay it yourself", **S)
    assert (office.paid, (await statuses(second))[-1]) == ([500], (again.name, "skipped"))
    await first.aclose(timeout=0)


async def test_a_background_sub_agent_may_not_repeat_what_its_parent_died_in(office):
    staff = [office.clerk(WORK, PAY, background=True)]
    async with office.agent(CLERK, staff=staff) as agent:
        await agent.run("Go", **S)
        dying = Process(agent.store, on_entry("settled", "die_before"))
        with pytest.raises(StoreError):
            await office.agent(PAY, store=dying).run("Pay", **S)
        office.gate.opened.set()
    assert office.paid == [500]


async def test_a_call_that_only_runs_holds_nothing_back(office):
    async def pay(cents: int):
        office.paid.append(cents)
        if len(office.paid) == 1:
            office.gate.opened.set()
            await both.wait()
        both.set()

    office.tools[0], both = pay, asyncio.Event()
    async with office.agent(CLERK, PAY, staff=[office.clerk(WORK, PAY, background=True)]) as agent:
        await agent.run("Go", **S)
    assert office.paid == [500, 500]


async def test_it_is_held_after_a_crash_that_kept_it_from_the_parents_log(office):
    def at_the_clerks_wait(batch):
        return "die_before" if any(b'"kind":"child"' in data for data in batch.entries) else None

    store, staff = MemoryStore(), [office.clerk(PAY, ASK)]
    office.tools[0] = tool(office.pay, approval=True)
    first = office.agent([CLERK, PAY], staff=staff, store=Process(store, at_the_clerks_wait))
    with pytest.raises(StoreError):
        await first.run("Pay", **S)
    second = office.agent(staff=staff, store=store)
    await second.run(Approve((await second.pending("s"))[0].id), **S)
    assert (office.paid, len(await second.unresolved())) == ([500], 1)


async def test_a_result_that_waits_in_the_inbox_holds_back_the_reply_that_never_saw_it(office):
    async def pay(cents: int):
        await office.gate.hold()
        await office.pay(cents)

    async def meanwhile(request):
        office.gate.opened.set()
        while not (await agent.store.read(Key("default", "s", "inbox"), 0, 0)).version:
            await asyncio.sleep(0)
        return PAY

    office.tools[0] = tool(pay, background=True)
    async with office.agent(PAY, meanwhile) as agent:
        await agent.run("Pay", **S)
    assert office.paid == [500]
