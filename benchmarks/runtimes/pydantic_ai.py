"""Pydantic AI: one `Agent`, and a `Conversation` that is loaded before a turn and saved after."""

from contextlib import AsyncExitStack, closing
from typing import Any

from pydantic_ai import (
    Agent,
    AgentRunResultEvent,
    Conversation,
    DeferredToolRequests,
    FunctionToolResultEvent,
    ModelRetry,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    Tool,
    ToolOutput,
    UsageLimits,
)
from pydantic_ai.messages import repair_messages
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.runtimes import Heard, Runtime, Setup, openai_client
from benchmarks.script import INSTRUCTIONS, Desk, lookup

NO_LIMIT = UsageLimits(request_limit=None)  # the default of 50 is for a whole conversation


class Memory:
    """Cheaper than `InMemoryConversationStore`, which copies every message."""

    def __init__(self) -> None:
        self.conversations: dict[str, Conversation] = {}

    async def load(self, session: str) -> Conversation | None:
        return self.conversations.get(session)

    async def save(self, conversation: Conversation) -> None:
        self.conversations[conversation.conversation_id] = conversation


def sqlite_store(path: str, stack: AsyncExitStack) -> Any:
    import sqlite3

    from pydantic_ai_harness.conversation_store import SqliteConversationStore

    # Given a path instead, the store opens a connection for each operation, which costs more.
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA journal_mode=WAL")
    return SqliteConversationStore(connection=stack.enter_context(closing(db)))


def step_store(path: str) -> Any:
    from pydantic_ai_harness.step_persistence import SqliteStepStore

    return SqliteStepStore(database=f"{path}.steps")


def careful_agent(model: OpenAIChatModel, desk: Desk, steps: Any) -> Agent[None, Any]:
    from pydantic_ai_harness import StepPersistence

    async def respond(order: str) -> str:
        try:
            return await desk.respond(order)
        except ValueError as error:
            raise ModelRetry(str(error)) from error

    return Agent(
        model,
        instructions=INSTRUCTIONS,
        tools=[lookup, desk.charge, Tool(desk.refund, requires_approval=True)],
        output_type=[str, ToolOutput(respond, name="respond"), DeferredToolRequests],
        capabilities=[StepPersistence(store=steps, capture_frontier=True)],
    )


async def recover(conversation: Conversation, steps: Any) -> None:
    """If the latest run died in a tool, go on from its last snapshot."""
    from pydantic_ai_harness.step_persistence import continue_run

    for run in (await steps.list_runs(conversation_id=conversation.conversation_id))[-1:]:
        events = await steps.list_events(run_id=run.run_id)
        if events[-1].kind == "tool_call_started":
            messages = await continue_run(steps, run_id=run.run_id, include_interrupted=True)
            conversation.messages += repair_messages(messages)[len(conversation.messages) :]


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    provider = OpenAIProvider(openai_client=await openai_client(setup, stack))
    model = OpenAIChatModel("mock", provider=provider)
    store = sqlite_store(setup.database, stack) if setup.database else Memory()
    steps = setup.desk and step_store(setup.database)
    if setup.desk:
        agent = careful_agent(model, setup.desk, steps)
    else:
        agent = Agent(model, name="support", instructions=INSTRUCTIONS, tools=[lookup])

    async def run(heard: Heard, **given: Any) -> None:
        async with agent.run_stream_events(usage_limits=NO_LIMIT, **given) as events:
            async for event in events:
                match event:
                    case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                        heard.text.append(text)
                    case PartStartEvent(part=TextPart(content=text)):
                        heard.text.append(text)
                    case FunctionToolResultEvent():
                        heard.results.append(event.tool_call_id)
                    case AgentRunResultEvent(result=result):
                        await store.save(result.conversation)

    async def say(session: str, message: str, heard: Heard) -> None:
        conversation = await store.load(session) or Conversation(conversation_id=session)
        if steps:
            await recover(conversation, steps)
        await run(heard, user_prompt=message, conversation=conversation)

    async def approve(session: str, heard: Heard) -> None:
        conversation = await store.load(session)
        results = conversation.deferred_tool_requests.build_results(approve_all=True)
        await run(heard, conversation=conversation, deferred_tool_results=results)

    return Runtime(say, approve)
