"""Replacing text in a file, while every other byte and every line ending stays as it was."""

import re

from turnlog import ToolError
from turnlog.harness.confined import MAX_FILE_BYTES
from turnlog.harness.encodings import check_edit

_ENDING = re.compile(rb"\r?\n")


def replaced(data: bytes, old: str, new: str, every: bool) -> tuple[bytes, int]:
    """The file with `new` for `old`, and how many places changed.

    LF and CRLF match each other, and new lines end as the line that they replace did.
    """
    if not old:
        raise ToolError("old is empty. To make or overwrite a file, use write_file.")
    needle, lines = _with_lf(old.encode()), _with_lf(new.encode()).split(b"\n")
    flat = _with_lf(data)
    check_edit(flat, needle.decode(), new)
    first = flat.find(needle)
    if first < 0:
        raise ToolError("The file does not hold old. Read it again, and copy the text exactly.")
    if not every and flat.find(needle, first + 1) >= 0:
        raise ToolError("The file holds old more than once. Add lines around it, or set every.")
    endings = _ENDING.findall(data) or [b"\n"]
    kept, result, line = flat.split(needle), bytearray(), 0
    for number, part in enumerate(kept):
        if number:
            result += endings[min(line, len(endings) - 1)].join(lines)
            line += needle.count(b"\n")
            if len(result) > MAX_FILE_BYTES:
                raise ToolError(f"The file would have over {MAX_FILE_BYTES:,} bytes.")
        *whole, rest = part.split(b"\n")
        for text in whole:
            result += text + endings[line]
            line += 1
        result += rest
    return bytes(result), len(kept) - 1


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")
