"""A store in one SQLite file, which the processes of one machine can share."""

import os
from collections.abc import Callable
from pathlib import Path

from turnlog.errors import InvalidInput
from turnlog.stores import listing
from turnlog.stores.keys import session_id, topic
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo, Store
from turnlog.stores.sqlite import tables
from turnlog.stores.sqlite.worker import Access, Worker


class SQLiteStore(Store):
    """Keeps sessions in a file. Every append is on the disk before it returns.

    Args:
        path: The file, on a local disk. It is created at first use, readable only by its owner.
            The default is `.turnlog/sessions.db`, in a folder that git ignores.
        timeout: How many seconds to wait while another process holds the file.
    """

    any_loop = True

    def __init__(self, path: str | os.PathLike[str] | None = None, *, timeout: float = 10) -> None:
        if path in ("", ":memory:"):
            raise InvalidInput(f'{path!r} names no file. Give a path, or use "memory://".')
        self.path = Path(path or ".turnlog/sessions.db").expanduser().absolute()
        self._worker = Worker(self.path, hide=path is None, timeout=timeout)

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    async def read(self, key: Key, after: int, limit: int) -> Page:
        return await self._worker.run(
            Access.READ, tables.read, session_id(key), key.part, after, limit
        )

    async def append(self, key: Key, batch: Batch) -> int:
        return await self._worker.run(Access.WRITE, tables.append, session_id(key), key.part, batch)

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        return await self._worker.run(Access.LEASE, tables.lease, session_id(key), owner, seconds)

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        return await self._worker.run(Access.LEASE, tables.renew, session_id(key), owner, seconds)

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        return await self._worker.run(
            Access.LEASE, tables.acquire, session_id(key), key.part, owner, seconds, after, limit
        )

    async def delete(self, key: Key) -> None:
        access = Access.WRITE if key.part else Access.ERASE
        await self._worker.run(access, tables.delete, session_id(key), key.part)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        return await self._worker.run(Access.READ, tables.sessions, *listing.select(query, "?"))

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._worker.watch(topic(key), wake)

    async def aclose(self) -> None:
        await self._worker.aclose()
