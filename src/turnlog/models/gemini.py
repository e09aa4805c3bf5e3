"""Google's Gemini protocol."""

import re
from typing import Any
from urllib.parse import quote

import msgspec

from turnlog.errors import ModelError
from turnlog.models.counting import Counting
from turnlog.models.hosts import THINKING_BUDGETS
from turnlog.models.protocol import Deltas, Request, ToolSpec
from turnlog.models.reader import CamelWire, Kind, Part, Reader, updated
from turnlog.models.remote import RemoteModel, encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.transcript import PDF, Item, Transcript, absent
from turnlog.session.messages import Media, Message, Opaque, Text, Thinking, ToolCall, Usage
from turnlog.session.prompts import result_text
from turnlog.session.text import to_json

COUNTED = ("systemInstruction", "contents", "tools", "generationConfig")

_SIGNATURE = "thoughtSignature"
_UNSIGNED = "skip_thought_signature_validator"
_MEDIA = re.compile(rf"image/(png|jpeg|webp|heic|heif)|(audio|video)/.+|{PDF}")
_FILTERS = re.compile("SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE|ESCALATION|ARMOR|PUP_")
_INVOCATIONS = "includeServerSideToolInvocations"
_OWN_TOOLS = re.compile("google_?(search|maps)|url_?context|file_?search|code_?execution", re.I)
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_BILLED_AS = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}


class _Transcript(Transcript):
    parts_key = "parts"
    names_others_calls = True

    def role(self, speaker: str) -> str:
        return "model" if speaker == "assistant" else speaker

    def user(self, message: Message) -> list[Item]:
        return self.parts(message.content)

    def assistant(self, message: Message, own: bool) -> list[Item]:
        parts: list[Item] = []
        shows = called = False
        for block in message.content:
            if type(block) is Text:
                shows = shows or bool(block.text)
                if own and block.opaque:
                    parts.append({"text": block.text} | block.opaque)
                elif block.text:
                    parts.append({"text": block.text})
            elif type(block) is ToolCall:
                parts.append(self._call(block, own, first=not called))
                shows = called = True
            elif type(block) is Thinking and own and block.opaque:
                parts.append({"text": block.text, "thought": True} | block.opaque)
            elif type(block) is Opaque and own:
                parts.append(block.opaque)
                shows = True
            elif type(block) is Media and not own:  # its own is in the `Opaque` beside it
                parts.append(self.text(absent(block)))
                shows = True
        return parts if shows else []

    def results(self, message: Message) -> list[Item]:
        responses, attached = [], []
        for result in message.results:
            name, key = wire_name(result.name), "error" if result.failed else "output"
            response = {"name": name, "response": {key: result_text(result)}}
            if call_id := self.result_id(result.id):
                response["id"] = call_id
            responses.append({"functionResponse": response})
            if result.media:  # only the newest models take media inside a response
                attached += self.parts((Text(f"[Returned by {name}:]"), *result.media))
        return responses + attached

    def text(self, text: str) -> Item:
        return {"text": text}

    def media(self, media: Media) -> Item | None:
        if media.data is None:
            return {"fileData": {"mimeType": media.mime_type, "fileUri": media.url}}
        if _MEDIA.fullmatch(media.mime_type):
            return {"inlineData": {"mimeType": media.mime_type, "data": media.data}}
        return None

    def _call(self, block: ToolCall, own: bool, first: bool) -> Item:
        call = {"name": wire_name(block.name), "args": block.args or {}}
        if block.wire_id if own else self.names_others_calls:
            call["id"] = self.call_id(block, own)
        if own and block.opaque:
            return {"functionCall": call} | block.opaque
        return {"functionCall": call, _SIGNATURE: _UNSIGNED} if first else {"functionCall": call}


class _Content(CamelWire):
    parts: list[Item] | None = None


class _Candidate(CamelWire):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: Item | None = None
    citation_metadata: Item | None = None


class _Count(CamelWire):
    modality: str | None = None
    token_count: int | None = None


