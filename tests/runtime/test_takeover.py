"""While an operator has a session, the agent is silent for every caller."""

import pytest

from tests.kit import S, agent_of, statuses, texts, until
from turnlog import Approve, Gate, Sessions, TakenOver, UnknownSession, tool
from turnlog.harness import Permissions
from turnlog.testing import call, replay


async def test_messages_are_kept_and_answered_after_the_handback():
    agent = agent_of("Hello", "I am back")
    await agent.run("Hi", **S)
    await Sessions(agent.store).takeover("s", by="ann")
    for inputs in ["Anyone?"], ["Anyone?"], []:
        assert (await agent.run(*inputs, key="k", **S)).reason == "taken_over"
    assert [info.operator for info in await agent.sessions()] == ["ann"]
    await agent.handback("s")
    assert (await agent.run(**S)).text == "I am back"
    assert await texts(agent) == ["Hi", "Hello", "Anyone?", "I am back"]
    kinds = [event.type for event in await agent.events("s")]
    assert kinds[4:7] == ["taken_over", "message", "handed_back"]


async def test_a_wait_that_expires_meanwhile_wakes_neither_the_model_nor_a_tool(shop):
    line = [call("refund", cents=5), call("respond", content="Done")]
    agent = agent_of(line, tools=shop.tools, expires_in=0)
    await agent.run("Go", **S)
    await agent.takeover("s", by="ann")
    assert [result.reason for result in await agent.recover()] == ["stopped"]
    assert (shop.ran, len(agent.model.requests)) == ([], 1)
    assert await statuses(agent) == [("refund", "expired"), ("respond", "skipped")]


async def test_only_the_holder_may_answer_and_then_the_tool_runs_in_silence(shop):
    agent = agent_of([call("refund", cents=5), call("respond", content="Done")], tools=shop.tools)
    [wait] = (await agent.run("Go", **S)).pending
    await agent.takeover("s", by="ann")
    with pytest.raises(TakenOver):
        await agent.run(Approve(wait.id), by="bob", **S)
    result = await agent.run(Approve(wait.id), by="ann", **S)
    assert (result.reason, result.text, shop.ran) == ("stopped", "", ["refund 5"])


@pytest.mark.parametrize("background", [False, True])
async def test_the_users_own_consent_stays_theirs_to_give(shop, background):
    gates = [Gate("user"), Gate("supervisor")]
    refund = tool(shop.refund, approval=gates, background=background)
    async with agent_of(call("refund", cents=5), then="Asked", tools=[refund]) as agent:
        await agent.run("Go", **S)
        await agent.takeover("s", by="ann")
        for giver, others in ("default", ["bob", None]), ("ann", ["default"]):
            [wait] = await agent.pending("s")
            for by in others:
                with pytest.raises(TakenOver):
                    await agent.run(Approve(wait.id), by=by, **S)
            await agent.run(Approve(wait.id), by=giver, **S)
    assert (shop.ran, len(agent.model.requests)) == (["refund 5"], 1 + background)


async def approved_in_a_takeover(shop):
    agent = agent_of(call("refund", cents=5), "Paid", tools=shop.tools)
    [wait] = (await agent.run("Go", **S)).pending
    await agent.takeover("s", by="ann")
    await agent.run(Approve(wait.id), by="ann", **S)
    return agent


async def test_after_the_handback_the_agent_says_what_came_of_the_call(shop):
    agent = await approved_in_a_takeover(shop)
    await agent.fork("s")  # which owes no reply
    assert await agent.recover() == []
    await agent.handback("s")
    assert [(result.session, result.text) for result in await agent.recover()] == [("s", "Paid")]
    await agent.takeover("s", by="ann")
    await agent.handback("s")
    assert (await agent.recover(), shop.ran) == ([], ["refund 5"])


async def test_the_turn_that_a_handback_began_replays(shop):
    agent = await approved_in_a_takeover(shop)
    await agent.handback("s")
    await agent.run(**S)
    report = await replay(agent_of(call("refund", cents=5), "Paid", tools=shop.tools), agent)
    assert [turn.same for turn in report.turns] == [True, True]


async def test_the_agent_adds_nothing_if_the_operator_has_said_it(shop):
    agent = await approved_in_a_takeover(shop)
    await agent.append("I have refunded you.", session="s", by="ann")
    await agent.handback("s")
    assert (await agent.recover(), len(agent.model.requests)) == ([], 1)


async def test_a_second_operator_must_insist():
    agent = agent_of("Hello")
    with pytest.raises(UnknownSession):
        await agent.takeover("s", by="ann")
    await agent.run("Hi", **S)
    await agent.takeover("s", by="ann")
    with pytest.raises(TakenOver) as refusal:
        await agent.takeover("s", by="bob")
    await agent.takeover("s", by="bob", force=True)
    assert (refusal.value.operator, (await agent.latest_turn("s")).operator) == ("ann", "bob")


async def test_a_fork_has_neither_the_takeover_nor_the_grants(shop):
    line, rules = call("refund", cents=5), [Permissions()]
    agent = agent_of(line, "Paid", line, tools=shop.tools, middleware=rules)
    [wait] = (await agent.run("Go", **S)).pending
    await agent.run(Approve(wait.id, always=True), **S)
    await agent.takeover("s", by="ann")
    result = await agent.run("Again", session=await agent.fork("s"))
    assert (result.reason, shop.ran) == ("suspended", ["refund 5"])


@pytest.mark.parametrize("background", [False, True])
async def test_a_sub_agent_is_silent_too(shop, background):
    clerk = agent_of(call("refund", cents=5), call("lookup"), name="clerk", tools=shop.tools)
    tools = [clerk.as_tool(background=background)]
    async with agent_of(call("clerk", task="x"), "Begun", tools=tools) as agent:
        await agent.run("Go", **S)
        [wait] = (await until(agent, "background_wait" if background else "suspended")).pending
        await agent.takeover("s", by="ann")
        await agent.run(Approve(wait.id), by="ann", **S)
    assert (shop.ran, len(clerk.model.requests)) == (["refund 5"], 1)
