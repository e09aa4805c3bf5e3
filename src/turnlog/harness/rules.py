"""A permission rule: which calls it names, and whether it can name any call of a tool."""

import inspect
import re
import shlex
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from uuid import UUID

from turnlog import InvalidInput, Tool, ToolUse
from turnlog.harness.argument_types import alternatives, argument_types, is_text
from turnlog.harness.fingerprints import described
from turnlog.harness.patterns import COMMAND_ARGUMENTS, covers, is_computed, possibly, surely

_NUMBERS = ("int", "float", "bool", "Decimal", "Fraction")


class Rule:
    """Names some calls: `Rule("shell", command="git status *")`. Every argument has to match.

    Args:
        tool: A tool's name, in which `*` stands for any text.
        arguments: For each, a pattern, any other value that it must equal, a list of those, or a
            function of the value.

    Attributes:
        fingerprint: Equal for equal rules, in any process.

    Raises:
        InvalidInput: No call could ever match.
    """

    def __init__(self, tool: str, /, **arguments: object) -> None:
        if not isinstance(tool, str) or any(mark in tool for mark in "( "):
            raise InvalidInput(
                f"A rule begins with a tool's name, not {tool!r:.80}. "
                'Write "shell", or Rule("shell", command="git status *").'
            )
        self.tool, self.arguments = tool, arguments
        for name, wanted in arguments.items():
            if inspect.iscoroutinefunction(wanted):
                raise InvalidInput(f"The test for {name} in {self} is async. Use a plain function.")
            if any(isinstance(choice, re.Pattern | range) for choice in _items(wanted)):
                raise InvalidInput(
                    f"{self} compares {name} with {wanted!r}, which no value equals. Use a "
                    "function, such as a regular expression's .search, or a pattern with *."
                )
            try:
                if name in COMMAND_ARGUMENTS:
                    shlex.split(" ".join(map(str, _items(wanted))))
            except ValueError as error:
                raise InvalidInput(f"The pattern in {self} is not a command: {error}.") from None
        choices = {name: sorted(map(described, _items(w))) for name, w in arguments.items()}
        self.fingerprint = described([tool, choices])

    def __repr__(self) -> str:
        shown = (
            f"{name}={getattr(wanted, '__name__', None) or repr(wanted)}"
            for name, wanted in self.arguments.items()
        )
        return f"Rule({', '.join([repr(self.tool), *shown])})"

    def names(self, tool: str) -> bool:
        """Test a tool's name.

        Args:
            tool: The name.

        Returns:
            Whether the rule is about that tool.
        """
        return fnmatchcase(tool, self.tool)

    def matches(self, call: ToolUse, *, strictly: bool) -> bool:
        """Test a call.

        Args:
            call: The call.
            strictly: Whether it must match beyond doubt, as for an `allow`, or on any reading.

        Returns:
            Whether the rule names it.
        """
        return self.names(call.name) and self.fits(call.args, strictly=strictly)

    def fits(self, args: dict[str, object], *, strictly: bool) -> bool:
        """Test a call's arguments, whatever its tool.

        Args:
            args: The arguments.
            strictly: As for `matches`.

        Returns:
            Whether they all match.
        """
        return all(
            name in args and _fits(name, args[name], wanted, strictly)
            for name, wanted in self.arguments.items()
        )

    def covers(self, folder: Path, path: str) -> bool:
        """Test a path against the rule's `path`.

        Args:
            folder: The workspace's folder.
            path: A path within it.

        Returns:
            Whether the rule names it.
        """
        if callable(wanted := self.arguments["path"]):
            return bool(wanted(path))
        return covers([each for each in _items(wanted) if isinstance(each, str)], folder, path)

    def cannot_tell(self, call: ToolUse) -> bool:
        """Look for a command that is known only once it runs.

        Args:
            call: The call.

        Returns:
            Whether the rule is about such a command of this call.
        """
        return self.names(call.name) and any(
            is_computed(_command(call.args.get(name, "")))
            for name in self.arguments
            if name in COMMAND_ARGUMENTS
        )

    def mismatch(self, tool: Tool) -> str | None:
        """Check the rule's arguments against a tool's.

        Args:
            tool: The tool.

        Returns:
            Why they do not suit it, or `None` if they do.
        """
        types = argument_types(tool) if self.arguments else {}
        if types is None:
            return None if tool.name == self.tool else f"{tool.name} declares no arguments"
        for name, wanted in self.arguments.items():
            if name not in types:
                return f"{tool.name} has no argument {name!r} (it has {', '.join(types) or 'none'})"
            if callable(wanted):
                continue
            if not _items(wanted):
                return f"the list for {name} is empty"
            for choice in _items(wanted):
                if not any(_can_fit(name, kind, choice) for kind in alternatives(types[name])):
                    return (
                        f"the argument {name!r} of {tool.name} never equals that "
                        f"{type(choice).__name__}; give a value of its own type, or a function"
                    )
        return None


def _can_fit(name: str, kind: object, choice: object) -> bool:
    """Whether a value of this class, or this one value, can be what a rule has chosen."""
    if not isinstance(kind, type):
        return _fits(name, kind, choice, strictly=False)
    if kind is object:
        return True
    if isinstance(choice, str):
        return is_text(kind)
    if type(choice) is float and kind.__name__ == "Decimal":
        return kind(choice) == kind(str(choice))  # type: ignore[no-any-return]
    if type(choice).__name__ in _NUMBERS:
        return any(base.__name__ in _NUMBERS for base in kind.__mro__)
    return type(choice) is kind or (isinstance(choice, kind) and kind.__module__ != "datetime")


def _fits(name: str, value: object, wanted: object, strictly: bool) -> bool:
    if callable(wanted):
        return bool(wanted(value))
    choices = _items(wanted)
    values = [_command(value)] if name in COMMAND_ARGUMENTS else _items(value)
    patterns = [choice for choice in choices if isinstance(choice, str)]
    test = surely if strictly else possibly
    found = [test(name, v, patterns) if isinstance(v, str) else v in choices for v in values]
    return bool(found) and all(found) if strictly else any(found)


def _command(value: object) -> str:
    """Some tools take a command as a list of words."""
    return shlex.join(map(str, value)) if isinstance(value, list) else str(_plain(value))


def _items(value: object) -> list[object]:
    items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    return [_plain(item) for item in (items if isinstance(items, list | tuple) else [items])]


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    is_url = hasattr(value, "scheme") and not isinstance(value, tuple)
    return str(value) if is_url or isinstance(value, PurePath | UUID) else value
