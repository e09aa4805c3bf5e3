"""OpenAI's Chat Completions protocol, as the many hosts that copy it speak it."""

from typing import Any

import msgspec

from turnlog.errors import ModelError
from turnlog.models.hosts import OPENAI_REASONER
from turnlog.models.protocol import Deltas, Request, ToolSpec
from turnlog.models.reader import Part, Reader, Wire, as_text
from turnlog.models.remote import RemoteModel, encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.transcript import (
    IMAGE_TYPES,
    PDF,
    Item,
    Transcript,
    absent,
    arguments_text,
    media_url,
    spoken,
)
from turnlog.session.messages import Media, Message, Text, Thinking, ToolCall, Usage
from turnlog.session.prompts import result_text
from turnlog.session.text import to_json

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
_BROKEN_OFF = {
    "abort",
    "error",
    "function_call_filter",
    "insufficient_system_resource",
    "malformed_function_call",
    "network_error",
}


class _Transcript(Transcript):
    def user(self, message: Message) -> list[Item]:
        blocks = message.content
        if len(blocks) == 1 and type(block := blocks[0]) is Text and block.text:
            return [{"role": "user", "content": block.text}]
        return [_user_item(self.parts(blocks))]

    def assistant(self, message: Message, own: bool) -> list[Item]:
        item: Item = {"role": "assistant", "content": spoken(message)}
        calls, thoughts = [], []
        for block in message.content:
            if type(block) is ToolCall:
                function = {"name": wire_name(block.name), "arguments": arguments_text(block)}
                call = {"id": self.call_id(block, own), "type": "function", "function": function}
                calls.append(call | block.opaque if own and block.opaque else call)
            elif own and type(block) is Thinking:
                thoughts.append(block)
        if calls:
            item |= self.host.call_fields
            item["tool_calls"] = calls
        elif not item["content"]:
            return []
        if thoughts:
            _return_thoughts(thoughts, item)
        return [item]

    def results(self, message: Message) -> list[Item]:
        items, attached = [], []
        for result in message.results:
            text, call_id = result_text(result), self.result_id(result.id)
            for media in result.media:
                # A tool message holds only text, so media follows in a message of the user's.
                if part := self.attachment(media):
                    attached += [self.text(f"[Returned by the call {call_id}:]"), part]
                note = f"[Its {media.mime_type} follows.]" if part else absent(media)
                text = f"{text}\n{note}" if text else note
            items.append({"role": "tool", "tool_call_id": call_id, "content": text})
        return [*items, _user_item(attached)] if attached else items

    def text(self, text: str) -> Item:
        return {"type": "text", "text": text}

    def media(self, media: Media) -> Item | None:
        if media.mime_type.partition("/")[0] not in self.host.media:
            return None
        if media.mime_type in IMAGE_TYPES:
            return {"type": "image_url", "image_url": {"url": media_url(media)}}
        if media.data and (form := _AUDIO_FORMATS.get(media.mime_type)):
            return {"type": "input_audio", "input_audio": {"data": media.data, "format": form}}
        if media.data and media.mime_type == PDF:
            file = {"filename": media.name or "document.pdf", "file_data": media_url(media)}
            return {"type": "file", "file": file}
        return None


def _user_item(parts: list[Item]) -> Item:
    """Text alone goes as a string: models without vision refuse a list."""
    if all(part["type"] == "text" for part in parts):
        return {"role": "user", "content": "\n\n".join([part["text"] for part in parts])}
    return {"role": "user", "content": parts}


def _return_thoughts(thoughts: list[Thinking], item: Item) -> None:
    """Reasoning goes back in the field that it came in."""
    opaque = {key: value for block in thoughts for key, value in (block.opaque or {}).items()}
    text, field = "".join([block.text for block in thoughts]), opaque.pop("field", None)
    if field == "content":
        said = [{"type": "text", "text": item["content"]}] if item["content"] else []
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
        item["content"] = [thought, *said]
    elif field:
        item[field] = text
    item |= opaque


