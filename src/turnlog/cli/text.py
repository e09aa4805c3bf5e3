"""Text from models, users and errors, made safe and short enough for a terminal."""

import json
import logging
import re
import time
import traceback
from collections.abc import Iterable
from typing import Any

import msgspec

from turnlog.errors import TurnlogError

# Control characters but for tab and newline, the marks that reorder text, and halves of a pair.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOOKED_AT = 10_000  # characters, of a text that is cut to a line anyway


def plain(text: str) -> str:
    """The text with whatever a terminal would obey spelled out. JSON stays the same JSON."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def one_line(text: str, limit: int | None = None) -> str:
    """The text on a single line, cut at `limit` characters."""
    line = re.sub(r"[\t\n]+", " ", plain(text.lstrip()[:_LOOKED_AT] if limit else text)).strip()
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def json_text(value: Any, indent: int | None = None) -> str:
    """A record or a JSON value, as JSON."""
    return plain(json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=indent))


def json_list(records: Iterable[msgspec.Struct]) -> str:
    """Records as a JSON list in which each has all of its fields, those at their defaults too."""
    return json_text([msgspec.structs.asdict(record) for record in records], indent=2)


def explain(error: BaseException) -> str:
    """An error on one line. One that turnlog did not raise on purpose also says where it arose."""
    if isinstance(error, TurnlogError):
        return one_line(str(error))
    text = f"{type(error).__name__}: {error}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "<" not in f.filename]
    if frames and not isinstance(error, SyntaxError):
        text += f" ({frames[-1].filename}, line {frames[-1].lineno})"
    return one_line(text)


class LogFormatter(logging.Formatter):
    """Keeps the traceback of a bug in a tool, but not that of an error that explains itself."""

    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info and isinstance(error := record.exc_info[1], TurnlogError):
            return one_line(f"{record.getMessage()}: {error}")
        return plain(super().format(record))


def when(at: float) -> str:
    """A time, to the minute, on this machine's clock."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))
