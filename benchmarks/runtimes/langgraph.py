"""LangGraph: the graph of LangChain's `create_agent`, with a checkpointer."""

from contextlib import AsyncExitStack
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolErrorMiddleware, before_model
from langchain.messages import AIMessageChunk, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from benchmarks.runtimes import Heard, Runtime, Setup, transport
from benchmarks.script import INSTRUCTIONS, lookup


def end_after_respond(state: dict[str, Any], _: object) -> dict[str, str] | None:
    """Unlike `return_direct`, this looks at whether the tool succeeded."""
    match state["messages"][-1]:
        case ToolMessage(name="respond", status="success"):
            return {"jump_to": "end"}
    return None


async def sqlite_saver(path: str, stack: AsyncExitStack) -> Any:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    return await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(path))


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    model = ChatOpenAI(
        model="mock",
        base_url=setup.url,
        api_key="none",
        stream_usage=True,
        http_async_client=transport(setup, stack),
    )
    saver = await sqlite_saver(setup.database, stack) if setup.database else InMemorySaver()
    tools, middleware = [lookup], []
    if desk := setup.desk:
        from deepagents.middleware.patch_tool_calls import PatchToolCallsMiddleware

        tools += [desk.respond, desk.refund, desk.charge]
        middleware += [
            PatchToolCallsMiddleware(),
            HumanInTheLoopMiddleware({"refund": True}),
            ToolErrorMiddleware(lambda error, _: str(error)),
            before_model(can_jump_to=["end"])(end_after_respond),
        ]
    graph = create_agent(
        model, tools, system_prompt=INSTRUCTIONS, middleware=middleware, checkpointer=saver
    )
    durability = "sync" if setup.desk else "exit"  # the safest mode, or the cheapest

    async def run(session: str, given: Any, heard: Heard) -> None:
        config = {"configurable": {"thread_id": session}}
        stream = graph.astream(given, config, stream_mode="messages", durability=durability)
        async for message, _ in stream:
            if isinstance(message, AIMessageChunk):
                heard.text.append(message.content)
            elif isinstance(message, ToolMessage):
                heard.results.append(message.content)

    async def say(session: str, message: str, heard: Heard) -> None:
        await run(session, {"messages": [{"role": "user", "content": message}]}, heard)

    async def approve(session: str, heard: Heard) -> None:
        await run(session, Command(resume={"decisions": [{"type": "approve"}]}), heard)

    return Runtime(say, approve)
