"""A store's logs, as one process opens and reads them."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from turnlog.errors import SessionBusy, StoreError, UnknownSession
from turnlog.log import inbox
from turnlog.log.cache import PAGE, Cache, Folded, catch_up, tail_of
from turnlog.log.journal import Journal
from turnlog.log.lease import Lease
from turnlog.session.entries import Entry, Stopped, decode
from turnlog.session.events import Event
from turnlog.session.history import rewind, standing, start_of
from turnlog.session.steps import closing
from turnlog.stores.protocol import INBOX, Key, Page, Query, SessionInfo, Store

logger = logging.getLogger("turnlog")


@dataclass
class Logs:
    """A store, with this process's cache of it and the terms on which it writes."""

    store: Store
    lease_seconds: float
    busy_seconds: float
    retry_seconds: float
    listeners: Sequence[Callable[[Event], object]] = ()
    cache: Cache = field(default_factory=Cache, init=False)

    async def open(self, key: Key, *, wait: bool = True) -> Journal:
        """Take the lease, and only then read the log. Pass the journal to `close` afterwards."""
        lease, cached = Lease(self.store, key, self.lease_seconds), self.cache.take(key)
        try:
            page = await lease.acquire(self.busy_seconds if wait else 0, *tail_of(cached))
            # Whoever we waited for may have left the state in the cache.
            log = await catch_up(self.store, key, cached or self.cache.take(key), page)
        except BaseException as error:
            await lease.release(store_failed=isinstance(error, StoreError))
            raise
        journal = Journal(lease, key, log, self.cache, self.retry_seconds)
        journal.listeners.extend(self.listeners)
        journal.mail = page.mail
        return journal

    async def close(self, journal: Journal) -> None:
        """Give up the lease, then see to mail whose sender found the lease still taken."""
        count = inbox.fetched(journal)
        await journal.close()
        if inbox.may_have_mail(journal) and not journal.lease.failure:
            try:
                if (await self.store.read(journal.key.sibling(INBOX), 0, 0)).version > count:
                    await self.deliver(journal.key)
            except StoreError as error:  # the mail keeps, and the next writer reads it
                logger.warning("Could not read the inbox of %r: %s", journal.key.session, error)

    async def deliver(self, key: Key) -> None:
        """Act on the inbox, unless the session has a writer: that one will."""
        with suppress(SessionBusy):
            async with self.writing(key, wait=False):
                pass

    @asynccontextmanager
    async def writing(self, key: Key, *, wait: bool = True) -> AsyncIterator[Journal]:
        """The journal of a session, for a change that runs no turn. It commits on the way out."""
        journal = await self.open(key, wait=wait)
        try:
            if inbox.may_have_mail(journal):
                await inbox.deliver(journal)
            yield journal
            await journal.commit(last=True)
        except BaseException:
            await journal.close()
            raise
        await self.close(journal)

    @asynccontextmanager
    async def reading(self, key: Key) -> AsyncIterator[Folded]:
        """The state of a session, without its lease."""
        cached = self.cache.take(key)
        page = known(key, await self.store.read(key, *tail_of(cached)))
        log = await catch_up(self.store, key, cached, page)
        yield log
        self.cache.put(key, log)

    async def scan(self, query: Query) -> AsyncIterator[SessionInfo]:
        """Every session that the query matches, page after page."""
        while page := await self.store.sessions(query):
            for info in page:
                yield info
            query = query.replace(after=page[-1])


async def read_all(store: Store, key: Key) -> list[Entry]:
    """Every entry of a log, or none if there is no such log."""
    entries: list[Entry] = []
    first = page = await store.read(key, 0, PAGE)
    while page.log_id == first.log_id:
        entries += map(decode, page.entries)
        if len(entries) >= first.version:
            return entries
        page = await store.read(key, len(entries), PAGE)
    return await read_all(store, key)  # it was deleted while we read


async def read_known(store: Store, key: Key) -> list[Entry]:
    """Every entry of a log that must exist."""
    if entries := await read_all(store, key):
        return entries
    raise unknown(key)


async def stage_rewind(journal: Journal, turn: int) -> None:
    """Stage what takes the conversation back to before `turn`, or raise and stage nothing."""
    entries, latest = await read_known(journal.store, journal.key), journal.state.turn
    start_of(standing(entries), turn)
    if latest.status != "over":
        for entry in closing(latest, Stopped("cancelled")):
            journal.stage(entry)
            entries.append(entry)
    journal.stage(rewind(entries, journal.state, turn))


def known(key: Key, page: Page) -> Page:
    """The page, if its log exists."""
    if not page.version:
        raise unknown(key)
    return page


def unknown(key: Key) -> UnknownSession:
    """The error for a log that does not exist."""
    part = f" with a sub-agent for the call {key.part!r}" if key.part else ""
    return UnknownSession(f"The user {key.user!r} has no session {key.session!r}{part}.")
