"""turnlog: one `Agent`, with its defaults."""

from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from benchmarks.runtimes import Heard, Runtime, Setup
from benchmarks.script import INSTRUCTIONS, lookup
from turnlog import Agent, Approve, tool
from turnlog.models import OpenAIChat


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    tools, options = [tool(lookup)], {}
    if desk := setup.desk:
        tools += [tool(terminal=True)(desk.respond), tool(approval=True)(desk.refund), desk.charge]
        options["lease_seconds"] = 2  # only shortens the wait after the kill
    model = OpenAIChat("mock", base_url=setup.url, api_key="none")
    make = partial(Agent, model, instructions=INSTRUCTIONS, tools=tools, **options)
    store = setup.database or "memory://"
    if "://" not in store:
        store = f"sqlite:///{store}"
    agent = await stack.enter_async_context(make(store=store))

    async def run(session: str, given: str | Approve, heard: Heard) -> None:
        # The cache belongs to the agent, so a new one has to read the session from the file.
        runner = make(store=agent.store) if setup.cached is False else agent
        async for event in runner.stream(given, session=session):
            if event.type == "text_delta":
                heard.text.append(event.text)
            elif event.type == "tool_result":
                heard.results.append(event.output)

    async def approve(session: str, heard: Heard) -> None:
        for waiting in await agent.pending(session):
            await run(session, Approve(waiting.id), heard)

    return Runtime(run, approve)


async def service(setup: Setup, stack: AsyncExitStack) -> Any:
    from benchmarks.serving import Service, agui_client
    from turnlog.server import create_app

    model = OpenAIChat("mock", base_url=setup.url, api_key="none")
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[lookup], store="memory://")
    return Service(create_app(await stack.enter_async_context(agent)), agui_client)
