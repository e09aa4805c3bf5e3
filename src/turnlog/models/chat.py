"""OpenAI's Chat Completions protocol, as the many hosts that copy it speak it."""

from functools import cached_property, partial

from turnlog.models import truncation
from turnlog.models.chat_reader import ChatReader
from turnlog.models.families import for_model
from turnlog.models.hosts import Host, known_host
from turnlog.models.protocol import Deltas, Request, ToolSpec
from turnlog.models.remote import RemoteModel, encoded_once
from turnlog.models.schemas import fit, wire_name
from turnlog.models.tags import UnopenedThought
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
from turnlog.session.messages import Media, Message, Text, Thinking, ToolCall
from turnlog.session.prompts import result_text
from turnlog.session.text import to_json

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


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
    _latest_start: tuple[object, bytes] = None, b""

    def _path(self) -> str:
        return "/chat/completions"

    @cached_property
    def _host(self) -> Host:
        """`OPENAI_BASE_URL` is how most people reach other hosts, so their quirks apply then."""
        host = self._access.host
        if host.name.startswith("openai") and self.address:
            host = for_model(known_host(self._access.named_url(), "OpenAIChat") or host, self.name)
        return host

    def _start(self, request: Request, transcript: _Transcript) -> bytes:
        """It holds nothing of the conversation, so it is nearly always as it was."""
        if request.settings.extra:  # which may have been changed in place
            return super()._start(request, transcript)
        given = (self.name, transcript.host, request.settings, *request.tools)
        made_from, start = self._latest_start
        if made_from != given:
            start = super()._start(request, transcript)
            self._latest_start = given, start
        return start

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

    def _reader(self, request: Request, transcript: _Transcript, deltas: Deltas) -> ChatReader:
        reader = ChatReader(self.id, request, deltas)
        if request.settings.thinking in transcript.host.opens_thought_when:
            reader.unopened = UnopenedThought()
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
