"""turnlog's values under the names of OpenTelemetry's GenAI conventions."""

from typing import Any

from turnlog import Reply, Request, Result
from turnlog import events as ev

Attributes = dict[str, Any]

_SECONDS = [0.01 * 2**n for n in range(14)]

# The name, unit, description and buckets of each. A duration is found by its operation's name.
HISTOGRAMS: dict[str, tuple[str, str, str, list[float]]] = {
    "chat": ("gen_ai.client.operation.duration", "s", "How long a model request took.", _SECONDS),
    "execute_tool": ("gen_ai.execute_tool.duration", "s", "How long a tool call took.", _SECONDS),
    "invoke_agent": (
        "gen_ai.invoke_agent.duration",
        "s",
        "How long a run took.",
        [0.1 * 2**n for n in range(13)],
    ),
    "first_chunk": (
        "gen_ai.client.operation.time_to_first_chunk",
        "s",
        "How long a model's stream took to begin.",
        _SECONDS,
    ),
    "tokens": (
        "gen_ai.client.token.usage",
        "{token}",
        "The input and output tokens of a model request.",
        [4**n for n in range(14)],
    ),
}

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "dashscope-intl": "dashscope",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}


def model_of(request: Request) -> Attributes:
    """What a model's span and its metrics have in common."""
    provider, _, name = request.model.id.partition(":")
    provider = provider.removesuffix("-responses").removesuffix("-chat")
    host, port = request.model.address or (None, None)
    return _known(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": name or provider,
            "server.address": host,
            "server.port": port,
        }
    )


def tool_of(agent: str, name: str) -> Attributes:
    """What a call's span and its metric have in common."""
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.agent.name": agent,
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
    }


def settings_of(request: Request) -> Attributes:
    """How a model was asked."""
    return _known(
        {
            "gen_ai.request.temperature": request.settings.temperature,
            "gen_ai.request.max_tokens": request.settings.max_tokens,
            "gen_ai.request.reasoning.level": request.settings.thinking,
            "turnlog.request.purpose": request.purpose,
        }
    )


def outcome_of(reply: Reply) -> Attributes:
    """Who replied and how soon, how the reply ended, and what it cost."""
    usage = reply.usage
    return _known(
        {
            "gen_ai.response.id": reply.response_id,
            "gen_ai.response.model": reply.response_model,
            "gen_ai.response.time_to_first_chunk": reply.first_chunk,
            "gen_ai.response.finish_reasons": [finish_of(reply)],
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        }
    )


def finish_of(reply: Reply) -> str:
    """Why a reply ended."""
    return "tool_call" if reply.finish == "stop" and reply.calls else reply.finish


def ending_of(result: Result[Any]) -> Attributes:
    """How a run ended."""
    return {"turnlog.turn": result.turn, "turnlog.reason": result.reason}


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def facts_of(event: ev.Durable) -> Attributes | None:
    """The attributes of the span event that stands for an event, if one does. None is content."""
    match event:
        case ev.DeferredEvent():
            return _call(event.id, event.name)
        case ev.ResolvedEvent():
            return _call(event.id, event.name) | {"turnlog.happened": event.happened}
        case ev.ReminderEvent():
            return _call(event.wait.call_id, event.wait.name)
        case ev.BackgroundWait():
            return {"gen_ai.tool.call.id": event.id}
        case ev.HandoffEvent():
            return {"gen_ai.agent.name": event.agent}
        case ev.ScheduledEvent():
            return {"turnlog.timer.due": event.due}
        case ev.UnscheduledEvent():
            return {"turnlog.timer.fired": event.fired}
        case ev.QueuedEvent():
            return {"turnlog.message.role": event.message.role}
    return None


def _call(id: str, name: str) -> Attributes:
    return {"gen_ai.tool.call.id": id, "gen_ai.tool.name": name}
