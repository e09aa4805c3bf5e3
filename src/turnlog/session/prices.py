"""What tokens cost: by a price of your own, or by the list that ships with `genai-prices`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Protocol

from turnlog.errors import InvalidInput

MILLION = 1_000_000

# The providers that the list knows under another name.
_LISTED_AS = {"azure-responses": "azure", "minimax-intl": "minimax", "zhipu": "zhipuai"}

# Tokens that are dearer than text, so that their cost is unknown unless the list has their price.
# Google is the exception: its entries name every price that differs.
_DEARER = ("input_audio", "output_audio", "output_image", "output_video")


class Counted(Protocol):
    """The tokens of one request. Those of the cache are part of the input."""

    @property
    def input_tokens(self) -> int: ...
    @property
    def output_tokens(self) -> int: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def cache_write_tokens(self) -> int: ...
    @property
    def reasoning_tokens(self) -> int: ...


@dataclass(frozen=True)
class Price:
    """A model's price, in dollars for a million tokens.

    Attributes:
        input: For input.
        output: For output, reasoning included.
        cached: For input that is read from the cache. By default the same as `input`.
        cache_write: For input that is written to the cache. By default the same as `input`.
    """

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_amount = type(value) in (int, float) and 0 <= value < math.inf
            if not is_amount and value is not field.default:
                raise InvalidInput(
                    f"{field.name} must be the dollars for a million tokens, not {value!r:.80}."
                )

    def cost(self, tokens: Counted) -> float:
        """Price some tokens.

        Args:
            tokens: Their counts, as in a `Usage`.

        Returns:
            Dollars.
        """
        whole, read, written = _input_of(tokens)
        return (
            (whole - read - written) * self.input
            + read * (self.input if self.cached is None else self.cached)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + tokens.output_tokens * self.output
        ) / MILLION


def listed_cost(
    model: str, tokens: Counted, at: float, details: Mapping[str, int], tier: str
) -> float | None:
    """What one request to `"provider:name"` cost at that time, or `None` if it is not listed."""
    import genai_prices  # a tenth of a second, which only those who ask for a cost should pay

    provider, name = _as_listed(model)
    if not all(hasattr(genai_prices.Usage(), unit) for unit in details):
        return None
    try:
        priced = genai_prices.calc_price(
            genai_prices.Usage(**_units(tokens, details)),
            name,
            provider_id=provider,
            genai_request_timestamp=datetime.fromtimestamp(at, UTC),
            price_context={"service_tier": tier, "speed": tier} if tier else None,
        )
    except (LookupError, ValueError):
        return None
    dearer = (f"{kind}_mtok" for kind in _DEARER if f"{kind}_tokens" in details)
    if priced.provider.id != "google" and not all(getattr(priced.model_price, k) for k in dearer):
        return None
    # The list also has models with no prices, and it reckons those as 0.
    return float(priced.total_price) if priced.total_price or name.endswith(":free") else None


def listed_window(model: str) -> int | None:
    """The most tokens that `"provider:name"` can be sent, or `None` if the list does not tell."""
    import genai_prices

    provider, name = _as_listed(model)
    try:
        listed = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=provider)
    except (LookupError, ValueError):
        return None
    window, tiers = listed.model.context_window, getattr(listed.model_price.input_mtok, "tiers", ())
    if not window or any(tier.start >= window for tier in tiers):  # a longer one can be bought
        return None
    return window * 21 // 20  # the list may round 1,048,576 down to a million


def _as_listed(model: str) -> tuple[str, str]:
    """The provider, by the list's name for it, and the model's own name."""
    provider, _, name = model.partition(":")
    return _LISTED_AS.get(provider, provider), name


def _units(tokens: Counted, details: Mapping[str, int]) -> dict[str, int]:
    """A request's counts under the list's names."""
    whole, read, written = _input_of(tokens)
    units = {
        "input_tokens": whole,
        "output_tokens": tokens.output_tokens,
        "cache_read_tokens": read,
        "cache_write_tokens": written,
        "output_reasoning_tokens": min(tokens.reasoning_tokens, tokens.output_tokens),
        **details,
    }
    # The list must be told how much of a medium was cached, which not every provider says.
    for medium in ("audio", "image", "video") if details else ():
        sent, cached = details.get(f"input_{medium}_tokens", 0), f"cache_{medium}_read_tokens"
        units[cached] = min(max(details.get(cached, 0), sent + read - whole), sent, read)
    return units


def _input_of(tokens: Counted) -> tuple[int, int, int]:
    """All input, then the cache's reads and writes. Some hosts leave those out of the whole."""
    read, written = tokens.cached_tokens, tokens.cache_write_tokens
    return max(tokens.input_tokens, read + written), read, written
