"""The search index: for each session the set of its terms, in FTS5 or under a GIN index."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence
from typing import Any

import msgspec

from turnlog.errors import InvalidInput
from turnlog.feed.projection import Projection
from turnlog.feed.terms import hashed, terms_of
from turnlog.feed.updates import Path, Update
from turnlog.session import entries as e
from turnlog.session.history import standing, without_withdrawn
from turnlog.session.messages import ToolResult
from turnlog.session.prompts import stays_with_original
from turnlog.session.redaction import MARK
from turnlog.stores import listing
from turnlog.stores.database import Database, Dialect, Statement
from turnlog.stores.keys import label_ids, session_id
from turnlog.stores.protocol import Query, SessionInfo

MAX_QUERY = 1000  # characters
RECENT = 2000  # sessions, among which Postgres looks for a common word before it asks its index
COMMON = 5  # matches among those

# A session's place is the time of its last write in microseconds, or the next that is free.
_SPREAD = 100_000

_SCHEMAS = {
    "sqlite": [
        "CREATE TABLE turnlog_search (place INTEGER PRIMARY KEY, session TEXT NOT NULL UNIQUE, "
        "info BLOB NOT NULL, terms TEXT NOT NULL)",
        "CREATE VIRTUAL TABLE turnlog_terms USING fts5"
        "(terms, content='', detail=none, columnsize=0, tokenize=ascii)",
    ],
    "postgres": [
        "CREATE TABLE turnlog_search (place bigint PRIMARY KEY, session text NOT NULL UNIQUE, "
        "info bytea NOT NULL, terms bigint[] NOT NULL)",
        "CREATE INDEX turnlog_by_term ON turnlog_search USING gin (terms) "
        "WITH (gin_pending_list_limit = 512)",
    ],
}
_TERMS = {"sqlite": "terms", "postgres": "array_to_string(terms, ' ')"}
_INSERT = {
    "sqlite": "INSERT INTO turnlog_search VALUES ($1, $2, $3, $4)",
    "postgres": "INSERT INTO turnlog_search "
    "VALUES ($1, $2, $3, string_to_array($4, ' ')::bigint[])",
}
_UNINDEX = """
INSERT INTO turnlog_terms (turnlog_terms, rowid, terms)
SELECT 'delete', place, terms FROM turnlog_search WHERE session = $1
"""
# FTS5 keeps deleted terms until it merges their segments. This does up to 2,000 pages of that.
_MERGE = "INSERT INTO turnlog_terms (turnlog_terms, rank) VALUES ('merge', -2000)"
_MATCH = """
SELECT place, info FROM turnlog_terms CROSS JOIN turnlog_search ON place = turnlog_terms.rowid
WHERE turnlog_terms MATCH $1 AND turnlog_terms.rowid < $2 AND turnlog_terms.rowid >= $3
ORDER BY turnlog_terms.rowid DESC LIMIT $4
"""

_decode_info = msgspec.json.Decoder(SessionInfo).decode


class SearchIndex(Projection):
    """A term's field is `said` for what an end user sees, and `hidden` for the rest."""

    name = "search"
    version = 2
    tables = ("turnlog_terms", "turnlog_search")

    def schema(self, dialect: Dialect) -> list[str]:
        return _SCHEMAS[dialect]

    def starts_over(self, entry: e.Entry) -> bool:
        return isinstance(entry, e.Redacted) or _takes_back(entry)

    def purges(self, dialect: Dialect) -> list[str]:
        return [_MERGE] if dialect == "sqlite" else []

    async def statements(self, db: Database, updates: Sequence[Update]) -> list[Statement]:
        stored = f"SELECT session, info, {_TERMS[db.dialect]} FROM turnlog_search WHERE session IN"
        known = {row[0]: row[1:] for row in await db.fetch_among(stored, [u.id for u in updates])}
        listed = [(update, update.info) for update in updates if update.info]
        terms = await asyncio.to_thread(
            lambda: [_terms(update, info, known.get(update.id)) for update, info in listed]
        )
        places = await _free_places(db, [info for _, info in listed], known.keys())
        rows = sorted(
            (place, update.id, listing.encode_info(info), " ".join(map(str, found)))
            for place, (update, info), found in zip(places, listed, terms, strict=True)
        )
        stale = [(id,) for id in known]
        statements: list[Statement] = [
            ("DELETE FROM turnlog_search WHERE session = $1", stale),
            (_INSERT[db.dialect], rows),
        ]
        if db.dialect == "sqlite":
            index = "INSERT INTO turnlog_terms (rowid, terms) VALUES ($1, $2)"
            return [(_UNINDEX, stale), *statements, (index, [(r[0], r[3]) for r in rows])]
        return statements


