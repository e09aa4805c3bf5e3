"""`check` names what new code could not finish, and nothing else."""

import asyncio

import pytest

from tests.kit import Process, S, Shop, agent_of
from turnlog import Context, Toolset, tool
from turnlog.testing import call, check

REFUND = call("refund", cents=500)


async def found(source, *agents):
    return [(each.why, each.blocks) for each in await check(*agents, source=source)]


@pytest.fixture
async def waiting(shop):
    agent = agent_of("Hi", REFUND, tools=shop.tools, store=Process())
    await agent.run("Hello", session="finished")
    await agent.run("Refund", **S)
    return agent


async def test_the_same_code_and_harmless_changes_pass_and_nothing_is_written(waiting):
    @tool(approval=True)
    def refund(cents: int, note: str = "") -> str: ...

    written = len(waiting.store.appends)
    assert await check(waiting) == await found(waiting, agent_of(tools=[refund])) == []
    assert len(waiting.store.appends) == written


async def test_a_tool_that_is_gone_or_takes_other_arguments_blocks(waiting):
    @tool(approval=True)
    def refund(dollars: float) -> str: ...

    (gone,) = await check(agent_of(), source=waiting)
    (wait,) = await waiting.pending("s")
    assert (gone.session, gone.what, gone.blocks) == ("s", f"refund ({wait.id})", True)
    [(why, blocks)] = await found(waiting, agent_of(tools=[refund]))
    assert blocks and "dollars" in why


async def test_a_new_version_only_asks_again(waiting, shop):
    [(why, blocks)] = await found(waiting, agent_of(tools=[shop.refund.replace(version=2)]))
    assert not blocks and "asked for again" in why


async def test_a_turn_needs_its_own_agent(shop):
    old = agent_of(REFUND, name="billing", tools=shop.tools)
    await old.run("Refund")
    renamed = agent_of(name="payments", tools=shop.tools)
    assert "'billing', which is gone" in (await found(old, renamed))[0][0]
    assert await found(old, renamed, old) == []


async def test_a_deadline_or_a_running_turn_needs_an_agent_that_sweeps_it(shop):
    old = agent_of(REFUND, call("slow"), "Done", tools=shop.tools, expires_in=3600)
    await old.run("Refund")
    turn = asyncio.create_task(old.run("Go"))
    await shop.gate.reached.wait()
    assert await check(old) == []
    timed, running = await found(old, agent_of(tools=[shop.refund, shop.slow]))
    assert "if its worker dies" in running[0] and "at its deadline" in timed[0]
    shop.gate.opened.set()
    await turn


async def test_what_only_the_caller_gave_is_missing(shop):
    old = agent_of(REFUND)
    await old.run("Refund", tools=[shop.refund])
    assert "no tool 'refund'" in (await found(old, old))[0][0]
    assert await found(old, agent_of(tools=[shop.refund])) == []


async def test_sub_agents_and_toolsets_are_looked_into():
    class Offered(Toolset):
        def __init__(self, *tools):
            self.offer = tools

        async def tools(self, ctx):
            return self.offer or 1 / 0

    def boss(*tools):
        clerk = agent_of(REFUND, name="clerk", tools=[Offered(*tools)])
        return agent_of(call("clerk", task="Refund"), tools=[clerk])

    shop = Shop()
    await (old := boss(shop.refund)).run("Go")
    assert await check(old) == []
    assert await found(old, boss(shop.respond)) == [("The agent has no such tool.", True)]
    assert "cannot be set up: ZeroDivisionError" in (await found(old, boss()))[0][0]


async def test_a_timer_needs_an_agent_that_fires_it(shop):
    old = agent_of("Hi", name="billing")
    await old.run("Hi", **S)
    await old.schedule("Follow up", after=10**8, key="nudge", **S)
    assert await found(old, agent_of(name="billing", tools=shop.tools)) == []
    for other in agent_of(name="payments"), agent_of():
        assert [each.what for each in await check(other, source=old)] == ["the timer 'nudge'"]


async def test_background_calls_that_wait_or_run_need_their_tools(shop):
    tools = [tool(each, background=True) for each in (shop.refund, shop.slow)]
    old = agent_of([REFUND, call("slow")], then="Soon", name="shop", tools=tools)
    await old.run("Go", **S)
    await shop.gate.reached.wait()
    assert await check(old) == []
    obstacles = await check(agent_of(name="shop"), source=old)
    assert sorted(each.what.split()[0] for each in obstacles) == ["refund", "slow"]
    shop.gate.opened.set()
    await old.aclose()


async def test_a_wait_after_a_hand_off_needs_the_receivers_tool(shop):
    def front(*tools):
        billing = agent_of(REFUND, name="billing", tools=tools)
        return agent_of(call("transfer_to_billing"), name="front", handoffs=[billing])

    await (old := front(shop.refund)).run("Refund")
    assert await check(old) == []
    for new in front(), agent_of(name="front"):
        assert await found(old, new) == [("The agent has no such tool.", True)]


async def test_a_tool_that_waits_for_input_must_stay_resumable():
    @tool(resumable=True)
    async def book(ctx: Context) -> str:
        return await ctx.input("Which day?", str)

    await (old := agent_of(call("book"), tools=[book])).run("Book")
    assert await check(old) == []
    [(why, _)] = await found(old, agent_of(tools=[book.replace(resumable=False)]))
    assert "no longer resumable" in why
