"""OpenAI's Responses protocol, used without state on the server."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import msgspec

from turnlog.errors import ModelError
from turnlog.models.counting import Counting
from turnlog.models.protocol import Deltas, Request, ToolSpec
from turnlog.models.reader import Kind, Part, Reader, Wire, all_output, as_text, media_at
from turnlog.models.remote import RemoteModel, encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.transcript import (
    Item,
    Transcript,
    arguments_text,
    media_url,
    spoken,
)
from turnlog.session.messages import Media, Message, Opaque, Text, Thinking, ToolCall, Usage
from turnlog.session.prompts import result_text

_COUNTED = ("model", "instructions", "input", "tools", "tool_choice", "reasoning", "text")
_PLAIN_ITEMS = ("message", "function_call")
_ITEM_KINDS: dict[str, Kind] = {"message": "text", "reasoning": "thinking", "function_call": "call"}
_BILLED_AS = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "image_generation_call": "generated_images",  # by another model, so the cost is unknown
}
_DELTA_KINDS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
    "response.function_call_arguments.delta": "call",
}


class _Transcript(Transcript):
    def user(self, message: Message) -> list[Item]:
        parts = self.parts(message.content)
        plain = len(parts) == 1 and "text" in parts[0]
        return [{"role": "user", "content": parts[0]["text"] if plain else parts}]

    def assistant(self, message: Message, own: bool) -> list[Item]:
        if not own:
            text, calls = spoken(message), [self._call(call, own) for call in message.calls]
            return [_said(text), *calls] if text else calls
        # Reasoning and the items after it are tied by their ids: all go back so, or none.
        items = self._own_items(message)
        changed = any(type(block) is Thinking and not block.opaque for block in message.content)
        # A host that sends reasoning as plain text, and no ids, has no such rule.
        loose = (a.get("encrypted_content") and "id" not in b for a, b in pairwise(items))
        if changed or any(loose):
            return [_untied(item) for item in items if item.get("type") in _PLAIN_ITEMS]
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items

    def _own_items(self, message: Message) -> list[Item]:
        items: list[Item] = []
        tied = False
        for block in message.content:
            match block:
                case Thinking(_, item):
                    tied = bool(item and (item.get("encrypted_content") or item.get("content")))
                    items += [item] if item and tied else []
                case Text(text, opaque) if text:
                    items.append(_said(text, opaque, tied))
                case ToolCall(opaque=opaque):
                    item_id = {"id": opaque["id"]} if tied and opaque and "id" in opaque else {}
                    items.append(self._call(block, True) | item_id)
                case Opaque(item):
                    items.append(item)
        return items

    def results(self, message: Message) -> list[Item]:
        items = []
        for result in message.results:
            text, call_id = result_text(result), self.result_id(result.id)
            output = self.parts((Text(text), *result.media)) if result.media else text
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
        return items

    def text(self, text: str) -> Item:
        return {"type": "input_text", "text": text}

    def media(self, media: Media) -> Item | None:
        kind = self.takes(media)
        if kind == "image":
            return {"type": "input_image", "image_url": media_url(media), "detail": "auto"}
        if kind != "pdf":
            return None
        if media.data is None:
            return {"type": "input_file", "file_url": media.url}
        name = media.name or "document.pdf"
        return {"type": "input_file", "filename": name, "file_data": media_url(media)}

    def _call(self, call: ToolCall, own: bool) -> Item:
        return {
            "type": "function_call",
            "call_id": self.call_id(call, own),
            "name": wire_name(call.name),
            "arguments": arguments_text(call),
        }


def _said(text: str, opaque: Item | None = None, tied: bool = False) -> Item:
    item: Item = {"type": "message", "role": "assistant", "content": text}
    if not opaque:
        return item
    if tied and "id" in opaque:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return item | opaque | {"status": "completed", "content": content}
    return item | {"phase": opaque["phase"]} if "phase" in opaque else item


def _untied(item: Item) -> Item:
    if item["type"] == "message" and "id" in item:
        return _said(item["content"][0]["text"], item)
    return {key: value for key, value in item.items() if key != "id"}


def _tool_uses(items: Iterable[Item]) -> dict[str, int]:
    """The uses of the provider's own tools that it bills. To open a page is not to search."""
    uses: dict[str, int] = {}
    for item in items:
        if (name := _BILLED_AS.get(str(item.get("type")))) and item.get("status") != "failed":
            action = item.get("action")
            if not isinstance(action, dict) or action.get("type") == "search":
                uses[name] = uses.get(name, 0) + 1
    return uses


class _Details(Wire):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _Usage(Wire):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Wire):
    id: Any = None
    model: Any = None
    status: str | None = None
    output: list[Item] | None = None
    usage: _Usage | None = None
    service_tier: str | None = None
    incomplete_details: _Details | None = None
    error: Any = None


