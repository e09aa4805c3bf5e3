"""Provisional events: what a reader is shown before the commit, and how that is made true."""

import json
import re
from collections.abc import Callable, Mapping

from turnlog.models.protocol import Deltas
from turnlog.session import events as ev
from turnlog.session.messages import new_id
from turnlog.session.text import valid_text
from turnlog.tools.tool import Tool


class Narrator:
    """Passes a run's events on, so that the deltas left standing add up to the log's text."""

    def __init__(self, emit: Callable[[ev.Event], object]) -> None:
        self.emit = emit
        self._shown: dict[str, list[str]] = {}

    def mute(self) -> None:
        """The reader has gone."""
        self.emit = lambda event: None

    def expect(self, attempt: str) -> list[str]:
        """Note that this message or call has text to show. Returns what was shown of it so far."""
        return self._shown.setdefault(attempt, [])

    def committed(self, event: ev.Durable) -> None:
        """Pass on a durable event, after the deltas that it completes or takes back."""
        if self._shown:
            if isinstance(event, ev.MessageEvent):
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
        shown = "".join(self._shown[attempt])
        if text is None or not text.startswith(shown):
            self.retract(attempt)
            shown = ""
        self._shown.pop(attempt, None)
        if text and len(text) > len(shown):
            self.emit(ev.TextDelta(attempt, text[len(shown) :]))


class Attempt(Deltas):
    """One request to the model, which nobody watches. It mints the ids of the reply."""

    def __init__(self) -> None:
        self.id = new_id("msg")
        self.names: dict[str, str] = {}

    def call(self, name: str) -> str:
        id = new_id("call")
        self.names[id] = name
        return id

    def retract(self) -> None:
        """Take back all that was shown of it."""


class NarratedAttempt(Attempt):
    """One request to the model, shown as it arrives."""

    def __init__(self, narrator: Narrator, tools: Mapping[str, Tool]) -> None:
        super().__init__()
        self._narrator, self._tools = narrator, tools
        self._shown = narrator.expect(self.id)
        self._halves: dict[str, str] = {}
        self._answer: ArgumentReader | None = None

    def text(self, piece: str) -> None:
        if self._halves or not piece.isascii():
            piece = self._whole("text", piece)
        if piece:
            self._shown.append(piece)
            self._narrator.emit(ev.TextDelta(self.id, piece))

    def thinking(self, piece: str) -> None:
        if piece := self._whole("thinking", piece):
            self._show(ev.ThinkingDelta(self.id, piece))

    def call(self, name: str) -> str:
        tool, self._answer = self._tools.get(name), None
        if tool and tool.stream and not (self.names or tool.approval or tool.external):
            self._answer = ArgumentReader(tool.stream)
        return super().call(valid_text(name))

    def args(self, call_id: str, piece: str) -> None:
        if piece := self._whole(call_id, piece):
            self._show(ev.ArgsDelta(self.id, piece, call_id, self.names[call_id]))
        if self._answer and (text := self._whole("answer", self._answer.feed(piece))):
            self._narrator.expect(call_id).append(text)
            self._narrator.emit(ev.TextDelta(call_id, text))

    def retract(self) -> None:
        for attempt in (self.id, *self.names):
            self._narrator.retract(attempt)

    def _show(self, event: ev.Event) -> None:
        if not self._shown:
            self._shown.append("")  # no text, but there is something to retract
        self._narrator.emit(event)

    def _whole(self, channel: str, piece: str) -> str:
        """The piece as valid text. The first half of a surrogate pair waits for the second."""
        piece = self._halves.pop(channel, "") + piece
        if "\ud800" <= piece[-1:] <= "\udbff":
            piece, self._halves[channel] = piece[:-1], piece[-1]
        return valid_text(piece)


_STRING_BODY = re.compile(r'(?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_LONGEST_ESCAPE = 6


class ArgumentReader:
    """Reads one string argument out of a JSON object that arrives in pieces, in one pass."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rest = self._key = ""
        self._depth = 0
        self._in_string = self._in_value = False

    def feed(self, piece: str) -> str:
        """The text that this piece adds to the argument."""
        if len(self._rest) > _LONGEST_ESCAPE:  # not JSON, so the call will fail
            return ""
        text, at, found = self._rest + piece, 0, ""
        while at < len(text):
            if not self._in_string:
                self._structure(text[at])
                at += 1
                continue
            body = _STRING_BODY.match(text, at)[0]  # type: ignore[index]
            at += len(body)
            chars = json.loads(f'"{body}"', strict=False) if "\\" in body else body
            if not self._in_value:
                self._key += chars
            elif self._depth == 1 and self._key == self._name:
                found += chars
            if text[at : at + 1] != '"':
                break
            self._in_string, at = False, at + 1
        self._rest = text[at:]
        return found

    def _structure(self, char: str) -> None:
        self._in_string = char == '"'
        self._depth += (char in "{[") - (char in "}]")
        if self._depth == 1 and char == ":":
            self._in_value = True
        elif self._depth == 1 and char == ",":
            self._in_value, self._key = False, ""
