"""Anthropic's Messages protocol."""

import re
import zlib
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from turnlog.errors import ModelError
from turnlog.models.hosts import THINKING_BUDGETS, Host
from turnlog.models.protocol import Deltas, Finish, Request, Settings, ToolSpec
from turnlog.models.reader import Part, Reader, Wire, updated
from turnlog.models.remote import RemoteModel, encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.transcript import IMAGE_TYPES, PDF, Item, Transcript, absent
from turnlog.session.messages import Media, Message, Opaque, Text, Thinking, ToolCall, Usage
from turnlog.session.prompts import result_text
from turnlog.session.text import to_json

DEFAULT_MAX_TOKENS = 16384

_MIN_BUDGET = 1024
_CACHE = {"type": "ephemeral"}
_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")
_THOUGHTS = ("thinking", "redacted_thinking")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "pause",
    "compaction": "pause",
}


class _Transcript(Transcript):
    """Newer models refuse a thinking block if anything before it has changed. So each block is
    stored with a checksum of the request that led to it, and goes back only after the same bytes.

    Attributes:
        preamble: A checksum of the system prompt and tools, or `None` if the model does not bind.
        has_thoughts: What is encoded depends on `preamble`.
        called: The names of the tools that were called.
        began_thinking: Whether the reply in progress began with thinking, if there is one.
    """

    parts_key = "content"

    def __init__(self, model_id: str, host: Host) -> None:
        super().__init__(model_id, host)
        self.preamble: int | None = None
        self.has_thoughts = False
        self.called: dict[str, None] = {}
        self.began_thinking: bool | None = None
        self._checksum = self._summed = 0
        self._running: set[str] = set()

    def binding(self) -> str | None:
        """Identifies all that a reply at this point follows."""
        if self.preamble is None:
            return None
        self.settle()
        self._checksum = zlib.crc32(self.encoded[self._summed :], self._checksum)
        self._summed = len(self.encoded)
        return f"{self.preamble:08x}{zlib.crc32(self.ending(), self._checksum):08x}"

    def awaits_user(self) -> bool:
        """A reply that paused in one of the provider's own tools goes back as the last message."""
        return not self._running and super().awaits_user()

    def user(self, message: Message) -> list[Item]:
        return self.parts(message.content)

    def before(self, message: Message) -> None:
        if message.role == "user":
            self.began_thinking = None
        if self._running and message.role != "tool" and message.model != self.model_id:
            # The provider will never finish these calls now, and refuses them without a result.
            parts = self.items[-1]["content"]
            kept = [part for part in parts if part.get("id") not in self._running]
            parts[:] = _without_last_thoughts(kept) or [self.text("[Interrupted.]")]
            self._running.clear()

    def assistant(self, message: Message, own: bool) -> list[Item]:
        parts: list[Item] = []
        binding = None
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
            elif type(block) is Thinking and own and block.opaque:
                self.has_thoughts, binding = True, binding or self.binding()
                if block.opaque.get("binding", binding) == binding:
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
            if result.status != "ok":
                part["is_error"] = True
            parts.append(part)
        self._running.clear()
        return parts

    def text(self, text: str) -> Item:
        return {"type": "text", "text": text}

    def media(self, media: Media) -> Item | None:
        if media.mime_type not in (*IMAGE_TYPES, PDF):
            return None
        source: Item = {"type": "url", "url": media.url}
        if media.data is not None:
            source = {"type": "base64", "media_type": media.mime_type, "data": media.data}
        return {"type": "document" if media.mime_type == PDF else "image", "source": source}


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


class _Usage(Wire):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None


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


class _Reader(Reader[_Event]):
    decoder = msgspec.json.Decoder(_Event)

    def __init__(self, model_id: str, request: Request, deltas: Deltas, binding: str | None):
        super().__init__(model_id, request.tools, deltas)
        self._binding = binding
        self._usage = _Usage()
        self._blocks: dict[int, Part] = {}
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

    def usage(self) -> Usage:
        usage = self._usage
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        return Usage(
            input_tokens=(usage.input_tokens or 0) + read + written,
            output_tokens=usage.output_tokens or 0,
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=(usage.output_tokens_details or _Details()).thinking_tokens or 0,
            requests=1,
        )

    def complete(self) -> None:
        for part in self.parts:
            if part.kind == "thinking" and part.opaque and self._binding:
                part.opaque["binding"] = self._binding
            elif part.kind == "opaque" and part.opaque and part.pieces:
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


