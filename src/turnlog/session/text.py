"""Text made valid Unicode, which JSON encoders, stores and providers all insist on."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def valid_text(text: str) -> str:
    """Join surrogate pairs, and replace a lone half with U+FFFD. Gives a plain `str`."""
    if type(text) is str and text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def valid(value: T) -> T:
    """A copy of a record or JSON value with every string in it made valid."""
    copy: Any = value
    if isinstance(value, str):
        copy = valid_text(value)
    elif isinstance(value, dict):
        copy = {valid(name): valid(item) for name, item in value.items()}
    elif isinstance(value, list | tuple):
        copy = (list if isinstance(value, list) else tuple)(map(valid, value))
    elif isinstance(value, msgspec.Struct):
        copy = type(value)(**valid(msgspec.structs.asdict(value)))
    result: T = copy
    return result


def to_json(value: object) -> bytes:
    """Encode a record or JSON value, whatever text it holds."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(valid(value))
