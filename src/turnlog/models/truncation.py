"""Noticing that a host has dropped part of a prompt without saying so, as Ollama does."""

import re

from turnlog.errors import ModelError
from turnlog.session.messages import Message, Text, ToolCall, ToolResult
from turnlog.session.prompts import result_text

SMALLEST_CONTEXT = 2048
DEFAULT_CONTEXT = 4096
ADVICE = (
    "Start Ollama with a larger OLLAMA_CONTEXT_LENGTH, such as 32768, or compact the conversation."
)

_CJK = "\u3040-\u9fff\uac00-\ud7af"
# Tokenizers do not merge across these pieces, or seldom, so there are at least as many tokens.
_PIECE = rf"[{_CJK}]{{1,3}}|[^\W\d_{_CJK}]+|\d{{1,3}}"  # slow to compile, and few hosts need it


def fewest_tokens(text: str) -> int:
    """A lower bound on the tokens in a text."""
    return re.subn(_PIECE, "", text)[1]


def fewest_tokens_in(message: Message) -> int:
    """The same for a message. Reasoning is not counted, since chat templates leave it out."""
    total = 0
    for block in message.content:
        match block:
            case Text(text) | ToolCall(arguments=text):
                total += fewest_tokens(text)
            case ToolResult():
                total += fewest_tokens(result_text(block))
    return total


def check_whole(model_id: str, fewest: int, read: int) -> None:
    """Raise an overflow if a model read fewer tokens than its prompt can have had."""
    if fewest > SMALLEST_CONTEXT and 0 < read < fewest * 0.9:
        raise ModelError(
            f"{model_id} failed (overflow): it read {read:,} tokens of a prompt that has "
            f"{fewest:,} or more, and dropped the rest. {ADVICE}",
            "overflow",
        )


def may_be_cut(size: int, read: int) -> bool:
    """Whether a prompt of `size` bytes may have been cut to fit the default context."""
    return read <= DEFAULT_CONTEXT < size // 3
