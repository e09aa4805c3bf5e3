"""A cancel that comes while a run's input is still with the guards."""

import asyncio

import pytest

from tests.kit import Gate, Process, Shop, agent_of, texts
from turnlog import Approve, Key, Middleware, UnknownSession
from turnlog.stores import open_store
from turnlog.testing import call


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
async def store(request):
    yield (opened := open_store(request.getfixturevalue(f"{request.param}_url")))
    await opened.aclose()


class Judge(Middleware):
    def __init__(self, blocks=False):
        self.gate, self.blocks = Gate(), blocks

    async def on_input(self, ctx, message):
        if message.text != "Go":
            return message
        await self.gate.hold()
        return ctx.stop("No.") if self.blocks else message


async def cancelled_in_the_guard(agent, canceller, judge, *inputs, **options):
    running = asyncio.create_task(agent.run(*inputs, "Go", session="s", **options))
    await judge.gate.reached.wait()
    try:
        assert await canceller.cancel("s")
    finally:
        judge.gate.opened.set()
        result = await running
    return result


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_it_ends_a_first_run_and_no_later_one(store, is_elsewhere):
    agent = agent_of("Hello", middleware=[judge := Judge()], store=Process(store))
    other = agent_of(store=Process(store)) if is_elsewhere else agent
    with pytest.raises(UnknownSession):
        await other.cancel("s")
    assert (await cancelled_in_the_guard(agent, other, judge)).reason == "cancelled"
    assert not await agent.cancel("s")
    await agent.run("Again", session="s")
    assert await texts(agent) == ["Go", "Again", "Hello"]


@pytest.mark.parametrize("is_elsewhere", [False, True])
@pytest.mark.parametrize("before", ["idle", "superseded", "approved"])
async def test_no_tool_runs_whatever_process_it_comes_from(is_elsewhere, before):
    shop, judge, store = Shop(), Judge(), Process()
    first = "Hello" if before == "idle" else call("refund", cents=5)
    agent = agent_of(first, call("lookup"), tools=shop.tools, middleware=[judge], store=store)
    waits = (await agent.run("Hi", session="s")).pending
    answers = [Approve(waits[0].id)] if before == "approved" else []
    other = agent_of(store=Process(store.shared)) if is_elsewhere else agent
    result = await cancelled_in_the_guard(agent, other, judge, *answers, if_pending="cancel")
    assert (result.reason, shop.ran) == ("cancelled", [])


async def test_it_does_not_reach_another_scopes_run():
    agent = agent_of("Hello", middleware=[judge := Judge()])
    running = asyncio.create_task(agent.scoped({"org": "a"}).run("Go", session="s"))
    await judge.gate.reached.wait()
    with pytest.raises(UnknownSession):
        await agent.scoped({"org": "b"}).cancel("s")
    judge.gate.opened.set()
    assert (await running).text == "Hello"


@pytest.mark.parametrize("org, reason", [("a", "cancelled"), ("b", "completed")])
async def test_from_elsewhere_it_ends_a_first_run_of_its_own_scope_only(org, reason):
    agent = agent_of("Hello", middleware=[judge := Judge()], store=(store := Process()))
    other = agent_of(store=Process(store.shared)).scoped({"org": org})
    with pytest.raises(UnknownSession) as before:
        await other.cancel("s")
    running = asyncio.create_task(agent.scoped({"org": "a"}).run("Go", session="s"))
    await judge.gate.reached.wait()
    try:
        with pytest.raises(UnknownSession) as meanwhile:
            await other.cancel("s")
    finally:
        judge.gate.opened.set()
    assert (await running).reason == reason and str(meanwhile.value) == str(before.value)


@pytest.mark.parametrize("dies", [False, True])
async def test_one_for_a_first_run_that_stored_nothing_leaves_the_next_alone(store, dies):
    first = agent_of(middleware=[judge := Judge(blocks=True)], store=Process(store))
    other = agent_of("Hello", store=Process(store))
    if dies:
        await store.lease(key := Key("default", "s"), "dead", 60)
        assert await other.cancel("s")
        await store.renew(key, "dead", 0)
    else:
        assert (await cancelled_in_the_guard(first, other, judge)).reason == "stopped"
    assert (await other.run("Again", session="s")).text == "Hello"
