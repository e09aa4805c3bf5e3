"""Workers that share a store on simulated time, so that races take no waiting."""

import asyncio
import random
import selectors
import threading
import time
from unittest.mock import patch

from tests.kit import Process
from turnlog import StoreError

NEVER_SECONDS = 1e7  # a lease's length: one ends only when a fault says so


class Simulation(selectors.DefaultSelector):
    """An event loop that, whenever it would wait, puts this thread's clocks forward instead."""

    def __init__(self):
        super().__init__()
        self._elapsed, self._thread = 0.0, threading.get_ident()
        self._ids = random.Random(0)  # so that a run can be repeated
        self._clocks = {name: self._clock(getattr(time, name)) for name in ("time", "monotonic")}
        self._runner = asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self))

    def run(self, work):
        with patch.multiple(time, **self._clocks), patch("os.urandom", self._ids.randbytes):
            return self._runner.run(work)

    def end(self):
        with patch.multiple(time, **self._clocks):
            self._runner.close()

    def select(self, timeout=None):
        assert timeout is not None, "Every task waits for another."
        self._elapsed += timeout
        return []

    def _clock(self, real):
        start = round(real())
        return lambda: start + self._elapsed if threading.get_ident() == self._thread else real()


class Worker(Process):
    """A process whose requests take time, and that can fail at an append to any log or inbox.

    Attributes:
        faults: What happens at each of its next appends: as for `Process`, or `"freeze"`.
    """

    def __init__(self, shared, dice):
        super().__init__(shared)
        self.dice, self.faults = dice, []
        self._leases, self._frozen_until = set(), 0

    async def pass_time(self, most=0.02):
        await asyncio.sleep(self.dice.uniform(0, most))
        await asyncio.sleep(self._frozen_until - time.monotonic())
        self._check()

    async def die(self):
        self.dead = True
        await self.freeze(0)

    async def freeze(self, seconds=8):
        """Stand still. After two seconds its leases have run out."""
        self._frozen_until = time.monotonic() + seconds
        self._lapse = asyncio.create_task(self._lose_leases(self._leases))
        self._leases = set()

    async def _lose_leases(self, leases):
        await asyncio.sleep(2)
        for key, owner in leases:
            await self.shared.renew(key, owner, 0)

    async def append(self, key, batch):
        fault = self.faults.pop(0) if self.faults else None
        if fault == "freeze":
            await self.freeze()
        await self.pass_time()
        if fault not in ("fail", "die_before"):
            mail = await self.shared.append(key, batch)
        if fault in ("die_before", "die_after"):
            await self.die()
        await self.pass_time()
        if fault in ("fail", "lose_reply"):
            raise StoreError(fault)
        return mail

    async def read(self, key, after, limit):
        await self.pass_time()
        page = await super().read(key, after, limit)
        await self.pass_time()
        return page

    async def lease(self, key, owner, seconds):
        await self.pass_time()
        self._leases.add((key, owner))
        return await super().lease(key, owner, seconds)
