"""A store in one SQLite file, which the processes of one machine can share."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path

from turnlog.errors import InvalidInput, StoreError
from turnlog.stores import listing
from turnlog.stores.changes import FeedStore, Tracker
from turnlog.stores.database import Database
from turnlog.stores.keys import session_id, stand_in, topic
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo
from turnlog.stores.sql_changes import SQLiteTracker
from turnlog.stores.sqlite import file, tables
from turnlog.stores.sqlite.database import FileDatabase
from turnlog.stores.sqlite.worker import ALONE, ERASE, LEASE, READ, WRITE, Worker


class SQLiteStore(FeedStore):
    """Keeps sessions in a file. Every append is on the disk before it returns.

    Args:
        path: The file, on a local disk. It is created at first use, readable only by its owner. The
            default is `.turnlog/sessions.db`, in a folder that git ignores.
        timeout: How many seconds to wait while another process holds the file.

    Raises:
        InvalidInput: `path` is empty or `":memory:"`.
    """

    any_loop = True
    encrypts = False
    checks_mail = True

    def __init__(self, path: str | os.PathLike[str] | None = None, *, timeout: float = 10) -> None:
        if path in ("", ":memory:"):
            raise InvalidInput(f'{path!r} names no file. Give a path, or use "memory://".')
        self.path = Path(path or ".turnlog/sessions.db").expanduser().absolute()
        self._timeout = timeout
        self._worker = Worker(self.path, hide=self.path.parent.name == ".turnlog", timeout=timeout)

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    async def read(self, key: Key, after: int, limit: int) -> Page:
        return await self._worker.run(READ, tables.read, session_id(key), key.part, after, limit)

    async def append(self, key: Key, batch: Batch) -> int:
        arguments, size = (session_id(key), key.part, batch), sum(map(len, batch.entries))
        return await self._worker.run(WRITE, tables.append, *arguments, size=size)

    async def overwrite(self, key: Key, batch: Batch, entries: Mapping[int, bytes]) -> None:
        arguments = session_id(key), key.part, batch, entries
        await self._worker.run(WRITE, tables.overwrite, *arguments)

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        return await self._worker.run(LEASE, tables.lease, session_id(key), owner, seconds)

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        return await self._worker.run(LEASE, tables.renew, session_id(key), owner, seconds)

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        rows = [(session_id(key), owner) for key, owner in leases]
        return await self._worker.run(LEASE, tables.renew_many, rows, seconds)

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        return await self._worker.run(
            LEASE, tables.acquire, session_id(key), key.part, owner, seconds, after, limit
        )

    async def delete(self, key: Key) -> None:
        access = WRITE if key.part else ERASE
        await self._worker.run(access, tables.delete, session_id(key), key.part)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        return await listing.page(query, partial(self._worker.run, READ, tables.sessions))

    async def logs(self) -> AsyncIterator[Key]:
        last = ("", "")
        while found := await self._worker.run(READ, tables.logs, *last):
            for last in found:
                yield stand_in(*last)

    async def purge(self, *, force: bool = False) -> None:
        await self._worker.run(ALONE, file.vacuum, force)
        await self._worker.run(ALONE, file.empty_wal)

    async def is_set_up(self) -> bool:
        try:
            return await asyncio.to_thread(file.is_set_up, self.path, self._timeout)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"SQLite cannot use {self.path}: {error}") from None

    async def read_many(self, starts: Sequence[tuple[Key, int]], limit: int) -> list[Page]:
        logs = [(session_id(key), key.part, after) for key, after in starts]
        return await self._worker.run(READ, tables.read_many, logs, limit)

    def changes(self) -> Tracker:
        return SQLiteTracker(self.database())

    def database(self) -> Database:
        return FileDatabase(self._worker)

    def fingerprint(self) -> Hashable:
        return str(self.path)

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._worker.watch(topic(key), wake)

    async def aclose(self) -> None:
        await self._worker.aclose()
