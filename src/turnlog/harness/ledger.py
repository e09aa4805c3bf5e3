"""A budget's account: what is spent and what is reserved, as a log that all workers share."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from turnlog import Batch, Conflict, Key, Store, StoreError

CHECKPOINT_EVERY = 64  # such an entry holds the balance, so that a reader starts there
SLOTS = 100  # spending is kept by hundredths of the window
KEEP_EXPIRED_SECONDS = 3600.0  # a worker that was cut off from the store may still settle
MAX_RACES = 1000


class Reservation(NamedTuple):
    """Dollars set aside for a request: what it costs if its worker dies, and at most."""

    if_lost: float
    ceiling: float
    until: float


class Place(NamedTuple):
    """A request's place in the line for money, and the dollars that later ones are to leave it."""

    wanted: float
    until: float


class Balance(msgspec.Struct):
    """What a ledger adds up to.

    Attributes:
        spent: Dollars, by the time at which they stop counting; by 0 if they never do.
        overrun: If the latest request broke its quote, what it cost beyond its estimated input.
        window: For how many seconds spending counts.
        line: The requests that wait for money, the first to come first.
        reply_tokens: The length of the latest reply.
    """

    spent: dict[float, float] = {}
    reservations: dict[str, Reservation] = {}
    overrun: float = 0.0
    window: float | None = None
    line: dict[str, Place] = {}
    reply_tokens: int = 0

    def total(self, now: float) -> float:
        """The dollars that count at this time."""
        return sum(self._spending(now, lapsed_by=now).values())

    def reserved(self, now: float) -> float:
        """The most that the requests under way can cost."""
        return sum(each.ceiling for each in self.reservations.values() if each.until > now)

    def wanted_before(self, id: str, now: float, at_most: float) -> float:
        """The dollars that the requests ahead of this one wait for, counted only up to a sum."""
        dollars = 0.0
        for other, place in self.line.items():
            if other == id or dollars > at_most:
                break
            dollars += place.wanted if place.until > now else 0.0
        return dollars

    def counts_until(self, now: float) -> float:
        """When what is spent now leaves the window, rounded up to a slot."""
        window = self.window
        return 0.0 if window is None else (now // (window / SLOTS) + 1) * (window / SLOTS) + window

    def pruned(self, now: float) -> "Balance":
        """The balance without what is long over."""
        oldest = now - KEEP_EXPIRED_SECONDS
        kept = {id: each for id, each in self.reservations.items() if each.until > oldest}
        line = {id: place for id, place in self.line.items() if place.until > now}
        spent = self._spending(now, lapsed_by=oldest)
        return msgspec.structs.replace(self, spent=spent, reservations=kept, line=line)

    def _spending(self, now: float, lapsed_by: float) -> dict[float, float]:
        """`spent` as it counts now, with the requests whose workers had died by some time."""
        spent = self.spent.copy()
        for each in self.reservations.values():
            if each.until <= lapsed_by:
                end = self.counts_until(each.until)
                spent[end] = spent.get(end, 0.0) + each.if_lost
        return {end: dollars for end, dollars in spent.items() if not 0 < end <= now}


class Change(msgspec.Struct, omit_defaults=True):
    """An entry: it gives the request `id` a reservation or a place, or settles it at `cost`."""

    id: str
    reservation: Reservation | None = None
    cost: float = 0.0
    counts_until: float = 0.0
    overrun: float | None = None
    reply_tokens: int | None = None
    before: Balance | None = None
    place: Place | None = None


_decode = msgspec.json.Decoder(Change).decode


class Ledger:
    """One account. A change names the version that it was decided on, so no two cross."""

    _in_use: WeakValueDictionary[Hashable, "Ledger"] = WeakValueDictionary()

    def __init__(self, store: Store, key: Key, window: float | None) -> None:
        self._store, self.key, self._window = store, key, window
        self._log_id, self._version, self._balance = "", 0, Balance()
        self._lock = asyncio.Lock()

    @classmethod
    def at(cls, store: Store, key: Key, window: float | None) -> "Ledger":
        """The ledger under this key. The requests of one loop share it, and so take turns."""
        place = (asyncio.get_running_loop(), id(store), key)
        return cls._in_use.setdefault(place, cls(store, key, window))

    async def change(self, decide: Callable[[Balance, float], Change | None]) -> Change | None:
        """Store and return what `decide` makes of the balance and the time."""
        async with self._lock:
            for race in range(MAX_RACES):
                now = await self._catch_up()
                if (change := decide(self._balance, now)) is None:
                    return None
                if self._version % CHECKPOINT_EVERY == 0:
                    change.before = self._balance.pruned(now)
                entry = msgspec.json.encode(change)
                try:
                    log_id = self._log_id or os.urandom(8).hex()
                    await self._store.append(self.key, Batch(log_id, self._version, [entry]))
                    return change
                except Conflict:
                    await asyncio.sleep(random.uniform(0, min(race, 20) / 1000))
        raise StoreError("Too many workers write to one budget at once. Try again.")

    async def _catch_up(self) -> float:
        """Read what is new. Returns the time on the store's clock."""
        while True:
            limit = CHECKPOINT_EVERY if self._log_id else 0
            page = await self._store.read(self.key, self._version, limit)
            if page.log_id != self._log_id or not 0 <= page.version - self._version <= limit:
                checkpoint = max(page.version - 1, 0) // CHECKPOINT_EVERY * CHECKPOINT_EVERY
                self._log_id, self._version, self._balance = page.log_id, checkpoint, Balance()
            else:
                for entry in page.entries:
                    self._apply(_decode(entry))
            if self._version == page.version:
                self._balance.window = self._window
                return time.time() if page.now is None else page.now

    def _apply(self, change: Change) -> None:
        self._version += 1
        self._balance = balance = change.before or self._balance
        if change.place:
            balance.line[change.id] = change.place
            return
        balance.line.pop(change.id, None)
        if change.reservation:
            balance.reservations[change.id] = change.reservation
            return
        balance.reservations.pop(change.id, None)
        end = change.counts_until
        balance.spent[end] = balance.spent.get(end, 0.0) + change.cost
        balance.overrun = balance.overrun if change.overrun is None else change.overrun
        if change.reply_tokens is not None:
            balance.reply_tokens = change.reply_tokens
