"""A store that encrypts all that it passes on to another, and the rotation of its keys."""

import asyncio
import base64
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from turnlog.errors import Conflict, StoreError, UnreadableLog, WrongKey
from turnlog.stores.changes import (
    OWN_PREFIX,
    Acknowledgement,
    Backlog,
    Change,
    FeedStore,
    Reader,
    Tracker,
    drop_derived,
    read_many,
)
from turnlog.stores.keyring import Keyring
from turnlog.stores.keys import session_id, topic
from turnlog.stores.listing import is_still_listed
from turnlog.stores.protocol import Batch, Key, Page, Query, SessionInfo, Store
from turnlog.stores.urls import store_at

logger = logging.getLogger("turnlog")

# Each entry of this log lists the ids of the keys that are in use. It alone is not encrypted.
KEYS_IN_USE = Key("\0store", "\0keys", "keys")

# What the inner store needs of a row, to index it. The whole row goes encrypted into its `title`.
PLAIN_FIELDS = ("user", "session", "status", "created_at", "updated_at", "due", "reason")

MAX_RACES = 100
_AT_ONCE = 32
_PAGE = 1000
_TITLE = "encrypted:"
_SHORTEST_TITLE = 100  # more than any title that is a user's words

_Job = Callable[[], Awaitable[int]]


