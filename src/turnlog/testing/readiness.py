"""`check`: whether new code can finish all that the old code has left unfinished in a store."""

from collections.abc import AsyncIterator, Iterator, Sequence
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from turnlog.agent import Agent
from turnlog.errors import InvalidInput, UnknownSession, UnreadableLog
from turnlog.log.cache import Folded
from turnlog.log.logs import Logs
from turnlog.runtime import setup
from turnlog.runtime.config import AgentConfig, RunRequest
from turnlog.runtime.context import RunContext
from turnlog.runtime.equipment import open_tools, put_in_charge
from turnlog.runtime.recovery import owns
from turnlog.runtime.scope import Control, Scope
from turnlog.runtime.subagent import Subagent
from turnlog.session.answers import Pending
from turnlog.session.commands import UNNAMED
from turnlog.session.entries import TurnSetup
from turnlog.session.gates import has_changed
from turnlog.session.messages import Record
from turnlog.session.state import Call, State
from turnlog.sessions import Sessions
from turnlog.stores.protocol import Key, Query
from turnlog.streaming.dispatcher import EventDispatcher
from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Tool

_EVER = 1e12  # Unix seconds, by which every timer is due
_STRANGER = "Its agent had another name, or no name and other tools or middleware."


class Obstacle(Record, frozen=True, omit_defaults=False):
    """Something unfinished that the new code could not finish.

    Attributes:
        what: A call as its tool's name and its id, a timer, or a turn.
        why: What is in the way, as a sentence.
        blocks: False if it can be finished after all, by asking for an approval again.
    """

    user: str
    session: str
    what: str
    why: str
    blocks: bool = True


async def check(*agents: Agent[Any, Any], source: Sessions | None = None) -> list[Obstacle]:
    """Find what new code could not finish. It writes nothing, and runs no model or tool.

    Args:
        *agents: All that will work on the store after the deploy.
        source: The sessions to look at. By default those of the first agent.

    Returns:
        The obstacles, of which there are none if the deploy is safe.

    Raises:
        InvalidInput: No agent is given.
    """
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise InvalidInput("check takes one or more agents, and a store's Sessions as source=.")
    logs, configs = (source or agents[0])._logs, [agent._config for agent in agents]
    keys: dict[Key, None] = {}
    for query in Query(status="waiting"), Query(due=_EVER):
        keys |= {Key(info.user, info.session): None async for info in logs.scan(query)}
    found = []
    for key in keys:
        try:
            found += [each async for each in _Inspection(logs, key).obstacles(configs)]
        except UnknownSession:
            continue
        except UnreadableLog as error:
            found.append(Obstacle(key.user, key.session, "its log", str(error)))
    return found


class _Inspection:
    """Looks at one session as a run would, but without its lease."""

    def __init__(self, logs: Logs, key: Key) -> None:
        self._logs, self._key = logs, key

    async def obstacles(self, configs: Sequence[AgentConfig]) -> AsyncIterator[Obstacle]:
        log = await self._read(self._key)
        state, turn = log.state, log.state.turn
        config = max(configs, key=lambda each: (owns(each, turn), each.name == turn.agent))
        swept, answered = list(_for_a_sweep(state)), [_named(wait) for wait in state.pending]
        if turn.agent not in (config.name, "") and UNNAMED not in (config.name, turn.agent):
            for what in dict.fromkeys([*(what for what, _ in swept), *answered]):
                yield self._obstacle(
                    what, f"It belongs to the agent {turn.agent!r}, which is gone."
                )
            return
        for what, when in () if owns(config, turn) else swept:
            yield self._obstacle(what, f"No agent would take it up {when}. {_STRANGER}")
        async for obstacle in self._in_log(config, self._key, log, None):
            yield obstacle

    async def _in_log(
        self, config: AgentConfig, key: Key, log: Folded, caller: RunContext | None
    ) -> AsyncIterator[Obstacle]:
        for what, agent, stored, calls in _unfinished(log.state):
            what = f"the sub-agent {config.name}" if caller else what
            parent = caller.scope if caller else None
            scope = Scope(
                config, RunRequest(), key, self._logs, log, Control(log.state), EventDispatcher(),
                parent, caller,
            )  # fmt: skip
            if why := await _equipped(scope, agent, stored):
                yield self._obstacle(what, why)
                continue
            for call in calls:
                tool = scope.toolbox.tools.get(call.request.name)
                for why, blocks in _against(call, tool):
                    yield self._obstacle(_named(call), why, blocks)
                if call.child and isinstance(tool, Subagent):
                    child, ctx = key.sibling(call.id), RunContext(scope, call.id)
                    inner = self._in_log(tool.function(), child, await self._read(child), ctx)
                    async for obstacle in inner:
                        yield obstacle

    async def _read(self, key: Key) -> Folded:
        try:
            async with self._logs.reading(key) as log:
                state = deepcopy(replace(log.state, messages=[]))
                return Folded(log.log_id, replace(state, messages=log.state.messages.copy()))
        except UnknownSession:
            return Folded("")

    def _obstacle(self, what: str, why: str, blocks: bool = True) -> Obstacle:
        return Obstacle(self._key.user, self._key.session, what, why, blocks)


