"""The worklist: all that needs a person, in any session. The console shows it as its inbox."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from turnlog.errors import IllegalEntry, UnknownSession, UnreadableLog
from turnlog.feed.projection import Projection, catch_up
from turnlog.feed.updates import Cursor, Update
from turnlog.log.logs import Logs
from turnlog.session import entries as e
from turnlog.session.answers import Pending, Unresolved
from turnlog.session.history import without_withdrawn
from turnlog.session.labels import UNRESOLVED
from turnlog.session.messages import Message
from turnlog.session.result import located
from turnlog.stores.changes import Change
from turnlog.stores.database import Database, Dialect, Statement
from turnlog.stores.pages import read_range
from turnlog.stores.protocol import Key, Query, SessionInfo

Kind = Literal["approval", "external", "input", "unknown", "reply"]
FOR_OPERATORS: tuple[Kind, ...] = ("unknown", "reply")

AT_ONCE = 64  # sessions
_LOOK_BACK = 50  # entries, for the first message that nobody has replied to


class Work(NamedTuple):
    """One thing for a person to do, since a time in Unix seconds."""

    since: float
    id: str
    kind: Kind
    subject: Pending | Unresolved | Message


class Row(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A piece of work in the list, which holds none of its text."""

    since: float
    id: str
    kind: Kind
    user: str
    session: str
    labels: dict[str, str]
    operator: str | None  # so that a takeover changes the list, as it changes who may answer

    @property
    def place(self) -> tuple[float, str, str, str]:
        """Rows are in the order of this."""
        return self.since, self.id, self.user, self.session


class _Rows(Update):
    rows: list[Row] = []


class Worklist(Projection):
    """It reads only the logs whose row in the list of sessions suggests some work."""

    name = "worklist"
    tables = ("turnlog_worklist",)

    def schema(self, dialect: Dialect) -> list[str]:
        return ["CREATE TABLE turnlog_worklist (session text PRIMARY KEY, work text NOT NULL)"]

    async def read(self, logs: Logs, changes: Sequence[Change]) -> list[Update]:
        updates: list[Update] = []
        for start in range(0, len(changes), AT_ONCE):
            some = changes[start : start + AT_ONCE]
            updates += await asyncio.gather(*(_rows_of(logs, change) for change in some))
        return updates

    async def statements(self, db: Database, updates: Sequence[Update]) -> list[Statement]:
        listed = [each for each in updates if isinstance(each, _Rows) and each.rows]
        values = [(each.id, msgspec.json.encode(each.rows).decode()) for each in listed]
        return [
            ("DELETE FROM turnlog_worklist WHERE session = $1", [(each.id,) for each in updates]),
            ("INSERT INTO turnlog_worklist VALUES ($1, $2)", values),
        ]


WORKLIST = Worklist()

_decode_rows = msgspec.json.Decoder(list[Row]).decode


async def all_work(logs: Logs) -> list[Row]:
    """The rows of all sessions, whatever the scope, oldest first."""
    db = await catch_up(logs, WORKLIST)
    stored = await db.fetch("SELECT work FROM turnlog_worklist")
    return sorted((row for (rows,) in stored for row in _decode_rows(rows)), key=lambda r: r.place)


async def longest_waiting(logs: Logs, user: str | None, sessions: int) -> list[Row]:
    """The waits of the sessions that have stood still longest, oldest first. It needs no index."""
    waiting = [info async for info in logs.scan(Query(user, "waiting"))]
    found = await asyncio.gather(*(_rows_in(logs, info) for info in waiting[-sessions:]))
    waits = (row for rows in found for row in rows if row.kind not in FOR_OPERATORS)
    return sorted(waits, key=lambda row: row.place)


async def work_in(logs: Logs, key: Key) -> tuple[str, str | None, list[Work]]:
    """A session's title, who has taken it over, and its work. One that cannot be read has none."""
    with suppress(UnknownSession, UnreadableLog, IllegalEntry):
        async with logs.reading(key) as log:
            state = log.state
            title, operator, version = state.title, state.operator, state.version
            waits = located(state.pending, key.user, key.session)
            work = [Work(wait.created_at, wait.id, wait.kind, wait) for wait in waits]
            for call in state.unresolved.values():
                call = call.replace(user=key.user, session=key.session)
                work.append(Work(call.at, call.id, "unknown", call))
        if operator is not None:
            work += await _unanswered(logs, key, version)
        return title, operator, work
    return "", None, []


async def _rows_of(logs: Logs, change: Change) -> Update:
    key, info = change.key or Key("", ""), change.info
    update = _Rows(change, key, info, Cursor(), reset=info is None)
    if info and _may_have_work(info):
        update.rows = await _rows_in(logs, info)
    return update


async def _rows_in(logs: Logs, info: SessionInfo) -> list[Row]:
    _, operator, work = await work_in(logs, Key(info.user, info.session))
    return [Row(*each[:3], info.user, info.session, info.labels, operator) for each in work]


def _may_have_work(info: SessionInfo) -> bool:
    has_unknown_call = UNRESOLVED.items() <= info.labels.items()
    return info.status != "idle" or info.operator is not None or has_unknown_call


async def _unanswered(logs: Logs, key: Key, version: int) -> list[Work]:
    """The user's first message since anyone last spoke to them, if there is one."""
    page = await read_range(logs.store, key, max(version - _LOOK_BACK, 0), _LOOK_BACK)
    first: list[Work] = []
    for entry in reversed(without_withdrawn(map(e.decode, page.entries))):
        if isinstance(entry, e.Said | e.Replied) and entry.message.role == "assistant":
            break
        if isinstance(entry, e.Said) and entry.message.role == "user":
            first = [Work(entry.at, entry.message.id, "reply", entry.message)]
    return first
