"""A support chat of 500 turns, in which the last turn costs what an early one did.

    python examples/long_support_session.py      # a scripted model, and sessions in memory
    python examples/long_support_session.py --model dashscope:qwen-plus --store redis://localhost

The answer is streamed from a terminal `respond` tool, so a turn takes one model call. Of the
harness only compaction is on: there are no files, no shell and no sub-agents.
"""

import argparse
import asyncio
import uuid

from turnlog import Agent, Model, Request, ToolCall, Usage, tool
from turnlog.harness import Compaction
from turnlog.testing import ScriptedModel, call

BLOCK = 50


@tool(terminal=True, stream="content")
def respond(content: str) -> str:
    """Give the final answer."""
    return f"已答复: {content}"


def support_agent(model: str | Model, store: str) -> Agent:
    return Agent(
        model,
        instructions="你是客服。每次都用 respond 答复用户。",
        tools=[respond],
        middleware=[Compaction(max_tokens=2000)],
        store=store,
    )


async def converse(agent: Agent, session: str, number: int) -> tuple[str, Usage]:
    """One turn: the text as it was streamed, and what it cost."""
    streamed: dict[str, str] = {}
    usage = Usage()
    async for event in agent.stream(f"请查一下订单 A{number:04} 到哪里了。", session=session):
        if event.type == "text_delta":
            streamed[event.attempt] = streamed.get(event.attempt, "") + event.text
        elif event.type == "retracted":
            streamed.pop(event.attempt, None)
        elif event.type == "turn_finished":
            usage = event.result.usage
    return "".join(streamed.values()), usage


def scripted(request: Request) -> str | ToolCall:
    if request.purpose == "summary":
        return "用户查询了多个订单，均已发货。"
    return call("respond", content="您的订单已发货，预计明天送达。")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--store", default="memory://")
    parser.add_argument("--turns", type=int, default=500)
    options, session, spent = parser.parse_args(), f"support-{uuid.uuid4()}", Usage()
    async with support_agent(options.model or ScriptedModel(then=scripted), options.store) as agent:
        for number in range(1, options.turns + 1):
            text, usage = await converse(agent, session, number)
            spent += usage
            if number % BLOCK == 0 or number == options.turns:
                print(
                    f"to turn {number}: {spent.requests} requests, {spent.input_tokens} tokens in"
                )
                print(f"  {text}")
                spent = Usage()
        print(f"The history has {len(await agent.history(session))} messages.")


if __name__ == "__main__":
    asyncio.run(main())
