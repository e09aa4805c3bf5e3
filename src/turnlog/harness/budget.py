"""A limit in dollars on what a session, a user or a label's sessions may spend."""

import asyncio
import logging
import math
import os
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from hashlib import blake2b

from turnlog import (
    Context,
    InvalidInput,
    InvalidSetup,
    Key,
    Middleware,
    ModelError,
    Next,
    Reply,
    Request,
    StoreError,
    Usage,
)
from turnlog.harness.ledger import Balance, Change, Ledger, Reservation, counts_until
from turnlog.harness.tokens import message_tokens, preamble_tokens

logger = logging.getLogger("turnlog")

LONG_REPLY_TOKENS = 32_000  # reserved for a request that sets no `max_tokens`
INPUT_MARGIN = 2  # the input is only estimated, and writing to a cache costs extra
SETTLE_WAIT_SECONDS = 1.5  # after this the reply goes on, and settling is left to finish alone
SETTLE_TRIES = 60

_POLL_SECONDS = 0.05  # while other requests hold what is left of a budget

# The requests that the running code is within, each with the key of its ledger.
_enclosing: ContextVar[tuple[tuple[Key, Request], ...]] = ContextVar("enclosing", default=())


@dataclass(frozen=True)
class Budget(Middleware):
    """Ends a turn as `limit` rather than make a request that would pass the budget.

    It covers steps, side requests and sub-agents. Its account is in the agent's store, so it holds
    across processes, and agents with the same `per`, `window` and `name` share it.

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
        claim = _Claim(self, Ledger.at(ctx.store, key), request)
        if claim.is_free:
            return await next(request)
        around = [each for where, each in enclosing if where == key]
        if any(each.messages is request.messages for each in around):
            await claim.check(ctx)  # another budget counts this request in the same account
            return await next(request)
        self._tasks.add(task := asyncio.create_task(claim.keep()))
        task.add_done_callback(self._tasks.discard)
        token = _enclosing.set((*enclosing, (key, request)))
        try:
            # A guard's request must not wait for the reply that waits for the guard.
            await claim.reserve(ctx, may_wait=not around)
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

    def __init__(self, budget: Budget, ledger: Ledger, request: Request) -> None:
        self.over = asyncio.Event()
        self._budget, self._ledger, self._request = budget, ledger, request
        self._id, self._cost = os.urandom(8).hex(), 0.0
        self._excess: float | None = None
        size = 1 + preamble_tokens(request) + sum(map(message_tokens, request.messages))
        defaults = getattr(request.model, "settings", None)
        limit = request.settings.max_tokens or getattr(defaults, "max_tokens", None)
        self._input = self._price(size, 0)
        self._expected = self._price(size, limit or 0)
        self._ceiling = self._price(size * INPUT_MARGIN, limit or LONG_REPLY_TOKENS)
        self.is_free = not self._ceiling

    async def reserve(self, ctx: Context, *, may_wait: bool) -> None:
        """Set the money aside. Near the limit, requests wait and go one at a time."""

        def decide(balance: Balance, now: float) -> Change | None:
            spent, limit = balance.total(now), self._budget.dollars
            others = [each for each in balance.reservations.values() if each.until > now]
            expected = max(self._expected, self._input + balance.excess if spent else 0)
            if spent + sum(each.expected for each in others) + expected > limit:
                ctx.limit(self._budget.name)
            mine = Reservation(expected, max(expected, self._ceiling), self._lease_end(now))
            if others and may_wait and spent + sum(e.ceiling for e in (*others, mine)) > limit:
                return None
            return Change(self._id, mine)

        while not await self._ledger.change(decide):
            await asyncio.sleep(_POLL_SECONDS)

    async def check(self, ctx: Context) -> None:
        """Stop unless the account, with this request already reserved, is within the budget."""

        def decide(balance: Balance, now: float) -> None:
            live = (each for each in balance.reservations.values() if each.until > now)
            if balance.total(now) + sum(each.expected for each in live) > self._budget.dollars:
                ctx.limit(self._budget.name)

        await self._ledger.change(decide)

    async def send(self, next: Next[Request, Reply]) -> Reply:
        """Make the request. One that is cut off, or comes uncounted, costs its input."""
        self._cost = self._input
        try:
            reply = await next(self._request)
        except ModelError as error:
            self._cost = self._request.model.cost(error.usage or Usage()) or 0.0
            raise
        if reply and (cost := self._request.model.cost(reply.usage)) is not None:
            self._cost, self._excess = cost, max(cost - self._input, 0.0)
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
                await self._ledger.change(self._settled if is_over else self._renewed)
                if is_over:
                    return
            except StoreError:
                tries += is_over
                await asyncio.sleep(min(tries / 10, 1))
        logger.error("The store was down, so the budget did not count $%.6f.", self._cost)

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
        model = self._request.model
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
