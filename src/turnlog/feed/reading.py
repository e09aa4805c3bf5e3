"""Reading the feed under a name, which one process holds at a time."""

import asyncio
import base64
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Annotated

import msgspec

from turnlog.backoff import pause
from turnlog.errors import InvalidInput, SessionBusy, StoreError
from turnlog.feed.scanner import FEED_USER, StoredScanner
from turnlog.feed.updates import Cursor, read_updates
from turnlog.log.lease import Lease
from turnlog.log.logs import Logs
from turnlog.session.events import FeedEvent
from turnlog.session.messages import new_id
from turnlog.stores.changes import OWN_PREFIX, Acknowledgement, Change, FeedStore, Reader, Tracker
from turnlog.stores.protocol import Key, Store

MAX_NAME = 200
SESSIONS = 512  # in a batch
MARKS = 4 * SESSIONS  # that are taken together


class FeedBatch:
    """Some of the feed's events."""

    def __init__(self, name: str) -> None:
        self.events: list[FeedEvent] = []
        self._name, self._read = name, list[Acknowledgement]()

    @property
    def receipt(self) -> str:
        """What acknowledges the events in a later reading, by any process."""
        cursors = {each.id: msgspec.Raw(each.cursor) for each in self._read}
        return base64.urlsafe_b64encode(msgspec.json.encode((self._name, cursors))).decode()


_Receipt = tuple[str, dict[Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")], Cursor]]


def _moved(id: str, cursor: Cursor) -> Acknowledgement:
    return Acknowledgement(id, -1, msgspec.json.encode(cursor).decode(), False, False)


def _acknowledgements(name: str, receipt: str) -> list[Acknowledgement]:
    """They move the cursors and leave the marks, which the reading that follows clears."""
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        of, cursors = msgspec.json.decode(base64.urlsafe_b64decode(receipt), type=_Receipt)
        if of == name:
            return [_moved(id, cursor) for id, cursor in cursors.items()]
    raise InvalidInput(f"{receipt!r:.80} is not the receipt of a batch of the feed {name!r}.")


def reader_name(name: object) -> str:
    """A name under which an application may read the feed."""
    is_text = isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME
    if not is_text or str(name).startswith(OWN_PREFIX):
        raise InvalidInput(
            f"A feed's name must be 1 to {MAX_NAME} printable characters, and must not begin with "
            f"{OWN_PREFIX!r}; not {name!r:.80}."
        )
    return str(name)


def tracker_of(logs: Logs) -> Tracker:
    """The store's own tracker, or else one that needs only the six required methods."""
    own = logs.store.changes() if isinstance(logs.store, FeedStore) else None
    return own or StoredScanner(logs)


@asynccontextmanager
async def holding(store: Store, name: str, seconds: float, patience: float) -> AsyncIterator[Lease]:
    """Keep other readers from a name, or raise `SessionBusy` after `patience` seconds."""
    lease = Lease(store, Key(FEED_USER, name), seconds)
    try:
        try:
            await lease.acquire(patience)
        except SessionBusy:
            work = "building the index" if name.startswith(OWN_PREFIX) else "reading the feed"
            raise SessionBusy(f"Another caller is {work} {name!r}. Try again later.") from None
        yield lease
    finally:
        await lease.release()


async def _batch_of(
    store: Store, tracker: Tracker, reader: Reader, changes: list[Change], last: FeedBatch | None
) -> FeedBatch:
    """A batch, once the store has what it takes to tell of its deletions a second time.

    It acknowledges the `last` one on the way.
    """
    acknowledge = partial(tracker.acknowledge, reader, last._read) if last else None
    batch, named, is_scanned = FeedBatch(reader.name), [], type(tracker) is StoredScanner
    async with aclosing(read_updates(store, reader, changes, meanwhile=acknowledge)) as updates:
        async for update in updates:
            if update.change.cursor is None and not is_scanned:
                update.note_late_deletion()
            if update.deleted and not update.deleted.log_id:
                # Nothing else would tell it from the next deletion under this name.
                update.deleted = update.deleted.replace(log_id=new_id("log"))
                named.append(_moved(update.id, Cursor(update.deleted.log_id)))
            elif is_scanned and update.change.cursor is None and update.stretches:
                # A scanner notices that a session is gone only if it has a cursor for it.
                start = Cursor(update.cursor.log_id, is_skipping=not reader.reads_past)
                named.append(_moved(update.id, start))
            elif update.stretches and update.follows_a_deletion:
                named.append(_moved(update.id, Cursor(update.cursor.log_id)))
            batch.events += update.events(copies=reader.reads_past)
            batch._read.append(update.acknowledgement(update.saved_cursor))
            update.stretches.clear()  # at once, while they are in the processor's cache
    if named:
        await tracker.acknowledge(reader, named)
    return batch


async def _following(
    store: Store, tracker: Tracker, reader: Reader, marks: int
) -> AsyncGenerator[FeedBatch, None]:
    """Batches for ever. Marks are taken ahead, but no log is read before its batch is asked for."""
    while True:
        changes, batch = await tracker.take(reader, marks), None
        while changes:
            batch = await _batch_of(store, tracker, reader, changes[:SESSIONS], batch)
            yield batch
            del changes[: len(batch._read)]
        if batch:
            await tracker.acknowledge(reader, batch._read)
        else:
            yield FeedBatch(reader.name)


async def batches(
    logs: Logs,
    name: str,
    *,
    reads_past: bool,
    patience: float,
    receipt: str | None = None,
    marks: int = MARKS,
    on_wait: Callable[[], object] | None = None,
) -> AsyncGenerator[FeedBatch, None]:
    """Batches of events, and an empty one whenever there are no more yet.

    Asking for the next acknowledges the last. Once the first has come, it rides out a store that
    is away for up to `busy_seconds`.

    Args:
        reads_past: Whether a new name gets what is stored already.
        patience: How long to wait while another process reads this name.
        receipt: That of a batch from an earlier reading, which is first acknowledged.
        marks: How many to take at a time.
        on_wait: Called once, before it first waits for the name.
    """
    failures, deadline = 0, -math.inf
    earlier = [] if receipt is None else _acknowledgements(name, receipt)
    while True:
        try:
            await logs.check_keys()
            tracker, seconds = tracker_of(logs), 0 if on_wait else patience
            async with holding(logs.store, name, logs.lease_seconds, seconds) as lease:
                reader = await tracker.register(Reader(name, time.time(), reads_past))
                await tracker.prepare(reader)
                if earlier:
                    await tracker.acknowledge(reader, earlier)
                following = _following(logs.store, tracker, reader, marks)
                async with aclosing(following):
                    while not lease.failure:
                        batch = await anext(following)
                        if batch.events or not batch._read:
                            yield batch
                        failures, deadline = 0, time.monotonic() + logs.busy_seconds
        except SessionBusy:
            if not on_wait:
                raise
            on_wait()
            on_wait = None
        except StoreError:
            if time.monotonic() >= deadline:
                raise
            failures += 1
            await asyncio.sleep(pause(failures, 0.1, 2))
