"""A limit in dollars on what a session, a user or a label's sessions may spend."""

import asyncio
import math
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from hashlib import blake2b
from typing import Any, NoReturn, cast

from turnlog import (
    Context,
    InvalidInput,
    InvalidSetup,
    Key,
    LimitReached,
    Middleware,
    Model,
    Next,
    Reply,
    Request,
)
from turnlog.harness.bounds import InputSize
from turnlog.harness.capping import send_capped, with_reasoning_limit
from turnlog.harness.claim import Claim
from turnlog.harness.ledger import Ledger
from turnlog.harness.quote import Quote

SETTLE_WAIT_SECONDS = 1.5  # after this the reply goes on, and settling is left to finish alone
STOP_WAIT_SECONDS = 0.1  # the same after a cancel, which is not to wait for the provider's count

# The claims of the requests that the running code is within, the outermost first.
_enclosing: ContextVar[tuple[Claim, ...]] = ContextVar("enclosing", default=())


@dataclass(frozen=True)
class Budget(Middleware):
    """Ends a turn as `limit` rather than make a request that would pass the budget.

    It covers steps, side requests and sub-agents. Its account is in the agent's store, so it holds
    across processes, and agents with the same `per`, `window` and `name` share it. Near the limit,
    a request with no `max_tokens` is given one that the remaining dollars pay for.

    Args:
        dollars: The limit. Changing it keeps what has been spent.
        per: `"session"`, `"user"`, or the name of a label, each of whose values has the budget.
            Each scope has its own for a user, and for a label that is not one of the scope's.
        window: Only what was spent in the last so many seconds counts. By default, all does.
        name: The `stop_reason` of a turn that it ends.
        tool_fees: The most, in dollars, that a provider's own tools, such as web search, add to one
            request. Each request that offers them is charged it.
        lease_seconds: How long the reservation of a worker that has died stays.

    Raises:
        InvalidSetup: From `run`, if the model or a backup has no known price, the session lacks the
            label, or a request offers a provider's own tools and there are no `tool_fees`.
    """

    dollars: float
    per: str = "session"
    window: float | None = None
    _: KW_ONLY
    name: str = "dollar budget"
    tool_fees: float | None = None
    lease_seconds: float = 15.0
    _tasks: set[asyncio.Task[None]] = field(
        default_factory=set, init=False, repr=False, compare=False
    )

    hold = None
    in_subagents = ("on_model_call",)
    innermost = ("on_model_call",)

    def __post_init__(self) -> None:
        for option in ("dollars",) if self.tool_fees is None else ("dollars", "tool_fees"):
            if not (_is_number(value := getattr(self, option)) and value >= 0):
                raise InvalidInput(f"{option} must be a number such as 2.5, not {value!r:.80}.")
        for option in ("lease_seconds",) if self.window is None else ("lease_seconds", "window"):
            if not (_is_number(value := getattr(self, option)) and value > 0):
                raise InvalidInput(
                    f"{option} must be a number of seconds above 0, not {value!r:.80}."
                )
        for option in "per", "name":
            if not (isinstance(value := getattr(self, option), str) and value):
                raise InvalidInput(f"{option} must be text, not {value!r:.80}.")

    def check_session(self, ctx: Context) -> None:
        if self.per not in ("session", "user"):
            self._label(ctx)

    async def on_model_call(
        self, ctx: Context, request: Request, next: Next[Request, Reply]
    ) -> Reply | None:
        enclosing = _enclosing.get()
        unsent = [each for each in enclosing if not each.meter.is_running]
        # Outer budgets may have claimed this very request, and have capped it.
        twins = [each for each in unsent if each.request.messages is request.messages]
        claim = await self._claim(ctx, request, twins)
        claim.leaves_room = request.purpose == "step" and ctx.guards_stream
        claim.is_awaited = any(e.meter.is_running and not e.over.is_set() for e in enclosing)
        same = [each for each in twins if each.is_held and each.ledger is claim.ledger]
        if not claim.quote.most(None) or (same and same[0].dollars <= self.dollars):
            return await next(request)
        if same:  # one account counts it once, within the lower limit
            await same[0].release()
        self._tasks.add(task := asyncio.create_task(claim.keep()))
        task.add_done_callback(self._tasks.discard)
        token, patience = _enclosing.set((*enclosing, claim)), SETTLE_WAIT_SECONDS
        try:
            # A middleware that asks a model before it calls `next` must not wait for itself.
            if not await claim.try_to_reserve(may_wait=unsent == twins):
                await _wait_in_order(claim, twins)
            caps = (each.cap for each in (*twins, claim) if each.cap)
            metered = request.replace(model=cast(Model, _Metered(self, ctx, claim)))
            return await _send(claim, metered, min(caps, default=None), next)
        except asyncio.CancelledError:
            patience = STOP_WAIT_SECONDS
            raise
        finally:
            _enclosing.reset(token)
            claim.over.set()
            await asyncio.wait([task], timeout=patience)

    async def aclose(self) -> None:
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self._tasks.copy() if task.get_loop() is loop]:
            await asyncio.wait(tasks, timeout=SETTLE_WAIT_SECONDS)

    async def _claim(self, ctx: Context, request: Request, twins: list[Claim]) -> Claim:
        key = await self._key(ctx)
        if ctx.replaying:  # an old turn is not to pay for what has been spent since
            key = key._replace(part=f"replayed_{key.part}")
        request = request.replace(settings=twins[0].request.settings) if twins else request
        size = InputSize(ctx, request)
        if twins and twins[-1].quote.size.is_like(size):  # so that it is counted only once
            size = twins[-1].quote.size
        ledger = Ledger.at(ctx.store, key, self.window)
        quote, refuse = Quote(request, size, self.tool_fees), partial(self._refuse, ctx)
        for model in request.alternatives:  # so that a lack of a price shows before an outage does
            empty = Request(model, "", [], settings=request.settings)
            Quote(empty, InputSize(ctx, empty), self.tool_fees)
        return Claim(ledger, self.dollars, self.lease_seconds, request, quote, refuse)

    def _refuse(self, ctx: Context, is_optional: bool) -> NoReturn:
        if is_optional:
            raise LimitReached(self.name, ends_turn=False)
        ctx.limit(self.name, owner=self)

    async def _key(self, ctx: Context) -> Key:
        part = "budget_" + _digest(self.name, self.per, float(self.window or 0))
        if self.per == "session":
            return Key(ctx.user, ctx.session, part)
        if self.per == "user":
            return await ctx.user_key(part)
        tenant = () if self.per in ctx.tenant else sorted(ctx.tenant.items())
        return Key("\0budget", _digest(self._label(ctx), *tenant), part)

    def _label(self, ctx: Context) -> str:
        if (value := ctx.labels.get(self.per)) is None:
            raise InvalidSetup(
                f"The budget is per {self.per!r}, and this session has no such label. "
                f"Pass labels={{{self.per!r}: ...}} to `run`, or `label` the session."
            )
        return value