def _for_a_sweep(state: State) -> Iterator[tuple[str, str]]:
    """What no caller will come for, and when `recover` has to."""
    if state.turn.status == "running":
        yield f"turn {state.turn.number}", "if its worker dies"
    elif state.owes_turn:
        yield f"turn {state.turn.number + 1}", "now that it is due"
    for wait in state.pending:
        if wait.expires_at is not None or wait.remind_at is not None:
            yield _named(wait), "at its deadline"
    yield from ((_named(call), "if its worker dies") for call in state.running_in_background)
    yield from ((f"the timer {key!r}", "when it is due") for key in state.timers)


def _unfinished(state: State) -> Iterator[tuple[str, str | None, TurnSetup | None, list[Call]]]:
    """Each piece of work, with the agent in charge of it, its set-up and its open calls."""
    turn = state.turn
    if turn.status != "over":
        yield f"turn {turn.number}", state.speaker, turn.setup, turn.open_calls
    for call in state.background.values():
        assert call.origin
        yield _named(call), call.origin.agent, call.origin.setup, [call]
    if state.timers or state.backlog or state.woken:
        yield f"turn {turn.number + 1}", state.speaker, state.next_setup, []


async def _equipped(scope: Scope, agent: str | None, stored: TurnSetup | None) -> str | None:
    """Give the scope its tools, as a worker with no caller would; or say why that fails."""
    try:
        await put_in_charge(scope, agent)
        if stored:
            if lacking := setup.missing(scope.request, stored, scope.config.toolbox):
                return f"A worker would find that {setup.stop_for(lacking).detail}."
            scope.request = setup.restored(scope.request, stored, scope.config.toolbox)
        scope.lead.models.get(scope.request.model or scope.model)
        await open_tools(RunContext(scope))
    except Exception as error:
        return f"It cannot be set up: {type(error).__name__}: {error}"
    return None


def _named(each: Call | Pending) -> str:
    if isinstance(each, Pending):
        return f"{each.name} ({each.call_id})"
    return f"{each.request.name} ({each.id})"


def _against(call: Call, tool: Tool | None) -> Iterator[tuple[str, bool]]:
    """What keeps an open call from running as it was meant to, and whether for good."""
    if tool is None:
        yield "The agent has no such tool.", True
    elif call.child and not isinstance(tool, Subagent):
        yield "It is no longer a sub-agent.", True
    elif (call.steps or call.inputs or call.phase == "input") and not tool.takes_steps:
        yield "It has begun its steps, and the tool is no longer resumable.", True
    elif (args := call.request.args if call.edited_args is None else call.edited_args) is not None:
        try:
            tool.validate(deepcopy(args))
        except ToolError as error:
            yield f"The tool would refuse it. {error}", True
            return
        waits = [call.wait] if call.wait and call.phase == "approval" else []
        shown = [(each.wait, each.args) for each in call.approvals]
        shown += [(wait, wait.pending[0].args) for wait in waits]
        if any(has_changed(wait.contract, tool.contract, args) for wait, args in shown):
            yield "The tool has changed, so its approval will be asked for again.", False
