"""Standard input, a line at a time: from a person, or from a pipe."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from turnlog import Answer, Approve, Deny, InvalidInput, Pending, Provide
from turnlog.cli.screen import Screen
from turnlog.cli.text import json_text, one_line

_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


class Keyboard:
    """Reads messages and answers. At the end of the input, or `/quit`, it raises `EOFError`."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._editor: Any = None
        self._prompt = ""
        self.interactive = sys.stdin.isatty()
        if isinstance(sys.stdin, io.TextIOWrapper):
            encoding = None if self.interactive else "utf-8-sig"
            sys.stdin.reconfigure(encoding=encoding, errors="strict")
        if self.interactive:
            with suppress(ImportError):  # Windows has none, and edits lines by itself
                self._editor = import_module("readline")

    def read(self, prompt: str) -> str:
        """The next line that is not blank."""
        try:
            while not (line := self._typed(prompt) if self.interactive else input()).strip():
                pass
        except UnicodeDecodeError as error:
            raise InvalidInput(f"The input is not {error.encoding} text.") from error
        if not self.interactive:
            self._screen.line(prompt + line.strip(), "bold")
        if line.strip().lower() == "/quit":
            raise EOFError
        return line.strip()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """From another thread: take the line that is being typed away, and put it back after."""
        self._screen.erase_echo()
        yield
        typed = self._editor.get_line_buffer() if self._editor else ""
        print(self._prompt + ("" if typed.endswith("\n") else typed), end="", flush=True)

    def answer(self, wait: Pending) -> Answer | None:
        """Ask what is to become of a waiting call. One in the background may be left for later.

        Raises:
            InvalidInput: The answer is not clear.
        """
        name, later = one_line(wait.name), ", /later" if wait.background else ""
        if wait.kind == "external":
            line = self.read(f"result of {name} (or /error TEXT, /deny REASON{later})> ")
        elif wait.kind == "input":
            line = self.read(f"answer to {name} (or /deny REASON{later})> ")
        else:
            role = f" as {one_line(wait.role)}" if wait.role else ""
            line = self.read(f"approve {name}{role}? (y)es, (n)o [reason], (e)dit{later}> ")
        word, _, rest = line.partition(" ")
        match wait.kind, word.lower(), rest.strip():
            case "approval", "y" | "yes", "":
                return Approve(wait.id)
            case ("approval", "n" | "no", reason) | (_, "/deny", reason):
                return Deny(wait.id, reason or None)
            case "approval", "e" | "edit", args:
                args = args or self._edit(json_text(wait.args))
                return Approve(wait.id, arguments(args))
            case _, "/later", "" if wait.background:
                return None
            case _, "/later", "":
                raise InvalidInput(f"The turn cannot go on until {name} has an answer.")
            case _, "/retry", "":
                raise InvalidInput(f"{name} waits for an answer, so there is nothing to retry.")
            case "external", "/error", text:
                return Provide(wait.id, text, error=True)
            case "external" | "input", _, _:
                return Provide(wait.id, typed_value(line, wait))
        raise InvalidInput(f"{name} waits for approval, and {line!r:.60} is not y, n or e.")

    def _edit(self, text: str) -> str:
        if not self._editor:
            return self.read("arguments> ")
        self._editor.add_history(text)  # editline, as on macOS, cannot fill a line in advance
        return self.read("arguments (Up to edit the model's)> ")

    def _typed(self, prompt: str) -> str:
        self._prompt = prompt
        try:
            return input(prompt)
        except (EOFError, KeyboardInterrupt):
            self._screen.line()
            raise


def json_value(text: str) -> Any:
    """JSON that a person typed."""
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidInput(f"{text!r:.80} is not JSON: {error}.") from error


def typed_value(text: str, wait: Pending | None) -> Any:
    """What a person means by this answer: text, unless a question asks for another type."""
    schema = (wait and wait.schema) or {"type": "string"}
    types = [each.get("type") for each in schema.get("anyOf", [schema]) if type(each) is dict]
    kinds = [kind for each in types for kind in (each if type(each) is list else [each])]
    if "boolean" in kinds and text.lower() in _YES_OR_NO:
        return _YES_OR_NO[text.lower()]
    if "string" not in kinds:
        with suppress(InvalidInput):  # the schema's own check says what is wrong with it
            return json_value(text)
    return text


def arguments(text: str) -> dict[str, Any]:
    """A call's arguments that a person typed."""
    if not isinstance(args := json_value(text), dict):
        raise InvalidInput(f"Arguments are a JSON object, not {text!r:.80}.")
    return args
