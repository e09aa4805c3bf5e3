"""The operations on operators' notes, which neither the user nor the model ever sees."""

from typing import Annotated

from msgspec import Meta, Struct

from turnlog import InvalidInput
from turnlog.log import operator_notes
from turnlog.log.logs import known
from turnlog.log.operator_notes import Note
from turnlog.server.api.operation import Call, Operations
from turnlog.session.messages import new_id

operations = Operations()


class Notes(Struct):
    """A session's notes, oldest first."""

    notes: list[Note]


@operations.at("GET", "/sessions/{session}/notes")
async def list_notes(call: Call) -> Notes:
    """Read the operators' private notes on a session. Operators only."""
    await _log_id(call)
    return Notes(await operator_notes.read(call.agent.store, call.key))


class Noting(Struct, forbid_unknown_fields=True):
    """A note. If the session already has one with this `id`, nothing is added."""

    text: Annotated[str, Meta(max_length=10_000)]
    id: Annotated[str, Meta(max_length=100)] | None = None


@operations.at("POST", "/sessions/{session}/notes", 204)
async def add_note(call: Call, body: Noting) -> None:
    """Add a private note to a session, even while a turn runs. Operators only."""
    log_id = await _log_id(call)
    if not body.text.strip():
        raise InvalidInput("A note needs some text.")
    note = Note(body.id or new_id("note"), body.text, call.caller.user, await call.agent.now())
    await operator_notes.add(call.agent.store, call.key, log_id, note)


async def _log_id(call: Call) -> str:
    call.require_operator("read or write private notes")
    return known(call.key, await call.agent.store.read(call.key, 0, 0)).log_id
