"""A limit in dollars on what a session, a user or a label's sessions may spend."""

import asyncio
import logging
import math
import os
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from hashlib import blake2b

from turnlog import (
    Context,
    InvalidInput,
    InvalidSetup,
    Key,
    LimitReached,
    Message,
    Middleware,
    ModelError,
    Next,
    Reply,
    Request,
    StoreError,
    Usage,
)
from turnlog.harness.capping import (
    LONG_REPLY,
    LONGEST_REPLY,
    SHORTEST_REPLY,
    own_limit,
    send_capped,
)
from turnlog.harness.ledger import Balance, Change, Ledger, Reservation, counts_until
from turnlog.harness.tokens import message_tokens, preamble_tokens

logger = logging.getLogger("turnlog")

INPUT_MARGIN = 2  # the input is only estimated, and writing to a cache costs extra
SETTLE_WAIT_SECONDS = 1.5  # after this the reply goes on, and settling is left to finish alone
SETTLE_TRIES = 60

_POLL_SECONDS = 0.05  # while other requests hold what is left of a budget

# The claims of the requests that the running code is within, the outermost first.
_enclosing: ContextVar[tuple["_Claim", ...]] = ContextVar("enclosing", default=())


@dataclass(frozen=True)
class Budget(Middleware):
    """Ends a turn as `limit` rather than make a request that would pass the budget.

    It covers steps, side requests and sub-agents. Its account is in the agent's store, so it holds
    across processes, and agents with the same `per`, `window` and `name` share it. Near the limit,
    a request with no `max_tokens` is given one that the remaining dollars pay for.

    Args:
        dollars: The limit. Changing it keeps what has been spent.
        per: `"session"`, `"user"`, or the name of a label, each of whose values has the budget.
        window: Only what was spent in the last so many seconds counts. By default, all does.
        name: The `stop_reason` of a turn that it ends.
        lease_seconds: How long the reservation of a worker that has died stays.

    Raises:
        InvalidSetup: From `run`, if the model has no known price or the session lacks the label.
    """

    dollars: float
    per: str = "session"
    window: float | None = None
    _: KW_ONLY
    name: str = "dollar budget"
    lease_seconds: float = 15.0
    _tasks: set[asyncio.Task[None]] = field(
        default_factory=set, init=False, repr=False, compare=False
    )

    hold = None
    in_subagents = ("on_model_call",)
    innermost = ("on_model_call",)

    def __post_init__(self) -> None:
        if not (_is_number(self.dollars) and self.dollars >= 0):
            raise InvalidInput(f"dollars must be a number such as 2.5, not {self.dollars!r:.80}.")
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
        key, enclosing = await self._key(ctx), _enclosing.get()
        if ctx.replaying:  # an old turn is not to pay for what has been spent since
            key = key._replace(part=f"replayed_{key.part}")
        # Outer budgets may have claimed this very request, and have capped it.
        twins = [each for each in enclosing if each.request.messages is request.messages]
        limit = own_limit(twins[0].request if twins else request)
        claim = _Claim(self, ctx, Ledger.at(ctx.store, key), request, limit)
        if claim.is_free:
            return await next(request)
        around = [each for each in enclosing if each.ledger is claim.ledger]
        if twin := [each for each in around if each in twins]:
            await claim.share(twin[0])
            return await claim.send(next)
        self._tasks.add(task := asyncio.create_task(claim.keep()))
        task.add_done_callback(self._tasks.discard)
        token = _enclosing.set((*enclosing, claim))
        try:
            # A guard's request must not wait for the reply that waits for the guard.
            await claim.reserve(may_wait=not around)
            return await claim.send(next)
        finally:
            _enclosing.reset(token)
            claim.over.set()
            await asyncio.wait([task], timeout=SETTLE_WAIT_SECONDS)

    async def aclose(self) -> None:
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self._tasks.copy() if task.get_loop() is loop]:
            await asyncio.wait(tasks, timeout=SETTLE_WAIT_SECONDS)

    async def _key(self, ctx: Context) -> Key:
        part = "budget_" + _digest(self.name, self.per, float(self.window or 0))
        if self.per == "session":
            return Key(ctx.user, ctx.session, part)
        if self.per == "user":
            return await ctx.user_key(part)
        return Key("\0budget", _digest(self._label(ctx)), part)

    def _label(self, ctx: Context) -> str:
        if (value := ctx.labels.get(self.per)) is None:
            raise InvalidSetup(
                f"The budget is per {self.per!r}, and this session has no such label. "
                f"Pass labels={{{self.per!r}: ...}} to `run`, or `label` the session."
            )
        return value


