"""The operations that export, erase and redact users' data. All are for operators only."""

from typing import Any

import msgspec
from msgspec import Struct

from turnlog import InvalidInput
from turnlog.server.api.operation import Call, Operations

operations = Operations()


class UserExport(Struct):
    """A user's data: each of the JSON lines that `turnlog export-user` writes."""

    lines: list[Any]


@operations.at("GET", "/user/export")
async def export_user(call: Call) -> UserExport:
    """Export all sessions and notes of the user whom `user` names. Operators only."""
    export = await call.agent.export_user(_named_user(call, "export a user"))
    return UserExport([_parsed(line) for line in export.splitlines()])


class Erased(Struct):
    """How many sessions were deleted."""

    sessions: int


@operations.at("DELETE", "/user")
async def erase_user(call: Call) -> Erased:
    """Delete all sessions and notes of the user whom `user` names. Operators only.

    A running turn is cancelled. After an interruption, send the request again.
    """
    return Erased(await call.agent.erase_user(_named_user(call, "erase a user")))


class Redaction(Struct, forbid_unknown_fields=True):
    """The message to remove."""

    message_id: str


@operations.at("POST", "/sessions/{session}/redactions", 204)
async def redact(call: Call, body: Redaction) -> None:
    """Remove what one message said from the store, once no turn runs. Operators only."""
    call.require_operator("redact a message")
    await call.agent.redact(**call.where, message_id=body.message_id)


def _named_user(call: Call, action: str) -> str:
    call.require_operator(action)
    if (user := call.request.query_params.get("user")) is None:
        raise InvalidInput("Name the user in the query, as ?user=ada.")
    return user


def _parsed(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):  # a damaged entry
        return line.decode(errors="replace")
