"""A cancel that comes while a run's input is still with the guards."""

import asyncio

import pytest

from tests.kit import Gate, Process, Shop, agent_of, texts
from turnlog import Approve, Middleware, UnknownSession
from turnlog.testing import call


class Judge(Middleware):
    def __init__(self):
        self.gate = Gate()

    async def on_input(self, ctx, message):
        if message.text == "Go":
            await self.gate.hold()
        return message


async def cancelled_in_the_guard(agent, canceller, judge, *inputs, **options):
    running = asyncio.create_task(agent.run(*inputs, "Go", session="s", **options))
    await judge.gate.reached.wait()
    try:
        assert await canceller.cancel("s")
    finally:
        judge.gate.opened.set()
        result = await running
    return result


async def test_it_ends_a_first_run_and_no_later_one():
    agent = agent_of("Hello", middleware=[judge := Judge()])
    assert (await cancelled_in_the_guard(agent, agent, judge)).reason == "cancelled"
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
