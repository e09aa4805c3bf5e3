"""Brings a history in from AgentScope, an OpenAI or Anthropic message list, or an export."""

import asyncio
import os
import re
from collections.abc import Collection
from itertools import chain
from typing import Any

from turnlog.errors import InvalidInput
from turnlog.importing import files
from turnlog.importing.builder import HistoryBuilder
from turnlog.importing.entries import entries_of
from turnlog.importing.layouts import read_history
from turnlog.session.answers import Pending
from turnlog.session.messages import Record, new_id
from turnlog.sessions import Sessions
from turnlog.verbs.connected import DEFAULT_USER

__all__ = ["Imported", "import_history"]


class Imported(Record, frozen=True):
    """What an import made.

    Attributes:
        pending: The calls that wait for an answer.
        notes: What was mended or left out, a line each.
    """

    session: str
    user: str
    pending: list[Pending]
    notes: list[str]


async def import_history(
    source: str | os.PathLike[str] | bytes | list[Any] | dict[str, Any],
    into: Sessions,
    *,
    session: str | None = None,
    user: str | None = None,
    external: Collection[str] = (),
) -> Imported:
    """Make a session from a history, whole or not at all. It runs no tool and overwrites nothing.

    Args:
        source: A file's path, its bytes, or its JSON value.
        into: An `Agent`, or the `Sessions` of a store.
        session: By default the file's own, or else a new one. Of a user's export, the one to take.
        user: By default the file's own, or else `"default"`.
        external: Tools whose calls in the last step wait for a result, if they have none.

    Returns:
        The session's names and waits, with notes on what was mended or left out.

    Raises:
        InvalidInput: The history cannot be read, or the session exists.
    """
    data = await asyncio.to_thread(files.load, source)
    documents = files.documents(data)
    first = next(documents)
    if all(map(first.has, ("user", "sessions", "notes"))):
        data = _one_session(data, first.need(list, "sessions"), session)
        first = next(files.documents(data))
    if isinstance(header := first.value, dict) and "turnlog" in header:
        session = await into.restore(data, session=session, user=user)
        user, notes = header["user"] if user is None else user, []
    else:
        tools = {external} if isinstance(external, str) else set(external)
        history = HistoryBuilder()
        try:
            await asyncio.to_thread(read_history, chain([first], documents), history)
            entries = await asyncio.to_thread(entries_of, history, tools)
            session = (history.session or new_id("session")) if session is None else session
            user = (history.user or DEFAULT_USER) if user is None else user
            await into.create(entries, session=session, user=user)
        except RecursionError as error:
            raise InvalidInput("The history holds a value that is nested too deeply.") from error
        notes = history.notes.lines()
    return Imported(session, user, await into.pending(session, user=user), notes)


def _one_session(data: bytes, names: list[Any], session: str | None) -> bytes:
    """A session's own export, out of what `export_user` wrote."""
    exports = re.split(rb'(?m)^(?=\{"turnlog":)', data)[1:]
    for export in exports if session in names else ():
        if next(files.documents(export)).get(str, "session") == session:
            return export
    raise InvalidInput(
        f"This is the export of a user, and an import makes one session. Name one that the file "
        f"holds with --session or session=. It lists {names!r:.300}."
    )