class _Event(Wire):
    type: str = ""
    delta: Any = None
    text: Any = None
    arguments: Any = None
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    item: Item | None = None
    annotation: Any = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


class _Reader(Reader[_Event]):
    decoder = msgspec.json.Decoder(_Event)
    _tier: str | None = None

    def __init__(self, model_id: str, request: Request, deltas: Deltas) -> None:
        super().__init__(model_id, request.tools, deltas)
        self._usage = _Usage()
        self._limit = request.settings.max_tokens
        self._known: dict[object, Part] = {}
        self._key_types: dict[Part, set[type]] = {}
        self._finished: dict[Part, Item] = {}
        self._first_arguments: dict[Part, str] = {}

    def read(self, events: list[_Event]) -> None:
        for event in events:
            kind = _DELTA_KINDS.get(event.type)
            if kind and isinstance(event.delta, str):
                part = self._known.get(event.output_index)
                if part is None or part.kind != kind:
                    part = self._part(kind, event, {})
                self.add(part, event.delta)
            else:
                self._other(event)

    def as_events(self, whole: Item) -> list[Item]:
        ended = whole.get("status") not in ("queued", "in_progress") and "output" in whole
        return [{"type": "response.completed", "response": whole} if ended else whole]

    def usage(self) -> Usage:
        usage = self._usage
        inputs = usage.input_tokens_details or _Details()
        read = usage.input_tokens or 0
        reasoning = (usage.output_tokens_details or _Details()).reasoning_tokens or 0
        return Usage(
            input_tokens=read,
            output_tokens=all_output(read, usage.output_tokens or 0, reasoning, usage.total_tokens),
            cached_tokens=inputs.cached_tokens or 0,
            cache_write_tokens=inputs.cache_write_tokens or 0,
            reasoning_tokens=reasoning,
            requests=1,
        ).detailed(self._tier, **_tool_uses(self._finished.values()))

    def complete(self) -> None:
        for part, arguments in self._first_arguments.items():
            self._fill(part, arguments)
        self.flush()
        # The call of a provider's own tool is refused unless its output goes back with it.
        others = {part: item for part, item in self._finished.items() if part.kind == "opaque"}
        uses = Counter(str(item.get("call_id")) for item in others.values())
        for part, item in others.items():
            paired = "call_id" not in item or uses[str(item["call_id"])] > 1
            part.opaque = item if paired or item.get("execution") == "server" else None
            if item.get("type") == "image_generation_call" and item.get("result"):
                url = f"data:image/{item.get('output_format') or 'png'};base64,{item['result']}"
                self.parts.insert(self.parts.index(part) + 1, Part("opaque", media=media_at(url)))

    def _other(self, event: _Event) -> None:
        match event.type:
            case "response.output_item.added" if item := event.item:
                part = self._part(_kind(item), event, item)
                if part.kind == "call":
                    _name(part, item)
                    self._first_arguments[part] = as_text(item.get("arguments"))
            case "response.output_item.done" if item := event.item:
                self._finish(self._part(_kind(item), event, item), item)
            case "response.output_text.done" if isinstance(event.text, str):
                self._fill(self._part("text", event, {}), event.text)
            case "response.output_text.annotation.added":
                self.cite(event.annotation)
            case "response.function_call_arguments.done":
                self._settle(self._part("call", event, {}), as_text(event.arguments))
            case "response.reasoning_summary_part.added" if event.summary_index:
                self.add(self._part("thinking", event, {}), "\n\n")
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end(event.type, event.response or _Response())
            case kind if kind == "error" or event.error:
                raise self.failure(event.error or {"code": event.code, "message": event.message})

    def _part(self, kind: Kind, event: _Event, item: Item) -> Part:
        """The part that an event is about. Hosts leave out numbers and ids, and reuse them."""
        names = [event.item_id, item.get("id"), item.get("call_id")]
        numbers = [] if event.output_index is None else [event.output_index]
        keys = [*numbers, *(name for name in names if isinstance(name, str))]
        types = set(map(type, keys))
        part = next((self._known[key] for key in numbers or keys if key in self._known), None)
        if part is None and self.parts and not event.type.endswith("item.added"):
            shared = types & self._key_types.get(self.parts[-1], set())
            part = None if shared & {int if numbers else str} else self.parts[-1]
        if part is None or part.kind != kind or (item and self._is_another(part, item)):
            part = self.open(Part(kind))
        self._known |= dict.fromkeys(keys, part)
        self._key_types.setdefault(part, set()).update(types)
        return part

    def _is_another(self, part: Part, item: Item) -> bool:
        if part in self._finished:
            return self._finished[part] != item
        return bool(part.wire_id and item.get("call_id", part.wire_id) != part.wire_id)

    def _finish(self, part: Part, item: Item) -> None:
        self._finished[part] = item
        match part.kind:
            case "text":
                part.opaque = _picked(item, "id", "phase")
                self.cite(*(said.get("annotations") for said in _dicts(item.get("content"))))
                self._settle(part, "".join(_texts(item.get("content"))))
            case "call":
                _name(part, item)
                part.opaque = _picked(item, "id")
                self._settle(part, as_text(item.get("arguments")))
            case "thinking":
                kept = _picked(item, "type", "id", "summary", "content", "encrypted_content")
                part.opaque = {"summary": []} | (kept or {})
                self._fill(part, "\n\n".join(_texts(item.get("summary") or item.get("content"))))

    def _fill(self, part: Part, text: str) -> None:
        if not self.text_of(part):
            self.add(part, text)

    def _settle(self, part: Part, final: str) -> None:
        """The finished item has the last word, and may hold more than was streamed."""
        streamed = self.text_of(part)
        if final.startswith(streamed):
            self.add(part, final[len(streamed) :])
        elif final:
            part.pieces = [final]

    def _end(self, kind: str, response: _Response) -> None:
        if response.error or kind == "response.failed" or response.status == "failed":
            raise self.failure(response.error or "the response failed")
        reason = (response.incomplete_details or _Details()).reason
        cut = kind == "response.incomplete" or response.status == "incomplete"
        if reason == "content_filter":
            raise ModelError("the reply was stopped by a content filter", "filtered")
        if cut and reason not in ("max_output_tokens", "max_tokens"):
            raise ModelError(f"the reply is incomplete, with the reason {reason!r}")
        self.identify(response.id, response.model)
        self._catch_up(response.output or [])
        self._usage, self._tier = response.usage or self._usage, response.service_tier
        if self._limit and self._usage.output_tokens == self._limit:
            cut = True  # llama.cpp calls such a reply complete
        self.finish, self.done = "length" if cut else "stop", True

    def _catch_up(self, output: list[Item]) -> None:
        """Take from the final response what the stream left out, or left unfinished."""
        counts = Counter(map(_kind, output))
        streamed = {kind: [part for part in self.parts if part.kind == kind] for kind in counts}
        paired = {
            kind: iter(parts) for kind, parts in streamed.items() if len(parts) == counts[kind]
        }
        for item in output:
            if not streamed[kind := _kind(item)]:
                self._finish(self.open(Part(kind)), item)
            elif kind in paired and (part := next(paired[kind])) not in self._finished:
                self._finish(part, item)