class _Function(Wire):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Wire):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Wire):
    content: str | list[Item] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Item] | None = None
    tool_calls: list[_CallDelta] | None = None
    extra_content: Any = None


class _Choice(Wire):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Wire):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Wire):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Groq(Wire):
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Wire):
    id: Any = None
    model: Any = None
    choices: tuple[_Choice, ...] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    code: Any = None
    message: Any = None


class _Reader(Reader[_Chunk]):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self, model_id: str, request: Request, deltas: Deltas) -> None:
        super().__init__(model_id, request.tools, deltas)
        self._usage = _Usage()
        self._calls: dict[int | str | None, Part] = {}
        self._details: list[tuple[Item, list[str]]] = []

    def read(self, events: list[_Chunk]) -> None:
        for chunk in events:
            if chunk.error or chunk.usage or chunk.x_groq:
                self._totals(chunk)
            if chunk.code and chunk.message and not chunk.choices:  # an error with no wrapper
                raise self.failure({"code": chunk.code, "message": chunk.message})
            for choice in chunk.choices or ():
                if choice.index:
                    continue
                if delta := choice.delta or (None if self.parts else choice.message):
                    if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                        self._reasoning(delta)
                    if content := delta.content or delta.refusal:
                        if isinstance(content, str):
                            self.extend("text", content)
                        else:
                            self._content_list(content)
                    if delta.tool_calls:
                        for call in delta.tool_calls:
                            self._call(call)
                    if delta.extra_content and (last := self._calls.get(None)):
                        last.opaque = last.opaque or {"extra_content": delta.extra_content}
                if choice.finish_reason or choice.error:
                    self.identify(chunk.id, chunk.model)
                    self._finish(choice)

    def usage(self) -> Usage:
        usage = self._usage
        prompt = usage.prompt_tokens_details or _Details()
        return Usage(
            input_tokens=usage.prompt_tokens or 0,
            output_tokens=usage.completion_tokens or 0,
            cached_tokens=prompt.cached_tokens or usage.prompt_cache_hit_tokens or 0,
            cache_write_tokens=prompt.cache_write_tokens or 0,
            reasoning_tokens=(usage.completion_tokens_details or _Details()).reasoning_tokens or 0,
            requests=1,
        )

    def complete(self) -> None:
        self.finish = self.finish or "stop"  # some hosts end with `[DONE]` alone
        if self._details:
            details = [d | {"text": "".join(text)} if text else d for d, text in self._details]
            part = next((p for p in self.parts if p.kind == "thinking"), None)
            if part is None:
                self.parts.insert(0, part := Part("thinking"))
            part.opaque = (part.opaque or {}) | {"reasoning_details": details}

    def _totals(self, chunk: _Chunk) -> None:
        groq = chunk.x_groq or _Groq()
        if error := chunk.error or groq.error:
            raise self.failure(error)
        self._usage = chunk.usage or groq.usage or self._usage

    def _finish(self, choice: _Choice) -> None:
        reason = choice.finish_reason or ""
        match reason.partition(":")[0].lower():  # Gemini adds its own reason after a colon
            case _ if choice.error:
                raise self.failure(choice.error)
            case "content_filter" | "sensitive":
                raise ModelError("the reply was stopped by a content filter", "filtered")
            case word if word in _BROKEN_OFF:
                raise ModelError(f"the reply was broken off, with the reason {reason!r}")
            case "length" | "model_length" | "max_tokens":
                self.finish = "length"
            case _ if reason != "null":  # DashScope has spelled it as a string
                self.finish = self.finish or "stop"

    def _think(self, field: str, piece: str) -> None:
        part = self.extend("thinking", piece)
        part.opaque = part.opaque or {"field": field}

    def _reasoning(self, delta: _Delta) -> None:
        if delta.reasoning_content:
            self._think("reasoning_content", delta.reasoning_content)
        elif delta.reasoning:
            self._think("reasoning", delta.reasoning)
        for detail in delta.reasoning_details or ():
            self._detail(detail)

    def _detail(self, detail: Item) -> None:
        """OpenRouter streams a signed block in pieces, and wants it back whole."""
        last = self._details[-1][0] if self._details else {}
        continues = detail.get("type") == last.get("type") == "reasoning.text"
        if not continues or detail.get("index") != last.get("index"):
            self._details.append((detail, []))
        whole, text = self._details[-1]
        if isinstance(piece := detail.get("text"), str):
            text.append(piece)
        whole.update({key: value for key, value in detail.items() if value})

    def _content_list(self, content: list[Item]) -> None:
        for part in content:
            if isinstance(thinking := part.get("thinking"), list):
                for thought in thinking:
                    if isinstance(thought, dict) and isinstance(thought.get("text"), str):
                        self._think("content", thought["text"])
            elif isinstance(part.get("text"), str):
                self.extend("text", part["text"])

    def _call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        name, piece = function.name, as_text(function.arguments)
        part = self._calls.get(delta.index)
        if delta.index is None and delta.id:
            part = self._calls.get(delta.id, part)
        if part is None and delta.extra_content and not (name or piece):
            part = self._calls.get(delta.id or None)
        if part is None or (name and self._is_another(part, delta.id, name, piece)):
            part = self._calls[None] = self._calls[delta.index] = self.open(Part("call"))
        if delta.id and not part.wire_id:
            part.wire_id = delta.id
            self._calls[delta.id] = part
        if name and name != part.name:
            part.name += name
        if delta.extra_content:
            part.opaque = {"extra_content": delta.extra_content}
        if piece:
            self.add(part, piece)

    def _is_another(self, part: Part, wire_id: str | None, name: str, piece: str) -> bool:
        """Some hosts give every call the same index, or none; some repeat a name in each piece."""
        if wire_id and part.wire_id and wire_id != part.wire_id:
            return True
        if not part.name or (name == part.name and not piece.startswith("{")):
            return False
        self.flush()
        if part.id and name != part.name:
            return True
        closed = bool(part.pieces) and part.pieces[-1].rstrip().endswith("}")
        return closed and ToolCall("", "", self.text_of(part)).args is not None