class Encrypted(FeedStore):
    """Encrypts a store's entries, titles and labels with AES-256-GCM.

    The names of users and sessions, statuses, times and sizes stay readable in the store. Sessions
    that were stored plain can still be read, and `rotate` encrypts them. It needs the extra
    `turnlog[encryption]`.

    Args:
        store: A URL or a `Store`.
        keys: Each is 32 bytes, or their base64 or hex text. The first encrypts; all decrypt.

    Raises:
        InvalidInput: A key has another form. A key that is not the store's raises `WrongKey`
            at first use, before anything is written.
    """

    encrypts = True

    def __init__(self, store: str | Store, keys: Sequence[bytes | str] | Keyring) -> None:
        inner = store_at(store)
        self.store: Store = inner.store if isinstance(inner, Encrypted) else inner
        self.any_loop, self.poll_seconds = self.store.any_loop, self.store.poll_seconds
        self.checks_mail = self.store.checks_mail
        self._keys = keys if isinstance(keys, Keyring) else Keyring(keys)
        self._may_read = self._may_write = False

    def __repr__(self) -> str:
        return f"Encrypted({self.store!r})"

    @property
    def path(self) -> Path | None:
        """The inner store's file, if it has one."""
        return getattr(self.store, "path", None)

    async def read(self, key: Key, after: int, limit: int) -> Page:
        await self._check_keys()
        return self._open_page(key, after, await self.store.read(key, after, limit))

    async def read_many(self, starts: Sequence[tuple[Key, int]], limit: int) -> list[Page]:
        await self._check_keys()
        pages = await read_many(self.store, starts, limit)
        return [self._open_page(*start, page) for start, page in zip(starts, pages, strict=True)]

    async def acquire(
        self, key: Key, owner: str, seconds: float, after: int, limit: int
    ) -> Page | None:
        await self._check_keys()
        page = await self.store.acquire(key, owner, seconds, after, limit)
        return None if page is None else self._open_page(key, after, page)

    async def append(self, key: Key, batch: Batch) -> int | None:
        await self._check_keys(writing=True)
        return await self.store.append(key, self._seal_batch(key, batch))

    async def overwrite(self, key: Key, batch: Batch, entries: Mapping[int, bytes]) -> None:
        await self._check_keys(writing=True)
        sealed = {n: self._seal(key, batch.log_id, n, data) for n, data in entries.items()}
        await self.store.overwrite(key, self._seal_batch(key, batch), sealed)

    async def sessions(self, query: Query) -> list[SessionInfo]:
        await self._check_keys()
        query = query.replace(after=query.after and _bare(query.after))
        if not query.labels:
            return [self._open_row(row) for row in await self.store.sessions(query)]
        # A row may be plain or have any key. Rotation moves rows to the newest, so that is last.
        rows: dict[str, SessionInfo] = {}
        for labels in query.labels, *reversed(self._keys.blind(query.labels)):
            found = await self.store.sessions(query.replace(labels=labels))
            rows |= {session_id(row): row for row in found}
        latest = sorted(rows.values(), key=lambda row: -row.updated_at)[: query.limit]
        return [self._open_row(row) for row in latest]

    async def lease(self, key: Key, owner: str, seconds: float) -> bool:
        await self._check_keys()
        return await self.store.lease(key, owner, seconds)

    async def delete(self, key: Key) -> None:
        await self._check_keys()
        await self.store.delete(key)

    async def renew(self, key: Key, owner: str, seconds: float) -> bool:
        return await self.store.renew(key, owner, seconds)

    async def renew_many(self, leases: Sequence[tuple[Key, str]], seconds: float) -> list[bool]:
        return await self.store.renew_many(leases, seconds)

    async def logs(self) -> AsyncIterator[Key]:
        async for key in self.store.logs():
            if topic(key) != topic(KEYS_IN_USE):
                yield key

    async def purge(self, *, force: bool = False) -> None:
        await self._check_keys()
        await self._drop_plain_index()
        await self.store.purge(force=force)

    async def is_set_up(self) -> bool:
        return await self.store.is_set_up()

    def database(self) -> None:
        """None, since the tables that are derived from the logs would be plain."""

    def changes(self) -> Tracker | None:
        tracker = self.store.changes() if isinstance(self.store, FeedStore) else None
        return tracker and _OpeningTracker(tracker, self._open_row)

    def fingerprint(self) -> Hashable:
        return self.store.fingerprint()

    def watch(self, key: Key, wake: Callable[[], object]) -> Callable[[], object]:
        return self.store.watch(key, wake)

    async def aclose(self) -> None:
        await self.store.aclose()

    async def rotate(self, progress: Callable[[int], object] | None = None) -> int:
        """Encrypt with the newest key all that is plain or has an older one. Turns may go on.

        After an interruption, call it again: it leaves alone what is done.

        Args:
            progress: Told how many logs and rows have been looked at so far.

        Returns:
            How many entries and rows were rewritten.

        Raises:
            WrongKey: Something was encrypted with a key that is not given.
            InvalidInput: The inner store lacks `logs` or `overwrite`.
        """
        await self._check_keys(writing=True)
        seen = rewritten = 0
        for rotations in self._log_rotations(), self._row_rotations():
            async for count in _side_by_side(rotations):
                seen, rewritten = seen + 1, rewritten + count
                if progress:
                    progress(seen)
        await self._record_keys(lambda _: self._keys.ids[:1])
        await self.purge()
        return rewritten

    async def _drop_plain_index(self) -> None:
        """Remove the tables that were derived from the store while it was plain."""
        if isinstance(store := self.store, FeedStore) and (tracker := store.changes()):
            is_indexed = any(each.name.startswith(OWN_PREFIX) for each in await tracker.readers())
            if is_indexed and (db := store.database()):
                await drop_derived(db, tracker)

    async def _log_rotations(self) -> AsyncIterator[_Job]:
        async for key in self.logs():
            yield partial(self._rotate_log, key)

    async def _row_rotations(self) -> AsyncIterator[_Job]:
        query = Query(limit=_PAGE)
        while rows := await self.store.sessions(query):
            for row in rows:
                yield partial(self._rotate_row, row)
            query = query.replace(after=rows[-1])

    async def _rotate_log(self, key: Key) -> int:
        after = rewritten = races = 0
        log_id = ""
        while races < MAX_RACES:
            page = await self.store.read(key, after, _PAGE)
            if not page.entries or (log_id := log_id or page.log_id) != page.log_id:
                return rewritten  # a log that has been made anew since has the newest key
            stale = {}
            for number, data in enumerate(page.entries, after + 1):
                if data and not self._keys.is_current(data):
                    try:
                        stale[number] = self._open(key, log_id, number, data)
                    except UnreadableLog as error:
                        logger.warning("Entry %d of %s is left as it is: %s", number, key, error)
            try:
                if stale:  # the version guards against a redaction since the reading
                    await self.overwrite(key, Batch(log_id, page.version, ()), stale)
            except Conflict:
                races += 1
                continue
            after, rewritten, races = after + len(page.entries), rewritten + len(stale), 0
            if after >= page.version:
                return rewritten
        raise StoreError("A session is written too often to be encrypted now. Try again.")

    async def _rotate_row(self, row: SessionInfo) -> int:
        if is_sealed(row) and self._keys.is_current(_sealed_part(row)):
            return 0
        key, info = Key(row.user, row.session), self._open_row(row)
        page = await self.store.read(key, 0, 0)
        # A row changes only with its log. If it has since, its writer has used the newest key.
        if page.version and await is_still_listed(self.store, row):
            with suppress(Conflict):
                await self.overwrite(key, Batch(page.log_id, page.version, (), info=info), {})
                return 1
        return 0

    async def _check_keys(self, *, writing: bool = False) -> None:
        """Refuse keys that are foreign to the store. A writer first records its own."""
        if not self._may_read:
            _, in_use = await keys_in_use(self.store)
            self._refuse_foreign(in_use)
            self._may_read = True
        if writing and not self._may_write:
            await self._record_keys(lambda in_use: sorted({*in_use, self._keys.ids[0]}))
            self._may_write = True

    def _refuse_foreign(self, in_use: list[str]) -> None:
        if in_use and set(in_use).isdisjoint(self._keys.ids):
            raise self._keys.lacks(in_use)

    async def _record_keys(self, change: Callable[[list[str]], list[str]]) -> None:
        for _ in range(MAX_RACES):
            page, in_use = await keys_in_use(self.store)
            self._refuse_foreign(in_use)
            if (wanted := change(in_use)) == in_use:
                return
            log_id, entry = page.log_id or os.urandom(8).hex(), msgspec.json.encode(wanted)
            with suppress(Conflict):
                await self.store.append(KEYS_IN_USE, Batch(log_id, page.version, [entry]))
                return
        raise StoreError("Too many processes change the store's keys at once.")

    def _seal(self, key: Key, log_id: str, number: int, data: bytes) -> bytes:
        return self._keys.encrypt(data, topic(key), f"{number} {log_id}")

    def _open(self, key: Key, log_id: str, number: int, data: bytes) -> bytes:
        return self._keys.decrypt(data, topic(key), f"{number} {log_id}")

    def _seal_batch(self, key: Key, batch: Batch) -> Batch:
        numbered = enumerate(batch.entries, batch.expected + 1)
        entries = [self._seal(key, batch.log_id, number, data) for number, data in numbered]
        return batch.replace(entries=entries, info=batch.info and self._seal_row(batch.info))

    def _open_page(self, key: Key, after: int, page: Page) -> Page:
        numbered = enumerate(page.entries, after + 1)
        return page.replace(entries=[self._open(key, page.log_id, n, data) for n, data in numbered])

    def _seal_row(self, info: SessionInfo) -> SessionInfo:
        sealed = self._keys.encrypt(msgspec.json.encode(info), session_id(info), "row")
        labels = self._keys.blind(info.labels)[0]
        return _bare(info).replace(title=_TITLE + base64.b64encode(sealed).decode(), labels=labels)

    def _open_row(self, row: SessionInfo) -> SessionInfo:
        if not is_sealed(row):
            return row
        try:
            data = self._keys.decrypt(_sealed_part(row), session_id(row), "row")
            return msgspec.json.decode(data, type=SessionInfo)
        except (UnreadableLog, msgspec.DecodeError):
            logger.warning("The index row of session %r is damaged.", row.session)
            return _bare(row)


