"""Pydantic AI's AG-UI adapter on Starlette. It stores nothing."""

from contextlib import AsyncExitStack
from functools import partial

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui.ag_ui import AGUIAdapter
from starlette.applications import Starlette
from starlette.routing import Route

from benchmarks.runtimes import Setup, openai_client
from benchmarks.script import INSTRUCTIONS, lookup
from benchmarks.serving import Service, agui_client


async def service(setup: Setup, stack: AsyncExitStack) -> Service:
    provider = OpenAIProvider(openai_client=await openai_client(setup, stack))
    model = OpenAIChatModel("mock", provider=provider)
    agent = Agent(model, name="support", instructions=INSTRUCTIONS, tools=[lookup])
    route = Route("/agui", partial(AGUIAdapter.dispatch_request, agent=agent), methods=["POST"])
    return Service(Starlette(routes=[route]), agui_client)
