"""Counting requests that no turn's own commit has stored, however long the store is away."""

import asyncio
import atexit
import logging
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass

from turnlog.backoff import pauses
from turnlog.errors import SessionBusy, StoreError, UnknownSession
from turnlog.log.journal import RETRY_PAUSES
from turnlog.log.logs import Logs
from turnlog.loops import finish_before_exit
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
        is_stored = False
        try:
            is_stored = await self.attempt()
        finally:
            if not is_stored:
                self.store_later()

    def store_later(self) -> None:
        """Try in the background until the store takes it, or the process ends."""
        loop = asyncio.get_running_loop()
        _owed(self.logs)[self] = task = loop.create_task(self._keep_trying(), context=Context())
        finish_before_exit(task)
        atexit.register(self.give_up)

    def give_up(self) -> None:
        """Log what is still owed, since no entry will have it."""
        if self._forget():
            logger.error(
                "The store is away, so session %r does not count %r.",
                *(self.key.session, self.usage.itemized()),
            )

    def _forget(self) -> bool:
        """Returns whether it was owed."""
        if task := _owed(self.logs).pop(self, None):
            atexit.unregister(self.give_up)
        return task is not None

    async def _keep_trying(self) -> None:
        try:
            while self in _owed(self.logs):
                await asyncio.sleep(RETRY_SECONDS)
                await self.attempt()
        except asyncio.CancelledError:
            if self in _owed(self.logs):  # the loop is ending, and the agent was not closed
                await self.attempt()
            raise

    async def attempt(self) -> bool:
        """Try once. Returns whether nothing more is owed."""
        try:
            with suppress(UnknownSession):  # it is deleted, and its usage with it
                await self._write()
        except (StoreError, SessionBusy):
            return False
        self._forget()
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
    """Try for as long as any write is tried, and log what is lost."""
    owed = _owed(logs).copy()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(max(logs.retry_seconds, RETRY_SECONDS)):
                for pause in pauses(*RETRY_PAUSES):
                    await store_owed(logs)
                    if not _owed(logs):
                        break
                    await asyncio.sleep(pause)
    finally:
        for booking, task in owed.items():
            booking.give_up()
            call_on(task.get_loop(), task.cancel)


def _owed(logs: Logs) -> dict[Booking, asyncio.Task[None]]:
    owed: dict[Booking, asyncio.Task[None]] = logs.memo.setdefault(Booking, {})
    return owed
