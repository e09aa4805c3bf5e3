"""What the engine asks of a model, and what it gets back."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec

from turnlog.errors import InvalidInput, ModelError
from turnlog.models.rates import QUEUES, Place
from turnlog.models.retry import Retry
from turnlog.session.messages import Block, Message, Record, Source, Text, ToolCall, Usage, new_id
from turnlog.session.prices import Price, listed_window
from turnlog.session.usage import Charge, with_details

Finish = Literal["stop", "length", "pause"]


class ToolSpec(Record, frozen=True, eq=False):
    """A tool as a model sees it. Specs compare by identity, so they make cheap cache keys.

    Attributes:
        name: The tool's name.
        description: What the model is told of it.
        parameters: The JSON Schema of its arguments.
    """

    name: str
    description: str
    parameters: dict[str, Any]


class Settings(Record, frozen=True, kw_only=True):
    """Settings that every protocol understands. `None` leaves the choice to the provider.

    Attributes:
        temperature: How much the model's choices vary.
        max_tokens: The limit on one reply's length.
        tool_choice: `"auto"`, `"none"`, `"required"` or the name of a tool.
        thinking: How much the model should reason.
        extra: Any other fields, merged into the body of the request.
    """

    temperature: float | None = None
    max_tokens: int | None = None
    tool_choice: str | None = None
    thinking: Literal["off", "low", "medium", "high"] | None = None
    extra: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.thinking not in (None, "off", "low", "medium", "high"):
            raise InvalidInput(
                f"thinking must be off, low, medium or high, not {self.thinking!r}. "
                "Put a provider's other levels in extra=."
            )
        if self.max_tokens is not None and not (
            type(self.max_tokens) is int and self.max_tokens > 0
        ):
            raise InvalidInput(
                f"max_tokens must be a whole number above 0, not {self.max_tokens!r}."
            )

    def __or__(self, other: "Settings") -> "Settings":
        """These settings, overridden by those that `other` sets."""
        given = {k: v for k, v in msgspec.structs.asdict(other).items() if v is not None}
        return self.replace(**given | {"extra": self.extra | other.extra})


class Request(Record, frozen=True):
    """One request to a model. Change it with `replace`.

    Attributes:
        model: The model to ask.
        system: The system prompt.
        messages: Fully paired, with the roles `user`, `assistant` and `tool` only.
        tools: The tools on offer.
        settings: The temperature and other settings.
        purpose: `"step"` for a step of the turn, or the name of a side request, as `"summary"`.
        memo: Scratch space that lasts while the session is cached, where a model can keep what it
            has already encoded.
        optional: Its sender can do without it. A budget that refuses it raises `LimitReached`, and
            does not end the turn.
        alternatives: The other models of a `Fallback`, which may be asked in this one's place.
    """

    model: "Model"
    system: str
    messages: list[Message]
    tools: Sequence[ToolSpec] = ()
    settings: Settings = Settings()
    purpose: str = "step"
    memo: dict[Any, Any] = {}
    optional: bool = False
    alternatives: Sequence["Model"] = ()


class Reply(Record, frozen=True):
    """A model's whole reply.

    Attributes:
        content: Its text, reasoning, media and calls, in order.
        usage: The tokens of this one request.
        finish: `"length"` if it hit the output limit; `"pause"` if it wants to be called again.
        model: The `Model.id` of its author.
        response_id: The provider's id for the reply, if it gave one.
        response_model: The provider's name for the model that answered, which may be a dated one.
        first_chunk: Seconds from sending the request to the first event of the reply, if known.
        sources: What the provider says that it cites.
    """

    content: tuple[Block, ...]
    usage: Usage = Usage()
    finish: Finish = "stop"
    model: str | None = None
    response_id: str | None = None
    response_model: str | None = None
    first_chunk: float | None = None
    sources: tuple[Source, ...] = ()

    @classmethod
    def of(cls, text: str) -> "Reply":
        """Make a reply of plain text, as for middleware that answers in the model's place.

        Args:
            text: What it says.

        Returns:
            The reply.
        """
        return cls((Text(text),))

    @property
    def text(self) -> str:
        """The visible text."""
        return Message("assistant", self.content).text

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls, in order."""
        return Message("assistant", self.content).calls


