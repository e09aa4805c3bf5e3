"""turnlog's values under the names of OpenTelemetry's GenAI conventions."""

from collections.abc import Iterable
from typing import Any

import msgspec

from turnlog import (
    Media,
    Message,
    Reply,
    Request,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    result_text,
)

Attributes = dict[str, Any]

SECONDS = [0.01 * 2**n for n in range(14)]
TOKENS = [4**n for n in range(14)]

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "dashscope-intl": "dashscope",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
}


def as_text(value: object) -> str:
    """A value as an attribute."""
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=_plain).decode()


def _plain(value: object) -> object:
    import pydantic_core  # arguments have the tool's own types

    return pydantic_core.to_jsonable_python(value, fallback=str)


def model_of(request: Request) -> Attributes:
    """What a model's span and its metrics have in common."""
    provider, _, name = request.model.id.partition(":")
    provider = provider.removesuffix("-responses")
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": name or provider,
    }


def settings_of(request: Request) -> Attributes:
    """How a model was asked."""
    asked = {
        "gen_ai.request.temperature": request.settings.temperature,
        "gen_ai.request.max_tokens": request.settings.max_tokens,
        "turnlog.request.purpose": request.purpose,
    }
    return {name: value for name, value in asked.items() if value is not None}


def outcome_of(reply: Reply) -> Attributes:
    """How a reply ended, and what it cost."""
    usage = reply.usage
    return {
        "gen_ai.response.finish_reasons": [_finish(reply)],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def input_of(request: Request) -> Attributes:
    """What a model was told."""
    return {
        "gen_ai.system_instructions": as_text(_parts([Text(request.system)])),
        "gen_ai.input.messages": as_text([_message(each) for each in request.messages]),
    }


def output_of(reply: Reply) -> Attributes:
    """What a model said."""
    message = _message(Message("assistant", reply.content)) | {"finish_reason": _finish(reply)}
    return {"gen_ai.output.messages": as_text([message])}


def _finish(reply: Reply) -> str:
    return "tool_call" if reply.finish == "stop" and reply.calls else reply.finish


def _message(message: Message) -> Attributes:
    return {"role": message.role, "parts": _parts(message.content)}


def _parts(blocks: Iterable[object]) -> list[Attributes]:
    return list(filter(None, map(_part, blocks)))


def _part(block: object) -> Attributes | None:
    match block:
        case Text(text):
            return {"type": "text", "content": text}
        case Thinking(text):
            return {"type": "reasoning", "content": text}
        case ToolCall(id, name):
            return {"type": "tool_call", "id": id, "name": name, "arguments": block.args}
        case ToolResult(id):
            return {"type": "tool_call_response", "id": id, "response": result_text(block)}
        case Media(mime_type):
            return {"type": "media", "mime_type": mime_type}
    return None
