"""Amazon Bedrock's Converse protocol."""

import re
from functools import cached_property
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec

from turnlog.errors import ModelError
from turnlog.models.aws import AWSAccess, EventFrames
from turnlog.models.claude import Claude, SignedReader, SignedTranscript, SigningModel
from turnlog.models.counting import Counting
from turnlog.models.endpoint import Key
from turnlog.models.failures import request_id
from turnlog.models.hosts import Host
from turnlog.models.protocol import Deltas, Request, ToolSpec
from turnlog.models.reader import CamelWire, Kind, Part
from turnlog.models.remote import encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.transcript import ACKNOWLEDGEMENT, Item, absent
from turnlog.session.messages import Block, Media, Message, Opaque, Text, Thinking, ToolCall, Usage
from turnlog.session.prompts import result_text
from turnlog.session.text import to_json

_CACHE_POINT = {"cachePoint": {"type": "default"}}
_VIDEO_FORMATS = {
    "video/mp4": "mp4",
    "video/mpeg": "mpeg",
    "video/quicktime": "mov",
    "video/webm": "webm",
    "video/x-matroska": "mkv",
}
_ARN_REGION = re.compile(r"arn:[^:]*:[^:]*:([^:]+)")
_PROFILE = re.compile(r"^(arn:.*/)?([a-z-]+\.(?=[a-z]+\.))?")  # what precedes `vendor.model`


class _Transcript(SignedTranscript):
    def __init__(self, model_id: str, host: Host) -> None:
        super().__init__(model_id, host)
        self._documents = 0

    def user(self, message: Message) -> list[Item]:
        parts = self.parts(message.content)
        if any("document" in part for part in parts) and not any("text" in p for p in parts):
            parts.insert(0, self.text("[A document is attached.]"))  # one is refused without text
        return parts

    def assistant(self, message: Message, own: bool) -> list[Item]:
        parts: list[Item] = []
        thinks = own and self.returns_thoughts(message)
        for block in message.content:
            match block:
                case Text(text) if text and not text.isspace():
                    parts.append(self.text(text))
                case ToolCall():
                    name, call_id = wire_name(block.name), self.call_id(block, own)
                    self.called[name] = None
                    call = {"toolUseId": call_id, "name": name, "input": block.args or {}}
                    parts.append({"toolUse": call})
                case Thinking(text, opaque) if thinks and opaque:
                    signed = {"text": text, "signature": opaque.get("signature")}
                    hidden = {"redactedContent": opaque.get("data")}
                    content = hidden if "data" in opaque else {"reasoningText": signed}
                    parts.append({"reasoningContent": content})
                case Opaque(opaque) if own:
                    parts.append(opaque)
                case Media():
                    parts.append(self.text(absent(block)))
        while parts and "reasoningContent" in parts[-1]:  # a message may not end with thinking
            parts.pop()
        if parts and self.began_thinking is None:
            self.began_thinking = "reasoningContent" in parts[0]
        return parts

    def results(self, message: Message) -> list[Item]:
        parts, attached = [], list[Block]()
        inside = "in_results" in self.host.media
        for result in message.results:
            said, call_id = Text(result_text(result)), self.result_id(result.id)
            if result.media and not inside:
                attached += [Text(f"[Returned by the call {call_id}:]"), *result.media]
            content = self.parts((said, *result.media) if inside else (said,))
            part = {"toolUseId": call_id, "content": content}
            if result.failed and "status" not in self.host.refused:
                part["status"] = "error"
            parts.append({"toolResult": part})
        return parts + self.parts(tuple(attached)) if attached else parts

    def text(self, text: str) -> Item:
        return {"text": text}

    def media(self, media: Media) -> Item | None:
        source = {"bytes": media.data}
        match self.takes(media):
            case "image":
                return {"image": {"format": media.mime_type.partition("/")[2], "source": source}}
            case "video" if form := _VIDEO_FORMATS.get(media.mime_type):
                return {"video": {"format": form, "source": source}}
            case "pdf":
                # Names must be unique in a request, and may hold little but letters and digits.
                self._documents += 1
                name = re.sub(r"[^A-Za-z0-9]+", " ", media.name or "")[:150].strip()
                name = f"{name or 'Document'} ({self._documents})"
                return {"document": {"format": "pdf", "name": name, "source": source}}
        return None

    def _say(self, speaker: str, items: list[Item]) -> None:
        """Many models want results in a message of their own, and none takes a file beside them."""
        results = [item for item in items if "toolResult" in item] if speaker == "user" else []
        super()._say(speaker, results)
        rest = items[len(results) :]
        joins = rest and speaker == self._speaker and "toolResult" in self.items[-1]["content"][0]
        if joins and speaker == "user" and (self.host.alternates or any(map(_is_file, rest))):
            super()._say("assistant", [self.text(ACKNOWLEDGEMENT)])
            self.began_thinking = None
        super()._say(speaker, rest)


