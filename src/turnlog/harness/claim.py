"""One request's dealings with a budget's account: it reserves, renews and settles."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, cast

from turnlog import (
    InvalidSetup,
    LimitReached,
    Message,
    Model,
    ModelError,
    Next,
    Reply,
    Request,
    StoreError,
    Usage,
)
from turnlog.harness.bounds import InputSize
from turnlog.harness.capping import LONG_REPLY, LONGEST_REPLY, SHORTEST_REPLY, send_capped
from turnlog.harness.ledger import Balance, Change, Ledger, Reservation
from turnlog.harness.tokens import message_tokens, tokens

logger = logging.getLogger("turnlog")

SETTLE_TRIES = 60

_POLL_SECONDS = 0.05  # while other requests hold what is left of a budget


class _InDoubt(Exception):
    """Only the bound on its input stands in a request's way, and that may yet be lowered."""


class Claim:
    """The money for one request.

    Args:
        dollars: The budget.
        size: That of its input.
        limit: The `max_tokens` that the request had before any budget gave it one.
        refuse: Ends the turn at this budget's limit.

    Attributes:
        cap: The longest reply that it has the money for, if that has to be said.
        over: Set once its cost is known.
    """

    cap: int | None = None
    is_held = is_sent = False

    def __init__(
        self,
        ledger: Ledger,
        dollars: float,
        lease_seconds: float,
        request: Request,
        size: InputSize,
        limit: int | None,
        refuse: Callable[[], NoReturn],
    ) -> None:
        self.ledger, self.dollars, self.request, self.size = ledger, dollars, request, size
        self.over = asyncio.Event()
        self._lease_seconds, self._limit, self._refuse = lease_seconds, limit, refuse
        self._id, self._cost = os.urandom(8).hex(), 0.0
        self._excess: float | None = None
        self._set_prices()
        self.is_free = not (self._most_input or self._per_token)

    # Reserving

    async def try_to_reserve(self, *, may_wait: bool = True) -> bool:
        """Set aside the most that it can cost, unless other requests may need that money.

        Raises:
            LimitReached: What has been spent leaves no room for it. If it may not wait, what is
                reserved counts as spent.
        """
        decide = partial(self._reserved, may_wait)
        try:
            self.is_held = await self.ledger.change(decide)
        except _InDoubt:
            await self.size.measure()
            self._set_prices()
            self.is_held = await self.ledger.change(decide)
        return self.is_held

    async def reserve(self) -> None:
        """Wait until it has the money. Near the limit, requests thus go one at a time."""
        while not await self.try_to_reserve():
            await asyncio.sleep(_POLL_SECONDS)

    async def release(self) -> None:
        """Give back the money of a request that has not been sent."""
        self.is_held = False
        await self.ledger.change(self._settled)

    def _reserved(self, may_wait: bool, balance: Balance, now: float) -> Change | None:
        left, others = self.dollars - balance.total(now), balance.reserved(now)
        like_the_last = self._usual_input + balance.excess if left < self.dollars else 0.0
        if not may_wait:
            left, others = left - others, 0.0
        if _exceeds(like_the_last, left):
            self._refuse()
        self._check_fits(left)
        wanted = max(like_the_last, self._most(self._limit or LONG_REPLY))
        if others and _exceeds(wanted, left - others):
            return None
        self.cap = None if self._limit else self._cap_within(left - others)
        ceiling = max(like_the_last, self._most(self._limit or self.cap or LONGEST_REPLY))
        return Change(self._id, Reservation(self._estimate(0), ceiling, now + self._lease_seconds))

    def _check_fits(self, dollars: float) -> None:
        """Refuse it unless these dollars are certain to pay for it."""
        shortest = self._limit or SHORTEST_REPLY
        fits = not _exceeds(self._most(shortest), dollars)
        might_fit = not _exceeds(self._usual_input + shortest * self._per_token, dollars)
        # A count is also worth its time if doubt would take over half of the room for the reply.
        half = min((dollars - self._usual_input) / 2, LONG_REPLY * self._per_token)
        is_cramped = not self._limit and _exceeds(self._most_input + half, dollars)
        if might_fit and (is_cramped or not fits) and not self.size.is_measured:
            raise _InDoubt
        if fits:
            return
        if might_fit and not self.size.is_exact:
            logger.warning(
                "A budget refused a request that might have fitted the $%.6f left: %s gave no "
                "count of all its input, which could be up to %d tokens.",
                *(dollars, self.request.model.id, self.size.most),
            )
        self._refuse()

    def _cap_within(self, dollars: float) -> int | None:
        """The longest reply that these dollars pay for, or `None` if they pay for any."""
        if not self._per_token or self._most(LONGEST_REPLY) <= dollars:
            return None
        longest = int((dollars - self._most_input) / self._per_token)
        return min(max(longest, SHORTEST_REPLY), LONG_REPLY)

    # Sending

    async def send(self, cap: int | None, next: Next[Request, Reply]) -> Reply:
        """Make the request, with this limit on its reply."""
        request = self.request.replace(model=cast(Model, _Watched(self)))
        reply = await (send_capped(request, cap, next) if cap else next(request))
        if reply and not self.is_sent:  # a middleware has answered, or chosen another model
            self._count(reply)
        is_binding = self.cap and self.cap < (request.settings.max_tokens or LONG_REPLY)
        if reply and reply.finish == "length" and is_binding and self.cap == cap:
            with suppress(LimitReached):  # the turn ends, with as much as was paid for
                self._refuse()
        return reply

    async def generate(self, request: Request, deltas: Any) -> Reply:
        """Ask the model. A request that is cut off costs its input and what it had streamed."""
        self.is_sent, model, heard = True, self.request.model, _Heard(deltas)
        try:
            reply = await model.generate(request.replace(model=model), cast(Any, heard))
        except BaseException as error:
            cost = model.cost(getattr(error, "usage", None) or Usage()) or 0.0
            if heard.pieces or not isinstance(error, ModelError):
                cost = max(cost, self._estimate(tokens("".join(heard.pieces))))
            self._cost += cost
            raise
        self.size.remember(reply.usage.input_tokens)
        self._count(reply)
        return reply

    def _count(self, reply: Reply) -> None:
        if (cost := self.request.model.cost(reply.usage)) is None:
            cost = self._estimate(message_tokens(Message("assistant", reply.content)))
        self._cost += cost
        self._excess = None if self.size.has_media else max(cost - self._usual_input, 0.0)
        self.over.set()

    # Settling

    async def keep(self) -> None:
        """Renew the reservation until the request is over, and then settle it."""
        tries = 0
        try:
            while tries < SETTLE_TRIES:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._lease_seconds / 3):
                        await self.over.wait()
                is_over = self.over.is_set()
                try:
                    await self.ledger.change(self._settled if is_over else self._renewed)
                    if is_over:
                        self._cost = 0.0
                        return
                except StoreError:
                    tries += is_over
                    await asyncio.sleep(min(tries / 10, 1))
        finally:
            if self._cost:
                logger.error("A budget counts only the input of a request of $%.6f.", self._cost)

    def _renewed(self, balance: Balance, now: float) -> Change | None:
        mine = balance.reservations.get(self._id)
        return Change(self._id, mine._replace(until=now + self._lease_seconds)) if mine else None

    def _settled(self, balance: Balance, now: float) -> Change | None:
        if self._id not in balance.reservations:  # it was refused, or an earlier try has landed
            return None
        return Change(self._id, None, self._cost, balance.counts_until(now), self._excess)

    # Prices

    def _set_prices(self) -> None:
        size, most = self.size, self.size.most
        self._usual_input, plain = self._price(Usage(size.usual)), self._price(Usage(most))
        self._most_input = max(plain, self._price(Usage(most, cache_write_tokens=most)))
        self._per_token = (self._price(Usage(most, LONG_REPLY)) - plain) / LONG_REPLY

    def _most(self, output_tokens: int) -> float:
        """What the request can cost, with a reply of this length."""
        return self._most_input + output_tokens * self._per_token

    def _estimate(self, output_tokens: int) -> float:
        """What it is taken to have cost, if its provider never says."""
        size = self.size
        paid = self._price(Usage(size.counted)) if size.counted > size.usual else self._usual_input
        return paid + output_tokens * self._per_token

    def _price(self, usage: Usage) -> float:
        model = self.request.model
        if (cost := model.cost(usage)) is None:
            raise InvalidSetup(
                f"A budget cannot count {model.id}, which has no known price. Give it one, in "
                "dollars for a million tokens: model.price = turnlog.Price(input=..., output=...)."
            )
        return cost


class _Watched:
    """The claim's model. The claim hears of a reply before the guards, which may need money too."""

    def __init__(self, claim: Claim) -> None:
        self._model, self.generate = claim.request.model, claim.generate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _Heard:
    """Passes a reply's pieces on, and keeps them."""

    def __init__(self, deltas: Any) -> None:
        self._deltas, self.call = deltas, deltas.call
        self.pieces: list[str] = []

    def text(self, piece: str) -> None:
        self.pieces.append(piece)
        self._deltas.text(piece)

    def thinking(self, piece: str) -> None:
        self.pieces.append(piece)
        self._deltas.thinking(piece)

    def args(self, call_id: str, piece: str) -> None:
        self.pieces.append(piece)
        self._deltas.args(call_id, piece)


def _exceeds(cost: float, dollars: float) -> bool:
    return cost > dollars + 1e-12  # three dimes are not more than thirty cents
