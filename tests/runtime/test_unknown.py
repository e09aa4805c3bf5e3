"""A call that was cut off is listed, held from repeating, and resolved."""

import asyncio
import threading

import pytest

from tests.kit import Process, S, agent_of, on_entry, results_of, statuses, until
from turnlog import (
    Context,
    InvalidAnswer,
    Middleware,
    NotDone,
    OutcomeUnknown,
    Resolve,
    Sessions,
    StoreError,
    result_text,
    tool,
)
from turnlog.stores import MemoryStore
from turnlog.testing import call

CHARGE = call("charge", cents=5)


class Bank:
    def __init__(self, *, loses_touch=False):
        self.charges, self.loses_touch, self.is_up = [], loses_touch, True

    async def charge(self, cents: int):
        self.charges.append(cents)
        if self.loses_touch:
            raise OutcomeUnknown("the bank hung up")
        return "card 4111"

    def look(self, ctx, args):
        if not self.is_up:
            raise ConnectionError
        if args["cents"] not in self.charges:
            raise NotDone
        return "card 4111"


async def crash(store, tools, at="settled", how="die_before"):
    with pytest.raises(StoreError):
        await agent_of(CHARGE, tools=tools, store=Process(store, on_entry(at, how))).run("Pay", **S)


@pytest.mark.parametrize("happened", [True, False])
async def test_it_is_listed_and_held_until_a_person_resolves_it(sqlite_url, happened):
    bank = Bank(loses_touch=True)
    script = [CHARGE, "Unsure", CHARGE, "Held", CHARGE, "Paid"]
    async with agent_of(*script, tools=[bank.charge], store=sqlite_url) as agent:
        await agent.run("Pay", user="mei", **S)
        await agent.run("Pay!", user="mei", **S)
        [unknown] = await Sessions(agent.store).unresolved()
        assert (unknown.name, unknown.args, unknown.user, unknown.session) == (
            "charge", {"cents": 5}, "mei", "s",
        )  # fmt: skip
        assert "idempotent" in (await results_of(agent, user="mei"))[1].reason
        assert (bank.charges, await agent.unresolved(user="bob")) == ([5], [])

        answer = Resolve(unknown.id, "ch_1" if happened else None, happened)
        assert (await agent.run(answer, user="mei", by="ann", **S)).reason == "accepted"
        await agent.run(answer, user="mei", **S)
        with pytest.raises(InvalidAnswer, match="already resolved"):
            await agent.run(Resolve(unknown.id, happened=not happened), user="mei", **S)
        events = await agent.events("s", user="mei")
        assert [(e.happened, e.by) for e in events if e.type == "resolved"] == [(happened, "ann")]
        assert (await agent.unresolved(), bank.charges) == ([], [5])

        await agent.run("Again", user="mei", **S)
        note = agent.model.requests[4].messages[-2].text
        assert ("ch_1" if happened else "did not happen") in note
        assert bank.charges == [5, 5]


@pytest.mark.parametrize(("options", "held"), [({}, False), ({"reconcile": Bank.look}, True)])
async def test_a_cancel_does_not_lock_a_lookup(shop, options, held):
    agent = agent_of(call("slow"), call("slow"), "OK", tools=[tool(shop.slow, **options)])
    turn = await agent.start("Go", **S)
    await shop.gate.reached.wait()
    await agent.cancel("s")
    await turn.result()
    shop.gate.opened.set()
    await agent.run("Again", **S)
    assert await statuses(agent) == [("slow", "unknown"), ("slow", "skipped" if held else "ok")]


@pytest.mark.parametrize("inputs", [(), ("Hello?",)])
@pytest.mark.parametrize(
    ("at", "how", "is_up", "status"),
    [
        ("settled", "die_before", True, "ok"),
        ("started", "die_after", True, "error"),
        ("settled", "die_before", False, "unknown"),
    ],
)
async def test_reconcile_gives_the_result_after_a_crash(inputs, at, how, is_up, status):
    bank, store = Bank(), MemoryStore()
    tools = [tool(bank.charge, reconcile=bank.look)]
    await crash(store, tools, at, how)
    bank.is_up, before = is_up, list(bank.charges)
    agent = agent_of("OK", tools=tools, store=store)
    await agent.run(*inputs, **S)
    assert (await statuses(agent), bank.charges) == ([("charge", status)], before)
    assert len(await agent.unresolved()) == (status == "unknown")


async def test_reconcile_is_tried_again_before_each_turn_and_passes_on_acting():
    class Mask(Middleware):
        async def on_acting(self, ctx, call, next):
            result = await next(call)
            return result.replace(output=result.output and result.output.replace("4111", "****"))

    bank = Bank(loses_touch=True)
    bank.is_up = False
    tools = [tool(bank.charge, reconcile=bank.look)]
    agent = agent_of(CHARGE, "Unsure", "Paid", tools=tools, middleware=[Mask()])
    await agent.run("Pay", **S)
    bank.is_up = True
    await agent.run("Well?", **S)
    [resolved] = [event for event in await agent.events("s") if event.type == "resolved"]
    assert (resolved.output, await statuses(agent)) == ("card ****", [("charge", "unknown")])
    assert "card ****" in agent.model.requests[-1].messages[-1].text