def _is_file(part: Item) -> bool:
    return "document" in part or "video" in part


class _Input(CamelWire):
    input: str = ""


class _Reasoning(CamelWire):
    text: str | None = None
    signature: str | None = None
    redacted_content: str | None = None


class _Delta(CamelWire):
    text: str | None = None
    tool_use: _Input | None = None
    reasoning_content: _Reasoning | None = None
    tool_result: list[Item] | None = None
    citation: Item | None = None


class _Written(CamelWire):
    ttl: str = ""
    input_tokens: int = 0


class _Usage(CamelWire):
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None
    cache_details: list[_Written] | None = None


class _Event(CamelWire):
    """Any of the events. No two kinds share a field, so their names are not needed."""

    content_block_index: int = 0
    delta: _Delta | None = None
    start: dict[str, Item] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Reader(SignedReader[_Event]):
    decoder = msgspec.json.Decoder(_Event)
    _usage = _Usage()

    def events(self) -> EventFrames[_Event]:
        return EventFrames(self.decoder)

    def read(self, events: list[_Event]) -> None:
        for event in events:
            if delta := event.delta:
                if delta.text is not None:
                    self.add(self._part(event, "text"), delta.text)
                else:
                    self._other(event, delta)
            elif event.start:
                self._start(event.content_block_index, event.start)
            elif event.stop_reason:
                self._stop(event.stop_reason)
            elif event.usage:
                self._usage, self.done = event.usage, self.finish is not None

    def usage(self) -> Usage:
        usage = self._usage
        read, written = usage.cache_read_input_tokens or 0, usage.cache_write_input_tokens or 0
        for_an_hour = [each.input_tokens for each in usage.cache_details or () if each.ttl == "1h"]
        return Usage(
            input_tokens=usage.input_tokens + read + written,
            output_tokens=usage.output_tokens,
            cached_tokens=read,
            cache_write_tokens=written,
            requests=1,
        ).detailed(cache_write_1h_tokens=sum(for_an_hour))

    def complete(self) -> None:
        self.identify(request_id(self.headers), None)
        super().complete()
        for part in self.parts:
            if part.kind == "opaque" and part.opaque and "toolUse" in part.opaque:
                part.opaque["toolUse"]["input"] = ToolCall("", "", self.text_of(part)).args or {}

    def _part(self, event: _Event, kind: Kind) -> Part:
        """Only calls and results have an event that starts them."""
        part = self._blocks.get(event.content_block_index)
        if part is None or part.kind != kind:
            part = self._blocks[event.content_block_index] = self.open(Part(kind))
        return part

    def _start(self, index: int, start: dict[str, Item]) -> None:
        call, result = start.get("toolUse"), start.get("toolResult")
        if call and call.get("type") != "server_tool_use":
            name, wire_id = str(call.get("name") or ""), str(call.get("toolUseId") or "")
            self._blocks[index] = self.open(Part("call", name=name, wire_id=wire_id))
        elif call or result:
            block = {"toolResult": result | {"content": []}} if result else {"toolUse": call}
            self._blocks[index] = self.open(Part("opaque", block))

    def _other(self, event: _Event, delta: _Delta) -> None:
        part = self._blocks.get(event.content_block_index)
        if reasoning := delta.reasoning_content:
            part = self._part(event, "thinking")
            self.add(part, reasoning.text or "")
            if piece := reasoning.signature or reasoning.redacted_content:
                key = "signature" if reasoning.signature else "data"
                part.opaque = {key: (part.opaque or {}).get(key, "") + piece}
        elif delta.citation:
            self.cite(delta.citation)
        elif delta.tool_use:
            if part is None:
                raise ModelError(f"block {event.content_block_index} of the reply has no start")
            self.add(part, delta.tool_use.input)
        elif delta.tool_result and part and part.opaque and "toolResult" in part.opaque:
            part.opaque["toolResult"]["content"] += delta.tool_result

    def _stop(self, reason: str) -> None:
        if reason in ("guardrail_intervened", "content_filtered", "refusal"):
            raise ModelError(f"the reply was stopped, with the reason {reason}", "filtered")
        if reason.startswith("malformed"):
            raise ModelError(f"the reply was broken off, with the reason {reason}")
        cut = reason in ("max_tokens", "model_context_window_exceeded")
        self.finish = "length" if cut else "stop"


