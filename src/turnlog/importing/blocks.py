"""Text, reasoning and media, in each of the shapes that the formats give them."""

import base64
import mimetypes
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from turnlog.importing.builder import Notes
from turnlog.importing.files import Node
from turnlog.session.messages import Block, Media, Opaque, Text, Thinking

_BINARY = "application/octet-stream"
# Each kind of media block, and its type where neither the block nor its file name gives one.
_MEDIA = {
    "image": "image/jpeg", "image_url": "image/jpeg", "input_image": "image/jpeg",
    "audio": "audio/mpeg", "input_audio": "audio/mpeg", "video": "video/mp4",
    "document": "application/pdf", "file": "application/pdf", "input_file": "application/pdf",
    "data": _BINARY,
}  # fmt: skip


def kind_of(node: Node) -> str:
    """The type of a block, in lower case."""
    return node.need(str, "type").strip().lower()


def parts_of(content: Node) -> Iterator[Node]:
    """The blocks of some content, where plain text counts as a block."""
    for part in content.items() if isinstance(content.value, list | None) else [content]:
        yield (
            Node({"type": "text", "text": part.value}, part.place)
            if type(part.value) is str
            else part
        )


def content_of(content: Node, notes: Notes) -> list[Block]:
    """Content that holds no calls or results."""
    return [block for part in parts_of(content) if (block := said(part, notes))]


def said(node: Node, notes: Notes) -> Block | None:
    """A block of a message, with a note if no model will read it."""
    if type(block := block_of(node, notes)) is Opaque:
        kind = kind_of(node)
        notes.add(node.place, f"a {kind!r:.80} block is kept in the log, but no model is sent it")
    return block


def block_of(node: Node, notes: Notes) -> Block | None:
    """A block, or `None` if it is empty. One that only its provider understands stays opaque."""
    block: Block | None
    match kind := kind_of(node):
        case "text" | "input_text" | "output_text" | "refusal":
            if not node.value.keys() & {"text", "refusal"}:
                raise node.error("the field 'text' is missing")
            block = Text(text) if (text := node.get(str, "text", "refusal") or "") else None
        case "thinking":
            block = Thinking(text) if (text := node.get(str, "thinking") or "") else None
        case "reasoning":  # an item of the Responses API
            parts = [*node.child("summary").items(), *node.child("content").items()]
            text = "\n\n".join(part.need(str, "text") for part in parts)
            block = Thinking(text) if text else None
        case _ if kind in _MEDIA and (media := _media(node, kind)):
            block = media
        case _:
            return Opaque(node.value)
    notes.unread(node)
    return block


def _media(node: Node, kind: str) -> Media | None:
    """The media of a block, unless it only names a file that a provider keeps."""
    source = node.child("source", kind)
    if not isinstance(source.value, dict):
        source = node
    name = source.get(str, "filename") or node.get(str, "name", "title")
    mime_type = source.get(str, "media_type", "mime_type")
    if kind == "input_audio" and (extension := source.get(str, "format")):
        mime_type = "audio/mpeg" if extension == "mp3" else f"audio/{extension}"
    url = source.get(str, "url", "image_url", "file_url")
    text = source.get(str, "data", "file_data")
    if source.get(str, "type") == "text" and text is not None:
        return Media(mime_type or "text/plain", text.encode(errors="replace"), name=name)
    if (inline := url or text or "").startswith("data:"):
        head, _, text = inline.removeprefix("data:").partition(",")
        mime_type, url = head.partition(";")[0] or mime_type, None
        if not head.endswith(";base64"):
            return Media(mime_type or "text/plain", unquote_to_bytes(text), name=name)
    mime_type = mime_type or mimetypes.guess_type(name or (url or "").partition("?")[0])[0]
    if url:
        return Media(mime_type or _MEDIA[kind], url=url, name=name)
    if text is None:
        return None
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise source.error(f"the data is not base64 ({error})") from error
    return Media(mime_type or _MEDIA[kind], data, name=name)
