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
from turnlog.runtime.guards import OutputGuard
from turnlog.runtime.hooks import Layer
from turnlog.runtime.middleware import Ask, ToolUse
from turnlog.runtime.scope import Scope
from turnlog.runtime.subagent import ChildWaits, Subagent
from turnlog.session.answers import Deny, Pending
from turnlog.session.entries import Settled, Started, Waited
from turnlog.session.messages import Status, ToolResult, new_id
from turnlog.session.state import Call
from turnlog.session.steps import CRASH, closed, settled
from turnlog.session.subagents import with_account
from turnlog.tools.arguments import decoded
from turnlog.tools.output import as_json, split_output
from turnlog.tools.signals import OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import Tool

logger = logging.getLogger("turnlog")

BROKEN = "The arguments were incomplete or not a valid JSON object, so the tool did not run."

_FAILURES = (Exception, BaseExceptionGroup, SystemExit)


class ToolCallRunner:
    """Runs one call. What really happened is kept here, out of the middleware's reach.

    Attributes:
        returned: The very object that a terminal tool returned, in a tuple, if that is its output.
    """

    returned: tuple[Any] | None = None
    _outcome: Settled | Waited | None = None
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
        return not (self._scope.hooks.acting or tool.gates or tool.external or self.call.approvals)

    def started(self, changed_args: dict[str, Any] | None = None) -> Started:
        """The entry that must be committed before the body runs."""
        self._began, tool = True, self._tool
        is_child = type(tool) is Subagent
        return Started(self.call.request.id, bool(tool.idempotent), is_child, changed_args)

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
                await self._through(hooks, use.replace(tool_approval=self._gates.tool_approval()))
            if self._scope.hooks.output:
                await self._layer(self._guard_answer)
        except Suspend:
            pass
        except asyncio.CancelledError:
            self._withhold()  # a middleware may have been about to redact it
        return self._final()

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
            outcome = settled(call, "unknown", reason=CRASH)
        if self._ctx.child and isinstance(outcome, Settled) and (state := self._ctx.child.state):
            outcome = with_account(outcome, state.turn)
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
        may_have_twin = self._scope.parent or self._scope.state.turn.cut_off
        if may_have_twin and self._repeats_a_cut_off_call():
            self._settle("skipped", reason="the same call was cut off, and may have happened")

    def _repeats_a_cut_off_call(self) -> bool:
        tool = self._tool
        if tool.idempotent and not isinstance(tool, Subagent):
            return False
        for name, args in (each for s in self._scope.lineage() for each in s.state.turn.cut_off):
            with suppress(ToolError):
                if name == tool.name and tool.validate(args) == self._validated:
                    return True
        return False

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
            self._settle("unknown", reason="a middleware stopped waiting for it")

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
        if self._outcome or self._began:  # `next` was called twice at once
            return
        if control.stop:
            self._outcome = closed(self.call, control.stop)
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
        if logged_result := self._scope.logged_result:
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
            self._settle("unknown", reason=str(error) or None)
        except _FAILURES as error:
            if isinstance(error, BaseExceptionGroup) and isinstance(error.exceptions[0], Suspend):
                raise error.exceptions[0] from None
            if limit and limit.expired():
                self._settle("unknown", reason=f"it timed out after {tool.timeout:g} s")
            else:
                self._settle("error", output=self._told(error))
        else:
            self._set_output("ok", value, stored=True)
            self.returned = (value,) if tool.terminal else None

    def _repeat(self, logged: ToolResult) -> None:
        is_answer = self._tool.terminal and logged.status == "ok" and not logged.withheld
        said = self._streamed() if self._tool.stream else logged.output
        self._settle(
            logged.status, output=logged.output, reason=logged.reason, media=logged.media,
            withheld=logged.withheld, answer=said if is_answer and type(said) is str else None,
        )  # fmt: skip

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
        """Guard what a terminal tool says, unless the model wrote it: that has been guarded."""
        outcome = self._outcome
        if not (isinstance(outcome, Settled) and (said := outcome.result.answer)):
            return
        if said not in (self.call.request.args or {}).values():
            safe = await OutputGuard(self._ctx).text(said)
            result = outcome.result.replace(answer=safe or None)
            if safe != said and result.output == said:
                result, self.returned = result.replace(output=safe), None
            self._outcome = outcome.replace(result=result)

    # Other outcomes

    def _suspend(self, signal: Suspend) -> None:
        if isinstance(self._outcome, Settled):
            self._withhold()
        elif isinstance(signal, ChildWaits):
            self._outcome = Waited(self.call.id, "child", signal.pending)
        elif self._outcome is None:
            self._outcome = self._waited("external", Ask(signal.reason, None, signal.expires_in))

    def _wait_at(self, gate: Closed) -> None:
        waited = self._waited("approval", gate.ask)
        self._outcome = waited.replace(gate=gate.gate, contract=self._tool.contract)

    def _waited(self, kind: Literal["approval", "external"], ask: Ask) -> Waited:
        call, now = self.call, self._scope.control.now()
        limits = (ask.expires_in, self._tool.expires_in, *self._scope.wait_limits)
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
        )
        return Waited(call.id, kind, (wait,), self._streamed())

    def _fail(self, error: BaseException) -> None:
        """Something other than the tool's body failed: before it, around it or after it."""
        told = self._told(error)
        if self._outcome:
            self._withhold()
        elif self._began:
            self._settle("unknown", reason=f"it was cut off by {type(error).__name__}")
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