SEARCH = SearchIndex()


def _terms(update: Update, info: SessionInfo, known: Sequence[Any] | None) -> set[int]:
    terms: set[int] = set()
    if known and not update.reset:
        terms = set(map(int, known[1].split())) - attributes_of(_decode_info(known[0]))
    shown, others = list[object](), list[object]()
    for entry, path in _standing(update.entries):
        if isinstance(entry, e.Settled) and _has_failed(entry.result):
            terms |= hashed("failed", [entry.result.name])
        for value, is_shown in _contents(entry):
            (shown if is_shown and not path else others).append(value)
    said, hidden = (set(terms_of("\n".join(_values(each)))) for each in (shown, others))
    return terms | hashed("said", said) | hashed("hidden", hidden - said) | attributes_of(info)


def attributes_of(of: SessionInfo | Query) -> set[int]:
    """The terms by which a search is filtered."""
    values = {"user": of.user, "status": of.status, "reason": of.reason}
    named = [f"{name}:{value}" for name, value in values.items() if value is not None]
    return hashed("attribute", [*named, *label_ids(of.labels)])


def _has_failed(result: ToolResult) -> bool:
    """A call that a fork has left behind goes on in the original."""
    return result.status in ("error", "unknown") and not stays_with_original(result.reason)


def _takes_back(entry: e.Entry) -> bool:
    return type(entry) is e.Rewound or (type(entry) is e.Withheld and bool(entry.withdrawn))


def _standing(entries: list[tuple[e.Entry, Path]]) -> list[tuple[e.Entry, Path]]:
    """The entries that no rewind or withdrawal has taken back, each with its path."""
    own = [entry for entry, path in entries if not path]
    if not any(map(_takes_back, own)):
        return entries
    own = without_withdrawn(own)
    said = {entry.message.id for entry in own if type(entry) is e.Said}  # so no longer queued
    own = [one for one in standing(own) if type(one) is not e.Queued or one.message.id not in said]
    calls = {entry.id for entry in own if type(entry) is e.Started}
    below = [(entry, path) for entry, path in entries if path and path[0][0] in calls]
    return [*((entry, ()) for entry in own), *below]


def _contents(entry: e.Entry) -> Iterator[tuple[object, bool]]:
    """An entry's JSON values, and whether an end user sees each under any policy."""
    if isinstance(entry, e.Said | e.Queued | e.Replied):
        yield entry.message.text, entry.message.role != "system"
        for call in entry.message.calls:
            yield [call.name, call.args], False
    elif isinstance(entry, e.Resolved):
        yield entry.answer.output, False
    elif isinstance(entry, e.Settled):
        yield entry.result.answer, True
        yield [entry.result.output, entry.result.edited_args], False


def _values(value: object) -> Iterator[str]:
    """The texts and numbers in a JSON value, but for the mark that a redaction leaves."""
    unread = [value]
    while unread:
        if isinstance(found := unread.pop(), (str, int, float)):
            if found != MARK:
                yield str(found)
        elif isinstance(found, list):
            unread += found
        elif isinstance(found, dict):
            unread += [*found, *found.values()]


