"""Language models: four wire protocols, the hosts that speak them, and fallback between them."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnlog.errors import InvalidInput
from turnlog.models.protocol import Deltas, Model, Reply, Request, Retry, Settings, ToolSpec

__all__ = [
    "Anthropic",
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
    "resolve",
]

_MODULES = {
    "Anthropic": "anthropic",
    "Fallback": "fallback",
    "Gemini": "gemini",
    "OpenAIChat": "chat",
    "OpenAIResponses": "responses",
}


def _load(name: str) -> type:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found: type = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return found


if TYPE_CHECKING:
    from turnlog.models.anthropic import Anthropic
    from turnlog.models.chat import OpenAIChat
    from turnlog.models.fallback import Fallback
    from turnlog.models.gemini import Gemini
    from turnlog.models.responses import OpenAIResponses
else:
    __getattr__ = _load


def resolve(model: str | Model) -> Model:
    """The model that `"provider:name"` stands for. Nothing connects until it is used."""
    if isinstance(model, Model):
        return model
    from turnlog.models.hosts import find_host

    provider, _, name = model.partition(":") if isinstance(model, str) else ("", "", "")
    if not name.strip():
        raise InvalidInput(
            f'A model is a Model or "provider:name", such as "openai:gpt-5", not {model!r}.'
        )
    host = find_host(provider)
    resolved: Model = _load(host.protocol)(name.strip(), provider=provider)
    return resolved
