"""Finding card numbers, e-mail addresses and phone numbers in text, in linear time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

Span = tuple[int, int]


class _Group(NamedTuple):
    start: int
    end: int
    digits: str


# One character for one, so that a place in the folded text is the same place in the original.
_FOLDED = (
    {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full-width forms
    | dict.fromkeys([9, 0xA0, *range(0x2000, 0x200E), 0x202F, 0x2060, 0x3000, 0xFEFF], ord(" "))
    | dict.fromkeys([0xAD, 0xB7, *range(0x2010, 0x2016), 0x2022, 0x2212, 0x30FB, 0x30FC], ord("-"))
)

_GROUP = re.compile(r"(\d+)")
_WRAPPED_GROUP = re.compile(r"(\d+)(?:-? ?\r?\n(\d+))?")
_NUMBER = re.compile(r"\d++(?:[-_./\s。]{1,4}+\d++)*+")
# A card's first digits say how long it is. Most other long numbers fail here, before the checksum.
_CARD = re.compile(
    r"4\d{12}(?:\d{3}){0,2}|(?:5[1-5]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12,17}"
    r"|(?:35|5[06-8]|6\d|8[12])\d{14,17}"
)
_DOUBLED = (0, 2, 4, 6, 8, 1, 3, 5, 7, 9)

_LETTERS = "A-Za-z0-9\u00c0-\u024f\u0370-\u052f"  # of the scripts that put spaces between words
_LOCAL = f"[{_LETTERS}._%+'-]"
_EMAIL = re.compile(
    rf"(?<!{_LOCAL})[.'-]*+({_LOCAL}++@(?:[{_LETTERS}-]++\.)+[A-Za-z\u0400-\u04ff]{{2,}}+)"
)

_PHONE = re.compile(
    r"""(?<![\dA-Z$€£¥￥#+])(?<![\dA-Z]-)(?<!\d\.)(?:
        \(?\+(?!\d{1,15}\.\d\d?(?![\d.]))[1-9](?:[ .()-]{0,2}\d){7,14}          # international
      | 00[1-9]\d{0,2}[ -]\d(?:[ -]?\d){7,11}
      | (?:1[ .-]?)?(?:\([2-9]\d\d\)[ -]?\d{3}[ .-]?|[2-9]\d\d[ .-]\d{3}[ .-])\d{4}  # American
      | (?:86[ -]?)?1[3-9]\d(?:[ -]?\d{4}[ -]?\d{4}|\d[ -]\d{3}[ -]\d{4})       # Chinese, mobile
      | (?:\(0(?:10|2\d|[3-9]\d\d)\)[ -]?|0(?:10|2\d|[3-9]\d\d)[ -])\d{3,4}[ -]?\d{4}  # and fixed
    )(?!\d|\.\d|-\d)""",
    re.VERBOSE,
)
# Digits in no telling shape are a phone number if the words before them say so.
_CALLED_A_PHONE = re.compile(
    r"(?:(?<![a-z])(?:(?:tele)?phone|tel|mobile|cell|fax|whatsapp|call|(?:text|reach) me)(?![a-z])"
    r"|电话|電話|手机|手機|座机|致电)"
    r"(?:[\s:.#]|number|no|is|me|us|at|on|号码?|是|为){0,8}+"
    r"(\(?\d(?:[ ()-]{0,2}\d){8,13})(?![\d:])",
    re.IGNORECASE,
)
_CALLED_AN_ORDER = re.compile(
    r"(?:order|invoice|tracking|booking|ticket|reference|订单|单号|编号)"
    r"(?:[\s:.#]|number|no|id|is|号码?|是|为){0,6}$",
    re.IGNORECASE,
)


def folded(text: str) -> str:
    """The text with full-width forms, and all kinds of spaces and dashes, as ASCII."""
    return text.translate(_FOLDED)


def cards(text: str) -> Iterator[Span]:
    """Where a folded text has card numbers. One may be followed by its expiry date, or another."""
    for number in _NUMBER.finditer(text):
        start, end = number.span()
        if end - start < 13:
            continue
        groups = _groups(_GROUP, number)
        is_fraction = groups[0].digits == "0" and text[start + 1 : groups[1].start] == "."
        skipped = 2 if is_fraction else 0
        yield from _cards_among(groups[skipped:])
        if number[0].count("\n") == 1:  # the line may break within a group; more make a column
            yield from _cards_among(_groups(_WRAPPED_GROUP, number)[skipped:])


def _groups(pattern: re.Pattern[str], number: re.Match[str]) -> list[_Group]:
    matches = pattern.finditer(number.string, *number.span())
    return [_Group(*match.span(), "".join(match.groups(""))) for match in matches]


def _cards_among(groups: list[_Group]) -> Iterator[Span]:
    """Where there are card numbers among the groups of digits of one number."""
    if 5 <= len(groups) <= 19 and max(len(group.digits) for group in groups) <= 3:  # dictated
        if len({len(group.digits) for group in groups[:-1]}) == 1 and _is_card(groups):
            yield groups[0].start, groups[-1].end
        return
    for first in range(len(groups)):
        for last in range(first, min(first + 5, len(groups))):
            if _is_card(groups[first : last + 1]):
                yield groups[first].start, groups[last].end
            if len(groups[last].digits) < 4:  # only a card's last group is shorter
                break


def emails(text: str) -> Iterator[Span]:
    """Where a folded text has e-mail addresses."""
    return (match.span(1) for match in (_EMAIL.finditer(text) if "@" in text else ()))


def phones(text: str) -> Iterator[Span]:
    """Where a folded text has phone numbers."""
    for match in _PHONE.finditer(text):
        if not _CALLED_AN_ORDER.search(text, max(match.start() - 32, 0), match.start()):
            yield match.span()
    yield from (match.span(1) for match in _CALLED_A_PHONE.finditer(text))


def _is_card(groups: list[_Group]) -> bool:
    written = "".join([group.digits for group in groups])
    if not 13 <= len(written) <= 19:
        return False
    if not _CARD.fullmatch(written if written.isascii() else str(int(written))):
        return False
    digits = [int(digit) for digit in reversed(written)]
    return (sum(digits[::2]) + sum(_DOUBLED[digit] for digit in digits[1::2])) % 10 == 0