@encoded_once
def _declare(tool: ToolSpec) -> Item:
    spec = {"name": wire_name(tool.name), "inputSchema": {"json": fit(tool.parameters)}}
    return {"toolSpec": spec | {"description": tool.description} if tool.description else spec}


def _caches(host: Host) -> bool:
    return host.caches_from is not None and "cache_control" not in host.refused


class Bedrock(SigningModel[_Transcript]):
    """A model on Amazon Bedrock. Prompt caching is on.

    Without an API key it needs the `bedrock` extra.

    Args:
        name: The model's id, inference profile or ARN.
        base_url: By default the region's endpoint.
        api_key: A Bedrock API key, in place of AWS credentials.
        region: By default the one in an ARN, in `AWS_REGION`, or in the AWS profile.
        credentials: From botocore, as `session.get_credentials()` gives them. By default, botocore
            looks in its usual places.
        **options: The other options of `RemoteModel`.
    """

    _protocol = "Bedrock"
    _protocol_headers: ClassVar[dict[str, str]] = {"Accept": "application/vnd.amazon.eventstream"}
    _transcript_type = _Transcript

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        api_key: Key | None = None,
        *,
        region: str | None = None,
        credentials: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(name, base_url, api_key, **options)
        if region is None and (found := _ARN_REGION.match(name)):
            region = found[1]
        self._access = AWSAccess(**vars(self._access), region=region, aws=credentials)

    @cached_property
    def _claude(self) -> Claude | None:
        return Claude(self.name) if "claude" in self.name.lower() else None

    def _path(self) -> str:
        return f"/model/{quote(self.name, safe='')}/converse-stream"

    def _counting(self) -> Counting:
        """It counts for a model, and refuses an inference profile."""
        return Counting(
            f"/model/{quote(_PROFILE.sub('', self.name), safe='')}/count-tokens",
            ("system", "messages", "toolConfig", "additionalModelRequestFields"),
            lambda fields: {"input": {"converse": fields}},
        )

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> _Reader:
        return _Reader(self.id, request, deltas, transcript.binding())

    def _bound_tools(self, request: Request, host: Host) -> list[Any] | None:
        # The ARN of a profile does not tell its model, which may be one that binds.
        if self._claude and not self._claude.binds:
            return None
        return [*map(_declare, request.tools), request.settings.extra.get("toolConfig")]

    def _ending(self, request: Request, transcript: _Transcript) -> bytes:
        *items, last = transcript.last_items()
        if _caches(transcript.host) and not _is_file(last["content"][-1]):
            last = last | {"content": [*last["content"], _CACHE_POINT]}
        return to_json([*items, last])[1:-1]

    def _fields(self, request: Request, transcript: _Transcript) -> Item:
        settings, host, claude = request.settings, transcript.host, self._claude
        choice = host.tool_choice(settings)
        if claude:
            native = claude.fields(settings, transcript)
            choice = choice if choice in ("auto", "none") or claude.can_force(native) else None
            limit, temperature = native.pop("max_tokens"), native.pop("temperature", None)
        else:
            native = dict(host.thinking_fields(settings.thinking)) if settings.thinking else {}
            limit, temperature = settings.max_tokens, settings.temperature
        inference = {"maxTokens": limit, "temperature": temperature}
        fields: Item = {"inferenceConfig": {k: v for k, v in inference.items() if v is not None}}
        if request.system.strip():
            fields["system"] = [{"text": request.system}, *[_CACHE_POINT] * _caches(host)]
        fields["toolConfig"] = self._tool_config(request, transcript, choice)
        if claude and fields["toolConfig"] and (choice == "none" or not request.tools):
            native["tool_choice"] = {"type": "none"}
        return fields | {"additionalModelRequestFields": native or None}

    def _tool_config(
        self, request: Request, transcript: _Transcript, choice: str | None
    ) -> Item | None:
        """Converse has no choice of none, and refuses calls in the history unless it has tools."""
        tools = list(map(_declare, request.tools))
        if choice == "none" and not (transcript.called or self._claude):
            return None
        if not tools:
            schema = {"json": {"type": "object", "properties": {}}}
            called = [{"toolSpec": {"name": n, "inputSchema": schema}} for n in transcript.called]
            return {"tools": called} if called else None
        if choice in (None, "none"):
            return {"tools": tools}
        forms: dict[str, Item] = {"auto": {"auto": {}}, "required": {"any": {}}}
        named = {"tool": {"name": wire_name(choice)}}
        return {"tools": tools, "toolChoice": forms.get(choice, named)}
