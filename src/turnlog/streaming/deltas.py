"""Provisional events: what a reader is shown before the commit, and how that is made true."""

from collections.abc import Callable

from turnlog.session import events as ev

Emit = Callable[[ev.Event], object]


class DeltaTracker:
    """Passes a run's events on, so that the deltas left standing add up to the log's text."""

    def __init__(self, emit: Emit) -> None:
        self.emit = emit
        self._shown: dict[str, list[str]] = {}

    def mute(self) -> None:
        """The reader has gone."""
        self.emit = lambda event: None

    def expect(self, attempt: str) -> list[str]:
        """Note that this message or call has text to show. Returns what was shown of it so far."""
        return self._shown.setdefault(attempt, [])

    def shown(self, attempt: str) -> str:
        """The text of this message or call that stands on the reader's screen."""
        return "".join(self._shown.get(attempt, ()))

    def committed(self, event: ev.Durable) -> None:
        """Pass on a durable event, after the deltas that it completes or takes back."""
        if self._shown:
            if isinstance(event, ev.MessageEvent):
                if event.message.interrupted:  # it holds what its calls were saying
                    for attempt in self._shown.keys() - {event.message.id}:
                        self.retract(attempt)
                self._complete(event.message.id, event.text)
            elif isinstance(event, ev.ToolResultEvent):
                self._complete(event.id, event.answer)
            elif isinstance(event, ev.Suspended | ev.TurnFinished):
                self.retract_all()
        self.emit(event)

    def retract(self, attempt: str) -> None:
        if self._shown.pop(attempt, None):
            self.emit(ev.Retracted(attempt))

    def retract_all(self) -> None:
        for attempt in list(self._shown):
            self.retract(attempt)

    def _complete(self, attempt: str, text: str | None) -> None:
        if attempt not in self._shown:
            return
        shown = self.shown(attempt)
        if text is None or not text.startswith(shown):
            self.retract(attempt)
            shown = ""
        self._shown.pop(attempt, None)
        if text and len(text) > len(shown):
            self.emit(ev.TextDelta(attempt, text[len(shown) :]))
