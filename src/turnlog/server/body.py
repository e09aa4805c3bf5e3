"""A request's JSON. One of a costly shape is refused before it is parsed."""

import json
from typing import Any, TypeVar

import msgspec

from turnlog.server.errors import HTTPError
from turnlog.server.limits import Limits
from turnlog.session.text import valid

T = TypeVar("T")


def parse(data: bytes | bytearray, shape: type[T], limits: Limits) -> T:
    """The JSON as a value of `shape`, or an `HTTPError`. An empty body reads as `{}`."""
    if _has_more_values(data, limits.body_values):
        raise HTTPError(
            413, "too_large", f"The body is over the limit of {limits.body_values:,} JSON values."
        )
    too_deep = HTTPError(400, "too_deep", f"The body nests deeper than {limits.nesting} levels.")
    try:
        value = _decoded(data or b"{}")
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HTTPError(400, "invalid_json", f"The body is not JSON: {error}") from None
    if data.count(b"{") + data.count(b"[") > limits.nesting and _deeper(value, limits.nesting):
        raise too_deep
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise HTTPError(400, "invalid_input", f"The body is wrong: {error!s:.300}") from None


def _has_more_values(data: bytes | bytearray, limit: int) -> bool:
    """Each value follows a comma or a bracket. Those within strings, as in a pasted table, pass."""
    if _marks(data) <= limit:
        return False
    unescaped = data.replace(b"\\\\", b"..").replace(b'\\"', b"..")
    if unescaped.count(b'"') > 4 * limit:  # a value and its name have four
        return True
    return _marks(b"".join(unescaped.split(b'"')[::2])) > limit


def _marks(data: bytes | bytearray) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def _decoded(data: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # it refuses half an emoji, which browsers send
        return valid(json.loads(data.decode("utf-8-sig", "surrogatepass"), parse_constant=int))


def _deeper(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        level = [
            item
            for each in level
            for item in (each.values() if type(each) is dict else each)
            if type(item) is dict or type(item) is list
        ]
    return bool(level)
