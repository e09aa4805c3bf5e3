"""A user's code for the type checkers. Each `type: ignore` marks a mistake that both must find."""
# pyright: strict, reportUnnecessaryTypeIgnoreComment=true

from dataclasses import dataclass
from typing import assert_type

from pydantic import BaseModel

from turnlog import (
    Agent,
    Context,
    Message,
    Middleware,
    Next,
    Pending,
    Result,
    ToolResult,
    ToolUse,
    tool,
)


@dataclass
class Shop:
    name: str


class Verdict(BaseModel):
    refund: bool


def open_shop(user: str, session: str) -> Shop:
    return Shop(user)


@tool(approval=lambda ctx, args: args["cents"] > 100)
async def refund(ctx: Context[Shop], cents: int) -> str:
    assert_type(ctx.deps, Shop)
    return ctx.deps.name


@tool
def double(number: int) -> int:
    return 2 * number


class Audit(Middleware[Shop]):
    async def on_acting(
        self, ctx: Context[Shop], call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult:
        return await next(call)


agent = Agent(
    "openai:gpt-6-luna",
    tools=[refund, double],
    middleware=[Audit()],
    deps=open_shop,
    output=Verdict,
)


async def main() -> None:
    assert_type(agent, Agent[Shop, Verdict])
    assert_type(double(2), int)
    assert_type((await agent.run("Hi", deps=Shop("test"))).output, Verdict)
    assert_type(agent.run_sync("Hi"), Result[Verdict])
    assert_type(await agent.history("s"), list[Message])
    async for event in agent.stream("Hi"):
        if event.type == "text_delta":
            assert_type(event.text, str)
        elif event.type == "suspended":
            assert_type(event.pending, list[Pending])
        elif event.type == "turn_finished":
            assert_type(event.result.output, Verdict)
    async for events in agent.feed("warehouse"):
        for each in events:
            assert_type((each.user, each.session, each.seq, each.at), tuple[str, str, int, float])

    double("two")  # type: ignore[arg-type]
    await agent.run("Hi", deps="a shop")  # type: ignore[arg-type]
    await agent.run("Hi", if_pending="wait")  # type: ignore[arg-type]
