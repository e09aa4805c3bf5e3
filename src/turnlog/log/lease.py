"""A session's lease: waiting for it, keeping it from another thread, and giving it up."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from turnlog.errors import SessionBusy, StoreError
from turnlog.loops import after_fork, background_loop
from turnlog.session.messages import new_id
from turnlog.stores.protocol import Key, Page, Store

logger = logging.getLogger("turnlog")

# No store announces that a lease has run out, so a waiter asks this often.
RETRY_SECONDS = 0.25
RELEASE_SECONDS = 2.0  # a store that has just failed is not waited for a second time

# The leases in use, by their length. Taking one costs no hand-off to the thread that renews them.
_kept: dict[float, set["Lease"]] = {}
after_fork(_kept.clear)

# One loop's callers stand in line for a session, and only the first asks the store.
_lines: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class Lease:
    """The right to write to one session, its sub-agents' logs included.

    Attributes:
        releasing: An append that gives it up is under way, so a renewal may find it gone.
        failure: Why its holder may write no more, once that is so.
    """

    def __init__(self, store: Store, key: Key, seconds: float) -> None:
        self.store, self.key, self.seconds = store, key, seconds
        self.owner = new_id("writer")
        self.held = self.releasing = False
        self.failure: StoreError | None = None
        self.on_failure: Callable[[], object] | None = None
        self._loop = asyncio.get_running_loop()
        self._renewed = 0.0

    async def acquire(self, patience: float, after: int = 0, limit: int = 0) -> Page:
        """Take the lease and read the log, or raise `SessionBusy` after `patience` seconds."""
        place = (self._loop, id(self.store), self.key)
        page = None if patience > 0 and place in _lines else await self._try(after, limit)
        if page is None and patience > 0:
            deadline, line = self._loop.time() + patience, _lines.setdefault(place, asyncio.Lock())
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await line.acquire()
                try:
                    page = await self._wait(deadline, after, limit)
                finally:
                    line.release()
        if page is None:
            raise SessionBusy(
                f"Another caller has held session {self.key.session!r} for the {patience:g} s "
                "that this one waited. Try again later, or cancel its turn."
            )
        return page

    async def release(self, *, store_failed: bool = False) -> None:
        """Give the lease up. If the store cannot be told, the lease runs out by itself."""
        if self.held:
            self.released()
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(
                    RELEASE_SECONDS if store_failed or self.failure else None
                ):
                    await self.store.renew(self.key, self.owner, 0)

    def released(self) -> None:
        """Note that the lease is gone."""
        self.held, self.on_failure = False, None
        _kept.get(self.seconds, set()).discard(self)

    def fail(self, error: StoreError) -> None:
        """Stop every writer under this lease."""
        self.failure = self.failure or error
        if self.on_failure:
            self.on_failure()

    async def _wait(self, deadline: float, after: int, limit: int) -> Page | None:
        with watching(self.store, self.key) as changed:
            while (page := await self._try(after, limit)) is None:
                if (left := deadline - self._loop.time()) <= 0:
                    break
                await next_change(changed, min(left, RETRY_SECONDS))
        return page

    async def _try(self, after: int, limit: int) -> Page | None:
        self.held = True  # if the request is cut off, it may still have been granted
        page = await self.store.acquire(self.key, self.owner, self.seconds, after, limit)
        self.held = page is not None
        if self.held:
            self._renewed = time.monotonic()
            alone = {self}
            if (group := _kept.setdefault(self.seconds, alone)) is alone:
                background_loop("leases").call_soon_threadsafe(_keep, self.seconds)
            group.add(self)
        return page

    def _renew_if_due(self) -> None:
        if self._loop.is_closed():
            self.released()
        elif time.monotonic() - self._renewed > self.seconds / 5:
            self._renewed = time.monotonic()
            loop = asyncio.get_running_loop() if self.store.any_loop else self._loop
            asyncio.run_coroutine_threadsafe(self._renew(), loop)

    async def _renew(self) -> None:
        try:
            if await self.store.renew(self.key, self.owner, self.seconds):
                return
        except StoreError as error:  # the lease stays ours until another writer takes it
            logger.warning("Could not renew the lease of session %r: %s", self.key.session, error)
            return
        self._loop.call_soon_threadsafe(self._lost)

    def _lost(self) -> None:
        if self.held and not self.releasing:
            self.fail(StoreError(f"Another writer has taken over session {self.key.session!r}."))


def _keep(seconds: float) -> None:
    asyncio.get_running_loop().call_later(seconds / 4, _keep, seconds)
    for lease in _kept[seconds].copy():
        lease._renew_if_due()


@contextmanager
def watching(store: Store, key: Key) -> Iterator[asyncio.Event]:
    """An event that is set whenever the log may have changed."""
    changed = asyncio.Event()
    stop = store.watch(key, changed.set)
    try:
        yield changed
    finally:
        stop()


async def next_change(changed: asyncio.Event, seconds: float | None = None) -> None:
    """Wait for the event, for at most `seconds`, and clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await changed.wait()
    changed.clear()
