"""One follower of a session: the log's events from any replica, and this process's drafts."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, nullcontext

import msgspec

from turnlog import Key
from turnlog import events as ev
from turnlog.server.api.events import (
    STRIDE,
    Delta,
    Idle,
    Retraction,
    Rewound,
    SessionEvents,
    seq_before,
)
from turnlog.server.api.items import item_of
from turnlog.server.connection import PIECE_BYTES
from turnlog.server.drafts import Draft, ended_by
from turnlog.server.service import Service
from turnlog.server.sse import Frames

RECENT = 64  # how many finished messages are remembered, lest a draft of one be sent after it

_encode = msgspec.json.encode


class Follower:
    """Frames for one connection. It reads the log no faster than the client reads the frames.

    Args:
        items: Whether to send the conversation's items, in place of the events that make them.
    """

    def __init__(
        self, service: Service, key: Key, events: SessionEvents, *, deltas: bool, items: bool
    ) -> None:
        self._service, self._key, self._events, self._view = service, key, events, events.view
        self._seq, self._deltas, self._items = seq_before(events.after), deltas, items
        self._unsent = bytearray()
        self._wakeup, self._taken = asyncio.Event(), asyncio.Event()
        self._places: dict[Draft, int] = {}
        self._ended: deque[str | None] = deque(maxlen=RECENT)

    async def frames(self) -> Frames:
        """Frames for ever. Raises if the session is deleted or the store fails."""
        reading = asyncio.create_task(self._read())
        try:
            drafts = self._service.drafts
            with drafts.watching(self._key, self._wakeup) if self._deltas else nullcontext():
                yield b"retry: 1000\n\n"
                while not (reading.done() and not self._unsent):
                    await self._wakeup.wait()
                    self._wakeup.clear()
                    yield b"".join([*self._retractions(), self._take(), *self._provisional()])
            reading.result()
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def _read(self) -> None:
        user, session, child = self._key
        events = self._service.agent.follow(
            session, user=user, after=self._seq, child=child or None
        )
        try:
            async with aclosing(events):
                async for event in events:
                    self._add(event)
                    self._wakeup.set()
                    if len(self._unsent) > PIECE_BYTES:
                        self._taken.clear()
                        await self._taken.wait()
        finally:
            self._wakeup.set()

    def _add(self, event: ev.Durable) -> None:
        self._seq = event.seq
        self._ended.append(ended_by(event))
        events, items = self._events.encode(event)
        if not self._items:
            for each in events:
                self._unsent += b"id: %d\ndata: %b\n\n" % (each.event_id, _encode(each))
        elif (last_id := (event.seq + 1) * STRIDE - 2) > self._events.after:
            shown = [item_of(item, self._view) for item in items]
            for frame in [*shown, *(each for each in events if isinstance(each, Idle | Rewound))]:
                self._unsent += b"data: %b\n\n" % _encode(frame)
            self._unsent += b"id: %d\n\n" % last_id

    def _take(self) -> bytearray:
        frames, self._unsent = self._unsent, bytearray()
        self._taken.set()
        return frames

    def _retractions(self) -> Iterator[bytes]:
        for attempt in {draft.attempt for draft in self._places if draft.retracted}:
            yield b"data: %b\n\n" % _encode(Retraction(attempt))

    def _provisional(self) -> Iterator[bytes]:
        before, self._places = self._places, {}
        for draft in self._service.drafts.of(self._key) if self._deltas else ():
            if draft.after > self._seq or draft.attempt in self._ended:
                continue
            text = "".join(draft.pieces[before.get(draft, 0) :])
            if self._view.event(draft.kind(draft.attempt, text)):
                self._places[draft] = len(draft.pieces)
                is_text = draft.kind is ev.TextDelta
                delta = Delta(draft.attempt, "text" if is_text else "thinking", text)
                yield b"data: %b\n\n" % _encode(delta) if text else b""
