"""The operations that export, erase and redact users' data. All are for operators only."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from turnlog import InvalidInput, Sessions
from turnlog.runtime.inputs import parse_labels
from turnlog.server.api.operation import Call, Operations

operations = Operations()


Scope = Annotated[
    str, Meta(description="`name:value`, to keep to one tenant's user. It may be repeated.")
]


class Person(Struct, forbid_unknown_fields=True):
    """Whose data. A filter that was passed over here would reach other tenants' users."""

    user: str | None = None
    scope: Scope | None = None


class UserExport(Struct):
    """A user's data: each of the JSON lines that `turnlog export-user` writes."""

    lines: list[Any]


@operations.at("GET", "/user/export")
async def export_user(call: Call, query: Person) -> UserExport:
    """Export all sessions and notes of the user whom `user` names. Operators only."""
    call.require_operator("export a user")
    export = await _within_scope(call).export_user(_named_user(query))
    return UserExport([_parsed(line) for line in export.splitlines()])


class Erased(Struct):
    """How many sessions were deleted."""

    sessions: int


@operations.at("DELETE", "/user")
async def erase_user(call: Call, query: Person) -> Erased:
    """Delete all sessions and notes of the user whom `user` names. Operators only.

    A running turn is cancelled. After an interruption, send the request again.
    """
    call.require_operator("erase a user")
    return Erased(await _within_scope(call).erase_user(_named_user(query)))


class Redaction(Struct, forbid_unknown_fields=True):
    """The message to remove."""

    message_id: str


@operations.at("POST", "/sessions/{session}/redactions", 204)
async def redact(call: Call, body: Redaction) -> None:
    """Remove what one message said from the store, once no turn runs. Operators only."""
    call.require_operator("redact a message")
    await call.agent.redact(**call.where, message_id=body.message_id)


def _within_scope(call: Call) -> Sessions:
    labels = parse_labels(call.request.query_params.getlist("scope"))
    return call.agent.scoped(labels) if labels else call.agent


def _named_user(query: Person) -> str:
    if query.user is None:
        raise InvalidInput("Name the user in the query, as ?user=ada.")
    return query.user


def _parsed(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):  # a damaged entry
        return line.decode(errors="replace")
