"""Tools: `@tool`, their schemas, and sets of them that come from elsewhere."""

from turnlog.tools.signals import OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import Tool, Toolset, tool

__all__ = ["OutcomeUnknown", "Suspend", "Tool", "ToolError", "Toolset", "tool"]
