"""Requests that are made at the same time share a round trip, and so a sync of the disk."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from turnlog.errors import Conflict
from turnlog.stores.pool import C, Pool, in_doubt

Q = TypeVar("Q")
T = TypeVar("T")

MAX_REQUESTS = 16
MAX_REQUEST_BYTES = 2**15  # a larger one goes alone, and holds up no other
SETTLE_SECONDS = 1.0
LINGER_PASSES, LINGER_SECONDS = 8, 0.002


@dataclass(slots=True)
class _Trip(Generic[Q]):
    """The requests of one round trip, by the futures of their replies."""

    requests: dict[asyncio.Future[Any], Q] = field(default_factory=dict)
    task: asyncio.Task[None] = field(init=False)
    attempts: int = 0


class Batcher(Generic[C, Q]):
    """Gathers requests until a connection is free for them.

    Args:
        send: Makes one request.
        send_many: Makes several, and gives their replies in order. An error takes the place of
            the reply to a request that had no effect, which is then made alone.
    """

    def __init__(
        self,
        pool: Pool[C],
        send: Callable[[C, Q], Awaitable[Any]],
        send_many: Callable[[C, list[Q]], Awaitable[Sequence[Any]]],
    ) -> None:
        self.pool, self._send, self._send_many = pool, send, send_many
        self._boarding: _Trip[Q] | None = None
        self._is_crowded = False  # whether the latest trip was shared
        self._is_turning = False  # whether a shared trip has come back since the latest one left

    async def run(self, request: Q, accept: Callable[[Any], T], sends: int = 0) -> T:
        """What `accept` makes of the reply. As in `Pool.run`, the request may be made twice."""
        if sends > MAX_REQUEST_BYTES:
            return await self._alone(request, accept, sends)
        trip = self._trip()
        trip.requests[future := asyncio.get_running_loop().create_future()] = request
        try:
            reply = await future
        except asyncio.CancelledError:
            await self._withdraw(trip)
            raise
        try:
            if isinstance(reply, Exception):
                return await self._alone(request, accept, sends)
            return accept(reply)
        except Conflict:
            if trip.attempts > 1:  # it may have conflicted with itself
                raise in_doubt() from None
            raise

    async def aclose(self) -> None:
        await self.pool.aclose()

    async def _alone(self, request: Q, accept: Callable[[Any], T], sends: int) -> T:
        async def exchange(connection: C) -> T:
            return accept(await self._send(connection, request))

        return await self.pool.run(exchange, sends)

    def _trip(self) -> _Trip[Q]:
        if self._boarding is None or len(self._boarding.requests) == MAX_REQUESTS:
            self._boarding = _Trip()
            self._boarding.task = asyncio.create_task(self._travel(self._boarding))
        return self._boarding

    async def _withdraw(self, trip: _Trip[Q]) -> None:
        """One of the trip's callers has been cancelled."""
        if all(future.cancelled() for future in trip.requests):
            self._depart(trip)
            trip.task.cancel()
        elif trip.attempts:  # what the caller sends next, such as a release, must not overtake
            await asyncio.wait([trip.task], timeout=SETTLE_SECONDS)

    async def _travel(self, trip: _Trip[Q]) -> None:
        async def exchange(connection: C) -> dict[asyncio.Future[Any], Any]:
            self._depart(trip)
            trip.attempts += 1
            self._is_crowded, self._is_turning = len(trip.requests) > 1, False
            futures = [future for future in trip.requests if not future.cancelled()]
            requests = [trip.requests[future] for future in futures]
            if len(requests) > 1:
                return dict(zip(futures, await self._send_many(connection, requests), strict=True))
            return {f: await self._send(connection, trip.requests[f]) for f in futures}

        try:
            if self._is_crowded:  # let the tasks that can run now board too
                await _linger(lambda: len(trip.requests) < MAX_REQUESTS)
            replies = await self.pool.run(exchange)
            # Callers that are answered together send together, and then all wait. So those of the
            # trip before go first, and the server works for them while this loop works for these.
            await _linger(lambda: self._is_turning)
            self._is_turning |= len(replies) > 1
            for future, reply in replies.items():
                if not future.done():
                    future.set_result(reply)
        except Exception as error:
            for future in trip.requests:
                if not future.done():
                    future.set_exception(error)
        finally:
            self._depart(trip)
            for future in trip.requests:
                future.cancel()  # if it has no reply, because the loop is shutting down

    def _depart(self, trip: _Trip[Q]) -> None:
        if self._boarding is trip:
            self._boarding = None


async def _linger(is_worth_it: Callable[[], bool]) -> None:
    """Let other tasks run for a moment. A caller's next request is a few passes away."""
    deadline = time.monotonic() + LINGER_SECONDS
    for _ in range(LINGER_PASSES):
        if not is_worth_it() or time.monotonic() > deadline:
            return
        await asyncio.sleep(0)
