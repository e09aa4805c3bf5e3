"""A run's events on their way to one response, in as few batches as promptness allows."""

import asyncio
import time

from turnlog import Event
from turnlog import events as ev
from turnlog.server.errors import HTTPError

GATHER_SECONDS = 0.003  # between batches, at the least: each is a write to the socket


class Relay:
    """Events that come in a burst go as one batch. A slow reader's deltas merge in the run."""

    def __init__(self) -> None:
        self._batch: list[Event] = []
        self._ready, self._taken = asyncio.Event(), asyncio.Event()
        self._gathering: asyncio.TimerHandle | None = None
        self._next_at = 0.0
        self._left = self._ended = False
        self._failure: HTTPError | None = None

    async def give(self, events: list[Event]) -> None:
        """Pass events on. It waits while the reader has yet to take a batch that is ready."""
        if self._ready.is_set() and not self._left:
            self._taken.clear()
            await self._taken.wait()
        if self._left:
            return
        self._batch += events
        if self._gathering:
            return
        if (pause := self._next_at - time.monotonic()) > 0:
            self._gathering = asyncio.get_running_loop().call_later(pause, self._ready.set)
        else:
            self._ready.set()

    def end(self, failure: HTTPError | None) -> None:
        """There will be no more."""
        self._ended, self._failure = True, failure
        self._ready.set()

    async def take(self) -> list[Event]:
        """The next batch, or an empty one at the end."""
        if not self._ended:
            await self._ready.wait()
        if self._gathering:
            self._gathering.cancel()
        batch, self._batch, self._gathering = self._batch, [], None
        self._next_at = time.monotonic() + GATHER_SECONDS
        self._ready.clear()
        self._taken.set()
        if self._failure and not batch:
            raise self._failure
        return batch

    def leave(self) -> None:
        """The reader has gone."""
        self._left = True
        self._taken.set()


def ends_a_run(batch: list[Event]) -> bool:
    """Whether a response's last frames come next, so that this batch's can share their write."""
    return type(batch[-1]) is ev.TurnFinished
