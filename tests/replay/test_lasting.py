"""Hand-offs, background calls, timers, bursts, steps and unknown calls, in a replay."""

import asyncio

import pytest

from tests.kit import Gate, S, Shop, agent_of, statuses
from tests.replay.test_replay import LOOKUP, REFUND, assert_repeats, differences, prompts
from turnlog import Approve, Context, Key, NotDone, OutcomeUnknown, Provide, tool
from turnlog.harness import Permissions
from turnlog.testing import call, replay


def in_background(shop):
    return [shop.lookup, *(tool(each, background=True) for each in (shop.refund, shop.slow))]


async def test_the_receiver_of_a_hand_off_answers_and_stays_in_charge():
    def team(shop):
        billing = agent_of(LOOKUP, "Shipped", "Bye", name="billing", tools=shop.tools)
        return agent_of(call("transfer_to_billing"), name="front", handoffs=[billing]), billing

    (old, old_billing), (new, new_billing) = team(Shop()), team(shop := Shop())
    for text in "Where is it?", "Thanks":
        await old.run(text, **S)
    assert (await replay(new, old)).counts["same"] == 2
    assert (prompts(new_billing), shop.ran) == (prompts(old_billing), [])


async def test_a_background_call_is_deferred_and_its_result_begins_a_later_turn(shop):
    script = [call("slow"), REFUND], "Working", "Still on it", "It is done", "Refunded"
    old = agent_of(*script, tools=in_background(shop))
    await old.run("Go", **S)
    await old.run("And?", **S)
    shop.gate.opened.set()
    await old.aclose()
    await old.run(Approve((await old.pending("s"))[0].id), **S)
    await old.aclose()
    tasks = asyncio.all_tasks()
    report = await assert_repeats(old, *script, tools=in_background(idle := Shop()))
    assert (len(report.turns), idle.ran, asyncio.all_tasks() - tasks) == (4, [], set())


async def test_a_background_result_that_came_in_mid_turn_comes_there_again(shop):
    async def once_it_is_in(request):
        shop.gate.opened.set()
        while not (await old.store.read(inbox, 0, 0)).version:
            await asyncio.sleep(0.01)
        return LOOKUP

    inbox = Key("default", "s", "inbox")
    old = agent_of(call("slow"), once_it_is_in, then="Done", tools=in_background(shop))
    await old.run("Go", **S)
    await old.aclose()
    await assert_repeats(old, call("slow"), LOOKUP, then="Done", tools=in_background(Shop()))
    assert "finally" in str(prompts(old)[-1])


@pytest.mark.parametrize(
    ("change", "group"),
    [
        ({"approval": False}, "`refund` no longer waits for approval"),
        ({"background": False}, "`refund` no longer runs in the background"),
        ({}, "`refund` is now denied"),
    ],
)
async def test_a_background_calls_gates_are_compared(shop, change, group):
    refund = tool(shop.refund, background=True)
    await (old := agent_of(REFUND, "Asked", tools=[refund])).run("Go")
    rules = [] if change else [Permissions(deny=["refund"])]
    found = await differences(old, REFUND, tools=[refund.replace(**change)], middleware=rules)
    assert (found, shop.ran) == ([group], [])


async def test_timers_and_notices_begin_their_turns_and_fire_no_second_time():
    async def remind(ctx: Context) -> str:
        await ctx.schedule("Ask again", after=0)
        return "set"

    script = call("remind"), "I will", "Asking again", "It has shipped"
    old = agent_of(*script, tools=[remind])
    await old.run("Remind me", **S)
    await old.recover()
    await old.schedule("Overdue at the replay", after=0.001, key="k", **S)
    await old.unschedule("k", **S)
    await old.notify("Shipped", **S)
    await old.aclose()
    assert len((await assert_repeats(old, *script, tools=[remind])).turns) == 3


async def test_a_burst_is_one_later_turn():
    old = agent_of((gate := Gate()).line("First"), "Both")
    await old.start("one", **S)
    await gate.reached.wait()
    for text in "two", "three":
        await old.start(text, if_running="queue", **S)
    gate.opened.set()
    await old.aclose()
    assert len((await assert_repeats(old, "First", "Both")).turns) == 2