class _Metered:
    """A claim's model. It ends the claim before the guards, which may need money, see the reply."""

    def __init__(self, budget: Budget, ctx: Context, claim: Claim) -> None:
        self._budget, self._ctx, self._claim = budget, ctx, claim

    def __getattr__(self, name: str) -> Any:
        return getattr(self._claim.request.model, name)

    async def generate(self, request: Request, deltas: Any) -> Any:
        claim = self._claim
        request = request.replace(model=claim.request.model)
        if claim.is_held and claim.meter.is_running:  # a middleware within the budget asks again
            return await self._budget.on_model_call(
                self._ctx, request, lambda again: again.model.generate(again, deltas)
            )
        try:
            return await claim.meter.generate(request, deltas)
        finally:
            if claim.meter.is_running:
                claim.over.set()


async def _send(
    claim: Claim, request: Request, cap: int | None, next: Next[Request, Reply]
) -> Reply:
    """Make the request, with this limit on its reply."""

    async def send(request: Request) -> Reply:
        return await next(with_reasoning_limit(request, claim.quote.billing.reasoning_field))

    reply = await (send_capped(request, cap, send) if cap else send(request))
    if reply and not claim.meter.is_running and (reply.model or reply.usage.total_tokens):
        claim.meter.count(reply)  # a middleware has chosen another model
    otherwise = request.settings.max_tokens or claim.quote.highest_cap
    is_binding = cap and cap == claim.cap and cap < otherwise
    if reply and reply.finish == "length" and is_binding:
        with suppress(LimitReached):  # the turn ends, with as much as was paid for
            claim.refuse(False)
    return reply


async def _wait_in_order(claim: Claim, twins: list[Claim]) -> None:
    """Wait for the money. All requests take their accounts in one order, so none deadlock."""
    later = [each for each in twins if each.is_held and each.ledger.key > claim.ledger.key]
    for each in later:
        await each.release()
    for each in claim, *sorted(later, key=lambda each: each.ledger.key):
        await each.reserve()


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _digest(*values: object) -> str:
    return blake2b(ascii(values).encode(), digest_size=8).hexdigest()
