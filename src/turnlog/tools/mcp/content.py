"""An MCP result as a tool's output."""

import base64
from typing import Any, assert_never

import mcp_types

from turnlog.session.messages import Media
from turnlog.session.text import to_json


def output_of(result: mcp_types.CallToolResult, *, structured: bool = False) -> Any:
    """The result's text and media.

    Its structured form stands in for the text if there is none, or if `structured` asks for it.
    """
    parts = [_part(block) for block in result.content]
    media = [part for part in parts if isinstance(part, Media)]
    value: Any = "\n".join(part for part in parts if isinstance(part, str))
    data = result.structured_content
    wrapped = data == {"result": value}  # how the SDK's servers give a plain string
    if data is not None and not wrapped and (structured or not value):
        value = data
    if not media:
        return value
    return media if value == "" else [value, *media]


def error_text(result: mcp_types.CallToolResult) -> str:
    """What a failed result says."""
    texts = [part for part in map(_part, result.content) if isinstance(part, str)]
    if not any(texts) and result.structured_content is not None:
        return to_json(result.structured_content).decode()
    return "\n".join(texts) or "The tool failed, and its server did not say why."


def _part(block: mcp_types.ContentBlock) -> str | Media:
    match block:
        case mcp_types.TextContent():
            return block.text
        case mcp_types.ImageContent() | mcp_types.AudioContent():
            return _media(block.mime_type, block.data)
        case mcp_types.ResourceLink():  # as text, since a provider would fetch the URL of media
            return f"[Resource {block.name}: {block.uri}] {block.description or ''}".rstrip()
        case mcp_types.EmbeddedResource(resource=resource):
            if isinstance(resource, mcp_types.TextResourceContents):
                return f"[Resource {resource.uri}]\n{resource.text}"
            kind = resource.mime_type or "application/octet-stream"
            return _media(kind, resource.blob, resource.uri)
        case _:
            assert_never(block)


def _media(kind: str, encoded: str, name: str | None = None) -> str | Media:
    try:
        return Media(kind, base64.b64decode("".join(encoded.split()), validate=True), name=name)
    except ValueError:  # the tool has run, so this must not make it an error
        return f"[An attachment of type {kind} is left out, because it is not valid base64.]"
