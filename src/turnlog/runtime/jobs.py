"""A run's dealings with background calls: sending one off, and taking over others."""

from collections.abc import Callable
from copy import copy
from functools import partial

from turnlog.errors import StoreError
from turnlog.log.lease import Lease
from turnlog.log.logs import Logs
from turnlog.runtime import call_leases, setup
from turnlog.runtime.config import AgentConfig, RunRequest
from turnlog.runtime.context import RunContext
from turnlog.runtime.equipment import open_tools, put_in_charge
from turnlog.runtime.holds import last_check
from turnlog.runtime.job import Job
from turnlog.runtime.scope import Scope
from turnlog.runtime.supervisor import Supervisor
from turnlog.runtime.writer import Writer
from turnlog.session.entries import Deferred, Entry, Orphaned, Settled
from turnlog.session.state import Call
from turnlog.session.steps import closed
from turnlog.stores.protocol import Key

HANDOVER_SECONDS = 5.0  # for the worker that has just reported a wait to give up the call's lease

FollowUp = Callable[[AgentConfig, Logs, Key, RunRequest], None]


class Jobs:
    """Begins jobs for the holder of the session's lease, who stages each one's first entries.

    So when a run returns, a call that it sent off has either begun, or is among the waits.
    """

    def __init__(
        self, writer: Writer, supervisor: Supervisor, scope: Scope, follow_up: FollowUp
    ) -> None:
        self._writer, self._supervisor = writer, supervisor
        self._scope, self._follow_up = scope, follow_up

    async def defer(self, call: Call) -> None:
        """Take a call of the running step into the background, unless it is refused at once."""
        lease = await self._lease_of(call)
        job, entries = await self._begin(self._scope, call, lease)
        supervisor, is_settled = self._supervisor, isinstance(entries[-1], Settled)
        supervisor.stop = supervisor.stop or job.stop
        if call.result or self._writer.journal.closed or (supervisor.stop and not is_settled):
            job.stored(False)
        else:
            await self._stage(
                job, entries if is_settled else [Deferred(call.id, call.request.name), *entries]
            )

    async def _lease_of(self, call: Call) -> Lease:
        """A worker that died before it had stored anything may still have it."""
        logs = self._scope.logs
        acquire = partial(call_leases.acquire, logs, call.id, HANDOVER_SECONDS + logs.lease_seconds)
        lease = await self._writer.journal.insist(acquire)
        if lease is None:
            raise StoreError(f"Another worker holds the lease of the call {call.id}.")
        return lease

    async def scope_of(self, call: Call) -> tuple[Scope, list[str]]:
        """The scope that a background call runs in, and what of its set-up this caller lacks."""
        assert call.origin
        scope, lacking = copy(self._scope), []
        await put_in_charge(scope, call.origin.agent)
        if stored := call.origin.setup:
            lacking = setup.missing(scope.request, stored, scope.config.toolbox)
            scope.request = setup.restored(scope.request, stored, scope.config.toolbox)
        if not lacking:
            await open_tools(RunContext(scope))
        return scope, lacking

    async def tend(self) -> None:
        """Begin the calls whose waits are over, and take over those whose workers have died."""
        writer, logs = self._writer, self._scope.logs
        calls = [] if logs.logged_result else writer.state.running_in_background
        for call in calls:
            if call.phase == "started":
                await self._orphan_if_lost(call)
            if call.phase not in ("ready", "orphaned") or call.id in call_leases.lingering:
                continue
            if not (lease := await call_leases.acquire(logs, call.id, HANDOVER_SECONDS)):
                continue
            try:
                is_begun = await self._take_over(call, lease)
            except BaseException:
                await lease.release()
                raise
            if not is_begun:
                await lease.release()

    async def _orphan_if_lost(self, call: Call) -> None:
        """This is stored before the call's lease is taken, which a hold reads as a live worker."""
        if not await call_leases.is_running(self._scope.logs, call.id):
            await self._writer.apply_inbox()  # its worker may have reported just before it let go
            if call.phase == "started":
                self._writer.journal.stage(Orphaned(call.id))
                await self._writer.commit()

    async def _take_over(self, call: Call, lease: Lease) -> bool:
        scope, lacking = await self.scope_of(call)
        if lacking:
            await self._writer.write([closed(call, setup.stop_for(lacking))])
            return False
        await self._stage(*await self._begin(scope, call, lease))
        return True

    async def _begin(self, scope: Scope, call: Call, lease: Lease) -> tuple[Job, list[Entry]]:
        wake = partial(self._follow_up, scope.lead, scope.logs, scope.key, scope.request)
        self._supervisor.stage_values()
        journal = self._writer.journal
        job = Job(scope, call, lease, journal.log.now, wake, last_check(scope, journal))
        try:
            return job, await job.first
        except BaseException:
            job.task.cancel()
            raise

    async def _stage(self, job: Job, entries: list[Entry]) -> None:
        try:
            self._supervisor.stage_values()
            await self._writer.write(entries)
        except BaseException:
            job.stored(False)
            raise
        if self._scope.logs.logged_result:  # a replay has the rest of the call in its log
            job.stored(False)
        self._writer.when_committed(job.stored)
        self._supervisor.refresh_values()
