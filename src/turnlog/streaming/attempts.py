"""One request to the model: the ids of its reply, and its pieces on their way to a reader."""

from collections.abc import Mapping

from turnlog.models.protocol import Deltas
from turnlog.session import events as ev
from turnlog.session.messages import new_id
from turnlog.session.text import valid_text
from turnlog.streaming.arguments import ArgumentReader
from turnlog.streaming.deltas import DeltaTracker
from turnlog.streaming.sentences import GuardQueue
from turnlog.tools.tool import Tool

THINKING = "thinking"  # a channel's name; the others are `TEXT` and the ids of calls
TEXT = "text"


class Attempt(Deltas):
    """A request that nobody watches. It mints the ids of the reply."""

    def __init__(self) -> None:
        self.id = new_id("msg")
        self.names: dict[str, str] = {}

    def call(self, name: str) -> str:
        id = new_id("call")
        self.names[id] = name
        return id

    def shown(self) -> str:
        """The text of it that a reader has."""
        return ""

    def retract(self) -> None:
        """Take back all that was shown of it."""


class StreamedAttempt(Attempt):
    """A request that is shown as it arrives."""

    def __init__(self, tracker: DeltaTracker, tools: Mapping[str, Tool]) -> None:
        super().__init__()
        self._tracker, self._tools = tracker, tools
        self._shown = tracker.expect(self.id)
        self._halves: dict[str, str] = {}
        self._spoken: ArgumentReader | None = None

    def text(self, piece: str) -> None:
        if self._halves or not piece.isascii():
            piece = self._whole(TEXT, piece)
        if piece:
            self._shown.append(piece)
            self._tracker.emit(ev.TextDelta(self.id, piece))

    def thinking(self, piece: str) -> None:
        self._pass_on(THINKING, self._whole(THINKING, piece))

    def call(self, name: str) -> str:
        tool, self._spoken = self._tools.get(name), None
        if tool and tool.stream and not (self.names or tool.gates or tool.external):
            self._spoken = ArgumentReader(tool.stream)
        return super().call(valid_text(name))

    def args(self, call_id: str, piece: str) -> None:
        name, piece = self.names[call_id], self._whole(call_id, piece)
        if piece and self._shows_arguments(tool := self._tools.get(name)):
            self._mark()
            self._tracker.emit(
                ev.ArgsDelta(self.id, piece, call_id, name, bool(tool and tool.client))
            )
        if self._spoken and call_id == next(iter(self.names)):
            self._pass_on(call_id, self._whole("spoken", self._spoken.feed(piece)))

    def shown(self) -> str:
        texts = (self._tracker.shown(attempt) for attempt in (self.id, *self.names))
        return "\n\n".join(filter(None, texts))

    def retract(self) -> None:
        for attempt in (self.id, *self.names):
            self._tracker.retract(attempt)

    def _shows_arguments(self, tool: Tool | None) -> bool:
        return True

    def _pass_on(self, channel: str, piece: str) -> None:
        self._show(channel, piece)

    def _show(self, channel: str, piece: str) -> None:
        if piece and channel == THINKING:
            self._mark()
            self._tracker.emit(ev.ThinkingDelta(self.id, piece))
        elif piece and (channel == TEXT or self._spoken):  # any other call's text is held
            attempt = self.id if channel == TEXT else channel
            self._tracker.expect(attempt).append(piece)
            self._tracker.emit(ev.TextDelta(attempt, piece))

    def _mark(self) -> None:
        if not self._shown:
            self._shown.append("")  # no text, but there is something to retract

    def _whole(self, channel: str, piece: str) -> str:
        """The piece as valid text. The first half of a surrogate pair waits for the second."""
        piece = self._halves.pop(channel, "") + piece
        if "\ud800" <= piece[-1:] <= "\udbff":
            piece, self._halves[channel] = piece[:-1], piece[-1]
        return valid_text(piece)


class GuardedAttempt(StreamedAttempt):
    """A request whose text is shown only as it leaves the guards."""

    def __init__(self, tracker: DeltaTracker, tools: Mapping[str, Tool], queue: GuardQueue) -> None:
        super().__init__(tracker, tools)
        self._queue, queue.show = queue, self._show

    def text(self, piece: str) -> None:
        self._queue.end_sentence(THINKING)
        self._pass_on(TEXT, self._whole(TEXT, piece))

    def retract(self) -> None:
        self._queue.close()
        super().retract()

    def _shows_arguments(self, tool: Tool | None) -> bool:
        return not (tool and tool.terminal)  # they hold what the agent says

    def _pass_on(self, channel: str, piece: str) -> None:
        self._queue.feed(channel, piece)
