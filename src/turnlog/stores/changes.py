"""What the feed asks of a store: for each named reader, which sessions have changed.

There is no position in a global order, which a slow commit could fall behind. The write itself
marks its session as changed, and a mark is cleared only if no write has come since it was taken.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from turnlog.session.records import Record
from turnlog.stores.database import Database, Statement
from turnlog.stores.protocol import Key, Page, SessionInfo, Store

OWN_PREFIX = "turnlog."  # of the readers that feed derived tables
_READS_AT_ONCE = 32


class Reader(NamedTuple):
    """A name under which the feed is read.

    Attributes:
        since: When the name was first used, in Unix seconds.
        reads_past: Whether it also gets what was stored before then.
    """

    name: str
    since: float
    reads_past: bool


class Backlog(NamedTuple):
    """How many sessions are marked, and the time of the latest mark."""

    sessions: int
    until: float


class Change(Record, frozen=True, gc=False):
    """A session that is marked for a reader.

    Attributes:
        id: The session's id, as `session_id` gives it.
        stamp: Grows with each write.
        key: `None` if there is nothing to read or to tell, as for a log outside any session.
        info: Its row in the list. `None` if it does not exist now.
        cursor: What the reader last acknowledged for it, if anything.
        base: No entry past this many is older than the reader, if that is known.
        was_deleted: Whether it has been deleted since the reader was registered.
    """

    id: str
    stamp: int
    key: Key | None
    info: SessionInfo | None
    cursor: str | None
    base: int | None
    was_deleted: bool


class Acknowledgement(Record, frozen=True, gc=False):
    """How far a reader has got with a change.

    Attributes:
        is_done: Whether it has read all that there was. If not, the mark stays.
        is_gone: Whether the session no longer exists, so that nothing need be kept of it.
    """

    id: str
    stamp: int
    cursor: str
    is_done: bool
    is_gone: bool


class Tracker(ABC):
    """A store's readers, and their marks. One process at a time takes a reader's changes."""

    @abstractmethod
    async def readers(self) -> list[Reader]:
        """All that are registered."""

    @abstractmethod
    async def register(self, reader: Reader) -> Reader:
        """Mark all later writes for this reader. If its name is taken, give the one that has it."""

    @abstractmethod
    async def drop(self, name: str) -> None:
        """Forget a reader, with its marks and cursors."""

    @abstractmethod
    async def backlog(self, reader: Reader) -> Backlog:
        """See that all which the reader has yet to read is marked. It comes before any `take`."""

    async def prepare(self, reader: Reader) -> None:
        """`backlog`, for one who needs no count. It will do before a `take` with no `until`."""
        await self.backlog(reader)

    @abstractmethod
    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        """About `limit` sessions that were marked by `until`, oldest first. They stay marked."""

    @abstractmethod
    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        """Keep the cursors, and clear the marks of the sessions that were not written meanwhile."""


class FeedStore(Store):
    """A store that helps the feed. For any other, the feed goes through the list of sessions."""

    @abstractmethod
    def changes(self) -> Tracker | None:
        """Give what the feed reads.

        Returns:
            The store's tracker of changed sessions, or `None` to have its list scanned.
        """

    async def read_many(self, starts: Sequence[tuple[Key, int]], limit: int) -> list[Page]:
        """`read` for each log, from its own place. Override it to save round trips.

        Args:
            starts: Each log's key, and how many of its entries to skip.
            limit: The most entries of each.

        Returns:
            A page for each.
        """
        return await _read_each(self, starts, limit)

    def database(self) -> Database | None:
        """Say where the tables that are derived from its logs are kept.

        Returns:
            The database, or `None` to keep them in memory.
        """
        return None


async def read_many(store: Store, starts: Sequence[tuple[Key, int]], limit: int) -> list[Page]:
    """`FeedStore.read_many`, for any store. It bypasses no subclass's `read`, which may decrypt."""
    if starts and isinstance(store, FeedStore) and store.encrypts is not None:
        return await store.read_many(starts, limit)
    return await _read_each(store, starts, limit)


async def _read_each(store: Store, starts: Sequence[tuple[Key, int]], limit: int) -> list[Page]:
    pages: list[Page] = []
    for first in range(0, len(starts), _READS_AT_ONCE):
        some = starts[first : first + _READS_AT_ONCE]
        pages += await asyncio.gather(*(store.read(key, after, limit) for key, after in some))
    return pages


async def drop_derived(db: Database, tracker: Tracker, name: str | None = None) -> None:
    """Remove the derived tables that this reader feeds, and the reader; by default, all of them."""
    statements: list[Statement] = []
    for each, tables in await db.fetch("SELECT name, tables FROM turnlog_projections"):
        if name in (None, each):
            statements += [(f"DROP TABLE IF EXISTS {table}", [()]) for table in tables.split()]
            statements.append(("DELETE FROM turnlog_projections WHERE name = $1", [(each,)]))
    if statements:
        await db.write(statements, erases=True)
    for reader in await tracker.readers():
        if reader.name.startswith(OWN_PREFIX) and name in (None, reader.name):
            await tracker.drop(reader.name)


def is_conversation(part: str) -> bool:
    """Whether a log of this name has events: it is a session's own, or a sub-agent's."""
    return not part or part.startswith("call_")
