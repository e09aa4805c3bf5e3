"""Messages, and the blocks that they are made of."""

import json
import os
import re
from typing import Any, Literal, Self

import msgspec

from turnlog.errors import InvalidInput
from turnlog.session.records import Record as Record
from turnlog.session.text import valid
from turnlog.session.usage import Usage as Usage

Role = Literal["user", "assistant", "tool", "system"]
Status = Literal["ok", "error", "denied", "skipped", "cancelled", "expired", "unknown", "deferred"]

MAX_ARGUMENT_DEPTH = 100


def new_id(prefix: str) -> str:
    """A random id, such as `call_3f9a0c1d5e7b2a48`."""
    return f"{prefix}_{os.urandom(8).hex()}"


class Text(Record, frozen=True, gc=False, tag="text"):
    """Visible text. On any block, `opaque` is data for the model that made it, and no other."""

    text: str
    opaque: dict[str, Any] | None = None


class Thinking(Record, frozen=True, gc=False, tag="thinking"):
    """A model's reasoning. Its signature or encrypted form is in `opaque`."""

    text: str
    opaque: dict[str, Any] | None = None


class Opaque(Record, frozen=True, gc=False, tag="opaque"):
    """A block that only its provider understands, such as a search that the provider ran."""

    opaque: dict[str, Any]


class Media(Record, frozen=True, gc=False, tag="media"):
    """An image, audio, video or document: its bytes, or a URL that only the provider fetches.

    Attributes:
        mime_type: Its type, such as `"image/png"`.
        data: Its bytes.
        url: Its address, in place of `data`.
        name: Its file name, if it has one.
    """

    mime_type: str
    data: bytes | None = None
    url: str | None = None
    name: str | None = None


class Source(Record, frozen=True):
    """Something that a reply can cite: a passage that a tool returns, or a provider's citation.

    Attributes:
        text: The passage, or as much of it as the provider quotes.
        title: The title of its document.
        url: Where a reader can find it.
        id: A reply cites a tool's passage by writing `[^id]`. It is made from the content if it is
            left out. A provider's source has none.
        tool: The tool that returned it, which turnlog fills in. `None` for a provider's.

    Raises:
        InvalidInput: A field is not text, or `id` is not up to 64 letters, digits, `_`, `.` or `-`.
    """

    text: str = ""
    title: str | None = None
    url: str | None = None
    id: str = ""
    tool: str | None = None

    def __post_init__(self) -> None:
        fields = {
            "text": self.text,
            "title": self.title or "",
            "url": self.url or "",
            "id": self.id,
        }
        for name, value in fields.items():
            if not isinstance(value, str):
                raise InvalidInput(f"A source's {name} is text, not {value!r:.80}.")
        if not re.fullmatch(r"[\w.-]{0,64}", self.id):
            raise InvalidInput(
                f"A source's id must be up to 64 letters, digits, _, . or -, not {self.id!r:.80}."
            )


class ToolCall(Record, frozen=True, gc=False, tag="tool_call"):
    """A model's request to run a tool.

    Attributes:
        id: Minted by turnlog, and unique.
        name: The tool's name.
        arguments: The JSON text as the model wrote it, even if it is broken.
        wire_id: The provider's own id for the call.
        client: The tool was declared by the user's own front end, which runs it.
    """

    id: str
    name: str
    arguments: str = ""
    wire_id: str | None = None
    opaque: dict[str, Any] | None = None
    client: bool = False

    @property
    def args(self) -> dict[str, Any] | None:
        """The arguments as a new dict, or `None` if they are not a whole JSON object."""
        text = self.arguments.strip()
        if text in ("", "null"):  # how some hosts write a call with no arguments
            return {}
        try:
            try:
                args = msgspec.json.decode(text)
            except msgspec.DecodeError:  # it refuses half an emoji, which JSON allows
                args = valid(json.loads(text, parse_constant=int))
        except (ValueError, RecursionError):
            return None
        brackets = text.count("{") + text.count("[")
        if brackets > MAX_ARGUMENT_DEPTH and _deeper_than(args, MAX_ARGUMENT_DEPTH):
            return None
        return args if isinstance(args, dict) else None


def _deeper_than(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(item, depth - 1) for item in items)


