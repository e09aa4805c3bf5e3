"""What a request can cost at most, known before it is made."""

import time
from functools import lru_cache

from turnlog import Charge, InvalidSetup, Request, Usage
from turnlog.harness.bounds import InputSize
from turnlog.harness.capping import (
    LONG_REPLY,
    LONGEST_REPLY,
    SHORTEST_REPLY,
    own_limit,
    settings_of,
)

MEDIA = ("audio", "image", "video")

# By an attachment's kind. A document's pages are images, and any other kind may have all three.
_BILLED_AS = {"image": ("image",), "application": ("image",), "audio": ("audio",)}
_TIER_FIELDS = ("service_tier", "serviceTier", "speed")


class Quote:
    """The prices of one request, in dollars.

    Args:
        request: With the settings that it had before any budget changed them.
        size: That of its input.
        tool_fees: The most that a provider's own tools may add, if the user has said.

    Attributes:
        limit: Its own `max_tokens`.
        highest_cap: The most that a budget gives it as `max_tokens`.
        usual_input: Its input, were that ordinary prose, and the fees.
        most_input: Its input at the most and the dearest, and the fees.
        per_token: A token of output, at the dearest.
    """

    def __init__(self, request: Request, size: InputSize, tool_fees: float | None) -> None:
        self.model, self.size, self.limit = request.model, size, own_limit(request)
        settings = settings_of(request)
        self.billing, self._extra = self.model.billing(settings), settings.extra
        self._longest = self.billing.longest_reply or LONGEST_REPLY
        self.highest_cap = min(self._longest, LONG_REPLY)
        asked = (self._extra.get(field) for field in _TIER_FIELDS)
        self._tiers = {"", *(tier.lower() for tier in asked if isinstance(tier, str))}
        if size.has_own_tools and tool_fees is None:
            raise InvalidSetup(
                f"A budget cannot see what {self.model.id} charges for its provider's own tools, "
                "such as web search. Limit their uses with the provider's options, and say the "
                "most that they can add to one request: Budget(..., tool_fees=0.05)."
            )
        self._fees = tool_fees if tool_fees and size.has_own_tools else 0.0
        self._made = () if self.model.price else _media_made_by(self.model.id)
        for kind in self._made:  # the list may price only such a model's text
            self._known(self.model.cost(Usage(1, 1).detailed(**{kind: 1})))
        self._set_prices()

    async def measure(self) -> None:
        """Lower it, if more can be learnt of the input."""
        await self.size.measure()
        self._set_prices()

    def price(self, usage: Usage) -> float:
        """What it costs if it uses this. The fees that were reported are part of `tool_fees`."""
        cost = self._cost(usage)
        return max(cost, self._cost(_without_fees(usage)) + self._fees) if self._fees else cost

    def per_token_after(self, input_tokens: int) -> float:
        """The dearest token of output. A long input may raise its price."""
        kinds = [{}, *({kind: LONG_REPLY} for kind in self._made)]
        replied = self._dearest(Usage(input_tokens, LONG_REPLY), kinds)
        return (replied - self._dearest(Usage(input_tokens), [{}])) / LONG_REPLY

    def most(self, max_tokens: int | None) -> float:
        """What it can cost with this `max_tokens`."""
        return self.most_input + self.most_output(max_tokens) * self.per_token

    def most_output(self, max_tokens: int | None) -> int:
        """The output that it can have with this `max_tokens`, reasoning included."""
        if max_tokens and self.billing.reasoning_field:
            return max_tokens + min(max_tokens, LONG_REPLY)
        return (max_tokens or self._longest) + self.billing.reasoning_tokens

    def cap_within(self, dollars: float) -> int | None:
        """The `max_tokens` that these dollars pay for, or `None` if it needs no other."""
        if self.limit or not self.per_token or self.most(None) <= dollars:
            return None
        output, billing = int((dollars - self.most_input) / self.per_token), self.billing
        longest = output // 2 if billing.reasoning_field else output - billing.reasoning_tokens
        return min(max(longest, SHORTEST_REPLY), self.highest_cap)

    def _set_prices(self) -> None:
        size, most = self.size, self.size.most
        self.usual_input = self.price(Usage(size.usual))
        attached = {medium for kind in size.media for medium in _BILLED_AS.get(kind, MEDIA)}
        media = MEDIA if size.is_open_ended else attached
        read = self._dearest(Usage(most), [{}, *({f"input_{each}_tokens": most} for each in media)])
        for_an_hour = {"cache_write_1h_tokens": most if "'1h'" in str(self._extra) else 0}
        written = self._dearest(Usage(most, cache_write_tokens=most), [for_an_hour])
        self.most_input = max(read, written) + self._fees
        self.per_token = self.per_token_after(most)

    def _dearest(self, usage: Usage, kinds: list[dict[str, int]]) -> float:
        """The most that some tokens cost as any of these kinds, in any tier that may answer."""
        usages = (usage.detailed(tier, **kind) for tier in self._tiers for kind in kinds)
        return max(self.model.cost(each) or 0.0 for each in usages)

    def _cost(self, usage: Usage) -> float:
        cost = self.model.cost(usage)
        if cost is None:  # such as a tool's own model, which `tool_fees` are to cover
            cost = self.model.cost(Usage(*usage.counts))
        return self._known(cost)

    def _known(self, cost: float | None) -> float:
        if cost is None:
            raise InvalidSetup(
                f"A budget cannot count {self.model.id}, which has no known price. Give it one, in "
                "dollars for a million tokens: model.price = turnlog.Price(input=..., output=...)."
            )
        return cost


def exceeds(cost: float, dollars: float) -> bool:
    """Whether a cost is above a sum by more than rounding."""
    return cost > dollars + 1e-12  # three dimes are not more than thirty cents


@lru_cache
def _media_made_by(model_id: str) -> tuple[str, ...]:
    """The kinds of output that a model is named for, or that the list prices above its text."""
    text, kinds = Charge(1, 1, model=model_id, at=time.time()), []
    for medium in MEDIA:
        made = text.replace(details={(kind := f"output_{medium}_tokens"): 1})
        if medium in model_id or (made.cost or 0) > (text.cost or 0):
            kinds.append(kind)
    return tuple(kinds)


def _without_fees(usage: Usage) -> Usage:
    """A request's usage, less the uses of tools that its provider reported."""
    if len(usage.charges) != 1:
        return usage
    [charge] = usage.charges
    tokens = {name: n for name, n in (charge.details or {}).items() if name.endswith("_tokens")}
    return Usage(*usage.counts).detailed(charge.tier, **tokens)
