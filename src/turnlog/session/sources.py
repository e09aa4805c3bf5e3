"""Passages in a tool's output, and the replies that cite them.

A passage is stored once, as plain JSON within its result. So whatever hides, redacts or withholds
the result does the same to the passage, and a reply can cite only what the log still shows.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any

from turnlog.session.messages import Block, Message, Source, Text, ToolCall, ToolResult
from turnlog.session.text import to_json

_MARKER = re.compile(r"\[\^([\w.-]{1,64})\]")
_KEY = "cite_as"
_SCRIPT = re.compile(r"[\x00-\x20]*(javascript|vbscript|data):", re.IGNORECASE)


def passage(source: Source) -> dict[str, str]:
    """A source as a model reads it, with the marker that cites it."""
    fields = {"title": source.title, "url": source.url, "text": source.text}
    name = source.id or blake2b(to_json(fields), digest_size=4).hexdigest()
    return {_KEY: f"[^{name}]"} | {key: value for key, value in fields.items() if value}


def sources_of(result: ToolResult) -> Iterator[Source]:
    """The passages in a result, at any depth."""
    return passages_in(result.output, result.name)


def passages_in(output: Any, tool: str | None = None) -> Iterator[Source]:
    """The passages in a JSON value, at any depth."""
    values: list[Any] = [output]
    while values:
        value = values.pop()
        if isinstance(value, list):
            values += reversed(value)
        elif isinstance(value, dict):
            if marker := _MARKER.fullmatch(_text(value, _KEY) or ""):
                text, title, url = (_text(value, key) for key in ("text", "title", "url"))
                # A front end will make a link of it, and browsers skip tabs and newlines in one.
                url = None if _SCRIPT.match(re.sub(r"[\t\r\n]", "", url or "")) else url
                yield Source(text or "", title, url, marker[1], tool)
            else:
                values += reversed(value.values())


def cited(content: Sequence[Block], messages: Sequence[Message]) -> list[Source]:
    """The passages in `messages` that a reply's markers name, in the reply's order.

    A marker that names none cites nothing. Of several passages with one id, the latest counts.
    """
    said = "".join([_words(block) for block in content])
    if "[^" not in said:
        return []
    found: dict[str, Source | None] = dict.fromkeys(_MARKER.findall(said))
    for message in reversed(messages):
        if all(found.values()):
            break
        for result in reversed(message.results):
            for source in sources_of(result):
                if found.get(source.id, source) is None:
                    found[source.id] = source
    return [source for source in found.values() if source]


def still_cited(sources: tuple[Source, ...], text: str) -> tuple[Source, ...]:
    """Those of a reply's sources that another text, put in its place, cites too."""
    names = set(_MARKER.findall(text)) if sources else ()
    return tuple([source for source in sources if source.id in names])


def _words(block: Block) -> str:
    return block.text if type(block) is Text else block.arguments if type(block) is ToolCall else ""


def _text(value: dict[str, Any], key: str) -> str | None:
    found = value.get(key)
    return found if isinstance(found, str) else None
