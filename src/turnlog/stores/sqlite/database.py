"""`Database` in SQLite: in a store's file, or in memory."""

import asyncio
import re
import sqlite3
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from turnlog.errors import StoreError
from turnlog.stores.database import Database, Statement
from turnlog.stores.sqlite.worker import ERASE, READ, WRITE, Worker

T = TypeVar("T")


def _fetch(db: sqlite3.Connection, sql: str, values: Sequence[object]) -> list[Any]:
    """`Database.fetch`, on a connection."""
    return db.execute(_numbered(sql), values).fetchall()


def _write(db: sqlite3.Connection, statements: Sequence[Statement]) -> None:
    """`Database.write`, in a transaction that is open."""
    for sql, rows in statements:
        if len(rows) == 1:  # `executemany` takes no definitions
            db.execute(_numbered(sql), rows[0])
        elif rows:
            db.executemany(_numbered(sql), rows)


def _numbered(sql: str) -> str:
    return re.sub(r"\$(?=\d)", "?", sql)


class FileDatabase(Database):
    """The file of a store, through its worker."""

    dialect = "sqlite"

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def fetch(self, sql: str, *values: object) -> Sequence[Sequence[Any]]:
        return await self._worker.run(READ, _fetch, sql, values)

    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> None:
        await self._worker.run(ERASE if erases else WRITE, _write, statements)


class MemoryDatabase(Database):
    """SQLite that writes to no file."""

    dialect = "sqlite"

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(
            "PRAGMA temp_store = MEMORY;"
            "CREATE TABLE turnlog_projections "
            "(name PRIMARY KEY, version, since, batch NOT NULL, tables)"
        )
        self._lock = threading.Lock()

    def __del__(self) -> None:
        self._db.close()

    async def fetch(self, sql: str, *values: object) -> Sequence[Sequence[Any]]:
        return await asyncio.to_thread(self._transact, _fetch, sql, values)

    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> None:
        await asyncio.to_thread(self._transact, _write, statements)

    def _transact(self, call: Callable[..., T], *arguments: object) -> T:
        try:
            with self._lock, self._db:
                self._db.execute("BEGIN")
                return call(self._db, *arguments)
        except sqlite3.Error as error:
            raise StoreError(f"SQLite failed in memory: {error}") from None
