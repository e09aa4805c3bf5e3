"""A run: take the lease, admit the inputs, run the loop, and end the turn."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from turnlog.errors import InvalidInput, ModelError, TurnlogError
from turnlog.log import inbox
from turnlog.log.journal import Journal
from turnlog.log.logs import Logs, stage_rewind, unknown
from turnlog.runtime.audience import Audience, Emit
from turnlog.runtime.context import RunContext
from turnlog.runtime.inputs import split_inputs
from turnlog.runtime.loop import take_steps
from turnlog.runtime.middleware import Hooks, Inputs
from turnlog.runtime.reasoning import is_refusal
from turnlog.runtime.setup import Order, Setup
from turnlog.runtime.subagents import vet
from turnlog.runtime.supervisor import Supervisor
from turnlog.runtime.wrapping import Wrapping
from turnlog.session import events as ev
from turnlog.session import steps
from turnlog.session.admission import Admission
from turnlog.session.entries import Ended, Spent, Stopped, decode
from turnlog.session.messages import Usage
from turnlog.session.result import Result
from turnlog.stores.protocol import Key
from turnlog.tools.tool import resolved

logger = logging.getLogger("turnlog")


class Run:
    """One run of a turn, in a task of its own that begins as soon as the run is made.

    Attributes:
        task: Gives the result. Cancelling it is a crash; `cancel` ends the turn in good order.
        accepted: Set once the inputs are committed, or the run has ended without that.
        wait_limits: The `expires_in` of its agent, then of each call and agent above it.
        turn: The number of the turn that the inputs belong to, once they are accepted.
        result: How the turn ended, once that is committed, even if the task then raises.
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
        self.audience = Audience(self, emit)
        self.result: Result | None = None
        self.accepted = asyncio.Event()
        self.admitted = self._closing = False
        self._ending: steps.Finish | Exception | None = None
        self._repeat: ev.TurnFinished | None = None
        self.turn = 0
        self.task = asyncio.create_task(self._main(opener, caller))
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
            if self.audience.narrator:
                journal.listeners.append(self.audience.tell)
            if inbox.may_have_mail(journal):
                await inbox.deliver(journal)
            self.ctx = RunContext(self, await self._deps(caller), caller)
            if self.hooks.event:
                journal.listeners.append(self.audience.notify)
            return await self._through_middleware()
        finally:
            self._closing = True
            self.supervisor.end()
            if self.audience.narrator:
                self.audience.narrator.retract_all()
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
        self.audience.tell(event)
        return self.audience.presented(event.result)

    async def _turn(self, inputs: Inputs) -> Result:
        """What `on_agent` wraps. It leaves the turn open, since a stop may still change its end."""
        if not (self.admitted or self._repeat):
            if self.supervisor.stop:
                return self._blocked(None).result
            await self._admit(inputs)
        if self._repeat:
            return self.audience.presented(self._repeat.result)
        finish = await self._drive()
        if self.hooks.agent:
            await self.supervisor.commit(busy=True)
        return self.audience.presented(steps.outcome(self.state.turn, finish))

    async def _admit(self, inputs: Inputs) -> None:
        order, state, self.ctx.inputs = self.order, self.state, inputs
        messages, answers = split_inputs(inputs, order.by)
        if not (state.version or messages or answers):
            raise unknown(self.key)
        self.model.check(messages)
        self.toolbox = await self.setup.toolbox.opened(self.ctx, order.tools)
        self.toolbox.check()
        if order.rewind is not None and order.key not in state.keys:
            if answers or not messages:
                raise InvalidInput("rewind= goes with a message, and with no answer.")
            await stage_rewind(self.journal, order.rewind)
        name, now = self.setup.name, time.time()
        news = Admission(name, messages, answers, order.key, order.if_pending, now, self.depth > 0)
        news = news.check(state, self.key[:2], partial(vet, self.toolbox))
        if self.task.cancelling():
            raise asyncio.CancelledError
        if news.repeat is None:
            self.journal.stage_all(news.entries(state))
            self.admitted = True
            self.audience.expect_answers()
            self.supervisor.begin(self.setup.time_budget)
            await self.supervisor.commit()
        else:
            self._repeat = await self._end_of(news.repeat)
        self.turn = news.repeat or state.turn.number
        self.accepted.set()

    async def _drive(self) -> steps.Finish:
        try:
            self._ending = finish = await take_steps(self)
        except Exception as error:
            self._ending = error
            raise
        return finish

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
            if isinstance(given, Result):
                result = result.replace(text=str(given.text))
            elif self.supervisor.stop:
                result = result.replace(text="")
            self.journal.stage(Ended(result))
        await self.journal.commit(last=True)
        assert turn.result
        self.result = self.audience.presented(turn.result)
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

    # For the work that it supervises

    def child(self, setup: Setup, order: Order, caller: RunContext, call_id: str) -> "Run":
        """Begin the run of a sub-agent, whose events pass through this one."""
        key, opener = self.key.sibling(call_id), partial(self.journal.child, call_id)
        emit = self.audience.relay(call_id, setup.name)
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

    async def _deps(self, caller: RunContext | None) -> Any:
        if self.order.deps is not None:
            return self.order.deps
        if self.setup.deps is not None:
            return await resolved(self.setup.deps(self.key.user, self.key.session))
        return caller.deps if caller else None
