"""The agent that is handed a conversation stays in charge, under the first agent's rules."""

import pytest

from tests.kit import S, agent_of, statuses
from turnlog import Approve, Deny, InvalidAnswer, InvalidInput, Middleware, Redact, tool
from turnlog.harness import Permissions
from turnlog.testing import call

TO_BILLING, BACK = call("transfer_to_billing"), call("transfer_to_desk")


def team(desk=(), billing=(), tools=(), **options):
    receiver = agent_of(*billing, name="billing", instructions="Bill.", tools=tools)
    return agent_of(*desk, name="desk", handoffs=[receiver], **options), receiver


async def test_the_receiver_stays_in_charge_in_any_process_until_it_hands_back(shop):
    desk, billing = team([TO_BILLING], [call("refund", cents=5)], shop.tools)
    result = await desk.run("Refund me", **S)
    request = billing.model.requests[0]
    assert (result.agent, request.system, request.messages[0].text) == (
        "billing",
        "Bill.",
        "Refund me",
    )
    other, _ = team(["Anything else?"], ["Paid", BACK], shop.tools, store=desk.store)
    assert (await other.run(Approve(result.pending[0].id), **S)).text == "Paid"
    result = await other.run("Thanks", **S)
    assert (result.agent, result.text, shop.ran) == ("desk", "Anything else?", ["refund 5"])
    events = await other.events("s")
    assert [event.agent for event in events if event.type == "handed_off"] == ["billing", "desk"]


async def test_the_first_agents_guards_and_rules_cover_the_receiver(shop):
    class Shout(Middleware):
        async def on_output(self, ctx, text):
            return f"{ctx.agent}: {text}"

    stack = [Shout(), Permissions(deny=["lookup"])]
    desk, _ = team([TO_BILLING], [call("lookup"), "No"], shop.tools, middleware=stack)
    assert ((await desk.run("Hi", **S)).text, shop.ran) == ("billing: No", [])


async def test_a_rule_can_veto_it_or_put_it_behind_a_gate():
    desk, _ = team([TO_BILLING, "Sorry"], middleware=[Permissions(deny=["transfer_to_billing"])])
    assert (await desk.run("Hi")).agent == "desk"
    desk, _ = team([TO_BILLING], ["Hello"], middleware=[Permissions(ask=["transfer_to_*"])])
    result = await desk.run("Hi", **S)
    assert (result.agent, (await desk.run(Approve(result.pending[0].id), **S)).agent) == (
        "desk",
        "billing",
    )


async def test_the_other_calls_of_the_reply_stay_with_the_agent_that_made_them(shop):
    receiver = agent_of("Hello", name="billing")
    line = [TO_BILLING, TO_BILLING, call("refund", cents=5)]
    desk = agent_of(line, tools=shop.tools, handoffs=[receiver])
    result = await desk.run(Approve((await desk.run("Hi", **S)).pending[0].id), **S)
    assert ([status for _, status in await statuses(desk)], result.text) == (
        ["ok", "error", "ok"],
        "Hello",
    )


async def test_a_turn_cannot_be_passed_back_and_forth_for_ever():
    desk, _ = team([TO_BILLING] * 9, [BACK] * 9, max_handoffs=3)
    result = await desk.run("Hi", **S)
    assert (result.reason, result.stop_reason, len(await statuses(desk))) == (
        "limit",
        "hand-offs",
        4,
    )


async def test_a_rewind_restores_who_was_in_charge():
    desk, _ = team([TO_BILLING, "Desk"], ["Billing"])
    await desk.run("Hi", **S)
    assert (await desk.run("Hello", rewind=1, **S)).text == "Desk"


async def test_specialists_reach_each_other_by_name():
    sales = agent_of(TO_BILLING, name="sales", handoffs=["billing"])
    billing = agent_of("Hello", name="billing", handoffs=["sales"])
    assert (
        await agent_of(call("transfer_to_sales"), handoffs=[sales, billing]).run("Hi")
    ).agent == "billing"
    with pytest.raises(InvalidInput, match="no such agent"):
        await agent_of(handoffs=[sales]).run("Hi")
    with pytest.raises(InvalidInput, match="name="):
        agent_of(handoffs=[agent_of()])


async def test_a_background_call_stays_with_its_own_agent_after_a_hand_back(shop):
    tools = [tool(shop.refund, background=True)]
    desk, _ = team([TO_BILLING, "Asked", "Paid"], [call("refund", cents=5), BACK], tools)
    async with desk:
        await desk.run("Refund me", **S)
        await desk.run(Approve((await desk.pending("s"))[0].id), **S)
    assert (shop.ran, (await desk.latest_turn("s")).result.text) == (["refund 5"], "Paid")


async def test_the_calls_of_an_agent_that_a_deploy_removed_run_no_other_agents_tool(shop):
    desk, _ = team([TO_BILLING], [call("refund", cents=5)], shop.tools)
    [wait] = (await desk.run("Refund me", **S)).pending
    alone = agent_of("Sorry", name="desk", tools=shop.tools, store=desk.store)
    with pytest.raises(InvalidAnswer, match="no tool 'refund'"):
        await alone.run(Approve(wait.id), **S)
    result = await alone.run(Deny(wait.id), **S)
    assert (result.agent, result.text, shop.ran) == ("desk", "Sorry", [])


async def test_an_always_grant_stays_with_the_agent_that_it_was_given_to(shop):
    refund = call("refund", cents=5)
    receiver = agent_of(refund, name="billing", tools=shop.tools)
    desk = agent_of(
        refund, TO_BILLING, tools=shop.tools, handoffs=[receiver], middleware=[Permissions()]
    )
    result = await desk.run(Approve((await desk.run("Go", **S)).pending[0].id, always=True), **S)
    assert (result.reason, shop.ran) == ("suspended", ["refund 5"])


async def test_an_edit_passes_the_guards_of_the_agent_that_it_puts_back_in_charge():
    billing = agent_of("Yes?", BACK, "Noted", name="billing", middleware=[Redact()])
    desk = agent_of(TO_BILLING, "More?", name="desk", handoffs=[billing])
    for said in "Hi", "Thanks":
        await desk.run(said, **S)
    assert (await desk.run("I am mei@example.com", rewind=2, **S)).agent == "billing"
    assert b"mei@example.com" not in await desk.export("s")
