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


class Claim:
    """The money for one request.

    Args:
        dollars: The budget.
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
        limit: int | None,
        refuse: Callable[[], NoReturn],
    ) -> None:
        self.ledger, self.dollars, self.request = ledger, dollars, request
        self.over = asyncio.Event()
        self._lease_seconds, self._limit, self._refuse = lease_seconds, limit, refuse
        self._id, self._cost, self._size = os.urandom(8).hex(), 0.0, InputSize(request)
        self._excess: float | None = None
        self._usual_input = self._price(Usage(self._size.usual))
        self._most_input = self._dearest(most := self._size.most)
        output = self._price(Usage(most, LONG_REPLY)) - self._price(Usage(most))
        self._per_token = output / LONG_REPLY
        self.is_free = not (self._most_input or output)

    # Reserving

    async def try_to_reserve(self, *, minds_others: bool = True) -> bool:
        """Set aside the most that it can cost, unless other requests may need that money.

        Raises:
            LimitReached: What has been spent leaves no room for it.
        """
        self.is_held = await self.ledger.change(partial(self._reserved, minds_others))
        return self.is_held

    async def reserve(self) -> None:
        """Wait until it has the money. Near the limit, requests thus go one at a time."""
        while not await self.try_to_reserve():
            await asyncio.sleep(_POLL_SECONDS)

    async def release(self) -> None:
        """Give back the money of a request that has not been sent."""
        self.is_held = False
        await self.ledger.change(self._settled)

    def _reserved(self, minds_others: bool, balance: Balance, now: float) -> Change | None:
        left = self.dollars - balance.total(now)
        like_the_last = self._usual_input + balance.excess if left < self.dollars else 0.0
        if _exceeds(like_the_last, left) or not self._fits(left):
            self._refuse()
        others = balance.reserved(now) if minds_others else 0.0
        wanted = max(like_the_last, self._most(self._limit or LONG_REPLY))
        if others and _exceeds(wanted, left - others):
            return None
        self.cap = None if self._limit else self._cap_within(left - others)
        ceiling = max(like_the_last, self._most(self._limit or self.cap or LONGEST_REPLY))
        return Change(self._id, Reservation(self._usual_input, ceiling, now + self._lease_seconds))

    def _fits(self, dollars: float) -> bool:
        """Whether these dollars pay for it: for certain, or else by a cautious estimate."""
        for_input = dollars - (self._limit or SHORTEST_REPLY) * self._per_token
        return not (_exceeds(self._most_input, for_input) and _exceeds(self._likely(), for_input))

    def _cap_within(self, dollars: float) -> int | None:
        """The longest reply that these dollars pay for, or `None` if they pay for any."""
        if not self._per_token or self._most(LONGEST_REPLY) <= dollars:
            return None
        left = dollars - self._most_input
        if left < self._most_input:  # doubt about the input takes no more than half of the rest
            left = max(left, (dollars - self._likely()) / 2)
        return min(max(int(left / self._per_token), SHORTEST_REPLY), LONG_REPLY)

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
        self._size.remember(reply.usage.input_tokens)
        self._count(reply)
        return reply

    def _count(self, reply: Reply) -> None:
        if (cost := self.request.model.cost(reply.usage)) is None:
            cost = self._estimate(message_tokens(Message("assistant", reply.content)))
        self._cost += cost
        self._excess = None if self._size.has_media else max(cost - self._usual_input, 0.0)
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

    def _most(self, output_tokens: int) -> float:
        """What the request can cost, with a reply of this length."""
        return self._most_input + output_tokens * self._per_token

    def _estimate(self, output_tokens: int) -> float:
        return self._usual_input + output_tokens * self._per_token

    def _likely(self) -> float:
        return self._dearest(self._size.likely)

    def _dearest(self, size: int) -> float:
        """What so much input can cost. Writing it to a cache may cost extra."""
        return max(self._price(Usage(size)), self._price(Usage(size, cache_write_tokens=size)))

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
