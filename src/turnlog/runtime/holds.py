"""A call that may have happened is not made again, by any agent in the session."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from turnlog.errors import SessionBusy, UnknownSession
from turnlog.log import inbox
from turnlog.log.cache import Folded
from turnlog.log.journal import Journal
from turnlog.log.lease import RETRY_SECONDS
from turnlog.runtime.call_leases import is_running
from turnlog.runtime.link import Link
from turnlog.runtime.scope import Scope
from turnlog.runtime.subagent import Subagent
from turnlog.runtime.writer import writing
from turnlog.session.calls import twins_of
from turnlog.session.commands import Report
from turnlog.session.entries import Settled
from turnlog.session.messages import ToolResult
from turnlog.session.state import Call, State
from turnlog.session.steps import CRASH, cut_off
from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Tool

_HELD = "the same call was cut off"
_IN_THIS_TURN = f"{_HELD}, and may have happened"
_UNTIL_RESOLVED = (
    f"{_HELD} earlier and may have happened, so it is held until an operator "
    "resolves it. (If this tool only looks things up, its developer can mark it idempotent=True.)"
)


class Attempt(NamedTuple):
    """A call that is about to begin, with its validated arguments."""

    id: str
    tool: Tool
    args: dict[str, Any]


LastCheck = Callable[[Attempt], Awaitable[str | None]]


def was_held_back(result: ToolResult) -> bool:
    """Whether this is the result of a call that a hold kept from running."""
    return result.status == "skipped" and (result.reason or "").startswith(_HELD)


async def held_back(scope: Scope, journal: Journal, attempts: Sequence[Attempt]) -> dict[str, str]:
    """By their ids, the attempts that would repeat a call that was cut off, and what to say."""
    risky = [a for a in attempts if not a.tool.idempotent or isinstance(a.tool, Subagent)]
    held = await journal.insist(partial(_search, scope, risky)) if risky else {}
    if logged_hold := scope.logs.logged_hold:
        held |= {each.id: why for each in risky if (why := logged_hold(each.id))}
    return held


def last_check(scope: Scope, journal: Journal) -> LastCheck:
    """For this step's calls: why one may not begin after all, once its middleware and gates end."""
    state, tools = scope.state, scope.toolbox.tools
    calls = state.turn.calls.values()
    delegating = (c.child or isinstance(tools.get(c.request.name), Subagent) for c in calls)
    has_company = bool(scope.parent or state.background) or any(delegating)

    async def check(attempt: Attempt) -> str | None:
        has_news = has_company or state.background or state.unresolved or state.turn.cut_off
        if scope.logs.logged_hold or not has_news:
            return None  # a replay's calls end at once, so it would hold more than the log did
        return (await held_back(scope, journal, [attempt])).get(attempt.id)

    return check


async def report_lost(journal: Journal) -> None:
    """Tell background sub-agents of the calls that a new writer finds cut off, before it recovers.

    They cannot tell its lease from that of the dead worker. No writer takes such a report.
    """
    state, log_id = journal.state, journal.log.log_id
    lost = [call for call in state.turn.open_calls if call.phase == "started"]
    if lost and any(call.child for call in state.background.values()):
        reports = (Report(log_id, c.id, c.epoch, c.moves, [cut_off(c, CRASH)]) for c in lost)
        await inbox.post(journal.store, journal.key, *reports)


async def _search(scope: Scope, attempts: Sequence[Attempt]) -> dict[str, str]:
    """While it asks about a twin that seems to run, that one may be settled. So it looks again."""
    held = await (first := _Search(scope, attempts)).run()
    if first.has_asked and len(held) < len(attempts):
        held |= await _Search(scope, attempts).run()
    return held


