"""What was said, as span attributes, without anything that a guard may have removed.

A terminal tool's arguments and output are always left out. They hold the turn's last words, which
may be guarded only after the call is committed.
"""

from collections.abc import Collection, Iterable
from typing import Any

from turnlog import (
    Context,
    Media,
    Message,
    Request,
    Result,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolUse,
    result_text,
)
from turnlog.observe.conventions import Attributes
from turnlog.session.events import ToolResultEvent
from turnlog.session.text import to_json
from turnlog.tools.output import as_json


def of_request(ctx: Context[Any], request: Request) -> Attributes:
    """The session's messages, as they were sent.

    One that a middleware added is left out: a guard that asks again quotes what it rejected.
    """
    stored, terminal = ctx.messages, ctx.terminal_tools
    ids = {message.id for message in stored if message.id}
    unnamed = [message for message in stored if not message.id]  # such as a summary
    sent = [each for each in request.messages if each.id in ids or each in unnamed]
    return {
        "gen_ai.system_instructions": _text([_said(request.system)]),
        "gen_ai.input.messages": _text([_message(each, terminal) for each in sent]),
    }


def of_reply(ctx: Context[Any], committed: Message, finish: str) -> Attributes:
    """A model's reply."""
    return _output(_parts(committed.content, ctx.terminal_tools), finish)


def of_result(result: Result[Any]) -> Attributes:
    """A turn's last words."""
    return _output([_said(result.text)], "stop")


def of_arguments(ctx: Context[Any], call: ToolUse) -> Attributes:
    """The arguments of a call, as all other middleware have left them."""
    if call.name in ctx.terminal_tools:
        return {}
    return {"gen_ai.tool.call.arguments": _text(as_json(call.args))}


def of_tool_result(ctx: Context[Any], event: ToolResultEvent) -> Attributes:
    """A call's output."""
    if event.name in ctx.terminal_tools or event.output is None:
        return {}
    return {"gen_ai.tool.call.result": _text(event.output)}


def _output(parts: list[Attributes], finish: str) -> Attributes:
    message = {"role": "assistant", "parts": parts, "finish_reason": finish}
    return {"gen_ai.output.messages": _text([message])}


def _message(message: Message, terminal: Collection[str]) -> Attributes:
    return {"role": message.role, "parts": _parts(message.content, terminal)}


def _parts(blocks: Iterable[object], terminal: Collection[str]) -> list[Attributes]:
    return [part for block in blocks if (part := _part(block, terminal))]


def _part(block: object, terminal: Collection[str]) -> Attributes | None:
    match block:
        case Text(text):
            return _said(text)
        case Thinking(text):
            return {"type": "reasoning", "content": text}
        case ToolCall(id, name):
            args = None if name in terminal else block.args
            return {"type": "tool_call", "id": id, "name": name, "arguments": args}
        case ToolResult(id, name):
            response = None if name in terminal else result_text(block)
            return {"type": "tool_call_response", "id": id, "response": response}
        case Media(mime_type):
            return {"type": "media", "mime_type": mime_type}
    return None


def _said(text: str) -> Attributes:
    return {"type": "text", "content": text}


def _text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value).decode()
