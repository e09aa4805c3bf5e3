"""A session's lease: waiting for it, keeping it from another thread, and giving it up."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from weakref import WeakValueDictionary

from turnlog import vitals
from turnlog.errors import Conflict, SessionBusy, StoreError
from turnlog.loops import after_fork, background_loop
from turnlog.session.labels import LabelScope
from turnlog.session.messages import new_id
from turnlog.stores.protocol import Key, Page, Store
from turnlog.stores.watchers import call_on

logger = logging.getLogger("turnlog")

# No store announces that a lease has run out, so a waiter asks this often.
RETRY_SECONDS = 0.25
RELEASE_SECONDS = 2.0  # a store that has just failed is not waited for a second time

# The leases in use, by their length. Taking one costs no hand-off to the thread that renews them.
_kept: dict[float, set["Lease"]] = {}
after_fork(_kept.clear)

# Who in this process has each session's lease, or else has asked for it first.
_holders: dict[Hashable, "Lease"] = {}
after_fork(_holders.clear)

# The owner of the lease whose run has called the code that asks.
calling_owner: ContextVar[str] = ContextVar("calling_owner", default="")

# One loop's callers queue for a session, and only the first asks the store.
_queues: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class Lease:
    """The right to write to one session, its sub-agents' logs included.

    Attributes:
        releasing: An append that gives it up is under way, so a renewal may find it gone.
        failure: Why its holder may write no more, once that is so.
        on_cancel: Tells its holder of a cancel from within this scope, for a turn that the log
            does not show yet. Returns whether the holder has such a turn.
        run: The name of the run that holds it, if that has one.
    """

    on_cancel: Callable[[LabelScope | None], bool] | None = None
    run: str | None = None

    def __init__(self, store: Store, key: Key, seconds: float) -> None:
        self.store, self.key, self.seconds = store, key, seconds
        self.owner = new_id("writer")
        self.held = self.releasing = False
        self.failure: StoreError | None = None
        self.on_failure: Callable[[], object] | None = None
        self._loop = asyncio.get_running_loop()
        self._place = _place_of(store, key)
        self._asked_at, self._granted = 0.0, False

    @property
    def is_queued_for(self) -> bool:
        """Whether other callers on this loop already wait for the session."""
        return (self._loop, self._place) in _queues

    async def acquire(self, patience: float, after: int = 0, limit: int = 0) -> Page:
        """Take the lease and read the log, or raise `SessionBusy` after `patience` seconds."""
        page = None if patience > 0 and self.is_queued_for else await self._try(after, limit)
        if page is None and patience > 0:
            deadline = self._loop.time() + patience
            queue = _queues.setdefault((self._loop, self._place), asyncio.Lock())
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await queue.acquire()
                try:
                    page = await self._wait(deadline, after, limit)
                finally:
                    queue.release()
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
        self.held, self.on_failure, self.on_cancel = False, None, None
        self._stop_renewing()

    def fail(self, error: StoreError) -> None:
        """Stop every writer under this lease."""
        if isinstance(error, Conflict) and not self.failure:
            vitals.record("lease_lost", 1)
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
        if await self._is_held_here():
            return None
        self.held = True  # if the request is cut off, it may still have been granted
        self._start_renewing()  # already, since this loop may be blocked when the store grants it
        try:
            page = await self.store.acquire(self.key, self.owner, self.seconds, after, limit)
        except BaseException:
            self._stop_renewing()
            raise
        if page is None:
            self.held = False
            self._stop_renewing()
        else:
            self._granted, _holders[self._place] = True, self
        return page

    async def _is_held_here(self) -> bool:
        """Whether a live writer in this process has the lease, even if it has let it run out.

        That happens when a tool holds the GIL, and the store would then hand it to us.
        """
        other = _holders.get(self._place)
        if other is None or other._loop.is_closed():
            return False
        if not other._granted and time.monotonic() - other._asked_at < other.seconds / 2:
            return False
        return await self.store.renew(self.key, other.owner, other.seconds)

    def _start_renewing(self) -> None:
        self._asked_at = time.monotonic()
        _holders.setdefault(self._place, self)
        alone = {self}
        if (group := _kept.setdefault(self.seconds, alone)) is alone:
            background_loop("leases").call_soon_threadsafe(_keep, self.seconds)
        group.add(self)

    def _stop_renewing(self) -> None:
        _kept.get(self.seconds, set()).discard(self)
        if _holders.get(self._place) is self:
            _holders.pop(self._place, None)

    def _lost(self) -> None:
        if self.held and not self.releasing:
            self.fail(Conflict(f"Another writer has taken over session {self.key.session!r}."))


def is_held_here(store: Store, key: Key) -> bool:
    """Whether a writer in this process has the session's lease, as far as it knows."""
    lease = _holders.get(_place_of(store, key))
    return bool(lease and lease._granted and not lease.releasing and not lease._loop.is_closed())


def cancel_opening(store: Store, key: Key, scope: LabelScope | None) -> bool:
    """Cancel a run in this process whose inputs are not stored yet. Returns whether one was."""
    lease = _holders.get(_place_of(store, key))
    return bool(lease and (on_cancel := lease.on_cancel) and on_cancel(scope))


def is_held_by_caller(store: Store, key: Key) -> bool:
    """Whether the caller is a tool or a middleware of the run that has the session's lease."""
    lease = _holders.get(_place_of(store, key))
    return lease is not None and lease.owner == calling_owner.get()


def _place_of(store: Store, key: Key) -> Hashable:
    return store.fingerprint(), key.user, key.session


def _keep(seconds: float) -> None:
    """Renew the leases of this length, in one batch for each store, and come back to do it again.

    A round does not wait for the one before it, whose connection may have gone silent.
    """
    here = asyncio.get_running_loop()
    here.call_later(seconds / 4, _keep, seconds)
    batches, fresh = defaultdict(list), time.monotonic() - seconds / 5
    for lease in _kept[seconds].copy():
        if lease._loop.is_closed():
            lease.released()
        elif lease._asked_at < fresh:
            batches[id(lease.store), here if lease.store.any_loop else lease._loop].append(lease)
    for (_, loop), leases in batches.items():
        asyncio.run_coroutine_threadsafe(_renew(leases, seconds), loop)


async def _renew(leases: list[Lease], seconds: float) -> None:
    granted = [lease._granted for lease in leases]
    try:
        held = await leases[0].store.renew_many([(one.key, one.owner) for one in leases], seconds)
    except StoreError as error:  # a lease stays ours until another writer takes it
        logger.warning("Could not renew the leases of %d sessions: %s", len(leases), error)
        return
    for lease, was_ours, is_ours in zip(leases, granted, held, strict=True):
        if was_ours and not is_ours:
            call_on(lease._loop, lease._lost)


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
