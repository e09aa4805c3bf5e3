"""Estimates and bounds of size in tokens, made without a tokenizer."""

import json
import re
from functools import lru_cache

from turnlog import (
    Media,
    Message,
    Request,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    result_text,
)

CHARACTERS_PER_TOKEN = 4
BLOCK_TOKENS = 4  # the role, the id and the marks around a block
MEDIA_TOKENS = 1500  # about one image; the provider's count corrects it at the next step

# Models whose vendor has published that they cut text in the same way.
_TOKENIZERS = {
    "o200k": r"(chat)?gpt-4(o|\.[15])|gpt-5|o[134](-|$)",
    "cl100k": r"gpt-(4|3\.5)(-|$)",
}


def tokenizer_of(model_id: str) -> str:
    """A name that two models share only if a text has as many tokens for one as for the other."""
    name = model_id.partition(":")[2].removeprefix("openai/")
    return next((each for each, names in _TOKENIZERS.items() if re.match(names, name)), model_id)


def byte_length(text: str) -> int:
    """The most tokens that a text can have, since none is under a byte."""
    return len(text.encode(errors="replace"))


def tokens(text: str) -> int:
    """Four ASCII characters make a token, and a Chinese character is a little over one."""
    beyond_ascii = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    return -(-(len(text) + 2 * beyond_ascii) // CHARACTERS_PER_TOKEN)


def head(text: str, limit: int) -> str:
    """A start of the text with nearly `limit` tokens, and no more."""
    part = text[: limit * CHARACTERS_PER_TOKEN]
    while (size := tokens(part)) > limit:
        part = part[: len(part) * limit // size]
    return part


def tail(text: str, limit: int) -> str:
    """An end of the text with nearly `limit` tokens, and no more."""
    return head(text[: -limit * CHARACTERS_PER_TOKEN - 1 : -1], limit)[::-1]


def message_tokens(message: Message) -> int:
    """The size of a message."""
    return sum(BLOCK_TOKENS + _block_tokens(block) for block in message.content)


def preamble_tokens(request: Request) -> int:
    """The size of what comes before the messages, which no summary can shorten."""
    return tokens(request.system) + sum(tokens(tool_text(tool)) for tool in request.tools)


def attached_text(media: Media) -> str | None:
    """The content of an attachment that a model reads as text."""
    is_text = media.mime_type.startswith("text/") or media.mime_type.endswith(("json", "xml"))
    return media.data.decode("utf-8-sig", "replace") if is_text and media.data else None


def _block_tokens(block: object) -> int:
    match block:
        case Text() | Thinking():
            return tokens(block.text)
        case ToolCall():
            return tokens(block.name + block.arguments)
        case ToolResult():
            return tokens(result_text(block)) + sum(map(_block_tokens, block.media))
        case Media():
            return tokens(text) if (text := attached_text(block)) else MEDIA_TOKENS
    return 0


@lru_cache(maxsize=2048)
def tool_text(tool: ToolSpec) -> str:
    """A tool, much as its model reads it."""
    return json.dumps([tool.name, tool.description, tool.parameters], ensure_ascii=False)
