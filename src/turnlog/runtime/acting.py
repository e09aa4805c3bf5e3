"""One tool call: validate, `on_acting`, approval, `started`, the body, and one true outcome."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from turnlog.errors import InvalidInput, TurnlogError
from turnlog.runtime.middleware import Ask, Hook, ToolUse
from turnlog.runtime.subagents import ChildWaits, Subagent, cut_off_calls, with_cut_off_calls
from turnlog.session.answers import Deny, Pending
from turnlog.session.entries import Settled, Started, Waited
from turnlog.session.messages import Status, ToolResult
from turnlog.session.state import Call
from turnlog.session.steps import CRASH, closed, settled
from turnlog.tools.output import as_json, split_output
from turnlog.tools.signals import OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import Tool, resolved

if TYPE_CHECKING:
    from turnlog.runtime.run import Run

logger = logging.getLogger("turnlog")

BROKEN = "The arguments were incomplete or not a valid JSON object, so the tool did not run."


class Acting:
    """Runs one call. What really happened is kept here, out of the middleware's reach."""

    def __init__(self, run: Run, call: Call) -> None:
        self._run, self._call = run, call
        self._ctx = run.ctx.for_call(call.id)
        self._outcome: Settled | Waited | None = None
        self._began = False
        self._json: dict[str, Any] = {}  # the arguments, as the log shows them
        self._validated: dict[str, Any] = {}

    async def run(self) -> None:
        try:
            use = self._use()
            if not self._outcome:
                await self._through(self._run.hooks.acting, use)
        except Suspend:
            pass
        except Exception as error:
            self._fail(error)
        except asyncio.CancelledError:
            self._withhold()  # a middleware may have been about to redact it
            if self._outcome:
                self._record(self._outcome)
            raise
        assert self._outcome
        self._record(self._outcome)

    def _use(self) -> ToolUse:
        call, name = self._call, self._call.request.name
        tool = self._run.toolbox.tools.get(name)
        args = call.request.args if call.edited_args is None else as_json(call.edited_args)
        if tool is None:
            raise ToolError(f"There is no tool {name!r}.")
        if args is None:
            raise ToolError(BROKEN)
        self._tool: Tool = tool
        self._json, self._validated = args, tool.validate(args)
        if (isinstance(tool, Subagent) or not tool.idempotent) and self._repeats_a_cut_off_call():
            self._settle("skipped", reason="the same call was cut off, and may have happened")
        shown = deepcopy(self._validated) if self._run.hooks.acting else self._validated
        return ToolUse(call.id, name, shown, tool, call.approval)

    def _repeats_a_cut_off_call(self) -> bool:
        for name, args in cut_off_calls(self._run):
            with suppress(ToolError):
                if name == self._tool.name and self._tool.validate(args) == self._validated:
                    return True
        return False

    async def _through(self, hooks: Sequence[Hook], use: ToolUse) -> ToolResult:
        """Every layer ends in the same way: with the result so far, or by raising `Suspend`."""
        try:
            if hooks:
                next = partial(self._through, hooks[1:])
                inherited = len(hooks) > self._run.hooks.own_acting
                verdict = await hooks[0](
                    self._ctx.for_parents() if inherited else self._ctx, use, next
                )
                if isinstance(verdict, Ask) and use.approval:
                    verdict = await next(use)
                self._heed(verdict)
            elif not self._outcome and not self._began:
                await self._invoke(use)
        except Suspend as signal:
            self._suspend(signal)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._fail(error)  # something that it awaited was cancelled, but the call was not
        except (Exception, BaseExceptionGroup, SystemExit) as error:
            self._fail(error)
        if self._outcome is None:
            self._settle("unknown", reason="a middleware stopped waiting for it")
        if isinstance(self._outcome, Settled):
            return self._outcome.result
        raise Suspend

    async def _invoke(self, use: ToolUse) -> None:
        run, tool = self._run, self._tool
        changed = use.args is not self._validated and self._take_changes(use.args)
        self._hold_to_approval()
        needed: Any = not use.approval and tool.approval
        if callable(needed):
            needed = await resolved(needed(self._ctx, self._validated))
        if run.supervisor.stop:
            self._outcome = closed(self._call, run.supervisor.stop)
        elif needed:
            self._wait("approval", needed if isinstance(needed, str) else None)
        elif tool.external:
            self._wait("external", None)
        else:
            child = isinstance(tool, Subagent)
            run.journal.stage(
                Started(use.id, bool(tool.idempotent), child, self._json if changed else None)
            )
            self._began = True
            await run.supervisor.committed()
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

    def _hold_to_approval(self) -> None:
        """An approver who saw a middleware's changes approved those, and no others."""
        call = self._call
        if call.approval and call.shown != call.request.args:
            approved = call.shown if call.edited_args is None else call.edited_args
            if self._json != approved:
                raise ToolError("The arguments changed after their approval, so it did not run.")

    async def _body(self) -> None:
        tool = self._tool
        limit = None if tool.timeout is None else asyncio.timeout(tool.timeout)
        try:
            if limit is None:
                value = await tool.invoke(self._ctx, self._validated)
            else:
                async with limit:
                    value = await tool.invoke(self._ctx, self._validated)
        except OutcomeUnknown as error:
            self._settle("unknown", reason=str(error) or None)
        except (Exception, BaseExceptionGroup, SystemExit) as error:
            if isinstance(error, BaseExceptionGroup) and isinstance(error.exceptions[0], Suspend):
                raise error.exceptions[0] from None
            if limit and limit.expired():
                self._settle("unknown", reason=f"it timed out after {tool.timeout:g} s")
            else:
                self._settle("error", output=self._told(error))
        else:
            self._settle("ok", withheld=True)  # until its output is known to be storable
            self._set_output(tool.stored(value, self._json))
            if tool.terminal:
                self._run.audience.returned = (self._call.id, value)

    def _heed(self, verdict: object) -> None:
        """Take what a middleware returned, as far as that is true."""
        outcome = self._outcome
        if isinstance(outcome, Waited) or (outcome is None and self._began):
            return
        if isinstance(verdict, Deny | Ask) and outcome:
            self._withhold()
        elif isinstance(verdict, Deny):
            self._settle("denied", reason=verdict.reason and str(verdict.reason))
        elif isinstance(verdict, Ask):
            self._wait("approval", verdict.reason)
        elif outcome is None and self._run.supervisor.stop:
            self._outcome = closed(self._call, self._run.supervisor.stop)
        elif outcome is None:
            raise TurnlogError(
                "on_acting returned without calling `next`. To keep a tool from running, return "
                "call.deny() or call.ask(), raise ToolError, or call ctx.stop()."
            )
        elif verdict is not None and verdict is not outcome.result:
            self._run.audience.returned = None
            if outcome.result.status in ("ok", "error") and not outcome.result.withheld:
                self._set_output(verdict)

    def _set_output(self, value: object) -> None:
        assert isinstance(self._outcome, Settled)
        result, tool = self._outcome.result, self._tool
        output, media = split_output(value.output if isinstance(value, ToolResult) else value)
        if isinstance(value, ToolResult):
            media += value.media
        answer = None
        if tool.terminal and result.status == "ok":
            said = self._streamed() if tool.stream else output
            answer = said if isinstance(said, str) else None
        self._settle(result.status, output=output, media=media, answer=answer)

    def _streamed(self) -> str | None:
        text = (self._validated | self._json).get(self._tool.stream or "")
        return text if isinstance(text, str) else None

    def _suspend(self, signal: Suspend) -> None:
        if isinstance(self._outcome, Settled):
            self._withhold()
        elif isinstance(signal, ChildWaits):
            self._outcome = Waited(self._call.id, "child", signal.pending)
        elif self._outcome is None:
            self._wait("external", signal.reason, signal.expires_in)

    def _wait(
        self, kind: Literal["approval", "external"], reason: object, seconds: float | None = None
    ) -> None:
        limits = (seconds, self._tool.expires_in, *self._run.wait_limits)
        now, call = time.time(), self._call
        deadline = next((now + limit for limit in limits if limit is not None), None)
        why = None if reason is None else str(reason)
        wait = Pending(call.id, call.request.name, self._json, kind, now, why, deadline)
        self._outcome = Waited(call.id, kind, (wait,), self._streamed())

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
        if isinstance(error, ToolError):
            return str(error)
        logger.error(
            "The call %s (%s) failed", self._call.request.name, self._call.id, exc_info=error
        )
        return f"The tool failed with {type(error).__name__}."

    def _withhold(self) -> None:
        if self._began and isinstance(self._outcome, Settled):
            status = self._outcome.result.status
            if status in ("ok", "error"):
                self._settle(status, withheld=True)

    def _settle(self, status: Status, **fields: Any) -> None:
        self._outcome = settled(self._call, status, **fields)

    def _record(self, outcome: Settled | Waited) -> None:
        run, call = self._run, self._call
        if call.result or run.journal.closed:  # it outlived a cancel, and was settled without it
            return
        if call.phase == "orphaned":  # it began before the crash, whatever keeps it from it now
            outcome = settled(call, "unknown", reason=CRASH)
        if self._ctx.child and isinstance(outcome, Settled):
            outcome = with_cut_off_calls(outcome, self._ctx.child)
        if run.audience.narrator and call.terminal and self._began and self._tool.stream:
            run.audience.narrator.expect(call.id)
        try:
            run.journal.stage(outcome)
        except (InvalidInput, RecursionError) as error:
            self._fail(error)
            run.journal.stage(self._outcome or outcome)
