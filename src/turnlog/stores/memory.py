"""A store in this process's memory."""

import time
from collections.abc import AsyncIterator, Callable, Mapping

from msgspec import Struct

from turnlog.stores.changes import FeedStore, Reader, Tracker, is_conversation
from turnlog.stores.database import Database
from turnlog.stores.fencing import refusal
from turnlog.stores.forks import fork_safe_lock
from turnlog.stores.memory_changes import MemoryTracker
from turnlog.stores.protocol import INBOX, Batch, Key, Page, Query, SessionInfo
from turnlog.stores.watchers import Watchers

_lock = fork_safe_lock()


class _Session(Struct, gc=False):
    logs: dict[str, tuple[str, list[bytes]]] = {}
    info: SessionInfo | None = None
    owner: str | None = None
    expires: float = 0.0

    @property
    def inbox_version(self) -> int:
        return len(self.logs[INBOX][1]) if INBOX in self.logs else 0


class _Tracker(MemoryTracker):
    def __init__(self, sessions: dict[tuple[str, str], _Session]) -> None:
        super().__init__()
        self._sessions = sessions

    async def register(self, reader: Reader) -> Reader:
        if marks := self.marks.get(reader.name):
            return marks.reader
        with _lock:
            return self.add(reader, [each.info for each in self._sessions.values() if each.info])


class MemoryStore(FeedStore):
    """Keeps sessions until the process ends. For tests, and for turns that need not last."""

    any_loop = True
    encrypts = False
    checks_mail = True

    def __init__(self) -> None:
        self._sessions: dict[tuple[str, str], _Session] = {}
        self._watchers = Watchers[Key]()
        self._tracker = _Tracker(self._sessions)
        self._database: Database | None = None

    def __repr__(self) -> str:
        return "MemoryStore()"

    async def read(self, key: Key, after: int, limit: int) -> Page:
        with _lock:
            session = self._find(key)
            log_id, entries = session.logs.get(key.part) or ("", [])
            return Page(log_id, len(entries), entries[after : after + limit], session.inbox_version)

    async def append(self, key: Key, batch: Batch) -> int:
        return self._write(key, batch, {})

    async def overwrite(self, key: Key, batch: Batch, entries: Mapping[int, bytes]) -> None:
        self._write(key, batch, entries)

    def _write(self, key: Key, batch: Batch, replaced: Mapping[int, bytes]) -> int:
        with _lock:
            session = self._find(key)
            log_id, entries = session.logs.get(key.part) or (batch.log_id, [])
            mail = session.inbox_version
            if conflict := refusal(batch, session.owner, log_id, len(entries), mail):
                raise conflict
            for number, data in replaced.items():
                entries[number - 1] = data
            entries.extend(batch.entries)
            session.logs[key.part] = log_id, entries
            session.info = batch.info or session.info
            self._sessions[key[:2]] = session
            if self._tracker.marks and session.info and is_conversation(key.part):
                self._tracker.mark(
                    key.sibling(""), session.info, None if key.part else batch.expected
                )
            self._watchers.wake([key])
            if batch.release:
                self._release(key, session)
            return len(entries) if key.part == INBOX else mail

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        with _lock:
            session, now = self._find(key), time.monotonic()
            if session.owner not in (None, owner) and session.expires > now:
                return False
            session.owner, session.expires = owner, now + seconds
            self._sessions[key[:2]] = session
            return True

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        with _lock:
            session = self._find(key)
            if session.owner != owner:
                return False
            if seconds:
                session.expires = time.monotonic() + seconds
            else:
                self._release(key, session)
            return True

    async def delete(self, key: Key) -> None:
        with _lock:
            session = self._find(key)
            if key.part:
                session.logs.pop(key.part, None)
                self._watchers.wake([key])
            else:
                self._sessions.pop(key[:2], None)
                if session.info:
                    self._tracker.mark(key, None)
                self._watchers.wake(map(key.sibling, {"", *session.logs}))

    async def sessions(self, query: Query) -> list[SessionInfo]:
        with _lock:
            rows = [session.info for session in self._sessions.values() if session.info]
        return query.select(rows)

    async def logs(self) -> AsyncIterator[Key]:
        with _lock:
            keys = [Key(*names, part) for names, of in self._sessions.items() for part in of.logs]
        for key in keys:
            yield key

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._watchers.add(key, wake)

    def changes(self) -> Tracker:
        return self._tracker

    def database(self) -> Database:
        from turnlog.stores.sqlite.database import MemoryDatabase  # loaded only if it is needed

        with _lock:
            self._database = self._database or MemoryDatabase()
            return self._database

    def _find(self, key: Key) -> _Session:
        return self._sessions.get(key[:2]) or _Session()

    def _release(self, key: Key, session: _Session) -> None:
        session.owner = None
        if not session.logs:
            del self._sessions[key[:2]]
        if self._watchers:
            self._watchers.wake([key.sibling("")])
