"""What a request can cost at most, known before it is made."""

from turnlog import InvalidSetup, Request, Usage
from turnlog.harness.bounds import InputSize
from turnlog.harness.capping import (
    LONG_REPLY,
    LONGEST_REPLY,
    SHORTEST_REPLY,
    own_limit,
    settings_of,
)


class Quote:
    """The prices of one request, in dollars.

    Args:
        request: With the settings that it had before any budget changed them.
        size: That of its input.
        tool_fees: The most that a provider's own tools may add, if the user has said.

    Attributes:
        limit: Its own `max_tokens`.
        usual_input: Its input, were that ordinary prose, and the fees.
        most_input: Its input at the most and the dearest, and the fees.
        per_token: A token of output.
    """

    def __init__(self, request: Request, size: InputSize, tool_fees: float | None) -> None:
        self.model, self.size, self.limit = request.model, size, own_limit(request)
        self.billing = self.model.billing(settings_of(request))
        if size.has_own_tools and tool_fees is None:
            raise InvalidSetup(
                f"A budget cannot see what {self.model.id} charges for its provider's own tools, "
                "such as web search. Limit their uses with the provider's options, and say the "
                "most that they can add to one request: Budget(..., tool_fees=0.05)."
            )
        self._fees = tool_fees if tool_fees and size.has_own_tools else 0.0
        self._set_prices()

    async def measure(self) -> None:
        """Lower it, if more can be learnt of the input."""
        await self.size.measure()
        self._set_prices()

    def price(self, usage: Usage) -> float:
        """What it costs if it uses these tokens."""
        if (cost := self.model.cost(usage)) is None:
            raise InvalidSetup(
                f"A budget cannot count {self.model.id}, which has no known price. Give it one, in "
                "dollars for a million tokens: model.price = turnlog.Price(input=..., output=...)."
            )
        return cost + self._fees

    def most(self, max_tokens: int | None) -> float:
        """What it can cost with this `max_tokens`."""
        return self.most_input + self.most_output(max_tokens) * self.per_token

    def most_output(self, max_tokens: int | None) -> int:
        """The output that it can have with this `max_tokens`, reasoning included."""
        if max_tokens and self.billing.reasoning_field:
            return max_tokens + min(max_tokens, LONG_REPLY)
        return (max_tokens or LONGEST_REPLY) + self.billing.reasoning_tokens

    def cap_within(self, dollars: float) -> int | None:
        """The `max_tokens` that these dollars pay for, or `None` if it needs no other."""
        if self.limit or not self.per_token or self.most(None) <= dollars:
            return None
        output, billing = int((dollars - self.most_input) / self.per_token), self.billing
        longest = output // 2 if billing.reasoning_field else output - billing.reasoning_tokens
        return min(max(longest, SHORTEST_REPLY), LONG_REPLY)

    def _set_prices(self) -> None:
        most = self.size.most
        self.usual_input, plain = self.price(Usage(self.size.usual)), self.price(Usage(most))
        self.most_input = max(plain, self.price(Usage(most, cache_write_tokens=most)))
        self.per_token = (self.price(Usage(most, LONG_REPLY)) - plain) / LONG_REPLY
