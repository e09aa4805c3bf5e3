"""The thread that owns a store's SQLite connection. Jobs that arrive together commit together."""

import asyncio
import math
import sqlite3
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from turnlog.backoff import pause
from turnlog.errors import Conflict, StoreError
from turnlog.stores.forks import around_fork
from turnlog.stores.sqlite import file, tables
from turnlog.stores.sqlite.headroom import Headroom
from turnlog.stores.sqlite.wal import WAL
from turnlog.stores.watchers import Watchers, call_on

T = TypeVar("T")

_RETRY_SECONDS = 0.001
_POLL_SECONDS = 0.05
_BUSY_SECONDS = 0.008
_IDLE_SECONDS = 15
_IN_A_PASS = 8
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


class Access(IntEnum):
    """What a job needs. A commit that jobs share gives the most that any of them does."""

    READ = auto()  # a consistent view
    LEASE = auto()  # a commit, unsynced: a power cut that loses a lease also ends its holder
    WRITE = auto()  # a commit that is on the disk
    ERASE = auto()  # such a commit, and no older copy of its pages left in the file or the WAL
    ALONE = auto()  # the connection to itself, outside any transaction
    CLOSE = auto()  # the connection closed, after the jobs before it


READ, LEASE, WRITE, ERASE, ALONE, CLOSE = Access


@dataclass(slots=True, eq=False)
class _Job:
    access: Access
    call: Callable[..., object]
    arguments: tuple[object, ...]
    future: asyncio.Future[Any]
    deadline: float
    size: float
    result: object = None
    error: Exception | None = None


_access: Callable[[_Job], Access] = attrgetter("access")


