"""Anthropic's Messages protocol."""

from functools import cached_property
from typing import Any, ClassVar

import msgspec

from turnlog.errors import ModelError
from turnlog.models.claude import Claude, SignedReader, SignedTranscript, SigningModel
from turnlog.models.counting import Counting
from turnlog.models.hosts import Host
from turnlog.models.protocol import Deltas, Finish, Request, ToolSpec
from turnlog.models.reader import Part, Wire, updated
from turnlog.models.remote import encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.transcript import Item, absent
from turnlog.session.messages import Media, Message, Opaque, Text, Thinking, ToolCall, Usage
from turnlog.session.prompts import result_text
from turnlog.session.text import to_json

COUNTED = ("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config")

_CACHE = {"type": "ephemeral"}
_THOUGHTS = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "pause",
    "compaction": "pause",
}


class _Transcript(SignedTranscript):
    def __init__(self, model_id: str, host: Host) -> None:
        super().__init__(model_id, host)
        self._running: set[str] = set()

    def awaits_user(self) -> bool:
        """A reply that paused in one of the provider's own tools goes back as the last message."""
        return not self._running and super().awaits_user()

    def user(self, message: Message) -> list[Item]:
        return self.parts(message.content)

    def before(self, message: Message) -> None:
        super().before(message)
        if self._running and message.role != "tool" and message.model != self.model_id:
            # The provider will never finish these calls now, and refuses them without a result.
            parts = self.items[-1]["content"]
            kept = [part for part in parts if part.get("id") not in self._running]
            parts[:] = _without_last_thoughts(kept) or [self.text("[Interrupted.]")]
            self._running.clear()

    def assistant(self, message: Message, own: bool) -> list[Item]:
        parts: list[Item] = []
        thinks = own and self.returns_thoughts(message)
        for block in message.content:
            if type(block) is Text:
                if block.text and not block.text.isspace():
                    part = self.text(block.text)
                    parts.append(part | block.opaque if own and block.opaque else part)
            elif type(block) is ToolCall:
                name, call_id = wire_name(block.name), self.call_id(block, own)
                self.called[name] = None
                args = block.args or {}
                parts.append({"type": "tool_use", "id": call_id, "name": name, "input": args})
            elif type(block) is Thinking and thinks and block.opaque:
                parts.append(_thought(block.text, block.opaque))
            elif type(block) is Opaque and own:
                parts.append(block.opaque)
                self._running.discard(block.opaque.get("tool_use_id", ""))
                if block.opaque.get("type") in _SERVER_CALLS:
                    self._running.add(block.opaque.get("id", ""))
            elif type(block) is Media:
                parts.append(self.text(absent(block)))
        parts = _without_last_thoughts(parts)
        if parts and self.began_thinking is None:
            self.began_thinking = parts[0].get("type") in _THOUGHTS
        return parts

    def results(self, message: Message) -> list[Item]:
        parts = []
        for result in message.results:
            text = result_text(result)
            part: Item = {"type": "tool_result", "tool_use_id": self.result_id(result.id)}
            if result.media:
                part["content"] = self.parts((Text(text), *result.media))
            elif text and not text.isspace():
                part["content"] = text
            if result.failed:
                part["is_error"] = True
            parts.append(part)
        self._running.clear()
        return parts

    def text(self, text: str) -> Item:
        return {"type": "text", "text": text}

    def media(self, media: Media) -> Item | None:
        if not (kind := self.takes(media)):
            return None
        source: Item = {"type": "url", "url": media.url}
        if media.data is not None:
            source = {"type": "base64", "media_type": media.mime_type, "data": media.data}
        return {"type": "document" if kind == "pdf" else "image", "source": source}


def _thought(text: str, opaque: Item) -> Item:
    if "data" in opaque:
        return {"type": "redacted_thinking", "data": opaque["data"]}
    return {"type": "thinking", "thinking": text, "signature": opaque.get("signature", "")}


def _without_last_thoughts(parts: list[Item]) -> list[Item]:
    """A message may not end with thinking, as one does that was cut short."""
    while parts and parts[-1].get("type") in _THOUGHTS:
        parts.pop()
    return parts


