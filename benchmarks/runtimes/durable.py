"""What Pydantic AI's two durable set-ups share: the agent, and a turn on a stored conversation."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from pydantic_ai import Agent, Conversation, DeferredToolRequests, ModelRetry, Tool, ToolOutput
from pydantic_ai.messages import ToolReturnPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.runtimes import Heard, Setup, openai_client
from benchmarks.runtimes.pydantic_ai import NO_LIMIT
from benchmarks.script import INSTRUCTIONS, lookup

Answer = dict[str, list[str]]
NO_ANSWER: Answer = {"text": [], "results": []}


class Streaming(OpenAIChatModel):
    """Streams, as the mock demands. A handler of events would make a durable step of each."""

    async def request(self, *request: Any) -> Any:
        async with self.request_stream(*request) as stream:
            async for _ in stream:
                pass
        return stream.get()


async def make_agent(
    setup: Setup, stack: AsyncExitStack, step: Callable[..., Any], **options: Any
) -> Agent[None, Any]:
    """The agent. `step` makes a tool durable."""
    provider = OpenAIProvider(openai_client=await openai_client(setup, stack))
    tools = [step(lookup)]
    if desk := setup.desk:

        async def respond(order: str) -> str:
            try:
                return await desk.respond(order)
            except ValueError as error:
                raise ModelRetry(str(error)) from error

        async def charge(order: str) -> str:
            return await desk.charge(order)

        async def refund(order: str) -> str:
            return await desk.refund(order)

        tools += [step(charge), Tool(step(refund), requires_approval=True)]
        options["output_type"] = [str, ToolOutput(respond, name="respond"), DeferredToolRequests]
    model = Streaming("mock", provider=provider)
    return Agent(model, name="support", instructions=INSTRUCTIONS, tools=tools, **options)


async def take_turn(
    agent: Any, conversation: Conversation, message: str | None
) -> tuple[Conversation, Answer]:
    """Send a message, or with none approve the calls that wait."""
    approvals = None
    if message is None:
        if not (waiting := conversation.deferred_tool_requests):
            return conversation, NO_ANSWER
        approvals = waiting.build_results(approve_all=True)
    result = await agent.run(
        message, conversation=conversation, deferred_tool_results=approvals, usage_limits=NO_LIMIT
    )
    parts = [part for each in result.new_messages() for part in each.parts]
    results = [part.tool_call_id for part in parts if isinstance(part, ToolReturnPart)]
    return result.conversation, {"text": [str(result.output)], "results": results}


def hear(answer: Answer, heard: Heard) -> None:
    heard.text += answer["text"]
    heard.results += answer["results"]
