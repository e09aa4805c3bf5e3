"""Folded logs, kept between turns so that a turn reads only what is new."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import msgspec

from turnlog.errors import IllegalEntry, StoreError, UnreadableLog, WrongKey
from turnlog.log.clock import Clock, clock_of, local
from turnlog.loops import after_fork
from turnlog.session.entries import MAX_ENTRY_BYTES, Redacted, decode
from turnlog.session.fold import apply
from turnlog.session.history import Past
from turnlog.session.messages import new_id
from turnlog.session.state import State
from turnlog.stores.protocol import Batch, Key, Page, Store

MAX_SESSIONS = 1024
MAX_BYTES = 64 * 2**20
PAGE = 2000
DIGESTED_BYTES = 2**16
SNAPSHOT_FROM = 64  # a shorter log is quicker to fold than to look up
SNAPSHOT_AFTER = 500  # a load that had to fold this many entries spares the next one the work

# Raise it whenever `State` or the fold changes: a snapshot of another shape is then passed over.
SNAPSHOT_SHAPE = 17

_lock = threading.Lock()
after_fork(lambda: _lock.release() if _lock.locked() else None)


@dataclass(slots=True)
class Folded:
    """A log's state, with roughly the bytes that it holds and scratch space for its users.

    Attributes:
        replayed: How many entries lay beyond the snapshot when it was loaded.
        last: The digest of the latest entry. After a failover or a restored backup, a log can have
            the same id and length as before, and other entries.
        now: The store's clock.
        loaded_at: The log's version when its loading began. A later redaction makes it stale.
    """

    log_id: str
    state: State = field(default_factory=State)
    size: int = 0
    memo: dict[Any, Any] = field(default_factory=dict)
    replayed: int = 0
    last: bytes = b""
    now: Clock = local
    loaded_at: int = 0


def digest(entry: bytes) -> bytes:
    """What tells a stored entry from any other. Each ends with the time when it was made."""
    return blake2b(entry[-DIGESTED_BYTES:], digest_size=16).digest()


class Cache:
    """The most recently used logs. One is taken out while in use, so it is never shared.

    Attributes:
        statics: The digests of the static instructions and tools that the store is known to have.
    """

    def __init__(self) -> None:
        self._logs: OrderedDict[Key, Folded] = OrderedDict()
        self._size = 0
        self.statics: set[str] = set()

    def take(self, key: Key) -> Folded | None:
        with _lock:
            log = self._logs.pop(key, None)
            self._size -= _weight(log) if log else 0
            return log

    def put(self, key: Key, log: Folded) -> None:
        with _lock:
            if not log.state.version:
                return
            old = self._logs.pop(key, None)
            self._logs[key] = log
            self._size += _weight(log) - (_weight(old) if old else 0)
            while len(self._logs) > MAX_SESSIONS or (
                self._size > MAX_BYTES and len(self._logs) > 1
            ):
                self._size -= _weight(self._logs.popitem(last=False)[1])


def _weight(log: Folded) -> int:
    return log.size * 2 if Past in log.memo else log.size  # a rewind keeps a second fold


def tail_of(log: Folded | None) -> tuple[int, int]:
    """The `after` and `limit` of a reading that begins with the latest entry that is known.

    With nothing cached it asks for no entries, since a snapshot may spare them.
    """
    return (max(log.state.version - 1, 0), PAGE) if log else (0, 0)


async def catch_up(store: Store, key: Key, log: Folded | None, page: Page) -> Folded:
    """The state of the whole log, given what was cached and the page that `tail_of` asked for.

    Raises:
        UnreadableLog: An entry cannot be read, or does not follow from those before it.
    """
    overlap, snapshot_tried = 1, False
    while True:
        if log and _continues(log, page, overlap) and _fold(log, page.entries[overlap:], key):
            if log.state.version >= page.version:
                break
            if not page.entries:
                raise UnreadableLog(f"The log of session {key.session!r} lacks some entries.")
            overlap = int(len(page.entries) > 1)  # an entry that fills a page is not read again
        else:
            log = _empty(page) if snapshot_tried else await _starting_point(store, key, page)
            log.replayed, log.loaded_at = page.version - log.state.version, page.version
            overlap, snapshot_tried = min(log.state.version, 1), True
            if not page.version:
                break
        page = await store.read(key, log.state.version - overlap, PAGE)
    log.now = clock_of(page)
    return log


def _continues(log: Folded, page: Page, overlap: int) -> bool:
    """Whether the page is of the history that the state was folded from."""
    if log.log_id != page.log_id or log.state.version > page.version:
        return False
    return not overlap or [digest(data) for data in page.entries[:1]] == [log.last]


def _fold(log: Folded, entries: Sequence[bytes], key: Key) -> bool:
    """Apply the entries. Returns false if one says that those before it have been overwritten."""
    state = log.state
    try:
        for entry in map(decode, entries):
            if type(entry) is Redacted and state.version >= log.loaded_at:
                return False
            apply(state, entry)
    except WrongKey:
        raise
    except (IllegalEntry, StoreError) as error:
        problem = "is damaged" if isinstance(error, IllegalEntry) else "cannot be read"
        raise UnreadableLog(
            f"The log of session {key.session!r} {problem} at entry {state.version + 1}: {error}"
        ) from error
    if entries:
        log.size += sum(map(len, entries))
        log.last = digest(entries[-1])
    return True


class _Snapshot(msgspec.Struct):
    shape: int
    log_id: str
    state: State
    last: bytes


def snapshot_key(key: Key) -> Key:
    """Where a log's snapshot is kept."""
    return key.sibling(f"{key.part}.snapshot" if key.part else "snapshot")


async def _starting_point(store: Store, key: Key, page: Page) -> Folded:
    if page.version >= SNAPSHOT_FROM:
        for data in (await store.read(snapshot_key(key), 0, 1)).entries:
            with suppress(msgspec.DecodeError):
                found = msgspec.json.decode(data, type=_Snapshot)
                same = (found.shape, found.log_id) == (SNAPSHOT_SHAPE, page.log_id)
                if same and found.state.version <= page.version:
                    return Folded(page.log_id, found.state, len(data), last=found.last)
    return _empty(page)


def _empty(page: Page) -> Folded:
    return Folded(page.log_id if page.version else new_id("log"))


async def save_snapshot(store: Store, key: Key, log: Folded, owner: str | None) -> None:
    """Store the state, so that a cold load need not read what came before it."""
    data = msgspec.json.encode(_Snapshot(SNAPSHOT_SHAPE, log.log_id, log.state, log.last))
    log.size, log.replayed = len(data), 0
    if len(data) <= MAX_ENTRY_BYTES:
        await store.delete(snapshot_key(key))
        await store.append(snapshot_key(key), Batch(new_id("log"), 0, [data], owner))
