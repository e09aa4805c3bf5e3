"""Tables that are derived from the logs, and kept up by the feed.

A projection's rows and its cursors are written in one transaction, so it sees each entry exactly
once. It is built when it is first used, and it catches up before each use.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import ClassVar

from turnlog.errors import StoreError
from turnlog.feed.reading import holding
from turnlog.feed.scanner import Scanner
from turnlog.feed.updates import Cursor, Update, read_updates
from turnlog.log.logs import Logs
from turnlog.session.entries import Entry
from turnlog.stores.changes import OWN_PREFIX, Change, FeedStore, Reader, Tracker, drop_derived
from turnlog.stores.database import Database, Dialect, Statement
from turnlog.stores.keys import session_id
from turnlog.stores.memory import MemoryStore
from turnlog.stores.protocol import Key, Store

logger = logging.getLogger("turnlog")

SESSIONS = 256  # in one transaction, for which a SQLite store's writers wait

Progress = Callable[[int, int], object]
"""Told how many sessions are done, and of how many."""

# A writer that has lost its lease, or tries again, breaks the constraint and so writes nothing.
_NEXT_BATCH = """
UPDATE turnlog_projections SET batch = CASE WHEN batch = $2 AND since = $3 THEN batch + 1 END
WHERE name = $1
"""


class Projection(ABC):
    """What to make of the entries.

    Attributes:
        name: A SQL identifier.
        version: Raise it when the tables or their meaning change. They are then built again.
        tables: Their names.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    tables: ClassVar[Sequence[str]]

    @abstractmethod
    def schema(self, dialect: Dialect) -> list[str]:
        """The statements that create the tables."""

    @abstractmethod
    async def statements(self, db: Database, updates: Sequence[Update]) -> list[Statement]:
        """What these updates do to the tables, which nobody else changes meanwhile."""

    async def read(self, logs: Logs, changes: Sequence[Change]) -> list[Update] | None:
        """The updates, for a projection that stands on something other than the new entries."""
        return None

    def starts_over(self, entry: Entry) -> bool:
        """Whether this entry calls for an update that is a `reset`, and has the whole session."""
        return False

    def purges(self, dialect: Dialect) -> list[str]:
        """The statements that remove what deleted rows leave behind, after an erasure."""
        return []


@dataclass
class _Place:
    """Where a store's derived tables are, what feeds them, and where their leases are."""

    db: Database
    tracker: Tracker
    leases: Store


def _lasting_place(logs: Logs) -> _Place | None:
    """A store that may encrypt its entries gets no tables that outlast the process."""
    store = logs.store
    if not isinstance(store, FeedStore) or store.encrypts is not False:
        return None
    db, tracker = store.database(), store.changes()
    return _Place(db, tracker, store) if db and tracker else None


def _place(logs: Logs) -> _Place:
    if _Place not in logs.memo:
        if not (place := _lasting_place(logs)):
            private = MemoryStore()
            place = _Place(private.database(), Scanner(logs), private)
        logs.memo.setdefault(_Place, place)
    found: _Place = logs.memo[_Place]
    return found


async def catch_up(
    logs: Logs, projection: Projection, *, progress: Progress | None = None, rebuild: bool = False
) -> Database:
    """Bring the tables up to all that was committed before now, and return their database.

    They hold every session, whatever the scope of `logs`. If it is cut off, the next call goes on.
    """
    await logs.unscoped.check_keys()
    tables = _Tables(logs.unscoped, projection)
    reader = None if rebuild else await tables.reader()
    if reader is None or (await tables.tracker.backlog(reader)).sessions:
        async with tables.holding(logs.busy_seconds):
            reader = None if rebuild else await tables.reader()
            await tables.drain(reader or await tables.create(), progress)
    return tables.db


async def in_use(logs: Logs, projections: Sequence[Projection]) -> list[Projection]:
    """Those of the projections that have been built for this store."""
    logs = logs.unscoped
    place = logs.memo.get(_Place) or _lasting_place(logs)
    names = {reader.name for reader in await place.tracker.readers()} if place else set()
    return [each for each in projections if OWN_PREFIX + each.name in names]


async def forget(logs: Logs, projection: Projection, key: Key, patience: float) -> None:
    """Take a deleted session out of the tables now, ahead of any backlog."""
    tables = _Tables(logs.unscoped, projection)
    async with tables.holding(patience):
        reader = await tables.reader()
        if tables.is_outdated:  # their next use would build them anew
            await tables.drop()
        elif reader and not (await logs.unscoped.store.read(key, 0, 0)).version:
            change = Change(session_id(key), 0, key, None, None, None, True)
            await tables.write(reader, [Update(change, key, None, Cursor(), reset=True)])


