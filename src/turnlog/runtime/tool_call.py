"""One tool call: validate, `on_acting`, the gates, `started`, the body, and one true outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Literal

from turnlog.errors import LimitReached, TurnlogError
from turnlog.runtime.context import RunContext
from turnlog.runtime.gates import Closed, Gates
from turnlog.runtime.handoffs import Handoff
from turnlog.runtime.holds import Attempt, LastCheck
from turnlog.runtime.hooks import Layer
from turnlog.runtime.middleware import Ask, ToolUse
from turnlog.runtime.output_guard import OutputGuard
from turnlog.runtime.resumable import Question
from turnlog.runtime.scope import Scope
from turnlog.runtime.subagent import ChildWaits, Subagent
from turnlog.session.answers import Deny, Pending
from turnlog.session.entries import Entry, HeldWhen, Scheduled, Settled, Started, Waited
from turnlog.session.messages import Status, ToolResult, new_id
from turnlog.session.state import Call
from turnlog.session.steps import CRASH, closed, cut_off, settled
from turnlog.session.subagents import with_account
from turnlog.tools.arguments import decoded
from turnlog.tools.output import as_json, split_output
from turnlog.tools.signals import NotDone, OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import Tool, called

logger = logging.getLogger("turnlog")

BROKEN = "The arguments were incomplete or not a valid JSON object, so the tool did not run."
BLOCKED = "A guard blocked its question, so it went no further."
NOT_DONE = "It was cut off, and a check has found that it did not happen."
RECONCILE_SECONDS = 30.0

_FAILURES = (Exception, BaseExceptionGroup, SystemExit)


class ToolCallRunner:
    """Runs one call. What really happened is kept here, out of the middleware's reach.

    Attributes:
        returned: The very object that a terminal tool returned, in a tuple, if that is its output.
        task: The task that runs it in a turn.
        last_check: Asked after the middleware and gates. Set it unless the call has `started`.
    """

    returned: tuple[Any] | None = None
    task: asyncio.Task[Any] | None = None
    _outcome: Settled | Waited | None = None
    last_check: LastCheck
    _began = False  # `started` is staged
    _tool: Tool
    _gates: Gates
    _json: dict[str, Any]  # the arguments, as the log shows them
    _validated: dict[str, Any]

    def __init__(self, scope: Scope, call: Call) -> None:
        self.call, self._scope = call, scope
        self._ctx = RunContext(scope, call.request.id)

    def prepare(self) -> bool:
        """Check the call. Returns whether nothing has to be asked before its body runs."""
        try:
            self._validate()
        except _FAILURES as error:
            self._fail(error)
        if self._outcome:
            return False
        tool = self._tool
        is_asked = self._scope.hooks.acting or tool.gates or self.call.approvals
        return not (is_asked or tool.external or tool.background)

    @property
    def attempt(self) -> Attempt | None:
        """The call, once prepared, as a hold sees it, unless it is refused or has begun before."""
        is_new = not (self._outcome or self.call.start)
        return Attempt(self.call.id, self._tool, self._validated) if is_new else None

    def skip(self, why: str) -> None:
        """Keep the call from running."""
        self._settle("skipped", reason=why)

    @property
    def goes_to_background(self) -> bool:
        """Whether the call, once prepared, is to leave its turn."""
        return not self._outcome and self._tool.background and not self._scope.parent

    def started(self, changed_args: dict[str, Any] | None = None) -> Started:
        """The entry that must be committed before the body runs."""
        self._began, tool = True, self._tool
        id, idempotent, is_child = (
            self.call.request.id,
            bool(tool.idempotent),
            type(tool) is Subagent,
        )
        is_weighty = tool.gates or tool.reconcile or self.call.approvals
        hold: HeldWhen = None if idempotent else "always" if is_weighty else "unless_cancelled"
        return Started(id, idempotent, is_child, changed_args, hold, bool(tool.resumable))

    async def run(self) -> Settled | Waited | None:
        """The call's outcome. If the turn is halted meanwhile, as much as is known, or nothing."""
        try:
            if self._began:
                await self._layer(self._body)
            elif not self._outcome:
                hooks, call = self._scope.hooks.acting, self.call
                self._gates = Gates(call, self._tool)
                args = deepcopy(self._validated) if hooks else self._validated
                use = ToolUse(call.id, call.request.name, args, self._tool)
                use = use.replace(tool_approval=self._gates.tool_approval())
                with suppress(Suspend):  # the outcome is then its wait
                    await self._through(hooks, use)
            if self._scope.hooks.output:
                await self._layer(self._guard_answer)
            if self._ctx.timers and self._scope.parent and not _is_question(self._outcome):
                await self._hand_up_timers()
        except asyncio.CancelledError:
            self._withhold()  # a middleware may have been about to redact it
        return self._final()

    async def _hand_up_timers(self) -> None:
        """Store a sub-agent's timers in the session's own log, unless a run that crashed did."""
        root, id = self._scope.root, self.call.id
        timers = [
            timer.replace(call=id) if isinstance(timer, Scheduled) else timer
            for timer in self._ctx.timers
            if self.call.starts <= 1 or (id, timer.key) not in root.state.handed_up
        ]
        await asyncio.gather(*map(root.control.record, timers))
        self._ctx.timers.clear()

    def sequels(self, outcome: Settled | Waited) -> list[Entry]:
        """What is committed with the call's outcome: its timers, or the hand-off that it makes."""
        if isinstance(outcome, Settled) and outcome.result.status == "ok":
            if isinstance(self._tool, Handoff):
                return [self._tool.entry(self._scope)]
        elif _is_question(outcome):
            return []  # the body sets them again when it is entered again
        return [*self._ctx.timers]

    @property
    def has_child(self) -> bool:
        """Whether it has run a sub-agent, whose account is then part of the outcome."""
        return bool(self._ctx.child and self._ctx.child.state)

    def unstorable(self, error: Exception) -> Settled | Waited | None:
        """The outcome in place of one that the log cannot hold."""
        if isinstance(self._outcome, Waited):
            self._outcome = None
        self._fail(error)
        return self._final()

    def _final(self) -> Settled | Waited | None:
        outcome, call = self._outcome, self.call
        if outcome and call.phase == "orphaned":  # it began before the crash, whatever stops it now
            outcome = cut_off(call, CRASH)
        elif call.steps and call.cut_off_step and isinstance(outcome, Waited):
            outcome = cut_off(call, None)
        if self._ctx.child and isinstance(outcome, Settled) and (state := self._ctx.child.state):
            outcome = with_account(outcome, state)
        if call.terminal and self._began and self._tool.stream:
            self._scope.events.expect(call.id)
        return outcome

    # Before the body

    def _validate(self) -> None:
        call, name = self.call, self.call.request.name
        tool = self._scope.toolbox.tools.get(name)
        args = call.request.args if call.edited_args is None else deepcopy(call.edited_args)
        if tool is None:
            raise ToolError(f"There is no tool {name!r}.")
        if args is None:
            raise ToolError(BROKEN)
        self._tool, self._json, self._validated = tool, args, tool.validate(args)

    async def _through(self, layers: Sequence[Layer], use: ToolUse) -> ToolResult:
        """`next`, as a middleware has it: gives the result so far, or raises `Suspend`."""
        await self._layer(
            partial(self._enter, layers, use) if layers else partial(self._invoke, use)
        )
        if isinstance(self._outcome, Settled):
            return self._outcome.result
        raise Suspend

    async def _layer(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do part of the call. However that ends, short of a cancel, it leaves an outcome."""
        try:
            await work()
        except Suspend as signal:
            self._suspend(signal)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._fail(error)  # something that it awaited was cancelled, but the call was not
        except _FAILURES as error:
            self._fail(error)
        if self._outcome is None:
            self._outcome = cut_off(self.call, "a middleware stopped waiting for it")

    async def _enter(self, layers: Sequence[Layer], use: ToolUse) -> None:
        (hook, name, inherited), next = layers[0], partial(self._through, layers[1:])
        ctx = self._ctx.for_parents() if inherited else self._ctx
        use = use.replace(approval=self._gates.shown_to(name))
        verdict = await hook(ctx, use, next)
        if self._asks_in_vain(name, verdict) and not use.approval:
            use = use.replace(approval=self._gates.passing(name, verdict))
            verdict = await hook(ctx, use, next)
        if self._asks_in_vain(name, verdict):
            verdict = await next(use)
        if isinstance(verdict, Ask) and not (self._outcome or self._began):
            self._take_changes(use.args)
            self._wait_at(self._gates.closed(name, verdict))
        else:
            self._take_verdict(verdict)

    def _asks_in_vain(self, gate: str, verdict: object) -> bool:
        return isinstance(verdict, Ask) and self._gates.passing(gate, verdict) is not None

    async def _invoke(self, use: ToolUse) -> None:
        if self._outcome or self._began:
            return
        control = self._scope.control
        changed = use.args is not self._validated and self._take_changes(use.args)
        waived = use.tool_approval is not None
        gate = await self._gates.first_closed(self._ctx, self._validated, self._json, waived)
        held = await self.last_check(attempt) if (attempt := self.attempt) else None
        if self._outcome or self._began:  # `next` was called twice at once
            return
        if control.stop:
            self._outcome = closed(self.call, control.stop)
        elif held:
            self.skip(held)
        elif gate:
            self._wait_at(gate)
        elif why := self._tool.external:
            self._outcome = self._waited("external", Ask(why if isinstance(why, str) else None))
        else:
            await control.record(self.started(self._json if changed else None))
            await self._body()

    def _take_changes(self, args: dict[str, Any]) -> bool:
        """Adopt the arguments that a middleware changed. The rest stay as the model wrote them."""
        old = self._validated
        changes = {name: value for name, value in args.items() if old.get(name, ...) != value}
        if not changes and len(args) == len(old):
            return False
        kept = {
            name: value for name, value in self._json.items() if name in args or name not in old
        }
        self._json = kept | as_json(changes)
        self._validated = dict(self._tool.validate(self._json))
        for name, value in changes.items():  # JSON would mask a secret, or encode bytes
            if type(value) is type(self._validated.get(name)) and type(value) not in (dict, list):
                self._validated[name] = value
        return True

    # The body, and what becomes of its output

    async def _body(self) -> None:
        tool = self._tool
        if logged_result := self._scope.logs.logged_result:
            self._repeat(logged_result(self._ctx))
            return
        limit = None if tool.timeout is None else asyncio.timeout(tool.timeout)
        try:
            if limit is None:
                value = await tool.invoke(self._ctx, self._validated)
            else:
                async with limit:
                    value = await tool.invoke(self._ctx, self._validated)
        except OutcomeUnknown as error:
            await self._cut_off(str(error) or None)
        except _FAILURES as error:
            if isinstance(error, BaseExceptionGroup) and isinstance(error.exceptions[0], Suspend):
                raise error.exceptions[0] from None
            if limit and limit.expired():
                await self._cut_off(f"it timed out after {tool.timeout:g} s")
            elif self.call.cut_off_step:
                await self._cut_off(self._told(error))
            else:
                self._settle("error", output=self._told(error))
        else:
            self._set_output("ok", value, stored=True)
            self.returned = (value,) if tool.terminal else None

    def _repeat(self, logged: ToolResult) -> None:
        if logged.status == "unknown":
            self._outcome = cut_off(self.call, logged.reason)
            return
        is_answer = self._tool.terminal and logged.status == "ok" and not logged.withheld
        said = self._streamed() if self._tool.stream else logged.output
        self._settle(
            logged.status, output=logged.output, reason=logged.reason, media=logged.media,
            withheld=logged.withheld, answer=said if is_answer and type(said) is str else None,
        )  # fmt: skip

    async def _cut_off(self, reason: str | None) -> None:
        self._outcome = cut_off(self.call, reason)
        await self._reconcile(may_still_run=self._ctx.body_lingers)

    async def _reconcile(self, *, may_still_run: bool) -> None:
        """Have the tool find out what became of the call. If it cannot, the outcome stays."""
        tool = self._tool
        if tool.reconcile is None or self._scope.logs.logged_result:
            return
        try:
            async with asyncio.timeout(max(tool.timeout or 0, RECONCILE_SECONDS)):
                value = await called(tool.reconcile, self._ctx, self._validated)
            if isinstance(value, Exception):  # a missing `raise` must not pass for a success
                raise value
        except NotDone:
            if not may_still_run:
                self._ctx.timers.clear()
                self._settle("error", output=NOT_DONE)
        except (*_FAILURES, Suspend):
            logger.exception("Could not reconcile %s (%s)", tool.name, self.call.id)
        else:
            self._set_output("ok", value)

    def _take_verdict(self, verdict: object) -> None:
        """Take what a middleware returned, as far as that is true."""
        outcome, stop = self._outcome, self._scope.control.stop
        if isinstance(outcome, Waited) or (outcome is None and self._began):
            return
        if isinstance(verdict, Deny | Ask) and outcome:
            self._withhold()
        elif isinstance(verdict, Deny):
            self._settle("denied", reason=verdict.reason and str(verdict.reason))
        elif outcome is None and stop:
            self._outcome = closed(self.call, stop)
        elif outcome is None:
            raise TurnlogError(
                "on_acting returned without calling `next`. To keep a tool from running, return "
                "call.deny() or call.ask(), raise ToolError, or call ctx.stop()."
            )
        elif verdict is not None and verdict is not outcome.result:
            self.returned = None
            if outcome.result.status in ("ok", "error") and not outcome.result.withheld:
                self._set_output(outcome.result.status, verdict)

    def _set_output(self, status: Status, value: object, *, stored: bool = False) -> None:
        tool = self._tool
        try:
            value = tool.stored(value, self._json) if stored else value
            output, media = split_output(value.output if type(value) is ToolResult else value)
        except BaseException:
            self._settle(status, withheld=True)
            raise
        if type(value) is ToolResult:
            media += value.media
        said = None
        if tool.terminal and status == "ok":
            said = self._streamed() if tool.stream else output
        self._settle(status, output=output, media=media, answer=said if type(said) is str else None)

    def _streamed(self) -> str | None:
        text = (self._validated | self._json).get(self._tool.stream or "")
        return text if isinstance(text, str) else None

    async def _guard_answer(self) -> None:
        """Guard a tool's question, or what a terminal tool says that the model did not write."""
        outcome = self._outcome
        if isinstance(outcome, Waited) and outcome.kind == "input":
            self._outcome = cut_off(self.call, "a guard could not read its question")
            guard, [wait] = OutputGuard(self._ctx), outcome.pending
            wait = wait.replace(reason=await guard.text(wait.reason or ""))
            self._outcome = outcome.replace(pending=(wait,))
            if guard.blocked:
                self._settle("error", output=BLOCKED)
        elif isinstance(outcome, Settled):
            self._outcome = safe = await OutputGuard(self._ctx).answer(self.call, outcome)
            if safe.result.output is not outcome.result.output:
                self.returned = None

    # Other outcomes

    def _suspend(self, signal: Suspend) -> None:
        if isinstance(self._outcome, Settled):
            self._withhold()
        elif isinstance(signal, ChildWaits):
            self._outcome = Waited(self.call.id, "child", signal.pending, unresolved=signal.unknown)
        elif self._outcome is None:
            ask = Ask(signal.reason, None, signal.expires_in, signal.remind_after)
            if isinstance(signal, Question):
                waited = self._waited("input", ask.replace(role=signal.role), signal.schema)
                self._outcome = waited.replace(gate=signal.key)
            else:
                self._outcome = self._waited("external", ask)

    def _wait_at(self, gate: Closed) -> None:
        waited = self._waited("approval", gate.ask)
        self._outcome = waited.replace(gate=gate.gate, contract=self._tool.contract)

    def _waited(
        self,
        kind: Literal["approval", "external", "input"],
        ask: Ask,
        schema: dict[str, Any] | None = None,
    ) -> Waited:
        call, now = self.call, self._scope.control.now()
        limits = (ask.expires_in, self._tool.expires_in, *self._scope.wait_limits)
        remind_after = self._tool.remind_after if ask.remind_after is None else ask.remind_after
        wait = Pending(
            new_id("wait") if call.wait else call.id,
            call.request.name,
            decoded(self._json, self._tool.spec.parameters) if kind == "external" else self._json,
            kind,
            now,
            reason=None if ask.reason is None else str(ask.reason),
            expires_at=next((now + limit for limit in limits if limit is not None), None),
            role=ask.role,
            call_id=call.id,
            client=call.request.client,
            schema=schema,
            begun=call.start is not None,
            remind_at=None if remind_after is None else now + remind_after,
        )
        return Waited(call.id, kind, (wait,), self._streamed())

    def _fail(self, error: BaseException) -> None:
        """Something other than the tool's body failed: before it, around it or after it."""
        told = self._told(error)
        if self._outcome:
            self._withhold()
        elif self._began:
            self._outcome = cut_off(self.call, f"it was cut off by {type(error).__name__}")
        else:
            self._settle("error", output=told)

    def _told(self, error: BaseException) -> str:
        """What the model may know of an error. The rest goes to the log."""
        if isinstance(error, ToolError | LimitReached):
            return str(error)
        logger.error(
            "The call %s (%s) failed", self.call.request.name, self.call.id, exc_info=error
        )
        return f"The tool failed with {type(error).__name__}."

    def _withhold(self) -> None:
        if self._began and isinstance(self._outcome, Settled):
            status, self.returned = self._outcome.result.status, None
            if status in ("ok", "error"):
                self._settle(status, withheld=True)

    def _settle(self, status: Status, **fields: Any) -> None:
        self._outcome = settled(self.call, status, **fields)


def _is_question(outcome: Settled | Waited | None) -> bool:
    return isinstance(outcome, Waited) and outcome.kind == "input"