def place_of(time: float) -> int:
    """The first place in the index for a session that was last written then."""
    return int(min(max(time, 0), 2**42) * 1e6)


async def _free_places(db: Database, infos: list[SessionInfo], freed: Collection[str]) -> list[int]:
    taken: set[int] = set()
    while True:
        places: dict[int, None] = {}
        for info in infos:
            place = place_of(info.updated_at)
            while place in taken or place in places:
                place += 1
            places[place] = None
        rows = await db.fetch_among(
            "SELECT place, session FROM turnlog_search WHERE place IN", [*places]
        )
        if not (clashes := {place for place, session in rows if session not in freed}):
            return [*places]
        taken |= clashes


def conditions_of(
    text: object, query: Query, *, hidden: bool, failed_tool: str | None = None
) -> list[set[int]]:
    """Sets of terms. A session matches if it has one of each. With no word, there are none."""
    if not isinstance(text, str) or len(text) > MAX_QUERY:
        raise InvalidInput(
            f"A search must be text of {MAX_QUERY:,} characters at most, not {text!r:.80}."
        )
    words = [
        hashed("said", [term]) | hashed("hidden", [term] if hidden else [])
        for term in set(terms_of(text, is_query=True))
    ]
    if failed_tool is not None:
        words.append(hashed("failed", [failed_tool]))
    return words and words + [{term} for term in attributes_of(query)]


async def matches(
    db: Database, conditions: list[set[int]], query: Query
) -> AsyncGenerator[SessionInfo, None]:
    """The sessions that meet the conditions and pass the query's filters, latest first."""
    until = query.updated_before
    below, least = (
        2**63 - 1 if until is None else place_of(until) + _SPREAD,
        place_of(query.since or 0),
    )
    if after := query.after:
        sql = "SELECT place FROM turnlog_search WHERE session = $1"
        start, rows = place_of(after.updated_at), await db.fetch(sql, session_id(after))
        is_unmoved = rows and 0 <= rows[0][0] - start < _SPREAD
        below = min(below, rows[0][0] if is_unmoved else start)
    fetch = _sqlite_page if db.dialect == "sqlite" else _postgres_page
    while True:
        rows = await fetch(db, conditions, below, least, query.limit)
        for _, data in rows:
            if query.matches(info := _decode_info(data)):
                yield info
        if len(rows) < query.limit:
            return
        below = rows[-1][0]


async def _sqlite_page(
    db: Database, conditions: list[set[int]], below: int, least: int, limit: int
) -> Sequence[Sequence[Any]]:
    match = " AND ".join(f"({' OR '.join(map(str, terms))})" for terms in conditions)
    return await db.fetch(_MATCH, match, below, least, limit)


async def _postgres_page(
    db: Database, conditions: list[set[int]], below: int, least: int, limit: int
) -> Sequence[Sequence[Any]]:
    """Postgres cannot tell a rare term from a common one, so it is told which index to use."""
    match = " AND ".join(f"terms && '{{{','.join(map(str, terms))}}}'" for terms in conditions)
    recent = f"""
        SELECT place, info FROM (
            SELECT * FROM turnlog_search WHERE place < $1 AND place >= $2
            ORDER BY place DESC LIMIT $4
        ) AS recent WHERE {match} ORDER BY place DESC LIMIT $3
    """
    rows = await db.fetch(recent, below, least, limit, RECENT)
    if COMMON <= len(rows) < limit:  # going on should fill the page; the index gives all matches
        rows = await db.fetch(recent, below, least, limit, 2 * RECENT * limit // len(rows))
    if len(rows) == limit:
        return rows
    everywhere = f"""
        SELECT place, info FROM turnlog_search WHERE {match} AND place + 0 < $1 AND place + 0 >= $2
        ORDER BY place + 0 DESC LIMIT $3
    """
    return await db.fetch(everywhere, below, least, limit)
