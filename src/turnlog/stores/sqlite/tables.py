"""The store's operations in SQL. Each runs inside a transaction that the worker opens."""

import time
from collections.abc import Mapping
from contextlib import closing
from io import BytesIO
from itertools import islice
from sqlite3 import Connection

import msgspec

from turnlog.stores import listing
from turnlog.stores.fencing import refusal
from turnlog.stores.keys import label_ids
from turnlog.stores.pages import PAGE_BYTES, Lines, page_of
from turnlog.stores.protocol import INBOX, Batch, Page, Query

_SPAN = 1 << 32
_MOST_JOINED = 2**28  # bytes, well below SQLite's limit for one value
_CHANGES_KEPT = 4096


def _version(log: str) -> str:
    return f"""coalesce((
        SELECT max(place) % {_SPAN} FROM turnlog_entries
        WHERE place BETWEEN {log}.number * {_SPAN} AND {log}.number * {_SPAN} + {_SPAN - 1}
    ), 0)"""


_STATE = f"""
SELECT lease.owner, log.number, coalesce(log.id, ''), {_version("log")}, {_version("inbox")}
FROM (SELECT 1)
LEFT JOIN turnlog_leases AS lease ON lease.session = ?1
LEFT JOIN turnlog_logs AS log ON log.session = ?1 AND log.part = ?2
LEFT JOIN turnlog_logs AS inbox ON inbox.session = ?1 AND inbox.part = '{INBOX}'
"""
# These give one row for many logs, since the thread has to wait for the GIL after each row.
_HEADS = f"""
SELECT json_group_array(json_array(coalesce(number, 0), coalesce(log.id, ''), {_version("log")}))
FROM json_each(?) LEFT JOIN turnlog_logs AS log
ON session = substr(value, 1, 32) AND part = substr(value, 33)
"""
# An entry of more than ?2 bytes is left empty.
_ENTRIES = """
SELECT json_group_array(CASE WHEN length(body) <= ?2 THEN length(body) ELSE 0 END),
    CAST(coalesce(group_concat(CASE WHEN length(body) <= ?2 THEN body ELSE '' END, x'0a'), '')
        AS BLOB)
FROM json_each(?1) CROSS JOIN turnlog_entries
ON place > json_extract(value, '$[0]') AND place <= json_extract(value, '$[1]')
"""
_LIST = """
INSERT INTO turnlog_sessions VALUES (?1, ?2, ?3, ?4, ?5, ?6)
ON CONFLICT (id) DO UPDATE SET status = ?3, updated_at = ?4, due = ?5, info = ?6
"""
_LEASE = """
INSERT INTO turnlog_leases VALUES (?1, ?2, ?3 + ?4)
ON CONFLICT (session) DO UPDATE SET owner = ?2, expires = ?3 + ?4 WHERE owner = ?2 OR expires <= ?3
"""


def read(db: Connection, session: str, part: str, after: int, limit: int) -> Page:
    [(_, number, log_id, version, inbox_version)] = db.execute(_STATE, (session, part))
    last = min(version, after + limit)
    if last <= after:
        return Page(log_id, version, (), inbox_version)
    rows = db.execute(
        f"SELECT place % {_SPAN}, CAST(body AS BLOB) FROM turnlog_entries "
        "WHERE place > ? AND place <= ? ORDER BY place",
        (number * _SPAN + after, number * _SPAN + last),
    )
    with closing(rows):
        return Page(log_id, version, page_of(rows, after, last), inbox_version)


