"""Readers and their marks in Redis.

The script marks each write and deletion. Redis marks no expiry, and the script of 0.1 marks
nothing, so the list of sessions is also compared with what each reader has seen: its newest part
every second, and all of it now and then.
"""

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import msgspec

from turnlog.stores import listing
from turnlog.stores.changes import Acknowledgement, Backlog, Change, Reader, Tracker
from turnlog.stores.redis.buckets import BUCKETS, bucket_of, sortable
from turnlog.stores.redis.connection import Argument

PAGE = 100  # sessions of a bucket in one step, during which Redis serves nobody else
OVERLAP_SECONDS = 3  # a row that is older than this when it is written waits for a whole comparison
LEAST_REST_SECONDS = 3  # between whole comparisons; and at least a hundred times what one takes

OnBuckets = Callable[[Mapping[int, Sequence[Argument]]], Awaitable[dict[int, Any]]]


@dataclass
class _Comparisons:
    """When a reader's sessions were last compared, and when all of them are to be."""

    last: float = 0.0
    next_whole: float = 0.0


class RedisTracker(Tracker):
    """The tracker of a Redis store. A reader is registered in each bucket."""

    def __init__(self, on_buckets: OnBuckets) -> None:
        self._on_buckets = on_buckets
        self._compared: dict[Reader, _Comparisons] = {}

    async def readers(self) -> list[Reader]:
        found = (await self._on_buckets({0: ["readers"]}))[0]
        return [_reader(terms) for terms in found[1::2]]

    async def register(self, reader: Reader) -> Reader:
        first = await self._on_buckets({0: ["register", reader.name, msgspec.json.encode(reader)]})
        await self._on_all("register", reader.name, first[0])
        return _reader(first[0])

    async def drop(self, name: str) -> None:
        await self._on_all("drop", name)

    async def backlog(self, reader: Reader) -> Backlog:
        await self._compare(reader, rest=0)
        found = await self._on_all("backlog", reader.name)
        return Backlog(sum(count for count, _ in found), max(float(until) for _, until in found))

    async def take(self, reader: Reader, limit: int, until: float = math.inf) -> list[Change]:
        await self._compare(reader, rest=1)
        found = await self._on_all("take", reader.name, until, math.ceil(limit / BUCKETS))
        return [change for reply in found for change in _changes(*reply)]

    async def acknowledge(self, reader: Reader, read: Sequence[Acknowledgement]) -> None:
        groups: dict[int, list[Acknowledgement]] = {}
        for each in read:
            groups.setdefault(bucket_of(each.id), []).append(each)
        await self._on_buckets(
            {
                b: [
                    "acknowledge",
                    reader.name,
                    msgspec.json.encode([*map(msgspec.structs.astuple, group)]),
                ]
                for b, group in groups.items()
            }
        )

    async def _compare(self, reader: Reader, rest: float) -> None:
        compared, began = self._compared.setdefault(reader, _Comparisons()), time.time()
        if 0 <= began - compared.last < rest:
            return
        is_whole = time.monotonic() >= compared.next_whole
        start = "" if is_whole else sortable(compared.last - OVERLAP_SECONDS)
        old = "" if reader.reads_past else sortable(reader.since - OVERLAP_SECONDS)
        await self._page_through("find_written", reader.name, start, old, PAGE)
        if is_whole:
            await self._page_through("find_deleted", reader.name, "0", PAGE)
            took = time.time() - began
            compared.next_whole = time.monotonic() + max(LEAST_REST_SECONDS, 100 * took)
        compared.last = began

    async def _page_through(self, operation: str, name: str, start: str, *more: Argument) -> None:
        places: dict[int, Argument] = dict.fromkeys(range(BUCKETS), start)
        while places:
            steps = {bucket: [operation, name, place, *more] for bucket, place in places.items()}
            places = {b: place for b, place in (await self._on_buckets(steps)).items() if place}

    async def _on_all(self, *arguments: Argument) -> list[Any]:
        return [*(await self._on_buckets(dict.fromkeys(range(BUCKETS), arguments))).values()]


def _changes(heads: bytes, *rows: bytes) -> Iterator[Change]:
    read = BytesIO(b"".join(rows)).read
    for id, stamp, cursor, base, deleted, info in msgspec.msgpack.decode(heads):
        yield listing.change(
            id, int(stamp), None if cursor is False else cursor, int(base) if base else None,
            None if deleted is False else read(deleted), None if info is False else read(info),
        )  # fmt: skip


def _reader(terms: bytes) -> Reader:
    return msgspec.json.decode(terms, type=Reader)
