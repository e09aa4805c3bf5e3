"""An observer that has a name: it reads the feed, so that it misses nothing."""

import asyncio
import logging
import os
import time
from contextlib import aclosing, suppress
from contextvars import Context

from turnlog.backoff import pause
from turnlog.errors import SessionBusy
from turnlog.feed.offer import offer
from turnlog.feed.reading import batches, reader_name, tracker_of
from turnlog.feed.rereading import reread
from turnlog.log.lease import next_change
from turnlog.log.logs import Logs
from turnlog.loops import is_shared, run_on
from turnlog.session.events import Event, FeedEvent
from turnlog.stores.changes import Reader
from turnlog.stores.watchers import call_on
from turnlog.streaming.observers import CLOSE_SECONDS, MAX_BATCH, Observer

logger = logging.getLogger("turnlog")

GATHER_SECONDS = 0.05  # between looks, so that a busy process sends batches
POLL_SECONDS = 0.25  # for what other processes write
FLUSH_SECONDS = 1.0
STANDBY_SECONDS = 1.0  # between tries for a name that another process reads


class Subscription:
    """Feeds one observer from each store that its agent writes to."""

    def __init__(self, observer: Observer, name: str) -> None:
        self.name, self._observer = reader_name(name), observer
        self._pumps: dict[int, _Pump] = {}

    async def start(self, logs: Logs) -> None:
        """Have the name registered before anything is written, and read under it from now on."""
        if not self._is_running(logs):
            await tracker_of(logs).register(Reader(self.name, time.time(), reads_past=False))
        if not self._is_running(logs):
            self._pumps[id(logs.store)] = _Pump(self._observer, self.name, logs)

    def put(self, event: Event) -> None:
        """This process has committed an event."""
        for pump in self._pumps.copy().values():
            pump.wake()

    async def flush(self, logs: Logs) -> None:
        """Wait a little for the observer to catch up, since a deletion takes events with it."""
        await self.start(logs)
        pump = self._pumps[id(logs.store)]
        if is_shared(pump.loop):
            await run_on(pump.loop, pump.flush())

    async def aclose(self) -> None:
        """Deliver what there is, for a bounded time, and close the observer. The rest keeps."""
        while self._pumps:
            pump = self._pumps.popitem()[1]
            if pump.is_running and is_shared(pump.loop):
                await run_on(pump.loop, pump.finish())
            elif pump.is_running:
                call_on(pump.loop, pump.task.cancel)
        if close := getattr(self._observer, "aclose", None):
            await close()

    def _is_running(self, logs: Logs) -> bool:
        pump = self._pumps.get(id(logs.store))
        return pump is not None and pump.is_running


class _Pump:
    """The task that reads one store's feed for an observer, or stands by to."""

    def __init__(self, observer: Observer, name: str, logs: Logs) -> None:
        self._observer, self._name, self._logs = observer, name, logs
        self._written, self._closing = asyncio.Event(), asyncio.Event()
        self._caught_up = asyncio.Event()
        self._pid, self.loop = os.getpid(), asyncio.get_running_loop()
        self.task = self.loop.create_task(self._run(), context=Context())

    @property
    def is_running(self) -> bool:
        return not self.task.done() and self.loop.is_running() and self._pid == os.getpid()

    def wake(self) -> None:
        if not self._written.is_set():
            call_on(self.loop, self._written.set)

    async def flush(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                for _ in range(2):  # the first look may have begun already
                    self._caught_up.clear()
                    self._written.set()
                    await self._caught_up.wait()

    async def finish(self) -> None:
        self._closing.set()
        self._written.set()
        try:
            await asyncio.wait([self.task], timeout=CLOSE_SECONDS)
        finally:
            self.task.cancel()
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        failures = 0
        while True:
            is_last = self._closing.is_set()  # a reader that opens afresh sees all that is stored
            try:
                await self._read()
            except SessionBusy:
                failures = 0
            except Exception as error:
                failures += 1
                logger.warning("The observer %r cannot read the feed: %s", self._name, error)
            if is_last:
                return
            await self._rest(pause(failures + 1, STANDBY_SECONDS, 30))

    async def _read(self) -> None:
        async with aclosing(batches(self._logs, self._name, reads_past=False, patience=0)) as feed:
            async for batch in feed:
                events = batch.events
                await self._deliver(events)
                if not events and self._closing.is_set():
                    return
                if not events:
                    self._caught_up.set()
                    await next_change(self._written, POLL_SECONDS)
                if len(events) < MAX_BATCH:
                    await self._rest(GATHER_SECONDS)

    async def _deliver(self, events: list[FeedEvent]) -> None:
        store = self._logs.store
        for start in range(0, len(events), MAX_BATCH):
            some = events[start : start + MAX_BATCH]
            if start:  # they have waited for those before them
                some = await reread(store, some)
            await offer(self._observer, self._name, store, some)

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._closing.wait()