async def test_no_step_runs_and_no_question_is_asked():
    @tool(resumable=True)
    async def book(ctx: Context) -> str:
        await ctx.step("hold", ran.append, "hold")
        ctx.state["day"] = await ctx.input("Which day?", str)
        return "booked"

    ran, script = [], (call("book"), "Booked", call("book"))
    options = {"tools": [book], "instructions": lambda ctx: str(ctx.state)}
    old = agent_of(*script, **options)
    await old.run(Provide((await old.run("Book", **S)).pending[0].id, "Monday"), **S)
    await old.run("Again", **S)
    await assert_repeats(old, *script, **options)
    assert ran == ["hold", "hold"]


async def test_no_reconcile_runs_and_holds_last_as_long_as_they_did():
    def reconcile(ctx, args):
        asked.append(ctx.replaying)
        return found[0]

    @tool(reconcile=reconcile)
    def pay() -> str:
        if found:
            return "paid again"
        raise OutcomeUnknown("no reply")

    asked, found, script = [], [], (call("pay"), "Unsure", call("pay"), "Held", call("pay"), "Paid")
    old = agent_of(*script, tools=[pay])
    await old.run("Pay", **S)
    await old.run("Again", **S)
    found.append("it was paid")
    await old.run("Once more", **S)
    await assert_repeats(old, *script, tools=[pay])
    assert set(asked) == {False} and "it was paid" in str(prompts(old)[-1])


@pytest.mark.parametrize(
    ("options", "is_approved_first"),
    [
        ({}, False),
        ({"background": True}, False),
        ({"approval": True}, False),
        ({"approval": True}, True),
    ],
)
async def test_a_call_that_a_background_sub_agent_held_back_is_held_again(
    options, is_approved_first
):
    async def pay() -> str:
        raise OutcomeUnknown("no reply")

    def desk(**options):
        script = starting.line(call("pay")), working.line("Done")
        clerk = agent_of(*script, name="clerk", description="Pays.", tools=[pay])
        tools = [tool(pay, **options), clerk.as_tool(background=True)]
        return agent_of(call("clerk", task="Pay"), "Sent", call("pay"), then="Done", tools=tools)

    starting, working = Gate(), Gate()
    async with desk(**options) as old:
        await old.run("Have it paid", **S)
        waits = (await old.run("Pay", **S)).pending if is_approved_first else ()
        starting.opened.set()
        await working.reached.wait()
        await old.run(Approve(waits[0].id) if waits else "Pay", **S)
        working.opened.set()
    assert ("pay", "skipped") in await statuses(old)
    assert (await replay(new := desk(**options), old)).counts["same"] == 3
    assert prompts(new) == prompts(old)
    assert (await replay(desk(**options, idempotent=True), old)).counts["same"] == 2


async def test_a_call_runs_again_that_a_background_sub_agent_found_not_to_have_happened(shop):
    def look(ctx, args):
        raise NotDone if shop.ran and not working.reached.is_set() else ConnectionError

    @tool(reconcile=look)
    async def pay() -> str:
        if not shop.ran:
            raise OutcomeUnknown("no reply")
        return "paid"

    def desk():
        script = call("pay"), REFUND, working.line("Done")
        clerk = agent_of(*script, name="clerk", description="Pays.", tools=[pay, shop.refund])
        script = call("clerk", task="Pay"), "Sent", call("pay")
        return agent_of(*script, then="Done", tools=[pay, clerk.as_tool(background=True)])

    working = Gate()
    async with desk() as old:
        await old.run("Have it paid", **S)
    async with old:
        await old.run(Approve((await old.pending("s"))[0].id), **S)
        await working.reached.wait()
        await old.run("Pay", **S)
        working.opened.set()
    assert ("pay", "ok") in await statuses(old)
    assert (await replay(desk(), old)).counts["same"] == 3