class _OpeningTracker(Tracker):
    """The inner store's tracker, which holds no text, with each session's row decrypted."""

    def __init__(self, tracker: Tracker, open_row: Callable[[SessionInfo], SessionInfo]) -> None:
        self._tracker, self._open_row = tracker, open_row

    async def readers(self) -> list[Reader]:
        return await self._tracker.readers()

    async def register(self, reader: Reader) -> Reader:
        return await self._tracker.register(reader)

    async def drop(self, name: str) -> None:
        await self._tracker.drop(name)

    async def backlog(self, reader: Reader) -> Backlog:
        return await self._tracker.backlog(reader)

    async def prepare(self, reader: Reader) -> None:
        await self._tracker.prepare(reader)

    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        changes = await self._tracker.take(reader, limit, until)
        return [each.replace(info=each.info and self._open_row(each.info)) for each in changes]

    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        await self._tracker.acknowledge(reader, read)


async def _side_by_side(jobs: AsyncIterator[_Job]) -> AsyncIterator[int]:
    """The jobs' results. Several run at once, so that their writes share a sync."""
    while True:
        some = [job for _ in range(_AT_ONCE) if (job := await anext(jobs, None))]
        if not some:
            return
        for result in await asyncio.gather(*(job() for job in some), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            yield result


def is_sealed(row: SessionInfo) -> bool:
    """Whether the row is in the form that `Encrypted` stores."""
    return len(row.title) >= _SHORTEST_TITLE and row.title.startswith(_TITLE)


def _bare(info: SessionInfo) -> SessionInfo:
    return SessionInfo(**{name: getattr(info, name) for name in PLAIN_FIELDS})


def _sealed_part(row: SessionInfo) -> bytes:
    try:
        return base64.b64decode(row.title.removeprefix(_TITLE))
    except ValueError:
        return b""


async def keys_in_use(store: Store) -> tuple[Page, list[str]]:
    """The ids of the keys that a store's data may have, and the page that says so."""
    page = await store.read(KEYS_IN_USE, 0, 0)
    if not page.version:
        return page, []
    [latest] = (await store.read(KEYS_IN_USE, page.version - 1, 1)).entries
    return page, msgspec.json.decode(latest, type=list[str])


async def require_keys(store: Store) -> None:
    """Raise `WrongKey` if the store has been encrypted, and is opened with no keys."""
    if store.encrypts is False and (await keys_in_use(store))[1]:
        raise WrongKey()
