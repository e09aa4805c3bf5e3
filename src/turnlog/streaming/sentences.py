"""Text held back sentence by sentence, and released as a guard passes it."""

import asyncio
import re
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

_END = re.compile(r"[\n。！？]|[.!?]\s")

# No sentence ends inside a long number, such as a card's, so that a guard sees all of it at once.
_LONG = 8  # digits, which the shortest phone number has
_GAP = r"[-_./\s。．－／＿·•・ー\xad\u200b-\u2015\u2060\u2212\ufeff]{0,4}"
_DIGITS = re.compile(rf"((?:{_GAP}\d){{0,{_LONG}}})({_GAP}\Z)?")
_LOOKBACK = 5 * _LONG  # characters, with their gaps

Guard = Callable[[str], Awaitable[str]]


@dataclass
class _Channel:
    """One text of a reply: as it came, the part of it that ends no sentence yet, and as guarded.

    Attributes:
        recent: The last characters before `undecided`.
        undecided: The end of a sentence, unless more of a number follows.
    """

    raw: list[str] = field(default_factory=list)
    tail: list[str] = field(default_factory=list)
    safe: list[str] = field(default_factory=list)
    recent: str = ""
    undecided: str = ""


class GuardQueue:
    """The texts of one reply, on their way through a guard, in the order in which they came.

    However a text is cut into pieces, the guard sees the same sentences, and each of them once.

    Args:
        hold: `"sentence"`, `"reply"` for each text whole, or `None` for each piece as it comes.

    Attributes:
        show: Given a channel's name and each piece that has passed.
    """

    def __init__(self, guard: Guard, hold: str | None) -> None:
        self.show: Callable[[str, str], object] | None = None
        self._guard, self._hold = guard, hold
        self._channels: defaultdict[str, _Channel] = defaultdict(_Channel)
        self._held: deque[tuple[str, _Channel, str]] = deque()
        self._task: asyncio.Task[None] | None = None

    def feed(self, name: str, piece: str) -> None:
        """Take more of a text."""
        channel = self._channels[name]
        channel.raw.append(piece)
        if self._hold == "sentence":
            piece = self._end_sentences(name, channel, piece)
        if piece:
            channel.tail.append(piece)
        if self._hold is None:
            self.end_sentence(name)

    def _end_sentences(self, name: str, channel: _Channel, piece: str) -> str:
        """Send on each sentence that the piece completes. Returns what it has of the next."""
        text, channel.undecided = channel.recent + channel.undecided + piece, ""
        start, stop = len(channel.recent), len(text)
        for match in _END.finditer(text, start - bool(channel.tail)):
            if (end := match.end()) <= start:
                continue
            if (is_inside := _is_inside_a_long_number(text, end)) is None:
                stop = end - 1
                break
            if not is_inside:
                channel.tail.append(text[start:end])
                self.end_sentence(name)
                start = end
        channel.recent, channel.undecided = text[:stop][-_LOOKBACK:], text[stop:]
        return text[start:stop]

    def end_sentence(self, name: str) -> None:
        """Send the guard what there is of a text, though it ends no sentence."""
        if (channel := self._channels.get(name)) and (channel.tail or channel.undecided):
            self._held.append((name, channel, "".join(channel.tail) + channel.undecided))
            channel.tail, channel.undecided = [], ""
            if self._task is None:
                self._task = asyncio.create_task(self._release())

    async def finish(self, name: str, text: str) -> str:
        """The guarded form of a whole text, of which any part may have been fed before."""
        fed = "".join(self._channels[name].raw)
        if not text.startswith(fed):  # the model's reply is not what it streamed
            await self._idle()
            self._channels[name], self.show, fed = _Channel(), None, ""
        self.feed(name, text[len(fed) :])
        self.end_sentence(name)
        await self._idle()
        return "".join(self._channels[name].safe)

    def close(self) -> None:
        """Release nothing more."""
        self.show = None
        if self._task and not self._task.cancel() and not self._task.cancelled():
            self._task.exception()  # nobody else will ask for it

    async def _idle(self) -> None:
        if self._task:
            await self._task

    async def _release(self) -> None:
        while self._held:
            name, channel, sentence = self._held.popleft()
            channel.safe.append(safe := await self._guard(sentence))
            if self.show:
                self.show(name, safe)
        self._task = None  # after a failure it stays, so nothing passes and `finish` raises


def _is_inside_a_long_number(text: str, place: int) -> bool | None:
    """`None` if that depends on text that is yet to come."""
    before, _ = _digits_at(text[max(place - _LOOKBACK, 0) : place][::-1], 0)
    if not before:
        return False
    after, may_go_on = _digits_at(text, place)
    if after and before + after >= _LONG:
        return True
    return None if may_go_on else False


def _digits_at(text: str, place: int) -> tuple[int, bool]:
    """How many digits a number has from here, up to `_LONG`, and whether the text ends in it."""
    match = _DIGITS.match(text, place)
    assert match
    return sum(map(str.isdecimal, match[1])), match[2] is not None