@encoded_once
def _declare(tool: ToolSpec) -> Item:
    function = {
        "name": wire_name(tool.name),
        "description": tool.description,
        "parameters": fit(tool.parameters),
    }
    return {"type": "function", "function": function}


class OpenAIChat(RemoteModel[_Transcript]):
    """A model at OpenAI, or at any host with a `/chat/completions` under its `base_url`."""

    _protocol = "OpenAIChat"
    _transcript_type = _Transcript

    def _path(self) -> str:
        return "/chat/completions"

    def _opening(self, request: Request) -> bytes:
        system = request.system
        return to_json({"role": "system", "content": system}) + b"," if system else b""

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> _Reader:
        return _Reader(self.id, request, deltas)

    def _fields(self, request: Request, transcript: _Transcript) -> Item:
        host, settings = self._host, request.settings
        reasoner = OPENAI_REASONER.match(self.name)
        fields: Item = {"model": self.name, "stream": True, **host.fields}
        fields["max_completion_tokens" if reasoner else host.limit_field] = settings.max_tokens
        if not reasoner or settings.thinking == "off":
            fields["temperature"] = settings.temperature
        if settings.thinking:
            fields |= host.thinking[settings.thinking]
        return fields | self._tool_fields(request) if request.tools else fields

    def _tool_fields(self, request: Request) -> Item:
        """A choice that the host does not understand becomes the nearest one that it does."""
        host, tools, wanted = self._host, request.tools, request.settings.tool_choice
        known = host.choices
        if request.settings.thinking not in host.forces_when:
            known = ("auto", "none")
        choice: str | Item | None = wanted if wanted in known else None
        if wanted == "none" and not choice:
            return {}
        if wanted and wanted not in ("auto", "none", "required"):
            if "named" in known:
                choice = {"type": "function", "function": {"name": wire_name(wanted)}}
            else:
                tools = [tool for tool in tools if tool.name == wanted] or tools
                choice = "required" if "required" in known else None
        return {"tools": list(map(_declare, tools)), "tool_choice": choice, **host.tool_fields}
