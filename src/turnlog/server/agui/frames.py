"""AG-UI's events as bytes, and turnlog's messages as AG-UI's."""

from typing import Any

from msgspec.json import encode

from turnlog import Media, Message, Text, ToolResult, result_text
from turnlog.server.errors import HTTPError
from turnlog.server.thread import result_id
from turnlog.session.conversation import reasoning_of

Json = dict[str, Any]


def present(**fields: Any) -> Json:
    """The fields that have a value. A client fails the run on a null."""
    return {name: value for name, value in fields.items() if value is not None}


def frame(type: str, **fields: Any) -> bytes:
    """One event."""
    return b"data: %b\n\n" % encode(present(type=type, **fields))


def delta_frame(type: str, **fields: Any) -> bytes:
    """An event that is encoded once for all its deltas: `template % encode(delta)`."""
    head = encode(present(type=type, **fields))[:-1].replace(b"%", b"%%")
    return b'data: %b,"delta":%%b}\n\n' % head


def error_frame(error: HTTPError) -> bytes:
    """The event that ends a run which has failed."""
    return frame("RUN_ERROR", message=error.message, code=error.code)


def reasoning_id(message_id: str) -> str:
    """The id of the reasoning that goes with a message."""
    return f"{message_id}:reasoning"


def call_json(id: str, name: str, arguments: str) -> Json:
    """A call in an assistant's message."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result_json(result: ToolResult) -> Json:
    """A tool message. The protocol has no field for a status, so that is metadata."""
    is_hidden_error = result.withheld and result.status == "error"  # which may never have run
    return {
        "id": result_id(result.id),
        "role": "tool",
        "toolCallId": result.id,
        "content": "This call failed." if is_hidden_error else result_text(result),
        "metadata": present(status=result.status, partial=result.partial or None),
    }


def metadata_of(reply: Message) -> Json | None:
    """What the protocol has no field for."""
    sources = reply.sources if reply.text else None
    return present(interrupted=reply.interrupted or None, sources=sources or None) or None


def messages_json(message: Message) -> list[Json]:
    """A message as a client holds it, which may take several."""
    if message.role == "tool":
        return [result_json(result) for result in message.results]
    if message.role == "user":
        parts = [_part(block) for block in message.content if isinstance(block, Text | Media)]
        plain = all(part["type"] == "text" for part in parts)
        return [{"id": message.id, "role": "user", "content": message.text if plain else parts}]
    calls = [call_json(call.id, call.name, call.arguments or "{}") for call in message.calls]
    reply = present(
        id=message.id,
        role="assistant",
        content=message.text or None,
        toolCalls=calls or None,
        metadata=metadata_of(message),
    )
    if thinking := reasoning_of(message):
        return [{"id": reasoning_id(message.id), "role": "reasoning", "content": thinking}, reply]
    return [reply]


def _part(block: Text | Media) -> Json:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    kind = block.mime_type.partition("/")[0]
    source = {"type": "url", "value": block.url} if block.url else {"type": "data"}
    return {
        "type": kind if kind in ("image", "audio", "video") else "document",
        "source": {"value": block.data, **source, "mimeType": block.mime_type},
    }
