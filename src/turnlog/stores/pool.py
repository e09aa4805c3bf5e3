"""Connections to one server, for one event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from turnlog.errors import Conflict, StoreError


class Connection(Protocol):
    """What a pool needs of a connection."""

    async def abort(self) -> None:
        """Close it without waiting for the server."""


C = TypeVar("C", bound=Connection)
T = TypeVar("T")


class Pool(Generic[C]):
    """Opens connections as they are needed, and drops any that is in doubt.

    The drivers' own pools talk to the server before they take back an interrupted connection,
    which never ends when the server is frozen.

    Args:
        lost: The errors that mean that the connection broke.
    """

    def __init__(
        self, connect: Callable[[], Awaitable[C]], lost: tuple[type[Exception], ...], size: int
    ) -> None:
        self._connect = connect
        self._lost: tuple[type[Exception], ...] = (OSError, *lost)
        self._slots = asyncio.Semaphore(size)
        self._idle: list[C] = []
        self._closed = False

    async def run(self, operation: Callable[[C], Awaitable[T]]) -> T:
        """Run an operation, which must be safe to repeat: an idle connection may have died."""
        async with self._slots:
            if not self._idle:
                return await self._use(await self._connect(), operation)
            try:
                return await self._use(self._idle.pop(), operation)
            except self._lost:
                await self._drop_idle()
            try:
                return await self._use(await self._connect(), operation)
            except Conflict:
                raise StoreError(
                    "The connection broke during an append, which may have been written. "
                    "Read the log to find out."
                ) from None

    async def aclose(self) -> None:
        """Close the idle connections now, and the others when their operations end."""
        self._closed = True
        await self._drop_idle()

    async def _use(self, connection: C, operation: Callable[[C], Awaitable[T]]) -> T:
        sound = False
        try:
            result = await operation(connection)
            sound = True
            return result
        except Conflict:
            sound = True
            raise
        finally:
            if sound and not self._closed:
                self._idle.append(connection)
            else:
                await connection.abort()

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().abort()
