"""What a text can add to a provider's count, when it repeats some of what was counted."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from turnlog import Media, Message, Text, ToolResult, result_text
from turnlog.harness.tokens import attached_text, byte_length

# No token crosses the end of a word, so only a line's edges can be cut anew in other surroundings.
_FIRST_WORD = re.compile(r'\W*[^\s,:;"，。、；：！？]*')
_MARKS = re.compile(r"\W*")


def most_added(texts: Iterable[str], counted: Sequence[Message]) -> int:
    """The most tokens that the texts can have beyond a count that included these messages.

    A text, or a line of one after any `label: `, is covered as often as it was counted. All else is
    taken to have a token for each byte.
    """
    whole, rest = Counter(_surely_read(counted)), []
    for text in texts:
        if not _take(whole, text):
            rest += text.splitlines(keepends=True)
    lines = Counter(line.strip() for text in whole.elements() for line in text.splitlines())
    most = sum(map(byte_length, rest))
    for line in rest:
        for quoted in line.strip(), line.partition(": ")[2].strip():
            if _take(lines, quoted):
                most -= byte_length(_middle(quoted))
                break
    return most


def _take(stock: Counter[str], text: str) -> bool:
    if is_there := stock[text] > 0:
        stock[text] -= 1
    return is_there


def _middle(line: str) -> str:
    line = _FIRST_WORD.sub("", line, count=1)
    return _MARKS.sub("", line[::-1], count=1)[::-1]


def _surely_read(messages: Sequence[Message]) -> Iterator[str]:
    """A provider may drop old reasoning, in tags too, and may write a call's arguments anew."""
    for block in (block for message in messages for block in message.content):
        match block:
            case Text() if "</think>" not in block.text:
                yield block.text
            case ToolResult():
                yield result_text(block)
            case Media() if block.mime_type.startswith("text/"):
                yield attached_text(block) or ""
