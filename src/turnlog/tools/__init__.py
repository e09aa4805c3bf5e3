"""Tools: `@tool`, their schemas, and sets of them that come from elsewhere."""

from turnlog.tools.gates import Gate
from turnlog.tools.signals import NotDone, OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import Tool, Toolset, tool

__all__ = ["Gate", "NotDone", "OutcomeUnknown", "Suspend", "Tool", "ToolError", "Toolset", "tool"]
