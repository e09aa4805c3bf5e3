"""Putting a limit on a reply's length, without knowing the longest that its model allows."""

import re
from collections.abc import Iterator
from typing import Any

from turnlog import ModelError, Next, Reply, Request, Settings

LONGEST_REPLY = 131_072  # tokens that a request with no limit is taken to be able to get
LONG_REPLY = 32_000  # the highest cap, since providers count it against their rate limits
SAFE_REPLY = 4096  # a refusal of a lower cap is not about its size
SHORTEST_REPLY = 16  # OpenAI takes no lower limit

_NAMES_THE_LIMIT = re.compile(
    r"max\w*tokens|(output|completion|maximum) tokens|in the (output|completion)", re.IGNORECASE
)
_IS_THE_LIMIT = re.compile(r"max_?(output_?|completion_)?tokens", re.IGNORECASE).fullmatch

_highest: dict[str, int] = {}  # by the ids of the models that have refused a higher cap


def settings_of(request: Request) -> Settings:
    """A request's settings, with its model's defaults."""
    defaults = getattr(request.model, "settings", None)
    return defaults | request.settings if isinstance(defaults, Settings) else request.settings


def own_limit(request: Request) -> int | None:
    """The `max_tokens` of a request or its model, or the field of `extra` that overrides it."""
    settings = settings_of(request)
    return max([settings.max_tokens or 0, *_limits_in(settings.extra)]) or None


def _limits_in(fields: dict[str, Any]) -> Iterator[int]:
    for name, value in fields.items():
        if name in ("generationConfig", "inferenceConfig") and isinstance(value, dict):
            yield from _limits_in(value)
        elif (value is None or type(value) is int) and _IS_THE_LIMIT(name):
            yield value or LONGEST_REPLY  # `None` takes any limit out of the request


def with_reasoning_limit(request: Request, field: str) -> Request:
    """The request, with no more reasoning than reply, if this field of `extra` can say so."""
    if not (field and (limit := own_limit(request))):
        return request
    extra = request.settings.extra | {field: min(limit, LONG_REPLY)}
    return request.replace(settings=request.settings.replace(extra=extra))


async def send_capped(request: Request, cap: int, next: Next[Request, Reply]) -> Reply:
    """Send it with `cap` or less as its `max_tokens`, lowered while the provider refuses that."""
    cap = min(cap, request.settings.max_tokens or cap, _highest.get(request.model.id, cap))
    is_too_high = False
    while True:
        try:
            reply = await next(request.replace(settings=request.settings.replace(max_tokens=cap)))
        except ModelError as error:
            is_refusal = error.kind in ("bad_request", "overflow")
            if not (is_refusal and cap > SAFE_REPLY and _NAMES_THE_LIMIT.search(error.message)):
                raise
            cap = 2 ** ((cap - 1).bit_length() - 1)  # the next power of two below
            is_too_high |= error.kind == "bad_request"  # an overflow is only about this prompt
        else:
            if is_too_high:
                _highest[request.model.id] = cap
            return reply
