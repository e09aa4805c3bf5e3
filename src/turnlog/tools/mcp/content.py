"""An MCP result as a tool's output."""

import base64
from contextlib import suppress
from typing import Any, assert_never

import mcp_types
import msgspec

from turnlog.session.messages import Media
from turnlog.session.sources import passages_in
from turnlog.session.text import to_json


def output_of(result: mcp_types.CallToolResult, *, structured: bool = False) -> Any:
    """The result's text and media, and its structured content unless the text repeats that.

    The structured content stands alone if there is no text, or if `structured` asks for it.
    """
    parts = [_part(block) for block in result.content]
    media = [part for part in parts if isinstance(part, Media)]
    texts, data = [part for part in parts if isinstance(part, str)], result.structured_content
    wrapped = data == {"result": "\n".join(texts)}  # how the SDK's servers give a plain string
    alone = data is not None and not wrapped and (structured or not any(texts))
    value = data if alone else _citable(texts, data) or _joined(texts, data)
    if not media:
        return value
    return media if value == "" else [value, *media]


def error_text(result: mcp_types.CallToolResult) -> str:
    """What a failed result says."""
    texts = [part for part in map(_part, result.content) if isinstance(part, str)]
    said = _joined(texts, result.structured_content).strip()
    return said or "The tool failed, and its server did not say why."


def _joined(texts: list[str], data: Any) -> str:
    """Text may be the data again, or only a caption such as "Found 2 orders."."""
    text = "\n".join(texts)
    return f"{text}\n{to_json(data).decode()}" if _adds_to(texts, data) else text


def _citable(texts: list[str], data: Any) -> Any:
    """The same as JSON values, if they hold passages, which a reply could not cite in a text."""
    values = [_decoded(text) if "cite_as" in text else text for text in texts]
    values += [data] if _adds_to(texts, data) else []
    if not any(passages_in(values)):
        return None
    return values[0] if len(values) == 1 else values


def _adds_to(texts: list[str], data: Any) -> bool:
    if data is None or data == {}:
        return False
    # Only an object could be structured content, so servers wrap other values in one.
    values = [data, *data.values()] if isinstance(data, dict) and len(data) == 1 else [data]
    decoded = [_decoded(each) for each in texts]
    return not any(value in ("\n".join(texts), texts, decoded, *decoded) for value in values)


def _decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    return text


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
