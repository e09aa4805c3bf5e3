"""Files that are not UTF-8: telling them, and refusing the changes that would damage them."""

import re

from turnlog import ToolError

NOT_UTF8 = "is not UTF-8, but in an encoding such as GBK or Latin-1"

_ADVICE = "Convert it to UTF-8 first, as with iconv."


def is_utf8(data: bytes) -> bool:
    """Whether all of the bytes are UTF-8."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def is_utf16(data: bytes) -> bool:
    """Whether the file begins with the mark of UTF-16."""
    return data.startswith((b"\xff\xfe", b"\xfe\xff"))


def check_edit(data: bytes, old: str, new: str) -> None:
    """Refuse an edit that is not right in whatever encoding the file has."""
    if is_utf8(data):
        return
    if not (old + new).isascii():
        raise ToolError(f"The file {NOT_UTF8}, so only ASCII can be edited in it. {_ADVICE}")
    # In GBK, Big5 and Shift JIS, the second byte of a character may look like a letter or a digit.
    if old[0] >= "0" and re.search(rb"[\x80-\xff]" + re.escape(old.encode()), data):
        raise ToolError(
            f"The file {NOT_UTF8}, and old may begin in the middle of a character. {_ADVICE}"
        )


def check_overwrite(data: bytes) -> None:
    """Refuse to write back the marks that stood for what could not be read of this file."""
    if not is_utf8(data):
        raise ToolError(f"The file {NOT_UTF8}, and \ufffd would destroy its text. {_ADVICE}")
