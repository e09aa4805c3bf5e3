"""AG-UI 1.0, as a view of the log."""

from turnlog.server.agui.exchange import current_input, endpoint
from turnlog.server.agui.request import RunInput

__all__ = ["RunInput", "current_input", "endpoint"]
