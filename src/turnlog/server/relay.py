"""A run's events on their way to one response, in as few batches as promptness allows."""

import asyncio
from collections.abc import Callable

from turnlog import Event
from turnlog import events as ev
from turnlog.server.errors import HTTPError
from turnlog.streaming.backlog import Backlog

GATHER_SECONDS = 0.003  # between batches, at the least: each is a write to the socket


class Relay:
    """Events that come in a burst go as one batch. A slow reader's deltas merge.

    Args:
        share: Is given every event too, even when the reader has gone.
        prompt: Whether the first event goes at once, and does not wait for others to join it.
    """

    def __init__(self, share: Callable[[list[Event]], object], *, prompt: bool) -> None:
        self._share, self._loop = share, asyncio.get_running_loop()
        self._backlog, self._ready = Backlog(), asyncio.Event()
        self._gathering: asyncio.Handle | None = None
        self._next_at = 0.0 if prompt else self._loop.time() + GATHER_SECONDS
        self._left = False
        self._last: list[Event] | None = None
        self._failure: HTTPError | None = None

    def put(self, event: Event) -> None:
        """Pass an event on."""
        if self._last is not None:
            return
        if self._left:
            self._share([event])
            return
        self._backlog.put(event)
        if self._gathering is None:
            self._gathering = self._loop.call_at(self._next_at, self._ready.set)

    def end(self, failure: HTTPError | None) -> None:
        """There will be no more."""
        self._last, self._failure = self._gathered(), failure
        self._ready.set()

    async def take(self) -> list[Event]:
        """The next batch, or an empty one at the end."""
        if self._last is None:
            await self._ready.wait()
        if self._last is None:
            self._ready.clear()
            self._next_at = self._loop.time() + GATHER_SECONDS
            return self._gathered()
        batch, self._last = self._last, []
        if self._failure and not batch:
            raise self._failure
        return batch

    def leave(self) -> None:
        """The reader has gone."""
        self._left = True
        self._gathered()

    def _gathered(self) -> list[Event]:
        if self._gathering is None:
            return []
        self._gathering.cancel()
        self._gathering, batch = None, list(iter(self._backlog.take, None))
        self._share(batch)
        return batch


def ends_a_run(batch: list[Event]) -> bool:
    """Whether a response's last frames come next, so that this batch's can share their write."""
    return type(batch[-1]) is ev.TurnFinished
