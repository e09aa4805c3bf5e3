"""The operations on operators' notes, which neither the user nor the model ever sees."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from turnlog import Conflict, InvalidInput
from turnlog.log.logs import known, read_stored
from turnlog.server.api.operation import Call, Operations
from turnlog.session.messages import new_id
from turnlog.stores.protocol import Batch

operations = Operations()

NOTES = "operator_notes"  # a part of the session, so it is encrypted and deleted with it


class Note(Struct):
    """An operator's note on a session."""

    id: str
    text: str
    by: str
    at: float


class _Stored(Struct):
    """`log_id` keeps a note that raced with a deletion out of a later session of that name."""

    log_id: str
    note: Note


class Notes(Struct):
    """A session's notes, oldest first."""

    notes: list[Note]


@operations.at("GET", "/sessions/{session}/notes")
async def list_notes(call: Call) -> Notes:
    """Read the operators' private notes on a session. Operators only."""
    return Notes(await _read(call, await _log_id(call)))


class Noting(Struct, forbid_unknown_fields=True):
    """A note. If the session already has one with this `id`, nothing is added."""

    text: Annotated[str, Meta(max_length=10_000)]
    id: Annotated[str, Meta(max_length=100)] | None = None


@operations.at("POST", "/sessions/{session}/notes", 204)
async def add_note(call: Call, body: Noting) -> None:
    """Add a private note to a session, even while a turn runs. Operators only."""
    log_id, store, key = await _log_id(call), call.agent.store, call.key.sibling(NOTES)
    if not body.text.strip():
        raise InvalidInput("A note needs some text.")
    note = Note(body.id or new_id("note"), body.text, call.caller.user, await call.agent.now())
    entry = msgspec.json.encode(_Stored(log_id, note))
    while True:
        page = await store.read(key, 0, 0)
        if any(each.id == note.id for each in await _read(call, log_id)):
            return
        with suppress(Conflict):
            await store.append(key, Batch(page.log_id or new_id("log"), page.version, [entry]))
            return


async def _log_id(call: Call) -> str:
    call.require_operator("read or write private notes")
    return known(call.key, await call.agent.store.read(call.key, 0, 0)).log_id


async def _read(call: Call, log_id: str) -> list[Note]:
    entries = await read_stored(call.agent.store, call.key.sibling(NOTES))
    stored = (msgspec.json.decode(entry, type=_Stored) for entry in entries)
    return [each.note for each in stored if each.log_id == log_id]
