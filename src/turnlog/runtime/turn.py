"""One run of a turn: take the lease, admit the inputs, run the loop, and end the turn."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

from turnlog.errors import (
    Conflict,
    LimitReached,
    ModelError,
    StoreError,
    TurnlogError,
    UnknownSession,
)
from turnlog.log import inbox
from turnlog.log.lease import calling_owner
from turnlog.log.logs import Logs
from turnlog.loops import finish_before_exit
from turnlog.runtime.agent_middleware import AgentMiddlewareRunner
from turnlog.runtime.config import AgentConfig, RunRequest
from turnlog.runtime.context import RunContext
from turnlog.runtime.equipment import put_back_in_charge, put_in_charge
from turnlog.runtime.holds import report_lost
from turnlog.runtime.hooks import Hook
from turnlog.runtime.input_guards import Blocked, guard_inputs, screen
from turnlog.runtime.intake import is_withdrawn, take_in
from turnlog.runtime.jobs import Jobs
from turnlog.runtime.lingering import linger
from turnlog.runtime.loop import Loop
from turnlog.runtime.middleware import Inputs
from turnlog.runtime.model_step import is_refusal
from turnlog.runtime.output_guard import OutputGuard
from turnlog.runtime.pacing import wait_in_line
from turnlog.runtime.queueing import open_or_queue
from turnlog.runtime.scope import ChildRun, Control, Scope
from turnlog.runtime.supervisor import Supervisor
from turnlog.runtime.writer import Writer
from turnlog.session import entries as e
from turnlog.session import events as ev
from turnlog.session import steps
from turnlog.session.admission import Admission
from turnlog.session.labels import LabelScope
from turnlog.session.messages import Message, Usage, new_id
from turnlog.session.result import Reason, Result
from turnlog.session.sources import still_cited
from turnlog.session.state import State
from turnlog.session.text import valid_text
from turnlog.session.usage import cut_off_request
from turnlog.stores.protocol import Key
from turnlog.streaming.deltas import Emit
from turnlog.streaming.dispatcher import EventDispatcher
from turnlog.tools.context import Context
from turnlog.tools.tool import Tool

logger = logging.getLogger("turnlog")

# `opening` until the inputs are staged. Then `running`, or `answered` if the log already says how
# the run ends and nothing has to run. `closing` once the lease is being given up.
Phase = Literal["opening", "running", "answered", "closing"]

_DELETED: Result[Any] = Result("cancelled", 0, "the session is deleted")
_WITHDRAWN: Result[Any] = Result("cancelled", 0, "the message was withdrawn")


class TurnRunner:
    """One run of a turn, in a task of its own that begins at once.

    Attributes:
        task: Cancelling it is a crash; `cancel` ends the turn in good order.
        outcome: The result or the error, for the caller. In an outage of the store it fails
            early, while the task goes on trying to store what its tools have done.
        accepted: Called once the inputs are committed.
        turn: The number of the turn that the inputs belong to, once they are accepted.
        result: How the turn ended, once that is committed, even if the outcome is an error.
        is_news: Whether a turn has ended in this run. If not, `result` is one that the log held.
        owes_turn: Whether it left the session with messages that still need a turn.
    """

    phase: Phase = "opening"
    accepted: Callable[[], object] | None = None
    turn = 0
    is_news = False
    owes_turn = False
    result: Result[Any] | None = None
    _ending: steps.Finish | Exception | ev.TurnFinished[Any] | None = None
    _on_finish: Sequence[Hook] = ()  # set once there is a context to call them with
    _is_cancelled = False  # before its inputs were stored
    _told = -1  # the `seq` of the latest durable event that the reader has had

    def __init__(
        self,
        config: AgentConfig,
        logs: Logs,
        key: Key,
        request: RunRequest,
        emit: Emit | None = None,
        writer: Writer | Callable[[], Awaitable[Writer]] | None = None,
        caller: RunContext | None = None,
    ) -> None:
        self.key, self._config, self._logs = key, config, logs
        self._request, self._caller = request, caller
        loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[Result[Any]] = loop.create_future()
        if request.due and config.readers:
            emit = config.readers[-1](key, self.outcome)
        self.events = EventDispatcher(emit)
        self._stranded: asyncio.Future[None] = loop.create_future()
        self.task = loop.create_task(self._main(writer))
        self.task.add_done_callback(self._finished)
        if not caller:
            config.tasks.add(self.task, self._stranded)

    @property
    def tools(self) -> dict[str, Tool]:
        """The run's tools by name, once its inputs are in."""
        return self._scope.toolbox.tools

    def cancel(self, stop: e.Stopped | None = None) -> None:
        """End the turn as `cancelled`. If the inputs are not in yet, nothing is stored."""
        if self.phase == "running":
            self._supervisor.halt(stop or e.Stopped("cancelled"))
        elif self.phase != "closing":
            self.task.cancel()

    async def cancelled(self, stop: e.Stopped | None = None) -> None:
        """Cancel, and wait until that is stored, or the store is found to be away."""
        self.cancel(stop)
        self.unattended()
        await asyncio.wait([self.task, self._stranded], return_when=asyncio.FIRST_COMPLETED)

    def unattended(self) -> None:
        """Nobody will ask for the outcome, so log a failure."""

        def report(outcome: asyncio.Future[Result[Any]]) -> None:
            error = None if outcome.cancelled() else outcome.exception()
            if error and not isinstance(error, UnknownSession):  # a deleted session is owed nothing
                self._log_failure(error)

        self.outcome.add_done_callback(report)

    # From the lease to its release

    async def _main(self, writer: Writer | Callable[[], Awaitable[Writer]] | None) -> None:
        try:
            if not (writer or self._caller):
                await wait_in_line()
            if self._request.queues:
                writer = await open_or_queue(
                    self._config, self._logs, self.key, self._request, self._queued
                )
            if not isinstance(writer, Writer):
                writer = await (writer() if writer else Writer.open(self._logs, self.key))
            self._writer, self._supervisor = writer, Supervisor(writer)
            calling_owner.set(writer.journal.lease.owner)
            writer.journal.lease.run = self._request.name
            if self._request.inputs and not self._caller:
                writer.journal.lease.on_cancel = self._cancel_opening
            known_end = writer.state.turn.result
            try:
                await self._open()
                result = await self._through_middleware()
            finally:
                self.phase = "closing"
                self.is_news = writer.state.turn.result is not known_end
                self.owes_turn = writer.state.owes_turn
                self._supervisor.end()
                self.events.close()
                self._call(self._on_finish)
                await writer.close()
                if (self._supervisor.unbooked or writer.journal.staged) and not self.key.part:
                    await self._supervisor.book_unstored(self._request.labels)
        except Exception as error:
            if isinstance(error, Blocked) and self._request.queues and self.phase == "opening":
                blocked: Result[Any] = Result("stopped", 0, error.reason, session=self.key.session)
                self.events.emit(self._unstored(blocked))
                self.outcome.set_result(blocked)
            elif self.outcome.done():
                self._log_failure(error)
            else:
                self.outcome.set_exception(error)
        else:
            if not self.outcome.done():
                self.outcome.set_result(result)

    def _cancel_opening(self, scope: LabelScope | None) -> bool:
        """The inputs are still guarded and stored, and the turn ends before its first step."""
        is_reached = scope is None or scope.admits(self._writer.journal.labels, self.key.user)
        if is_opening := is_reached and not self.turn and self.phase in ("opening", "running"):
            self._is_cancelled = True
        return is_opening

    def _queued(self, messages: list[Message], turn: int) -> None:
        for message in messages:
            self.events.emit(ev.QueuedEvent(0, time.time(), *self.key[:2], message))
        self._accept(turn)

    async def _open(self) -> None:
        writer, journal, caller = self._writer, self._writer.journal, self._caller
        self._scope = scope = Scope(
            self._config, self._request, self.key, self._logs, journal.log, self._supervisor,
            self.events, caller.scope if caller else None, caller,
        )  # fmt: skip
        scope.spawn, scope.screen, scope.linger = _spawn, screen, linger
        if self.events.deltas:
            journal.listeners.append(self._tell)
        rewind = self._request.rewind
        if rewind and self._config.hands_off and self._request.key not in scope.state.keys:
            await put_back_in_charge(scope, rewind)
        else:
            await put_in_charge(scope, scope.state.speaker)
        self._ctx, self._on_finish = RunContext(scope), scope.hooks.finish
        self._jobs = partial(Jobs, writer, self._supervisor, scope, follow_up)
        self._loop = Loop(writer, self._supervisor, self._ctx, self._jobs)
        if scope.hooks.event:
            journal.listeners.append(partial(self._call, scope.hooks.event))
        if inbox.may_have_news(journal):
            await writer.apply_inbox()
        if writer.state.background:
            await report_lost(journal)
        if self._request.labels:
            journal.label(self._request.labels)

    async def _through_middleware(self) -> Result[Any]:
        try:
            text = await self._guarded_run()
            if self.phase == "running" and self._supervisor.stop_is_new:
                await self._take_steps()
        except Exception as error:
            if isinstance(error, ModelError):
                error.session = self.key.session
            if self.phase == "running" and not self._writer.journal.lease.failure:
                await self._end(error, None)
                self._keep_result()
            raise
        if isinstance(self._ending, steps.Finish | Exception):
            if self.phase == "running":
                await self._end(self._ending, text)
            return self._keep_result()
        event = self._ending or self._blocked(text or "")
        self._tell(event)
        self.result = self._presented(event.result)
        return self.result

    async def _guarded_run(self) -> str | None:
        """Run inside `on_input` and `on_agent`. Returns the text that they give the turn."""
        hooks, supervisor, inputs = self._scope.hooks, self._supervisor, self._request.inputs
        given = None
        try:
            if hooks.input:
                inputs = await guard_inputs(self._ctx, inputs)
            if not hooks.agent:
                await self._run(inputs)
            elif not supervisor.stop:
                wrapped = AgentMiddlewareRunner(self._ctx, supervisor, self._next, self._is_running)
                given = await wrapped.run(inputs)
            return await self._final_text(given) if hooks.agent else None
        except LimitReached:
            if not supervisor.stop:
                raise
            return ""  # a guard could not ask its model, so nothing passes it

    async def _run(self, inputs: Inputs) -> None:
        """What `on_agent` wraps. It leaves the turn open, since a stop may still change its end."""
        if self.phase == "opening" and not self._supervisor.stop:
            self._scope.inputs = inputs
            await self._admit()
        if self.phase == "running":
            await self._take_steps()

    async def _admit(self) -> None:
        writer, supervisor = self._writer, self._supervisor
        if self.turn and not writer.state.version:  # its message was queued, and is gone
            self.phase, self._ending = "answered", self._unstored(_DELETED)
            return
        if is_withdrawn(self._scope):
            self.phase, self._ending = "answered", self._unstored(_WITHDRAWN)
            return
        admission, self._loop.restraint = await take_in(writer, self._ctx, self._jobs)
        if writer.state.turn.awaits_model and admission.action in ("resume", "supersede"):
            purpose = "subagent" if self._caller else "step"
            self._scope.spend(cut_off_request(self._scope.model.id, purpose, time.time()))
        entries = admission.entries(writer.state)
        await (self._write_guarded(entries) if admission.answers else writer.write(entries))
        if self.task.cancelling():
            raise asyncio.CancelledError
        if admission.action in ("recall", "keep", "give_up"):
            await self._finish_at_once(admission)
        else:
            self.phase, self._loop.has_answers = "running", bool(admission.answers)
            for call in writer.state.turn.calls.values():
                if call.answer is not None:  # a terminal call's held text, perhaps provided now
                    self.events.expect(call.id)
            supervisor.begin(self._config.time_budget)
            await supervisor.commit()
            if self._is_cancelled:
                self.cancel()
            writer.journal.on_outage = writer.journal.on_outage or self._strand
        self._accept(admission.turn or writer.state.turn.number)

    async def _write_guarded(self, entries: Iterable[e.Entry]) -> None:
        """The agent says what is provided as the result of a terminal call."""
        for entry in entries:
            if isinstance(entry, e.Settled) and entry.result.answer and self._scope.hooks.output:
                call = self._writer.state.turn.calls[entry.id]
                entry = await OutputGuard(self._ctx).answer(call, entry)
            await self._writer.write([entry])

    def _accept(self, turn: int) -> None:
        self.turn = turn
        if self._caller:
            live, id = self._scope.root.control.subagents, self.key.part
            live[id] = self._scope.state
            self.task.add_done_callback(lambda _: live.pop(id, None))
        if self.accepted:
            self.accepted()

    async def _take_steps(self) -> None:
        try:
            self._ending = await self._loop.run()
        except Exception as error:
            self._ending = error
            raise
        if self._writer.state.turn.status != "running":
            self.phase = "closing"

    async def _end(self, ending: steps.Finish | Exception, text: str | None) -> None:
        """End a turn that the loop has left open. `text` is what `on_agent` made of its own."""
        writer, turn = self._writer, self._writer.state.turn
        self._supervisor.stage_requests()
        if isinstance(ending, Exception):
            detail = ending.message if isinstance(ending, ModelError) else type(ending).__name__
            await writer.end_turn(e.Stopped("failed", detail), refused=is_refusal(ending))
        else:
            result = steps.outcome(turn, ending)
            if text is not None and text != result.text:
                self._say_instead(result, text)
                result = result.replace(text=text, sources=still_cited(result.sources, text))
            writer.journal.stage(e.Ended(result))
        await writer.commit(last=True)

    def _keep_result(self) -> Result[Any]:
        result = self._writer.state.turn.result
        assert result
        self.result = self._presented(result)
        return self.result

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._config.tasks.discard(task)
        if self.outcome.done():
            return
        if task.cancelled():
            self.outcome.cancel()
        elif error := task.exception():
            self.outcome.set_exception(error)

    def _strand(self, error: StoreError) -> None:
        """Let the caller go. The work goes on, and is stored when the store is back."""
        if not self._stranded.done():
            self._stranded.set_result(None)
            self.events.close()
        if not self.outcome.done():
            self.outcome.set_exception(error)

    # `on_agent`

    def _is_running(self) -> bool:
        return self.phase == "running"

    async def _next(self, inputs: Inputs) -> Result[Any]:
        await self._run(inputs)
        if not isinstance(self._ending, steps.Finish):
            ended = self._ending if isinstance(self._ending, ev.TurnFinished) else self._blocked("")
            return self._presented(ended.result)
        result = steps.outcome(self._writer.state.turn, self._ending)
        if not result.text:  # a text is committed only once the middleware has had its say
            await self._supervisor.commit(busy=True)
        return self._presented(result)

    async def _final_text(self, given: object) -> str | None:
        """The text that `on_agent` gives the turn, guarded; or `None` if it leaves that alone."""
        if not isinstance(given, Result):
            return "" if self._supervisor.stop and not self._supervisor.halted else None
        text, ending = valid_text(str(given.text)), self._ending
        if isinstance(ending, ev.TurnFinished):
            return None
        turn = self._writer.state.turn
        if isinstance(ending, steps.Finish) and text == steps.outcome(turn, ending).text:
            return text
        return await OutputGuard(self._ctx).text(text) if self._scope.hooks.output else text

    def _say_instead(self, result: Result[Any], text: str) -> None:
        """Make the log say what the result will, so that every view has the one text."""
        journal, turn = self._writer.journal, self._writer.state.turn
        if not result.text:
            if not turn.open:
                journal.stage(e.Said(said := Message.assistant(text, id=new_id("msg"))))
                self.events.expect(said.id)
            return
        for entry in reversed(journal.staged):
            is_answer = isinstance(entry, e.Settled) and entry.result.answer
            if isinstance(entry, e.Replied | e.Settled) and (is_answer or not turn.calls):
                journal.revise(entry, text)
                break

    # Runs in which nothing runs

    async def _end_of(self, turn: int) -> ev.TurnFinished[Any]:
        position = self._writer.state.ends[turn]
        page = await self._writer.journal.store.read(self.key, position - 1, 1)
        event = ev.events_of(e.decode(page.entries[0]), position, *self.key[:2])[-1]
        assert isinstance(event, ev.TurnFinished)
        return event

    async def _finish_at_once(self, admission: Admission) -> None:
        self.phase, state = "closing", self._writer.state  # so that no cancel cuts the write
        await self._writer.commit()
        self.phase = "answered"
        if turn := state.turn.number if admission.action == "give_up" else admission.turn:
            self._ending = await self._end_of(turn)
        elif state.operator == e.ERASURE:
            self._ending = self._unstored(_DELETED)
        else:
            reason: Reason = "taken_over" if admission.action == "keep" else "accepted"
            self._ending = self._unstored(Result(reason, 0, pending=state.pending))

    def _unstored(self, result: Result[Any]) -> ev.TurnFinished[Any]:
        return ev.TurnFinished(0, time.time(), *self.key[:2], result)

    def _blocked(self, text: str) -> ev.TurnFinished[Any]:
        stop = self._supervisor.stop
        if stop is None:
            raise TurnlogError("on_agent returned without calling `next`. Call ctx.stop() first.")
        usage = self._supervisor.unbooked or Usage()
        return self._unstored(Result(stop.reason, 0, stop.detail, text, usage=usage))

    # What others see of it

    def _tell(self, event: ev.Durable) -> None:
        if (deltas := self.events.deltas) is not None and event.seq != self._told:
            self._told = event.seq
            if type(event) is ev.TurnFinished:
                event = event.replace(result=self._presented(event.result))
            deltas.committed(event)

    def _call(self, hooks: Sequence[Hook], *arguments: object) -> None:
        for hook in hooks:
            try:
                hook(self._ctx, *arguments)
            except Exception:  # it must not touch the turn
                logger.exception("%s failed", getattr(hook, "__name__", hook))

    def _presented(self, result: Result[Any]) -> Result[Any]:
        """The result with its output as the tool's own type, where the log has only JSON."""
        if not result.agent:
            result = result.replace(agent=self._writer.state.turn.in_charge or self._config.name)
        result = result.located(self.key.user, self.key.session)
        if result.tool is None:
            return result
        terminal, returned = self._writer.state.turn.terminal_result, self._loop.returned
        if returned and terminal and returned[0] == terminal.id:
            return result.replace(value=returned[1])
        tool = self._scope.toolbox.tools.get(result.tool)
        return result.replace(value=tool.restore(result.value)) if tool else result

    def _log_failure(self, error: BaseException) -> None:
        if not (self._caller and isinstance(error, Conflict)):  # which stops the run above too
            logger.error("The turn on session %r failed", self.key.session, exc_info=error)


