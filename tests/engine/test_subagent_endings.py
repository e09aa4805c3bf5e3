"""What a parent is told, and may do, when its sub-agent does not finish."""

import pytest

from tests.kit import S, agent_of, results_of, statuses
from turnlog import Approve, InvalidAnswer, Middleware, ModelError, OutcomeUnknown
from turnlog.testing import call

DELEGATE = call("clerk", task="Refund")


async def test_a_sub_agent_that_timed_out_is_not_sent_again(shop):
    clerk = agent_of(then=call("slow"), name="clerk", tools=shop.tools)
    agent = agent_of(DELEGATE, DELEGATE, "OK", tools=[clerk.as_tool(timeout=0.3)])
    await agent.run("Go", **S)
    assert await statuses(agent) == [("clerk", "unknown"), ("clerk", "skipped")]


async def test_a_call_cut_off_in_a_sub_agent_makes_its_outcome_unknown():
    def charge():
        raise OutcomeUnknown

    clerk = agent_of(then=call("charge"), name="clerk", tools=[charge], max_steps=1)
    agent = agent_of(DELEGATE, DELEGATE, "OK", tools=[clerk])
    await agent.run("Go", **S)
    assert await statuses(agent) == [("clerk", "unknown"), ("clerk", "skipped")]


async def test_a_parent_is_told_what_a_failed_sub_agent_had_done(shop):
    clerk = agent_of(call("lookup"), ModelError("no", "auth"), name="clerk", tools=shop.tools)
    agent = agent_of(DELEGATE, "OK", tools=[clerk])
    await agent.run("Go", **S)
    assert "It had run lookup" in (await results_of(agent))[0].output


async def test_a_parents_rule_that_stops_on_a_childs_call_ends_the_whole_turn(shop):
    class NoLookups(Middleware):
        async def on_acting(self, ctx, call, next):
            return ctx.stop("forbidden") if call.name == "lookup" else await next(call)

    clerk = agent_of(call("lookup"), name="clerk", tools=shop.tools)
    result = await agent_of(DELEGATE, tools=[clerk], middleware=[NoLookups()]).run("Go")
    assert (result.reason, result.stop_reason, shop.ran) == ("stopped", "forbidden", [])


async def test_an_approval_is_not_accepted_only_to_be_cancelled(shop):
    clerk = agent_of([call("refund", cents=5)] * 2, name="clerk", tools=shop.tools)
    agent = agent_of(DELEGATE, tools=[clerk])
    waits = (await agent.run("Go", **S)).pending
    with pytest.raises(InvalidAnswer, match="all of its waits"):
        await agent.run(Approve(waits[0].id), "Forget the other", if_pending="cancel", **S)
    assert await agent.pending("s") == waits
