"""The one way to change a log: stage entries, which the fold checks, then commit them."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from turnlog import vitals
from turnlog.backoff import pauses
from turnlog.errors import Conflict, InvalidInput, StoreError, UnreadableLog
from turnlog.log.cache import (
    SNAPSHOT_AFTER,
    Cache,
    Folded,
    catch_up,
    digest,
    save_snapshot,
    tail_of,
)
from turnlog.log.lease import Lease
from turnlog.log.static import Static, save
from turnlog.session import entries as e
from turnlog.session.events import Durable, events_of
from turnlog.session.fold import apply, fold, reopener, revise
from turnlog.session.labels import UNRESOLVED, Labels, changes
from turnlog.stores.pages import read_range
from turnlog.stores.protocol import Batch, Key, SessionInfo, SessionStatus

T = TypeVar("T")

logger = logging.getLogger("turnlog")

RELIST_SECONDS = 1.0  # a running turn's index row changes only in its time
RETRY_PAUSES = (0.02, 1.0)  # the first and the longest

_STATUS: dict[str, SessionStatus] = {"running": "running", "suspended": "waiting", "over": "idle"}


class Journal:
    """A log that is open for writing. `state` includes what is staged; one task commits.

    Attributes:
        listeners: Given each durable event, after its commit.
        inbox_version: As of the latest round trip, if the store told it.
        on_outage: If set, an append that holds the work of tools is never given up. This is told
            once its retries have gone on for `retry_seconds`.
        fence: Under a background call's lease, the store checks only the version of a sub-agent's
            log. This is then awaited after each append, and raises `Conflict` to stop the writer.
    """

    fence: Callable[[Key], Awaitable[None]] | None = None

    def __init__(
        self, lease: Lease, key: Key, log: Folded, cache: Cache, retry_seconds: float
    ) -> None:
        self.lease, self.key, self.log, self.store = lease, key, log, lease.store
        self.state = log.state
        self.listeners: list[Callable[[Durable], object]] = []
        self.inbox_version: int | None = None
        self.on_outage: Callable[[StoreError], object] | None = None
        self.closed = False
        self._cache, self._retry_seconds = cache, retry_seconds
        self._owner = lease.owner if lease.key.session == key.session else None
        self._committed = log.state.version
        self._staged: list[tuple[e.Entry, bytes]] = []
        self._last: bytes | None = None  # the latest entry that it has committed
        self._replaced: dict[int, bytes] = {}
        self._listed: SessionInfo | None = None
        self._labeled: list[e.Labeled] = []
        self._snapshot_due = log.replayed >= SNAPSHOT_AFTER

    def now(self) -> float:
        """The store's time, by which deadlines are set and checked, in Unix seconds."""
        return self.log.now()

    @property
    def staged(self) -> list[e.Entry]:
        """The entries of the next commit, after those of a commit that has failed."""
        return [entry for entry, _ in self._staged]

    def stage(self, entry: e.Entry) -> None:
        """Add an entry to the next commit, or raise if it may not follow the ones before it."""
        if self.closed:
            raise StoreError(f"The run on session {self.key.session!r} is over.")
        entry, data = staged = e.encode(entry)
        apply(self.state, e.read_back(data))
        self._staged.append(staged)
        self.log.size += len(data)
        if type(entry) is e.Compacted:
            self._snapshot_due = True

    def stage_all(self, entries: Iterable[e.Entry]) -> None:
        """Stage each entry before the next is taken."""
        for entry in entries:
            self.stage(entry)

    @property
    def labels(self) -> dict[str, str]:
        """The session's labels, with those that `label` has yet to store."""
        waiting = {n: value for entry in self._labeled.copy() for n, value in entry.values.items()}
        return self.state.labels | waiting

    @property
    def tenant(self) -> dict[str, str]:
        """The labels of the scope in which the session began, even before they are stored."""
        first = next((each for each in self._labeled.copy() if each.fixed), None)
        return first.values if first and not first.adopted else self.state.tenant

    def label(self, values: Labels, fixed: Collection[str] = ()) -> None:
        """Give the session labels, from any thread. They are stored once anything else is."""
        frozen = {*self.state.fixed, *(name for entry in self._labeled for name in entry.fixed)}
        new, adopted = changes(self.labels, frozen, values), bool(fixed and self.state.version)
        if (fixing := tuple(name for name in fixed if name not in frozen)) or new:
            self._labeled.append(e.Labeled(new, fixing, adopted))

    def stage_labels(self) -> None:
        """Add what `label` was given to the next commit."""
        while self._labeled:
            self.stage(self._labeled[0].replace(at=time.time()))
            del self._labeled[0]

    def revise(self, entry: e.Replied | e.Settled, text: str) -> None:
        """Give other text to a staged entry that holds the turn's last words."""
        place = next(n for n, (staged, _) in enumerate(self._staged) if staged is entry)
        self._staged[place] = e.encode(revise(self.state, entry, text))

    def rewrite(self, entries: list[e.Entry], changed: Iterable[int]) -> None:
        """Have the next commit overwrite the entries with these numbers, from 1.

        `entries` is the whole log as it is to be. Nothing may have been staged yet.
        """
        self._replaced = {number: e.encode(entries[number - 1])[1] for number in changed}
        self.state = fold(entries)
        self.log = replace(self.log, state=self.state, memo={}, loaded_at=len(entries) + 1)

    def stage_end(self, ended: e.Ended) -> Callable[[], None]:
        """Stage a turn's end. Returns what takes it back, should its commit be refused."""
        reopen = reopener(self.state)
        self.stage(ended)
        staged = self._staged[-1]

        def take_back() -> None:
            self._staged.remove(staged)
            self._listed, self.lease.releasing = None, False
            reopen()

        return take_back

    async def commit(self, *, last: bool = False, mail: int | None = None) -> None:
        """Append what is staged, atomically. The `last` commit also frees the lease, if it can.

        With `mail`, the inbox may have no later version, and a `Conflict` leaves the journal open.
        """
        if self.lease.failure:
            raise self.lease.failure
        if self._labeled and self._staged:
            self.stage_labels()
        staged, self._staged = self._staged, []
        if not staged:
            return
        own = not self.key.part
        release = last and own and not self._snapshot_due
        entries, encoded = zip(*staged, strict=True)
        info = self._index_row() if own else None
        log_id, owner = self.log.log_id, self._owner
        batch = Batch(log_id, self._committed, [*encoded], owner, info, release, mail)
        began = time.monotonic()
        try:
            self.lease.releasing |= release
            try:
                self.inbox_version = await self._write(batch)
            except InvalidInput:  # the store cannot overwrite
                raise
            except Exception as error:
                self.inbox_version = await self._retry(batch, error, self._holds_work(staged))
            if self.fence:
                await self.insist(partial(self.fence, self.key))
        except BaseException as error:  # nothing may follow a write that may be missing
            self._staged[:0], cut_off = staged, StoreError("A write was cut off.")
            if mail is None or not isinstance(error, Conflict):
                self.lease.fail(error if isinstance(error, StoreError) else cut_off)
            raise
        finally:
            if vitals.sinks:
                vitals.record("commit_seconds", time.monotonic() - began)
        if release:
            self.lease.released()
        self._committed, self._replaced = self._committed + len(staged), {}
        self._last = encoded[-1]
        if listeners := self.listeners:
            user, session, _ = self.key
            for position, entry in enumerate(entries, batch.expected + 1):
                for event in events_of(entry, position, user, session):
                    for listener in listeners:
                        listener(event)

    async def keep_static(self, digest: str, static: Static) -> None:
        """See that the store has these, once in each process. A failure costs the turn nothing."""
        if digest not in (known := self._cache.statics):
            known.add(digest)  # first, so that turns that begin together do not all write them
            try:
                await save(self.store, static)
            except BaseException as error:
                known.discard(digest)
                if not isinstance(error, Exception):
                    raise
                logger.warning("Could not store the agent's instructions and tools: %s", error)

    async def child(self, call_id: str) -> "Journal":
        """Open the log of the sub-agent that runs for this call, under the same lease."""
        key = self.key.sibling(call_id)

        async def read() -> Folded:
            cached = self._cache.take(key)
            page = await self.store.read(key, *tail_of(cached))
            return await catch_up(self.store, key, cached, page)

        child = Journal(self.lease, key, await self.insist(read), self._cache, self._retry_seconds)
        child.on_outage, child.fence = self.on_outage, self.fence
        return child

    async def insist(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request until the store answers, since giving up would cut off running calls."""
        wait = self._patience(holds_work=True)
        while True:
            try:
                return await request()
            except (Conflict, UnreadableLog):
                raise
            except StoreError as error:
                await wait(error)

    async def close(self) -> None:
        """Stop writing, and drop what is still staged. The session's own log frees the lease."""
        self.closed = True
        self.listeners, self.on_outage = [], None  # they lead back here, and would make a cycle
        try:
            if self._committed == self.state.version:
                if self._last:
                    self.log.last = digest(self._last)
                if self._snapshot_due:
                    await self._keep_snapshot()
                self._cache.put(self.key, self.log)
        finally:
            if self.lease.held and not self.key.part:
                self.inbox_version = None
                await self.lease.release()

    def _write(self, batch: Batch) -> Awaitable[int | None]:
        if self._replaced:
            return self.store.overwrite(self.key, batch, self._replaced)
        return self.store.append(self.key, batch)

    async def _keep_snapshot(self) -> None:
        try:
            await save_snapshot(self.store, self.key, self.log, self._owner)
        except StoreError as error:  # it is only a cache
            logger.warning("Could not save a snapshot of %r: %s", self.key.session, error)

    def _holds_work(self, staged: list[tuple[e.Entry, bytes]]) -> bool:
        """Whether giving these entries up would leave the outcome of a call unknown."""
        if self.key.part or any(call.phase == "started" for call in self.state.turn.open_calls):
            return True
        since = self._staged  # a call may have ended while the write was under way
        return any(isinstance(entry, e.Settled | e.Waited) for entry, _ in (*staged, *since))

    async def _retry(self, batch: Batch, error: Exception, holds_work: bool) -> int | None:
        """Go on with an append that has failed once, without ever doubling it."""
        wait = self._patience(holds_work)
        while True:
            try:
                if isinstance(error, Conflict):
                    return await self._landed(batch, error)
            except Conflict:
                raise
            except Exception as failure:
                error = failure
            await wait(error)
            try:
                return await self._write(batch)
            except Exception as failure:
                error = failure

    def _patience(self, holds_work: bool) -> Callable[[Exception], Awaitable[None]]:
        """What to await after each failure: it pauses, or raises when it is time to give up."""
        deadline, waits = time.monotonic() + self._retry_seconds, pauses(*RETRY_PAUSES)

        async def wait(error: Exception) -> None:
            nonlocal deadline
            pause = next(waits)
            if time.monotonic() + pause >= deadline:
                if not (holds_work and self.on_outage):
                    raise _as_store_error(error)
                self.on_outage(_as_store_error(error))
                deadline = math.inf
            await asyncio.sleep(pause)

        return wait

    async def _landed(self, batch: Batch, conflict: Conflict) -> int | None:
        """Raise the conflict, unless an earlier try landed and only its reply was lost."""
        page = await read_range(self.store, self.key, batch.expected, len(batch.entries))
        ours = page.log_id == batch.log_id and list(page.entries) == batch.entries
        if ours and (batch.release or page.version == batch.expected + len(batch.entries)):
            return page.mail
        raise conflict

    def _index_row(self) -> SessionInfo | None:
        """The session's row in the index, unless the store has just been given the same one."""
        state, turn, listed, now = self.state, self.state.turn, self._listed, self.log.now()
        running, labels = turn.status == "running", state.labels
        status, title = _STATUS[turn.status], "" if self.store.encrypts is None else state.title
        if state.background:
            status = "waiting" if state.pending else "running"
        if state.unresolved:
            labels = labels | UNRESOLVED
        if running and listed and 0 <= now - listed.updated_at < RELIST_SECONDS:
            shown = (listed.status, listed.turns, listed.title, listed.operator, listed.labels)
            if shown == (status, turn.number, title, state.operator, labels):
                return None
        reason = turn.result.reason if turn.result and not running else None
        self._listed = SessionInfo(
            self.key.user, self.key.session, status, state.created_at, now,
            turn.agent, title, turn.number, reason, state.due, state.operator, labels,
        )  # fmt: skip
        return self._listed


def _as_store_error(error: Exception) -> StoreError:
    if isinstance(error, StoreError):
        return error
    wrapped = StoreError(f"The store failed with {type(error).__name__}.")
    wrapped.__cause__ = error
    return wrapped
