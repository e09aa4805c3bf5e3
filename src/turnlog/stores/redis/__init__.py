"""A store in Redis, on one server or a Cluster."""

import math
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from hashlib import blake2b
from heapq import nlargest
from io import BytesIO
from typing import Any

from msgspec import json, msgpack

from turnlog.errors import InvalidInput
from turnlog.loops import PerLoop
from turnlog.stores import listing
from turnlog.stores.changes import FeedStore, Tracker
from turnlog.stores.database import Database
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.fencing import refusal
from turnlog.stores.keys import label_ids, session_id, stand_in, topic, user_id
from turnlog.stores.notifications import Notifications
from turnlog.stores.pages import PAGE_BYTES, Lines
from turnlog.stores.pool import PoolTerms
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo
from turnlog.stores.redis.buckets import BUCKETS, bucket_of, sortable
from turnlog.stores.redis.changes import RedisTracker
from turnlog.stores.redis.connection import FAILURES, Argument, Dialer, Operation
from turnlog.stores.redis.routing import Router, Routes
from turnlog.stores.renewals import RenewalConnection
from turnlog.stores.urls import store_at

_RANK_DIGITS = 48


class RedisStore(FeedStore):
    """Keeps sessions in Redis 6.2 or later. A Cluster is found through any of its nodes.

    Args:
        url: `redis://` or `rediss://`, with redis-py's connection options and these: `prefix`,
            `expire` (the seconds after which an idle session is removed), `durable=false` (accept a
            server that may lose data), `index` (the percent-encoded URL of a SQLite or Postgres
            database for search and reports; by default a file in `.turnlog/`), `timeout` and
            `connections`.

    Raises:
        InvalidInput: An option in the URL cannot be used.
    """

    any_loop = True
    encrypts = False
    checks_mail = True

    def __init__(self, url: str) -> None:
        self._endpoint = endpoint = Endpoint(url, "Redis", FAILURES)
        self._prefix = endpoint.take("prefix", "turnlog") + ":"
        if "{" in self._prefix or "}" in self._prefix:
            raise InvalidInput(f"prefix={self._prefix[:-1]!r} must have no braces.")
        self._lifetime = _milliseconds(endpoint.take_number("expire") or 0)
        self._index = _index_of(endpoint, self._prefix)
        self._tracker = RedisTracker(self._on_buckets)
        terms = PoolTerms(endpoint)
        dialer = Dialer(endpoint, expires=self._lifetime > 0)
        routes, prefix = Routes(dialer.seed), self._prefix
        self._routers = PerLoop(lambda: aclosing(Router(dialer, routes, terms)))
        self._renewals = RenewalConnection(lambda: self.read(Key("", ""), 0, 0))
        self._notifications = Notifications(
            endpoint, lambda watchers: routes.subscribe(dialer, prefix, watchers)
        )

    def __repr__(self) -> str:
        return f"RedisStore({self._endpoint.name!r})"

    async def read(self, key: Key, after: int, limit: int) -> Page:
        return _page(await self._on(session_id(key), "read", key.part, after, limit, PAGE_BYTES))

    async def append(self, key: Key, batch: Batch) -> int:
        return await self._write("append", key, batch)

    async def overwrite(self, key: Key, batch: Batch, entries: Mapping[int, bytes]) -> None:
        pairs: list[Argument] = [item for pair in entries.items() for item in pair]
        await self._write("overwrite", key, batch, *pairs, len(entries))

    async def _write(self, operation: str, key: Key, batch: Batch, *more: Argument) -> int:
        def accept(reply: Any) -> int:
            if isinstance(reply, int):
                return reply
            holder, log_id, version = reply
            conflict = refusal(batch, holder.decode(), log_id.decode(), version)
            assert conflict
            raise conflict

        session = session_id(key)
        inbox_version: int = await self._on(
            session,
            *(operation, self._prefix, session, key.part, batch.log_id, batch.expected),
            *(batch.owner or "", "" if batch.mail is None else batch.mail, int(batch.release)),
            *self._index_row(session, batch.info),
            *batch.entries,
            *more,
            accept=accept,
            sends=sum(len(data) for data in (*batch.entries, *more) if type(data) is bytes),
        )
        return inbox_version

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        return await self.acquire(key, owner, seconds, 0, 0) is not None

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        await self._renewals.open()
        arguments = key.part, after, limit, PAGE_BYTES, owner, _milliseconds(seconds)
        reply = await self._on(session_id(key), "acquire", *arguments)
        return None if reply is None else _page(reply)

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        session, span = session_id(key), _milliseconds(seconds)
        return bool(await self._on(session, "renew", self._prefix, session, owner, span))

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        wanted = [(session_id(key), owner) for key, owner in leases]
        arguments: dict[int, list[Argument]] = {}
        for lease in wanted:
            start: list[Argument] = ["renew_many", _milliseconds(seconds)]
            arguments.setdefault(bucket_of(lease[0]), start).extend(lease)
        held = {b: iter(reply) for b, reply in (await self._on_buckets(arguments)).items()}
        return [bool(next(held[bucket_of(session)])) for session, _ in wanted]

    async def delete(self, key: Key) -> None:
        session = session_id(key)
        await self._on(session, "delete", self._prefix, session, key.part)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        async def fetch(query: Query) -> list[tuple[str, bytes]]:
            group = ("" if query.user is None else user_id(query.user)) + (query.status or "")[:1]
            if query.labels and query.user is None:  # the engine applies the other filters
                group = "#" + label_ids(query.labels)[0]
            time, session = listing.bound(query) or (math.inf, "")
            limit = min(query.limit, 2**32)  # Lua would pass a huge one on as a float.
            found = await self._list("sessions", group, sortable(time) + session, limit)
            return _rows(nlargest(limit, found))

        if query.due is not None:
            return query.select(listing.decode_rows(_rows(await self._list("due", query.due))))
        return await listing.page(query, fetch)

    async def logs(self) -> AsyncIterator[Key]:
        cursors = dict.fromkeys(range(BUCKETS), b"0")
        while cursors:
            replies = await self._on_buckets({b: ("logs", at) for b, at in cursors.items()})
            cursors = {b: reply[0] for b, reply in replies.items() if reply[0] != b"0"}
            for name in (name.decode() for reply in replies.values() for name in reply[1:]):
                yield stand_in(name[:32], name[32:])

    async def purge(self, *, force: bool = False) -> None:
        if await self._index.is_set_up():
            await self._index.purge(force=force)

    async def read_many(self, starts: Sequence[tuple[Key, int]], limit: int) -> list[Page]:
        ids = [session_id(key) for key, _ in starts]
        logs: dict[int, list[tuple[str, str, int]]] = {}
        for id, (key, after) in zip(ids, starts, strict=True):
            logs.setdefault(bucket_of(id), []).append((id, key.part, after))
        replies = await self._on_buckets(
            {b: ["read_many", json.encode(logs[b]), limit, PAGE_BYTES] for b in logs}
        )
        pages = {bucket: _pages(*reply) for bucket, reply in replies.items()}
        return [next(pages[bucket_of(id)]) for id in ids]

    def changes(self) -> Tracker:
        return self._tracker

    def database(self) -> Database | None:
        return self._index.database()

    def fingerprint(self) -> Hashable:
        return self._endpoint.name, self._prefix

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self._notifications.watch(topic(key), wake)

    async def aclose(self) -> None:
        await self._notifications.aclose()
        self._renewals.closed()
        await self._routers.aclose()
        await self._index.aclose()

    def _index_row(self, session: str, info: SessionInfo | None) -> tuple[Argument, ...]:
        if info is None:
            return "", "", "", 0, ""
        stem = user_id(info.user) + info.status[0] + sortable(info.updated_at) + session
        lifetime = self._lifetime if info.status == "idle" and info.due is None else 0
        due, labels = "" if info.due is None else info.due, "".join(label_ids(info.labels))
        return listing.encode_info(info), stem, due, lifetime, labels

    async def _list(self, *arguments: Argument) -> list[bytes]:
        """What a listing finds in all buckets: for each session, its rank and then its row."""
        replies = await self._on_buckets(dict.fromkeys(range(BUCKETS), arguments))
        return [found for reply in replies.values() for found in reply.splitlines()]

    async def _on(
        self,
        session: str,
        *arguments: Argument,
        accept: Callable[[Any], Any] = lambda reply: reply,
        sends: int = 0,
    ) -> Any:
        """Run an operation of the script on a session."""
        router = await self._routers.get()
        with self._endpoint.explaining:
            operation = self._operation(bucket_of(session), session, arguments)
            return await router.run(operation, accept, sends)

    async def _on_buckets(self, arguments: Mapping[int, Sequence[Argument]]) -> dict[int, Any]:
        """Run an operation of the script on each of these buckets."""
        router = await self._routers.get()
        with self._endpoint.explaining:
            return await router.run_many([self._operation(b, "", a) for b, a in arguments.items()])

    def _operation(self, bucket: int, session: str, arguments: Sequence[Argument]) -> Operation:
        start = f"{self._prefix}{{{bucket}}}:"
        keys = [start + name for name in (session, "index", "due", "expiry", "labels")]
        return Operation(bucket, keys, arguments)


