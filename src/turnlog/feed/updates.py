"""What is new in a session since a cursor, with its sub-agents' entries in their places."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Annotated, Any

import msgspec

from turnlog.errors import StoreError, UnreadableLog, WrongKey
from turnlog.log.logs import copied_entries
from turnlog.session import entries as e
from turnlog.session import events as ev
from turnlog.stores.changes import Acknowledgement, Change, Reader, read_many
from turnlog.stores.pages import Lines
from turnlog.stores.protocol import Key, Page, SessionInfo, Store

logger = logging.getLogger("turnlog")

AT_ONCE = 256  # sessions in one reading, unless they are large
FIRST = 64  # and in the first of a batch, when their size is unknown
READING_BYTES = 2**20
ENTRIES = 200  # of one session in a batch
BATCH_BYTES = 8 * 2**20

Path = tuple[tuple[str, str], ...]


class Cursor(msgspec.Struct, omit_defaults=True, gc=False):
    """How far a log has been read.

    Attributes:
        agent: The name of the sub-agent whose log it is.
        children: The cursors of the sub-agents of its open calls, by call id.
        is_running: Whether the sub-agent's latest run is yet to be read to its end.
        is_skipping: Whether the entries so far were all older than the reader.
    """

    log_id: str = ""
    position: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    agent: str = ""
    children: dict[str, "Cursor"] = {}
    is_running: bool = False
    is_skipping: bool = False


class Stretch(msgspec.Struct, frozen=True, gc=False):
    """Entries that follow one another in a log.

    Attributes:
        first: The position of the first, counted from 1.
        path: For a sub-agent's entries, the id of each call above them and the name of its agent.
        copied: Whether they came with the session, in a fork, a restore or an import.
    """

    entries: list[e.Entry]
    first: int
    path: Path = ()
    copied: bool = False


class Update(msgspec.Struct, gc=False):
    """The news of one session.

    Attributes:
        info: Its row in the list, or `None` if it is deleted.
        deleted: The event, if the session that the reader knew is deleted. It may be made anew.
        reset: Whether what is known of the session is void, and the entries begin at its first.
        is_done: Whether the entries reach the end of the log.
        began_at: The time of the log's first entry, or 0 if it has none, once that is known.
    """

    change: Change
    key: Key
    info: SessionInfo | None
    cursor: Cursor
    stretches: list[Stretch] = []
    deleted: ev.Deleted | None = None
    reset: bool = False
    is_done: bool = True
    began_at: float | None = None

    @property
    def id(self) -> str:
        """32 hex digits that stand for the session."""
        return self.change.id

    @property
    def entries(self) -> list[tuple[e.Entry, Path]]:
        """All of them, each with its path."""
        return [(entry, each.path) for each in self.stretches for entry in each.entries]

    @property
    def saved_cursor(self) -> str:
        return _encode(self.cursor).decode()

    @property
    def follows_a_deletion(self) -> bool:
        """Whether the latest thing that the reader has acknowledged is that the log was gone."""
        return self.change.cursor == _NO_LOG

    def note_late_deletion(self) -> None:
        """At a first reading, the log may be gone or made anew since its mark was taken."""
        if self.info and self.began_at not in (None, self.info.created_at):
            self.deleted = self.deleted or ev.Deleted(ev.SEQ_STRIDE, time.time(), *self.key[:2], "")

    def acknowledgement(self, cursor: str) -> Acknowledgement:
        is_gone = self.info is None and not self.cursor.log_id
        return Acknowledgement(self.id, self.change.stamp, cursor, self.is_done, is_gone)

    def events(self, *, copies: bool) -> list[ev.FeedEvent]:
        """The events, with or without those of copied entries."""
        log_id, (user, session, _) = self.cursor.log_id, self.key
        found: list[ev.FeedEvent] = []
        if self.deleted:
            # It also ends any later session of that name which was read but never acknowledged.
            successor = log_id or self.change.stamp
            ev.identify([self.deleted], f"{self.id} {self.deleted.log_id} {successor}")
            found.append(self.deleted)
        for stretch in self.stretches:
            if stretch.copied and not copies:
                continue
            events: list[Any] = []
            for position, entry in enumerate(stretch.entries, stretch.first):
                events += ev.events_of(entry, position, user, session)
            path = stretch.path
            for call_id, agent in reversed(path):
                events = [ev.SubagentEvent(call_id, agent, event) for event in events]
            ev.identify(events, f"{self.id} {log_id} {path[-1][0] if path else ''}")
            found += events
        return found


_Reading = list[tuple[Update, Page | None]]

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Cursor).decode
_NO_LOG = _encode(Cursor()).decode()


async def read_updates(
    store: Store,
    reader: Reader,
    changes: Sequence[Change],
    *,
    whole: bool = False,
    meanwhile: Callable[[], Awaitable[None]] | None = None,
) -> AsyncGenerator[Update, None]:
    """The updates for the first of these changes: as many as make a batch.

    Each has a bounded part of what is new in its session, or with `whole` all of it. The store
    works while this process decodes: on the next reading, and after the last, on `meanwhile`.
    """

    async def last() -> _Reading:
        if meanwhile:
            await meanwhile()
        return []

    pages = await _first_pages(store, reader, changes[:FIRST])
    done = size = 0
    while pages:
        done, size = done + len(pages), size + sum(_size(page) for _, page in pages if page)
        following = changes[done : done + _next_count(done, size)]
        task = asyncio.create_task(_first_pages(store, reader, following) if following else last())
        try:
            for _ in range(3):  # passes of the loop, in which the task gets to ask the store
                await asyncio.sleep(0)
            for update, page in pages:
                if update.info and (whole or not page or not _add_if_plain(update, page)):
                    size += await _Walk(store, reader, update, whole, page).session()
                yield update
            pages = await task
        finally:
            task.cancel()


def _next_count(done: int, size: int) -> int:
    """How many sessions to read next, after `done` of them came to `size` bytes."""
    if size >= BATCH_BYTES:
        return 0
    return min(AT_ONCE, 3 * done, 1 + done * READING_BYTES // (size + 1))


def _begin(reader: Reader, change: Change) -> Update:
    """The update for a change, before any entry is read."""
    is_first = change.cursor is None
    cursor = _decode(change.cursor) if change.cursor else Cursor()
    update = Update(change, change.key or Key("", ""), change.info, cursor)
    if change.key:
        if change.was_deleted if is_first else (cursor.log_id and change.info is None):
            _note_deletion(update)
        update.cursor.is_skipping |= is_first and not reader.reads_past and change.base != 0
        update.reset |= change.info is None
    return update


async def _first_pages(store: Store, reader: Reader, changes: Sequence[Change]) -> _Reading:
    updates = [_begin(reader, change) for change in changes]
    starts = [(update.key, update.cursor.position) for update in updates if update.info]
    try:
        pages = iter(await read_many(store, starts, ENTRIES))
    except UnreadableLog:  # each is then read alone, so that it holds up no other
        pages = iter(())
    return [(update, next(pages, None) if update.info else None) for update in updates]


def _size(page: Page) -> int:
    entries = page.entries
    return len(entries.joined) if type(entries) is Lines else sum(map(len, entries))


def _add_if_plain(update: Update, page: Page) -> bool:
    """Do what a `_Walk` would, in less time, if the page simply goes on from the cursor.

    It does not if an entry is a copy, damaged or older than the reader, or there is a sub-agent.
    """
    cursor, log_id, stored = update.cursor, page.log_id, page.entries
    start = cursor.position
    if cursor.children or cursor.is_skipping or cursor.log_id not in ("", log_id):
        return False
    if start < copied_entries(log_id):
        return False
    entries = e.decode_lines(stored.joined if type(stored) is Lines else b"\n".join(stored))
    if not entries or len(entries) != len(stored):
        return False
    for entry in entries:
        if type(entry) is e.Started and entry.child:
            return False
    if not start:
        update.began_at = entries[0].at or None
    update.stretches.append(Stretch(entries, start + 1))
    cursor.log_id, cursor.position = log_id, start + len(entries)
    update.is_done = cursor.position >= page.version
    return True


def _note_deletion(update: Update) -> None:
    cursor, (user, session, _) = update.cursor, update.key
    seq = (cursor.position + 1) * ev.SEQ_STRIDE
    update.deleted = ev.Deleted(seq, time.time(), user, session, cursor.log_id)
    update.reset, update.cursor = True, Cursor()


def _readable(page: Page) -> list[e.Entry]:
    """A page's entries, up to one that cannot be read. It fails only if that is the first."""
    entries: list[e.Entry] = []
    for data in page.entries:
        try:
            entries.append(e.decode(data))
        except StoreError as error:
            if isinstance(error, WrongKey):
                raise
            if not entries:
                raise UnreadableLog(str(error)) from error
            break
    return entries


