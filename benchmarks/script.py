"""The conversation that every runtime holds with the mock: its plans, tools and right answers."""

import asyncio
import json
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

INSTRUCTIONS = "You are a support agent. Look up each order, then answer in one sentence."
WORDS = ("Your", " orders", " have", " shipped", " and", " 你好", " arrive", " on", " Monday", ". ")
ASKING = "Where are my orders? Follow this plan: "
TOOL_SECONDS = 0.7


@dataclass(frozen=True)
class Plan:
    """What the model is to do in one turn. It travels as the user's message.

    Attributes:
        calls: How many calls of `tool` the first step makes. The text follows their results.
        pace: Seconds between tokens. With 0 they come all at once.
        padding: Characters added to each call's argument, which streams in pieces of 16.
        result: The least length that each result must have.
        history: The least number of earlier messages that the request must hold.
        images: The least number of images that the request must hold.
        tools: The least number of tools that the request must offer.
        note: Tells one message from another.
    """

    tool: str = "lookup"
    calls: int = 3
    tokens: int = 20
    pace: float = 0.0
    padding: int = 0
    result: int = 0
    history: int = 0
    images: int = 0
    tools: int = 0
    note: str = ""

    @property
    def message(self) -> str:
        """The user's message that asks for this plan."""
        return _message(self)

    @classmethod
    def read(cls, text: str) -> "Plan | None":
        """The plan that a message asks for, if any."""
        if not text.startswith(ASKING):
            return None
        return cls(**json.JSONDecoder().raw_decode(text, len(ASKING))[0])

    def check(self, text: str) -> None:
        """Raise unless `text` is the model's whole answer."""
        if text != answer(self.tokens):
            raise AssertionError(f"expected {self.tokens} tokens of the script, got {text[:200]!r}")


@cache
def _message(plan: Plan) -> str:
    given = {name: value for name, value in asdict(plan).items() if value != getattr(Plan, name)}
    return ASKING + json.dumps(given)


def tokens(count: int) -> list[str]:
    """The pieces of the model's answer."""
    return [*(WORDS[i % len(WORDS)] for i in range(count - 1)), "!"]


@cache
def answer(count: int) -> str:
    """The model's whole answer."""
    return "".join(tokens(count))


def shipped(order: str) -> str:
    """What `lookup` returns."""
    return f"Order {order} left the warehouse on Friday and is due on Monday."


async def lookup(order: str) -> str:
    """Look up an order.

    Args:
        order: The order's number.
    """
    return shipped(order)


class Desk:
    """Tools with effects. Each run of one adds a line to a file that all processes share."""

    def __init__(self, effects: Path) -> None:
        self.folder, self._effects = effects.parent, effects

    def _record(self, effect: str) -> None:
        with self._effects.open("a") as file:
            print(effect, file=file)

    async def respond(self, order: str) -> str:
        """Give the final answer about an order."""
        self._record("respond")
        if order.endswith("fail"):
            raise ValueError("the answer could not be sent")
        return f"answered {order}"

    async def refund(self, order: str) -> str:
        """Refund an order. It needs approval."""
        self._record("refund")
        await asyncio.sleep(TOOL_SECONDS)
        return f"refunded {order}"

    async def charge(self, order: str) -> str:
        """Charge for an order."""
        self._record("charge")
        await asyncio.sleep(TOOL_SECONDS)
        return f"charged {order}"
