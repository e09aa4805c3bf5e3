"""A sub-agent in the background takes answers and cancels at any moment."""

import pytest

from tests.kit import Gate, Process, S, agent_of, results_of, statuses
from turnlog import Approve, Deny, Middleware, ToolError, tool
from turnlog.testing import call

CLERK = call("clerk", task="Refund")


def desk_with(*script, tools=(), clerks=(), **options):
    clerk = agent_of(*script, name="clerk", description="Refunds", tools=tools, middleware=clerks)
    return agent_of(CLERK, then="Noted", tools=[clerk.as_tool(background=True)], **options)


@pytest.mark.parametrize(("second", "refunded"), [(Approve, [0, 1]), (Deny, [0])])
@pytest.mark.parametrize("waits", [2, 3])
async def test_an_answer_that_comes_while_it_works_is_acted_on(second, refunded, waits):
    paid, gate = [], Gate()

    @tool(approval=True)
    async def refund(n: int):
        paid.append(n)
        await gate.hold()

    calls = [call("refund", n=n) for n in range(waits)]
    async with desk_with(calls, "All done", tools=[refund]) as agent:
        await agent.run("Go", **S)
    one, two, *others = await agent.pending("s")
    async with agent:
        await agent.run(Approve(one.id), **S)
        await gate.reached.wait()
        assert (await agent.run(second(two.id), **S)).reason == "accepted"
        gate.opened.set()
    assert (paid, await agent.pending("s")) == (refunded, others)
    assert await statuses(agent) == ([] if others else [("clerk", "ok")])


async def test_one_that_cannot_go_on_is_ended_and_says_what_it_had_done(shop):
    class Breaks(Middleware):
        async def on_agent(self, ctx, inputs, next):
            if shop.ran:
                raise ToolError("It is broken.")
            return await next(inputs)

    script = call("lookup"), call("refund", cents=5)
    async with desk_with(*script, tools=shop.tools, clerks=[Breaks()]) as agent:
        await agent.run("Go", **S)
    async with agent:
        await agent.run(Approve((await agent.pending("s"))[0].id), **S)
    [result] = await results_of(agent)
    assert "It had run lookup" in result.output
    assert await statuses(agent, child=result.id) == [("lookup", "ok"), ("refund", "cancelled")]


@pytest.mark.parametrize("appends", [0, 1])
async def test_a_cancel_that_overtakes_its_write_is_no_error(appends, caplog):
    class Unheard(Process):
        """Holds one of the sub-agent's appends, and is told of no change."""

        async def append(self, key, batch):
            if batch.owner is None and key.part.startswith("call") and not next(before, False):
                await gate.hold()
            return await super().append(key, batch)

        def watch(self, key, wake):
            return lambda: None

    gate, before, store = Gate(), iter([True] * appends), Unheard()
    async with desk_with("All done", store=store) as agent:
        await agent.run("Go", **S)
        await gate.reached.wait()
        await agent_of(store=store.shared).cancel("s", background=True)
        gate.opened.set()
    assert await statuses(agent) == [("clerk", "unknown")]
    assert "Conflict" not in caplog.text
