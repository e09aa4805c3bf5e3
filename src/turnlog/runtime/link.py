"""How work that runs beside a session's turns reads its log and reports to it.

All such work on a loop shares one link to the session, so a change is read and folded once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakValueDictionary

from turnlog.backoff import pauses
from turnlog.errors import Conflict, StoreError, UnreadableLog
from turnlog.log import inbox
from turnlog.log.cache import Folded, catch_up, tail_of
from turnlog.log.lease import RETRY_SECONDS, next_change, watching
from turnlog.log.logs import Logs
from turnlog.runtime.writer import deliver, hand_in
from turnlog.session.commands import Report
from turnlog.stores.protocol import Key

MAX_CONFLICTS = 5

_links: WeakValueDictionary[object, "Link"] = WeakValueDictionary()


class _Rounds:
    """Does a piece of work once for all who had asked for it before it began."""

    def __init__(self) -> None:
        self._lock, self._begun, self._done = asyncio.Lock(), 0, 0

    async def join(self, work: Callable[[], Awaitable[object]]) -> None:
        too_early = self._begun
        async with self._lock:
            if self._done <= too_early:
                self._begun += 1
                await work()
                self._done = self._begun


class Link:
    """A session's log, with a state of its own: a writer keeps the cache's for a whole turn.

    Attributes:
        at_work: The epoch of each background call that runs on this loop and has no outcome yet.
    """

    def __init__(self, logs: Logs, key: Key) -> None:
        self._logs, self._key = logs, key
        self.at_work: dict[str, int] = {}
        self._log: Folded | None = None
        self._reads, self._deliveries, self._sendings = _Rounds(), _Rounds(), _Rounds()
        self._unsent: dict[asyncio.Future[int], Report] = {}
        self._watchers: dict[asyncio.Future[None], Callable[[Folded], bool]] = {}
        self._changed = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    @staticmethod
    def to(logs: Logs, key: Key) -> "Link":
        """This loop's link to the session, which lasts as long as anyone keeps it."""
        place = (asyncio.get_running_loop(), id(logs), key)
        return _links.get(place) or _links.setdefault(place, Link(logs, key))

    async def read(self) -> Folded:
        """The log as it is now, or an empty one. It is shared, and may change at any `await`."""
        await self._reads.join(self._catch_up)
        assert self._log
        return self._log

    async def read_patiently(self) -> Folded:
        """`read`, however long the store is away."""
        waits = pauses(0.05, 2.0)
        while True:
            try:
                return await self.read()
            except StoreError:
                await asyncio.sleep(next(waits))

    async def watch(self, goes_on: Callable[[Folded], bool]) -> None:
        """Show `goes_on` the log, now and whenever it changes, until it says no."""
        ended = asyncio.get_running_loop().create_future()
        self._watchers[ended] = goes_on
        self._changed.set()
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        watching = self._watching
        try:
            await asyncio.wait([ended, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._watchers[ended]
            if not self._watchers:
                self._watching = None
                watching.cancel()

    async def report(self, news: Report, on_outage: Callable[[], object] = tuple) -> None:
        """Get a report into the log, however long the store is away or a turn puts it off."""
        conflicts = 0
        for pause in pauses(0.05, 2.0):
            try:
                await self._send(news)
                return
            except StoreError as error:
                conflicts += isinstance(error, Conflict | UnreadableLog)
                if conflicts >= MAX_CONFLICTS:
                    raise
            on_outage()
            await asyncio.sleep(pause)

    async def _send(self, news: Report) -> None:
        self._unsent[sent := asyncio.get_running_loop().create_future()] = news
        try:
            await self._sendings.join(self._hand_in)
        finally:
            del self._unsent[sent]
        if not (place := sent.result()):
            return
        with watching(self._logs.store, self._key) as changed:
            while True:
                await self._deliveries.join(partial(deliver, self._logs, self._key))
                log = await self.read()
                if log.log_id != news.log_id or inbox.fetched(log) >= place:
                    return
                await next_change(changed, RETRY_SECONDS)

    async def _hand_in(self) -> None:
        """Reports that are ready together share one write, and so the turn that they wake."""
        exists = (await self.read()).state.version
        batch = {sent: news for sent, news in self._unsent.items() if not sent.done()}
        place = await hand_in(self._logs, self._key, *batch.values()) if exists and batch else 0
        for following, sent in enumerate(reversed(batch)):
            sent.set_result(place and place - following)

    async def _catch_up(self) -> None:
        store = self._logs.store
        page = await store.read(self._key, *tail_of(self._log))
        try:
            self._log = await catch_up(store, self._key, self._log, page)
        except UnreadableLog:
            self._log = None
            raise

    async def _watch(self) -> None:
        stop = self._logs.store.watch(self._key, self._changed.set)
        try:
            while True:
                await next_change(self._changed)
                watchers = self._watchers.copy()  # a later one may know more than this reading
                log = await self.read_patiently()
                for ended, goes_on in watchers.items():
                    if not (ended.done() or goes_on(log)):
                        ended.set_result(None)
        finally:
            stop()
