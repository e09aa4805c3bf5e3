"""What the front ends' wire formats have in common: JSON without nulls, as server-sent events."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.json import encode

from turnlog import Result, ToolResult, result_text

Json = dict[str, Any]
Id = Annotated[str, Meta(min_length=1, max_length=1024)]


def present(**fields: Any) -> Json:
    """The fields that have a value. Clients refuse a null where a field is optional."""
    return {name: value for name, value in fields.items() if value is not None}


def time_mark(at: float) -> str:
    """A time as part of an id, which keeps a session's ids apart from a deleted namesake's."""
    return f"{round(at * 1e6):x}"


def frame(type: str, **fields: Any) -> bytes:
    """One event."""
    event = {"type": type}
    for name, value in fields.items():
        if value is not None:
            event[name] = value
    return b"data: %b\n\n" % encode(event)


def delta_frame(type: str, field: str = "delta", **fields: Any) -> bytes:
    """An event that is encoded once for all its deltas: `template % encode(delta)`."""
    head = encode(present(type=type, **fields))[:-1].replace(b"%", b"%%")
    return b'data: %b,"%b":%%b}\n\n' % (head, field.encode())


def outcome_text(result: ToolResult) -> str:
    """How a call ended, in words, as far as a view has left it."""
    is_hidden_error = result.withheld and result.status == "error"  # which may never have run
    return "This call failed." if is_hidden_error else result_text(result)


def blocked_text(result: Result[Any]) -> str:
    """What to tell a user whose message a guard has blocked."""
    return result.text or limit_text(result) or result.stop_reason or "The message was blocked."


def limit_text(result: Result[Any]) -> str | None:
    """What to tell a user whose turn a limit has ended, if one has."""
    if result.reason not in ("limit", "max_steps"):
        return None
    name = "steps" if result.reason == "max_steps" else result.stop_reason
    return f"A limit has been reached: {name}." if name else "A limit has been reached."