class ToolResult(Record, frozen=True, gc=False, tag="tool_result"):
    """How a call was settled.

    Attributes:
        id: The call's id.
        name: The tool's name.
        status: `ok`, `error`, `denied`, `skipped`, `cancelled`, `expired` or `unknown`. In a prompt
            it may also be `deferred`: a notice that a background call goes on.
        output: What the tool returned, as JSON, or the text of its error. Only `ok` and `error`
            have one.
        reason: Why the call was denied, skipped, cancelled or cut off. For a sub-agent it also
            says what had run, or was cut off, within it.
        media: Images, audio or documents that the tool returned.
        withheld: The tool ran, but its output was not kept.
        edited_args: The arguments that an approver put in place of the model's.
        answer: What a terminal tool said to the user.
        partial: It did some work, and then waited: by `Suspend`, or as a sub-agent. That wait was
            denied, skipped, cancelled or expired.
        client: As for its `ToolCall`.
        may_have_run: It was denied, skipped, cancelled or expired while it waited for an external
            result. Whoever it was handed to may have run it.
    """

    id: str
    name: str
    status: Status
    output: Any = None
    reason: str | None = None
    media: tuple[Media, ...] = ()
    withheld: bool = False
    edited_args: dict[str, Any] | None = None
    answer: str | None = None
    partial: bool = False
    client: bool = False
    may_have_run: bool = False

    @property
    def failed(self) -> bool:
        """Whether the call has ended, and not in a success."""
        return self.status not in ("ok", "deferred")


Block = Text | Thinking | Opaque | Media | ToolCall | ToolResult


# Messages hold only JSON, so they are in no cycle. With `gc=False` the collector does not walk a
# long session again and again while it loads.
class Message(Record, frozen=True, gc=False):
    """One message. A `tool` message holds the results of one step, in the order of the calls.

    Attributes:
        role: `"user"`, `"assistant"`, `"tool"` or `"system"`.
        content: Its text, reasoning, media, calls or results, in order.
        id: Unique in its session.
        model: The `Model.id` of the model that wrote it.
        by: The person who wrote it, where that is not the session's user.
        interrupted: It is as much of a reply as was shown before a cancel or a guard ended it.
        sources: What a model's reply cites.
        redacted: What it said has been removed from the store.
        original: If a guard changed it, a mark by which a repeat of what was sent is recognised.
    """

    role: Role
    content: tuple[Block, ...]
    id: str = ""
    model: str | None = None
    by: str | None = None
    interrupted: bool = False
    sources: tuple[Source, ...] = ()
    redacted: bool = False
    original: str | None = None

    @classmethod
    def user(cls, *parts: str | Media, id: str = "") -> Self:
        """Make a message from the user.

        Args:
            *parts: Its text and media.
            id: Your own id for it. By default it gets one when it is stored.

        Returns:
            The message.
        """
        return cls("user", _blocks(parts), id)

    @classmethod
    def assistant(cls, *parts: str | Media, id: str = "", by: str | None = None) -> Self:
        """Make a reply that no model wrote, such as an operator's.

        Args:
            *parts: Its text and media.
            id: Your own id for it. By default it gets one when it is stored.
            by: Who wrote it.

        Returns:
            The message.
        """
        return cls("assistant", _blocks(parts), id, by=by)

    @property
    def text(self) -> str:
        """The visible text."""
        return "".join([block.text for block in self.content if type(block) is Text])

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls, in order."""
        return [block for block in self.content if type(block) is ToolCall]

    @property
    def results(self) -> list[ToolResult]:
        """The tool results, in order."""
        return [block for block in self.content if type(block) is ToolResult]


def with_text(content: tuple[Block, ...], text: str, kind: type = Text) -> tuple[Block, ...]:
    """The content with its blocks of one kind replaced by a single one, which holds `text`."""
    others = [block for block in content if type(block) is not kind]
    place = next((n for n, block in enumerate(content) if type(block) is kind), 0)
    return (*others[:place], *([kind(text)] if text else []), *others[place:])


def _blocks(parts: tuple[str | Media, ...]) -> tuple[Block, ...]:
    return tuple([Text(part) if isinstance(part, str) else part for part in parts])
