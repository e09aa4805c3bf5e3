"""One background call, run under a lease of its own while the conversation goes on."""

import asyncio
import logging
from collections.abc import Callable

from turnlog.errors import Conflict, InvalidInput, StoreError
from turnlog.log.cache import Folded
from turnlog.log.journal import Journal
from turnlog.log.lease import Lease
from turnlog.loops import finish_before_exit
from turnlog.runtime import call_leases
from turnlog.runtime.booking import Booking
from turnlog.runtime.holds import LastCheck
from turnlog.runtime.lingering import outlast, report_late, state_around
from turnlog.runtime.link import Link
from turnlog.runtime.reconciling import Finder
from turnlog.runtime.scope import Control, Scope
from turnlog.runtime.supervisor import GRACE_SECONDS
from turnlog.runtime.tool_call import ToolCallRunner
from turnlog.runtime.writer import Writer
from turnlog.session import entries as e
from turnlog.session.commands import Report
from turnlog.session.fold import apply
from turnlog.session.labels import changes
from turnlog.session.messages import Usage
from turnlog.session.state import Call
from turnlog.session.steps import CRASH, cut_off
from turnlog.stores.protocol import Key

logger = logging.getLogger("turnlog")

_WITHDRAWN = "The background call was cancelled or taken over."


class Job(Control):
    """Runs the call on a private copy of the state, and reports to the session's writer.

    Attributes:
        first: Its first entries, for the run that began it to stage. `stored` is told if they were.
    """

    link: Link

    def __init__(
        self,
        scope: Scope,
        call: Call,
        lease: Lease,
        now: Callable[[], float],
        wake: Callable[[], object],
        last_check: LastCheck,
    ) -> None:
        super().__init__(state := state_around(scope.state, call))
        self._scope, self._call = scope.detached(state, self), state.turn.calls[call.id]
        self._lease, self._now, self._wake = lease, now, wake
        self.link, self._last_check = Link.to(scope.logs, scope.key), last_check
        self._added: list[e.Entry] = []
        self._is_telling = False
        self._bookings: set[asyncio.Task[None]] = set()
        self._in_order = asyncio.Lock()
        loop = asyncio.get_running_loop()
        self.first: asyncio.Future[list[e.Entry]] = loop.create_future()
        self._stored: asyncio.Future[bool] = loop.create_future()
        self._stranded: asyncio.Future[None] = loop.create_future()
        self.task = loop.create_task(self._main())
        scope.lead.tasks.add(self.task, self._stranded)
        self.task.add_done_callback(self._finished)
        finish_before_exit(self.task)

    def stored(self, is_stored: bool) -> None:
        if not self._stored.done():
            self._stored.set_result(is_stored)

    # As the control of its call

    def now(self) -> float:
        return self._now()

    def add(self, entry: e.Entry) -> None:
        self._added.append(entry)

    def spend(self, usage: Usage) -> None:
        """Count it now: a job that is cancelled, or dies, reports nothing more."""
        booking = Booking(self._scope.logs, self._scope.key, usage, self._scope.log_id)
        self._bookings.add(task := asyncio.create_task(booking.store()))
        self._scope.lead.tasks.add(task, self._stranded)
        task.add_done_callback(self._bookings.discard)
        task.add_done_callback(self._scope.lead.tasks.discard)

    def label(self, values: dict[str, str]) -> None:
        if new := changes(self._state.labels, self._state.fixed, values):
            self._state.labels = self._state.labels | new
            self.add(e.Labeled(new))

    def record(self, entry: e.Entry) -> asyncio.Future[None]:
        e.encode(entry)  # what cannot be stored is refused here, as in a turn
        return asyncio.ensure_future(self._record(entry))

    async def open_child(self, call_id: str) -> Writer:
        return await self._parent_writer().child(call_id)

    def fail(self, error: StoreError) -> None:
        self._lease.fail(error)

    # Its own work

    async def _main(self) -> None:
        work, withdrawn = asyncio.create_task(self._outcome()), asyncio.create_task(self._watch())
        self._lease.on_failure = withdrawn.cancel
        try:
            await asyncio.wait([work, withdrawn], return_when=asyncio.FIRST_COMPLETED)
            if work.done() and (entries := work.result()):
                withdrawn.cancel()
                await self._finish(entries)
        finally:
            withdrawn.cancel()
            if not work.done():
                self.abandoned = True
                work.cancel()
                work.add_done_callback(self._ended_late)
                await asyncio.wait([work, *self.children], timeout=GRACE_SECONDS)
                outlast(self._scope, self._call, work)
            await call_leases.release(self._call.id, self._lease)

    async def _outcome(self) -> list[e.Entry]:
        """The entries that end this spell of the call's life, with its outcome last."""
        scope, call = self._scope, self._call
        if call.phase == "orphaned" and (found := await self._after_a_crash()):
            return [found]
        runner = ToolCallRunner(scope, call)
        runner.prepare()
        runner.last_check, self.link.at_work[call.id] = self._last_check, call.epoch
        try:
            if (outcome := await runner.run()) is None:
                return []
        finally:
            self.link.at_work.pop(call.id, None)
        if call.child and self.first.done() and type(outcome) is e.Settled and not runner.has_child:
            writer = self._parent_writer()  # an earlier run left its sub-agent open
            outcome = await writer.end_child(call, outcome)
            await writer.commit()
        if call.child and self._lease.failure:  # its sub-agent's log is another writer's now
            return []
        try:
            e.read_back(e.encode(outcome)[1])
        except (InvalidInput, RecursionError) as error:
            outcome = runner.unstorable(error) or outcome
        if isinstance(outcome, e.Waited):
            waits = tuple(wait.replace(background=True) for wait in outcome.pending)
            outcome = outcome.replace(pending=waits)
        return [*runner.sequels(outcome), outcome]

    def _parent_writer(self) -> Writer:
        """A writer under the call's lease, which writes only its sub-agent's logs."""
        logs = self._scope.logs
        journal = Journal(self._lease, self._scope.key, Folded(""), logs.cache, logs.retry_seconds)
        journal.on_outage, journal.fence = lambda error: self._strand(), self._fence
        return Writer(logs, journal)

    async def _after_a_crash(self) -> e.Settled | None:
        call = self._call
        if call.may_restart:
            return None
        tool = self._scope.toolbox.tools.get(call.request.name)
        found = tool and await Finder(self._scope, call, tool).by_reconcile(may_still_run=False)
        return found or cut_off(call, CRASH)

    async def _finish(self, entries: list[e.Entry]) -> None:
        if self._bookings:  # so that none of them has the session when it is to wake
            await asyncio.wait(self._bookings)
        is_first = not self.first.done()
        if is_first:  # so that whoever answers its wait finds the lease free
            await self._lease.release()
        await self._tell(entries)
        if not is_first and (isinstance(entries[-1], e.Settled) or await self._is_woken()):
            self._wake()

    async def _is_woken(self) -> bool:
        """Whether a wait that it has just reported was answered while it ran."""
        try:
            call = (await self.link.read()).state.background.get(self._call.id)
        except StoreError:  # a sweep will find it
            return False
        return call is not None and call.phase == "ready"

    async def _record(self, entry: e.Entry) -> None:
        async with self._in_order:
            if not (await self._tell([entry]) or self._is_ours(await self.link.read_patiently())):
                self.fail(StoreError(_WITHDRAWN))
                await asyncio.Future()  # until `_main` cancels the work
            if isinstance(entry, e.Started | e.Stepped):
                apply(self._state, entry)

    async def _tell(self, entries: list[e.Entry]) -> bool:
        """Have entries stored. Returns whether they certainly were."""
        changed = self._values.changes() if self._values is not None else []
        entries, self._added = [*self._added, *changed, *entries], []
        if not self.first.done():
            self.first.set_result(entries)
            if not await self._stored:
                self.task.cancel()
                await asyncio.Future()
            return True
        news = Report(
            self._scope.log_id, self._call.id, self._call.epoch, self._call.moves, entries
        )
        self._is_telling = True  # until then the log is behind its own changes to the state
        try:
            await self.link.report(news, self._strand)
        finally:
            self._is_telling = False
        return False

    async def _fence(self, written: Key) -> None:
        """Stop a sub-agent whose call a failover has lost: nobody would hear what it does.

        If the session is deleted, so is the log that it has just begun, which nothing leads to.
        """
        if (log := await self.link.read()).log_id != self._scope.log_id:
            await self._scope.logs.unscoped.store.delete(written)
            raise Conflict(_WITHDRAWN)
        if not self._is_ours(log):
            raise Conflict(_WITHDRAWN)

    def _is_ours(self, log: Folded) -> bool:
        """Take in the session's values, and say whether the call is still this job's."""
        if log.state.version:
            self._state.values = log.state.values.copy()
            if self._values is not None and not self._is_telling:
                self._values.take_in(self._state.values)
        call = log.state.background.get(self._call.id)
        return call is not None and call.epoch == self._call.epoch

    async def _watch(self) -> None:
        """Return when the call has been cancelled or taken over, or its session deleted."""
        if await asyncio.shield(self._stored):
            await self.link.watch(self._is_ours)

    def _ended_late(self, work: asyncio.Task[list[e.Entry]]) -> None:
        if not (work.cancelled() or work.exception()) and (entries := work.result()):
            report_late(self._scope, entries[-1], entries[:-1])

    def _strand(self) -> None:
        if not self._stranded.done():
            self._stranded.set_result(None)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._scope.lead.tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if not self.first.done():
            self.first.set_exception(error or StoreError("A background call could not begin."))
            self.first.exception()  # the run that began it may have gone
        elif error:
            logger.error("The background call %s was cut off", self._call.id, exc_info=error)
