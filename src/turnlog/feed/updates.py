"""What is new in a session since a cursor, with its sub-agents' entries in their places."""

import logging
import math
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from turnlog.errors import StoreError, UnreadableLog, WrongKey
from turnlog.log.logs import copied_entries
from turnlog.session import entries as e
from turnlog.session import events as ev
from turnlog.stores.changes import Acknowledgement, Change, Reader, read_many
from turnlog.stores.protocol import Key, Page, SessionInfo, Store

logger = logging.getLogger("turnlog")

AT_ONCE = 64  # sessions in one reading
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


class Logged(msgspec.Struct, frozen=True, gc=False):
    """An entry in its log.

    Attributes:
        position: Counted from 1.
        path: For a sub-agent's entry, the id of each call above it and the name of its agent.
        copied: Whether it came with the session, in a fork, a restore or an import.
    """

    entry: e.Entry
    position: int
    path: Path
    copied: bool


@dataclass(slots=True)
class Update:
    """The news of one session.

    Attributes:
        info: Its row in the list, or `None` if it is deleted.
        deleted: The event, if the session that the reader knew is deleted. It may be made anew.
        reset: Whether what is known of the session is void, and `entries` begin at its first.
        is_done: Whether the entries reach the end of the log.
    """

    change: Change
    key: Key
    info: SessionInfo | None
    cursor: Cursor
    entries: list[Logged] = field(default_factory=list)
    deleted: ev.Deleted | None = None
    reset: bool = False
    is_done: bool = True
    size: int = 0

    @property
    def id(self) -> str:
        """32 hex digits that stand for the session."""
        return self.change.id

    @property
    def saved_cursor(self) -> str:
        return _encode(self.cursor).decode()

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
        wanted = self.entries if copies else [each for each in self.entries if not each.copied]
        for path, run in groupby(wanted, _path_of):
            events: list[Any] = []
            for each in run:
                events += ev.events_of(each.entry, each.position, user, session)
            for call_id, agent in reversed(path):
                events = [ev.SubagentEvent(call_id, agent, event) for event in events]
            ev.identify(events, f"{self.id} {log_id} {path[-1][0] if path else ''}")
            found += events
        return found


_path_of = attrgetter("path")
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Cursor).decode


async def read_updates(
    store: Store, reader: Reader, changes: Sequence[Change], *, whole: bool = False
) -> AsyncIterator[Update]:
    """The updates for the first of these changes: as many as make a batch.

    Each has a bounded part of what is new in its session, or with `whole` all of it.
    """
    size = 0
    for start in range(0, len(changes), AT_ONCE):
        updates = [_begin(reader, change) for change in changes[start : start + AT_ONCE]]
        pages = iter(await _first_pages(store, [update for update in updates if update.info]))
        for update in updates:
            try:
                if update.info:
                    walk = _Walk(store, reader, update, whole, next(pages))
                    update.is_done = await walk.log(update.key, update.cursor, ())
            except UnreadableLog as error:  # the others go on, and this one at its next write
                logger.error("The feed cannot go on with %r. %s", update.key.session, error)
            size += update.size
            yield update
        if size >= BATCH_BYTES:
            break


def _begin(reader: Reader, change: Change) -> Update:
    """The update for a change, before any entry is read."""
    is_first = change.cursor is None
    cursor = _decode(change.cursor) if change.cursor else Cursor()
    update = Update(change, change.key or Key("", ""), change.info, cursor)
    if change.key:
        if change.was_deleted if is_first else (cursor.log_id and change.info is None):
            _note_deletion(update)
        update.cursor.is_skipping |= is_first and not reader.reads_past
        update.reset |= change.info is None
    return update


async def _first_pages(store: Store, updates: list[Update]) -> Sequence[Page | None]:
    starts = [(update.key, update.cursor.position) for update in updates]
    try:
        return await read_many(store, starts, ENTRIES)
    except UnreadableLog:  # each is then read alone, so that it holds up no other
        return [None] * len(starts)


def _note_deletion(update: Update) -> None:
    cursor, (user, session, _) = update.cursor, update.key
    seq = (cursor.position + 1) * ev.SEQ_STRIDE
    update.deleted = ev.Deleted(seq, time.time(), user, session, cursor.log_id)
    update.reset, update.cursor = True, Cursor()


def _entries(page: Page) -> Iterable[e.Entry]:
    """A page's entries. If one cannot be read, those before it are given first."""
    try:
        return e.decode_all(page.entries)
    except StoreError:
        return map(_entry, page.entries)


def _entry(data: bytes) -> e.Entry:
    try:
        return e.decode(data)
    except WrongKey:
        raise
    except StoreError as error:
        raise UnreadableLog(str(error)) from error


class _Walk:
    """Goes through a session's logs in the order in which they were written."""

    def __init__(
        self, store: Store, reader: Reader, update: Update, whole: bool, first: Page | None
    ) -> None:
        self._store, self._since, self._update = store, reader.since, update
        self._room = math.inf if whole else ENTRIES
        self._copied, self._first = 0, first

    async def log(self, key: Key, cursor: Cursor, path: Path, *, one_run: bool = False) -> bool:
        """Read on. Returns whether the end was reached; if not, nothing may be read after this."""
        update = self._update
        while self._room > 0:
            page = self._first or await self._store.read(key, cursor.position, ENTRIES)
            self._first = None
            if not path and cursor.log_id not in ("", page.log_id):
                _note_deletion(update)
                update.entries.clear()
                cursor = update.cursor
                continue
            if page.version < cursor.position:  # the store has lost entries, as in a failover
                update.reset, update.cursor, update.entries = True, Cursor(), []
                return False
            if not path:
                cursor.log_id, self._copied = page.log_id, copied_entries(page.log_id)
            update.size += sum(map(len, page.entries))
            for entry in _entries(page):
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
            if update.size >= BATCH_BYTES and self._room < math.inf:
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
            update.entries.append(Logged(entry, cursor.position, path, is_copy))
        if type(entry) is e.Started and entry.child:
            child = cursor.children.setdefault(entry.id, Cursor(is_skipping=cursor.is_skipping))
            child.is_running = True
        elif cursor.children and type(entry) is e.Settled:
            cursor.children.pop(entry.result.id, None)
