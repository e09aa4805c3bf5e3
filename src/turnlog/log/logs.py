"""A store's logs, as one process opens and reads them."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from turnlog.errors import InvalidInput, SessionBusy, StoreError, UnknownSession, UnreadableLog
from turnlog.log.cache import PAGE, Cache, Folded, catch_up, tail_of
from turnlog.log.clock import clock_of
from turnlog.log.journal import Journal
from turnlog.log.lease import Lease
from turnlog.session.entries import Entry, decode
from turnlog.session.events import Event
from turnlog.session.history import Past
from turnlog.session.labels import LabelScope
from turnlog.session.messages import ToolResult
from turnlog.stores.encrypted import require_keys
from turnlog.stores.pages import read_range
from turnlog.stores.protocol import Key, Page, Query, SessionInfo, Store
from turnlog.tools.context import Context

logger = logging.getLogger("turnlog")

T = TypeVar("T")

# A store may have to look at all that is due to give any page of it, so those pages are long.
DUE_PAGE = 100_000
LONGEST_PAGE = 2000
FIRST_LOOK = 16  # entries, of a log that is read from its end

# To delete a session of such a name, or of such a user, would delete notes, budgets or the like.
# So none is begun or deleted. One that an earlier version has stored still opens.
_OWN_NAMES = {"\0budget", "\0call", "\0feed", "\0notes", "\0static", "\0store"}


@dataclass
class Logs:
    """A store, with this process's cache of it and the terms on which it writes.

    Attributes:
        logged_result: Set for the scratch logs of a replay, where it gives each call its result.
            No run on them reaches a tool's body or its `reconcile`, or begins a background job.
        logged_hold: Set with it. Says why the log has the call of this id held back, if it has.
    """

    store: Store
    lease_seconds: float
    busy_seconds: float
    retry_seconds: float
    listeners: Sequence[Callable[[Event], object]] = ()
    before_write: "Callable[[Logs], Awaitable[None]] | None" = None
    logged_result: Callable[[Context[Any]], ToolResult] | None = None
    logged_hold: Callable[[str], str | None] | None = None
    cache: Cache = field(default_factory=Cache, init=False)
    memo: dict[Any, Any] = field(default_factory=dict, init=False)
    scope: LabelScope | None = field(default=None, init=False)
    _has_keys: bool = field(default=False, init=False)

    @property
    def unscoped(self) -> "Logs":
        """All of the store's logs, whatever the scope of these."""
        return self

    async def check(self, key: Key) -> object:
        """Raise `UnknownSession` if the key's session is outside the scope."""
        return None

    def narrowed(self, query: Query) -> Query:
        """The query, with the labels that the scope lets an index look for."""
        return query

    async def check_keys(self) -> None:
        """Raise `WrongKey` rather than write plain text to a store that has been encrypted."""
        if not self._has_keys:
            await require_keys(self.store)
            self._has_keys = True

    async def open(self, key: Key, *, wait: bool = True) -> Journal:
        """Take the lease, and only then read the log."""
        await self.check_keys()
        if not (_OWN_NAMES.isdisjoint(key) or (await self.store.read(key, 0, 0)).version):
            refuse_own_names(key)
        if self.before_write:
            await self.before_write(self)
        lease = Lease(self.store, key, self.lease_seconds)
        cached = None if lease.is_queued_for else self.cache.take(key)  # theirs to use first
        try:
            page = await lease.acquire(self.busy_seconds if wait else 0, *tail_of(cached))
            if not cached and (cached := self.cache.take(key)):  # left by whoever we waited for
                page = await self.store.read(key, *tail_of(cached))
            log = await catch_up(self.store, key, cached, page)
        except BaseException as error:
            if cached and isinstance(error, SessionBusy):
                self.cache.put(key, cached)
            await lease.release(store_failed=isinstance(error, StoreError))
            raise
        journal = Journal(lease, key, log, self.cache, self.retry_seconds)
        journal.listeners.extend(self.listeners)
        journal.inbox_version = page.mail
        return journal

    @asynccontextmanager
    async def reading(self, key: Key) -> AsyncIterator[Folded]:
        """The state of a session, without its lease."""
        cached = self.cache.take(key)
        page = known(key, await self.store.read(key, *tail_of(cached)))
        log = await catch_up(self.store, key, cached, page)
        yield log
        self.cache.put(key, log)

    async def private_copy(self, key: Key) -> Folded:
        """The state of a session as it is now, if it exists, for a reader that takes its time."""
        with suppress(UnknownSession):
            async with self.reading(key) as log:
                state = copy(log.state)
                state.messages, state.values = state.messages.copy(), state.values.copy()
                return Folded(log.log_id, state)
        return Folded("")

    async def now(self) -> float:
        """The time on the store's clock, in Unix seconds."""
        return clock_of(await self.store.read(Key("", ""), 0, 0))()

    async def scan(self, query: Query) -> AsyncGenerator[SessionInfo, None]:
        """Every session that the query matches, page after page."""
        if query.labels:  # an encrypted store's would match nothing, in silence
            await self.unscoped.check_keys()
        if query.due is not None:
            query = query.replace(limit=DUE_PAGE)
        while (page := await self.store.sessions(query)) and page[-1] != query.after:
            for info in page:
                if query.since is not None and info.updated_at < query.since:
                    return
                if query.matches(info):  # a store need not know every filter
                    yield info
            longer = max(query.limit, min(query.limit * 4, LONGEST_PAGE))
            query = query.replace(after=page[-1], limit=longer)

    async def find(self, query: Query) -> list[SessionInfo]:
        """The first `query.limit` sessions that the query matches."""
        found: list[SessionInfo] = []
        async with aclosing(self.scan(query)) as matches:
            async for info in matches:
                found.append(info)
                if len(found) == query.limit:
                    break
        return found

    async def gather(
        self, query: Query, read: Callable[[Key], Awaitable[Sequence[T]]], limit: int | None
    ) -> list[T]:
        """What `read` finds in the sessions that match. A damaged one is left out, and logged."""
        found: list[T] = []
        async for info in self.scan(query):
            try:
                found += await read(Key(info.user, info.session))
            except UnknownSession:
                continue
            except UnreadableLog as error:
                logger.warning("One session of %r is left out. %s", info.user, error)
            if limit is not None and len(found) >= limit:
                break
        return found[:limit]