class _Walk:
    """Goes through a session's logs in the order in which they were written."""

    def __init__(
        self, store: Store, reader: Reader, update: Update, whole: bool, first: Page | None
    ) -> None:
        self._store, self._since, self._update = store, reader.since, update
        self._room = math.inf if whole else ENTRIES
        self._copied, self._size, self._first = 0, 0, first

    async def session(self) -> int:
        """Fill in the update. Returns how many bytes it has read after the first page."""
        update = self._update
        try:
            update.is_done = await self.log(update.key, update.cursor, ())
        except UnreadableLog as error:  # the others go on, and this one at its next write
            logger.error("The feed cannot go on with %r. %s", update.key.session, error)
        return self._size

    async def log(self, key: Key, cursor: Cursor, path: Path, *, one_run: bool = False) -> bool:
        """Read on. Returns whether the end was reached; if not, nothing may be read after this."""
        update = self._update
        while self._room > 0:
            page, self._first = self._first, None
            if not page:
                page = await self._store.read(key, cursor.position, ENTRIES)
                self._size += _size(page)
            if not path and cursor.log_id not in ("", page.log_id):
                _note_deletion(update)
                update.stretches.clear()
                cursor = update.cursor
                continue
            if page.version < cursor.position:  # the store has lost entries, as in a failover
                update.reset, update.cursor, update.stretches = True, Cursor(), []
                return False
            if not path:
                cursor.log_id, self._copied = page.log_id, copied_entries(page.log_id)
            entries = _readable(page)
            if not (path or cursor.position):
                update.began_at = (entries[0].at or None) if entries else 0.0
            for entry in entries:
                if cursor.children and not await self._before(entry, key, cursor, path):
                    return False
                if path and type(entry) is e.Began:
                    cursor.agent, path = entry.agent, (*path[:-1], (key.part, entry.agent))
                self._add(entry, cursor, path)
                if one_run and type(entry) is e.Ended:
                    cursor.is_running = False
                    return True
            if cursor.position >= page.version:
                for call_id, child in cursor.children.items():
                    if child.is_running and not await self._child(key, call_id, child, path, True):
                        return False
                cursor.is_skipping = False
                return True
            if self._size >= BATCH_BYTES and self._room < math.inf:
                break
        return False

    async def _before(self, entry: e.Entry, key: Key, cursor: Cursor, path: Path) -> bool:
        """Read what a sub-agent did before its call waited or was settled."""
        if type(entry) is e.Settled and (child := cursor.children.get(entry.result.id)):
            return await self._child(key, entry.result.id, child, path, False)
        if (
            type(entry) is e.Waited
            and (child := cursor.children.get(entry.id))
            and child.is_running
        ):
            return await self._child(key, entry.id, child, path, True)
        return True

    async def _child(self, key: Key, id: str, cursor: Cursor, path: Path, one_run: bool) -> bool:
        return await self.log(key.sibling(id), cursor, (*path, (id, cursor.agent)), one_run=one_run)

    def _add(self, entry: e.Entry, cursor: Cursor, path: Path) -> None:
        update = self._update
        cursor.position += 1
        self._room -= 1
        if cursor.is_skipping:
            base = update.change.base
            may_be_old = bool(path) or base is None or cursor.position <= base
            cursor.is_skipping = may_be_old and entry.at < self._since
        if not cursor.is_skipping:
            is_copy = self._copied > 0 and update.cursor.position + bool(path) <= self._copied
            update.stretches.append(Stretch([entry], cursor.position, path, is_copy))
        if type(entry) is e.Started and entry.child:
            child = cursor.children.setdefault(entry.id, Cursor(is_skipping=cursor.is_skipping))
            child.is_running = True
        elif cursor.children and type(entry) is e.Settled:
            cursor.children.pop(entry.result.id, None)
