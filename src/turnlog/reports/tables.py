"""The SQL tables behind reports, kept up from the feed.

One has a row for each fact. Another has their sums by day: of all sessions, and of those with
each label. So a month's report reads as much of a large store as of a small one.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import msgspec

from turnlog.feed.projection import Projection
from turnlog.feed.updates import Update
from turnlog.reports.facts import NOTHING, Amounts, Cell, Fact, FactReader
from turnlog.stores.database import Database, Dialect, Statement
from turnlog.stores.keys import user_id

DAY = 86_400

SESSIONS, LABELS, FACTS, TOTALS = (
    f"turnlog_report_{name}" for name in ("sessions", "labels", "facts", "totals")
)
CELL = ", ".join(Cell._fields)
AMOUNTS = ", ".join(Amounts._fields)

_TOTAL = f"pair, day, {CELL}"  # what tells one total from another

Labels = dict[str, str]


def digest(*texts: str) -> str:
    """Stands in an index for a label's name, for its name and value, or with neither for all."""
    return blake2b(ascii(texts).encode(), digest_size=12).hexdigest()


def _label_columns(*pair: str) -> tuple[str, str, str]:
    """`label`, `value` and `pair`. The value is JSON, since Postgres takes no U+0000."""
    return digest(*pair[:1]), json.dumps(pair[-1] if pair else None), digest(*pair)


class ReportTables(Projection):
    """Facts, and their totals."""

    name = "report"
    version = 3
    tables = (SESSIONS, LABELS, FACTS, TOTALS)

    def schema(self, dialect: Dialect) -> list[str]:
        clustered = " WITHOUT ROWID" if dialect == "sqlite" else ""
        text = "TEXT" if dialect == "sqlite" else 'TEXT COLLATE "C"'
        label = f"label {text}, value {text}, pair {text}"
        figures = f"day INTEGER, kind {text}, model {text}, name {text}, bucket INTEGER, "
        figures += ", ".join(f"{name} BIGINT" for name in Amounts._fields)
        return [
            f"CREATE TABLE {SESSIONS} (id {text} PRIMARY KEY, labels TEXT, reader TEXT){clustered}",
            f"CREATE TABLE {LABELS} (session {text}, {label}, PRIMARY KEY (session, label))"
            + clustered,
            f"CREATE INDEX {LABELS}_by_pair ON {LABELS} (pair)",
            f"CREATE TABLE {FACTS} (session {text}, id {text}, owner {text}, counted INTEGER, "
            f"at DOUBLE PRECISION, {figures}, PRIMARY KEY (session, id))",
            f"CREATE INDEX {FACTS}_by_id ON {FACTS} (id)",
            f"CREATE INDEX {FACTS}_by_owner ON {FACTS} (owner, at)",
            f"CREATE INDEX {FACTS}_by_time ON {FACTS} (at)",
            f"CREATE TABLE {TOTALS} ({label}, {figures}, PRIMARY KEY ({_TOTAL})){clustered}",
            f"CREATE INDEX {TOTALS}_by_day ON {TOTALS} (label, day)",
        ]

    async def statements(self, db: Database, updates: Sequence[Update]) -> list[Statement]:
        batch = _Batch(db)
        await batch.read(updates)
        return [*batch.session_statements(), *batch.fact_statements(), *batch.total_statements()]


@dataclass
class _Side:
    """The part of the tables that a batch touches, before it or after.

    Attributes:
        facts: By their id, then by session: a session's copies have its facts too.
    """

    labels: dict[str, Labels] = field(default_factory=dict)
    facts: defaultdict[str, dict[str, Fact]] = field(default_factory=lambda: defaultdict(dict))

    def counted(self) -> Iterable[tuple[Labels, Fact]]:
        """Each fact once, with the labels of the session in which it counts."""
        for copies in filter(None, self.facts.values()):
            session = _counting(copies)
            yield self.labels[session], copies[session]


