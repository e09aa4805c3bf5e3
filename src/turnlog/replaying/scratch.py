"""The store that one replayed turn writes to: the session's true past, and then its own entries."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from turnlog.errors import Conflict
from turnlog.log.journal import Journal
from turnlog.log.logs import Logs, read_stored
from turnlog.session.entries import Entry, Labeled, decode
from turnlog.stores.memory import MemoryStore
from turnlog.stores.protocol import Batch, Key, Page, Store

LOG_ID = "scratch"


class StoredSession(NamedTuple):
    """A session's own log, as it was read from the source."""

    store: Store
    key: Key
    entries: Sequence[bytes]


class Scratch(MemoryStore):
    """Shows the first `position` entries of a session without copying them.

    Args:
        committed: Is told of the entries of each commit, before the turn goes on.
    """

    def __init__(
        self,
        source: StoredSession,
        position: int,
        committed: Callable[[list[Entry]], None],
    ) -> None:
        super().__init__()
        self._source, self._position, self._committed = source, position, committed
        self._copied: set[Key] = set()

    async def read(self, key: Key, after: int, limit: int) -> Page:
        if key == Key.of_user(self._source.key.user, key.part) and key not in self._copied:
            await self._copy(key)
        if key != self._source.key or not self._position:
            return await super().read(key, after, limit)
        past = self._source.entries[after : min(after + limit, self._position)]
        own = await super().read(key, max(after - self._position, 0), limit - len(past))
        return Page(LOG_ID, self._position + own.version, [*past, *own.entries], own.mail)

    async def append(self, key: Key, batch: Batch) -> int:
        if key != self._source.key:
            return await super().append(key, batch)
        mail = await super().append(key, batch.replace(expected=batch.expected - self._position))
        self._committed([decode(data) for data in batch.entries])
        return mail

    async def _copy(self, key: Key) -> None:
        """Let middleware read what the user has beside their sessions, such as notes."""
        entries = await read_stored(self._source.store, key)
        self._copied.add(key)
        if entries:
            with suppress(Conflict):
                await super().append(key, Batch(LOG_ID, 0, entries))


class ScratchLogs(Logs):
    """Keeps the open journal at hand, so that a replay can add what came from outside.

    Attributes:
        labels: What the next journal is given as it opens, as by `labels=` or a scope.
    """

    journal: Journal
    labels: Sequence[Labeled] = ()

    async def open(self, key: Key, *, wait: bool = True) -> Journal:
        self.journal = await super().open(key, wait=wait)
        for entry in self.labels:
            self.journal.label(entry.values, entry.fixed)
        self.labels = ()
        return self.journal
