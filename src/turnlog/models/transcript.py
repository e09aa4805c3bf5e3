"""A conversation in a protocol's JSON, kept between requests so that it is encoded once."""

import base64
import hashlib
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from turnlog.models.hosts import Host
from turnlog.models.tags import retagged
from turnlog.session import prompts
from turnlog.session.messages import Block, Media, Message, Text, ToolCall
from turnlog.session.text import to_json

Item = dict[str, Any]

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = "application/pdf"

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_EMPTY = "[An empty message.]"

# Stands between results and the user's next words, for a host that wants a reply there.
ACKNOWLEDGEMENT = "Noted."


class Transcript(ABC):
    """Turns messages into the items of a request. Each protocol says how.

    Attributes:
        parts_key: For a protocol whose roles must alternate, the key of a turn's list of parts.
        encoded: The items that can no longer change, each followed by a comma.
        items: The items after those.
    """

    parts_key: ClassVar[str | None] = None

    def __init__(self, model_id: str, host: Host) -> None:
        self.model_id = model_id
        self.host = host
        self.encoded = bytearray()
        self.items: list[Item] = []
        self._open_items = 1 if self.parts_key else 0
        self._alternates = bool(self.parts_key) or host.alternates
        self._messages: list[Message] = []
        self._speaker: str | None = None
        self._takes_id = re.compile(host.call_id).fullmatch
        self._used_ids: set[str] = set()
        self._wire_ids: dict[str, str] = {}

    @abstractmethod
    def user(self, message: Message) -> list[Item]:
        """The items for a user's message, or its parts if roles alternate."""

    @abstractmethod
    def assistant(self, message: Message, own: bool) -> list[Item]:
        """The same for a reply, if it has anything to show. `own` says that this model wrote it."""

    @abstractmethod
    def results(self, message: Message) -> list[Item]:
        """The same for the results of a step."""

    @abstractmethod
    def text(self, text: str) -> Item:
        """A part that holds text."""

    @abstractmethod
    def media(self, media: Media) -> Item | None:
        """A part that holds media, or `None` if the protocol has none for it."""

    def role(self, speaker: str) -> str:
        """The protocol's name for `"user"` or `"assistant"`."""
        return speaker

    def before(self, message: Message) -> None:  # noqa: B027
        """Prepare for the next message. The last turn can still be changed."""

    def awaits_user(self) -> bool:
        """Whether the model cannot be asked to speak until the user has."""
        return self._speaker != "user"

    def leads_to(self, messages: list[Message]) -> bool:
        """Whether `messages` begins with the messages that are here."""
        return messages[: len(self._messages)] == self._messages

    def catch_up(self, messages: list[Message]) -> None:
        """Encode the messages that are not here yet."""
        new = messages[len(self._messages) :]
        for message in new:
            self.before(message)
            if message.role == "assistant":
                own = message.model == self.model_id
                # The model's own reply goes after what it was sent, so the prefix stays the same.
                if self.awaits_user() and (own or (self._alternates and not self._speaker)):
                    self._say("user", self.user(prompts.CONTINUE))
                self._say("assistant", self.assistant(retagged(message) if own else message, own))
            elif message.role == "tool":
                self._say("user", self.results(message))
            else:
                self._say("user", self.user(message))
        self._messages += new
        self.settle()

    def settle(self) -> None:
        """Encode every item that no later message can be merged into."""
        count = len(self.items) - self._open_items
        if count > 0:
            self.encoded += memoryview(to_json(self.items[:count]))[1:-1]
            self.encoded += b","
            del self.items[:count]

    def last_items(self) -> list[Item]:
        """The items that follow `encoded` in a request."""
        if not self.awaits_user():
            return self.items
        prompt = self.user(prompts.CONTINUE)
        return self.items + ([self._turn("user", prompt)] if self.parts_key else prompt)

    def ending(self) -> bytes:
        """Those items, encoded."""
        return to_json(items)[1:-1] if (items := self.last_items()) else b""

    def takes(self, media: Media) -> str | None:
        """The kind of some media, such as `"pdf"`, if the host takes it in the form that it has."""
        kind = "pdf" if media.mime_type == PDF else media.mime_type.partition("/")[0]
        if kind == "image" and media.mime_type not in IMAGE_TYPES:
            return None
        return kind if (kind if media.data else f"{kind}_url") in self.host.media else None

    def parts(self, blocks: tuple[Block, ...]) -> list[Item]:
        """The parts for what a user sent: at least one, and none of them blank."""
        parts = []
        for block in blocks:
            if type(block) is Media:
                parts.append(self.attachment(block) or self.text(absent(block)))
            elif type(block) is Text and block.text and not block.text.isspace():
                parts.append(self.text(block.text))
        return parts or [self.text(_EMPTY)]

    def attachment(self, media: Media) -> Item | None:
        """A part for media, if it can be sent. A text file goes to any model, as text."""
        media = media.replace(mime_type=_plain_type(media.mime_type))
        if media.data is None:
            fetchable = (media.url or "").lower().startswith(("https://", "http://", "gs://"))
            return self.media(media) if fetchable else None
        if media.mime_type.startswith(_TEXT_TYPES):
            content = media.data.decode("utf-8-sig", "replace")
            return self.text(f"[File: {media.name or media.mime_type}]\n{content}")
        return self.media(media) if media.data else None

    def call_id(self, call: ToolCall, own: bool) -> str:
        """A call's id on the wire: one that the host takes, and that no other call has."""
        chosen = call.wire_id if own else None
        if not chosen or chosen in self._used_ids:
            chosen = call.id
            while chosen in self._used_ids or not self._takes_id(chosen):
                chosen = hashlib.sha256(to_json(chosen)).hexdigest()[:9]
        self._used_ids.add(chosen)
        self._wire_ids[call.id] = chosen
        return chosen

    def result_id(self, call_id: str) -> str:
        """The id that the call went out with, or `""` if it went without one."""
        return self._wire_ids.pop(call_id, "")

    def _say(self, speaker: str, items: list[Item]) -> None:
        if not items:
            return
        if self.parts_key is None:
            self.items += items
        elif speaker == self._speaker:
            self.items[-1][self.parts_key] += items
        else:
            self.items.append(self._turn(speaker, items))
        self._speaker = speaker

    def _turn(self, speaker: str, parts: list[Item]) -> Item:
        return {"role": self.role(speaker), str(self.parts_key): parts}


def absent(media: Media) -> str:
    """What a model reads in place of media that it cannot be sent."""
    label = " ".join(filter(None, [media.mime_type, media.name, (media.url or "")[:500]]))
    return f"[An attachment is left out here, because you cannot be sent it: {label}]"


def spoken(message: Message) -> str:
    """The text of a reply, with a note for each attachment, which protocols take only as input."""
    text = ""
    for block in message.content:
        if type(block) is Text:
            text += block.text
        elif type(block) is Media:
            text += f"\n{absent(block)}"
    return text


def media_url(media: Media) -> str:
    """The media's own URL, or a `data:` URL of its bytes."""
    if media.data is None:
        return media.url or ""
    return f"data:{media.mime_type};base64,{base64.b64encode(media.data).decode()}"


def arguments_text(call: ToolCall) -> str:
    """A call's arguments as the model wrote them, if any provider can parse that."""
    args, text = call.args, call.arguments
    if args and "\\ud" not in text and "\\uD" not in text:
        return text
    return to_json(args or {}).decode()


def _plain_type(mime_type: str) -> str:
    plain = mime_type.partition(";")[0].strip().lower()
    return "image/jpeg" if plain == "image/jpg" else plain
