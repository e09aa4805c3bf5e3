"""A run: take the lease, admit the inputs, and do what `next_step` says until it says to finish."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, assert_never

from turnlog.engine import inbox
from turnlog.engine.acting import Acting
from turnlog.engine.context import RunContext
from turnlog.engine.inputs import split_inputs
from turnlog.engine.journal import Journal
from turnlog.engine.logs import Logs, unknown
from turnlog.engine.middleware import Hooks, Inputs
from turnlog.engine.narration import Narrator
from turnlog.engine.reasoning import Reasoning, is_refusal
from turnlog.engine.setup import Order, Setup
from turnlog.engine.subagents import vet
from turnlog.engine.supervisor import Supervisor
from turnlog.engine.wrapping import Wrapping
from turnlog.errors import ModelError, TurnlogError
from turnlog.session import events as ev
from turnlog.session import steps
from turnlog.session.admission import Admission
from turnlog.session.entries import Ended, Spent, Stopped, decode
from turnlog.session.messages import ToolResult, Usage
from turnlog.session.result import Result
from turnlog.stores.protocol import Key
from turnlog.tools.tool import resolved

logger = logging.getLogger("turnlog")

Emit = Callable[[ev.Event], object]


class Run:
    """One run of a turn, in a task of its own that begins as soon as the run is made.

    Attributes:
        task: Gives the result. Cancelling it is a crash; `cancel` ends the turn in good order.
        accepted: Set once the inputs are committed, or the run has ended without that.
        wait_limits: The `expires_in` of its agent, then of each call and agent above it.
        turn: The number of the turn that the inputs belong to, once they are accepted.
        result: How the turn ended, once that is committed, even if the task then raises.
        returned: A terminal call's id, and the very object that its tool returned.
    """

    def __init__(
        self,
        setup: Setup,
        logs: Logs,
        key: Key,
        order: Order,
        emit: Emit | None = None,
        *,
        opener: Callable[[], Awaitable[Journal]],
        caller: RunContext | None = None,
    ) -> None:
        self.setup, self.logs, self.key, self.order = setup, logs, key, order
        self.parent: Run | None = caller.run if caller else None
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        self.hooks: Hooks = setup.hooks.under(self.parent.hooks) if self.parent else setup.hooks
        self.wait_limits: tuple[float | None, ...] = (setup.expires_in, *order.wait_limits)
        self.model = order.model or setup.model
        self.settings = setup.settings | order.settings if order.settings else setup.settings
        self.toolbox = setup.toolbox
        self.narrator = Narrator(emit) if emit else None
        self.returned: tuple[str, Any] | None = None
        self.result: Result | None = None
        self.accepted = asyncio.Event()
        self.admitted = self._closing = False
        self._ending: steps.Finish | Exception | None = None
        self._repeat: ev.TurnFinished | None = None
        self.turn, self._told = 0, -1
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self.task = self._loop.create_task(self._main(opener, caller))
        self.task.add_done_callback(lambda _: self.accepted.set())

    def cancel(self) -> None:
        """End the turn as `cancelled`. If the inputs are not in yet, nothing is stored."""
        if self.admitted:
            self.supervisor.halt(Stopped("cancelled"))
        elif not self._closing:
            self.task.cancel()

    async def cancelled(self) -> None:
        """Cancel, and wait until that is stored."""
        self.cancel()
        self.unattended()
        await asyncio.wait([self.task])

    def unattended(self) -> None:
        """Nobody will ask for the result, so log a failure."""

        def report(task: asyncio.Task[Result]) -> None:
            if not task.cancelled() and (error := task.exception()):
                logger.error("The turn on session %r failed", self.key.session, exc_info=error)

        self.task.add_done_callback(report)

    async def _main(
        self, opener: Callable[[], Awaitable[Journal]], caller: RunContext | None
    ) -> Result:
        self.journal = journal = await opener()
        self.state, self.supervisor = journal.state, Supervisor(journal)
        try:
            if self.narrator:
                journal.listeners.append(self._tell)
            if inbox.may_have_mail(journal):
                await inbox.deliver(journal)
            self.ctx = RunContext(self, await self._deps(caller), caller)
            if self.hooks.event:
                journal.listeners.append(self._notify)
            return await self._through_middleware()
        finally:
            self._closing = True
            self.supervisor.end()
            if self.narrator:
                self.narrator.retract_all()
            await self.logs.close(journal)

    async def _through_middleware(self) -> Result:
        turn = Wrapping(self, self._turn).run if self.hooks.agent else self._turn
        try:
            given = await turn(self.order.inputs)
            if self.admitted and self.supervisor.stop_is_new:
                await self._drive()
        except Exception as error:
            if isinstance(error, ModelError):
                error.session = self.key.session
            if self.admitted and not self.journal.lease.failure:
                await self._end(error, None)
            raise
        if self._ending:
            return await self._end(self._ending, given)
        event = self._repeat or self._blocked(given)
        self._tell(event)
        return self._presented(event.result)

    async def _turn(self, inputs: Inputs) -> Result:
        """What `on_agent` wraps. It leaves the turn open, since a stop may still change its end."""
        if not (self.admitted or self._repeat):
            if self.supervisor.stop:
                return self._blocked(None).result
            await self._admit(inputs)
        if self._repeat:
            return self._presented(self._repeat.result)
        finish = await self._drive()
        if self.hooks.agent:
            await self.supervisor.commit(busy=True)
        return self._presented(steps.outcome(self.state.turn, finish))

    async def _admit(self, inputs: Inputs) -> None:
        order, state, self.ctx.inputs = self.order, self.state, inputs
        messages, answers = split_inputs(inputs, order.by)
        if not (state.version or messages or answers):
            raise unknown(self.key)
        self.model.check(messages)
        self.toolbox = await self.setup.toolbox.opened(self.ctx, order.tools)
        self.toolbox.check()
        news = Admission(
            messages, answers, order.key, order.if_pending, time.time(), self.depth > 0
        )
        news = news.check(state, self.key[:2], partial(vet, self.toolbox))
        if self.task.cancelling():
            raise asyncio.CancelledError
        if news.repeat is None:
            self.journal.stage_all(news.entries(state, self.setup.name))
            self.admitted = True
            self.supervisor.begin(self.setup.time_budget)
            await self.supervisor.commit()
        else:
            self._repeat = await self._end_of(news.repeat)
        self.turn = news.repeat or state.turn.number
        self.accepted.set()

    async def _drive(self) -> steps.Finish:
        try:
            self._ending = finish = await self._steps()
        except Exception as error:
            self._ending = error
            raise
        return finish

    async def _steps(self) -> steps.Finish:
        """The loop."""
        supervisor, turn, reviewed = self.supervisor, self.state.turn, -1
        while True:
            supervisor.stage_requests()
            seen = not self.hooks.after_acting or reviewed == turn.steps
            match step := steps.next_step(turn, self.setup.rules, reviewed=seen):
                case steps.Write():
                    self.journal.stage_all(step.entries)
                case steps.CallModel():
                    if self.parent and self.parent._out_of_tokens():
                        supervisor.halt(Stopped("limit", "token budget"))
                    elif await supervisor.commit():
                        await supervisor.supervise([Reasoning(self).run()])
                case steps.RunCalls():
                    # With no middleware in between, a reply and its starts share one append.
                    if not self.hooks.acting or await supervisor.commit():
                        await supervisor.supervise(Acting(self, call).run() for call in step.calls)
                case steps.Review():
                    if await supervisor.commit():
                        reviewed = turn.steps
                        await supervisor.supervise([self._review(step.results)])
                case steps.Finish():
                    if await supervisor.read_mail(surely=not turn.stop):
                        return step
                case _:
                    assert_never(step)

    async def _review(self, results: list[ToolResult]) -> None:
        for hook in self.hooks.after_acting:
            await resolved(hook(self.ctx, results))

    async def _end(self, ending: steps.Finish | Exception, given: Result | None) -> Result:
        """The one place where a run's turn ends. Its text is as `on_agent` left it."""
        turn = self.state.turn
        self.supervisor.stage_requests()
        if isinstance(ending, Exception):
            detail = ending.message if isinstance(ending, ModelError) else type(ending).__name__
            failed = Stopped("failed", detail)
            self.journal.stage_all(steps.closing(turn, failed, refused=is_refusal(ending)))
        else:
            result = steps.outcome(turn, ending)
            text = str(given.text) if isinstance(given, Result) else ""
            result = result if text == result.text else result.replace(text=text)
            self.journal.stage(Ended(result))
        await self.journal.commit(last=True)
        assert turn.result
        self.result = self._presented(turn.result)
        return self.result

    # Runs that store nothing

    async def _end_of(self, turn: int) -> ev.TurnFinished:
        position = self.state.ends[turn]
        page = await self.journal.store.read(self.key, position - 1, 1)
        event = ev.events_of(decode(page.entries[0]), position, *self.key[:2])[-1]
        assert isinstance(event, ev.TurnFinished)
        return event

    def _blocked(self, given: object) -> ev.TurnFinished:
        stop = self.supervisor.stop
        if stop is None:
            raise TurnlogError("on_agent returned without calling `next`. Call ctx.stop() first.")
        text = given.text if isinstance(given, Result) else ""
        result: Result = Result("stopped", 0, stop.detail, text, session=self.key.session)
        return ev.TurnFinished(0, stop.at, *self.key[:2], result)

    # What the caller sees

    def _tell(self, event: ev.Durable) -> None:
        if self.narrator and event.seq != self._told:
            self._told = event.seq
            if isinstance(event, ev.TurnFinished):
                event = event.replace(result=self._presented(event.result))
            self.narrator.committed(event)

    def _notify(self, event: ev.Durable) -> None:
        for hook in self.hooks.event:
            try:
                hook(self.ctx, event)
            except Exception:
                logger.exception("on_event failed")

    def _presented(self, result: Result) -> Result:
        """The result with its output as the tool's own type, where the log has only JSON."""
        result = result.located(*self.key[:2])
        if result.tool is None:
            return result
        terminal = self.state.turn.terminal_result
        if self.returned and terminal and self.returned[0] == terminal.id:
            return result.replace(value=self.returned[1])
        tool = self.toolbox.tools.get(result.tool)
        return result.replace(value=tool.restore(result.value)) if tool else result

    def emit(self, event: ev.Event) -> None:
        """Send the reader a provisional event, from any thread."""
        if self.narrator and threading.get_ident() == self._thread:
            self.narrator.emit(event)
        elif not (self._closing or self.narrator is None):
            self._loop.call_soon_threadsafe(self.narrator.emit, event)

    # Sub-agents

    def child(self, setup: Setup, order: Order, caller: RunContext, call_id: str) -> "Run":
        """Begin the run of a sub-agent, whose events pass through this one."""

        def relay(event: ev.Event) -> None:
            self.emit(wrapped := ev.SubagentEvent(call_id, setup.name, event))
            if not self.parent and isinstance(wrapped.innermost, ev.DurableEvent):
                for listener in self.logs.listeners:
                    listener(wrapped)

        key, opener = self.key.sibling(call_id), partial(self.journal.child, call_id)
        emit = relay if self.narrator or self.logs.listeners else None
        child = Run(setup, self.logs, key, order, emit, opener=opener, caller=caller)
        self.supervisor.children.add(child.task)
        child.task.add_done_callback(self.supervisor.children.discard)
        return child

    def spend(self, usage: Usage) -> None:
        """Count tokens that belong to none of this turn's replies, here and in every parent."""
        if not self.journal.closed and self.state.turn.status == "running":
            self.journal.stage(Spent(usage))
            self.supervisor.wake()
            if self.parent:
                self.parent.spend(usage)

    def _out_of_tokens(self) -> bool:
        spent = self.setup.rules.spent(self.state.turn)
        return spent or (self.parent is not None and self.parent._out_of_tokens())

    async def _deps(self, caller: RunContext | None) -> Any:
        if self.order.deps is not None:
            return self.order.deps
        if self.setup.deps is not None:
            return await resolved(self.setup.deps(self.key.user, self.key.session))
        return caller.deps if caller else None
