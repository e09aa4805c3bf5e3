"""The one task of a run that commits, and what may interrupt it.

Models, tools and middleware work in further tasks, which only stage entries. So a cancel cuts off
their work but never a write, and what they stage at the same time shares one append.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from turnlog.errors import StoreError, TurnlogError
from turnlog.log import inbox
from turnlog.log.journal import Journal
from turnlog.runtime.values import Values
from turnlog.session.entries import Stopped
from turnlog.stores.protocol import INBOX
from turnlog.tools.signals import Suspend

WATCH_AFTER = 0.05  # a shorter run hears of its mail from its own commits
GRACE_SECONDS = 2.0  # for cancelled work to clean up


class Supervisor:
    """Commits for a run's work, and hears of stops, cancels, mail and a lost lease.

    Attributes:
        stop: How the turn was asked to end, if it was. Any thread may set it.
        deserted: The run is going down without ending its turn, as in a crash.
        children: The tasks of its sub-agents' runs.
    """

    def __init__(self, journal: Journal) -> None:
        self.stop: Stopped | None = None
        self.deserted = False
        self.children: set[asyncio.Task[Any]] = set()
        self._journal, self._loop = journal, asyncio.get_running_loop()
        self._bell = asyncio.Event()
        self._waiters: list[asyncio.Future[None]] = []
        self._undo: list[Callable[[], object]] = []
        self._values: Values | None = None
        self._staged_stop: Stopped | None = None
        self._mail_came = False

    def begin(self, time_budget: float | None) -> None:
        """Start to listen for interruptions."""
        if not self._journal.key.part:
            self._journal.lease.on_failure = self.wake
            self._undo.append(self._loop.call_later(WATCH_AFTER, self._watch_inbox).cancel)
        if time_budget is not None:
            timer = self._loop.call_later(time_budget, self.halt, Stopped("limit", "time budget"))
            self._undo.append(timer.cancel)

    def end(self) -> None:
        """Stop listening."""
        while self._undo:
            self._undo.pop()()

    def wake(self) -> None:
        """Have what is staged committed soon."""
        self._bell.set()

    def halt(self, stop: Stopped) -> None:
        """End the turn now, cutting off whatever runs."""
        if not self.halted:
            self.stop = stop
            self.wake()

    @property
    def values(self) -> Values:
        """The working copy of `ctx.state`."""
        if self._values is None:
            fresh = Values(self._journal.state.values)
            self._values = fresh if self._values is None else self._values  # tools' threads race
        return self._values

    @property
    def stop_is_new(self) -> bool:
        """Whether a stop was asked for that the state does not show yet."""
        return self.stop is not self._staged_stop

    def stage_requests(self) -> None:
        """Stage the stop and the changes to `ctx.state` that the work has asked for."""
        if self.stop_is_new and (stop := self.stop):
            self._journal.stage(stop)
            self._staged_stop = stop
        if self._values is not None:
            self._journal.stage_all(self._values.changes())

    async def commit(self, *, busy: bool = False) -> bool:
        """Commit, and read the mail. Returns whether the step that was decided on still stands."""
        self.stage_requests()
        waiters, self._waiters = self._waiters, []
        await self._journal.commit()
        # A message that came in under a request would stand before a reply that never saw it.
        stands = await self.read_mail(take=not busy or self._journal.state.turn.open > 0)
        if not self.halted:
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
        return stands

    def committed(self) -> "asyncio.Future[None]":
        """For supervised work: done once all that is staged now is in the store."""
        self._waiters.append(waiter := self._loop.create_future())
        self.wake()
        return waiter

    async def read_mail(self, *, surely: bool = False, take: bool = True) -> bool:
        """Take in the inbox, if it may hold anything. Returns whether nothing new has come up."""
        journal = self._journal
        before = inbox.fetched(journal)
        if not journal.key.part and (surely or self._mail_came or inbox.may_have_mail(journal)):
            self._mail_came = False
            with suppress(StoreError):  # the mail keeps, and must not cost a tool its result
                if await inbox.fetch(journal, take=take):
                    self.halt(Stopped("cancelled"))
        return before == inbox.fetched(journal) and not self.stop_is_new

    async def look_for_cancel(self) -> None:
        """Read the inbox, but leave its messages there."""
        await self.read_mail(take=False)

    async def supervise(self, work: Iterable[Coroutine[Any, Any, None]]) -> None:
        """Run the work, committing what it stages, until it is done or the turn is halted."""
        tasks = [self._loop.create_task(coroutine) for coroutine in work]
        running = set(tasks)

        def finished(task: asyncio.Task[None]) -> None:
            running.discard(task)
            if not task.cancelled():
                task.exception()  # after a halt nobody asks for it, and asyncio would complain
            self.wake()

        for task in tasks:
            task.add_done_callback(finished)
        try:
            if self._bell.is_set():  # it rang earlier; let the work stage its first entries
                await asyncio.sleep(0)
            while running and not self.halted:
                await self._bell.wait()
                self._bell.clear()
                if not all(task.done() for task in running):
                    await self.commit(busy=True)
        except BaseException:
            self.deserted = True
            raise
        finally:
            if running:
                for task in running:
                    task.cancel()
                await asyncio.wait(running, timeout=GRACE_SECONDS)
            if self.children:  # each has a grace of its own, and then its log to close
                await asyncio.wait(self.children)
        if not self.halted:
            raise_failure(tasks)

    @property
    def halted(self) -> bool:
        """Whether the turn is to end without waiting for what runs."""
        return self.stop is not None and self.stop.reason != "stopped"

    def _watch_inbox(self) -> None:
        def mail_came() -> None:
            self._mail_came = True
            self.wake()

        self._undo.append(self._journal.store.watch(self._journal.key.sibling(INBOX), mail_came))
        mail_came()


def raise_failure(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    """Raise what went wrong in finished work, as an error that fails the turn."""
    for task in tasks:
        if task.cancelled():
            raise TurnlogError("A model or a middleware was cancelled from outside the run.")
        if isinstance(error := task.exception(), Suspend):
            raise TurnlogError("Only a tool or on_acting can raise Suspend.") from error
        if error:
            raise error
