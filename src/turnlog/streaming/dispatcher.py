"""What a run shows of itself: to its reader, and to the observers of the session."""

import asyncio
import threading
from collections.abc import Callable, Sequence

from turnlog.session import events as ev
from turnlog.streaming.deltas import DeltaTracker, Emit


class EventDispatcher:
    """The way out for one run's events.

    Attributes:
        deltas: The way to the reader, if there is one.
    """

    deltas: DeltaTracker | None = None

    def __init__(self, emit: Emit | None = None) -> None:
        if emit:
            self.deltas = DeltaTracker(emit)
            self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def emit(self, event: ev.Event) -> None:
        """Send the reader a provisional event, from any thread."""
        if self.deltas and threading.get_ident() == self._thread:
            self.deltas.emit(event)
        elif self.deltas and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.emit, event)

    def expect(self, attempt: str) -> None:
        """Have the text of this message or call shown when it is committed."""
        if self.deltas:
            self.deltas.expect(attempt)

    def close(self) -> None:
        """Take back what was shown and never committed, and send nothing more."""
        if self.deltas:
            self.deltas.retract_all()
            self.deltas.mute()

    def relay(
        self, call_id: str, name: str, observers: Sequence[Callable[[ev.Event], object]]
    ) -> Emit | None:
        """The way by which a sub-agent's events pass through, if anyone would see them."""

        def pass_on(event: ev.Event) -> None:
            self.emit(wrapped := ev.SubagentEvent(call_id, name, event))
            if observers and isinstance(wrapped.innermost, ev.DurableEvent):
                for observer in observers:
                    observer(wrapped)

        return pass_on if self.deltas or observers else None
