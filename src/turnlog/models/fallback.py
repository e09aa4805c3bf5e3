"""Several models in order of preference, standing in for one."""

import asyncio
import heapq
import logging
import time
from collections.abc import Sequence

from turnlog.errors import InvalidInput, LimitReached, ModelError
from turnlog.models import resolve
from turnlog.models.protocol import Deltas, Model, Reply, Request, Send
from turnlog.models.rates import is_limited
from turnlog.session.messages import Message

logger = logging.getLogger("turnlog.models")


class Fallback(Model):
    """Asks the next model as soon as one fails in a way that another might not.

    When all have failed, each is tried again as its own `retry` allows. A model that has asked for
    a pause goes last until the pause is over. A request that was filtered or malformed is not
    passed on. A backup that a budget refuses is passed over while another model may yet answer.

    Args:
        *models: The models in order of preference, as objects or `"provider:name"`.

    Raises:
        InvalidInput: No model is given.

    Examples:
        ```python
        agent = Agent(Fallback("dashscope:qwen-plus", "deepseek:deepseek-flash"))
        ```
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
        """Make one request, to the first model. It is `answer` that falls back.

        Args:
            request: What the model is sent.
            deltas: Told each piece of the reply as it arrives.

        Returns:
            That model's reply.
        """
        return await self.models[0].generate(request.replace(model=self.models[0]), deltas)

    async def answer(self, request: Request, send: Send) -> Reply:
        """Get a reply from the first model that can give one.

        Args:
            request: What the model is sent.
            send: Makes one attempt, through the middleware.

        Returns:
            The reply.

        Raises:
            ModelError: Every model has failed, or the request was filtered or malformed.
        """
        start = time.monotonic()
        limited = [model for model in self.models if is_limited(model)]
        tries = sorted(
            (max(self._paused_until[rank], start), rank, 1)
            for rank, model in enumerate(self.models)
            if model not in limited
        )
        failure: ModelError | None = None
        too_dear: Model | None = None
        while tries or limited:
            try:
                if not tries:  # only now is a rate limit waited out, in that model's queue
                    model = limited.pop(0)
                    rank, attempt = self.models.index(model), 0
                    return await model.answer(self._addressed(request, rank), send)
                ready, rank, attempt = heapq.heappop(tries)
                if (wait := ready - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                model = self.models[rank]
                return await send(self._addressed(request, rank))
            except LimitReached as limit:
                if limit.ends_turn or not rank:
                    raise
                too_dear = too_dear or model
            except ModelError as error:
                if error.kind in ("filtered", "bad_request") and error.status != 404:
                    raise
                if error.retry_after and error.retry_after <= model.retry.max_hint:
                    self._paused_until[rank] = time.monotonic() + error.retry_after
                if attempt and model.retry.queues(error):
                    limited.append(model)
                elif attempt and (pause := model.retry.pause(error, attempt)) is not None:
                    heapq.heappush(tries, (time.monotonic() + pause, rank, attempt + 1))
                # An overflow is the one failure that the caller can mend.
                if not failure or failure.kind != "overflow" or error.kind == "overflow":
                    failure = error
                if tries or limited:
                    logger.warning("Falling back: %s", error)
        assert failure
        if too_dear and failure.kind != "overflow":  # now its refusal ends the turn
            return await too_dear.answer(request.replace(model=too_dear), send)
        raise failure

    def _addressed(self, request: Request, rank: int) -> Request:
        return request.replace(
            model=self.models[rank],
            optional=request.optional or rank > 0,
            alternatives=self.models[:rank] + self.models[rank + 1 :],
        )

    def check(self, messages: Sequence[Message]) -> None:
        """Refuse what any of the models cannot be sent, since any of them may have to answer.

        Args:
            messages: The new messages.

        Raises:
            InvalidInput: One of the models cannot be sent them.
        """
        for model in self.models:
            model.check(messages)

    async def aclose(self) -> None:
        """Close every model's connections."""
        for model in self.models:
            await model.aclose()