@encoded_once
def _declare(tool: ToolSpec) -> Item:
    return {
        "name": wire_name(tool.name),
        "description": tool.description,
        "input_schema": fit(tool.parameters),
        "eager_input_streaming": True,
    }


class Anthropic(RemoteModel[_Transcript]):
    """A model with a `/v1/messages` under its `base_url`. Prompt caching is on."""

    _protocol = "Anthropic"
    _protocol_headers: ClassVar[dict[str, str]] = {"anthropic-version": "2023-06-01"}
    _transcript_type = _Transcript

    @cached_property
    def _version(self) -> float | None:
        """Such as 4.5 for `claude-haiku-4-5`, or `None` for a name that does not tell."""
        found = _VERSION.search(self.name)
        return float(f"{found[1]}.{found[2] or 0}") if found else None

    def _path(self) -> str:
        return "/v1/messages"

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> _Reader:
        return _Reader(self.id, request, deltas, transcript.binding())

    def _transcript(self, request: Request, kept: _Transcript | None) -> _Transcript:
        preamble = None
        # An unknown name may be a gateway's alias for a model that binds.
        if self._version >= 5.1 if self._version else "deepseek" not in self.name:
            tools = [*map(_declare, request.tools), request.settings.extra.get("tools")]
            preamble = zlib.crc32(to_json([request.system, tools]))
        stale = kept and kept.has_thoughts and kept.preamble != preamble
        transcript = super()._transcript(request, None if stale else kept)
        transcript.preamble = preamble
        return transcript

    def _fields(self, request: Request, transcript: _Transcript) -> Item:
        settings, version = request.settings, self._version or 0
        limit = settings.max_tokens or (4096 if 0 < version < 3.7 else DEFAULT_MAX_TOKENS)
        fields: Item = {"model": self.name, "stream": True, "max_tokens": limit}
        fields |= {"cache_control": _CACHE} | self._thinking(settings, limit, transcript)
        thinks = fields.get("thinking", {}).get("type") in ("enabled", "adaptive")
        if not thinks and version < 4.7:
            fields["temperature"] = settings.temperature
        if request.system.strip():
            fields["system"] = [{"type": "text", "text": request.system, "cache_control": _CACHE}]
        if request.tools:
            fields["tools"] = list(map(_declare, request.tools))
            choice = settings.tool_choice
            if choice in ("auto", "none") or (choice and not thinks and version < 5.1):
                named = {"type": "tool", "name": wire_name(choice)}
                fields["tool_choice"] = {"type": _CHOICES[choice]} if choice in _CHOICES else named
        elif transcript.called and not settings.extra.get("tools"):
            # Calls in the history are refused unless there are tools.
            schema = {"type": "object", "properties": {}}
            fields["tools"] = [{"name": name, "input_schema": schema} for name in transcript.called]
            fields["tool_choice"] = {"type": "none"}
        return fields

    def _thinking(self, settings: Settings, limit: int, transcript: _Transcript) -> Item:
        effort, version = settings.thinking, self._version
        if effort is None:
            return {}
        if effort == "off":  # from version 5 on, not every model can stop thinking
            lowest = {"output_config": {"effort": "low"}}
            return lowest if version and version >= 5 else {"thinking": {"type": "disabled"}}
        if version is None or version >= 4.6:
            thinking = {"type": "adaptive", "display": "summarized"}
            return {"thinking": thinking, "output_config": {"effort": effort}}
        # With a budget, thinking cannot begin in the middle of a reply, such as another model's.
        if limit <= _MIN_BUDGET or transcript.began_thinking is False:
            return {}
        budget = THINKING_BUDGETS[effort]
        if settings.max_tokens is None:
            limit = min(limit + budget, 32000)
        else:
            budget = max(min(budget, limit // 2), _MIN_BUDGET)
        return {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": limit}
