"""Reading one argument of a call while the model is still writing its JSON."""

import json
import re

_STRING_BODY = re.compile(r'(?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_LONGEST_ESCAPE = 6


class ArgumentReader:
    """Reads one string argument out of a JSON object that arrives in pieces, in one pass."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rest = self._key = ""
        self._depth = 0
        self._in_string = self._in_value = False

    def feed(self, piece: str) -> str:
        """The text that this piece adds to the argument."""
        if len(self._rest) > _LONGEST_ESCAPE:  # not JSON, so the call will fail
            return ""
        text, at, found = self._rest + piece, 0, ""
        while at < len(text):
            if not self._in_string:
                self._structure(text[at])
                at += 1
                continue
            body = _STRING_BODY.match(text, at)[0]  # type: ignore[index]
            at += len(body)
            chars = json.loads(f'"{body}"', strict=False) if "\\" in body else body
            if not self._in_value:
                self._key += chars
            elif self._depth == 1 and self._key == self._name:
                found += chars
            if text[at : at + 1] != '"':
                break
            self._in_string, at = False, at + 1
        self._rest = text[at:]
        return found

    def _structure(self, char: str) -> None:
        self._in_string = char == '"'
        self._depth += (char in "{[") - (char in "}]")
        if self._depth == 1 and char == ":":
            self._in_value = True
        elif self._depth == 1 and char == ",":
            self._in_value, self._key = False, ""
