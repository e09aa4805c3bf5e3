"""A store in Postgres, reached directly or through a transaction pooler."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from turnlog.loops import PerLoop
from turnlog.stores import listing
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.fencing import refusal
from turnlog.stores.keys import session_id, topic
from turnlog.stores.notifications import Notifications
from turnlog.stores.pool import Pool
from turnlog.stores.postgres.connection import FAILURES, LOST, Link, dial, subscribe
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo, Store

T = TypeVar("T")

_READ = "SELECT * FROM turnlog_read($1, $2, $3, $4, $5, $6)"
_APPEND = "SELECT * FROM turnlog_append($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)"
_RENEW = "SELECT turnlog_renew($1, $2, $3)"
_DELETE = "SELECT turnlog_delete($1, $2)"


class PostgresStore(Store):
    """Keeps sessions in Postgres, in tables named `turnlog_…` that it creates at first use.

    Args:
        url: `postgresql://`, with asyncpg's connection options, `timeout` and `connections`.
    """

    any_loop = True

    def __init__(self, url: str) -> None:
        self._endpoint = endpoint = Endpoint(url, "Postgres", FAILURES)
        # libpq's name, which hosted URLs carry. asyncpg would send it on as a server setting.
        endpoint.timeout = endpoint.take_number("connect_timeout") or endpoint.timeout
        size = endpoint.take_pool_size()
        self._pools = PerLoop(lambda: aclosing(Pool(lambda: dial(endpoint), LOST, size)))
        self._feed = Notifications(endpoint, lambda watchers: subscribe(endpoint, watchers))

    def __repr__(self) -> str:
        return f"PostgresStore({self._endpoint.name!r})"

    async def read(self, key: Key, after: int, limit: int) -> Page:
        return await self._read(key, after, limit, None, None) or Page()

    async def append(self, key: Key, batch: Batch) -> int:
        values = (
            *(session_id(key), key.part, batch.log_id, batch.expected, batch.owner, batch.release),
            *(b"".join(batch.entries), [str(len(entry)) for entry in batch.entries]),
            *(listing.row(batch.info) if batch.info else [None] * 5),
        )

        async def write(link: Link) -> int:
            [(mail, holder, log_id, version)] = await link.call(_APPEND, *values)
            if conflict := refusal(batch, holder, log_id, version or 0):
                raise conflict
            return int(mail)

        return await self._run(write)

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        return await self.acquire(key, owner, seconds, 0, 0) is not None

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        return await self._read(key, after, limit, owner, seconds)

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        [(held,)] = await self._run(lambda link: link.call(_RENEW, session_id(key), owner, seconds))
        return bool(held)

    async def delete(self, key: Key) -> None:
        await self._run(lambda link: link.call(_DELETE, session_id(key), key.part))

    async def sessions(self, query: Query) -> list[SessionInfo]:
        # Not prepared, because the best index depends on the values.
        statement, values = listing.select(query, "$")
        rows = await self._run(lambda link: link.connection.fetch(statement, *values))
        return [listing.decode_info(info) for (info,) in rows]

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._feed.watch(topic(key), wake)

    async def aclose(self) -> None:
        await self._feed.aclose()
        await self._pools.aclose()

    async def _read(
        self, key: Key, after: int, limit: int, owner: str | None, seconds: float | None
    ) -> Page | None:
        values = session_id(key), key.part, after, limit, owner, seconds
        rows = await self._run(lambda link: link.call(_READ, *values))
        if not rows:
            return None
        log_id, version, mail, _ = rows[0]
        return Page(log_id, version, [row[3] for row in rows if row[3] is not None], mail)

    async def _run(self, operation: Callable[[Link], Awaitable[T]]) -> T:
        pool = await self._pools.get()
        return await self._endpoint.bounded(pool.run(operation))
