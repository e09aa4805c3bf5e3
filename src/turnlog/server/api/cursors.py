"""The cursor by which a page of a list names the next."""

import base64
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from turnlog import InvalidInput

T = TypeVar("T")

Cursor = Annotated[str, Meta(description="The `next` of the page before.")]


def cursor_at(place: object) -> str:
    """Stands for a place in a list, which is any JSON value."""
    return base64.urlsafe_b64encode(msgspec.json.encode(place)).decode()


def place_of(cursor: str, shape: type[T]) -> T:
    """The place that a cursor stands for."""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=shape)
    except ValueError:
        raise InvalidInput(f"The cursor {cursor!r:.80} is not the `next` of a page.") from None
