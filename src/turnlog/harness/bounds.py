"""How many tokens a request's input can have, known before its provider has counted them."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import msgspec

from turnlog import Media, Message, Request, Text, Thinking, ToolCall, ToolResult, result_text
from turnlog.harness.tokens import (
    BLOCK_TOKENS,
    MEDIA_TOKENS,
    attached_text,
    message_tokens,
    preamble_tokens,
    tool_text,
)

TEMPLATE_TOKENS = 100  # that a provider puts around a prompt
TOOL_TEMPLATE_TOKENS = 1000  # with which it teaches the use of tools
MARKS_TOKENS = 50  # around a block or a tool: a role, a call's id, a file's name
IMAGE_TOKENS = 50_000  # providers scale a larger one down
WINDOW_TOKENS = 2_000_000  # a document or a recording can fill the longest context

# Seldom more than one token: a syllable, two other letters, or a Chinese character.
_PIECE = re.compile(
    r" ?(?:[B-DF-HJ-NP-TV-Z]?[b-df-hj-np-tv-z]{0,2}[aeiouy]{1,2}[b-df-hj-np-tv-z]{0,2}"
    r"|[A-Za-z][a-z]?|[\u0400-\u04ff\u3000-\u30ff\u4e00-\u9fff])"
)

Part = str | Media


class InputSize:
    """Of a request that goes on from its session's last one, only what is new is looked at.

    Attributes:
        usual: An estimate for ordinary prose.
        has_media: Whether it has any attachment, whose size says nothing of other requests.
    """

    usual: int
    has_media: bool
    _counted: int

    def __init__(self, request: Request) -> None:
        self._request, self._memo_key = request, (InputSize, request.model.id, request.purpose)
        self._prompt = [request.system, tuple(request.tools), *request.messages]
        earlier, counted, usual, has_media = request.memo.get(self._memo_key, ((), 0, 0, False))
        if counted and earlier == self._prompt[: len(earlier)]:
            self._new: Sequence[Message] = request.messages[len(earlier) - 2 :]
            self._counted, preamble, self._template = counted, [], 0
        else:
            self._new, self._counted = request.messages, 0
            preamble = [request.system, *map(tool_text, request.tools)]
            self._template = TOOL_TEMPLATE_TOKENS if request.tools else TEMPLATE_TOKENS
            usual, has_media = 1 + preamble_tokens(request), False
        self._parts: list[Part] = [*preamble, *_parts(self._new)]
        self.usual = usual + sum(map(message_tokens, self._new))
        self.has_media = has_media or any(isinstance(part, Media) for part in self._parts)

    def remember(self, counted: int) -> None:
        """Keep the provider's count of it, for the next request."""
        self._request.memo[self._memo_key] = self._prompt, counted, self.usual, self.has_media

    @cached_property
    def most(self) -> int:
        """An upper bound. No token is shorter than a byte."""
        blocks = (block for message in self._new for block in message.content)
        hidden = [opaque for block in blocks if (opaque := getattr(block, "opaque", None))]
        known = self._counted + self._template + sum(map(len, map(msgspec.json.encode, hidden)))
        return known + sum(MARKS_TOKENS + _most(part) for part in self._parts)

    @cached_property
    def likely(self) -> int:
        """A cautious estimate, which holds for digits, codes and emoji as well as for prose."""
        return self._counted + sum(BLOCK_TOKENS + _likely(part) for part in self._parts)


def _parts(messages: Sequence[Message]) -> Iterator[Part]:
    for block in (block for message in messages for block in message.content):
        match block:
            case Text() | Thinking():
                yield block.text
            case ToolCall():
                yield block.name + block.arguments
            case ToolResult():
                yield result_text(block)
                yield from (attached_text(media) or media for media in block.media)
            case Media():
                yield attached_text(block) or block


def _most(part: Part) -> int:
    if isinstance(part, str):
        return len(part.encode(errors="replace"))
    return IMAGE_TOKENS if part.mime_type.startswith("image/") else WINDOW_TOKENS


def _likely(part: Part) -> int:
    if isinstance(part, Media):
        return MEDIA_TOKENS
    rest, pieces = _PIECE.subn("", part)
    return pieces + _most(rest)