class _Batch:
    """What some updates change in the tables."""

    def __init__(self, db: Database) -> None:
        self._db, self._old, self._new = db, _Side(), _Side()
        self._readers: dict[str, FactReader] = {}
        self._owners: dict[str, str] = {}
        self._updated: set[str] = set()

    async def read(self, updates: Sequence[Update]) -> None:
        """Work out both sides."""
        self._updated = {update.id for update in updates}
        await self._load_sessions(self._updated)
        forgotten = {update.id for update in updates if update.reset}
        found = {update.id: self._facts_of(update) for update in updates}
        old, new = self._old, self._new
        moved = [id for id in old.labels if id in forgotten or old.labels[id] != new.labels.get(id)]
        ids = {id for (id,) in await self._select(f"id FROM {FACTS}", "session", moved)}
        await self._load_facts(ids | {fact.id for facts in found.values() for fact in facts})
        new.labels = {id: old.labels[id] for id in old.labels.keys() - self._updated} | new.labels
        for id, copies in old.facts.items():
            new.facts[id] = {s: fact for s, fact in copies.items() if s not in forgotten}
        for session, facts in found.items():
            for fact in facts:
                new.facts[fact.id][session] = fact

    def session_statements(self) -> list[Statement]:
        """Replace the rows of the sessions that were updated."""
        old, labels = self._old.labels, self._new.labels
        gone = [(id,) for id in self._updated if id in old]
        kept = [id for id in self._updated if id in labels]
        rows = [(id, _json(labels[id]), _json(self._readers[id])) for id in kept]
        pairs = [(id, *_label_columns(*pair)) for id in kept for pair in labels[id].items()]
        return [
            (f"DELETE FROM {SESSIONS} WHERE id = $1", gone),
            (f"DELETE FROM {LABELS} WHERE session = $1", gone),
            (f"INSERT INTO {SESSIONS} VALUES ($1, $2, $3)", rows),
            (f"INSERT INTO {LABELS} VALUES ($1, $2, $3, $4)", pairs),
        ]

    def fact_statements(self) -> list[Statement]:
        """Replace the facts that have changed."""
        gone, rows = list[Any](), list[Any]()
        for id, copies in self._new.facts.items():
            if copies != (before := self._old.facts.get(id, {})):
                gone += [(session, id) for session in before]
                counting = _counting(copies) if copies else None
                for session, (_, at, cell, amounts) in copies.items():
                    head = (session, id, self._owners[session], int(session == counting))
                    rows.append((*head, at, int(at // DAY), *cell, *amounts))
        width = 6 + len(Cell._fields) + len(Amounts._fields)
        return [
            (f"DELETE FROM {FACTS} WHERE session = $1 AND id = $2", gone),
            (f"INSERT INTO {FACTS} VALUES ({_places(width)})", rows),
        ]

    def total_statements(self) -> list[Statement]:
        """Take the old side out of the totals, and put the new one in."""
        changes: dict[tuple[Any, ...], Amounts] = {}
        for side, sign in (self._old, -1), (self._new, 1):
            for labels, fact in side.counted():
                for pair in ((), *labels.items()):
                    total = (pair, int(fact.at // DAY), *fact.cell)
                    changes[total] = changes.get(total, NOTHING).plus(fact.amounts, sign)
        rows: list[tuple[Any, ...]] = [
            (*_label_columns(*pair), *rest, *amounts)
            for (pair, *rest), amounts in changes.items()
            if any(amounts)
        ]
        names = _TOTAL.split(", ")
        width = 2 + len(names)
        added = ", ".join(f"{n} = {TOTALS}.{n} + excluded.{n}" for n in Amounts._fields)
        same = " AND ".join(f"{name} = ${n}" for n, name in enumerate(names, 1))
        return [
            (
                f"INSERT INTO {TOTALS} VALUES ({_places(width + len(Amounts._fields))}) "
                f"ON CONFLICT ({_TOTAL}) DO UPDATE SET {added}",
                rows,
            ),
            (  # so that an erased user's labels leave no trace
                f"DELETE FROM {TOTALS} WHERE {same} AND number = 0",
                [row[2:width] for row in rows if Amounts(*row[width:]).number < 0],
            ),
        ]

    def _facts_of(self, update: Update) -> list[Fact]:
        if update.info is None:
            return []
        if update.reset or update.id not in self._readers:
            self._readers[update.id] = FactReader()
        self._new.labels[update.id] = update.info.labels
        self._owners[update.id] = user_id(update.key.user)
        reader, facts = self._readers[update.id], list[Fact]()
        for stretch in update.stretches:
            key = update.key.sibling(stretch.path[-1][0]) if stretch.path else update.key
            for position, entry in enumerate(stretch.entries, stretch.first):
                facts += reader.read(key, entry, position)
        return facts

    async def _load_sessions(self, ids: Iterable[str]) -> None:
        rows = await self._select(f"id, labels, reader FROM {SESSIONS}", "id", ids)
        for id, labels, reader in rows:
            self._old.labels[id] = json.loads(labels)
            self._readers[id] = msgspec.json.decode(reader, type=FactReader)

    async def _load_facts(self, ids: Iterable[str]) -> None:
        columns, sessions = f"session, owner, id, at, {CELL}, {AMOUNTS}", set[str]()
        for session, owner, id, at, *rest in await self._select(
            f"{columns} FROM {FACTS}", "id", ids
        ):
            cell, amounts = Cell(*rest[: len(Cell._fields)]), Amounts(*rest[len(Cell._fields) :])
            self._old.facts[id][session] = Fact(id, at, cell, amounts)
            self._owners[session] = owner
            sessions.add(session)
        await self._load_sessions(sessions - self._updated)

    async def _select(self, what: str, column: str, among: Iterable[str]) -> list[Any]:
        return await self._db.fetch_among(f"SELECT {what} WHERE {column} IN", list(among))


def _counting(copies: dict[str, Fact]) -> str:
    """The session in which a fact counts. Only a rating can be later in one than in another."""
    return min(copies, key=lambda session: (-copies[session].at, session))


def _places(count: int) -> str:
    return ", ".join(f"${number}" for number in range(1, count + 1))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


REPORT_TABLES = ReportTables()
