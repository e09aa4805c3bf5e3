"""The list of sessions: how an index row is stored, and how a page of them is read."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import msgspec

from turnlog.stores.changes import Change
from turnlog.stores.keys import label_ids, session_id, user_id
from turnlog.stores.protocol import Key, Query, SessionInfo, Store

logger = logging.getLogger("turnlog")

Row = tuple[str, str, float, float | None, bytes]

encode_info = msgspec.json.Encoder().encode
_decode_info = msgspec.json.Decoder(SessionInfo).decode


def row(info: SessionInfo) -> Row:
    """The columns user_id, status, updated_at, due and info."""
    return user_id(info.user), info.status, info.updated_at, info.due, encode_info(info)


def decode_rows(rows: Iterable[Sequence[Any]]) -> list[SessionInfo]:
    """The sessions in rows of an id and an `info`. A damaged one is reported and left out."""
    return [found for session, info in rows if (found := _decode_row(session, info))]


def _decode_row(session: str, info: bytes) -> SessionInfo | None:
    try:
        return _decode_info(info)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        logger.warning(
            "The index row %r is damaged (%s), so its session is not listed until it is next "
            "written. The row begins %r.",
            *(session, error, info[:120]),
        )
        return None


def change(
    id: str,
    stamp: int,
    cursor: str | None,
    base: int | None,
    deleted: bytes | None,
    info: bytes | None,
) -> Change:
    """A marked session, from what is stored. `deleted` is the start of its last row: its names."""
    if info is not None:
        found = _decode_row(id, info)
        key = Key(found.user, found.session) if found else None
        return Change(id, stamp, key, found, cursor, base, deleted is not None)
    try:
        names = msgspec.json.decode((deleted or b"") + b"}", type=dict[str, str])
        return Change(id, stamp, Key(names["user"], names["session"]), None, cursor, base, True)
    except (ValueError, KeyError, msgspec.DecodeError):
        return Change(id, stamp, None, None, None, base, False)


async def page(
    query: Query, fetch: Callable[[Query], Awaitable[Sequence[Sequence[Any]]]]
) -> list[SessionInfo]:
    """Answer the query from the rows that `fetch` gives, with further ones for any damaged."""
    wider = query
    while True:
        rows = await fetch(wider)
        found = decode_rows(rows)
        if len(found) >= query.limit or len(rows) < wider.limit:
            return found[: query.limit]
        wider = query.replace(limit=wider.limit * 2)


async def is_still_listed(store: Store, info: SessionInfo) -> bool:
    """Whether a session's row is still as it was listed."""
    query = Query(info.user, updated_before=math.nextafter(info.updated_at, math.inf), limit=2)
    while info not in (rows := await store.sessions(query)):
        if not rows or rows[-1].updated_at < info.updated_at:
            return False
        query = query.replace(after=rows[-1], limit=100)
    return True


def bound(query: Query) -> tuple[float, str] | None:
    """The time and session id that everything on the page is below."""
    bounds = [] if query.updated_before is None else [(query.updated_before, "")]
    if query.after:
        bounds.append((query.after.updated_at, session_id(query.after)))
    return min(bounds, default=None)


def select(query: Query, marker: str, info: str = "info") -> tuple[str, list[object]]:
    """The statement and its parameters, which are numbered after `marker`: `?1` or `$1`."""
    values: list[object] = []

    def bind(value: object) -> str:
        values.append(value)
        return f"{marker}{len(values)}"

    # Few sessions are due, so such a query must use that index. Expressions rule out the others.
    time, user = "updated_at", "user_id"
    if query.due is not None:
        time, user = "updated_at + 0", "user_id || ''"
    source, tests = "turnlog_sessions", ["TRUE"]
    labels, place = label_ids(query.labels), "id"
    if labels and query.user is None and query.due is None:  # the first label's index leads
        source = "turnlog_labels AS first CROSS JOIN turnlog_sessions"
        time, place = "first.time", "first.session"
        tests = [f"first.label = {bind(labels.pop(0))}", "id = first.session"]
        tests.append("first.time = updated_at")  # a row with no labels leaves its old ones behind
    for label in labels:
        tests.append(
            "EXISTS (SELECT 1 FROM turnlog_labels AS other "
            f"WHERE other.session = id AND other.label = {bind(label)})"
        )
    if query.since is not None:
        tests.append(f"{time} >= {bind(query.since)}")
    if query.user is not None:
        tests.append(f"{user} = {bind(user_id(query.user))}")
    if query.status is not None:
        tests.append(f"status = {bind(query.status)}")
    if query.status in ("running", "waiting"):
        tests.append("status <> 'idle'")  # The condition of the partial index.
    if query.due is not None:
        tests.append(f"due <= {bind(query.due)}")
    if below := bound(query):
        tests.append(f"({time}, {place}) < ({bind(below[0])}, {bind(below[1])})")
    return (
        f"SELECT id, {info} FROM {source} WHERE {' AND '.join(tests)} "
        f"ORDER BY {time} DESC, {place} DESC LIMIT {bind(query.limit)}",
        values,
    )