class _Search:
    """Looks for the attempts' twins wherever the session may have a call that was cut off.

    That is its log; its inbox, until the writer takes a report; and the logs of the sub-agents that
    are at work, until they wait or end.
    """

    has_asked = False
    _session: Folded

    def __init__(self, scope: Scope, attempts: Sequence[Attempt]) -> None:
        self._root, self._attempts = scope.root, attempts
        self._tools = {each.tool.name: each.tool for each in attempts}
        self._live = scope.root.control.subagents
        self._jobs = Link.to(scope.root.logs, scope.root.key).at_work
        self._lineage = {each.key.part for each in scope.lineage()}
        self._held: dict[str, str] = {}
        self._reported: dict[int, set[tuple[str, int]]] = {}

    async def run(self) -> dict[str, str]:
        self._session = await self._read_session()
        await self._through(self._session.state, None, set())
        return self._held

    async def _through(
        self, state: State, top: Call | None, resolved: set[str], part: str = ""
    ) -> None:
        """Search a log that lies under the session's call `top`, and those under it.

        The calls in `resolved` hold back only the sub-agent that has yet to be told of that.
        """
        calls = [call for call in state.calls if call.start and call.phase != "settled"]
        at_work = [c for c in calls if c.child and (c.phase != "child" or c.unresolved is None)]
        known = {id for call in at_work for id in call.unresolved or ()}  # their logs know better
        for name, args, why in _settled(
            state, known if part in self._lineage else known | resolved
        ):
            self._held = dict.fromkeys(self._repeats(name, args), why) | self._held
        namesakes = [call for call in calls if call.request.name in self._tools]
        for call in [each for each in namesakes if not self._runs_here(each, top or each, part)]:
            repeats = self._repeats(call.request.name, call.request.args, call.ran_with)
            if repeats and await self._is_cut_off(call, top or call, part):
                self._held = dict.fromkeys(repeats, _IN_THIS_TURN) | self._held
        for call in at_work:
            await self._below(call.id, top or call, resolved | call.resolutions.keys())

    async def _below(self, id: str, top: Call, resolved: set[str]) -> None:
        if id in self._live:
            await self._through(self._live[id], top, resolved, id)
            return
        with suppress(UnknownSession):
            async with self._root.logs.reading(self._root.key.sibling(id)) as log:
                await self._through(self._live.get(id, log.state), top, resolved, id)

    def _runs_here(self, call: Call, top: Call, part: str) -> bool:
        """Whether this process is still at work on a call, so that its arguments do not matter."""
        if call.origin:
            return self._jobs.get(call.id) == call.epoch
        return call.phase == "started" and self._is_ours(top) and (not part or part in self._live)

    def _is_ours(self, top: Call) -> bool:
        """Whether the session's call belongs to the run or the job that searches."""
        return top.id in self._live if self._root.control.link else not top.origin

    def _repeats(self, name: str, *twins: Any) -> list[str]:
        """The ids of the attempts that call this tool with any of these arguments."""
        valid = []
        for args in twins if name in self._tools else ():
            with suppress(ToolError):
                valid += [] if args is None else [self._tools[name].validate(args)]
        return [a.id for a in self._attempts if a.tool.name == name and a.args in valid]

    async def _is_cut_off(self, call: Call, top: Call, part: str) -> bool:
        """Whether a call that the log shows as open has been cut off."""
        if not (call.start and call.start.hold):
            return False
        if call.origin and await self._is_reported(call, inbox.fetched(self._session)):
            return True
        return not call.may_restart and await self._is_lost(call, top, part)

    async def _is_reported(self, call: Call, after: int) -> bool:
        """Whether the inbox says, past this place, that the call's outcome is unknown."""
        self.has_asked, move = True, (call.id, call.moves)
        if after not in self._reported:
            self._reported[after] = {
                (each.id, each.moves)
                for each in await inbox.posted(self._root.logs.store, self._root.key, after)
                if isinstance(each, Report) and isinstance(last := each.entries[-1], Settled)
                if last.result.status == "unknown"
            }
        return move in self._reported[after]

    async def _is_lost(self, call: Call, top: Call, part: str) -> bool:
        """Whether a crash has cut the call off, and no recovery has settled it yet."""
        if call.phase != "started":
            return call.phase == "orphaned"
        if self._is_ours(top):
            return bool(part) and part not in self._live
        has_restarted = call.start and top.start and call.start.at < top.start.at
        return bool(has_restarted) or top.phase == "orphaned" or await self._has_no_worker(top)

    async def _has_no_worker(self, call: Call) -> bool:
        """A worker also lets go of its lease when it is done, so the log is asked afterwards."""
        logs, key, moves = self._root.logs, self._root.key, call.moves
        self.has_asked = True
        if call.origin:
            is_free = not await is_running(logs, call.id)
            return is_free and _is_still_at((await self._read_session()).state.call(call.id), moves)
        with suppress(SessionBusy):
            async with writing(logs, key, wait=False) as writer:
                return _is_still_at(writer.state.call(call.id), moves)
        await asyncio.sleep(RETRY_SECONDS)  # for any other writer to let go, or to `report_lost`
        return await self._is_reported(call, 0)

    async def _read_session(self) -> Folded:
        root = self._root
        return await link.read() if (link := root.control.link) else Folded(root.log_id, root.state)


def _is_still_at(call: Call | None, moves: int) -> bool:
    return call is not None and call.phase in ("started", "orphaned") and call.moves == moves


def _settled(state: State, but: set[str]) -> Iterator[tuple[str, Any, str]]:
    """The calls that ended `unknown` in a log, but for these ids: name, arguments, what to say."""
    cleared = []
    for call in state.unresolved.values():
        if call.id in but:
            cleared += twins_of(call)
        elif call.held:
            yield from ((*twin, _UNTIL_RESOLVED) for twin in twins_of(call))
    yield from ((*twin, _IN_THIS_TURN) for twin in state.turn.cut_off if twin not in cleared)