class _Delta(Wire):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Item | None = None
    content: Any = None
    encrypted_content: Any = None
    stop_reason: str | None = None


class _Details(Wire):
    thinking_tokens: int | None = None
    ephemeral_1h_input_tokens: int | None = None
    web_search_requests: int | None = None


class _Usage(Wire):
    """That of a request, or of one of its `iterations`, which have a `type`."""

    type: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None
    cache_creation: _Details | None = None
    server_tool_use: _Details | None = None
    speed: str | None = None
    iterations: "list[_Usage] | None" = None


_NO_DETAILS = _Details()


class _Start(Wire):
    id: Any = None
    model: Any = None
    usage: _Usage | None = None


class _Event(Wire):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Item | None = None
    message: _Start | None = None
    usage: _Usage | None = None
    error: Any = None


class _Reader(SignedReader[_Event]):
    decoder = msgspec.json.Decoder(_Event)

    def __init__(self, model_id: str, request: Request, deltas: Deltas, binding: str | None):
        super().__init__(model_id, request, deltas, binding)
        self._usage = _Usage()
        self._inputs: dict[Part, Item] = {}

    def read(self, events: list[_Event]) -> None:
        for event in events:
            if event.type == "content_block_delta" and (delta := event.delta):
                part = self._blocks.get(event.index)
                if part is None:
                    raise ModelError(f"block {event.index} of the reply has no start")
                if piece := delta.text or delta.partial_json or delta.thinking:
                    self.add(part, piece)
                else:
                    self._annotate(part, delta)
            else:
                self._other(event)

    def as_events(self, whole: Item) -> list[Item]:
        if not isinstance(blocks := whole.get("content"), list):
            return [whole]
        start = {"type": "content_block_start"}
        return [
            {"type": "message_start", "message": whole},
            *[start | {"index": at, "content_block": block} for at, block in enumerate(blocks)],
            {"type": "message_delta", "delta": {"stop_reason": whole.get("stop_reason")}},
            {"type": "message_stop"},
        ]

    def usage(self) -> Usage:
        usage, steps = self._usage, self._usage.iterations or ()
        own = [step for step in steps if step.type in ("message", "compaction")]
        is_compacted = any(step.type == "compaction" for step in own)
        fresh = output = read = written = for_an_hour = 0
        for each in own if is_compacted else (usage,):  # the totals leave out a compaction
            fresh += each.input_tokens or 0
            output += each.output_tokens or 0
            read += each.cache_read_input_tokens or 0
            written += each.cache_creation_input_tokens or 0
            for_an_hour += (each.cache_creation or _NO_DETAILS).ephemeral_1h_input_tokens or 0
        return Usage(
            input_tokens=fresh + read + written,
            output_tokens=output,
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=(usage.output_tokens_details or _NO_DETAILS).thinking_tokens or 0,
            requests=1,
        ).detailed(
            usage.speed,
            cache_write_1h_tokens=for_an_hour,
            web_searches=(usage.server_tool_use or _NO_DETAILS).web_search_requests,
            other_models=len(steps) - len(own),  # an advisor or a fallback: the cost is unknown
        )

    def complete(self) -> None:
        super().complete()
        for part in self.parts:
            if part.kind == "opaque" and part.opaque and part.pieces:
                part.opaque["input"] = ToolCall("", "", self.text_of(part)).args or {}
            elif part in self._inputs and not part.pieces:
                self.add(part, to_json(self._inputs[part]).decode())
        self.flush()

    def _other(self, event: _Event) -> None:
        match event.type:
            case "content_block_start":
                self._start(event.index, event.content_block or {})
            case "message_start" if event.message:
                self.identify(event.message.id, event.message.model)
                self._usage = updated(self._usage, event.message.usage)
            case "message_delta":
                self._usage = updated(self._usage, event.usage)
                self._stop((event.delta or _Delta()).stop_reason)
            case "message_stop":
                self.finish, self.done = self.finish or "stop", True
            case kind if kind == "error" or event.error:
                raise self.failure(event.error)

    def _start(self, index: int, block: Item) -> None:
        match block.get("type"):
            case "text":
                part = Part("text")
                if citations := block.get("citations"):
                    self.cite(citations)
            case "thinking":
                signature = block.get("signature")
                part = Part("thinking", {"signature": signature} if signature else None)
            case "redacted_thinking":
                part = Part("thinking", {"data": block.get("data")})
            case "tool_use":
                name, wire_id = str(block.get("name") or ""), str(block.get("id") or "")
                part = Part("call", name=name, wire_id=wire_id)
                if block.get("input"):
                    self._inputs[part] = block["input"]
            case _:
                part = Part("opaque", block)
        self._blocks[index] = self.open(part)
        if part.kind != "opaque" and (text := block.get("text") or block.get("thinking")):
            self.add(part, str(text))

    def _annotate(self, part: Part, delta: _Delta) -> None:
        opaque = part.opaque or {}
        if delta.citation:
            self.cite(delta.citation)
            opaque.setdefault("citations", []).append(delta.citation)
        for key in ("signature", "content", "encrypted_content"):
            if isinstance(piece := getattr(delta, key), str) and piece:
                opaque[key] = (opaque.get(key) or "") + piece
        part.opaque = opaque or None

    def _stop(self, reason: str | None) -> None:
        if reason == "refusal":
            raise ModelError("the reply was stopped by a safety filter", "filtered")
        if reason in ("schema_enforcement_failed", "server_timeout"):
            raise ModelError(f"the reply was broken off, with the reason {reason!r}")
        if reason:
            self.finish = _FINISHES.get(reason, "stop")


