"""The operation that lists what needs a person."""

import asyncio
import base64
from bisect import bisect_right
from collections import Counter
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from turnlog import InvalidInput, Key, Message, Pending, Unresolved
from turnlog.feed.worklist import Kind, Row, work_in
from turnlog.server.api.events import Wait, wait_of
from turnlog.server.api.operation import Call, Operations
from turnlog.server.api.reading import PageSize

operations = Operations()

AGES = (0, 300, 3600, 4 * 3600, 86400)

Seconds = Annotated[float, Meta(ge=0, description="Of its age, in seconds.")]


class Choosing(Struct):
    kind: Kind | None = None
    min_age: Seconds = 0
    max_age: Seconds | None = None
    cursor: Annotated[str, Meta(description="The `next` of the page before.")] | None = None
    limit: PageSize = 25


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
    """Items, oldest first. `total` counts all pages; `kinds` and `ages` ignore the filters."""

    items: list[InboxItem]
    next: str | None
    total: int
    kinds: dict[str, int]
    ages: list[AgeGroup]


@operations.at("GET", "/inbox")
async def get_inbox(call: Call, query: Choosing) -> InboxPage:
    """List what needs a person, oldest first. An end user gets the waits in their own sessions."""
    everything = await call.service.worklist.rows(call.agent._logs, call.caller)
    everything = [row for row in everything if call.scope in (None, row.user)]
    now = await call.agent.now()
    rows = [row for row in everything if _matches(query, row, max(now - row.since, 0))]
    start = bisect_right(rows, _place(query.cursor), key=lambda r: r.place) if query.cursor else 0
    page = rows[start : start + query.limit]
    groups = Counter(bisect_right(AGES, max(now - row.since, 0)) - 1 for row in everything)
    return InboxPage(
        items=await _items(call, page),
        next=_cursor(page[-1]) if start + len(page) < len(rows) else None,
        total=len(rows),
        kinds=dict(Counter(row.kind for row in everything)),
        ages=[AgeGroup(age, (*AGES, None)[n + 1], groups[n]) for n, age in enumerate(AGES)],
    )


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


def _cursor(last: Row) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(last.place)).decode()


def _place(cursor: str) -> tuple[float, str, str, str]:
    try:
        place = base64.urlsafe_b64decode(cursor)
        return msgspec.json.decode(place, type=tuple[float, str, str, str])
    except ValueError:
        raise InvalidInput(f"The cursor {cursor!r:.80} is not the `next` of a page.") from None
