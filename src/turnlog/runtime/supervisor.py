"""Runs a turn's work in tasks beside its writer's, and hears of what may interrupt it.

Models, tools and middleware never commit. So a cancel cuts off their work but never a write, and
what they record at the same time shares one append.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import takewhile
from typing import TypeVar

from turnlog.errors import Conflict, LimitReached, StoreError, TurnlogError
from turnlog.log import inbox
from turnlog.log.static import Static
from turnlog.runtime.booking import Booking
from turnlog.runtime.scope import Control
from turnlog.runtime.writer import Writer
from turnlog.session.commands import Cancel, Posted, Report, Steer
from turnlog.session.entries import Ended, Entry, Settled, Spent, Stopped, Stored, charges_of
from turnlog.session.labels import Labels
from turnlog.session.messages import Usage
from turnlog.session.steps import Finish, outcome
from turnlog.stores.protocol import INBOX
from turnlog.tools.signals import Suspend

T = TypeVar("T")

WATCH_AFTER = 0.05  # a shorter run hears of its inbox from its own commits
GRACE_SECONDS = 2.0  # for cancelled work to clean up


class Supervisor(Control):
    """Commits for a run's work, and hears of stops, cancels, the inbox and a lost lease."""

    _staged_stop: Stopped | None = None
    _sleeper: asyncio.Future[None] | None = None
    _woken = _inbox_changed = _began = False

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer.state)
        self.tenant = writer.journal.tenant
        self._writer, self._journal = writer, writer.journal
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[None]] = []
        self._undo: list[Callable[[], object]] = []
        self._early_notes: list[Callable[[], Entry]] = []

    def begin(self, time_budget: float | None) -> None:
        """Start to listen for interruptions."""
        self._began = True
        if usage := self.unbooked:
            self.unbooked = None
            self.spend(usage)
        for entry in self._early_notes:
            self.note(entry)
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
        self._woken = True
        if self._sleeper and not self._sleeper.done():
            self._sleeper.set_result(None)

    def halt(self, stop: Stopped) -> None:
        """End the turn now, cutting off whatever runs."""
        if not self.halted:
            self.stop = stop
            self.wake()

    @property
    def staged(self) -> list[Entry]:
        return self._journal.staged

    @property
    def labels(self) -> dict[str, str]:
        return self._journal.labels

    def label(self, values: dict[str, str]) -> None:
        self._journal.label(values)

    def now(self) -> float:
        return self._journal.now()

    def add(self, entry: Entry) -> None:
        self._journal.stage(entry)
        self.wake()

    def record(self, entry: Entry) -> asyncio.Future[None]:
        self.add(entry)
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def note(self, entry: Callable[[], Entry]) -> None:
        if not self._began:
            self._early_notes.append(entry)
        elif not self._journal.closed and self._state.turn.status == "running":
            self._journal.stage(entry())

    async def keep_static(self, digest: str, static: Static) -> None:
        await self._journal.keep_static(digest, static)

    def spend(self, usage: Usage) -> None:
        if not self._began:
            super().spend(usage)
        elif not self._journal.closed and self._state.turn.status == "running":
            self._journal.stage(Spent(usage))
            self.wake()
        elif not (key := self._journal.key).part:  # a body has outlived its turn
            Booking(self._writer.logs, key, usage, self._journal.log.log_id).store_later()

    async def book_unstored(self, labels: Labels | None) -> None:
        """Count what guards spent on a message that began no turn, and what a failed write held."""
        logs, journal, lost = self._writer.logs, self._journal, self._journal.staged
        if charges := [charge for entry in lost for charge in charges_of(entry)]:
            stored = self._state.version - len(lost)
            log_id = journal.log.log_id if stored else ""
            Booking(logs, journal.key, Usage.of(charges), log_id, stored, labels).store_later()
        if self.unbooked:
            await Booking(logs, journal.key, self.unbooked, labels=labels).store()

    async def open_child(self, call_id: str) -> Writer:
        return await self._writer.child(call_id)

    def fail(self, error: StoreError) -> None:
        self._journal.lease.fail(error)

    def refresh_values(self) -> None:
        """Show the turn what a background call has stored in `ctx.state`."""
        if self._values is not None:
            self._values.take_in(self._state.values)

    @property
    def stop_is_new(self) -> bool:
        """Whether a stop was asked for that the state does not show yet."""
        return self.stop is not self._staged_stop

    def stage_requests(self) -> None:
        """Stage the stop and the changes to `ctx.state` that the work has asked for."""
        if (stop := self.stop) is not self._staged_stop and stop:
            self._journal.stage(self._attributed(stop))
            self._staged_stop = stop
        if self._values is not None:
            self.stage_values()

    def stage_values(self) -> None:
        """Stage the changes to `ctx.state`."""
        if self._values is not None:
            self._journal.stage_all(map(self._attributed, self._values.changes()))

    def _attributed(self, entry: Stored | Stopped) -> Stored | Stopped:
        """What a tool did is staged with its result, and a replay has to tell the rest from it."""
        turn = self._state.turn
        if not turn.calls or turn.open or self.halted:
            return entry
        has_results = any(isinstance(each, Settled) for each in self.staged)
        return entry if has_results else entry.replace(by_middleware=True)

    async def commit(self, *, busy: bool = False) -> bool:
        """Commit, and read the inbox. Returns whether the step that was decided on still stands."""
        self.stage_requests()
        waiters, self._waiters = self._waiters, []
        await self._writer.commit()
        stands = self.stop is self._staged_stop
        if self._inbox_changed or inbox.may_have_news(self._journal):
            # A message that came in under a request would stand before a reply that never saw it.
            stands = await self.read_inbox(take=not busy or self._state.turn.open > 0)
        for waiter in waiters:
            if not (self.halted or waiter.done()):
                waiter.set_result(None)
        return stands

    async def read_inbox(self, *, take: bool = True) -> bool:
        """Obey a cancel, and stage the other commands. Returns whether nothing is new.

        Without `take`, it stops at the first that would put a message before the model.
        """
        self._inbox_changed, journal = False, self._journal
        posted: list[Posted] = []
        if not journal.key.part:
            with suppress(StoreError):  # the inbox keeps, and must not cost a tool its result
                posted = await inbox.read(journal)
        if not posted:
            return self.stop is self._staged_stop
        log_id, turn = journal.log.log_id, self._state.turn.number
        if any(isinstance(c, Cancel) and (c.log_id, c.turn) == (log_id, turn) for c in posted):
            self.halt(Stopped("cancelled"))
        self.stage_values()
        taken = list(takewhile(lambda command: take or not _adds_a_message(command), posted))
        for command in taken:
            if command.log_id == log_id:
                await self._writer.apply(
                    command.replace(turn=-1) if type(command) is Cancel else command
                )
        if inbox.acknowledge(journal, len(taken), len(posted) - len(taken)):
            self.refresh_values()
            self.wake()
        return False

    async def end_unless_mail(self, finish: Finish) -> bool:
        """End the turn without reading the inbox, if the store finds it unchanged in that write."""
        journal = self._journal
        has_news = self._inbox_changed or inbox.may_have_news(journal)
        if has_news or journal.key.part or not journal.store.checks_mail:
            return False
        take_back = journal.stage_end(Ended(outcome(self._state.turn, finish)))
        try:
            await self._writer.commit(last=True, mail=inbox.fetched(journal.log))
        except Conflict:
            take_back()
            return False
        return True

    async def look_for_cancel(self) -> None:
        """Read the inbox if it has changed, but leave its messages there."""
        if self._inbox_changed or inbox.may_have_news(self._journal):
            await self.read_inbox(take=False)

    async def supervise(self, work: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
        """Do the work for each item at once, and commit meanwhile, until done or halted."""
        failures: list[BaseException] = []
        left = 0

        async def watched(item: T) -> None:
            nonlocal left
            try:
                await work(item)
            except (Exception, Suspend, asyncio.CancelledError) as error:
                failures.append(error)
            finally:
                left -= 1
                self.wake()

        tasks = [self._loop.create_task(watched(item)) for item in items]
        left = len(tasks)
        try:
            if self._woken:  # let the work stage its first entries before that is acted on
                await asyncio.sleep(0)
            while left and not self.halted:
                if not self._woken:
                    self._sleeper = self._loop.create_future()
                    await self._sleeper
                self._woken = False
                if left:
                    await self.commit(busy=True)
        except BaseException:
            self.abandoned = True
            raise
        finally:
            if left:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=GRACE_SECONDS)
            if self.children:  # each has a grace of its own, and then its log to close
                await asyncio.wait(self.children)
        for failure in failures:
            if not (self.halted or (self.stop and isinstance(failure, LimitReached))):
                raise as_failure(failure)

    def _watch_inbox(self) -> None:
        def changed() -> None:
            self._inbox_changed = True
            self.wake()

        self._undo.append(self._journal.store.watch(self._journal.key.sibling(INBOX), changed))
        changed()


def _adds_a_message(command: Posted) -> bool:
    if isinstance(command, Report):
        return isinstance(command.entries[-1], Settled)
    return isinstance(command, Steer) or (isinstance(command, Cancel) and bool(command.background))


def as_failure(error: BaseException) -> BaseException:
    """What went wrong in a model or a middleware, as an error that fails the turn."""
    if isinstance(error, asyncio.CancelledError):
        failure = TurnlogError("A model or a middleware was cancelled from outside the run.")
    elif isinstance(error, Suspend):
        failure = TurnlogError("Only a tool or on_acting can raise Suspend.")
    else:
        return error
    failure.__cause__ = error
    return failure
