"""What `useChat` sends, and its parts as turnlog's own values."""

import binascii
from base64 import b64decode
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal
from urllib.parse import unquote_to_bytes

from msgspec import Meta, Struct, ValidationError, convert

from turnlog import Answer, Approve, Deny, InvalidInput, Media, Message, Pending, Provide
from turnlog.server.ai_sdk.parts import key_of
from turnlog.server.ai_sdk.succession import Page
from turnlog.server.client_tools import ClientTool
from turnlog.server.wire import Id, Json


class ClientMessage(Struct, frozen=True):
    """A message of the client's copy. Only a user's new one has its content read."""

    id: Id
    role: Literal["system", "user", "assistant"]
    parts: list[dict[str, Any]]
    metadata: Any = None

    @property
    def has_ended(self) -> bool:
        """Whether it is a reply whose turn the client has seen end."""
        return isinstance(self.metadata, dict) and "reason" in self.metadata

    @property
    def is_loaded(self) -> bool:
        """Whether a user's message came from the server, and was not written on this page."""
        return any("state" in part or key_of(part) for part in self.parts)

    def said(self) -> Message:
        """The user's message, under the client's id."""
        content = [each for part in self.parts if (each := _content_of(part))]
        if not any(isinstance(each, Media) or each.strip() for each in content):
            raise InvalidInput("A message needs text or a file.")
        return Message.user(*content, id=self.id)


class ChatRequest(Struct, frozen=True, rename="camel"):
    """The body that the default transport posts. `tools` is a list, or an object by name."""

    id: Id
    messages: Annotated[list[ClientMessage], Meta(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: list[ClientTool] | dict[str, dict[str, Any]] | None = None

    @property
    def subject(self) -> ClientMessage:
        """The user's message that is sent, or the reply that is to go on."""
        named = (m for m in self.messages if m.id == self.message_id and m.role == "assistant")
        return next(named, self.messages[-1])

    @property
    def named_reply(self) -> str | None:
        """The `message_id`, if it is one that the server gave to a stored reply."""
        return self.message_id if (self.message_id or "").startswith("reply:") else None

    @property
    def unfinished(self) -> ClientMessage | None:
        """The reply before the last message, if the client was never told how it ended."""
        match self.messages[-2:]:
            case [ClientMessage(has_ended=True), _]:
                return None
            case [ClientMessage(role="assistant") as reply, _] if reply.id.startswith("reply:"):
                return reply
        return None

    @property
    def pages(self) -> list[Page]:
        """What the page was known by after each of its user's messages."""
        return [Page(each.id, each.is_loaded) for each in self.messages if each.role == "user"]

    @property
    def overtakes(self) -> Page | None:
        """What it was known by before this message, if a stream from then may still be open."""
        pages = self.pages
        return pages[-2] if len(pages) > 1 and not self.messages[-2].has_ended else None

    @property
    def declared(self) -> list[ClientTool]:
        """The tools that the client runs."""
        if not isinstance(self.tools, dict):
            return self.tools or []
        try:
            return [convert(each | {"name": name}, ClientTool) for name, each in self.tools.items()]
        except ValidationError as error:
            raise InvalidInput(f"A tool is wrong: {error!s:.300}") from None

    @property
    def results_elsewhere(self) -> set[str]:
        """The ids of the calls outside the subject that have a result of the client's own."""
        subject = self.subject
        parts = (part for each in self.messages if each is not subject for part in each.parts)
        given = (part for part in parts if part.get("state") == "output-available")
        return {str(part.get("toolCallId")) for part in given if not part.get("providerExecuted")}

    def shows(self, wait: Pending) -> bool:
        """Whether the client's copy asks its user about this wait."""
        for part in (part for message in self.messages for part in message.parts):
            match part:
                case {"type": "data-wait", "id": id, "data": {"answerable": True}}:
                    if id == f"{wait.kind}:{wait.id}":
                        return True
                case {"approval": {"id": wait.id}}:
                    return True
        return False

    def answers(self, waits: Iterable[Pending]) -> Iterator[Answer]:
        """Its answers to calls that wait now. All else that it says of calls is ignored."""
        replies = (message for message in self.messages if message.role == "assistant")
        answered: dict[tuple[str, str], Json] = {}
        for part in (part for reply in replies for part in reply.parts):
            match part:
                case {"state": "approval-responded", "approval": {"id": str(id)} as verdict}:
                    answered["approval", id] = verdict
                case {"state": "output-available" | "output-error", "toolCallId": str(id)}:
                    answered["output", id] = part
        for wait in waits:
            if wait.kind == "approval":
                if verdict := answered.get(("approval", wait.id)):
                    yield _verdict(verdict, wait)
                continue
            on_its_call = wait.kind == "external" and answered.get(("output", wait.call_id))
            if given := answered.get(("output", f"{wait.kind}:{wait.id}")) or on_its_call:
                yield _output(given, wait)


def _output(part: Json, wait: Pending) -> Answer:
    if part["state"] == "output-available":
        return Provide(wait.id, part.get("output"))
    why = str(part.get("errorText") or "")
    return Deny(wait.id, why or None) if wait.kind == "input" else Provide(wait.id, why, error=True)


def _verdict(verdict: Json, wait: Pending) -> Answer:
    approved, reason = verdict.get("approved"), verdict.get("reason")
    if not (isinstance(approved, bool) and isinstance(reason, str | None)):
        raise InvalidInput(
            f"The approval {wait.id!r} needs `approved`, true or false, and a `reason` is text."
        )
    return Approve(wait.id) if approved else Deny(wait.id, reason)


def _content_of(part: Json) -> str | Media | None:
    """What the model gets of a part. A page's own `data-` parts are not for it."""
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "mediaType": str(type), "url": str(url)}:
            name = part.get("filename")
            return _media(type, url).replace(name=name if isinstance(name, str) else None)
        case {"type": str(type)} if type.startswith("data-"):
            return None
    raise InvalidInput(
        "A user's message has parts of the types text (with `text`) and file (with `mediaType` "
        f"and `url`); one of the type {part.get('type')!r:.80} does not fit."
    )


def _media(type: str, url: str) -> Media:
    if url.startswith(("https://", "http://")):
        return Media(type, url=url)
    head, comma, data = url.partition(",")
    if not (head.startswith("data:") and comma):
        raise InvalidInput(f"A file's `url` is a data: or http(s): URL, not {url!r:.40}.")
    try:
        is_base64 = head.endswith(";base64")
        return Media(type, b64decode(data, validate=True) if is_base64 else unquote_to_bytes(data))
    except (binascii.Error, ValueError):
        raise InvalidInput("A file's data: URL is not valid base64.") from None
