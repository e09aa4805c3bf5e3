"""Several models in order of preference, standing in for one."""

import asyncio
import heapq
import logging
import time
from collections.abc import Sequence

from turnlog.errors import InvalidInput, ModelError
from turnlog.models import resolve
from turnlog.models.protocol import Deltas, Model, Reply, Request, Send
from turnlog.session.messages import Message

logger = logging.getLogger("turnlog.models")


class Fallback(Model):
    """Asks the next model as soon as one fails in a way that another might not.

    When all have failed, each is tried again as its own `retry` allows. A model that has asked for
    a pause goes last until the pause is over. A request that was filtered or malformed is not
    passed on.
    """

    def __init__(self, *models: Model | str) -> None:
        if not models:
            raise InvalidInput('Fallback needs models, as in Fallback("openai:a", "gemini:b").')
        self.models: list[Model] = []
        for model in map(resolve, models):
            self.models += model.models if isinstance(model, Fallback) else [model]
        self.id = "fallback:" + ",".join(model.id for model in self.models)
        self._paused_until = [0.0] * len(self.models)

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self.models))})"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        """Make one request, to the first model. It is `answer` that falls back."""
        return await self.models[0].generate(request.replace(model=self.models[0]), deltas)

    async def answer(self, request: Request, send: Send) -> Reply:
        """Get a reply from the first model that can give one."""
        start = time.monotonic()
        queue = sorted((max(at, start), rank, 1) for rank, at in enumerate(self._paused_until))
        overflow = None
        while True:
            ready, rank, attempt = heapq.heappop(queue)
            if (wait := ready - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            model = self.models[rank]
            try:
                return await send(request.replace(model=model))
            except ModelError as error:
                if error.kind in ("filtered", "bad_request") and error.status != 404:
                    raise
                if error.retry_after and error.retry_after <= model.retry.max_hint:
                    self._paused_until[rank] = time.monotonic() + error.retry_after
                if (pause := model.retry.pause(error, attempt)) is not None:
                    heapq.heappush(queue, (time.monotonic() + pause, rank, attempt + 1))
                overflow = error if error.kind == "overflow" else overflow
                if not queue:  # an overflow is the one failure that the caller can mend
                    raise overflow or error from None
                logger.warning("Falling back: %s", error)

    def check(self, messages: Sequence[Message]) -> None:
        """Refuse what any of the models cannot be sent, since any of them may have to answer."""
        for model in self.models:
            model.check(messages)

    async def aclose(self) -> None:
        """Close every model's connections."""
        for model in self.models:
            await model.aclose()