async def read_stored(store: Store, key: Key) -> list[bytes]:
    """Every entry of a log as it is stored, or none if there is no such log."""
    entries: list[bytes] = []
    first = page = await store.read(key, 0, PAGE)
    while page.log_id == first.log_id and page.version >= first.version:
        entries += page.entries
        if len(entries) >= first.version:
            return entries
        page = await store.read(key, len(entries), PAGE)
    return await read_stored(store, key)  # it was deleted or rolled back while we read


async def read_all(store: Store, key: Key) -> list[Entry]:
    """Every entry of a log, or none if there is no such log."""
    return list(map(decode, await read_stored(store, key)))


async def read_known(store: Store, key: Key) -> list[Entry]:
    """Every entry of a log that must exist."""
    if entries := await read_all(store, key):
        return entries
    raise unknown(key)


async def read_ends(store: Store, key: Key) -> AsyncGenerator[list[Entry], None]:
    """Ever longer ends of a log that must exist. The last is the whole of it."""
    size = FIRST_LOOK
    while (after := known(key, await store.read(key, 0, 0)).version - size) > 0:
        yield list(map(decode, (await read_range(store, key, after, size)).entries))
        size *= 4
    yield await read_known(store, key)


async def read_back_to(
    store: Store, key: Key, memo: dict[Any, Any], turn: int
) -> tuple[Past, Sequence[Entry]]:
    """For its writer: a log as it was before a turn, which `memo` keeps, and the entries since."""
    past = memo[Past] = memo.get(Past, Past()).before(turn)
    page = known(key, await read_range(store, key, past.state.version, 2**31))
    return past, past.advance(list(map(decode, page.entries)), turn)


def copy_id(log_id: str, entries: int) -> str:
    """The id for a new log whose first entries did not happen in it, but are copied."""
    return f"{log_id}_copy{entries}"


def copied_entries(log_id: str) -> int:
    """How many of a log's entries were copied into it."""
    count = log_id.partition("_copy")[2]
    return int(count) if count.isdecimal() else 0


def refuse_own_names(key: Key) -> None:
    """Raise if the session or its user has a name under which other logs are kept."""
    if not _OWN_NAMES.isdisjoint(key):
        raise InvalidInput(f"turnlog keeps logs of its own under the names {sorted(_OWN_NAMES)}.")


def known(key: Key, page: Page) -> Page:
    """The page, if its log exists."""
    if not page.version:
        raise unknown(key)
    return page


def unknown(key: Key) -> UnknownSession:
    """The error for a log that does not exist."""
    part = f" with a sub-agent for the call {key.part!r}" if key.part else ""
    return UnknownSession(f"The user {key.user!r} has no session {key.session!r}{part}.")
