"""A run's events, on their way to a reader who may be slow."""

import asyncio
from collections import deque
from collections.abc import Hashable

from turnlog.session import events as ev

BACKLOG = 64  # beyond this many unread events, deltas are merged


class Backlog:
    """Unread events. When they pile up, deltas merge and only a tool's latest report stays."""

    def __init__(self) -> None:
        self._queue: deque[ev.Event] = deque()
        self._merging: dict[Hashable, tuple[ev.Event, list[str] | None]] = {}
        self._arrivals: list[asyncio.Future[None]] = []

    def put(self, event: ev.Event) -> None:
        if len(self._queue) >= BACKLOG or self._merging:
            inner = event.innermost if type(event) is ev.SubagentEvent else event
            if type(inner) is ev.TextDelta or type(inner) is ev.ThinkingDelta:
                return self._merge((type(inner), inner.attempt), event, inner.text)
            if type(inner) is ev.ArgsDelta:
                return self._merge(inner.id, event, inner.text)
            if type(inner) is ev.ToolProgress:
                self._merging[ev.ToolProgress, inner.id] = (event, None)
                return None
            self._flush()
        self._queue.append(event)
        return self.wake() if self._arrivals else None

    def take(self) -> ev.Event | None:
        if self._merging and not self._queue:
            self._flush()
        return self._queue.popleft() if self._queue else None

    def arrival(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """Done at the next event, or at `wake`. Each reader has its own, which it may cancel."""
        self._arrivals.append(arrival := loop.create_future())
        return arrival

    def wake(self, *_: object) -> None:
        while self._arrivals:
            if not (arrival := self._arrivals.pop(0)).done():
                arrival.set_result(None)

    def _merge(self, kind: Hashable, event: ev.Event, text: str) -> None:
        if (merged := self._merging.get(kind)) and merged[1]:
            merged[1].append(text)
        else:
            self._merging[kind] = (event, [text])

    def _flush(self) -> None:
        for event, pieces in self._merging.values():
            self._queue.append(event if pieces is None else _with_text(event, "".join(pieces)))
        self._merging.clear()


def _with_text(event: ev.Event, text: str) -> ev.Event:
    if isinstance(event, ev.SubagentEvent):
        return event.replace(event=_with_text(event.event, text))
    return event.replace(text=text)
