"""A2A 1.0 over JSON-RPC, as a view of the log: a context is a session, and a task is a turn."""

from turnlog.server.a2a.card import CARD_PATH, Card
from turnlog.server.a2a.rpc import endpoint

ROUTES = [("POST", "/a2a", endpoint), ("POST", "/a2a/", endpoint)]  # clients join URLs both ways

__all__ = ["CARD_PATH", "ROUTES", "Card"]
