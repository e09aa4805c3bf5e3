"""Watching an agent from outside: a webhook, and OpenTelemetry."""

from typing import TYPE_CHECKING, Any

from turnlog.observe.webhook import Webhook

if TYPE_CHECKING:
    from turnlog.observe.otel import OpenTelemetry

__all__ = ["OpenTelemetry", "Webhook"]


def __getattr__(name: str) -> Any:
    if name == "OpenTelemetry":  # it needs an extra, which the webhook does not
        from turnlog.observe.otel import OpenTelemetry

        return OpenTelemetry
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