class _Usage(CamelWire):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None
    prompt_tokens_details: list[_Count] | None = None
    tool_use_prompt_tokens_details: list[_Count] | None = None
    cache_tokens_details: list[_Count] | None = None
    candidates_tokens_details: list[_Count] | None = None
    service_tier: str | None = None
    traffic_type: str | None = None  # Vertex AI's word for that

    def media_tokens(self) -> dict[str, int]:
        tokens: dict[str, int] = {}
        for pattern, counts in (
            ("input_{}_tokens", self.prompt_tokens_details),
            ("input_{}_tokens", self.tool_use_prompt_tokens_details),
            ("cache_{}_read_tokens", self.cache_tokens_details),
            ("output_{}_tokens", self.candidates_tokens_details),
        ):
            for count in counts or ():
                if medium := _BILLED_AS.get(count.modality or ""):
                    name = pattern.format(medium)
                    tokens[name] = tokens.get(name, 0) + (count.token_count or 0)
        return tokens


class _Feedback(CamelWire):
    block_reason: str | None = None


class _Chunk(CamelWire):
    response_id: Any = None
    model_version: Any = None
    candidates: tuple[_Candidate, ...] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


class _Blob(CamelWire):
    mime_type: str
    data: bytes


class _Reader(Reader[_Chunk]):
    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self, model_id: str, request: Request, deltas: Deltas) -> None:
        super().__init__(model_id, request.tools, deltas)
        self._usage = _Usage()
        self._queries: set[str] = set()

    def read(self, events: list[_Chunk]) -> None:
        for chunk in events:
            if chunk.error:
                raise self.failure(chunk.error)
            if chunk.prompt_feedback and (reason := chunk.prompt_feedback.block_reason):
                raise ModelError(f"the prompt was blocked, with the reason {reason}", "filtered")
            if chunk.usage_metadata:
                self._usage = updated(self._usage, chunk.usage_metadata)
            for candidate in chunk.candidates or ():
                if candidate.index:
                    continue
                for part in (candidate.content and candidate.content.parts) or ():
                    if len(part) == 1 and isinstance(text := part.get("text"), str):
                        self.extend("text", text)
                    else:
                        self._part(part)
                if candidate.grounding_metadata or candidate.citation_metadata:
                    self.cite(candidate.grounding_metadata, candidate.citation_metadata)
                    queries = (candidate.grounding_metadata or {}).get("webSearchQueries")
                    self._queries.update(str(query) for query in queries or () if query)
                if candidate.finish_reason:
                    self.identify(chunk.response_id, chunk.model_version)
                    self._stop(candidate.finish_reason, candidate.finish_message or "")

    def usage(self) -> Usage:
        usage = self._usage
        thoughts = usage.thoughts_token_count or 0
        tier = usage.service_tier or (usage.traffic_type or "").removeprefix("ON_DEMAND_")
        # Version 2 bills one search for a prompt, and later ones each distinct query.
        searches = int(bool(self._queries)) if "gemini-2" in self._model_id else len(self._queries)
        return Usage(
            input_tokens=(usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
            output_tokens=(usage.candidates_token_count or 0) + thoughts,
            cached_tokens=usage.cached_content_token_count or 0,
            reasoning_tokens=thoughts,
            requests=1,
        ).detailed(tier.lower(), web_searches=searches, **usage.media_tokens())

    def _part(self, part: Item) -> None:
        signed = {_SIGNATURE: part[_SIGNATURE]} if part.get(_SIGNATURE) else None
        kind: Kind = "thinking" if part.get("thought") else "text"
        if isinstance(call := part.get("functionCall"), dict):
            name, wire_id = str(call.get("name") or ""), str(call.get("id") or "")
            opened = self.open(Part("call", signed, name, wire_id))
            self.add(opened, to_json(call.get("args") or {}).decode())
        elif not part.keys() <= {"text", "thought", _SIGNATURE} and "text" not in part:
            self.open(Part("opaque", part))
            if kind == "text" and "inlineData" in part:
                self._show(part["inlineData"])
        elif signed:
            # A signature goes back on the part that it came on, so nothing is merged with that.
            self.add(self.open(Part(kind, signed)), str(part.get("text") or ""))
            self.open(Part("opaque"))
        else:
            self.extend(kind, str(part.get("text") or ""))

    def _show(self, inline: object) -> None:
        try:
            blob = msgspec.convert(inline, _Blob)
        except ValueError as error:
            raise ModelError(f"media in the reply cannot be read ({error})") from None
        self.open(Part("opaque", media=Media(blob.mime_type, blob.data)))

    def _stop(self, reason: str, detail: str) -> None:
        """A reason does not make the stream `done`: some hosts put one in every chunk."""
        if reason in ("STOP", "MAX_TOKENS", "CONTINUATION"):
            self.finish = "stop" if reason == "STOP" else "length"
        elif reason != "FINISH_REASON_UNSPECIFIED":
            message = f"the reply was stopped, with the reason {reason}. {detail}".strip()
            if reason == "MISSING_THOUGHT_SIGNATURE":
                raise ModelError(message, "bad_request")
            raise ModelError(message, "filtered" if _FILTERS.search(reason) else "unavailable")


@encoded_once
def _declare(tool: ToolSpec) -> Item:
    return {
        "name": wire_name(tool.name),
        "description": tool.description,
        "parametersJsonSchema": fit(tool.parameters, narrow=True),
    }


class Gemini(RemoteModel[_Transcript]):
    """A model of the Gemini API. `base_url` has no version: `/v1beta` is added to it."""

    count_margin = 0.02

    _protocol = "Gemini"
    _messages_key = "contents"
    _transcript_type = _Transcript

    @property
    def _resource(self) -> str:
        name = self.name
        return name if name.startswith(("models/", "tunedModels/")) else f"models/{name}"

    def _path(self) -> str:
        return f"/v1beta/{quote(self._resource)}:streamGenerateContent?alt=sse"

    def _counting(self) -> Counting:
        return Counting(
            f"/v1beta/{quote(self._resource)}:countTokens",
            (*COUNTED, "toolConfig"),
            lambda fields: {"generateContentRequest": fields | {"model": self._resource}},
        )

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> _Reader:
        return _Reader(self.id, request, deltas)

    def _fields(self, request: Request, transcript: _Transcript) -> Item:
        settings = request.settings
        config: Item = {
            "temperature": settings.temperature,
            "maxOutputTokens": settings.max_tokens,
            "thinkingConfig": settings.thinking and self._thinking(settings.thinking),
        }
        fields: Item = {"generationConfig": {k: v for k, v in config.items() if v is not None}}
        if request.system:
            fields["systemInstruction"] = {"parts": [{"text": request.system}]}
        if request.tools:
            fields["tools"] = [{"functionDeclarations": list(map(_declare, request.tools))}]
            config = {}
            if choice := transcript.host.tool_choice(settings):
                named = {"mode": "ANY", "allowedFunctionNames": [wire_name(choice)]}
                calling = {"mode": _MODES[choice]} if choice in _MODES else named
                config["functionCallingConfig"] = calling
            # From version 3, Google's own tools can stand beside functions, but only with this.
            takes = _INVOCATIONS not in transcript.host.refused and "gemini-2" not in self.name
            if takes and _OWN_TOOLS.search(str(settings.extra.get("tools"))):
                config[_INVOCATIONS] = True
            fields["toolConfig"] = config or None
        return fields

    def _thinking(self, effort: str) -> Item:
        """Version 2 takes a budget and later ones a level. Few can stop thinking altogether."""
        budgeted = "gemini-2" in self.name
        if effort == "off":
            least = 128 if "pro" in self.name else 0
            return {"thinkingBudget": least} if budgeted else {"thinkingLevel": "LOW"}
        if budgeted:
            return {"includeThoughts": True, "thinkingBudget": THINKING_BUDGETS[effort]}
        return {"includeThoughts": True, "thinkingLevel": effort.upper()}
