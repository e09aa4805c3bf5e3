"""A support agent that ends every turn by calling `respond`, in one model call.

Run it with DASHSCOPE_API_KEY set.
"""

import asyncio

from turnlog import Agent, Middleware, tool


@tool(terminal=True, stream="content")
def respond(content: str) -> str:
    """向用户给出最终答复。"""
    return f"已答复: {content}"


class Counter(Middleware):
    count = 0

    async def on_model_call(self, ctx, request, next):
        self.count += 1
        return await next(request)


counter = Counter()
agent = Agent(
    "dashscope:qwen-plus",
    instructions="你是客服助手。每一轮都必须调用一次 respond 工具来答复用户，不要直接输出文字。",
    tools=[respond],
    middleware=[counter],
    require_terminal=True,
)


async def main():
    async with agent, agent.stream("你好", session="s1", user="u1") as stream:
        async for event in stream:
            if event.type == "text_delta":
                print(event.text, end="", flush=True)
            elif event.type == "turn_finished":
                print(f"\n{event.result.reason}, model calls: {counter.count}")


if __name__ == "__main__":
    asyncio.run(main())
