"""AgentScope: an `Agent` for each session, whose state is loaded before a turn and saved after."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from typing import Any

from agentscope.agent import Agent, InjectionConfig
from agentscope.credential import OpenAICredential
from agentscope.event import (
    ConfirmResult,
    TextBlockDeltaEvent,
    ToolResultEndEvent,
    UserConfirmResultEvent,
)
from agentscope.message import AssistantMsg, UserMsg
from agentscope.middleware import MiddlewareBase
from agentscope.model import OpenAIChatModel
from agentscope.permission import PermissionBehavior, PermissionDecision
from agentscope.state import AgentState
from agentscope.tool import FunctionTool, Toolkit

from benchmarks.runtimes import Heard, Runtime, Setup, transport
from benchmarks.script import INSTRUCTIONS, lookup

ALLOW = PermissionDecision(behavior=PermissionBehavior.ALLOW, message="Allowed.")


class EndAfterRespond(MiddlewareBase):
    """There is no terminal tool, so this answers in the model's place once `respond` succeeded."""

    async def on_reasoning(
        self, agent: Agent, input_kwargs: dict[str, Any], next_handler: Callable[..., Any]
    ) -> AsyncIterator[Any]:
        last = agent.state.context[-1].content[-1]
        if last.type == "tool_result" and last.name == "respond" and last.state == "success":
            yield AssistantMsg(name=agent.name, content="Answered.")
            return
        async for event in next_handler(**input_kwargs):
            yield event


class Memory:
    def __init__(self) -> None:
        self.states: dict[str, AgentState] = {}

    async def load(self, session: str) -> AgentState | None:
        return self.states.get(session)

    async def save(self, state: AgentState, new: bool) -> None:
        self.states[state.session_id] = state


class Sqlite:
    """The storage of AgentScope's agent service, without the service around it."""

    async def open(self, path: str, stack: AsyncExitStack) -> "Sqlite":
        from agentscope.app.storage import AsyncSQLAlchemyStorage, SessionConfig

        storage = AsyncSQLAlchemyStorage(f"sqlite+aiosqlite:///{path}")
        self.storage = await stack.enter_async_context(storage)
        self.config = SessionConfig(workspace_id="none")
        return self

    async def load(self, session: str) -> AgentState | None:
        record = await self.storage.get_session("user", "agent", session)
        return record and record.state

    async def save(self, state: AgentState, new: bool) -> None:
        if new:
            await self.storage.upsert_session("user", "agent", self.config, state, state.session_id)
        else:
            await self.storage.update_session_state("user", "agent", state.session_id, state)


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    credential = OpenAICredential(api_key="none", base_url=setup.url)
    client = {"http_client": transport(setup, stack)}
    model = OpenAIChatModel(credential, "mock", client_kwargs=client)
    tools, middlewares = [FunctionTool(lookup, permission=ALLOW)], []
    if desk := setup.desk:
        tools += [FunctionTool(tool, permission=ALLOW) for tool in (desk.respond, desk.charge)]
        tools.append(FunctionTool(desk.refund))  # asks by default
        middlewares.append(EndAfterRespond())
    toolkit = Toolkit(tools=tools)
    no_hints = InjectionConfig(inject_runtime_state=False)
    store = await Sqlite().open(setup.database, stack) if setup.database else Memory()

    async def run(state: AgentState, given: Any, heard: Heard, new: bool = False) -> None:
        agent = Agent(
            "support", INSTRUCTIONS, model, toolkit, middlewares, state, injection_config=no_hints
        )
        async for event in agent.reply_stream(given):
            if isinstance(event, TextBlockDeltaEvent):
                heard.text.append(event.delta)
            elif isinstance(event, ToolResultEndEvent):
                heard.results.append(event.state)
        await store.save(agent.state, new)

    async def say(session: str, message: str, heard: Heard) -> None:
        state = await store.load(session)
        given = UserMsg("user", message)
        await run(state or AgentState(session_id=session), given, heard, new=state is None)

    async def approve(session: str, heard: Heard) -> None:
        state = await store.load(session)
        waiting = state.get_awaiting_tool_calls("support")
        results = [ConfirmResult(confirmed=True, tool_call=call) for call in waiting]
        answer = UserConfirmResultEvent(reply_id=state.reply_id, confirm_results=results)
        await run(state, answer, heard)

    return Runtime(say, approve)
