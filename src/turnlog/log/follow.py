"""Reading a log's events from any point, without its lease and without a fold."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

from turnlog.backoff import pauses
from turnlog.errors import InvalidInput, StoreError
from turnlog.log.lease import next_change, watching
from turnlog.log.logs import known, unknown
from turnlog.session.entries import decode
from turnlog.session.events import SEQ_STRIDE, Durable, events_of
from turnlog.stores.protocol import Key, Page, Store

_REREAD_BYTES = 2**14


async def follow(
    store: Store, key: Key, after: int, patience: float, log_id: str | None = None
) -> AsyncGenerator[Durable, None]:
    """The events of one log, and then each new one as it is committed."""
    with watching(store, key) as changed:
        async for events in event_pages(store, key, after, 100, patience, log_id):
            if events is None:
                await next_change(changed)
            for event in events or ():
                yield event


async def event_pages(
    store: Store, key: Key, after: int, size: int, patience: float = 0, log_id: str | None = None
) -> AsyncIterator[list[Durable] | None]:
    """The events of one log, a page at a time, and `None` whenever there are no more yet.

    The log is the one with `log_id`, or else the first that is read. Another under the same key
    is a session that was deleted and begun anew.
    """
    if not isinstance(after, int) or not 0 <= after < 2**53:
        raise InvalidInput(f"`after` is the seq of an event, or 0; not {after!r}.")
    position = max(after // SEQ_STRIDE - 1, 0)
    seen = 0  # the length that the log is known to have had
    last: list[bytes] = []  # the latest entry, if it is small enough to read again
    while True:
        start, limit = position - len(last), size + len(last)
        page = known(key, await _read(store, key, start, limit, patience if seen else 0))
        if (log_id := log_id or page.log_id) != page.log_id:
            raise unknown(key)
        if page.version < seen or not _same(page.entries[: len(last)], last):
            raise StoreError(
                f"The store has lost entries of session {key.session!r} that it had given, as in "
                "a failover. Read the session again from its start."
            )
        entries, seen = page.entries[len(last) :], page.version
        last = [data for data in page.entries[-1:] if len(data) <= _REREAD_BYTES]
        yield [
            event
            for at, data in enumerate(entries, position + 1)
            for event in events_of(decode(data), at, key.user, key.session)
            if event.seq > after
        ]
        position += len(entries)
        if position >= page.version:
            yield None


def _same(now: Sequence[bytes], before: list[bytes]) -> bool:
    """Whether these are the same entries. One that is redacted keeps its time."""
    return list(now) == before or [decode(d).at for d in now] == [decode(d).at for d in before]


class _Outage:
    """The followers on one loop whose store has failed them. They take turns to try it."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.pauses = pauses(0.1, 2)
        self.over = False


_outages: WeakValueDictionary[object, _Outage] = WeakValueDictionary()


async def _read(store: Store, key: Key, after: int, limit: int, patience: float) -> Page:
    """Read, riding out a store that is away for up to `patience` seconds."""
    loop = asyncio.get_running_loop()
    place, deadline = (loop, id(store)), loop.time() + patience
    while True:
        try:
            return await store.read(key, after, limit)
        except StoreError as error:
            if loop.time() >= deadline:
                raise
            failure = error
        outage = _outages.setdefault(place, _Outage())
        try:
            async with asyncio.timeout_at(deadline):
                while not outage.over:
                    async with outage.turn:
                        if outage.over:
                            break
                        await asyncio.sleep(next(outage.pauses))
                        with suppress(StoreError):
                            page = await store.read(key, after, limit)
                            outage.over = True
                            del _outages[place]
                            return page
        except TimeoutError:
            raise failure from None