class Worker:
    """Runs jobs for any loop. Its thread starts on demand, and ends when it has long been idle."""

    def __init__(self, path: Path, hide: bool, timeout: float) -> None:
        self._path, self._hide, self._timeout = path, hide, timeout
        self._watchers, self._headroom = Watchers[str](), Headroom(path)
        self._reset()
        with _starting:
            _workers.add(self)

    def _reset(self) -> None:
        # SimpleQueue.get waits for ever if its thread is preempted until the time-out has passed.
        self._queue: deque[_Job] = deque()
        self._wakeup = threading.Lock()  # released when the thread has something new to do
        self._running = False
        self._in_use = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._wal: WAL | None = None
        self._synced = True
        self._seen: int | None = None
        self._next_poll, self._failed_polls = 0.0, 0

    def run(
        self, access: Access, call: Callable[..., T], *arguments: object, size: float = math.inf
    ) -> asyncio.Future[T]:
        """The result of `call(connection, *arguments)`, once its transaction has committed.

        Args:
            size: How many bytes it writes, if that is known.
        """
        future = asyncio.get_running_loop().create_future()
        deadline = time.monotonic() + self._timeout
        self._queue.append(_Job(access, call, arguments, future, deadline, size))
        self._wake()
        return future

    def watch(self, topic: str, wake: Callable[[], object]) -> Callable[[], None]:
        """Call `wake` at once for this store's changes, and within one poll for any other's."""
        stop = self._watchers.add(topic, wake)
        self._wake()
        return stop

    async def aclose(self) -> None:
        """Finish the jobs sent so far, and close the connection."""
        if self._running:
            await self.run(CLOSE, lambda: None)

    def _wake(self) -> None:
        with suppress(RuntimeError):  # it has been released already
            self._wakeup.release()
        if not self._running:
            with _starting:
                if not self._running:
                    threading.Thread(target=self._work, name="turnlog-sqlite", daemon=True).start()
                    self._running = True

    def _work(self) -> None:
        jobs: list[_Job] = []
        while True:
            patience = (
                _RETRY_SECONDS if jobs else _POLL_SECONDS if self._watchers else _IDLE_SECONDS
            )
            idle = not self._receive(jobs, patience) and patience == _IDLE_SECONDS
            closing = bool(jobs) and min(map(_access, jobs)) is CLOSE
            with self._in_use:
                if idle or closing:
                    self._disconnect()
                    _finish(jobs)
                    jobs = []
                else:
                    jobs = self._serve(jobs)
                    self._poll()
            if (idle or closing) and self._retire():
                return

    def _receive(self, jobs: list[_Job], patience: float) -> bool:
        """Add all that is queued to `jobs`. Says whether it was woken in time."""
        is_woken = self._wakeup.acquire(timeout=patience)
        while is_woken and self._queue:
            jobs.append(self._queue.popleft())
        return is_woken

    def _retire(self) -> bool:
        with _starting:
            self._running = False  # First, so that a sender who misses the test below sees it.
            if self._watchers or self._queue:
                self._running = True
            return not self._running

    def _serve(self, jobs: list[_Job]) -> list[_Job]:
        """Run the jobs. Returns those that have to wait."""
        reads, writes, alone, waiting = [], [], [], []
        for job in jobs:
            if job.access is READ:
                reads.append(job)
            elif job.access is ALONE:
                alone.append([job])
            elif job.access is CLOSE:
                waiting.append(job)
            else:
                writes.append(job)
                self._next_poll = 0
        for together in filter(None, (writes, reads, *alone)):
            waiting += self._attempt(together)
        unfinished = set(waiting)
        _finish([job for job in jobs if job not in unfinished] if waiting else jobs)
        return waiting

    def _attempt(self, jobs: list[_Job]) -> list[_Job]:
        """Run jobs as one transaction. Returns those that wait for another process."""
        access = max(map(_access, jobs))
        try:
            with nullcontext() if access is READ else self._writing():
                try:
                    self._transact(jobs, access)
                except sqlite3.Error as error:
                    if _code(error) not in _NO_ROOM:
                        raise
                    self._transact_in_headroom(jobs, access)
                if sizes := [job.size for job in jobs if job.access is WRITE]:
                    self._headroom.written(sum(sizes))
        except Exception as error:
            busy = _code(error) == sqlite3.SQLITE_BUSY
            if not busy:
                self._disconnect()
                if len(jobs) > 1:  # One job's fault must not fail the others.
                    return [late for job in jobs for late in self._attempt([job])]
            now = time.monotonic()
            for job in jobs:
                job.error = self._explain(error, busy)
            return [job for job in jobs if busy and job.deadline > now]
        return []

    def _transact_in_headroom(self, jobs: list[_Job], access: Access) -> None:
        """On a full disk, borrow the headroom. Appends may then use only the file's free pages."""
        with self._headroom.lent():
            self._checkpoint()
            if WRITE in map(_access, jobs):  # SQLite raises a lower limit to the file's size
                self._connection().execute("PRAGMA max_page_count = 1").fetchall()
            try:
                self._transact(jobs, access)
                self._checkpoint()
            finally:
                self._try_pragma(f"max_page_count = {2**32 - 2}")

    def _checkpoint(self) -> None:
        """Empty the WAL, if that can be done."""
        self._try_pragma("wal_checkpoint(TRUNCATE)")

    def _try_pragma(self, pragma: str) -> None:
        with suppress(sqlite3.Error):  # Jobs may be committed, and must then not be run again.
            self._connection().execute(f"PRAGMA {pragma}").fetchall()

    def _transact(self, jobs: list[_Job], access: Access) -> None:
        db, first = self._connection(), jobs[0]
        if access is READ:
            db.execute("BEGIN")
        else:
            if (synced := access is not LEASE) != self._synced:
                db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
                self._synced = synced
            if access is ALONE:
                first.result, first.error = first.call(db, *first.arguments), None
                return
            db.execute("BEGIN IMMEDIATE")
        try:
            for job in jobs:
                try:
                    job.result, job.error = job.call(db, *job.arguments), None
                except Conflict as conflict:
                    job.error = conflict
            if access is WRITE:
                self._writing().grow()
            db.execute("COMMIT")
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")
        if access is ERASE:
            self._checkpoint()

    def _explain(self, error: Exception, busy: bool) -> Exception:
        if busy:
            return StoreError(
                f"Another process has held {self._path} for {self._timeout:g} s. "
                "If it is frozen, resume it or end it."
            )
        if isinstance(error, sqlite3.Error | OSError):
            return StoreError(f"SQLite cannot use {self._path}: {error}")
        return error

    def _poll(self) -> None:
        if not self._watchers:
            self._seen = None
        elif time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            try:
                self._seen, topics = tables.changes(self._connection(), self._seen)
                self._failed_polls = 0
            except (sqlite3.Error, OSError, StoreError):
                self._failed_polls += 1
                self._next_poll += pause(self._failed_polls, _POLL_SECONDS, 2)
                topics = None  # Their own reads will tell the watchers what is wrong.
            if topics is None:
                self._watchers.wake_all()
            else:
                self._watchers.wake(topics)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._db, self._synced = file.connect(self._path, self._hide, _BUSY_SECONDS), True
        return self._db

    def _writing(self) -> WAL:
        if self._wal is None:
            self._wal = WAL(self._connection())
        return self._wal

    def _disconnect(self) -> None:
        if self._wal is not None:
            self._wal.close()
            self._wal = None
        if self._db is not None:
            with suppress(sqlite3.Error):
                self._db.close()
            self._db = None


def _code(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _finish(jobs: list[_Job]) -> None:
    by_loop = defaultdict(list)
    for job in jobs:
        by_loop[job.future.get_loop()].append(job)
    for loop, finished in by_loop.items():
        call_on(loop, _resolve, finished)


def _resolve(jobs: list[_Job], start: int = 0) -> None:
    """A few in each pass of the loop, which a crowd that went on all at once would stall."""
    if (end := start + _IN_A_PASS) < len(jobs):
        asyncio.get_running_loop().call_soon(_resolve, jobs, end)
    for job in jobs[start:end]:
        if job.future.cancelled():
            continue
        if job.error is None:
            job.future.set_result(job.result)
        else:
            job.future.set_exception(job.error)


_starting = threading.RLock()
_workers: WeakSet[Worker] = WeakSet()
_paused: list[Worker] = []


def _pause() -> None:
    # SQLite remembers for the whole process which locks it holds on a file, and a child inherits
    # that memory without the locks. Its writes could then be lost, so no connection crosses a fork.
    _starting.acquire()
    _paused.extend(_workers)
    for worker in _paused:
        worker._in_use.acquire()
        worker._disconnect()


def _resume(step: Callable[[Worker], object]) -> None:
    while _paused:
        step(_paused.pop())
    _starting.release()


around_fork(
    _pause,
    parent=lambda: _resume(lambda worker: worker._in_use.release()),
    child=lambda: _resume(Worker._reset),
)