async def test_not_done_is_ignored_while_the_body_runs_and_the_body_resolves_its_own_call(
    sqlite_url,
):
    bank, release = Bank(), threading.Event()

    @tool(timeout=0.05, reconcile=bank.look)
    def charge(cents: int):
        release.wait()
        return "late"

    async with agent_of(CHARGE, "Unsure", "Still", tools=[charge], store=sqlite_url) as agent:
        await agent.run("Pay", **S)
        await agent.run("Well?", **S)
        assert (await statuses(agent), len(await agent.unresolved())) == (
            [("charge", "unknown")],
            1,
        )
        with pytest.raises(InvalidAnswer, match="still runs"):
            await agent.run(Resolve((await agent.unresolved())[0].id, happened=False), **S)
        release.set()
        assert (await until(agent, "resolved")).output == "late"
        assert await agent.unresolved() == []


async def test_a_body_that_will_not_be_cancelled_resolves_its_own_call(shop, monkeypatch):
    monkeypatch.setattr("turnlog.runtime.supervisor.GRACE_SECONDS", 0)

    async def stubborn():
        try:
            await shop.gate.hold()
        except asyncio.CancelledError:
            await shop.gate.opened.wait()
        return "done anyway"

    agent = agent_of(call("stubborn"), tools=[stubborn])
    turn = await agent.start("Go", **S)
    await shop.gate.reached.wait()
    await agent.cancel("s")
    await turn.result()
    shop.gate.opened.set()
    assert (await until(agent, "resolved")).output == "done anyway"


async def test_a_sub_agents_unknown_call_is_the_sessions():
    bank = Bank(loses_touch=True)
    clerk = agent_of(CHARGE, "Unsure", CHARGE, "Held", name="clerk", tools=[bank.charge])
    script = [call("clerk", task="Pay"), "OK", call("clerk", task="Pay!"), "OK"]
    agent = agent_of(*script, tools=[clerk])
    await agent.run("Pay", **S)
    await agent.run("Pay!", **S)
    [unknown] = await agent.unresolved(session="s")
    assert (unknown.path, unknown.name, bank.charges) == (("clerk",), "charge", [5])
    await agent.run(Resolve(unknown.id), **S)
    assert await agent.unresolved() == []
    assert "may not have happened" in result_text((await results_of(agent))[0])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("how", "held"), [("crash", True), ("limit", True), ("cancel", False)])
async def test_only_a_cancel_lifts_the_hold_on_a_sub_agents_call(shop, depth, how, held):
    class Limit(Middleware):
        async def on_acting(self, ctx, use, next):
            if how != "limit" or use.name != "clerk":
                return await next(use)
            running = asyncio.ensure_future(next(use))
            await shop.gate.reached.wait()
            running.cancel()  # as a time-out does
            await asyncio.wait([running])
            return None

    def team(store):
        agent = agent_of(call("slow"), name="clerk", tools=shop.tools)
        for name in ["clerk"] * (depth - 1):
            agent = agent_of(call("clerk", task="Go"), name=name, tools=[agent.as_tool()])
        options = {"tools": [agent.as_tool()], "middleware": [Limit()], "store": store}
        return agent_of(call("clerk", task="Go"), then="OK", **options)

    store = MemoryStore()
    if how == "crash":
        shop.gate.opened.set()
        with pytest.raises(StoreError):
            await team(Process(store, on_entry("settled", "die_before"))).run("Pay", **S)
        await agent_of("OK", store=store).run("Hello?", **S)
    else:
        turn = await team(store).start("Pay", **S)
        await shop.gate.reached.wait()
        if how == "cancel":
            await Sessions(store).cancel("s")
        await turn.result()
    assert [(c.name, c.held) for c in await Sessions(store).unresolved()] == [("slow", held)]


@pytest.mark.parametrize("role", ["sub-agent", "receiver"])
async def test_a_later_reconcile_has_the_context_of_the_agent_that_made_the_call(role):
    seen = []

    def look(ctx, args):
        seen.append((ctx.agent, ctx.deps, ctx.state["ref"]))
        raise ConnectionError

    @tool(reconcile=look)
    async def charge(ctx: Context, cents: int):
        ctx.state["ref"] = 7
        raise OutcomeUnknown

    last = call("transfer_to_desk") if role == "receiver" else "Unsure"
    clerk = agent_of(CHARGE, last, name="clerk", tools=[charge], deps=lambda *_: "theirs")
    first = call("transfer_to_clerk") if role == "receiver" else call("clerk", task="Pay")
    team = {"handoffs": [clerk]} if role == "receiver" else {"tools": [clerk.as_tool()]}
    desk = agent_of(first, then="OK", name="desk", deps=lambda *_: "ours", **team)
    for said in "Pay", "Well?":
        await desk.run(said, **S)
    assert seen == [("clerk", "theirs", 7)] * 2


@pytest.mark.parametrize("in_a_sub_agent", [False, True])
async def test_a_fork_does_not_believe_not_done_of_a_call_that_was_running(shop, in_a_sub_agent):
    def look(ctx, args):
        raise NotDone

    first, tools = call("slow"), [tool(shop.slow, reconcile=look)]
    if in_a_sub_agent:
        clerk = agent_of(first, "Done", name="clerk", tools=tools)
        first, tools = call("clerk", task="Go"), [clerk.as_tool()]
    async with agent_of(first, then="OK", tools=tools) as agent:
        await agent.start("Pay", **S)
        await shop.gate.reached.wait()
        await agent.run("Well?", session=(copy := await agent.fork("s")))
        shop.gate.opened.set()
    assert [(c.name, c.held) for c in await agent.unresolved(session=copy)] == [("slow", True)]
