"""turnlog: one `Agent`, with its defaults."""

from contextlib import AsyncExitStack

from benchmarks.runtimes import Heard, Runtime, Setup
from benchmarks.script import INSTRUCTIONS, lookup
from turnlog import Agent, Approve, tool
from turnlog.models import OpenAIChat


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    tools, options = [lookup], {}
    if desk := setup.desk:
        tools += [tool(terminal=True)(desk.respond), tool(approval=True)(desk.refund), desk.charge]
        options["lease_seconds"] = 2  # only shortens the wait after the kill
    agent = Agent(
        OpenAIChat("mock", base_url=setup.url, api_key="none"),
        instructions=INSTRUCTIONS,
        tools=tools,
        store=f"sqlite:///{setup.database}" if setup.database else "memory://",
        **options,
    )
    await stack.enter_async_context(agent)

    async def run(session: str, given: str | Approve, heard: Heard) -> None:
        async for event in agent.stream(given, session=session):
            if event.type == "text_delta":
                heard.text.append(event.text)
            elif event.type == "tool_result":
                heard.results.append(event.output)

    async def approve(session: str, heard: Heard) -> None:
        for waiting in await agent.pending(session):
            await run(session, Approve(waiting.id), heard)

    return Runtime(run, approve)
