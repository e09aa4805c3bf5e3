"""The frames of a session's stream."""

from contextlib import aclosing

from msgspec.json import encode

from turnlog import Event
from turnlog import events as ev
from turnlog.server.api.events import (
    STRIDE,
    Delta,
    Idle,
    MessagesWithdrawn,
    Redacted,
    Retraction,
    Rewound,
    SessionEvents,
)
from turnlog.server.api.items import item_of
from turnlog.server.following import Follower
from turnlog.server.sse import Frames

_BESIDE_ITEMS = Idle | Rewound | Redacted | MessagesWithdrawn  # what no item can tell


class StreamEncoder:
    """Encodes session events, or with `items` the conversation's items that those events make."""

    def __init__(self, events: SessionEvents, *, items: bool) -> None:
        self._events, self._items = events, items

    def encode(self, event: Event) -> bytes:
        """The frames for the log's next event, or for a provisional one."""
        if isinstance(event, ev.DurableEvent):
            return self._durable(event)
        match self._events.view.event(event):
            case ev.TextDelta(attempt, text):
                return _data(Delta(attempt, "text", text))
            case ev.ThinkingDelta(attempt, text):
                return _data(Delta(attempt, "thinking", text))
            case ev.Retracted(attempt):
                return _data(Retraction(attempt))
        return b""

    def _durable(self, event: ev.Durable) -> bytes:
        events, items = self._events.encode(event)
        if not self._items:
            return b"".join(b"id: %d\n%b" % (each.event_id, _data(each)) for each in events)
        # One id follows all the frames of an event. The next id belongs to the next event.
        if (last_id := (event.seq + 1) * STRIDE - 2) <= self._events.after:
            return b""
        shown = [item_of(item, self._events.view) for item in items]
        frames = [*shown, *(each for each in events if isinstance(each, _BESIDE_ITEMS))]
        return b"%bid: %d\n\n" % (b"".join(map(_data, frames)), last_id)


async def frames_of(follower: Follower) -> Frames:
    """A follower's frames, after one that tells a browser how soon to connect again."""
    yield b"retry: 1000\n\n"
    async with aclosing(follower.frames()) as chunks:
        async for chunk in chunks:
            yield chunk


def _data(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)
