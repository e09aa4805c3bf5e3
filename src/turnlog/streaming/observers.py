"""Observers: told of durable events after the commit, at their own pace."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Sequence
from contextvars import Context
from typing import Protocol

from turnlog.session.events import Event

logger = logging.getLogger("turnlog")

MAX_WAITING = 10_000
MAX_BATCH = 100
CLOSE_SECONDS = 10.0


class Observer(Protocol):
    """Receives the durable events that this process commits, in order. `aclose` is optional.

    A sub-agent's events come wrapped in `subagent` events. An observer that has a `name` reads the
    feed instead: it gets the events of every process, and `deleted`, and a batch again if
    it raises.
    """

    async def observe(self, events: Sequence[Event]) -> None:
        """Handle the events that have come since the last call.

        Args:
            events: Durable events, in order within each session.
        """


class Delivery:
    """One observer's queue. If it fills up the oldest events are dropped; the log has them all."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._waiting: deque[Event] = deque(maxlen=MAX_WAITING)
        self._dropped = 0
        self._task: asyncio.Task[None] | None = None
        self._lock = threading.Lock()

    def put(self, event: Event) -> None:
        with self._lock:
            self._dropped += len(self._waiting) == MAX_WAITING
            self._waiting.append(event)
            if self._task is None or self._task.done() or not self._task.get_loop().is_running():
                self._task = asyncio.create_task(self._deliver(), context=Context())

    async def aclose(self) -> None:
        """Deliver what is left, for a bounded time, and close the observer."""
        if (task := self._task) and task.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([task], timeout=CLOSE_SECONDS)
            task.cancel()
        if close := getattr(self._observer, "aclose", None):
            await close()

    async def _deliver(self) -> None:
        while batch := self._next_batch():
            try:
                await self._observer.observe(batch)
            except Exception:
                logger.exception("The observer %r failed", type(self._observer).__name__)

    def _next_batch(self) -> list[Event]:
        with self._lock:
            if self._dropped:
                name, dropped, self._dropped = type(self._observer).__name__, self._dropped, 0
                logger.warning("The observer %r fell behind and missed %d events", name, dropped)
            if not self._waiting:
                self._task = None
            return [self._waiting.popleft() for _ in range(min(len(self._waiting), MAX_BATCH))]
