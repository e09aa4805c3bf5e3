"""The worklist as the server reads it: once for all who ask at about the same time."""

import asyncio
import time
from hashlib import blake2b

from msgspec.json import encode

from turnlog.feed.worklist import FOR_OPERATORS, WORKLIST, Row, all_work
from turnlog.log.logs import Logs
from turnlog.server.access import Caller
from turnlog.server.indexes import Indexes

_REST = 10  # between readings for streams, as a multiple of the time that one takes
_LONGEST_REST = 5.0


class SharedWorklist:
    """Keeps the latest reading."""

    def __init__(self, indexes: Indexes) -> None:
        self._indexes = indexes
        self._rows: list[Row] = []
        self._began = self._ended = 0.0
        self._lock = asyncio.Lock()

    async def rows(self, logs: Logs, caller: Caller, age: float = 0.0) -> list[Row]:
        """The caller's rows, oldest first. With an `age` in seconds, an earlier reading may do."""
        await self._indexes.build(logs, WORKLIST).wait()
        asked = time.monotonic()
        async with self._lock:
            rest = age and max(age, min(_REST * (self._ended - self._began), _LONGEST_REST))
            if self._began < asked - rest:
                began = time.monotonic()
                self._rows = await all_work(logs)
                self._began, self._ended = began, time.monotonic()
        rows, scope = self._rows, logs.scope
        if not caller.operator:
            rows = [r for r in rows if r.user == caller.user and r.kind not in FOR_OPERATORS]
        return [row for row in rows if scope.admits(row.labels, row.user)] if scope else rows


def version_of(rows: list[Row]) -> str:
    """A short text that is the same for the same rows, on any replica."""
    return blake2b(encode(rows), digest_size=8).hexdigest()
