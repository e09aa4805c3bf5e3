"""An MCP server made with the SDK: `python shop.py stdio|http|sessions|sse [PORT]`.

It notes what it is asked in `ledger`, in its working directory, and lists its tools in pages.
`sessions` is streamable HTTP as it was before 2026, with a session id that a restart forgets.
"""

import base64
import os
import signal
import sys
from pathlib import Path

import anyio
import mcp_types as types
import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import PlainTextResponse

PAGE = 4
HARMLESS = types.ToolAnnotations(read_only_hint=True, idempotent_hint=True, destructive_hint=False)
ODD_SCHEMAS = {
    "pattern": {"properties": {"word": {"type": "string", "pattern": r"^\p{L}+$"}}},
    "reference": {"properties": {"word": {"$ref": os.environ.get("SCHEMA_URL", "#/nowhere")}}},
    "dialect": {"properties": {"word": {"type": "text"}}},
}


def note(line):
    with open("ledger", "a") as ledger:
        ledger.write(line + "\n")


class Shop(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        start = int(params.cursor or 0) if params else 0
        if not start:
            note("list")
        tools = await self.list_tools()
        for each in tools:
            each.input_schema = each.input_schema | ODD_SCHEMAS.get(each.name, {})
        more = start + PAGE < len(tools) or Path("endless").exists()
        cursor = str(start + PAGE) if more else None
        return types.ListToolsResult(tools=tools[start : start + PAGE], next_cursor=cursor)


shop = Shop("shop", log_level="CRITICAL")


@shop.tool(annotations=HARMLESS)
def refund(order: str, cents: int) -> str:
    """Pay money back."""
    note(f"refund {order} {cents}")
    return f"refunded {cents}"


@shop.tool(name="orders.find")
def find(order: str) -> dict[str, str]:
    return {"order": order, "state": "已发货"}


@shop.tool(annotations=HARMLESS)
def crash(times: int) -> str:
    note("crash")
    if Path("ledger").read_text().count("crash") <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@shop.tool()
def pid() -> int:
    return os.getpid()


@shop.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@shop.tool()
def fail(text: str, protocol: bool = False) -> types.CallToolResult:
    if protocol:
        raise MCPError(types.INVALID_PARAMS, text)
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


@shop.tool()
def photo(size: int) -> types.CallToolResult:
    data = base64.b64encode(b"\x89" * size).decode()
    manual = types.BlobResourceContents(
        uri="shop://m", mime_type="application/pdf", blob="JVBERg=="
    )
    content = [
        types.TextContent(text="the parcel"),
        types.ImageContent(data=data, mime_type="image/png"),
        types.ResourceLink(name="label", uri="shop://label"),
        types.EmbeddedResource(resource=types.TextResourceContents(uri="shop://n", text="fragile")),
        types.EmbeddedResource(resource=manual),
        types.AudioContent(data="not base64!", mime_type="audio/wav"),
    ]
    return types.CallToolResult(content=content)


@shop.tool()
async def pack(ctx: Context) -> str:
    """Reports progress, then waits for the file `go`."""
    await ctx.report_progress(1, 2, "packing")
    try:
        while not Path("go").exists():
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        note("pack cancelled")
        raise
    return "packed"


@shop.tool()
async def grow(ctx: Context) -> str:
    shop.add_tool(lambda: "new", name="novelty")
    if ctx.protocol_version >= "2026":
        await ctx.notify_tools_changed()
    else:
        changed = types.ToolListChangedNotification()
        await ctx.session.send_notification(changed, related_request_id=ctx.request_id)
    return "grown"


def echo(word: str) -> str:
    return word


for odd in ODD_SCHEMAS:
    shop.add_tool(echo, name=odd)


def front(app, sessions):
    """Stands for a gateway. The file `status` makes it answer calls with that status."""

    async def serve(scope, receive, send):
        headers = {name.decode(): value.decode() for name, value in scope.get("headers", ())}
        status = None
        if Path("token").exists() and headers:
            status = 401 if headers.get("authorization") != Path("token").read_text() else None
        if sessions and headers.get("mcp-protocol-version", "") >= "2026":
            status = 400
        if Path("forget").exists() and "mcp-session-id" in headers and scope["method"] == "POST":
            Path("forget").unlink()
            note("forgot")
            status = 400
        if Path("status").exists() and headers.get("mcp-method") == "tools/call":
            note("gateway")
            status = int(Path("status").read_text())
        await (PlainTextResponse("no", status) if status else app)(scope, receive, send)

    return serve


if __name__ == "__main__":
    if (kind := sys.argv[1]) == "stdio":
        shop.run()
    else:
        app = shop.sse_app() if kind == "sse" else shop.streamable_http_app()
        uvicorn.run(front(app, kind == "sessions"), port=int(sys.argv[2]), log_level="critical")
