"""Finding out what became of a call that was cut off, without ever running it again."""

import logging
from collections.abc import Awaitable, Callable
from copy import copy, deepcopy
from typing import Any

from turnlog.log.logs import read_known
from turnlog.runtime.call_leases import is_running
from turnlog.runtime.config import RunRequest
from turnlog.runtime.context import RunContext
from turnlog.runtime.equipment import put_in_charge
from turnlog.runtime.gates import OpenGates
from turnlog.runtime.handoffs import member_of
from turnlog.runtime.middleware import ToolUse
from turnlog.runtime.scope import Control, Scope
from turnlog.runtime.subagent import tool_at
from turnlog.runtime.tool_call import NOT_DONE, ToolCallRunner
from turnlog.session.admission import Admission
from turnlog.session.answers import Unresolved
from turnlog.session.background import resolution
from turnlog.session.entries import Resolved, Settled, Waited
from turnlog.session.messages import ToolCall
from turnlog.session.prompts import stays_with_original
from turnlog.session.state import Call
from turnlog.session.text import to_json
from turnlog.session.timers import planned_by
from turnlog.streaming.dispatcher import EventDispatcher
from turnlog.tools.signals import OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import Tool, resolved

logger = logging.getLogger("turnlog")


class Finder(ToolCallRunner):
    """Learns a call's outcome some other way, and has `on_acting` treat it as any output.

    Attributes:
        happened: False once `reconcile` has said that it did not.
    """

    happened = True
    _found: Settled | None = None

    def __init__(self, scope: Scope, call: Call, tool: Tool) -> None:
        super().__init__(scope, call)
        self._tool, self._gates = tool, OpenGates(call, tool)
        self._json = deepcopy(call.ran_with)
        self._ctx.plans = False

    async def by_reconcile(self, *, may_still_run: bool) -> Settled | None:
        """What the tool's `reconcile` says, if it says anything."""
        if not (self._tool.reconcile and self._is_valid()):
            return None
        await self._layer(lambda: self._reconcile(may_still_run=may_still_run))
        outcome = self._outcome
        if isinstance(outcome, Settled) and outcome.result.output is NOT_DONE:
            self.happened = False
            return outcome.replace(late=True)
        if found := await self._passed_on():
            await self._set_timers()
        return found

    async def _set_timers(self) -> None:
        """Those that the body had planned, and those of `reconcile`, go with the result."""
        root, timers = self._scope.root, self._ctx.timers
        own = {timer.key for timer in timers}
        timers[:0] = [plan for plan in planned_by(root.state, self.call.id) if plan.key not in own]
        if self._scope.parent:
            await self._hand_up_timers()
        for timer in timers:
            root.control.add(timer)

    async def by_waiting(self, body: Callable[[], Awaitable[Any]]) -> Settled | None:
        """How the body ends, whose thread has outlived its call."""
        self._is_valid()
        try:
            if isinstance(value := await resolved(await body()), Exception | Suspend):
                raise value
        except (OutcomeUnknown, Suspend):
            return None
        except Exception as error:
            self._settle("error", output=self._told(error))
        else:
            self._began = True
            await self._layer(lambda: self._keep(value))
        return await self._passed_on()

    def _is_valid(self) -> bool:
        try:
            self._validated = self._tool.validate(self._json)
        except ToolError:
            self._validated = self._json
            return False
        return True

    async def _keep(self, value: object) -> None:
        self._set_output("ok", value)

    async def _passed_on(self) -> Settled | None:
        found = self._outcome
        if not (isinstance(found, Settled) and found.result.status in ("ok", "error")):
            return None
        self._found, self._outcome, self._began = found, None, False
        use = ToolUse(self.call.id, self._tool.name, deepcopy(self._validated), self._tool)
        try:
            await self._through(self._scope.hooks.acting, use)
            await self._layer(self._guard_answer)
        except Suspend:
            pass
        if not self._began:  # a middleware kept it from passing, but what happened stands
            self._settle(found.result.status, withheld=True)
        assert isinstance(self._outcome, Settled)
        return self._outcome.replace(late=True)

    async def _invoke(self, use: ToolUse) -> None:
        if not self._began:
            self._outcome, self._began = self._found, True


async def reconcile_orphans(scope: Scope, admission: Admission) -> dict[str, Settled]:
    """Results for the turn's calls that a crash has cut off, as far as their tools can tell."""
    found: dict[str, Settled] = {}
    turn, goes_on = scope.state.turn, admission.action == "resume" and not admission.said
    had_own_deps = turn.setup is not None and "deps=" in turn.setup.unstored
    if had_own_deps != (scope.request.deps is not None):
        return found
    for call in turn.open_calls:
        tool = scope.toolbox.tools.get(call.request.name)
        is_lost = call.phase in ("started", "orphaned") and not (goes_on and call.may_restart)
        if tool and tool.reconcile and is_lost:
            may_still_run = await is_running(scope.logs, call.id)
            if entry := await Finder(scope, call, tool).by_reconcile(may_still_run=may_still_run):
                found[call.id] = entry
    return found


async def reconcile_later(scope: Scope, unknown: Unresolved) -> Resolved | None:
    """What became of a call that is already settled `unknown`, if its tool can tell now."""
    is_own = unknown.agent == scope.speaker
    toolbox = scope.toolbox if is_own else member_of(scope.lead, unknown.agent).toolbox
    tool = tool_at(toolbox, unknown.path, unknown.name)
    if not (tool and tool.reconcile) or unknown.own_deps != (scope.request.deps is not None):
        return None
    try:
        scope = await _scope_of(scope, unknown)
    except Exception:
        logger.exception("Could not reconcile %s (%s)", unknown.name, unknown.id)
        return None
    call = Call(ToolCall(unknown.id, unknown.name, to_json(unknown.args).decode()))
    finder = Finder(scope, call, tool)
    # A fork cannot tell whether the call still runs in its original.
    may_still_run = stays_with_original(unknown.reason) or await is_running(scope.logs, call.id)
    found = await finder.by_reconcile(may_still_run=may_still_run)
    return resolution(found, "reconcile", happened=finder.happened) if found else None


async def _scope_of(scope: Scope, unknown: Unresolved) -> Scope:
    """A scope with the deps, state and middleware of the agent that made the call."""
    if unknown.agent != scope.speaker:
        await put_in_charge(scope := copy(scope), unknown.agent)
    for name in unknown.path:
        holder = next(
            entry.id
            for entry in await read_known(scope.logs.store, scope.key)
            if isinstance(entry, Settled | Waited)
            if any(inner.id == unknown.id for inner in entry.unresolved or ())
        )
        log = await scope.logs.private_copy(key := scope.key.sibling(holder))
        scope = Scope(
            scope.toolbox.tools[name].function(), RunRequest(), key, scope.logs, log,
            Control(log.state), EventDispatcher(), scope, RunContext(scope, holder),
        )  # fmt: skip
        await put_in_charge(scope, None)
    return scope
