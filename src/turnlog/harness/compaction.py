"""Compaction: when the model's view outgrows its budget, a summary stands for the older part."""

import logging
from dataclasses import dataclass

from turnlog import (
    Context,
    InvalidInput,
    LimitReached,
    Middleware,
    Model,
    ModelError,
    Next,
    Reply,
    Request,
    Settings,
)
from turnlog.harness.paging import reader
from turnlog.harness.summary import INSTRUCTIONS, summarise
from turnlog.harness.tokens import preamble_tokens
from turnlog.harness.view import QUOTE, Cut, View

logger = logging.getLogger("turnlog.harness")

KEPT = 0.25  # the share of the room for messages that the latest ones keep
MIN_RESULT_TOKENS = 200
MIN_PIECE_TOKENS = 8000
MIN_REPLIES = 4  # between two summaries, when the budget cannot be met
MAX_PAUSE = 32


@dataclass
class _Scratch:
    """Kept for each cached session. After a failed summary, `pause` steps go by without one."""

    view: View
    failures: int = 0
    pause: int = 0

    def fail(self, ctx: Context, why: object) -> None:
        logger.warning("The summary for session %r failed: %s", ctx.session, why)
        self.pause = min(2**self.failures - 1, MAX_PAUSE)
        self.failures += 1


class Compaction(Middleware):
    """Keeps requests within a token budget. It changes what the model sees, and never `history`.

    Args:
        max_tokens: The budget for one request: instructions, tools and messages.
        max_result_tokens: How much is shown of one step's tool results; by default a quarter of the
            budget. The model reads the rest with the tool `read_result`.
        model: The `Model` that writes summaries. By default the one that the request is for.
        instructions: What that model is told.

    Raises:
        InvalidInput: A budget is not a whole number above 0, or `model` is not a `Model`.
    """

    # So it finds the model that any other middleware has chosen, and none answers for a summary.
    innermost = ("on_reasoning",)

    def __init__(
        self,
        max_tokens: int = 100_000,
        *,
        max_result_tokens: int | None = None,
        model: Model | None = None,
        instructions: str = INSTRUCTIONS,
    ) -> None:
        optional = {} if max_result_tokens is None else {"max_result_tokens": max_result_tokens}
        for name, value in {"max_tokens": max_tokens, **optional}.items():
            if not (type(value) is int and value > 0):
                raise InvalidInput(f"{name} must be a whole number above 0, not {value!r}.")
        if model is not None and not isinstance(model, Model):
            raise InvalidInput(f"model is a Model. Pass turnlog.models.resolve({model!r}).")
        self.max_tokens, self.model, self.instructions = max_tokens, model, instructions
        self.max_result_tokens = max(max_result_tokens or max_tokens // 4, MIN_RESULT_TOKENS)
        self.tools = [reader(self.max_result_tokens)]

    async def on_reasoning(
        self, ctx: Context, request: Request, next: Next[Request, Reply]
    ) -> Reply:
        if request.purpose != "step":
            return await next(request)
        if self not in request.memo:
            request.memo[self] = _Scratch(View(self.max_result_tokens))
        scratch: _Scratch = request.memo[self]
        view = scratch.view
        view.catch_up(request.messages)
        if scratch.pause:
            scratch.pause -= 1
        elif cut := self._due(ctx, request, view):
            await self._try_to_compact(ctx, request, cut, scratch)
        for share in (KEPT, 0):  # what is kept after a first overflow, and after a second
            try:
                return await next(request.replace(messages=view.shown.copy()))
            except ModelError as error:
                if error.kind != "overflow":
                    raise
                cut = view.cut(ctx.messages, view.size * share) or view.cut(ctx.messages, 0)
                if not cut:
                    raise
                if failure := await self._compact(ctx, request, cut, scratch):
                    # As an overflow, it would have the user's message left out of later requests.
                    why = f"{error.message} A summary to make room failed: {failure.message}"
                    raise ModelError(why, failure.kind, status=failure.status) from failure
        return await next(request.replace(messages=view.shown.copy()))

    async def aclose(self) -> None:
        if self.model:
            await self.model.aclose()

    def _due(self, ctx: Context, request: Request, view: View) -> Cut | None:
        """The cut to make now, if the request is over budget and a summary is worth its cost."""
        preamble = preamble_tokens(request)
        estimate = preamble + view.size
        size = max(estimate, ctx.context_tokens + view.uncounted)
        if size <= self.max_tokens:
            return None
        budget = self.max_tokens * estimate / size  # in the units of the estimate
        stored = ctx.messages
        cut = view.cut(stored, max((budget - preamble) * KEPT, 1))
        if cut is None or estimate - cut.freed <= budget * (1 - KEPT):
            return cut
        is_first = bool(stored[0].id)
        is_time = cut.replies >= (1 if is_first else MIN_REPLIES)
        return cut if is_time and cut.freed >= estimate * KEPT else None

    async def _try_to_compact(
        self, ctx: Context, request: Request, cut: Cut, scratch: _Scratch
    ) -> None:
        """The old view has not overflowed, so the turn can do without a dear summary."""
        try:
            await self._compact(ctx, request.replace(optional=True), cut, scratch)
        except LimitReached as limit:
            if limit.ends_turn:
                raise
            scratch.fail(ctx, f"{limit.reason!r} has no room for it.")

    async def _compact(
        self, ctx: Context, request: Request, cut: Cut, scratch: _Scratch
    ) -> ModelError | None:
        """Put a summary in place. If none can be had, nothing changes, and the cause is given."""
        view = scratch.view
        request = request.replace(system=self.instructions, messages=view.shown[: cut.at])
        if self.model:
            request = request.replace(model=self.model, settings=Settings())
        try:
            summary = await summarise(ctx, request, max(self.max_tokens, MIN_PIECE_TOKENS))
        except ModelError as error:
            scratch.fail(ctx, error)
            return error
        kept, ids = view.source[cut.at :], [message.id for message in ctx.messages]
        upto = ids.index(kept[0].id) if kept else len(ids)
        ctx.compact(summary.replace(QUOTE, "\n") + cut.quote, upto)
        view.catch_up([ctx.messages[0], *kept])
        scratch.failures = scratch.pause = 0
        return None
