"""How much a caller may ask of the server, and the reading of a body within that."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from turnlog import InvalidInput
from turnlog.server.errors import HTTPError
from turnlog.session.text import valid

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of one server process.

    Attributes:
        body_bytes: The size of a request's body. Past it: 413.
        nesting: How deep its JSON may nest. Past it: 400.
        runs: Turns that run at once. Past it: 429.
        runs_per_user: How many of those one end user may hold. Past it: 429.
        keep_alive_seconds: The silence after which a stream sends a comment.
        stall_seconds: How long a stream waits for a client that does not read.
    """

    body_bytes: int = 32 * 2**20
    nesting: int = 64
    runs: int = 2000
    runs_per_user: int = 32
    keep_alive_seconds: float = 15.0
    stall_seconds: float = 60.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | float) and value > 0):
                raise InvalidInput(f"The limit {name} is a number above 0, not {value!r}.")


async def read_body(request: Request, shape: type[T], limits: Limits) -> T:
    """The request's JSON as a value of `shape`. An empty body reads as `{}`."""
    data = await _bytes(request, limits.body_bytes) or b"{}"
    too_deep = HTTPError(400, "too_deep", f"The body nests deeper than {limits.nesting} levels.")
    try:
        value = _decoded(data)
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


async def _bytes(request: Request, limit: int) -> bytearray:
    too_large = HTTPError(413, "too_large", f"The body is over the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise HTTPError(400, "invalid_json", "The body was cut off.") from None
    return data


def _decoded(data: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # it refuses half an emoji, which browsers send
        return valid(json.loads(data, parse_constant=int))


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