def _declaration(tool: ToolSpec) -> Item:
    name, schema = wire_name(tool.name), fit(tool.parameters)
    return {"name": name, "description": tool.description, "input_schema": schema}


_declare_plainly = encoded_once(_declaration)
_declare = encoded_once(lambda tool: _declaration(tool) | {"eager_input_streaming": True})


def _declared(request: Request, host: Host) -> list[msgspec.Raw]:
    declare = _declare_plainly if "eager_input_streaming" in host.refused else _declare
    return list(map(declare, request.tools))


class Anthropic(SigningModel[_Transcript]):
    """A model with a `/v1/messages` under its `base_url`. Prompt caching is on."""

    count_margin = 0.02

    _protocol = "Anthropic"
    _protocol_headers: ClassVar[dict[str, str]] = {"anthropic-version": "2023-06-01"}
    _transcript_type = _Transcript

    @cached_property
    def _claude(self) -> Claude:
        return Claude(self.name)

    def _path(self) -> str:
        return "/v1/messages"

    def _counting(self) -> Counting:
        return Counting("/v1/messages/count_tokens", COUNTED)

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> _Reader:
        return _Reader(self.id, request, deltas, transcript.binding())

    def _bound_tools(self, request: Request, host: Host) -> list[Any] | None:
        if not self._claude.binds:
            return None
        return [*_declared(request, host), request.settings.extra.get("tools")]

    def _fields(self, request: Request, transcript: _Transcript) -> Item:
        settings, host = request.settings, transcript.host
        cache = {} if "cache_control" in host.refused else {"cache_control": _CACHE}
        fields: Item = {"model": self.name, "stream": True}
        fields |= cache | self._claude.fields(settings, transcript)
        if request.system.strip():
            fields["system"] = [{"type": "text", "text": request.system} | cache]
        if request.tools:
            fields["tools"] = _declared(request, host)
            choice = host.tool_choice(settings)
            if choice in ("auto", "none") or (choice and self._claude.can_force(fields)):
                named = {"type": "tool", "name": wire_name(choice)}
                fields["tool_choice"] = {"type": _CHOICES[choice]} if choice in _CHOICES else named
        elif transcript.called and not settings.extra.get("tools"):
            # Calls in the history are refused unless there are tools.
            schema = {"type": "object", "properties": {}}
            fields["tools"] = [{"name": name, "input_schema": schema} for name in transcript.called]
            fields["tool_choice"] = {"type": "none"}
        return fields