class _Claim:
    """One request's dealings with a ledger: it reserves, renews and settles."""

    def __init__(
        self, budget: Budget, ctx: Context, ledger: Ledger, request: Request, limit: int | None
    ) -> None:
        self.ledger, self.request, self.over = ledger, request, asyncio.Event()
        self._budget, self._ctx, self._limit = budget, ctx, limit
        self._id, self._cost = os.urandom(8).hex(), 0.0
        self._excess: float | None = None
        self._cap: int | None = None
        size = 1 + preamble_tokens(request) + sum(map(message_tokens, request.messages))
        self._input, self._most_input = self._price(size, 0), self._price(size * INPUT_MARGIN, 0)
        self._expected = self._price(size, limit or SHORTEST_REPLY)
        output = self._price(size * INPUT_MARGIN, LONG_REPLY) - self._most_input
        self._per_token = output / LONG_REPLY
        self.is_free = not (self._most_input or output)

    async def reserve(self, *, may_wait: bool) -> None:
        """Set the money aside. Near the limit, requests wait and go one at a time."""
        while not await self.ledger.change(partial(self._reserved, may_wait=may_wait)):
            await asyncio.sleep(_POLL_SECONDS)

    async def share(self, twin: "_Claim") -> None:
        """Keep within this budget a request that another counts in the same account."""

        def decide(balance: Balance, now: float) -> None:
            self._reserved(balance, now, may_wait=False)

        self._id = twin._id
        await self.ledger.change(decide)

    async def send(self, next: Next[Request, Reply]) -> Reply:
        """Make the request. One that is cut off costs its input, and one uncounted an estimate."""
        self._cost, request, cap = self._input, self.request, self._cap
        try:
            reply = await (send_capped(request, cap, next) if cap else next(request))
        except ModelError as error:
            self._cost = request.model.cost(error.usage or Usage()) or 0.0
            raise
        if reply:
            if (cost := request.model.cost(reply.usage)) is None:
                cost = self._input + self._per_token * message_tokens(
                    Message("assistant", reply.content)
                )
            self._cost, self._excess = cost, max(cost - self._input, 0.0)
        is_binding = cap and cap < (request.settings.max_tokens or LONG_REPLY)
        if reply and reply.finish == "length" and is_binding:
            with suppress(LimitReached):  # the turn ends, with as much as was paid for
                self._ctx.limit(self._budget.name)
        return reply

    async def keep(self) -> None:
        """Renew the reservation until the request is over, and then settle it."""
        tries = 0
        while tries < SETTLE_TRIES:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._budget.lease_seconds / 3):
                    await self.over.wait()
            is_over = self.over.is_set()
            try:
                await self.ledger.change(self._settled if is_over else self._renewed)
                if is_over:
                    return
            except StoreError:
                tries += is_over
                await asyncio.sleep(min(tries / 10, 1))
        logger.error("The store was down, so the budget did not count $%.6f.", self._cost)

    def _reserved(self, balance: Balance, now: float, *, may_wait: bool) -> Change | None:
        """Its reservation, or `None` if it is to wait. Ends the turn if the money is gone."""
        spent = balance.total(now)
        others = [r for id, r in balance.reservations.items() if r.until > now and id != self._id]
        likely = self._budget.dollars - spent - sum(each.expected for each in others)
        certain = self._budget.dollars - spent - sum(each.ceiling for each in others)
        expected = max(self._expected, self._input + balance.excess if spent else 0)
        if expected > likely:
            self._ctx.limit(self._budget.name)
        if others and may_wait and max(expected, self._most(self._limit or LONG_REPLY)) > certain:
            return None
        self._cap = None if self._limit else self._cap_within(certain if may_wait else likely)
        ceiling = max(expected, self._most(self._limit or self._cap or LONGEST_REPLY))
        return Change(self._id, Reservation(expected, ceiling, self._lease_end(now)))

    def _most(self, output_tokens: int) -> float:
        """What the request can cost, with a reply of this length."""
        return self._most_input + output_tokens * self._per_token

    def _cap_within(self, dollars: float) -> int | None:
        """The longest reply that these dollars pay for, or `None` if they pay for any."""
        if not self._per_token or self._most(LONGEST_REPLY) <= dollars:
            return None
        # The margin on the input takes no more than half of what is left for the reply.
        left = max(dollars - self._most_input, (dollars - self._input) / 2)
        return min(max(int(left / self._per_token), SHORTEST_REPLY), LONG_REPLY)

    def _renewed(self, balance: Balance, now: float) -> Change | None:
        mine = balance.reservations.get(self._id)
        return Change(self._id, mine._replace(until=self._lease_end(now))) if mine else None

    def _settled(self, balance: Balance, now: float) -> Change | None:
        if self._id not in balance.reservations:  # it was refused, or an earlier try has landed
            return None
        return Change(
            self._id, None, self._cost, counts_until(now, self._budget.window), self._excess
        )

    def _lease_end(self, now: float) -> float:
        return now + self._budget.lease_seconds

    def _price(self, input_tokens: int, output_tokens: int) -> float:
        model = self.request.model
        if (cost := model.cost(Usage(input_tokens, output_tokens))) is None:
            raise InvalidSetup(
                f"A budget cannot count {model.id}, which has no known price. Give it one, in "
                "dollars for a million tokens: model.price = turnlog.Price(input=..., output=...)."
            )
        return cost


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _digest(*values: object) -> str:
    return blake2b(ascii(values).encode(), digest_size=8).hexdigest()
