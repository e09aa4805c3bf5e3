"""The operation that lists what needs a person."""

import asyncio
from bisect import bisect_right
from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct

from turnlog import Key, Message, Pending, Unresolved
from turnlog.feed.worklist import WORKLIST, Kind, Row, longest_waiting, work_in
from turnlog.server.api.cursors import Cursor, cursor_at, place_of
from turnlog.server.api.events import Wait, wait_of
from turnlog.server.api.operation import Call, Operations
from turnlog.server.api.reading import PageSize
from turnlog.server.worklist import version_of

operations = Operations()

AGES = (0, 300, 3600, 4 * 3600, 86400)
PATIENCE_SECONDS = 0.5  # for the index, when a `partial` page will do

Seconds = Annotated[float, Meta(ge=0, description="Of its age, in seconds.")]


class Choosing(Struct):
    kind: Kind | None = None
    min_age: Seconds = 0
    max_age: Seconds | None = None
    cursor: Cursor | None = None
    limit: PageSize = 25
    partial: Annotated[bool, Meta(description="Do not wait for the index to be built.")] = False


class InboxItem(Struct):
    """One thing to do: answer a `wait`, resolve an `unknown` call, or reply to a `message`."""

    id: str
    kind: Kind
    since: float
    user: str
    session: str
    title: str
    operator: str | None
    wait: Wait | None
    unknown: Unresolved | None
    message: str | None


class AgeGroup(Struct):
    """How many items are of an age between these, in seconds."""

    min_age: int
    max_age: int | None
    count: int


class InboxPage(Struct):
    """Items, oldest first. `total` counts all pages; `kinds` and `ages` ignore the filters.

    `version` is that of `/changes`. It is null on a `partial` page, which has only the waits of
    the sessions that have stood still longest, counts only those, and has no `next`.
    """

    items: list[InboxItem]
    next: str | None
    total: int
    kinds: dict[str, int]
    ages: list[AgeGroup]
    version: str | None


@operations.at("GET", "/inbox")
async def get_inbox(call: Call, query: Choosing) -> InboxPage:
    """List what needs a person, oldest first. An end user gets the waits in their own sessions."""
    everything, version = await _everything(call, query)
    everything = [row for row in everything if call.scope in (None, row.user)]
    now = await call.agent.now()
    rows = [row for row in everything if _matches(query, row, max(now - row.since, 0))]
    after = query.cursor and place_of(query.cursor, tuple[float, str, str, str])
    start = bisect_right(rows, after, key=lambda row: row.place) if after else 0
    page = rows[start : start + query.limit]
    groups = Counter(bisect_right(AGES, max(now - row.since, 0)) - 1 for row in everything)
    return InboxPage(
        items=await _items(call, page),
        next=cursor_at(page[-1].place) if version and start + len(page) < len(rows) else None,
        total=len(rows),
        kinds=dict(Counter(row.kind for row in everything)),
        ages=[AgeGroup(age, (*AGES, None)[n + 1], groups[n]) for n, age in enumerate(AGES)],
        version=version,
    )


async def _everything(call: Call, query: Choosing) -> tuple[list[Row], str | None]:
    logs, service = call.agent._logs, call.service
    if query.partial and not await service.indexes.build(logs, WORKLIST).wait(PATIENCE_SECONDS):
        return await longest_waiting(logs, call.scope, query.limit), None
    rows = await service.worklist.rows(logs, call.caller)
    return rows, version_of(rows)


def _matches(query: Choosing, row: Row, age: float) -> bool:
    is_young = query.max_age is None or age < query.max_age
    return query.kind in (None, row.kind) and age >= query.min_age and is_young


async def _items(call: Call, rows: list[Row]) -> list[InboxItem]:
    keys = list({Key(row.user, row.session) for row in rows})
    sessions = await asyncio.gather(*(work_in(call.agent._logs, key) for key in keys))
    items: dict[tuple[Key, str], InboxItem] = {}
    for key, (title, operator, work) in zip(keys, sessions, strict=True):
        for since, id, kind, subject in work:
            wait = subject if isinstance(subject, Pending) else None
            items[key, id] = InboxItem(
                id, kind, since, key.user, key.session, title, operator,
                wait=wait_of(wait, call.view.during(operator)) if wait else None,
                unknown=subject if isinstance(subject, Unresolved) else None,
                message=subject.text if isinstance(subject, Message) else None,
            )  # fmt: skip
    return [item for row in rows if (item := items.get((Key(row.user, row.session), row.id)))]
