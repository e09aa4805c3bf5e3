"""Agno: one `Agent` with a database, and the whole history added to each request."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from agno.agent import Agent, RunEvent
from agno.models.openai import OpenAIChat

from benchmarks.runtimes import Heard, Runtime, Setup, openai_client
from benchmarks.script import INSTRUCTIONS, Desk, lookup


def database(path: str | None, stack: AsyncExitStack) -> Any:
    if path is None:
        from agno.db.in_memory import InMemoryDb

        return InMemoryDb()
    from agno.db.sqlite import SqliteDb

    # It blocks the event loop, but costs less CPU than `AsyncSqliteDb`.
    db = SqliteDb(db_file=path)
    stack.callback(db.close)
    return db


def careful_tools(desk: Desk) -> list[Any]:
    from agno.approval import approval
    from agno.exceptions import StopAgentRun
    from agno.tools import tool

    async def respond(order: str) -> str:
        """Give the final answer about an order."""
        # Unlike `stop_after_tool_call`, this stops only when the tool succeeded.
        raise StopAgentRun(await desk.respond(order))

    @approval
    @tool(requires_confirmation=True)
    async def refund(order: str) -> str:
        """Refund an order."""
        return await desk.refund(order)

    return [respond, refund, desk.charge]


async def listen(events: AsyncIterator[Any], heard: Heard) -> None:
    async for event in events:
        match event.event:
            case RunEvent.run_content if event.content:
                heard.text.append(event.content)
            case RunEvent.tool_call_completed:
                heard.results.append(event.tool.result)
            case RunEvent.run_error:
                raise RuntimeError(event.content)


async def make_agent(setup: Setup, stack: AsyncExitStack) -> Agent:
    return Agent(
        id="support",
        model=OpenAIChat(id="mock", async_client=await openai_client(setup, stack)),
        instructions=INSTRUCTIONS,
        tools=[lookup, *(careful_tools(setup.desk) if setup.desk else ())],
        db=database(setup.database, stack),
        add_history_to_context=True,
        num_history_runs=1_000_000,
        cache_session=bool(setup.cached),
        # Not `checkpoint="tool-batch"`: it writes only once the tools have finished, and with it
        # a streamed run that should pause for approval ends instead.
        stream_events=bool(setup.desk),
        telemetry=False,
    )


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    agent = await make_agent(setup, stack)
    db = agent.db

    async def say(session: str, message: str, heard: Heard) -> None:
        await listen(agent.arun(message, session_id=session, stream=True), heard)

    async def approve(session: str, heard: Heard) -> None:
        for waiting in db.get_approvals(status="pending")[0]:
            if db.update_approval(waiting["id"], expected_status="pending", status="approved"):
                run = agent.acontinue_run(run_id=waiting["run_id"], session_id=session, stream=True)
                await listen(run, heard)

    return Runtime(say, approve)
