"""A reply in Chat Completions, in all the shapes that hosts and gateways give it."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import msgspec

from turnlog.errors import ModelError
from turnlog.models.protocol import Deltas, Request
from turnlog.models.reader import Part, Reader, Wire, all_output, as_text, media_at
from turnlog.models.tags import UnopenedThought
from turnlog.models.transcript import (
    Item,
)
from turnlog.session.messages import ToolCall, Usage

_BROKEN_OFF = {
    "abort",
    "error",
    "function_call_filter",
    "insufficient_system_resource",
    "malformed_function_call",
    "network_error",
}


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
    images: list[Item] | None = None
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
    audio_tokens: int | None = None
    image_tokens: int | None = None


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
    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None


class _Groq(Wire):
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Wire):
    id: Any = None
    model: Any = None
    service_tier: Any = None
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


def _billed(usage: _Usage) -> float | None:
    """What OpenRouter says that it cost. With the user's own key, `cost` is only its fee."""
    amounts = [usage.cost]
    if usage.is_byok:
        details = usage.cost_details if isinstance(usage.cost_details, dict) else {}
        amounts.append(details.get("upstream_inference_cost"))
    are_amounts = all(type(amount) in (int, float) and amount >= 0 for amount in amounts)
    return float(sum(amounts)) if are_amounts else None


class ChatReader(Reader[_Chunk]):
    """`check_prompt` is told how many tokens the model read, and raises if they are too few.

    `unopened` holds the text, for as long as that may be reasoning with no opening tag.
    """

    decoder = msgspec.json.Decoder(_Chunk)
    check_prompt: Callable[[int], None] | None = None
    unopened: UnopenedThought | None = None
    _tier: str | None = None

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
                        if not isinstance(content, str):
                            self._content_list(content)
                        elif self.unopened:
                            self._hold(self.unopened, content)
                        else:
                            self.extend("text", content)
                    if delta.images:
                        self._content_list(delta.images)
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
        ).detailed(
            self._tier,
            _billed(usage) if self._model_id.startswith("openrouter:") else None,
            input_audio_tokens=prompt.audio_tokens,
            output_audio_tokens=inner.audio_tokens,
            output_image_tokens=inner.image_tokens,
        )

    def complete(self) -> None:
        self.finish = self.finish or "stop"  # some hosts end with `[DONE]` alone
        self._release(is_cut_off=self.finish == "length")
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
        if isinstance(chunk.service_tier, str):
            self._tier = chunk.service_tier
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

    def _hold(self, unopened: UnopenedThought, piece: str) -> None:
        self.advanced |= not piece.isspace()
        if unopened.add(piece):
            self._release()

    def _release(self, *, is_cut_off: bool = False) -> None:
        held, self.unopened = self.unopened, None
        if held and (text := held.text(is_cut_off)):
            self.extend("text", text)
            self.flush()

    def _think(self, field: str, piece: str) -> None:
        part = self.extend("thinking", piece)
        part.opaque = part.opaque or {"field": field}

    def _reasoning(self, delta: _Delta) -> None:
        self._release()  # the server has told the reasoning from the text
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
        self._release()
        for part in content:
            if isinstance(thinking := part.get("thinking"), list):
                for thought in thinking:
                    if isinstance(thought, dict) and isinstance(thought.get("text"), str):
                        self._think("content", thought["text"])
            elif isinstance(part.get("text"), str):
                self.extend("text", part["text"])
            elif isinstance(image := part.get("image_url"), dict) and image.get("url"):
                self.open(Part("opaque", media=media_at(str(image["url"]))))
                self.advanced = True

    def _call(self, delta: _CallDelta) -> None:
        if self.unopened:
            self._release()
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
