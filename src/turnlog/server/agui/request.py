"""What an AG-UI client sends, and its parts as turnlog's own values."""

import mimetypes
from typing import Any, Literal

import msgspec
from msgspec import Struct

from turnlog import InvalidInput, Media, Message, Provide
from turnlog.server.client_tools import ClientTool
from turnlog.server.thread import Line
from turnlog.server.wire import Id


class _Wire(Struct, frozen=True, rename="camel"):
    pass


class _Data(_Wire, frozen=True, tag="data"):
    value: bytes
    mime_type: str


class _Url(_Wire, frozen=True, tag="url"):
    value: str
    mime_type: str | None = None


class _Part(_Wire, frozen=True):
    type: Literal["text", "image", "audio", "video", "document"]
    text: str = ""
    source: _Data | _Url | None = None

    def value(self) -> str | Media:
        match self.source:
            case _ if self.type == "text":
                return self.text
            case _Data(data, mime_type):
                return Media(mime_type, data)
            case _Url(url, mime_type):
                guess = mimetypes.guess_type(url)[0] or f"{self.type}/*"
                return Media(mime_type or guess, url=url)
        raise InvalidInput(f"A part of the type {self.type!r} needs a `source`.")


class ClientMessage(_Wire, frozen=True):
    """A message of the client's transcript. Only a new one has its content read."""

    id: Id
    role: Literal["user", "assistant", "tool", "system", "developer", "reasoning", "activity"]
    content: Any = None
    tool_call_id: str | None = None
    error: str | None = None
    subagent_run_id: str | None = None

    def said(self) -> Message:
        """The user's message, under the client's id."""
        return Message.user(*self._parts(), id=self.id)

    def provided(self) -> Provide:
        """The result of a client's tool."""
        parts = self._parts()
        text = "".join(part for part in parts if isinstance(part, str))
        media = tuple(part for part in parts if isinstance(part, Media))
        output = "\n".join(dict.fromkeys(filter(None, [self.error, text])))
        return Provide(self.tool_call_id or "", output, bool(self.error), media=media)

    def _parts(self) -> list[str | Media]:
        if isinstance(self.content, str):
            return [self.content]
        try:
            return [part.value() for part in msgspec.convert(self.content, list[_Part])]
        except msgspec.ValidationError as error:
            raise InvalidInput(
                f"The content of the message {self.id!r:.80} is not text or a list of parts: "
                f"{error!s:.200}"
            ) from None


class Resume(_Wire, frozen=True):
    """The response to one interrupt."""

    interrupt_id: Id
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunInput(_Wire, frozen=True):
    """AG-UI's `RunAgentInput`. All of it is the client's word, and none of it is checked fact."""

    thread_id: Id
    run_id: Id
    messages: list[ClientMessage]
    tools: list[ClientTool] | None = None
    context: list[dict[str, Any]] | None = None
    state: Any = None
    forwarded_props: Any = None
    resume: list[Resume] | None = None

    @property
    def conversation(self) -> list[ClientMessage]:
        """The messages that could be in the session's own log."""
        roles = ("user", "assistant", "tool")
        return [m for m in self.messages if m.role in roles and m.subagent_run_id is None]

    @property
    def seen(self) -> str | None:
        """The latest message that this client was shown, by the mark that its state carries."""
        match self.state:
            case {"turnlog": {"seen": str(id)}}:
                return id
        return None

    def has_seen(self, line: Line | None) -> bool:
        """Whether the mark is of this line. An edit keeps a message's id, but not its `seq`.

        Args:
            line: A message of the log, if it has any.

        Returns:
            Whether that is the last message which the client was shown.
        """
        if line is None or self.seen != line.message.id:
            return False
        return line.message.role != "user" or self.state["turnlog"].get("seq", line.seq) == line.seq

    @property
    def was_turned_away(self) -> bool:
        """Whether, by the same mark, the client's last reply is to something that was not taken."""
        match self.state:
            case {"turnlog": {"turnedAway": True}}:
                return True
        return False

    @property
    def asks_to_rewind(self) -> bool:
        """Whether the client says that its transcript ends early on purpose."""
        return isinstance(self.forwarded_props, dict) and self.forwarded_props.get("rewind") is True
