"""Counting requests that no turn's own commit has stored, however long the store is away."""

import asyncio
import logging
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass

from turnlog.errors import SessionBusy, StoreError, UnknownSession
from turnlog.log.logs import Logs
from turnlog.runtime.writer import send, writing
from turnlog.session.commands import Book
from turnlog.session.labels import Labels
from turnlog.session.usage import Usage
from turnlog.stores.protocol import Key
from turnlog.stores.watchers import call_on

logger = logging.getLogger("turnlog")

RETRY_SECONDS = 1.0


@dataclass(eq=False)
class Booking:
    """Usage on its way to a session's log. To store it twice counts it once.

    Attributes:
        log_id: Empty for whichever log has the name. If none has, one is made, with the `labels`.
        after: How many entries of the log came before any write that may hold this usage.
    """

    logs: Logs
    key: Key
    usage: Usage
    log_id: str = ""
    after: int | None = None
    labels: Labels | None = None

    async def store(self) -> None:
        """Store it now; or later, if the store is away."""
        if not await self.attempt():
            self.store_later()

    def store_later(self) -> None:
        """Try in the background until the store takes it."""
        loop = asyncio.get_running_loop()
        _owed(self.logs)[self] = loop.create_task(self._keep_trying(), context=Context())

    async def _keep_trying(self) -> None:
        while self in _owed(self.logs):
            await asyncio.sleep(RETRY_SECONDS)
            await self.attempt()

    async def attempt(self) -> bool:
        """Try once. Returns whether nothing more is owed."""
        try:
            with suppress(UnknownSession):  # it is deleted, and its usage with it
                await self._write()
        except (StoreError, SessionBusy):
            return False
        _owed(self.logs).pop(self, None)
        return True

    async def _write(self) -> None:
        page = await self.logs.store.read(self.key, 0, 0)
        self.log_id = self.log_id or page.log_id
        self.after = page.version if self.after is None else self.after
        if not self.log_id:
            async with writing(self.logs, self.key) as writer:
                writer.journal.label(self.labels or {})
                await writer.apply(Book(writer.journal.log.log_id, self.usage, self.after))
        elif self.log_id == page.log_id:
            await send(self.logs, self.key, Book(self.log_id, self.usage, self.after))


async def store_owed(logs: Logs) -> None:
    """Store what this process still has to count, unless the store is still away."""
    for booking in _owed(logs).copy():
        if not await booking.attempt():
            return


async def close_owed(logs: Logs) -> None:
    """Try one last time, and log what is lost."""
    owed = _owed(logs).copy()
    for task in owed.values():
        call_on(task.get_loop(), task.cancel)
    with suppress(TimeoutError):
        async with asyncio.timeout(max(logs.retry_seconds, RETRY_SECONDS)):
            await store_owed(logs)
    for booking in owed:
        if _owed(logs).pop(booking, None):
            logger.warning(
                "The store is away, so session %r does not count %r.",
                *(booking.key.session, booking.usage),
            )


def _owed(logs: Logs) -> dict[Booking, asyncio.Task[None]]:
    owed: dict[Booking, asyncio.Task[None]] = logs.memo.setdefault(Booking, {})
    return owed
