"""Putting a limit on a reply's length, without knowing the longest that its model allows."""

import re

from turnlog import ModelError, Next, Reply, Request

LONGEST_REPLY = 128_000  # tokens that a request with no limit is taken to be able to get
LONG_REPLY = 32_000  # the highest cap, since providers count it against their rate limits
SAFE_REPLY = 4096  # a refusal of a lower cap is not about its size
SHORTEST_REPLY = 16  # OpenAI takes no lower limit

_NAMES_THE_LIMIT = re.compile(
    r"max\w*tokens|(output|completion|maximum) tokens|in the (output|completion)", re.IGNORECASE
)

_highest: dict[str, int] = {}  # by the ids of the models that have refused a higher cap


def own_limit(request: Request) -> int | None:
    """The `max_tokens` of a request, or else of its model."""
    defaults = getattr(request.model, "settings", None)
    return request.settings.max_tokens or getattr(defaults, "max_tokens", None)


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