def _index_of(endpoint: Endpoint, prefix: str) -> FeedStore:
    """The SQL store whose database holds the tables that are derived from this one."""
    name = blake2b(f"{endpoint.name} {prefix}".encode(), digest_size=6).hexdigest()
    url = endpoint.take("index", f"sqlite:///.turnlog/index-{name}.db")
    if not (
        url.startswith(("sqlite:", "postgres")) and isinstance(store := store_at(url), FeedStore)
    ):
        raise InvalidInput("index= is the percent-encoded URL of a SQLite or Postgres database.")
    return store


def _rows(found: Iterable[bytes]) -> list[tuple[str, bytes]]:
    """The session's id and its `info`, from each that a listing found."""
    return [(one[16:_RANK_DIGITS].decode(errors="replace"), one[_RANK_DIGITS:]) for one in found]


def _page(reply: list[Any]) -> Page:
    log_id, version, inbox_version, now, *entries = reply
    return Page(log_id.decode(), version, entries, inbox_version, float(now))


def _pages(heads: bytes, *entries: bytes) -> Iterator[Page]:
    read = BytesIO(b"\n".join(entries)).read
    for log_id, version, sizes in msgpack.decode(heads):
        yield Page(log_id, version, Lines(read(sum(sizes) + len(sizes)), sizes))


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
