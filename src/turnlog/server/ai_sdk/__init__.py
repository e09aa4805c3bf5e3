"""The AI SDK's UI message stream, as a view of the log."""

from turnlog.server.ai_sdk.exchange import history, resume, send

ROUTES = [
    ("POST", "/ai-sdk", send),
    ("GET", "/ai-sdk/{chat}/stream", resume),
    ("GET", "/ai-sdk/{chat}/messages", history),
]

__all__ = ["ROUTES"]