def read_many(db: Connection, logs: list[tuple[str, str, int]], limit: int) -> list[Page]:
    [(listed,)] = db.execute(_HEADS, (_json([session + part for session, part, _ in logs]),))
    heads, spans = msgspec.json.decode(listed), []
    for (number, _, version), (_, _, after) in zip(heads, logs, strict=True):
        start = number * _SPAN + after
        spans.append((start, start + min(max(version - after, 0), limit)))
    counts = [end - start for start, end in spans]
    share = min(PAGE_BYTES // max([1, *counts]), _MOST_JOINED // (sum(counts) + 1))
    [(listed, joined)] = db.execute(_ENTRIES, (_json(spans), share))
    sizes = msgspec.json.decode(listed)
    if len(sizes) != sum(counts) or sum(sizes) + max(len(sizes) - 1, 0) != len(joined):
        return [read(db, *log, limit) for log in logs]  # an entry is missing or damaged
    unread, cut, pages = iter(sizes), BytesIO(joined).read, []
    for log, (_, log_id, version), count in zip(logs, heads, counts, strict=True):
        own = [*islice(unread, count)]
        entries = Lines(cut(sum(own) + count), own)
        pages.append(Page(log_id, version, entries) if all(own) else read(db, *log, limit))
    return pages


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def append(db: Connection, session: str, part: str, batch: Batch) -> int:
    [(holder, number, log_id, version, inbox_version)] = db.execute(_STATE, (session, part))
    if conflict := refusal(batch, holder, log_id, version, inbox_version):
        raise conflict
    if number is None:
        number = db.execute(
            "INSERT INTO turnlog_logs VALUES (NULL, ?, ?, ?)", (session, part, batch.log_id)
        ).lastrowid
    db.executemany(
        "INSERT INTO turnlog_entries VALUES (?, ?)",
        enumerate(batch.entries, number * _SPAN + version + 1),
    )
    if batch.info:
        db.execute(_LIST, (session, *listing.row(batch.info)))
    if batch.info and batch.info.labels:
        db.execute("DELETE FROM turnlog_labels WHERE session = ?", (session,))
        db.executemany(
            "INSERT INTO turnlog_labels VALUES (?, ?, ?)",
            [(session, label, batch.info.updated_at) for label in label_ids(batch.info.labels)],
        )
    if batch.release:
        _release(db, session)
    if part or not batch.release:
        _announce(db, session + part)
    return int(version) + len(batch.entries) if part == INBOX else int(inbox_version)


def overwrite(
    db: Connection, session: str, part: str, batch: Batch, entries: Mapping[int, bytes]
) -> None:
    append(db, session, part, batch)
    [(_, log, *_)] = db.execute(_STATE, (session, part))
    db.executemany(
        "UPDATE turnlog_entries SET body = ? WHERE place = ?",
        [(data, log * _SPAN + number) for number, data in entries.items()],
    )


def logs(db: Connection, session: str, part: str) -> list[tuple[str, str]]:
    """Some of the logs that follow this one."""
    return db.execute(
        "SELECT session, part FROM turnlog_logs WHERE (session, part) > (?, ?) "
        "ORDER BY session, part LIMIT 1000",
        (session, part),
    ).fetchall()


def lease(db: Connection, session: str, owner: str, seconds: float) -> bool:
    return db.execute(_LEASE, (session, owner, time.time(), seconds)).rowcount == 1


def acquire(
    db: Connection, session: str, part: str, owner: str, seconds: float, after: int, limit: int
) -> Page | None:
    return read(db, session, part, after, limit) if lease(db, session, owner, seconds) else None


def renew(db: Connection, session: str, owner: str, seconds: float) -> bool:
    held = db.execute(
        "UPDATE turnlog_leases SET expires = ? WHERE session = ? AND owner = ?",
        (time.time() + seconds, session, owner),
    ).rowcount
    if held and not seconds:
        _release(db, session)
    return held == 1


def renew_many(db: Connection, leases: list[tuple[str, str]], seconds: float) -> list[bool]:
    return [renew(db, session, owner, seconds) for session, owner in leases]


def delete(db: Connection, session: str, part: str) -> None:
    logs = db.execute(
        "SELECT number, part FROM turnlog_logs WHERE session = ? AND ? IN ('', part)",
        (session, part),
    )
    for number, name in logs.fetchall():
        db.execute("DELETE FROM turnlog_logs WHERE number = ?", (number,))
        db.execute(
            "DELETE FROM turnlog_entries WHERE place > ? AND place < ?",
            (number * _SPAN, (number + 1) * _SPAN),
        )
        _announce(db, session + name)
    if not part:
        db.execute("DELETE FROM turnlog_sessions WHERE id = ?", (session,))
        _release(db, session)


def sessions(db: Connection, query: Query) -> list[tuple[str, bytes]]:
    return db.execute(*listing.select(query, "?", "CAST(info AS BLOB)")).fetchall()


def changes(db: Connection, seen: int | None) -> tuple[int, set[str] | None]:
    """The number of the latest change, and the topics since `seen`: `None` if they are unknown."""
    if seen is None:
        [(latest,)] = db.execute("SELECT coalesce(max(number), 0) FROM turnlog_changes")
        return latest, None
    rows = db.execute(
        "SELECT number, topic FROM turnlog_changes WHERE number > ? ORDER BY number", (seen,)
    ).fetchall()
    latest = rows[-1][0] if rows else seen
    return latest, {topic for _, topic in rows} if len(rows) == latest - seen else None


def _release(db: Connection, session: str) -> None:
    db.execute("DELETE FROM turnlog_leases WHERE session = ?", (session,))
    _announce(db, session)


def _announce(db: Connection, topic: str) -> None:
    number = db.execute("INSERT INTO turnlog_changes VALUES (NULL, ?)", (topic,)).lastrowid or 0
    if number % 256 == 0:
        db.execute("DELETE FROM turnlog_changes WHERE number <= ?", (number - _CHANGES_KEPT,))
