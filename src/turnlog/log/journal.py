"""The one way to change a log: stage entries, which the fold checks, then commit them."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from turnlog.errors import Conflict, StoreError
from turnlog.log.cache import SNAPSHOT_AFTER, Cache, Folded, catch_up, save_snapshot, tail_of
from turnlog.log.lease import Lease
from turnlog.session import entries as e
from turnlog.session.events import Durable, events_of
from turnlog.session.fold import apply
from turnlog.session.steps import closing
from turnlog.stores.protocol import Batch, Key, SessionInfo, SessionStatus

logger = logging.getLogger("turnlog")

RELIST_SECONDS = 1.0  # a running turn's line in the list changes only in its time

_STATUS: dict[str, SessionStatus] = {"running": "running", "suspended": "waiting", "over": "idle"}


class Journal:
    """A log that is open for writing. `state` includes what is staged; one task commits.

    Attributes:
        listeners: Given each durable event, after its commit.
        mail: The version of the session's inbox at the latest round trip, if the store told it.
    """

    def __init__(
        self, lease: Lease, key: Key, log: Folded, cache: Cache, retry_seconds: float
    ) -> None:
        self.lease, self.key, self.log, self.store = lease, key, log, lease.store
        self.state = log.state
        self.listeners: list[Callable[[Durable], object]] = []
        self.mail: int | None = None
        self.closed = False
        self._cache, self._retry_seconds = cache, retry_seconds
        self._committed = log.state.version
        self._staged: list[tuple[e.Entry, bytes]] = []
        self._deserted: list[str] = []
        self._listed: SessionInfo | None = None
        self._snapshot_due = log.replayed >= SNAPSHOT_AFTER

    def stage(self, entry: e.Entry) -> None:
        """Add an entry to the next commit, or raise if it may not follow the ones before it."""
        if self.closed:
            raise StoreError(f"The run on session {self.key.session!r} is over.")
        entry, data = staged = e.encode(entry)
        apply(self.state, e.read_back(data))
        self._staged.append(staged)
        self.log.size += len(data)
        if isinstance(entry, e.Settled):
            if entry.result.status != "ok" and self.state.turn.calls[entry.result.id].child:
                self._deserted.append(entry.result.id)
        elif isinstance(entry, e.Compacted):
            self._snapshot_due = True

    def stage_all(self, entries: Iterable[e.Entry]) -> None:
        """Stage each entry before the next is taken."""
        for entry in entries:
            self.stage(entry)

    async def commit(self, *, last: bool = False) -> None:
        """Append what is staged, atomically. The `last` commit also frees the lease, if it can."""
        if self.lease.failure:
            raise self.lease.failure
        staged, self._staged = self._staged, []
        if not staged:
            return
        own = not self.key.part
        release = last and own and not self._snapshot_due
        entries, info = [data for _, data in staged], self._new_line() if own else None
        batch = Batch(self.log.log_id, self._committed, entries, self.lease.owner, info, release)
        deserted, self._deserted = self._deserted, []
        try:
            for call_id in deserted:
                await self._close_child(call_id)
            self.lease.releasing |= release
            self.mail = await self._append(batch)
        except BaseException as error:  # nothing may follow a write that may be missing
            cut_off = StoreError("A write was cut off.")
            self.lease.fail(error if isinstance(error, StoreError) else cut_off)
            raise
        if release:
            self.lease.released()
        self._committed += len(staged)
        if self.listeners:
            for position, (entry, _) in enumerate(staged, batch.expected + 1):
                for event in events_of(entry, position, self.key.user, self.key.session):
                    for listener in self.listeners:
                        listener(event)

    async def child(self, call_id: str) -> "Journal":
        """Open the log of the sub-agent that runs for this call, under the same lease."""
        key = self.key.sibling(call_id)
        cached = self._cache.take(key)
        page = await self.store.read(key, *tail_of(cached))
        log = await catch_up(self.store, key, cached, page)
        return Journal(self.lease, key, log, self._cache, self._retry_seconds)

    async def close(self) -> None:
        """Stop writing, and drop what is still staged. The session's own log frees the lease."""
        self.closed = True
        self.listeners = []
        try:
            if self._committed == self.state.version:
                await self._keep_snapshot()
                self._cache.put(self.key, self.log)
        finally:
            if self.lease.held and not self.key.part:
                self.mail = None
                await self.lease.release()

    async def _close_child(self, call_id: str) -> None:
        """End the turn of a sub-agent whose call is settled without it. Nothing would later."""
        child = await self.child(call_id)
        if child.state.turn.status != "over":
            child.stage_all(closing(child.state.turn, e.Stopped("cancelled")))
            await child.commit()

    async def _keep_snapshot(self) -> None:
        try:
            if self._snapshot_due:
                await save_snapshot(self.store, self.key, self.log, self.lease.owner)
        except StoreError as error:  # it is only a cache
            logger.warning("Could not save a snapshot of %r: %s", self.key.session, error)

    async def _append(self, batch: Batch) -> int | None:
        deadline, pause = time.monotonic() + self._retry_seconds, 0.02
        while True:
            try:
                return await self._append_once(batch)
            except Conflict:
                raise
            except Exception as error:
                if time.monotonic() + pause < deadline:
                    await asyncio.sleep(pause)
                    pause *= 2
                elif isinstance(error, StoreError):
                    raise
                else:
                    raise StoreError(f"The store failed with {type(error).__name__}.") from error

    async def _append_once(self, batch: Batch) -> int | None:
        try:
            return await self.store.append(self.key, batch)
        except Conflict:
            # An earlier try may have landed, and only its reply been lost.
            page = await self.store.read(self.key, batch.expected, len(batch.entries))
            ours = page.log_id == batch.log_id and list(page.entries) == batch.entries
            if ours and (batch.release or page.version == batch.expected + len(batch.entries)):
                return page.mail
            raise

    def _new_line(self) -> SessionInfo | None:
        """The session's line in the list, unless the store has just been given the same one."""
        state, turn, listed, now = self.state, self.state.turn, self._listed, time.time()
        running = turn.status == "running"
        if running and listed and 0 <= now - listed.updated_at < RELIST_SECONDS:
            shown = (listed.status, listed.turns, listed.title)
            if shown == ("running", turn.number, state.title):
                return None
        deadlines = (wait.expires_at for wait in turn.pending if wait.expires_at is not None)
        due = 0.0 if running else min(deadlines, default=None)
        reason = turn.result.reason if turn.result and not running else None
        self._listed = SessionInfo(
            self.key.user, self.key.session, _STATUS[turn.status], state.created_at, now,
            turn.agent, state.title, turn.number, reason, due,
        )  # fmt: skip
        return self._listed
