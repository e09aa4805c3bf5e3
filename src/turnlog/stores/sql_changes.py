"""Readers and their marks in SQLite or Postgres, where triggers set the marks.

A trigger is part of the write's own transaction, whichever version of turnlog made the write.
"""

import asyncio
import math
from collections.abc import Sequence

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


class SQLTracker(Tracker):
    """The tracker of a SQL store."""

    def __init__(self, db: Database) -> None:
        self._db, self._is_postgres = db, db.dialect == "postgres"
        self._stragglers: dict[str, set[str]] = {}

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
        await self._mark_past(reader.name)
        [(count, until)] = await self._db.fetch(
            "SELECT count(*), max(marked) FROM turnlog_feed "
            "WHERE reader = $1 AND marked IS NOT NULL",
            reader.name,
        )
        return Backlog(count, until or 0.0)

    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        if (late := self._stragglers.get(reader.name)) and not late & await self._writers():
            await self._mark_past(reader.name)
        sql = _TAKE.format(info="info" if self._is_postgres else "CAST(info AS BLOB)")
        rows = await self._db.fetch(sql, reader.name, until, limit)
        return [listing.change(*row) for row in rows]

    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        name = reader.name
        read = sorted(read)  # as a batch of appends locks them, and as they lie on the disk
        if self._is_postgres:  # in one statement, so that a client that freezes holds no lock
            columns = [list(map(str, column)) for column in zip(*read, strict=True)]
            await self._db.fetch(
                "SELECT turnlog_acknowledge($1, $2, $3, $4, $5, $6)", name, *columns
            )
            return
        gone = [(name, each.id, each.stamp) for each in read if each.is_gone]
        advanced = [(name, *each[:4]) for each in read]
        await self._db.write([(_FORGET, gone), (_ADVANCE, advanced)], erases=bool(gone))

    async def _mark_past(self, name: str) -> None:
        """Mark the sessions that are older than the reader, going on from where that was left."""
        rows = await self._db.fetch("SELECT marked_to FROM turnlog_readers WHERE name = $1", name)
        self._stragglers.pop(name, None)
        if not rows or (start := rows[0][0]) is None:
            return
        if late := await self._await_writers():  # their sessions may be missed, so do it again then
            self._stragglers[name] = late
        while start is not None:
            [(end,)] = await self._db.fetch(_PAGE_END, start)
            if end:
                await self._db.write([(_MARK_PAGE, [(name, start, end)])])
            if not late:
                note = "UPDATE turnlog_readers SET marked_to = $2 WHERE name = $1"
                await self._db.write([(note, [(name, end)])])
            start = end

    async def _await_writers(self) -> set[str]:
        """Wait a little for writes under way, which may not know of a reader. Gives the rest."""
        writers = await self._writers()
        for _ in range(20):
            if writers:
                await asyncio.sleep(0.025)
                writers &= await self._writers()
        return writers

    async def _writers(self) -> set[str]:
        return {row[0] for row in await self._db.fetch(_WRITERS)} if self._is_postgres else set()
