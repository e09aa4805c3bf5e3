"""The parameters of A2A's methods, and a client's message as turnlog's own values."""

import mimetypes
import re
from base64 import b64decode
from datetime import datetime
from fnmatch import fnmatch
from typing import Annotated, Any, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, ValidationError, convert

from turnlog import Answer, InvalidInput, Media, Message
from turnlog.server.a2a.errors import Code, refusal
from turnlog.server.api.acting import Answering
from turnlog.server.wire import Id
from turnlog.session.text import to_json

T = TypeVar("T")

VERSION = "1.0"
INPUT_MODES = [
    "text/plain", "text/*", "application/json", "application/pdf", "image/*", "audio/*", "video/*",
]  # fmt: skip

State = Literal[
    "TASK_STATE_UNSPECIFIED",
    "TASK_STATE_SUBMITTED",
    "TASK_STATE_WORKING",
    "TASK_STATE_INPUT_REQUIRED",
    "TASK_STATE_AUTH_REQUIRED",
    "TASK_STATE_COMPLETED",
    "TASK_STATE_FAILED",
    "TASK_STATE_CANCELED",
    "TASK_STATE_REJECTED",
]
Count = Annotated[int, Meta(ge=0)]


class _Params(Struct, frozen=True, rename="camel"):
    pass


class _Part(_Params, frozen=True):
    text: str | None = None
    raw: str | None = None
    url: str | None = None
    data: Any = UNSET
    filename: str | None = None
    media_type: str | None = None

    def __post_init__(self) -> None:
        given = [value is not None for value in (self.text, self.raw, self.url)]
        if sum(given) + (self.data is not UNSET) != 1:
            raise ValueError("A part has exactly one of text, raw, url and data")

    @property
    def holds_answers(self) -> bool:
        return isinstance(self.data, dict) and self.data.keys() == {"answers"}

    def content(self) -> str | Media:
        if self.text is not None:
            return self.text
        if self.data is not UNSET:
            return to_json(self.data).decode()
        type = self.media_type or mimetypes.guess_type(self.filename or self.url or "")[0] or ""
        type = type.partition(";")[0].strip().lower()
        if not any(fnmatch(type, mode) for mode in INPUT_MODES):
            message = f"A file of the type {type!r:.80} is not among the card's input modes."
            raise refusal(Code.CONTENT_TYPE_NOT_SUPPORTED, message)
        if self.url is not None and not self.url.startswith(("https://", "http://")):
            raise InvalidInput(f"A part's `url` is an http(s) URL, not {self.url!r:.40}.")
        return Media(type, None if self.raw is None else _bytes(self.raw), self.url, self.filename)


class ClientMessage(_Params, frozen=True):
    """A message from the client. An id that it leaves out is empty."""

    message_id: Id
    role: Literal["ROLE_USER", 1]  # ProtoJSON may give an enum by its number
    parts: Annotated[list[_Part], Meta(min_length=1)]
    context_id: Annotated[str, Meta(max_length=1024)] = ""
    task_id: str = ""

    def said(self) -> Message | None:
        """All but its answers, under the client's id."""
        content = [part.content() for part in self.parts if not part.holds_answers]
        if content and not any(isinstance(each, Media) or each.strip() for each in content):
            raise InvalidInput("A message needs text, data or a file.")
        spaced = (f"\n{c}" if n and isinstance(c, str) else c for n, c in enumerate(content))
        return Message.user(*spaced, id=self.message_id) if content else None

    def answers(self) -> list[Answer]:
        """Its answers to waits, which have the form that the session API takes."""
        bodies = [_converted(part.data, Answering) for part in self.parts if part.holds_answers]
        return [answer for body in bodies for answer in body.values()]


class Configuration(_Params, frozen=True):
    history_length: Count | None = None
    return_immediately: bool = False
    task_push_notification_config: Any = None


class SendParams(_Params, frozen=True):
    message: ClientMessage
    configuration: Configuration = Configuration()


class TaskParams(_Params, frozen=True):
    id: Annotated[str, Meta(min_length=1)]
    history_length: Count | None = None


class ListParams(_Params, frozen=True):
    context_id: str = ""
    status: State = "TASK_STATE_UNSPECIFIED"
    page_size: Annotated[int, Meta(ge=1, le=100)] = 50
    page_token: str = ""
    history_length: Count | None = None
    status_timestamp_after: Annotated[datetime, Meta(tz=True)] | None = None
    include_artifacts: bool = False


def params_of(value: Any, shape: type[T]) -> T:
    """A method's parameters."""
    return _converted(_normalized(value), shape)


def _converted(value: Any, shape: type[T]) -> T:
    try:
        return convert(value, shape)
    except ValidationError as error:
        raise InvalidInput(f"The params are wrong: {error!s:.300}") from None


def _normalized(value: Any) -> Any:
    """ProtoJSON lets a field have its proto name too, and be null where it is not set."""
    if isinstance(value, list):
        return [_normalized(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        _camel(name): each if name in ("data", "metadata") else _normalized(each)
        for name, each in value.items()
        if each is not None or name == "data"
    }


def _camel(name: str) -> str:
    return re.sub(r"_(\w)", lambda found: found[1].upper(), name) if "_" in name else name


def _bytes(text: str) -> bytes:
    """ProtoJSON takes both of base64's alphabets, padded or not."""
    try:
        return b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        raise InvalidInput("A part's `raw` is not valid base64.") from None
