"""What a tool returns, turned into what a log can hold."""

import logging
from collections.abc import ItemsView, KeysView, ValuesView
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any

import msgspec

from turnlog.session.messages import Media, Source
from turnlog.session.sources import passage
from turnlog.session.text import valid
from turnlog.tools.tables import as_builtins

logger = logging.getLogger("turnlog")


def split_output(value: Any) -> tuple[Any, tuple[Media, ...]]:
    """A return value as JSON and as media. Media may come alone, or in a list beside the rest."""
    if type(value) is str or value is None:
        return value, ()
    items = value if isinstance(value, list | tuple) else [value]
    media = tuple(item for item in items if isinstance(item, Media))
    if media:
        rest = [item for item in items if not isinstance(item, Media)]
        value = rest[0] if len(rest) == 1 else rest or None
    return as_json(value), media


def as_json(value: Any) -> Any:
    """The value as it will read back from a log. Raises `ValueError` if it has no such form."""
    import pydantic_core

    try:
        data = pydantic_core.to_json(
            value, bytes_mode="base64", inf_nan_mode="null", fallback=_plain
        )
    except ValueError:  # perhaps only for what `_mended` puts right
        try:
            plain = pydantic_core.to_jsonable_python(
                _mended(value), bytes_mode="base64", fallback=lambda each: _mended(_plain(each))
            )
            data = msgspec.json.encode(valid(plain))
        except (RecursionError, TypeError) as error:
            raise ValueError(str(error)) from error
    return msgspec.json.decode(data)


def _mended(value: Any) -> Any:
    """The value without half a surrogate pair, or pandas' `NaT`, a datetime that is no time."""
    match value:
        case dict():
            return {_mended(key): _mended(item) for key, item in value.items()}
        case list() | tuple():
            return tuple(map(_mended, value))
        case datetime() if value != value:
            return None
        case _ if is_dataclass(type(value)):
            return {field.name: _mended(getattr(value, field.name)) for field in fields(value)}
    return valid(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Source):
        return passage(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    if isinstance(value, KeysView | ValuesView | ItemsView):
        return list(value)
    if (plain := as_builtins(value)) is not value:
        return plain
    if (text := str(value)).lower().endswith(f"{id(value):x}>"):
        text = f"<{type(value).__name__} object>"
        logger.error("%s has no form as JSON or as text, so only its type is stored", text)
    return text
