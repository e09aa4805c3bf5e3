"""Text as search terms. The database sees only their hashes, so no text is ever query syntax."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import blake2b
from itertools import pairwise

# Scripts with no spaces between their words: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = (
    "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff"
)
_JOINER = re.compile(r"[-_./@+\u2010-\u2013]")  # within a code, an address or a number
# With the vowel marks of Hebrew and Arabic, and characters that do not show.
_ACCENTS = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670"
    "\u00ad\u200b-\u200d\ufe0f]"
)
_STROKED = str.maketrans("łøđħŧıŁØĐĦŦ", "lodhtiLODHT")  # Unicode does not take these apart


@cache
def _pattern() -> re.Pattern[str]:
    marks = "".join(c for c in map(chr, range(0x400, 0xE00)) if unicodedata.category(c)[0] == "M")
    word = f"(?:[^\\W_{_UNSPACED}]+|[{marks}])+"
    return re.compile(f"([{_UNSPACED}]+)|({word}(?:{_JOINER.pattern}{word})*)")


def terms_of(text: str, *, is_query: bool = False) -> Iterator[str]:
    """Each word, and each two words that a code joins; in Chinese, each one and two characters.

    A query leaves out the terms that its longer ones imply. Case, accents and width are ignored.
    """
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
        text = unicodedata.normalize("NFC", text).translate(_STROKED)
    for characters, joined in set(_pattern().findall(text.casefold())):
        if joined.isalnum():  # a plain word
            yield joined
            continue
        parts = list(characters) or _JOINER.split(joined)
        if len(parts) == 1 or not is_query:
            yield from parts
        yield from map("-".join, pairwise(parts))


def hashed(field: str, terms: Iterable[str]) -> set[int]:
    """For each term of a field, a number that fits a signed 64-bit column."""
    person = field.encode()
    return {
        int.from_bytes(blake2b(t.encode(errors="replace"), digest_size=8, person=person).digest())
        >> 1
        for t in terms
    }
