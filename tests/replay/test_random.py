"""Random sessions replay as the same under a model whose replies depend on its whole prompt."""

import random

import pytest

from tests.kit import S, Shop, agent_of
from tests.replay.test_replay import prompts
from tests.test_requests import assert_rebuilt
from turnlog import (
    Approve,
    Context,
    Deny,
    Middleware,
    OutcomeUnknown,
    Provide,
    Resolve,
    result_text,
    tool,
)
from turnlog.testing import call, replay

CALLS = [
    *(call(name) for name in ("lookup", "pick_date", "count", "pay", "export", "nope")),
    call("refund", cents=5),
    call("refund", cents="many"),
    call("respond", content="Bye"),
]


def line(request):
    said = [(m.text, [*map(result_text, m.results)]) for m in request.messages]
    dice = random.Random(repr((request.system, said)))
    return "Fine" if dice.random() < 0.45 else dice.sample(CALLS, dice.randint(1, 2))


class Passing(Middleware):
    async def on_agent(self, ctx, inputs, next):
        return await next(inputs)

    async def on_acting(self, ctx, call, next):
        return await next(call)


def build(shop, seed):
    async def count(ctx: Context) -> None:
        shop.ran.append("count")
        ctx.state["n"] = ctx.state.get("n", 0) + 1

    async def pay() -> str:
        shop.ran.append("pay")
        raise OutcomeUnknown("no reply")

    @tool(background=True, approval=True)
    async def export() -> str:
        shop.ran.append("export")
        return "exported"

    tools = [shop.lookup, shop.refund, shop.pick_date, shop.respond, count, pay, export]
    middleware = [Passing()] * (seed % 2)
    return agent_of(
        then=line, tools=tools, middleware=middleware, instructions=lambda c: str(c.state)
    )


async def act(agent, dice):
    waits, unknown = await agent.pending("s"), await agent.unresolved()
    match dice.randrange(10):
        case 0:
            await agent.cancel(**S)
        case 1:
            await agent.steer("Mind you", **S)
        case 2:
            await agent.notify("News", **S)
        case 3 if unknown:
            await agent.run(Resolve(unknown[0].id, "paid"), **S)
        case 4 | 5 | 6 | 7 if waits:
            wait = dice.choice(waits)
            yes = Approve(wait.id) if wait.kind == "approval" else Provide(wait.id, "Monday")
            await agent.run(dice.choice([yes, yes, Deny(wait.id, "No")]), **S)
        case _:
            await agent.run("Go on", if_pending=dice.choice(["cancel", "queue"]), **S)
    await agent.aclose()


@pytest.mark.parametrize("seed", range(60))
async def test_a_random_session_replays_as_the_same(seed):
    old, dice = build(Shop(), seed), random.Random(seed)
    await old.run("Hello", **S)
    for _ in range(25):
        await act(old, dice)
    await assert_rebuilt(old)
    new = build(shop := Shop(), seed)
    report = await replay(new, old)
    assert report.passed, report
    assert (prompts(new), shop.ran) == (prompts(old), [])
