"""A store in Redis, on one server or a Cluster."""

import asyncio
import math
import struct
from collections.abc import Callable
from contextlib import aclosing
from heapq import nlargest
from typing import Any

from turnlog.errors import InvalidInput
from turnlog.loops import PerLoop
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.fencing import refusal
from turnlog.stores.keys import session_id, topic, user_id
from turnlog.stores.listing import bound, decode_info, encode_info
from turnlog.stores.notifications import Notifications
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo, Store
from turnlog.stores.redis.connection import FAILURES, Argument, Dialer
from turnlog.stores.redis.routing import Router, Routes

_BUCKETS = 32
_RANK_DIGITS = 48


class RedisStore(Store):
    """Keeps sessions in Redis 6.2 or later. A Cluster is found through any of its nodes.

    Args:
        url: `redis://` or `rediss://`, with redis-py's connection options and these: `prefix`,
            `expire` (the seconds after which an idle session is removed), `durable=false` (accept
            a server that may lose data), `timeout` and `connections`.
    """

    any_loop = True

    def __init__(self, url: str) -> None:
        self._endpoint = endpoint = Endpoint(url, "Redis", FAILURES)
        self._prefix = endpoint.take("prefix", "turnlog") + ":"
        if "{" in self._prefix or "}" in self._prefix:
            raise InvalidInput(f"prefix={self._prefix[:-1]!r} must have no braces.")
        self._lifetime = _milliseconds(endpoint.take_number("expire") or 0)
        size = endpoint.take_pool_size()
        dialer = Dialer(endpoint, expires=self._lifetime > 0)
        routes, prefix = Routes(dialer.seed), self._prefix
        self._routers = PerLoop(lambda: aclosing(Router(dialer, routes, size)))
        self._feed = Notifications(
            endpoint, lambda watchers: routes.subscribe(dialer, prefix, watchers)
        )

    def __repr__(self) -> str:
        return f"RedisStore({self._endpoint.name!r})"

    async def read(self, key: Key, after: int, limit: int) -> Page:
        return _page(await self._on(session_id(key), "read", key.part, after, limit))

    async def append(self, key: Key, batch: Batch) -> int:
        def accept(reply: Any) -> int:
            if isinstance(reply, int):
                return reply
            holder, log_id, version = reply
            conflict = refusal(batch, holder.decode(), log_id.decode(), version)
            assert conflict
            raise conflict

        session = session_id(key)
        mail: int = await self._on(
            session,
            *("append", self._prefix, session, key.part, batch.log_id, batch.expected),
            *(batch.owner or "", int(batch.release), *self._line(session, batch.info)),
            *batch.entries,
            accept=accept,
        )
        return mail

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        return await self.acquire(key, owner, seconds, 0, 0) is not None

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        span = _milliseconds(seconds)
        reply = await self._on(session_id(key), "acquire", key.part, after, limit, owner, span)
        return None if reply is None else _page(reply)

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        session, span = session_id(key), _milliseconds(seconds)
        return bool(await self._on(session, "renew", self._prefix, session, owner, span))

    async def delete(self, key: Key) -> None:
        session = session_id(key)
        await self._on(session, "delete", self._prefix, session, key.part)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        if query.due is not None:
            lines = await self._lines("due", query.due)
            return query.select([decode_info(line[_RANK_DIGITS:]) for line in lines])
        group = ("" if query.user is None else user_id(query.user)) + (query.status or "")[:1]
        time, session = bound(query) or (math.inf, "")
        limit = min(query.limit, 2**32)  # Lua would pass a huge one on as a float.
        lines = await self._lines("sessions", group, _sortable(time) + session, limit)
        return [decode_info(line[_RANK_DIGITS:]) for line in nlargest(limit, lines)]

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._feed.watch(topic(key), wake)

    async def aclose(self) -> None:
        await self._feed.aclose()
        await self._routers.aclose()

    def _line(self, session: str, info: SessionInfo | None) -> tuple[Argument, ...]:
        if info is None:
            return "", "", "", 0
        stem = user_id(info.user) + info.status[0] + _sortable(info.updated_at) + session
        lifetime = self._lifetime if info.status == "idle" and info.due is None else 0
        return encode_info(info), stem, "" if info.due is None else info.due, lifetime

    async def _lines(self, *arguments: Argument) -> list[bytes]:
        replies = await asyncio.gather(
            *(self._on("", *arguments, bucket=bucket) for bucket in range(_BUCKETS))
        )
        return [line for reply in replies for line in reply.splitlines()]

    async def _on(
        self,
        session: str,
        *arguments: Argument,
        bucket: int | None = None,
        accept: Callable[[Any], Any] = lambda reply: reply,
    ) -> Any:
        """Run an operation of the script on a session, or else on a whole bucket."""
        if bucket is None:
            bucket = int(session[:2], 16) % _BUCKETS
        start = f"{self._prefix}{{{bucket}}}:"
        keys = [start + name for name in (session, "index", "due", "expiry")]
        router = await self._routers.get()
        return await self._endpoint.bounded(router.run(bucket, keys, arguments, accept))


def _page(reply: list[Any]) -> Page:
    log_id, version, mail, *entries = reply
    return Page(log_id.decode(), version, entries, mail)


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _sortable(time: float) -> str:
    """16 hex digits that sort as the number does."""
    bits = int.from_bytes(struct.pack(">d", time))
    return f"{2**64 - 1 - bits if time < 0 else 2**63 | bits:016x}"
