"""`check`: whether new code can finish all that the old code has left unfinished in a store."""

from collections.abc import AsyncIterator, Iterator, Sequence
from copy import deepcopy
from typing import Any

from turnlog.agent import Agent
from turnlog.errors import InvalidInput, UnknownSession, UnreadableLog
from turnlog.log.cache import Folded
from turnlog.log.logs import Logs
from turnlog.runtime import setup
from turnlog.runtime.config import AgentConfig, RunRequest
from turnlog.runtime.context import RunContext
from turnlog.runtime.scope import Control, Scope
from turnlog.runtime.subagent import Subagent
from turnlog.session.commands import UNNAMED
from turnlog.session.gates import has_changed
from turnlog.session.messages import Record
from turnlog.session.state import Call, Turn
from turnlog.sessions import Sessions
from turnlog.stores.protocol import Key, Query
from turnlog.streaming.dispatcher import EventDispatcher
from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Tool, resolved


class Obstacle(Record, frozen=True, omit_defaults=False):
    """Something unfinished that the new code could not finish.

    Attributes:
        what: A call as its tool's name and its id, or the turn.
        why: What is in the way, as a sentence.
        blocks: False if it can be finished after all, by asking for an approval again.
    """

    user: str
    session: str
    what: str
    why: str
    blocks: bool = True


async def check(*agents: Agent[Any, Any], source: Sessions | None = None) -> list[Obstacle]:
    """What these agents could not finish in a store. It writes nothing, and runs no model or tool.

    Args:
        agents: All that will work on the store after the deploy.
        source: The sessions to look at. By default those of the first agent.
    """
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise InvalidInput("check takes one or more agents, and a store's Sessions as source=.")
    logs, configs = (source or agents[0])._logs, [agent._config for agent in agents]
    keys: dict[Key, None] = {}
    for query in Query(status="running"), Query(status="waiting"):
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
        turn, what = log.state.turn, f"turn {log.state.turn.number}"
        if turn.status == "over":
            return
        config = max(configs, key=lambda each: (_sweeps(each, turn), each.name == turn.agent))
        if config.name != turn.agent and UNNAMED not in (config.name, turn.agent):
            yield self._obstacle(what, f"It is a turn of the agent {turn.agent!r}, which is gone.")
            return
        if (turn.status == "running" or log.state.deadline is not None) and not _sweeps(
            config, turn
        ):
            yield self._obstacle(what, _not_swept(turn))
        async for obstacle in self._in_log(config, self._key, log, None):
            yield obstacle

    async def _in_log(
        self, config: AgentConfig, key: Key, log: Folded, caller: RunContext | None
    ) -> AsyncIterator[Obstacle]:
        turn, request = log.state.turn, RunRequest()
        what = f"the sub-agent {config.name}" if caller else f"turn {turn.number}"
        if turn.setup:
            if lacking := setup.missing(request, turn.setup, config.toolbox):
                why = f"It was begun with more than the agent has: {setup.described(lacking)}."
                yield self._obstacle(what, why)
            request = setup.restored(request, turn.setup, config.toolbox)
        try:
            ctx = await self._context(config, key, log, caller)
            toolbox = await config.toolbox.opened(ctx, request.tools)
            _ = toolbox.specs, request.model and config.models.get(request.model)
        except Exception as error:
            yield self._obstacle(what, f"It cannot be set up: {type(error).__name__}: {error}")
            return
        for call in turn.open_calls:
            tool = toolbox.tools.get(call.request.name)
            for why, blocks in _against(call, tool):
                yield self._obstacle(f"{call.request.name} ({call.id})", why, blocks)
            if call.child and isinstance(tool, Subagent):
                child = key.sibling(call.id)
                inner = self._in_log(tool.function(), child, await self._read(child), ctx)
                async for obstacle in inner:
                    yield obstacle

    async def _read(self, key: Key) -> Folded:
        try:
            async with self._logs.reading(key) as log:
                return Folded(log.log_id, deepcopy(log.state))
        except UnknownSession:
            return Folded("")

    async def _context(
        self, config: AgentConfig, key: Key, log: Folded, caller: RunContext | None
    ) -> RunContext:
        parent, control = caller.scope if caller else None, Control(log.state)
        scope = Scope(
            config, RunRequest(), key, self._logs, log, control, EventDispatcher(), parent, caller
        )
        scope.deps = caller.deps if caller else None
        if config.deps and config.toolbox.sets:
            scope.deps = await resolved(config.deps(key.user, key.session))
        return RunContext(scope)

    def _obstacle(self, what: str, why: str, blocks: bool = True) -> Obstacle:
        return Obstacle(self._key.user, self._key.session, what, why, blocks)


def _against(call: Call, tool: Tool | None) -> Iterator[tuple[str, bool]]:
    """What keeps an open call from running as it was meant to, and whether for good."""
    if tool is None:
        yield "The agent has no such tool.", True
    elif call.child and not isinstance(tool, Subagent):
        yield "It is no longer a sub-agent.", True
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


def _sweeps(config: AgentConfig, turn: Turn) -> bool:
    """Whether this agent's `recover` would take the turn."""
    is_alike = (
        None in (config.fingerprint, turn.fingerprint) or config.fingerprint == turn.fingerprint
    )
    return config.name == turn.agent and is_alike


def _not_swept(turn: Turn) -> str:
    when = "if its worker dies" if turn.status == "running" else "at its deadline"
    return (
        f"No agent would recover it {when}. It was begun by one with another name, or with no "
        "name and other tools or middleware."
    )
