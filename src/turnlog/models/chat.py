"""OpenAI's Chat Completions protocol, as the many hosts that copy it speak it."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import msgspec

from turnlog.errors import ModelError
from turnlog.models import truncation
from turnlog.models.families import for_model
from turnlog.models.hosts import Host, known_host
from turnlog.models.protocol import Deltas, Request, ToolSpec
from turnlog.models.reader import Part, Reader, Wire, all_output, as_text
from turnlog.models.remote import RemoteModel, encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.transcript import (
    ACKNOWLEDGEMENT,
    Item,
    Transcript,
    absent,
    arguments_text,
    media_url,
    spoken,
)
from turnlog.session import prompts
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
    """`fewest_tokens` is a lower bound on the size of the messages, for a host that truncates."""

    def __init__(self, model_id: str, host: Host) -> None:
        super().__init__(model_id, host)
        self.fewest_tokens = 0
        self._open_items = int(host.alternates or host.caches_from is not None)

    def before(self, message: Message) -> None:
        if self.host.truncates:
            self.fewest_tokens += truncation.fewest_tokens_in(message)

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
                if own and block.opaque and "extra_content" in block.opaque:
                    call |= block.opaque
                calls.append(call)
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
        match self.takes(media):
            case "image" | "video" as kind:
                return {"type": f"{kind}_url", f"{kind}_url": {"url": media_url(media)}}
            case "audio" if form := _AUDIO_FORMATS.get(media.mime_type):
                # A host that fetches audio takes its bytes as a URL too.
                data = media_url(media) if "audio_url" in self.host.media else media.data
                return {"type": "input_audio", "input_audio": {"data": data, "format": form}}
            case "pdf":
                file = {"filename": media.name or "document.pdf", "file_data": media_url(media)}
                return {"type": "file", "file": file}
        return None

    def _say(self, speaker: str, items: list[Item]) -> None:
        if not self.host.alternates:
            return super()._say(speaker, items)
        for item in items:
            roles = self.items[-1]["role"] if self.items else None, item["role"]
            if roles == ("tool", "user"):
                self.items.append({"role": "assistant", "content": ACKNOWLEDGEMENT})
            elif roles == ("assistant", "assistant"):
                self.items += self.user(prompts.CONTINUE)
            elif roles == ("user", "user"):
                item = _user_item([*self._parts_of(self.items.pop()), *self._parts_of(item)])
            super()._say(speaker, [item])
        return None

    def _parts_of(self, item: Item) -> list[Item]:
        content: str | list[Item] = item["content"]
        return [self.text(content)] if isinstance(content, str) else content


def _user_item(parts: list[Item]) -> Item:
    """Text alone goes as a string: models without vision refuse a list."""
    if all(part["type"] == "text" for part in parts):
        return {"role": "user", "content": "\n\n".join([part["text"] for part in parts])}
    return {"role": "user", "content": parts}


def _return_thoughts(thoughts: list[Thinking], item: Item) -> None:
    """Reasoning goes back in the field that it came in."""
    opaque = {key: value for block in thoughts for key, value in (block.opaque or {}).items()}
    text, field = "".join([block.text for block in thoughts]), opaque.get("field")
    if field == "content":
        said = [{"type": "text", "text": item["content"]}] if item["content"] else []
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
        item["content"] = [thought, *said]
    elif field:
        item[field] = text
    if details := opaque.get("reasoning_details"):
        item["reasoning_details"] = details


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
    reasoning: Any = None
    reasoning_details: list[Item] | None = None
    tool_calls: list[_CallDelta] | None = None
    function_call: _Function | None = None
    annotations: Any = None
    extra_content: Any = None


class _Choice(Wire):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    usage: "_Usage | None" = None
    error: Any = None


class _Details(Wire):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Wire):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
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
    base_resp: Item | None = None
    search_results: Any = None
    web_search: Any = None
    citations: Any = None
    code: Any = None
    message: Any = None


_NO_DELTA = _Delta()
_NO_DETAILS = _Details()


class _Reader(Reader[_Chunk]):
    """`check_prompt` is told how many tokens the model read, and raises if they are too few."""

    decoder = msgspec.json.Decoder(_Chunk)
    check_prompt: Callable[[int], None] | None = None

    def __init__(self, model_id: str, request: Request, deltas: Deltas) -> None:
        super().__init__(model_id, request.tools, deltas)
        self._usage = _Usage()
        self._calls: dict[int | str | None, Part] = {}
        self._openings: dict[Part, list[str]] = {}
        self._details: list[tuple[Item, list[str]]] = []

    def read(self, events: list[_Chunk]) -> None:
        for chunk in events:
            if chunk.error or chunk.usage or chunk.x_groq or chunk.base_resp:
                self._totals(chunk)
            if chunk.code and chunk.message and not chunk.choices:  # an error with no wrapper
                raise self.failure({"code": chunk.code, "message": chunk.message})
            for choice in chunk.choices or ():
                if choice.index:
                    continue
                delta = choice.delta
                if choice.message and not self.parts and delta in (None, _NO_DELTA):
                    delta = choice.message
                if delta:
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
                    elif delta.function_call:  # the older form, which some gateways still send
                        self._call(_CallDelta(function=delta.function_call))
                    if delta.annotations:
                        self.cite(delta.annotations)
                    if delta.extra_content and (last := self._calls.get(None)):
                        last.opaque = last.opaque or {"extra_content": delta.extra_content}
                if choice.finish_reason or choice.error:
                    self._last(chunk)
                    self._finish(choice)

    def as_events(self, whole: Item) -> list[Item]:
        for choice in whole.get("choices") or ():
            if isinstance(choice, dict) and choice.get("message"):
                choice["finish_reason"] = choice.get("finish_reason") or "stop"
        return [whole]

    def usage(self) -> Usage:
        usage = self._usage
        prompt = usage.prompt_tokens_details or _NO_DETAILS
        inner = usage.completion_tokens_details or _NO_DETAILS
        reasoning = inner.reasoning_tokens or usage.reasoning_tokens or 0
        read, said = usage.prompt_tokens or 0, usage.completion_tokens or 0
        output = all_output(read, said, reasoning, usage.total_tokens)
        cached = prompt.cached_tokens or usage.prompt_cache_hit_tokens or usage.cached_tokens
        written = prompt.cache_write_tokens or prompt.cache_creation_input_tokens
        return Usage(
            input_tokens=read,
            output_tokens=output,
            cached_tokens=cached or 0,
            cache_write_tokens=written or usage.cache_creation_input_tokens or 0,
            reasoning_tokens=reasoning or output - said,
            requests=1,
        )

    def complete(self) -> None:
        self.finish = self.finish or "stop"  # some hosts end with `[DONE]` alone
        if self.check_prompt:
            self.check_prompt(self._usage.prompt_tokens or 0)
        for call, openings in self._openings.items():
            if len(openings) > 1 and self.finish == "stop":
                call.pieces = [_sent_once(self.text_of(call), openings)]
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
        if chunk.base_resp and chunk.base_resp.get("status_code"):  # MiniMax's form
            raise self.failure(chunk.base_resp)
        self._usage = chunk.usage or groq.usage or self._usage
        if not chunk.choices:
            self._last(chunk)

    def _last(self, chunk: _Chunk) -> None:
        """What is said of the whole reply. Some hosts repeat it in every chunk."""
        self.identify(chunk.id, chunk.model)
        if cited := chunk.search_results or chunk.web_search or chunk.citations:
            self.cite(cited)

    def _finish(self, choice: _Choice) -> None:
        reason, self._usage = choice.finish_reason or "", choice.usage or self._usage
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
        elif delta.reasoning and isinstance(delta.reasoning, str):
            self._think("reasoning", delta.reasoning)
        for detail in delta.reasoning_details or ():
            self._detail(detail)
            self.advanced |= bool(detail.get("text") or detail.get("data"))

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
            if piece[0] == "{":
                self._openings.setdefault(part, []).append(piece)

    def _is_another(self, part: Part, wire_id: str | None, name: str, piece: str) -> bool:
        """Some hosts give every call the same index, or none; some repeat a name in each piece."""
        if wire_id and part.wire_id and wire_id != part.wire_id:
            return True
        if not part.name or (name == part.name and not piece.startswith("{")):
            return False
        self.flush()
        if part.id and name != part.name:
            return True
        if wire_id and wire_id == part.wire_id and piece.startswith(self.text_of(part)):
            return False  # the same call, sent again
        closed = bool(part.pieces) and part.pieces[-1].rstrip().endswith("}")
        return closed and ToolCall("", "", self.text_of(part)).args is not None


def _sent_once(text: str, openings: list[str]) -> str:
    """A call's arguments, without the copies that some gateways put before them.

    Args:
        text: All the pieces, joined.
        openings: Those pieces that begin with a brace.
    """
    if ToolCall("", "", text).args is not None:
        return text
    last = openings[-1]
    growing = "".join(openings) == text and all(b.startswith(a) for a, b in pairwise(openings))
    return last if growing or text == last * 2 else text.removeprefix("{}")


def _marked(item: Item) -> Item:
    """A message with a cache marker at its end."""
    content = item["content"]
    if not content:
        return item
    *parts, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return item | {"content": [*parts, last | {"cache_control": {"type": "ephemeral"}}]}


@encoded_once
def _declare(tool: ToolSpec) -> Item:
    function = {
        "name": wire_name(tool.name),
        "description": tool.description,
        "parameters": fit(tool.parameters),
    }
    return {"type": "function", "function": function}


def _size(request: Request, transcript: _Transcript) -> int:
    """About how many bytes a prompt has."""
    tools = sum(len(_declare(tool)) for tool in request.tools)
    return len(request.system) + tools + len(transcript.encoded) + len(transcript.ending())


class OpenAIChat(RemoteModel[_Transcript]):
    """A model at OpenAI, or at any host with a `/chat/completions` under its `base_url`."""

    _protocol = "OpenAIChat"
    _transcript_type = _Transcript

    def _path(self) -> str:
        return "/chat/completions"

    @cached_property
    def _host(self) -> Host:
        """`OPENAI_BASE_URL` is how most people reach other hosts, so their quirks apply then."""
        host = self._access.host
        if host.name.startswith("openai") and self.address:
            host = for_model(known_host(self._access.named_url(), "OpenAIChat") or host, self.name)
        return host

    def _opening(self, request: Request, transcript: _Transcript) -> bytes:
        if not request.system:
            return b""
        item = {"role": "system", "content": request.system}
        return to_json(_marked(item) if self._caches(request, transcript) else item) + b","

    def _ending(self, request: Request, transcript: _Transcript) -> bytes:
        if not self._caches(request, transcript):
            return transcript.ending()
        *items, last = transcript.last_items()
        return to_json([*items, _marked(last)])[1:-1]

    def _caches(self, request: Request, transcript: _Transcript) -> bool:
        host = transcript.host
        if host.caches_from is None or "cache_control" in host.refused:
            return False
        return _size(request, transcript) >= host.caches_from

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> _Reader:
        reader = _Reader(self.id, request, deltas)
        if transcript.host.truncates:
            fewest = transcript.fewest_tokens + truncation.fewest_tokens(request.system)
            reader.check_prompt = partial(self._check_whole, fewest, _size(request, transcript))
        return reader

    def _check_whole(self, fewest: int, size: int, read: int) -> None:
        truncation.check_whole(self.id, fewest, read)
        if truncation.may_be_cut(size, read):
            doubt = f"{self.id} read {read:,} tokens, and may have dropped older messages."
            self._warn_once("context", f"{doubt} {truncation.ADVICE}")

    def _fields(self, request: Request, transcript: _Transcript) -> Item:
        host, settings = transcript.host, request.settings
        fields: Item = {"model": self.name, "stream": True, **host.fields}
        fields[host.limit_field] = settings.max_tokens
        fields["temperature"] = settings.temperature
        if settings.thinking:
            fields |= host.thinking_fields(settings.thinking)
        return fields | self._tool_fields(request, host) if request.tools else fields

    def _tool_fields(self, request: Request, host: Host) -> Item:
        """A choice that the host does not understand becomes the nearest one that it does."""
        tools, wanted = request.tools, request.settings.tool_choice
        known = host.choices
        if request.settings.thinking not in host.forces_when:
            known = tuple(choice for choice in known if choice in ("auto", "none"))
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
