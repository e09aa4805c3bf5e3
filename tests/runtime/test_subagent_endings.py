"""What a parent is told, and may do, when its sub-agent does not finish."""

import pytest

from tests.kit import S, agent_of, results_of, statuses
from turnlog import (
    Approve,
    InvalidAnswer,
    Middleware,
    ModelError,
    OutcomeUnknown,
    Provide,
    Resolve,
    result_text,
)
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


@pytest.mark.parametrize("first", ["agent", "clerk", "clerk's clerk"])
@pytest.mark.parametrize("second", ["agent", "clerk", "clerk's clerk"])
async def test_no_agent_of_a_turn_repeats_a_call_that_was_cut_off(first, second, sqlite_url, shop):
    charged = []

    def charge(order: str):
        charged.append(order)
        raise OutcomeUnknown

    def step(who, task):
        return call("charge", order="A1") if who == "agent" else call("clerk", task=f"{task} {who}")

    def clerk(request):
        if request.messages[-1].results:
            return "All done."
        return step("clerk" if "'s" in request.messages[0].text else "agent", "Ask the")

    def make(*script):
        inner = agent_of(then=clerk, name="clerk", tools=[charge])
        outer = agent_of(then=clerk, name="clerk", tools=[charge, inner])
        return agent_of(*script, tools=[charge, outer, shop.pick_date], store=sqlite_url)

    async with make(step(first, "Charge:"), call("pick_date")) as agent:
        [wait] = (await agent.run("Go", **S)).pending
    async with make(step(second, "In other words:"), "OK", step(second, "Anew:"), "OK") as agent:
        await agent.run(Provide(wait.id, "today"), **S)
        assert charged == ["A1"]
        if first != "agent":
            told = result_text((await results_of(agent))[0])
            assert told.startswith("All done.\n") and "may not have happened: charge" in told
        [unknown] = await agent.unresolved()
        await agent.run(Resolve(unknown.id, happened=False), "Try again.", **S)
        assert charged == ["A1", "A1"]


async def test_a_call_cut_off_with_its_sub_agent_is_not_repeated_for_another_task(shop):
    clerk = agent_of(call("slow"), call("slow"), "I may not.", name="clerk", tools=shop.tools)
    again = call("clerk", task="Refund, really")
    await agent_of(DELEGATE, again, "OK", tools=[clerk.as_tool(timeout=0.5)]).run("Go")
    assert shop.ran == ["slow"]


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
