"""AG-UI 1.0, as a view of the log."""

from turnlog.server.agui.exchange import current_input, endpoint, respond
from turnlog.server.agui.page_context import PageContext
from turnlog.server.agui.request import RunInput

__all__ = ["PageContext", "RunInput", "current_input", "endpoint", "respond"]
