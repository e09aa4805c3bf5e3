"""Readers and their marks in SQLite or Postgres, where triggers set the marks.

A trigger is part of the write's own transaction, whichever version of turnlog made the write. In
SQLite it leaves a note, which becomes a mark before any reader looks.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import starmap
from operator import attrgetter

import msgspec

from turnlog.stores import listing
from turnlog.stores.changes import Acknowledgement, Backlog, Change, Reader, Tracker
from turnlog.stores.database import Database

PAGE = 2000  # sessions in one statement, so that writers never wait long

_TAKE = """
SELECT session, stamp, cursor, base, deleted,
    (SELECT {info} FROM turnlog_sessions WHERE id = session)
FROM turnlog_feed WHERE reader = $1 AND marked <= $2 ORDER BY marked LIMIT $3
"""
_PAGE_END = f"""
SELECT max(id) FROM (SELECT id FROM turnlog_sessions WHERE id > $1 ORDER BY id LIMIT {PAGE}) AS page
"""
_MARK_PAGE = """
INSERT INTO turnlog_feed (reader, session, marked)
SELECT $1, id, updated_at FROM turnlog_sessions WHERE id > $2 AND id <= $3 ORDER BY id
ON CONFLICT (reader, session) DO UPDATE
SET stamp = turnlog_feed.stamp + 1, marked = coalesce(turnlog_feed.marked, excluded.marked)
"""
_DROP_END = f"""
SELECT session FROM turnlog_feed WHERE reader = $1 AND session > $2
ORDER BY session LIMIT 1 OFFSET {PAGE}
"""
_DROP_PAGE = "DELETE FROM turnlog_feed WHERE reader = $1 AND session > $2 AND session <= $3"
_MARK_WRITTEN = f"DELETE FROM turnlog_feed WHERE session = '{0:032}'"  # it stands for all notes
_FORGET = "DELETE FROM turnlog_feed WHERE reader = $1 AND session = $2 AND stamp = $3"
_ADVANCE = """
UPDATE turnlog_feed SET cursor = $4,
    marked = CASE WHEN NOT $5 THEN marked
        WHEN stamp <> $3 THEN (julianday('now') - 2440587.5) * 86400 END
WHERE reader = $1 AND session = $2
"""
_WRITERS = """
SELECT virtualtransaction FROM pg_locks WHERE relation = 'turnlog_logs'::regclass
AND mode = 'RowExclusiveLock'
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""

_by_id = attrgetter("id")  # as a batch of appends locks the rows, and as they lie on the disk


class _SQLTracker(Tracker):
    """What the two dialects share."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def readers(self) -> list[Reader]:
        rows = await self._db.fetch("SELECT name, since, reads_past FROM turnlog_readers")
        return [Reader(name, since, bool(reads_past)) for name, since, reads_past in rows]

    async def register(self, reader: Reader) -> Reader:
        while not (found := [each for each in await self.readers() if each.name == reader.name]):
            insert = "INSERT INTO turnlog_readers VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING"
            await self._db.write([(insert, [(*reader, "" if reader.reads_past else None)])])
        return found[0]

    async def drop(self, name: str) -> None:
        start = ""
        while end := await self._db.fetch(_DROP_END, name, start):
            await self._db.write([(_DROP_PAGE, [(name, start, end[0][0])])])
            start = end[0][0]
        last = "turnlog_readers WHERE name", "turnlog_feed WHERE reader"
        await self._db.write(
            [(f"DELETE FROM {rows} = $1", [(name,)]) for rows in last], erases=True
        )

    async def backlog(self, reader: Reader) -> Backlog:
        await self.prepare(reader)
        [(count, until)] = await self._db.fetch(
            "SELECT count(*), max(marked) FROM turnlog_feed "
            "WHERE reader = $1 AND marked IS NOT NULL",
            reader.name,
        )
        return Backlog(count, until or 0.0)

    async def prepare(self, reader: Reader) -> None:
        """Mark the sessions that are older than the reader, going on from where that was left."""
        name = reader.name
        rows = await self._db.fetch("SELECT marked_to FROM turnlog_readers WHERE name = $1", name)
        if not rows or (start := rows[0][0]) is None:
            return
        is_final = await self._await_writers(name)
        while start is not None:
            [(end,)] = await self._db.fetch(_PAGE_END, start)
            if end:
                await self._db.write([(_MARK_PAGE, [(name, start, end)])])
            if is_final:
                note = "UPDATE turnlog_readers SET marked_to = $2 WHERE name = $1"
                await self._db.write([(note, [(name, end)])])
            start = end

    async def _changes(self, sql: str, *values: object) -> list[Change]:
        return [*starmap(listing.change, await self._db.fetch(sql, *values))]

    async def _await_writers(self, name: str) -> bool:
        """Wait a little for writes that may not know of this reader. Says whether they ended."""
        return True


class SQLiteTracker(_SQLTracker):
    """The tracker of a SQLite store."""

    async def backlog(self, reader: Reader) -> Backlog:
        await self._mark_written()
        return await super().backlog(reader)

    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        if until == math.inf:  # any other is from a `backlog`, and new marks would be later
            await self._mark_written()
        sql = _TAKE.format(info="CAST(info AS BLOB)")
        return await self._changes(sql, reader.name, until, limit)

    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        name, read = reader.name, sorted(read, key=_by_id)
        gone = [(name, each.id, each.stamp) for each in read if each.is_gone]
        advanced = [(name, each.id, each.stamp, each.cursor, each.is_done) for each in read]
        await self._db.write([(_FORGET, gone), (_ADVANCE, advanced)], erases=bool(gone))

    async def _mark_written(self) -> None:
        if await self._db.fetch("SELECT 1 FROM turnlog_written LIMIT 1"):
            await self._db.write([(_MARK_WRITTEN, [()])])


class PostgresTracker(_SQLTracker):
    """The tracker of a Postgres store. `call` runs a fixed statement, in one round trip."""

    def __init__(self, db: Database, call: Callable[..., Awaitable[object]]) -> None:
        super().__init__(db)
        self._call = call
        self._stragglers: dict[str, set[str]] = {}  # writes that `prepare` may have missed

    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        if (late := self._stragglers.get(reader.name)) and not late & await self._writers():
            self._stragglers.pop(reader.name, None)
            await self.prepare(reader)
        return await self._changes(_TAKE.format(info="info"), reader.name, until, limit)

    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        # In one statement, so that a client that freezes holds no lock.
        listed = msgspec.json.encode(sorted(read, key=_by_id)).decode()
        await self._call("SELECT turnlog_acknowledge($1, $2)", reader.name, listed)

    async def _await_writers(self, name: str) -> bool:
        writers = await self._writers()
        for _ in range(20):
            if writers:
                await asyncio.sleep(0.025)
                writers &= await self._writers()
        self._stragglers[name] = writers
        return not writers

    async def _writers(self) -> set[str]:
        return {row[0] for row in await self._db.fetch(_WRITERS)}
