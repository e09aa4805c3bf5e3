"""Asking a provider how many tokens a request has, which some do for free."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from turnlog.errors import ModelError
from turnlog.models.protocol import Deltas
from turnlog.models.reader import Reader
from turnlog.models.transcript import Item
from turnlog.session.messages import Usage
from turnlog.session.text import to_json

if TYPE_CHECKING:
    from turnlog.models.transport import Transport

COUNT_SECONDS = 10.0

logger = logging.getLogger("turnlog.models")


class Counting(NamedTuple):
    """Where and how a provider counts.

    Attributes:
        path: Under the base URL.
        fields: Those of a request's body that it takes. It refuses any other.
        wrap: Makes its own body from them.
    """

    path: str
    fields: tuple[str, ...]
    wrap: Callable[[Item], Item] = dict

    async def ask(self, transport: "Transport", body: bytes) -> int | None:
        """The tokens of the request that has this body, unless the count fails or is slow."""
        given = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        asked = self.wrap({name: given[name] for name in self.fields if name in given})
        reader = _Reader("", (), Deltas())
        try:
            async with asyncio.timeout(COUNT_SECONDS):
                await transport.stream(to_json(asked), reader)
        except (ModelError, TimeoutError) as error:
            logger.info("Tokens were not counted: %s", str(error) or "it took too long.")
            return None
        return reader.tokens


class _Reader(Reader[Item]):
    decoder = msgspec.json.Decoder(Item)
    tokens: int | None = None

    def read(self, events: list[Item]) -> None:
        for event in events:
            for tokens in map(event.get, ("input_tokens", "inputTokens", "totalTokens")):
                if type(tokens) is int and tokens > 0:
                    self.tokens, self.finish = tokens, "stop"

    def usage(self) -> Usage:
        return Usage()
