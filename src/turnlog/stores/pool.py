"""Connections to one server, for one event loop."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from turnlog.backoff import pause
from turnlog.errors import Conflict, StoreError
from turnlog.stores.endpoint import Endpoint, NoAnswer

SPARE_SECONDS = 5  # below the time-out, so that another process can wait for what we give back
FULL_SECONDS = 30  # how long pools stay small after the server has refused a connection
SLOWEST_LINK = 2**20  # in bytes a second: a large write gets time to cross it


class Connection(Protocol):
    """What a pool needs of a connection."""

    async def abort(self) -> None:
        """Close it without waiting for the server."""


C = TypeVar("C", bound=Connection)
T = TypeVar("T")


class ServerFull(ConnectionError):
    """The server has no connection to spare."""


def in_doubt(cause: str = "") -> StoreError:
    """The error for an operation that failed when it was repeated, and may have worked before."""
    return StoreError(
        f"The connection broke during an operation{cause}. An append may have been "
        "written: read the log to find out."
    )


class PoolTerms:
    """What the pools of one store, on all loops, have learned about its server.

    Attributes:
        silent_at: When a connection last went silent. Whatever cut it off, such as a firewall
            that forgot it, has probably cut off all that were idle then.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.silent_at = self._refused_at = -math.inf
        self._size = self._reduced = math.ceil(endpoint.take_number("connections") or 10)

    @property
    def size(self) -> int:
        """The most connections that one pool may have now."""
        return self._reduced if time.monotonic() < self._refused_at + FULL_SECONDS else self._size

    def make_room(self) -> None:
        """Halve the pools, because the server is full. Refusals that come together count once."""
        if time.monotonic() > self._refused_at + 0.5:
            self._reduced, self._refused_at = max(self.size // 2, 1), time.monotonic()


class Pool(Generic[C]):
    """Opens connections as they are needed, and drops any that is in doubt or to spare.

    The drivers' own pools talk to the server before they take back an interrupted connection,
    which never ends when the server is frozen.

    Args:
        lost: The errors that mean that the connection broke.
    """

    def __init__(
        self,
        connect: Callable[[], Awaitable[C]],
        lost: tuple[type[Exception], ...],
        terms: PoolTerms,
    ) -> None:
        self._connect, self._terms = connect, terms
        self._lost: tuple[type[Exception], ...] = (OSError, *lost)
        self._idle: list[tuple[C, float]] = []
        self._busy = 0  # operations that have had their turn, with a connection or not yet
        self._in_use = 0
        self._queue: deque[asyncio.Future[None]] = deque()
        self._answered_at = -math.inf
        self._trimming: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._closed = False

    async def run(self, operation: Callable[[C], Awaitable[T]], sends: int = 0) -> T:
        """Run an operation, which must be safe to repeat: an idle connection may have died.

        It waits its turn for as long as the server is answering others.

        Args:
            sends: Roughly how many bytes the operation sends.
        """
        endpoint, began, refusals = self._terms.endpoint, time.monotonic(), 0
        while True:
            await self._enter()
            deadline = max(began, self._answered_at) + endpoint.timeout
            try:
                seconds = deadline - time.monotonic() + sends // SLOWEST_LINK
                return await endpoint.within(seconds, self._attempt(operation))
            except NoAnswer:
                self._terms.silent_at = time.monotonic()
                raise
            except ServerFull:
                self._terms.make_room()
                refusals += 1
                if time.monotonic() + 1 > deadline:
                    raise
            finally:
                self._leave()
            await asyncio.sleep(pause(refusals, 0.05, 0.5))

    async def aclose(self) -> None:
        """Close the idle connections now, and the others when their operations end."""
        self._closed = True
        if self._trimming:
            self._trimming.cancel()
        await self._drop_idle()

    async def _enter(self) -> None:
        if self._busy < self._terms.size and not self._queue:
            self._busy += 1
            return
        self._queue.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave()
            raise

    def _leave(self) -> None:
        self._busy -= 1
        while self._queue and self._busy < self._terms.size:
            if not (turn := self._queue.popleft()).cancelled():
                self._busy += 1
                turn.set_result(None)

    async def _attempt(self, operation: Callable[[C], Awaitable[T]]) -> T:
        while self._idle and self._idle[0][1] < self._terms.silent_at:
            await self._idle.pop(0)[0].abort()
        if not self._idle:
            return await self._use(await self._connect(), operation)
        try:
            return await self._use(self._idle.pop()[0], operation)
        except self._lost:
            await self._drop_idle()
        try:
            return await self._use(await self._connect(), operation)
        except (Conflict, ServerFull) as error:
            raise in_doubt("" if isinstance(error, Conflict) else f" ({error})") from None

    async def _use(self, connection: C, operation: Callable[[C], Awaitable[T]]) -> T:
        sound = False
        self._in_use += 1
        try:
            result = await operation(connection)
            sound = True
            return result
        except Conflict:
            sound = True
            raise
        finally:
            if sound:
                self._answered_at = time.monotonic()
            is_kept = sound and not self._closed and not self._too_many()
            self._in_use -= 1
            if is_kept:
                self._idle.append((connection, self._answered_at))
                self._trim_soon()
            else:
                await connection.abort()

    def _too_many(self) -> bool:
        return len(self._idle) + self._in_use > self._terms.size

    def _trim_soon(self) -> None:
        def start() -> None:
            self._trimming = asyncio.create_task(self._trim())

        if len(self._idle) > 1 and not self._trimming:
            self._trimming = asyncio.get_running_loop().call_later(1, start)

    async def _trim(self) -> None:
        """Give spare connections back to the server. The last one stays."""
        stale = time.monotonic() - SPARE_SECONDS
        while len(self._idle) > 1 and (self._idle[0][1] < stale or self._too_many()):
            await self._idle.pop(0)[0].abort()
        self._trimming = None
        self._trim_soon()

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop()[0].abort()
