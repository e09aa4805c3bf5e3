"""The AI SDK's UI message stream, as a view of the log."""

from turnlog.server.ai_sdk.exchange import history, resume, send

# What the SDK's transport calls. It takes the body of a refusal for the error's message.
TRANSPORT_ROUTES = [("POST", "/ai-sdk", send), ("GET", "/ai-sdk/{chat}/stream", resume)]
ROUTES = [("GET", "/ai-sdk/{chat}/messages", history)]

__all__ = ["ROUTES", "TRANSPORT_ROUTES"]
