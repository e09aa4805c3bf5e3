"""A store in Postgres, reached directly or through a transaction pooler."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from msgspec import json

from turnlog.loops import PerLoop
from turnlog.stores import listing
from turnlog.stores.batching import Batcher
from turnlog.stores.changes import FeedStore, Tracker
from turnlog.stores.database import Database, Statement
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.fencing import refusal
from turnlog.stores.keys import session_id, stand_in, topic
from turnlog.stores.notifications import Notifications
from turnlog.stores.pages import PAGE_BYTES, Lines, page_of
from turnlog.stores.pool import Pool, PoolTerms
from turnlog.stores.postgres import schema
from turnlog.stores.postgres.connection import (
    DEADLOCK,
    FAILURES,
    LOST,
    Link,
    connect,
    dial,
    subscribe,
)
from turnlog.stores.postgres.options import take_options
from turnlog.stores.postgres.requests import Append, Read, Rows, send, send_many
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo
from turnlog.stores.renewals import RenewalConnection
from turnlog.stores.sql_changes import PostgresTracker

T = TypeVar("T")

_READ_MANY = "SELECT * FROM turnlog_read_many($1, $2, $3)"
_LOGS = """
SELECT session, part FROM turnlog_logs WHERE (session, part) > ($1, $2)
ORDER BY session, part LIMIT 1000
"""
_RENEW = "SELECT turnlog_renew($1, $2, $3)"
_RENEW_MANY = "SELECT * FROM turnlog_renew_unlocked($1, $2, $3)"
# A client that freezes in a transaction must not keep its locks.
_BEGIN = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '5s'"
_INDEXING = 4  # a byte that is indexed gets this many times as long as one that is only sent
_DELETE = "SELECT turnlog_delete($1, $2)"


class _Database(Database):
    dialect = "postgres"

    def __init__(self, run: Callable[..., Awaitable[Any]]) -> None:
        self._run = run

    async def fetch(self, sql: str, *values: object) -> Sequence[Sequence[Any]]:
        rows: list[Any] = await self._run(lambda link: link.connection.fetch(sql, *values))
        return rows

    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> None:
        async def transact(link: Link) -> None:
            await link.connection.execute(_BEGIN)
            for sql, rows in statements:
                if rows:
                    await link.connection.executemany(sql, rows)
            await link.connection.execute("COMMIT")  # the pool drops a connection that has failed

        if len(statements) == 1 and len(statements[0][1]) == 1:
            await self.fetch(statements[0][0], *statements[0][1][0])
        else:
            values = (value for _, rows in statements for row in rows for value in row)
            size = sum(len(value) for value in values if isinstance(value, str | bytes))
            await self._run(transact, size * _INDEXING)


class PostgresStore(FeedStore):
    """Keeps sessions in Postgres, in tables named `turnlog_…` that it creates at first use.

    Args:
        url: `postgresql://`, with libpq's connection options, `timeout` and `connections`.
    """

    any_loop = True
    encrypts = False
    checks_mail = True

    def __init__(self, url: str) -> None:
        self._endpoint = endpoint = Endpoint(url, "Postgres", FAILURES)
        self._options = options = take_options(endpoint)
        terms, open_link = PoolTerms(endpoint), partial(dial, endpoint, options)
        self._batchers = PerLoop(
            lambda: aclosing(Batcher(Pool(open_link, LOST, terms), send, send_many))
        )
        self._url = endpoint.url  # once the options have been taken out
        self._renewals = RenewalConnection(lambda: self.renew_many([], 1))
        self._awaited: set[tuple[Key, str]] = set()
        self._notifications = Notifications(endpoint, partial(subscribe, endpoint, options))

    def __repr__(self) -> str:
        return f"PostgresStore({self._endpoint.name!r})"

    async def read(self, key: Key, after: int, limit: int) -> Page:
        return await self._read(Read(session_id(key), key.part, after, limit)) or Page()

    async def append(self, key: Key, batch: Batch) -> int:
        return await self._write(Append(session_id(key), key.part, batch))

    async def overwrite(self, key: Key, batch: Batch, entries: Mapping[int, bytes]) -> None:
        await self._write(Append(session_id(key), key.part, batch, entries))

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        return await self.acquire(key, owner, seconds, 0, 0) is not None

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        await self._renewals.open()
        return await self._read(Read(session_id(key), key.part, after, limit, owner, seconds))

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        [(held,)] = await self._call(_RENEW, session_id(key), owner, seconds)
        return bool(held)

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        sessions, owners = [session_id(key) for key, _ in leases], [owner for _, owner in leases]
        rows = await self._call(_RENEW_MANY, sessions, owners, seconds)
        renewed = {(session, owner): is_renewed for session, owner, is_renewed in rows}
        found = map(renewed.get, zip(sessions, owners, strict=True))
        return [
            is_renewed is not None and (is_renewed or await self._renew_locked(key, owner, seconds))
            for (key, owner), is_renewed in zip(leases, found, strict=True)
        ]

    async def _renew_locked(self, key: Key, owner: str, seconds: float) -> bool:
        """Wait for a lease's row, unless an earlier round still does: each takes a connection."""
        if (key, owner) in self._awaited:
            return True
        self._awaited.add((key, owner))
        try:
            return await self.renew(key, owner, seconds)
        finally:
            self._awaited.discard((key, owner))

    async def delete(self, key: Key) -> None:
        await self._call(_DELETE, session_id(key), key.part)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        async def fetch(query: Query) -> list[Any]:
            # Not prepared, because the best index depends on the values.
            statement, values = listing.select(query, "$")
            return await self._run(lambda link: link.connection.fetch(statement, *values))

        return await listing.page(query, fetch)

    async def logs(self) -> AsyncIterator[Key]:
        async def following(session: str, part: str) -> Sequence[Any]:
            return await self._call(_LOGS, session, part)

        last = ("", "")
        while found := await following(*last):
            for last in found:
                yield stand_in(*last)

    async def is_set_up(self) -> bool:
        async def look() -> bool:
            link = await connect(self._endpoint, self._options)
            try:
                return await schema.is_set_up(link.connection)
            finally:
                await link.abort()

        return await self._endpoint.bounded(look())

    async def read_many(self, starts: Sequence[tuple[Key, int]], limit: int) -> list[Page]:
        logs = [{"session": session_id(k), "part": k.part, "after": after} for k, after in starts]
        rows = await self._call(_READ_MANY, json.encode(logs).decode(), limit, PAGE_BYTES)
        pages = [Page(id, version, Lines(joined, sizes)) for id, version, joined, sizes in rows]
        others = {  # that have an entry that is large, or missing
            place: self.read(key, after, limit)
            for place, ((key, after), page) in enumerate(zip(starts, pages, strict=True))
            if len(page.entries) < min(page.version - after, limit)
        }
        for place, page in zip(others, await asyncio.gather(*others.values()), strict=True):
            pages[place] = page
        return pages

    def changes(self) -> Tracker:
        return PostgresTracker(self.database(), self._call)

    def database(self) -> Database:
        return _Database(self._run)

    def fingerprint(self) -> Hashable:
        return self._url

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._notifications.watch(topic(key), wake)

    async def aclose(self) -> None:
        await self._notifications.aclose()
        self._renewals.closed()
        await self._batchers.aclose()

    async def _read(self, read: Read) -> Page | None:
        batcher = await self._batchers.get()
        with self._endpoint.explaining:
            return await batcher.run(read, partial(_page, read))

    async def _write(self, append: Append) -> int:
        batcher, size = await self._batchers.get(), sum(map(len, append.batch.entries))
        if append.replaced:
            size += sum(map(len, append.replaced.values()))
        with self._endpoint.explaining:
            return await batcher.run(append, partial(_inbox_version, append.batch), size)

    async def _call(self, statement: str, *values: object) -> list[Any]:
        return await self._run(lambda link: link.call(statement, *values))

    async def _run(self, operation: Callable[[Link], Awaitable[T]], sends: int = 0) -> T:
        pool = (await self._batchers.get()).pool
        with self._endpoint.explaining:
            with suppress(DEADLOCK):  # an older worker's batch locks in another order
                return await pool.run(operation, sends)
            return await pool.run(operation, sends)


def _inbox_version(batch: Batch, rows: Rows) -> int:
    [(_, inbox_version, log_id, version, holder, *_)] = rows
    if inbox_version is None:
        conflict = refusal(batch, holder, log_id, version or 0)
        assert conflict
        raise conflict
    return int(inbox_version)


def _page(read: Read, rows: Rows) -> Page | None:
    if not rows:
        return None
    _, inbox_version, log_id, version, _, now, number, _ = rows[0]
    numbered = [row[6:] for row in rows] if number else ()
    entries = page_of(numbered, read.after, min(version or 0, read.after + read.most))
    return Page(log_id or "", version or 0, entries, inbox_version or 0, now)
