"""Readers and their marks, in this process's memory."""

import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from turnlog.stores.changes import Acknowledgement, Backlog, Change, Reader, Tracker
from turnlog.stores.forks import fork_safe_lock
from turnlog.stores.keys import session_id
from turnlog.stores.protocol import Key, SessionInfo

_lock = fork_safe_lock()


@dataclass(slots=True)
class Row:
    """What is kept of a session for one reader. `Change` describes the fields."""

    key: Key
    info: SessionInfo | None = None
    cursor: str | None = None
    base: int | None = None
    stamp: int = 0
    was_deleted: bool = False


@dataclass
class Marks:
    """One reader's rows by session id, and when each marked session was marked."""

    reader: Reader
    rows: dict[str, Row] = field(default_factory=dict)
    marked: OrderedDict[str, float] = field(default_factory=OrderedDict)

    def mark(self, key: Key, info: SessionInfo | None, base: int | None = None) -> Row:
        """Note a write to a session; or, with no `info`, that it is deleted."""
        id = session_id(key)
        row = self.rows.get(id) or self.rows.setdefault(id, Row(key, base=base))
        row.info, row.stamp = info, row.stamp + 1
        if info is None:
            row.base, row.was_deleted = 0, True
        self.marked.setdefault(id, time.monotonic())
        return row


class MemoryTracker(Tracker):
    """The tracker of a store that tells it of each write."""

    def __init__(self) -> None:
        self.marks: dict[str, Marks] = {}

    def mark(self, key: Key, info: SessionInfo | None, base: int | None = None) -> None:
        """`Marks.mark`, for every reader."""
        with _lock:
            for marks in self.marks.values():
                marks.mark(key, info, base)

    def add(self, reader: Reader, sessions: Sequence[SessionInfo] = ()) -> Reader:
        """`register`, in a store that has these sessions."""
        with _lock:
            if reader.name not in self.marks:
                self.marks[reader.name] = marks = Marks(reader)
                for info in sessions if reader.reads_past else ():
                    marks.mark(Key(info.user, info.session), info)
            return self.marks[reader.name].reader

    async def readers(self) -> list[Reader]:
        return [marks.reader for marks in self.marks.copy().values()]

    async def register(self, reader: Reader) -> Reader:
        return self.add(reader)

    async def drop(self, name: str) -> None:
        with _lock:
            self.marks.pop(name, None)

    async def backlog(self, reader: Reader) -> Backlog:
        return Backlog(len(self._of(reader).marked), time.monotonic())

    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        with _lock:
            marks = self._of(reader)
            due = takewhile(lambda mark: mark[1] <= until, marks.marked.items())
            rows = [(id, marks.rows[id]) for id, _ in islice(due, limit)]
            return [
                Change(id, r.stamp, r.key, r.info, r.cursor, r.base, r.was_deleted)
                for id, r in rows
            ]

    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        with _lock:
            marks = self._of(reader)
            for each in read:
                if row := marks.rows.get(each.id):
                    row.cursor = each.cursor
                if row and each.is_done:
                    marks.marked.pop(each.id, None)
                    if row.stamp != each.stamp:
                        marks.marked[each.id] = time.monotonic()
                    elif each.is_gone:
                        del marks.rows[each.id]

    def _of(self, reader: Reader) -> Marks:
        return self.marks.get(reader.name) or Marks(reader)
