"""A reply put together from a stream. Each protocol's reader says what its events mean."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

import msgspec

from turnlog.errors import ModelError
from turnlog.models.citations import sources_in
from turnlog.models.failures import failure
from turnlog.models.protocol import Deltas, Finish, Reply, ToolSpec
from turnlog.models.schemas import wire_name
from turnlog.models.sse import EventStream
from turnlog.models.tags import TagSplitter, untagged
from turnlog.session.messages import Block, Media, Opaque, Source, Text, Thinking, ToolCall, Usage
from turnlog.session.text import to_json

E = TypeVar("E")
W = TypeVar("W", bound="Wire")
Kind = Literal["text", "thinking", "call", "opaque"]


class Wire(msgspec.Struct, gc=False):
    """Part of an event. It names only the fields that are used, and the rest is skipped."""


class CamelWire(Wire, rename="camel"):
    """The same, for a protocol that writes its fields in camel case."""


class Events(Protocol[E]):
    """Turns the bytes of a response into events. `EventStream` says what each member means."""

    done: bool
    error: bytes | None

    def feed(self, chunk: bytes) -> list[E]: ...

    def close(self) -> list[E]: ...


class Part(msgspec.Struct, eq=False, gc=False):
    """A block that is still arriving."""

    kind: Kind
    opaque: dict[str, Any] | None = None
    name: str = ""
    wire_id: str | None = None
    id: str = ""
    media: Media | None = None
    pieces: list[str] = []


def updated(counts: W, later: W | None) -> W:
    """Later counts of tokens are totals, but may leave out a field."""
    given = msgspec.structs.asdict(later or counts)
    return msgspec.structs.replace(counts, **{name: n for name, n in given.items() if n})


def all_output(prompt: int, output: int, reasoning: int, total: int | None) -> int:
    """The output tokens, reasoning included. Some hosts count that only in the total, or apart."""
    if total and prompt and total > prompt + output:
        return total - prompt if not reasoning else min(total - prompt, output + reasoning)
    return output + reasoning if reasoning > output else output


def as_text(arguments: object) -> str:
    """A call's arguments, or a piece of them. Some hosts send them already parsed."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else to_json(arguments).decode()


def media_at(url: str) -> Media:
    """An image that a model made, from its address or its `data:` URL."""
    if not url.startswith("data:"):
        import mimetypes

        return Media(mimetypes.guess_type(url.partition("?")[0])[0] or "image/png", url=url)
    head, _, encoded = url.removeprefix("data:").partition(",")
    try:
        return Media(head.partition(";")[0], msgspec.convert(encoded, bytes))
    except ValueError as error:
        raise ModelError(f"media in the reply cannot be read ({error})") from None


