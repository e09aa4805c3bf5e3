"""The OpenAI Agents SDK: `Runner.run_streamed`, with a `SQLiteSession` or a list of items."""

from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

from agents import (
    Agent,
    FunctionToolResult,
    OpenAIChatCompletionsModel,
    Runner,
    RunResultStreaming,
    RunState,
    SQLiteSession,
    ToolsToFinalOutputResult,
    function_tool,
    set_tracing_disabled,
)

from benchmarks.runtimes import Heard, Runtime, Setup, openai_client
from benchmarks.script import INSTRUCTIONS, lookup

FAILED = "The answer could not be sent."


def end_after_respond(_: object, results: list[FunctionToolResult]) -> ToolsToFinalOutputResult:
    """Unlike `StopAtTools`, this looks at whether the tool succeeded."""
    outputs = [r.output for r in results if r.tool.name == "respond" and r.output != FAILED]
    return ToolsToFinalOutputResult(bool(outputs), outputs[0] if outputs else None)


async def listen(result: RunResultStreaming, heard: Heard) -> RunResultStreaming:
    async for event in result.stream_events():
        if event.type == "raw_response_event":
            if event.data.type == "response.output_text.delta":
                heard.text.append(event.data.delta)
        elif event.type == "run_item_stream_event" and event.name == "tool_output":
            heard.results.append(str(event.item.output))
    return result


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("mock", await openai_client(setup, stack))
    agent = Agent("support", instructions=INSTRUCTIONS, model=model, tools=[function_tool(lookup)])
    if desk := setup.desk:
        agent.tool_use_behavior = end_after_respond
        agent.tools += [
            function_tool(desk.respond, failure_error_function=lambda *_: FAILED),
            function_tool(desk.refund, needs_approval=True),
            function_tool(desk.charge),
        ]
    histories: dict[str, list[Any]] = {}
    paused = Path(f"{setup.database}.paused")

    async def say_in_memory(session: str, message: str, heard: Heard) -> None:
        items = [*histories.get(session, ()), {"role": "user", "content": message}]
        histories[session] = (
            await listen(Runner.run_streamed(agent, items), heard)
        ).to_input_list()

    async def run(session: str, given: str | RunState, heard: Heard) -> None:
        with closing(SQLiteSession(session, setup.database)) as stored:
            result = await listen(Runner.run_streamed(agent, given, session=stored), heard)
        if result.interruptions:
            paused.write_text(result.to_state().to_string())

    async def approve(session: str, heard: Heard) -> None:
        state = await RunState.from_string(agent, paused.read_text())
        for interruption in state.get_interruptions():
            state.approve(interruption)
        await run(session, state, heard)

    if setup.database:
        # While one connection stays open, closing a session does not checkpoint the file.
        keeper = stack.enter_context(closing(SQLiteSession("keeper", setup.database)))
        await keeper.get_items()
    return Runtime(run if setup.database else say_in_memory, approve)