def _kind(item: Item) -> Kind:
    return _ITEM_KINDS.get(str(item.get("type")), "opaque")


def _name(call: Part, item: Item) -> None:
    call.name = call.name or str(item.get("name") or "")
    call.wire_id = call.wire_id or str(item.get("call_id") or "")


def _picked(item: Item, *keys: str) -> Item | None:
    return {key: item[key] for key in keys if item.get(key)} or None


def _dicts(parts: object) -> list[Item]:
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def _texts(parts: object) -> list[str]:
    return [str(part.get("text") or part.get("refusal") or "") for part in _dicts(parts)]


@encoded_once
def _declare(tool: ToolSpec) -> Item:
    return {
        "type": "function",
        "name": wire_name(tool.name),
        "description": tool.description,
        "parameters": fit(tool.parameters),
        "strict": False,
    }


class OpenAIResponses(RemoteModel[_Transcript]):
    """A model with a `/responses` under its `base_url`. The provider is asked to store nothing."""

    _protocol = "OpenAIResponses"
    _messages_key = "input"
    _transcript_type = _Transcript

    def _path(self) -> str:
        return "/responses"

    def _counting(self) -> Counting | None:
        is_openai = self._host.is_at(self._access.named_url())
        return Counting("/responses/input_tokens", _COUNTED) if is_openai else None

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> _Reader:
        return _Reader(self.id, request, deltas)

    def _fields(self, request: Request, transcript: _Transcript) -> Item:
        settings, host = request.settings, transcript.host
        fields: Item = {
            "model": self.name,
            "stream": True,
            "store": False,
            "instructions": request.system or None,
            "max_output_tokens": settings.max_tokens,
            "temperature": settings.temperature,
            "include": ["reasoning.encrypted_content"],
        }
        if settings.thinking and (effort := host.efforts.get(settings.thinking)):
            shown = settings.thinking != "off" and "summary" not in host.refused
            fields["reasoning"] = {"effort": effort} | ({"summary": "auto"} if shown else {})
        if request.tools:
            fields["tools"] = list(map(_declare, request.tools))
            fields["tool_choice"] = choice = host.tool_choice(settings)
            if choice and choice not in ("auto", "none", "required"):
                fields["tool_choice"] = {"type": "function", "name": wire_name(choice)}
        return fields