class Deltas:
    """Where a model reports its reply as it arrives. This one discards what it is told.

    A piece may end in half of a surrogate pair; the receiver joins them.
    """

    def text(self, piece: str) -> None:
        """More visible text.

        Args:
            piece: The new text.
        """

    def thinking(self, piece: str) -> None:
        """More reasoning.

        Args:
            piece: The new reasoning.
        """

    def call(self, name: str) -> str:
        """A tool call begins.

        Args:
            name: The tool's name.

        Returns:
            The id that its `ToolCall` must carry.
        """
        return new_id("call")

    def args(self, call_id: str, piece: str) -> None:
        """More of a call's arguments.

        Args:
            call_id: The id that `call` gave.
            piece: The new JSON text.
        """


class Billing(Record, frozen=True, kw_only=True):
    """What a provider may bill that a reply's stream and its `max_tokens` do not show.

    Attributes:
        tokens_per_second: The fastest that the model writes, or 0 if that is unknown.
        longest_reply: The limit that is sent for a request with no `max_tokens`, or 0 if none is.
        hides_reasoning: It may reason without streaming all of that.
        reasoning_tokens: The most reasoning that it may add to `max_tokens`.
        reasoning_field: The field of `Settings.extra` that a budget may set to limit those.
        searches: It uses its provider's own tools, which have fees, without being given them.
        is_scripted: No provider bills it, so text that is cut off is charged an estimate.
    """

    tokens_per_second: float = 0.0
    longest_reply: int = 0
    hides_reasoning: bool = False
    reasoning_tokens: int = 0
    reasoning_field: str = ""
    searches: bool = False
    is_scripted: bool = False


Send = Callable[[Request], Awaitable[Reply]]


class Model(ABC):
    """A language model. To add a protocol, implement `generate`.

    Attributes:
        id: `"provider:name"`. Opaque data goes back only to a model with the same id.
        price: Its price, where that is not the one that `genai-prices` lists for its id.
        count_margin: The share by which the bill may exceed `count_tokens`, if that is an estimate.
    """

    id: str
    retry: Retry = Retry()
    price: Price | None = None
    count_margin: float = 0.0

    @cached_property
    def context_window(self) -> int | None:
        """The most tokens that it can be sent, if known. Set it where `genai-prices` lacks it."""
        return listed_window(self.id)

    @property
    def address(self) -> tuple[str, int] | None:
        """The host and port that requests go to, if they are known."""
        return None

    @abstractmethod
    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        """Make one request, with no retry.

        Args:
            request: What the model is sent.
            deltas: Told each piece of the reply as it arrives.

        Returns:
            The whole reply.

        Raises:
            ModelError: For anything short of a whole reply.
        """

    async def answer(self, request: Request, send: Send) -> Reply:
        """Get a reply by this model's retry policy.

        Args:
            request: What the model is sent.
            send: Makes one attempt, through the middleware.

        Returns:
            The reply.

        Raises:
            ModelError: The last attempt failed.
        """
        attempt, place = 1, Place(self)
        try:
            while True:
                if QUEUES:
                    await place.wait()
                try:
                    return await send(request)
                except ModelError as error:
                    if self.retry.queues(error):
                        if place.refused(error, self.retry):
                            continue
                        raise
                    if (pause := self.retry.pause(error, attempt)) is None:
                        raise
                await asyncio.sleep(pause)
                attempt += 1
        finally:
            place.leave()

    async def count_tokens(self, request: Request) -> int | None:
        """Count a request's input without making it. A `Budget` asks when it is close to its limit.

        Args:
            request: What the model would be sent.

        Returns:
            The `input_tokens` that its reply would have, or `None` if the model cannot say.
        """
        return None

    def billing(self, settings: Settings) -> Billing:
        """Say what a `Budget` must allow for, besides a request's input and `max_tokens`.

        Args:
            settings: Those of the request.

        Returns:
            By default, that there is nothing.
        """
        return Billing()

    def cost(self, usage: Usage) -> float | None:
        """Price one request at today's rates.

        Args:
            usage: The request's tokens.

        Returns:
            Dollars, or `None` if the price is unknown.
        """
        if not usage.total_tokens:  # its provider did not count them
            return 0.0 if self.price == Price(0, 0) else None
        if self.price:
            return self.price.cost(usage)
        return with_details(Charge(*usage.counts, model=self.id, at=time.time()), usage).cost

    def check(self, messages: Sequence[Message]) -> None:  # noqa: B027
        """Check new messages before they are stored.

        Args:
            messages: The new messages.

        Raises:
            InvalidInput: They hold something that this model cannot be sent.
        """

    async def aclose(self) -> None:  # noqa: B027
        """Close connections. The model may be used again afterwards."""
