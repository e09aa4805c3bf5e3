"""The tools of MCP servers, through the official SDK."""

from turnlog.errors import needs_extra

with needs_extra("mcp"):
    from turnlog.tools.mcp.config import EntryOptions, MCPConfig
    from turnlog.tools.mcp.failures import MCPUnavailable
    from turnlog.tools.mcp.server import MCPServer, ServerOptions

__all__ = ["EntryOptions", "MCPConfig", "MCPServer", "MCPUnavailable", "ServerOptions"]
