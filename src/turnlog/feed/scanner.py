"""The tracker for a store that has none. It compares the list of sessions with what it has seen."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from turnlog.errors import Conflict
from turnlog.log.logs import Logs, read_stored
from turnlog.stores.changes import Acknowledgement, Backlog, Change, Reader
from turnlog.stores.keys import session_id
from turnlog.stores.memory_changes import Marks, MemoryTracker, Row
from turnlog.stores.protocol import Batch, Key, Query, SessionInfo

REST = 10  # between scans, as a multiple of the time that one takes
ROWS_PER_ENTRY = 1000

FEED_USER = "\0feed"

_READERS = Key(FEED_USER, "", "readers")  # each entry is the whole list

Saved = tuple[str, str, float | None, str]  # user, session, the `updated_at` that was read, cursor


class Scanner(MemoryTracker):
    """Keeps its readers in memory."""

    def __init__(self, logs: Logs) -> None:
        super().__init__()
        self._logs, self._next_scan = logs, 0.0
        self._seen: dict[str, dict[str, float | None]] = {}

    async def drop(self, name: str) -> None:
        await super().drop(name)
        self._seen.pop(name, None)

    async def backlog(self, reader: Reader) -> Backlog:
        await self._scan(self._of(reader))
        return await super().backlog(reader)

    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        marks = self._of(reader)
        if until == math.inf and not marks.marked and time.monotonic() >= self._next_scan:
            await self._scan(marks)
        return await super().take(reader, limit, until)

    async def _scan(self, marks: Marks) -> None:
        began, seen = time.monotonic(), self._seen.setdefault(marks.reader.name, {})
        listed = [info async for info in self._logs.scan(Query(limit=500))]
        if listed:  # a session that was written meanwhile has moved to the top
            listed += [info async for info in self._logs.scan(Query(since=listed[0].updated_at))]
        sessions = {session_id(info): info for info in listed}
        for id, info in reversed(sessions.items()):
            if seen.get(id) != info.updated_at:
                marks.mark(Key(info.user, info.session), info)
                seen[id] = _finished_at(info)
        for id in marks.rows.keys() - sessions.keys():
            row = marks.rows.get(id)
            if row and not (await self._logs.store.read(row.key, 0, 0)).version:
                marks.mark(row.key, None)
                seen.pop(id, None)
        self._next_scan = time.monotonic() + REST * (time.monotonic() - began)


class StoredScanner(Scanner):
    """Keeps its readers in logs of the store. Make one for each time that a reader is opened.

    A reader's cursors are in one of two logs, which begins with its generation. When that has grown
    long, or names a deleted session, they are written to the other as the next generation.
    """

    def __init__(self, logs: Logs) -> None:
        super().__init__(logs)
        self._store = logs.store
        self._saved: dict[str, Saved] | None = None
        self._generation = self._version = self._rows = 0

    async def readers(self) -> list[Reader]:
        return (await self._read_readers())[1]

    async def register(self, reader: Reader) -> Reader:
        while True:
            version, readers = await self._read_readers()
            if found := [each for each in readers if each.name == reader.name]:
                return self.add(found[0])
            with suppress(Conflict):
                await self._write_readers(version, [*readers, reader])

    async def drop(self, name: str) -> None:
        for generation in 0, 1:
            await self._store.delete(_cursors(name, generation))
        version, readers = await self._read_readers()
        await self._write_readers(version, [each for each in readers if each.name != name])
        await super().drop(name)

    async def backlog(self, reader: Reader) -> Backlog:
        await self._load(reader)
        return await super().backlog(reader)

    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        saved, rows, new = await self._load(reader), self._of(reader).rows, []
        has_deletion = False
        for each in read:
            if each.is_gone:
                has_deletion |= saved.pop(each.id, None) is not None
            elif (row := rows.get(each.id)) and row.info:
                is_whole = each.is_done and each.stamp == row.stamp
                entry = *row.key[:2], _finished_at(row.info) if is_whole else None, each.cursor
                if saved.get(each.id) != entry:
                    saved[each.id] = entry
                    new.append(entry)
        if has_deletion or not self._version or self._rows > 2 * len(saved) + ROWS_PER_ENTRY:
            await self._rewrite(reader.name, [*saved.values()])
        elif new:
            await self._append(reader.name, [msgspec.json.encode(new)], len(new))
        await super().acknowledge(reader, read)

    async def _load(self, reader: Reader) -> dict[str, Saved]:
        if self._saved is None:
            both = [await read_stored(self._store, _cursors(reader.name, n)) for n in (0, 1)]
            entries = max(filter(None, both), key=lambda log: int(log[0]), default=[])
            rows = [r for data in entries[1:] for r in msgspec.json.decode(data, type=list[Saved])]
            self._generation = int(entries[0]) if entries else 0
            self._version, self._rows = len(entries), len(rows)
            self._saved = {session_id(Key(*row[:2])): row for row in rows}
            for id, (user, session, finished_at, cursor) in self._saved.items():
                self._of(reader).rows[id] = Row(Key(user, session), cursor=cursor)
                self._seen.setdefault(reader.name, {})[id] = finished_at
        return self._saved

    async def _rewrite(self, name: str, rows: list[Saved]) -> None:
        self._generation, self._version, self._rows = self._generation + 1, 0, 0
        await self._store.delete(_cursors(name, self._generation))
        pages = (rows[n : n + ROWS_PER_ENTRY] for n in range(0, len(rows), ROWS_PER_ENTRY))
        entries = [b"%d" % self._generation, *map(msgspec.json.encode, pages)]
        await self._append(name, entries, len(rows))
        await self._store.delete(_cursors(name, self._generation - 1))

    async def _append(self, name: str, entries: list[bytes], rows: int) -> None:
        batch = Batch(f"log_{self._generation}", self._version, entries)
        await self._store.append(_cursors(name, self._generation), batch)
        self._version, self._rows = self._version + len(entries), self._rows + rows

    async def _read_readers(self) -> tuple[int, list[Reader]]:
        entries = await read_stored(self._store, _READERS)
        return len(entries), msgspec.json.decode(entries[-1], type=list[Reader]) if entries else []

    async def _write_readers(self, version: int, readers: list[Reader]) -> None:
        await self._store.append(
            _READERS, Batch("log_readers", version, [msgspec.json.encode(readers)])
        )


def _cursors(name: str, generation: int) -> Key:
    return Key(FEED_USER, name, f"cursors_{generation % 2}")


def _finished_at(info: SessionInfo) -> float | None:
    """A running turn may write without changing its row."""
    return None if info.status == "running" else info.updated_at