class _Tables:
    """One projection's tables, for one store."""

    is_outdated = False

    def __init__(self, logs: Logs, projection: Projection) -> None:
        self._logs, self._projection, self._place = logs, projection, _place(logs)
        self.db, self.tracker = self._place.db, self._place.tracker
        self._name, self._batch = OWN_PREFIX + projection.name, 0
        self._cursors = f"turnlog_{projection.name}_cursors"

    def holding(self, patience: float) -> AbstractAsyncContextManager[object]:
        return holding(self._place.leases, self._name, self._logs.lease_seconds, patience)

    async def reader(self) -> Reader | None:
        """The reader that feeds the tables, unless they have to be built anew.

        Raises:
            StoreError: A later release has built them, and would build them again after this one.
        """
        state = "SELECT version, since, batch FROM turnlog_projections WHERE name = $1"
        for version, since, batch in await self.db.fetch(state, self._name):
            self._batch, reader = batch, Reader(self._name, since, reads_past=True)
            if version > self._projection.version:
                raise StoreError(
                    f"A later release of turnlog has built the tables of {self._projection.name}. "
                    "Upgrade this process, or run `turnlog reindex` to build them for this release."
                )
            self.is_outdated = version < self._projection.version
            if not self.is_outdated:
                if reader in await self.tracker.readers():
                    return reader
                logger.warning(
                    "The tables of %s are built again, since another database has followed this "
                    "store. Give all of its processes the same index= in their URL.", self._name,
                )  # fmt: skip
        return None

    async def drop(self) -> None:
        await drop_derived(self.db, self.tracker, self._name)

    async def create(self) -> Reader:
        projection, name = self._projection, self._name
        await self.drop()
        reader = await self.tracker.register(Reader(name, time.time(), reads_past=True))
        definitions = [
            *projection.schema(self.db.dialect),
            f"CREATE TABLE {self._cursors} (session text PRIMARY KEY, cursor text NOT NULL)",
        ]
        statements: list[Statement] = [(sql, [()]) for sql in definitions]
        tables, self._batch = " ".join([*projection.tables, self._cursors]), 0
        row = name, projection.version, reader.since, tables
        statements.append(("INSERT INTO turnlog_projections VALUES ($1, $2, $3, 0, $4)", [row]))
        await self.db.write(statements)
        return reader

    async def drain(self, reader: Reader, progress: Progress | None) -> None:
        (total, until), done = await self.tracker.backlog(reader), 0
        while changes := await self.tracker.take(reader, SESSIONS, until):
            updates = await self._read(reader, changes)
            await self.write(reader, [update for update in updates if update.change.key])
            await self.tracker.acknowledge(reader, [each.acknowledgement("") for each in updates])
            done += sum(update.is_done for update in updates)
            if progress:
                progress(min(done, total), total)

    async def write(self, reader: Reader, updates: list[Update]) -> None:
        kept = [(each.id, each.saved_cursor) for each in updates if each.info]
        gone = [(each.id,) for each in updates if not each.info]
        keep = "VALUES ($1, $2) ON CONFLICT (session) DO UPDATE SET cursor = excluded.cursor"
        statements = [
            (_NEXT_BATCH, [(self._name, self._batch, reader.since)]),
            *await self._projection.statements(self.db, updates),
            (f"INSERT INTO {self._cursors} {keep}", kept),
            (f"DELETE FROM {self._cursors} WHERE session = $1", gone),
        ]
        await self.db.write(statements, erases=any(update.reset for update in updates))
        self._batch += 1

    async def _read(self, reader: Reader, changes: list[Change]) -> list[Update]:
        if (own := await self._projection.read(self._logs, changes)) is not None:
            return own
        store, ids = self._logs.store, [change.id for change in changes]
        ours = f"SELECT session, cursor FROM {self._cursors} WHERE session IN"
        cursors = {row[0]: row[1] for row in await self.db.fetch_among(ours, ids)}
        changes = [change.replace(cursor=cursors.get(change.id)) for change in changes]
        updates = [update async for update in read_updates(store, reader, changes)]
        for n, update in enumerate(updates):
            if any(self._projection.starts_over(entry) for entry, _ in update.entries):
                again = update.change.replace(cursor=None)
                [updates[n]] = [
                    one async for one in read_updates(store, reader, [again], whole=True)
                ]
                updates[n].reset = True
        return updates
