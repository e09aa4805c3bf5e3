"""A server's resources, as two tools: one that lists them, and one that reads them."""

from typing import Any

import mcp
import mcp_types

from turnlog.session.text import to_json
from turnlog.tools.context import Context

_SHOWN = {"uri", "uri_template", "name", "title", "description", "mime_type", "size"}


async def _list(
    ctx: Context[Any], args: dict[str, Any], client: mcp.Client
) -> mcp_types.CallToolResult:
    cursor = args.get("cursor") or None
    page = await client.list_resources(cursor=cursor)
    found: dict[str, Any] = {"resources": _shown(page.resources)}
    if page.next_cursor:
        found["next_cursor"] = page.next_cursor
    if cursor is None:
        try:
            found["templates"] = _shown((await client.list_resource_templates()).resource_templates)
        except mcp.MCPError as error:
            if error.code != mcp_types.METHOD_NOT_FOUND:  # as from a server that has none
                raise
    return mcp_types.CallToolResult(content=[mcp_types.TextContent(text=to_json(found).decode())])


async def _read(
    ctx: Context[Any], args: dict[str, Any], client: mcp.Client
) -> mcp_types.CallToolResult:
    contents = (await client.read_resource(args["uri"])).contents
    return mcp_types.CallToolResult(
        content=[mcp_types.EmbeddedResource(resource=each) for each in contents]
    )


def _shown(resources: list[Any]) -> list[dict[str, Any]]:
    """What a model needs to know of each. Those under `ui:` are pages for an app to show."""
    fields = [each.model_dump(include=_SHOWN, exclude_none=True) for each in resources]
    return [each for each in fields if not each.get("uri", "").startswith("ui:")]


def _tool(name: str, description: str, parameter: str, required: bool) -> mcp_types.Tool:
    schema = {
        "type": "object",
        "properties": {parameter: {"type": "string"}},
        "required": [parameter] if required else [],
    }
    return mcp_types.Tool(name=name, description=description, input_schema=schema)


LIST = _tool(
    "list_resources",
    "List the documents and data that this server can read, and templates for the URIs of more. "
    "To go on with a long list, pass its next_cursor as the cursor.",
    "cursor",
    required=False,
)
READ = _tool("read_resource", "Read one of this server's resources.", "uri", required=True)

REQUESTS = {LIST.name: _list, READ.name: _read}
