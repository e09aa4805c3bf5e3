"""From a file to its JSON values, each of which knows its place, so that an error can name it."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from turnlog.errors import InvalidInput
from turnlog.session.text import to_json

T = TypeVar("T")

MAX_BYTES = 256 * 2**20

_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_KINDS = {
    dict: "an object", list: "a list", str: "text", int: "a whole number", float: "a number",
    bool: "true or false", type(None): "null",
}  # fmt: skip


@dataclass(slots=True)
class Node:
    """A JSON value at a place. It remembers which of its fields have been read."""

    value: Any
    place: str
    _read: set[str] = field(default_factory=set)

    def error(self, cause: str) -> InvalidInput:
        """An error about this value."""
        return InvalidInput(f"{self.place.rstrip(', ') or 'The file'}: {cause}.")

    def expect(self, kind: type[T]) -> T:
        """The value, which must be of this kind."""
        if not isinstance(self.value, kind):
            found = f"{_KINDS[type(self.value)]} ({json.dumps(self.value, ensure_ascii=False):.60})"
            raise self.error(f"expected {_KINDS[kind]}, but found {found}")
        return self.value

    def has(self, name: str) -> bool:
        """Whether this is an object with such a field, other than null."""
        return isinstance(self.value, dict) and self.value.get(name) is not None

    def child(self, *names: str) -> "Node":
        """The first of these fields that is there. Its value is `None` if none is."""
        fields = self.expect(dict)
        name = next((name for name in names if fields.get(name) is not None), names[0])
        self._read.add(name)
        dot = "." if self.place and not self.place.endswith(" ") else ""
        return Node(fields.get(name), f"{self.place}{dot}{name}")

    def get(self, kind: type[T], *names: str) -> T | None:
        """The value of a field that may be missing."""
        child = self.child(*names)
        return None if child.value is None else child.expect(kind)

    def need(self, kind: type[T], *names: str) -> T:
        """The value of a field that must be there."""
        if (value := self.get(kind, *names)) is None:
            raise self.error(f"the field {names[0]!r} is missing")
        return value

    def items(self) -> Iterator["Node"]:
        """The items of a list, of which null has none."""
        for index, item in enumerate([] if self.value is None else self.expect(list)):
            yield Node(item, f"{self.place}[{index}]")

    def unread(self) -> list[str]:
        """The fields that hold something and have not been read."""
        return [name for name, value in self.value.items() if value and name not in self._read]


def load(source: str | os.PathLike[str] | bytes | list[Any] | dict[str, Any]) -> bytes:
    """The bytes of a history, however it is given."""
    try:
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        else:
            data = source if isinstance(source, bytes) else to_json(source)
    except OSError as error:
        raise InvalidInput(f"Cannot read {error.filename!r:.200}: {error.strerror}.") from error
    except TypeError as error:
        raise InvalidInput(f"A history is JSON; dump SDK objects first. {error}") from error
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"The history is over the limit of {MAX_BYTES // 2**20} MiB.")
    return data


def documents(data: bytes) -> Iterator[Node]:
    """The values in a file of JSON or JSON Lines: at least one."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"line {line}: not UTF-8 text. Save the file as UTF-8.") from error
    decode, line, counted = json.JSONDecoder().raw_decode, 1, 0
    if not (found := _NOT_BLANK.search(text)):
        raise InvalidInput("The file is empty.")
    start = found.start()
    while found:
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decode(text, found.start())
        except json.JSONDecodeError as error:
            begun = f" (in the value that begins on line {line})" if error.lineno != line else ""
            cause = error.msg.removesuffix(" at")
            place = f"line {error.lineno}, column {error.colno}"
            raise InvalidInput(f"{place}: not valid JSON{begun}: {cause}.") from error
        except (RecursionError, ValueError) as error:
            raise InvalidInput(
                f"line {line}: a value is nested too deeply, or too long."
            ) from error
        found = _NOT_BLANK.search(text, end)
        yield Node(value, "" if counted == start and not found else f"line {line}, ")
