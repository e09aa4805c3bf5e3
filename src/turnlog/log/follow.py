"""Reading a log's events from any point, without its lease and without a fold."""

import asyncio
import time
from collections.abc import AsyncIterator

from turnlog.errors import InvalidInput, StoreError
from turnlog.log.lease import RETRY_SECONDS
from turnlog.log.logs import known, unknown
from turnlog.session.entries import decode
from turnlog.session.events import SEQ_STRIDE, Durable, events_of
from turnlog.stores.protocol import Key, Page, Store


async def event_pages(
    store: Store, key: Key, after: int, size: int, patience: float = 0
) -> AsyncIterator[list[Durable] | None]:
    """The events of one log, a page at a time, and `None` whenever there are no more yet."""
    if not isinstance(after, int) or not 0 <= after < 2**53:
        raise InvalidInput(f"`after` is the seq of an event, or 0; not {after!r}.")
    position, log_id = max(after // SEQ_STRIDE - 1, 0), None
    while True:
        page = known(key, await _read(store, key, position, size, patience if log_id else 0))
        if (log_id := log_id or page.log_id) != page.log_id:
            raise unknown(key)
        yield [
            event
            for at, data in enumerate(page.entries, position + 1)
            for event in events_of(decode(data), at, key.user, key.session)
            if event.seq > after
        ]
        position += len(page.entries)
        if position >= page.version:
            yield None


async def _read(store: Store, key: Key, after: int, limit: int, patience: float) -> Page:
    """Read, riding out a store that is away for up to `patience` seconds."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return await store.read(key, after, limit)
        except StoreError:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(RETRY_SECONDS)
