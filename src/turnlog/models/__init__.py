"""Language models: five wire protocols, the hosts that speak them, and fallback between them."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnlog.errors import InvalidInput
from turnlog.models.protocol import Billing, Deltas, Model, Reply, Request, Settings, ToolSpec
from turnlog.models.retry import Retry

__all__ = [
    "Anthropic",
    "Bedrock",
    "Billing",
    "Deltas",
    "Fallback",
    "Gemini",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Reply",
    "Request",
    "Retry",
    "Settings",
    "ToolSpec",
    "VertexClaude",
    "VertexGemini",
    "resolve",
]

_MODULES = {
    "Anthropic": "anthropic",
    "Bedrock": "bedrock",
    "Fallback": "fallback",
    "Gemini": "gemini",
    "OpenAIChat": "chat",
    "OpenAIResponses": "responses",
    "VertexClaude": "vertex",
    "VertexGemini": "vertex",
}


def _load(name: str) -> type:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found: type = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return found


if TYPE_CHECKING:
    from turnlog.models.anthropic import Anthropic
    from turnlog.models.bedrock import Bedrock
    from turnlog.models.chat import OpenAIChat
    from turnlog.models.fallback import Fallback
    from turnlog.models.gemini import Gemini
    from turnlog.models.responses import OpenAIResponses
    from turnlog.models.vertex import VertexClaude, VertexGemini
else:
    __getattr__ = _load


def resolve(model: str | Model) -> Model:
    """Turn a model's name into a `Model`. Nothing connects until it is used.

    Args:
        model: `"provider:name"`, or a `Model`, which is returned as it is.

    Returns:
        The model.

    Raises:
        InvalidInput: The name has another form, or the provider is unknown.
    """
    if isinstance(model, Model):
        return model
    from turnlog.models.families import for_model
    from turnlog.models.hosts import find_host

    provider, _, name = model.partition(":") if isinstance(model, str) else ("", "", "")
    if not name.strip():
        raise InvalidInput(
            f'A model must be a Model or "provider:name", like "openai:gpt-6-luna", not {model!r}.'
        )
    name = name.strip()
    host = for_model(find_host(provider), name)
    if host.name == "openai":
        from turnlog.models.openai import OpenAI

        return OpenAI(name)
    resolved: Model = _load(host.protocol)(name, provider=provider)
    return resolved
