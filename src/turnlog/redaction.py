"""`Redact`: a guard that takes personal data out of messages and replies."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from turnlog.errors import InvalidInput
from turnlog.runtime.middleware import Middleware
from turnlog.session.messages import Block, Media, Message, Text, with_text
from turnlog.tools.context import Context

Pattern = str | re.Pattern[str]

REMEMBERED = 64  # characters of earlier sentences


class Redact(Middleware):
    """Replaces personal data in each message before it is stored, and in all that the agent says.

    Args:
        patterns: Regular expressions of your own. What they match becomes `[redacted]`.
        cards: Whether card numbers become `[card number]`.
        emails: Whether e-mail addresses become `[email address]`.
        phones: Whether phone numbers become `[phone number]`.

    Raises:
        InvalidInput: A pattern is not a regular expression.
    """

    def __init__(
        self,
        patterns: Pattern | Sequence[Pattern] = (),
        *,
        cards: bool = True,
        emails: bool = True,
        phones: bool = True,
    ) -> None:
        from turnlog import personal_data  # `import turnlog` spares compiling its expressions

        given = [patterns] if isinstance(patterns, str | re.Pattern) else patterns
        self._patterns = [_compiled(pattern) for pattern in given]
        self._folded = personal_data.folded
        self._finders: dict[str, Callable[[str], Iterable[tuple[int, int]]]] = {
            label: finder
            for label, finder, is_wanted in [
                ("[card number]", personal_data.cards, cards),
                ("[email address]", personal_data.emails, emails),
                ("[phone number]", personal_data.phones, phones),
            ]
            if is_wanted
        }
        self._said: WeakKeyDictionary[Context[Any], str] = WeakKeyDictionary()

    @property
    def fingerprint(self) -> str:
        patterns = [(each.pattern, each.flags) for each in self._patterns]
        return ascii([type(self).__qualname__, list(self._finders), patterns])

    def apply(self, text: str) -> str:
        """Redact a text of your own, such as a tool's result.

        Args:
            text: Any text.

        Returns:
            The text without the personal data.
        """
        return self._replaced("", text)

    async def on_input(self, ctx: Context[Any], message: Message) -> Message:
        content = tuple(map(self._block, message.content))
        texts = [block.text for block in content if isinstance(block, Text)]
        if len(texts) > 1 and (safe := self.apply(text := "".join(texts))) != text:
            content = with_text(content, safe)  # something ran on from one block into the next
        return message.replace(content=content)

    async def on_output(self, ctx: Context[Any], text: str) -> str:
        # The sentence before may say what a number is, as "Phone:" on a line of its own does.
        run = ctx.parent or ctx
        before = self._said.get(run, "")
        self._said[run] = (before + text)[-REMEMBERED:] if text[-1:] in "\n 。" else ""
        return self._replaced(before, text)

    def _block(self, block: Block) -> Block:
        if isinstance(block, Text):
            safe = self.apply(block.text)
            return block if safe == block.text else Text(safe)
        if isinstance(block, Media) and block.data and _is_text(block.mime_type):
            has_mark = block.data[:2] in (b"\xff\xfe", b"\xfe\xff")
            codec = ("utf-16", "replace") if has_mark else ("utf-8", "surrogateescape")
            if (safe := self.apply(text := block.data.decode(*codec))) != text:
                return block.replace(data=safe.encode(*codec))
        return block

    def _replaced(self, before: str, text: str) -> str:
        """`text` with labels in place of what is found, some of which may begin in `before`."""
        whole = before + text
        plain = self._folded(whole)
        found = [(*span, label) for label, find in self._finders.items() for span in find(plain)]
        for pattern in self._patterns:
            for reading in {text, plain[len(before) :]}:
                spans = (match.span() for match in pattern.finditer(reading) if match[0])
                found += [(len(before) + a, len(before) + b, "[redacted]") for a, b in spans]
        pieces: list[str] = []
        at = len(before)
        for start, end, label in sorted(found, key=lambda each: (each[0], -each[1])):
            if end > at:
                pieces += [whole[at:start], label] if start >= at or not pieces else []
                at = end
        return "".join([*pieces, whole[at:]])


def _is_text(mime_type: str) -> bool:
    return mime_type.startswith("text/") or mime_type.endswith(("json", "xml"))


def _compiled(pattern: Pattern) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        compiled.search("")  # a pattern of bytes fails here
    except (re.error, TypeError) as error:
        raise InvalidInput(f"{pattern!r:.80} is not a regular expression: {error}.") from None
    return compiled