class Reader(ABC, Generic[E]):
    """Collects the parts of a reply, and passes on one delta for each run of pieces in a chunk.

    Attributes:
        finish: Why the model stopped, once it has said so.
        done: The protocol's last event has arrived.
        is_cut_off: The provider had taken the request when its response broke off or stalled.
        advanced: The last events added to the reply, and were not only a sign of life.
        first_chunk: Seconds from the request to the first event.
        headers: Those of the response.
        identity: The provider's id for the reply, and its name for the model.
    """

    decoder: msgspec.json.Decoder[E]
    is_cut_off = False

    def __init__(self, model_id: str, tools: Sequence[ToolSpec], deltas: Deltas) -> None:
        self.parts: list[Part] = []
        self.finish: Finish | None = None
        self.done = False
        self.advanced = False
        self.first_chunk: float | None = None
        self.headers: Mapping[str, str] = {}
        self.identity: tuple[str | None, str | None] = None, None
        self._model_id = model_id
        self._tools = tools
        self._names: dict[str, str] = {}
        self._deltas = deltas
        self._current = Part("opaque")
        self._run: list[str] = []
        self._tags = TagSplitter()
        self._sources: dict[Source, None] = {}

    @abstractmethod
    def read(self, events: list[E]) -> None:
        """Take in some events. Raise `ModelError` for one that reports a failure."""

    @abstractmethod
    def usage(self) -> Usage:
        """The tokens that the stream reported."""

    def events(self) -> Events[E]:
        """A parser for the protocol's framing."""
        return EventStream(self.decoder)

    def as_events(self, whole: dict[str, Any]) -> list[dict[str, Any]]:
        """The events that a reply would have been, had it been streamed."""
        return [whole]

    def complete(self) -> None:
        """Finish the parts that were waiting for the end of the stream."""

    def feed(self, events: list[E]) -> None:
        """Read the events of one network chunk."""
        self.advanced = False
        try:
            self.read(events)
        finally:
            self.flush()

    def feed_whole(self, value: object) -> None:
        """Read a reply that came as plain JSON, or a list of events that did."""
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                wrapped = item.get("data")
                events = self.as_events(wrapped if isinstance(wrapped, dict) else item)
                self.feed([msgspec.convert(e, self.decoder.type, strict=False) for e in events])

    def identify(self, response_id: object, model: object) -> None:
        """Note the id and the model that an event names, if they are text."""
        if isinstance(response_id, str) and response_id:
            self.identity = response_id, model if isinstance(model, str) and model else None

    def cite(self, *citations: object) -> None:
        """Note some of the provider's citations, or lists of them."""
        self._sources |= dict.fromkeys(sources_in(list(citations)))

    def open(self, part: Part) -> Part:
        """Begin the next part."""
        self.flush()
        if self.parts:
            self._announce(self.parts[-1])
        self.parts.append(part)
        self.advanced |= bool(part.opaque or part.name)
        return part

    def add(self, part: Part, piece: str) -> None:
        """Add to a part's text or arguments."""
        if part is not self._current:
            self.flush()
            self._current = part
        self._run.append(piece)

    def extend(self, kind: Kind, piece: str) -> Part:
        """Add to the last part if it is of this kind, and otherwise to a new one."""
        part = self._current
        if part.kind != kind or part is not self.parts[-1]:
            part = self._current = self.open(Part(kind))
        self._run.append(piece)
        return part

    def flush(self) -> None:
        """Pass on what has been added since the last time."""
        if not (run := self._run):
            return
        part, piece = self._current, "".join(run)
        run.clear()
        if not piece:
            return
        part.pieces.append(piece)
        if not piece.isspace():
            self.advanced = True
        if part.kind == "text":
            if self._tags.finished:
                self._deltas.text(piece)
            else:
                self._split(piece)
        elif part.kind == "thinking":
            self._deltas.thinking(piece)
        elif part.id:
            self._deltas.args(part.id, piece)
        else:
            self._announce(part)

    def text_of(self, part: Part) -> str:
        """All of a part's text or arguments so far."""
        self.flush()
        return "".join(part.pieces)

    def failure(self, error: object) -> ModelError:
        """The error for an event that reports one."""
        return failure(error, provider=self._model_id)

    def reply(self) -> Reply:
        """The whole reply."""
        self.complete()
        if self.finish is None:  # a gateway adds `[DONE]` also to a stream that has broken off
            raise ModelError(f"The stream from {self._model_id} ended before the reply did.")
        parts = self.parts
        if self.finish == "length" and parts and parts[-1].kind == "call" and not parts[-1].pieces:
            parts.pop()  # cut off before its arguments, it would pass for a call that has none
        blocks = tuple(filter(None, map(self._block, parts)))
        if not self._tags.finished:
            self._split("", last=True)
        if self._tags.tag:
            blocks = untagged(blocks)
        about = self._model_id, *self.identity, self.first_chunk, tuple(self._sources)
        return Reply(blocks, self.usage(), self.finish, *about)

    def _own_name(self, name: str) -> str:
        """The name of the tool that went out under this one."""
        if not self._names:
            self._names = {wire_name(tool.name): tool.name for tool in self._tools}
        return self._names.get(name, name)

    def _split(self, piece: str, last: bool = False) -> None:
        thought, text = self._tags.split(piece, last)
        if thought:
            self._deltas.thinking(thought)
        if text:
            self._deltas.text(text)

    def _announce(self, part: Part) -> None:
        """A call is announced when its name is surely whole: something has come after it."""
        if part.kind != "call" or part.id or not part.name:
            return
        part.id = self._deltas.call(self._own_name(part.name))
        if part.pieces:
            self._deltas.args(part.id, "".join(part.pieces))

    def _block(self, part: Part) -> Block | None:
        text = "".join(part.pieces)
        match part.kind:
            case "call" if part.name or text:
                part.name = part.name or "unnamed"
                self._announce(part)
                name = self._own_name(part.name)
                return ToolCall(part.id, name, text, part.wire_id or None, part.opaque)
            case "text" if text or part.opaque:
                return Text(text, part.opaque)
            case "thinking" if text or part.opaque:
                return Thinking(text, part.opaque)
            case "opaque" if part.opaque:
                return Opaque(part.opaque)
        return part.media
