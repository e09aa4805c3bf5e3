"""Server-sent events that hold JSON, decoded a network chunk at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

from turnlog.errors import ModelError

E = TypeVar("E")

MAX_EVENT_BYTES = 256 * 1024 * 1024

_BOM = b"\xef\xbb\xbf"
# llama.cpp has used a field named `error`, and Gemini breaks off a stream with bare JSON.
_ERROR = re.compile(rb'^(?:event: ?error$|error:|\{\s*"error")', re.MULTILINE)
_DATA = re.compile(rb"\ndata:(.*)")
_SPACE = re.compile(r"\s*")


class EventStream(Generic[E]):
    """Turns bytes, cut anywhere, into typed events.

    Attributes:
        done: The `[DONE]` marker has arrived. Nothing after it is read.
        error: What an event that reports an error says. Nothing after it is read.
    """

    def __init__(self, decoder: msgspec.json.Decoder[E]) -> None:
        self._decoder = decoder
        self._held = bytearray()
        self._after_cr = False
        self.done = False
        self.error: bytes | None = None

    def feed(self, chunk: bytes) -> list[E]:
        """The events that `chunk` completes."""
        if self.done or not chunk:  # gzip may give nothing, even between a CR and its LF
            return []
        if self._after_cr or b"\r" in chunk:
            chunk = self._unify_newlines(chunk)
        held = self._held
        if not held and chunk.endswith(b"\n\n"):
            return self._parse(chunk)
        searched = max(len(held) - 1, 0)
        held += chunk
        end = held.rfind(b"\n\n", searched)
        if end < 0:
            if len(held) > MAX_EVENT_BYTES:
                raise ModelError(f"an event is over {MAX_EVENT_BYTES} bytes long", retryable=False)
            return []
        whole = bytes(held[:end])
        del held[: end + 2]
        return self._parse(whole)

    def close(self) -> list[E]:
        """The last event, if the stream ended without a blank line."""
        return self.feed(b"\n\n\n") if self._held else []

    def _unify_newlines(self, chunk: bytes) -> bytes:
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _parse(self, text: bytes) -> list[E]:
        if text.startswith(b"data: {"):
            events = text[6:].split(b"\n\ndata: ")
            is_last = events[-1].startswith(b"[DONE]")
            try:  # nothing but one line of data for each event, as most hosts send
                plain = [*map(self._decoder.decode, events[:-1] if is_last else events)]
            except (ValueError, RecursionError):
                pass
            else:
                self.done = is_last
                return plain
        text = text.removeprefix(_BOM)
        if b"error" in text and (found := _ERROR.search(text)):
            before, _, start = text[: found.start()].rpartition(b"\n\n")
            event = text[found.start() :].partition(b"\n\n")[0]
            if event.startswith(b"event:"):
                self.error, text = b"\n".join(_data(start + event)), before
            else:
                self.error, text = event.removeprefix(b"error:"), text[: found.start()]
        data = _data(text)
        for marker in (b" [DONE]", b"[DONE]"):
            if marker in data:
                self.done = True
                del data[data.index(marker) :]
        return decode_events(data, self._decoder)


def decode_events(payloads: list[bytes], decoder: msgspec.json.Decoder[E]) -> list[E]:
    """The events in these JSON texts."""
    data = b"\n".join(payloads)
    try:
        return decoder.decode_lines(data)
    except (ValueError, RecursionError):  # as for half of a surrogate pair, of a split emoji
        text = data.decode(errors="replace")
    try:
        values = [value for value in json_values(text) if value is not None]
        return [msgspec.convert(value, decoder.type, strict=False) for value in values]
    except (ValueError, RecursionError) as error:
        raise ModelError(f"an event cannot be read ({error}): {text}") from None


def json_values(text: str) -> Iterator[Any]:
    """The JSON values in a text, one after another."""
    at, decoder = 0, json.JSONDecoder(strict=False)
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        value, at = decoder.raw_decode(text, space.end())
        yield value


def _data(text: bytes) -> list[bytes]:
    return _DATA.findall(b"\n" + text)
