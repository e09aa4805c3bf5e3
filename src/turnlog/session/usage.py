"""What requests have used: their tokens, and from those their cost."""

import math
from collections import defaultdict
from collections.abc import Iterable
from operator import add, sub
from typing import Literal

from msgspec.structs import astuple

from turnlog.errors import InvalidInput
from turnlog.session.prices import listed_cost
from turnlog.session.records import Record

MAX_CHARGES = 1000  # a sum with more has them merged, so that adding stays cheap
UNKNOWN = "unknown"

_USUAL_TIERS = (None, "", "auto", "default", "standard", "on_demand")


class Tokens(Record, frozen=True, gc=False):
    """Counts of tokens. Cached tokens are part of the input, and reasoning part of the output."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    requests: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    @property
    def counts(self) -> tuple[int, int, int, int, int, int]:
        """The six numbers, in the order of the fields."""
        return astuple(self)[:6]


class Charge(Tokens, frozen=True, kw_only=True):
    """One request to a model; in a sum of over a thousand, several of a kind.

    Attributes:
        model: The `Model.id` of the model that answered, or `"unknown"`.
        purpose: `"step"`, `"subagent"` for a sub-agent's step, or that of a side request.
        at: When it was made, in Unix seconds.
        dollars: Its cost, where that is fixed already: by a price of your own, or by its provider.
        cut_off: 1 if it was cut off, so that some of its tokens or all may be missing.
        details: Further counts that may have prices of their own, as in `Usage.detailed`.
        tier: The service tier that answered, if that was not the usual one.
    """

    model: str = UNKNOWN
    purpose: str = UNKNOWN
    at: float = 0.0
    dollars: float | None = None
    cut_off: int = 0
    details: dict[str, int] | None = None
    tier: str = ""

    @property
    def cost(self) -> float | None:
        """In dollars; `None` if the price is unknown, or the provider counted no tokens."""
        if self.dollars is None and self.total_tokens:
            return listed_cost(self.model, self, self.at, self.details or {}, self.tier)
        return self.dollars

    def __hash__(self) -> int:
        return hash((self.counts, self.at))


class Usage(Tokens, frozen=True, eq=False, kw_only=True):
    """Tokens spent, and what they cost. Two are equal if their counts are.

    Attributes:
        input_tokens: All input, including what a cache read or wrote.
        output_tokens: All output, including reasoning.
        cached_tokens: The input that was read from the provider's cache.
        cache_write_tokens: The input that was written to it.
        reasoning_tokens: The output that was reasoning.
        requests: How many requests were answered.
        charges: The requests that the counts add up from.
    """

    charges: tuple[Charge, ...] = ()

    @classmethod
    def of(cls, charges: Iterable[Charge]) -> "Usage":
        """Add up some charges.

        Args:
            charges: One for each request.

        Returns:
            Their sum.
        """
        charges = tuple(charges)
        counts = map(sum, zip(*(charge.counts for charge in charges), strict=True))
        return cls(*counts, charges=_few(charges))

    @property
    def tokens(self) -> Tokens:
        """The counts alone, for those who are not to see models and prices."""
        return Tokens(*self.counts)

    @property
    def cost(self) -> float | None:
        """In dollars, or `None` if the cost of any request is unknown."""
        costs = [charge.cost for charge in self.itemized()]
        return None if None in costs else math.fsum(filter(None, costs))

    @property
    def cut_off_requests(self) -> int:
        """How many requests a cancel, a crash or a broken stream cut off.

        Their provider may bill more for them than the tokens and `cost` have.
        """
        return sum(charge.cut_off for charge in self.charges)

    def detailed(
        self, tier: str | None = None, dollars: float | None = None, /, **details: int | None
    ) -> "Usage":
        """Add what else decides the cost of one request. A `Model` does so for its reply.

        Args:
            tier: The service tier that answered, such as `"priority"`.
            dollars: Its cost, if the provider has said.
            **details: Counts under the names of `genai-prices`, such as `input_audio_tokens`,
                which are part of `input_tokens`, or `web_searches`. Any other name makes the
                listed cost unknown.

        Returns:
            The same counts, with a charge that holds these if there are any.
        """
        tier = "" if tier in _USUAL_TIERS else tier
        if not tier and dollars is None and not any(details.values()):
            return self
        given = {name: count for name, count in details.items() if count} or None
        charge = Charge(*self.counts, dollars=dollars, details=given, tier=tier or "")
        return self.replace(charges=(charge,))

    def by(self, field: Literal["model", "purpose"]) -> dict[str, "Usage"]:
        """Split the usage.

        Args:
            field: `"model"` or `"purpose"`.

        Returns:
            The usage of each model, or of each purpose.

        Raises:
            InvalidInput: `field` is neither.
        """
        if field not in ("model", "purpose"):
            raise InvalidInput(f'Usage is split by "model" or "purpose", not by {field!r:.80}.')
        groups = defaultdict(list)
        for charge in self.itemized():
            groups[getattr(charge, field)].append(charge)
        return {name: Usage.of(charges) for name, charges in groups.items()}

    def itemized(self) -> tuple[Charge, ...]:
        """Account for every token.

        Returns:
            The charges, and one of an unknown model for any tokens that they leave out.
        """
        rest = self - Usage.of(self.charges)
        return (*self.charges, Charge(*rest.counts)) if any(rest.counts) else self.charges

    def __add__(self, other: "Usage") -> "Usage":
        if self is NO_USAGE:
            return other
        charges = _few(self.charges + other.charges)
        return Usage(*map(add, self.counts, other.counts), charges=charges)

    def __sub__(self, earlier: "Usage") -> "Usage":
        """The counts that were added since, without their charges."""
        return Usage(*map(sub, self.counts, earlier.counts))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and self.counts == other.counts

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.counts)

    def __repr__(self) -> str:
        return "Usage" + repr(self.tokens).removeprefix("Tokens")


NO_USAGE = Usage()


def with_details(charge: Charge, usage: Usage) -> Charge:
    """A request's charge, with what its model has added to the usage by `Usage.detailed`."""
    if len(usage.charges) != 1:
        return charge
    [said] = usage.charges
    dollars = said.dollars if charge.dollars is None else charge.dollars
    return charge.replace(dollars=dollars, details=said.details, tier=said.tier)


def unpriced(charge: Charge) -> Charge:
    """A sum of requests whose cost is unknown, which its tokens alone must not pass for."""
    return charge.replace(dollars=None, details={UNKNOWN: 1})


def cut_off_request(model: str, purpose: str, at: float) -> Usage:
    """The mark of a request whose tokens will never be known. It adds nothing to any count."""
    return Usage(charges=(Charge(model=model, purpose=purpose, at=at, dollars=0.0, cut_off=1),))


def _few(charges: tuple[Charge, ...]) -> tuple[Charge, ...]:
    """The charges; if there are many, priced one by one and merged by model and purpose."""
    if len(charges) <= MAX_CHARGES:
        return charges
    merged: dict[tuple[str, str, bool, bool], Charge] = {}
    for charge in charges:
        cost = charge.cost
        kind = (charge.model, charge.purpose, cost is None, not charge.total_tokens)
        if same := merged.get(kind):
            counts, cut_off = map(add, same.counts, charge.counts), same.cut_off + charge.cut_off
            charge = Charge(*counts, model=kind[0], purpose=kind[1], at=same.at, cut_off=cut_off)
            cost = None if cost is None else cost + (same.dollars or 0)
        merged[kind] = unpriced(charge) if cost is None else charge.replace(dollars=cost)
    return tuple(merged.values())
