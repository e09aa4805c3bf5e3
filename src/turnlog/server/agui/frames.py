"""AG-UI's events as bytes, and turnlog's messages as AG-UI's."""

from turnlog import Media, Message, Text, ToolResult
from turnlog.server.errors import HTTPError
from turnlog.server.thread import result_id
from turnlog.server.wire import Json, frame, outcome_text, present
from turnlog.session.conversation import reasoning_of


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
    return {
        "id": result_id(result.id),
        "role": "tool",
        "toolCallId": result.id,
        "content": outcome_text(result),
        "metadata": present(
            status=result.status,
            partial=result.partial or None,
            may_have_run=result.may_have_run or None,
        ),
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
