"""An MCP server with instructions, resources and structured results: `python library.py PORT`."""

import sys

import mcp_types as types
import uvicorn
from mcp.server.mcpserver import MCPServer

library = MCPServer("library", instructions="Call find before you lend.", log_level="CRITICAL")


@library.resource("library://rules", description="How to borrow.", mime_type="text/plain")
def rules() -> str:
    return "Three weeks."


@library.resource("library://covers/{isbn}", mime_type="image/png")
def cover(isbn: str) -> bytes:
    return b"\x89PNG" + isbn.encode()


@library.resource("ui://shelf")
def shelf() -> str:
    return "<html></html>"


@library.tool(meta={"ui": {"visibility": ["model", "app"]}})
def find(texts: list[str], data: dict | None = None, fails: bool = False) -> types.CallToolResult:
    content = [types.TextContent(text=text) for text in texts]
    return types.CallToolResult(content=content, structured_content=data, is_error=fails)


@library.tool()
def titles() -> list[str]:
    return ["Emma", "1984"]


@library.tool(meta={"ui": {"visibility": ["app"]}})
def confirm() -> str:
    return "confirmed"


@library.tool(meta={"openai/visibility": "private"})
def pay() -> str:
    return "paid"


if __name__ == "__main__":
    uvicorn.run(library.streamable_http_app(), port=int(sys.argv[1]), log_level="critical")