def follow_up(config: AgentConfig, logs: Logs, key: Key, request: RunRequest) -> None:
    """Have the turn run that a notice or a background result is owed, once the session is free."""
    due = RunRequest(due=True)
    due.deps, due.tools, due.model = request.deps, request.tools, request.model
    run = TurnRunner(config, logs, key, due, None, partial(Writer.open_when_free, logs, key))
    run.unattended()
    finish_before_exit(run.task)


def _spawn(config: AgentConfig, request: RunRequest, caller: Context[Any]) -> ChildRun:
    assert isinstance(caller, RunContext) and caller.call_id
    scope, id = caller.scope, caller.call_id
    emit = scope.events.relay(id, config.name, () if scope.parent else scope.logs.listeners)
    opener = partial(scope.control.open_child, id)
    child = TurnRunner(config, scope.logs, scope.key.sibling(id), request, emit, opener, caller)
    scope.control.children.add(child.task)
    child.task.add_done_callback(scope.control.children.discard)
    return _Child(child, scope.control)


class _Child:
    """A sub-agent's run, as its call sees it."""

    def __init__(self, runner: TurnRunner, parent: Control) -> None:
        self._runner, self._parent = runner, parent

    @property
    def state(self) -> State | None:
        return self._runner._writer.state if self._runner.turn else None

    async def result(self) -> Result[Any]:
        try:
            return await asyncio.shield(self._runner.outcome)
        except asyncio.CancelledError:
            if self._parent.abandoned:
                self._runner.task.cancel()
            stop = self._parent.stop
            is_cancel = stop and stop.reason == "cancelled"
            await self._runner.cancelled(stop if is_cancel else steps.FROM_ABOVE)
            raise
        except StoreError as error:  # the parent must not go on without knowing what the child did
            self._parent.fail(error)
            if isinstance(error, Conflict):  # no failure of the call, which is another writer's now
                await asyncio.Future()  # until the parent, which has been stopped, cancels it
            raise
