"""A call that may have happened is not made again, by any agent in the session."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from turnlog.errors import SessionBusy, UnknownSession
from turnlog.runtime.call_leases import is_running
from turnlog.runtime.scope import Scope
from turnlog.runtime.subagent import Subagent
from turnlog.runtime.writer import writing
from turnlog.session.calls import twins_of
from turnlog.session.state import Call, State
from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Tool

_IN_THIS_TURN = "the same call was cut off, and may have happened"
_UNTIL_RESOLVED = (
    "the same call was cut off earlier and may have happened, so it is held until an operator "
    "resolves it. (If this tool only looks things up, its developer can mark it idempotent=True.)"
)


class Doubt(NamedTuple):
    """A call that may have happened, and what the model is told if it makes the same one."""

    name: str
    args: Any
    why: str


def may_be_held(tool: Tool | None) -> bool:
    """Whether to repeat a call of this tool could do harm."""
    return tool is not None and (not tool.idempotent or isinstance(tool, Subagent))


def held_back(doubts: Sequence[Doubt], tool: Tool, args: dict[str, Any]) -> str | None:
    """Why a call with these validated arguments may not run, if it may not."""
    for name, twin, why in doubts if may_be_held(tool) else ():
        with suppress(ToolError):
            if name == tool.name and twin is not None and tool.validate(twin) == args:
                return why
    return None


async def doubts_about(scope: Scope, names: Collection[str]) -> list[Doubt]:
    """The calls of these tools that were cut off anywhere in the scope's session.

    A sub-agent's are in its own log until it waits or ends, so those at work are looked into.
    """
    if not names:
        return []
    search = _Search(scope, names)
    await search.through(await _session_of(scope.root), None, set())
    return [doubt for doubt in search.found if doubt.name in names]


class _Search:
    def __init__(self, scope: Scope, names: Collection[str]) -> None:
        self.found: list[Doubt] = []
        self._root, self._names = scope.root, names
        self._live = scope.root.control.subagents
        self._lineage = {each.key.part for each in scope.lineage()}

    async def through(
        self, state: State, top: Call | None, resolved: set[str], part: str = ""
    ) -> None:
        """Search a log that lies under the session's call `top`, and those under it.

        The calls in `resolved` hold back only the sub-agent that has yet to be told of that.
        """
        calls = [
            call for call in (*state.turn.open_calls, *state.background.values()) if call.start
        ]
        at_work = [c for c in calls if c.child and (c.phase != "child" or c.unresolved is None)]
        known = {id for call in at_work for id in call.unresolved or ()}  # their logs know better
        self.found += _settled(state, known if part in self._lineage else known | resolved)
        for call in calls:
            name = call.request.name
            is_risky = name in self._names and call.start and call.start.hold
            if is_risky and not call.may_restart and await self._is_lost(call, top or call, part):
                twins = (call.request.args, call.ran_with)
                self.found += [Doubt(name, args, _IN_THIS_TURN) for args in twins]
        for call in at_work:
            await self._below(call.id, top or call, resolved | call.resolutions.keys())

    async def _below(self, id: str, top: Call, resolved: set[str]) -> None:
        if id in self._live:
            await self.through(self._live[id], top, resolved, id)
            return
        with suppress(UnknownSession):
            async with self._root.logs.reading(self._root.key.sibling(id)) as log:
                await self.through(self._live.get(id, log.state), top, resolved, id)

    async def _is_lost(self, call: Call, top: Call, part: str) -> bool:
        """Whether a crash has cut the call off, and no recovery has settled it yet."""
        if call.phase != "started":
            return call.phase == "orphaned"
        is_ours = top.id in self._live if self._root.control.link else not top.origin
        if is_ours:
            return bool(part) and part not in self._live
        if call.start and top.start and call.start.at < top.start.at:  # its recovery has begun
            return True
        return await self._has_no_worker(top)

    async def _has_no_worker(self, call: Call) -> bool:
        """A worker also lets go of its lease when it is done, so the log is asked afterwards."""
        logs, key, moves = self._root.logs, self._root.key, call.moves
        if not call.origin:
            with suppress(SessionBusy):
                async with writing(logs, key, wait=False) as writer:
                    return _is_still_at(writer.state.call(call.id), moves)
            return False
        if await is_running(logs, call.id):
            return False
        return _is_still_at((await _session_of(self._root)).call(call.id), moves)


def _is_still_at(call: Call | None, moves: int) -> bool:
    return call is not None and call.phase in ("started", "orphaned") and call.moves == moves


async def _session_of(root: Scope) -> State:
    return (await root.control.link.read()).state if root.control.link else root.state


def _settled(state: State, but: set[str]) -> Iterator[Doubt]:
    """The calls that ended `unknown` in a log, but for those with these ids."""
    cleared = []
    for call in state.unresolved.values():
        if call.id in but:
            cleared += twins_of(call)
        elif call.held:
            yield from (Doubt(*twin, _UNTIL_RESOLVED) for twin in twins_of(call))
    yield from (Doubt(*twin, _IN_THIS_TURN) for twin in state.turn.cut_off if twin not in cleared)
