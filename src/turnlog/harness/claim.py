"""One request's dealings with a budget's account: it reserves, renews and settles."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from turnlog import Request, StoreError
from turnlog.harness.capping import SAFE_REPLY, SHORTEST_REPLY
from turnlog.harness.ledger import Balance, Change, Ledger, Place, Reservation
from turnlog.harness.meter import Meter
from turnlog.harness.quote import Quote, exceeds

logger = logging.getLogger("turnlog")

SETTLE_TRIES = 60
USEFUL_REPLY = 1000  # tokens that are worth asking for, however long the last reply was

_POLL_SECONDS = 0.05  # while other requests hold what is left of a budget


class _InDoubt(Exception):
    """Only the bound on its input stands in a request's way, and that may yet be lowered."""


class Claim:
    """The money for one request.

    Args:
        dollars: The budget.
        refuse: Raises at this budget's limit. It ends the turn, unless told that it need not.

    Attributes:
        cap: The longest reply that it has the money for, if that has to be said.
        leaves_room: Guards may need money while it runs, so its reply gets half of what is free.
        is_awaited: It is a guard's, of a reply that is under way. So it makes do with a low cap
            rather than wait for that reply's money, and does not wait for those in line.
        over: Set once the request can cost no more.
    """

    cap: int | None = None
    is_held = leaves_room = is_awaited = False

    def __init__(
        self,
        ledger: Ledger,
        dollars: float,
        lease_seconds: float,
        request: Request,
        quote: Quote,
        refuse: Callable[[bool], NoReturn],
    ) -> None:
        self.ledger, self.dollars, self.request, self.quote = ledger, dollars, request, quote
        self.refuse, self.meter, self.over = refuse, Meter(quote), asyncio.Event()
        self._lease_seconds, self._renew_seconds = lease_seconds, lease_seconds / 3
        self._id = os.urandom(8).hex()

    async def try_to_reserve(self, *, may_wait: bool = True) -> bool:
        """Set aside the most that it can cost, or get in line if others may need that money.

        Raises:
            LimitReached: What has been spent leaves no room for it. If it may not wait, what is
                reserved counts as spent.
        """
        decide = partial(self._reserved, may_wait)
        try:
            change = await self.ledger.change(decide)
        except _InDoubt:
            await self.quote.measure()
            change = await self.ledger.change(decide)
        self.is_held = bool(change and change.reservation)
        return self.is_held

    async def reserve(self) -> None:
        """Wait until it has the money. Near the limit, requests thus go one at a time."""
        while not await self.try_to_reserve():
            await asyncio.sleep(_POLL_SECONDS)

    async def release(self) -> None:
        """Give back the money of a request that has not been sent."""
        self.is_held = False
        await self.ledger.change(partial(self._settled, 0.0))

    async def keep(self) -> None:
        """Renew its place or reservation until the request is over, and then settle it."""
        while not self.over.is_set():
            try:
                async with asyncio.timeout(self._renew_seconds):
                    await self.over.wait()
            except TimeoutError:
                with suppress(StoreError):
                    await self.ledger.change(self._renewed)
        cost = await self.meter.cost()
        try:
            for tries in range(1, SETTLE_TRIES + 1):
                with suppress(StoreError):
                    await self.ledger.change(partial(self._settled, cost))
                    cost = 0.0
                    return
                await asyncio.sleep(min(tries / 10, 1))
        finally:
            if cost:
                logger.error("A budget could not record that a request cost $%.6f.", cost)

    def _reserved(self, may_wait: bool, balance: Balance, now: float) -> Change | None:
        quote, left, others = self.quote, self.dollars - balance.total(now), balance.reserved(now)
        like_the_last = self._like_the_last(balance) if left < self.dollars else 0.0
        if not may_wait:
            left, others = left - others, 0.0
        if exceeds(like_the_last, left):
            self.refuse(self.request.optional)
        self._check_fits(left)
        if may_wait and not self.is_awaited:
            others += balance.wanted_before(self._id, now, at_most=left)
        free, wanted = left - others, max(like_the_last, self._wanted(left))
        if others and exceeds(wanted, free):
            return None if self._id in balance.line else self._in_line(wanted, now)
        if self.leaves_room:
            free = max((free + quote.most_input) / 2, like_the_last)
        self.cap = quote.cap_within(free)
        return self._leased(max(like_the_last, quote.most(quote.limit or self.cap)), now)

    def _like_the_last(self, balance: Balance) -> float:
        """What it costs if it goes as the latest request did. Its own limit bounds its reply."""
        quote = self.quote
        tokens = 0 if quote.limit else min(balance.reply_tokens, USEFUL_REPLY)
        return quote.usual_input + max(balance.overrun, tokens * quote.per_token)

    def _wanted(self, left: float) -> float:
        """The dollars that must be free for it to go beside other requests."""
        quote = self.quote
        if quote.limit or not self.is_awaited:
            return quote.most(quote.limit or quote.highest_cap)
        return max(quote.most(SHORTEST_REPLY), min(quote.most(SAFE_REPLY), left / 4))

    def _check_fits(self, dollars: float) -> None:
        """Refuse it unless these dollars are certain to pay for it."""
        quote, size = self.quote, self.quote.size
        shortest = quote.limit or SHORTEST_REPLY
        fits = not exceeds(quote.most(shortest), dollars)
        might_fit = not exceeds(quote.usual_input + shortest * quote.per_token, dollars)
        # A count is also worth its time if doubt would take over half of the room for the reply.
        half = min((dollars - quote.usual_input) / 2, quote.highest_cap * quote.per_token)
        is_cramped = not quote.limit and exceeds(quote.most_input + half, dollars)
        if might_fit and (is_cramped or not fits) and not size.is_measured:
            raise _InDoubt
        if fits:
            return
        if might_fit and (not size.is_exact or quote.billing.reasoning_tokens):
            logger.warning(
                "A budget refused a request that might have fitted the $%.6f left: %s could bill "
                "up to %d tokens of input, and %d of reply and reasoning.",
                *(dollars, quote.model.id, size.most, quote.most_output(shortest)),
            )
        self.refuse(self.request.optional)

    def _renewed(self, balance: Balance, now: float) -> Change | None:
        if place := balance.line.get(self._id):
            return self._in_line(place.wanted, now)
        mine = balance.reservations.get(self._id)
        return self._leased(mine.ceiling, now) if mine else None

    def _in_line(self, wanted: float, now: float) -> Change:
        return Change(self._id, place=Place(wanted, now + self._lease_seconds))

    def _leased(self, ceiling: float, now: float) -> Change:
        if_lost = self.meter.most(self._renew_seconds, self.cap)
        return Change(self._id, Reservation(if_lost, ceiling, now + self._lease_seconds))

    def _settled(self, cost: float, balance: Balance, now: float) -> Change | None:
        if self._id not in balance.reservations and self._id not in balance.line:
            return None  # it was refused at once, or an earlier try has landed
        meter, end = self.meter, balance.counts_until(now)
        return Change(self._id, None, cost, end, meter.overrun, meter.reply_tokens)
