"""Pairs a replay's calls with the logged ones, and puts into words where they part."""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from turnlog.replaying.recording import RecordedCall
from turnlog.session.messages import ToolCall
from turnlog.tools.tool import Tool

SHOWN = 120  # characters of a value

_ABSENT = object()


class Difference(NamedTuple):
    """`group` is the same for all turns that differ in this way, and `detail` is this turn's."""

    group: str
    detail: str = ""


class Matcher:
    """Hands out each logged call once, in whatever order it is asked for.

    Args:
        ignored: Arguments that are not compared, each as `tool.argument`, or `tool` for all.

    Attributes:
        left: The logged calls that have not been made again.
        made: The names of those that have.
    """

    def __init__(self, calls: Iterable[RecordedCall], ignored: Collection[str]) -> None:
        self.left = list(calls)
        self.made: set[str] = set()
        self._ignored = ignored

    def match(self, call: ToolCall, tools: Mapping[str, Tool]) -> RecordedCall | Difference:
        """The logged call that this one repeats, or how it differs from all that are left."""
        name, tool = call.name, tools.get(call.name)
        nearest: tuple[RecordedCall, list[str]] | None = None
        named = (each for each in self.left if each.request.name == name)
        for logged in sorted(named, key=lambda each: each.redacted):  # those would match any call
            changed = [] if logged.redacted else self._changed(logged.request, call, tool)
            if not changed:
                self.left.remove(logged)
                self.made.add(name)
                return logged
            if nearest is None or len(changed) < len(nearest[1]):
                nearest = logged, changed
        if nearest:
            return _other_arguments(nearest[0].request, call, nearest[1])
        if name in self.made:
            return Difference(f"`{name}` is called more often", spelled(call))
        if self.left:
            due = self.left[0].request
            group = f"`{name}` is called where `{due.name}` was"
            return Difference(group, f"{spelled(call)}, not {spelled(due)}")
        return Difference(f"`{name}` is now called", spelled(call))

    def _changed(self, logged: ToolCall, call: ToolCall, tool: Tool | None) -> list[str]:
        """The names of the arguments that mean something else."""
        if logged.arguments == call.arguments or call.name in self._ignored:
            return []
        old, new = logged.args, call.args
        if old is None or new is None:
            return [] if old is new else ["arguments"]
        names = [
            name
            for name in old | new
            if not _same(old.get(name, _ABSENT), new.get(name, _ABSENT))
            and f"{call.name}.{name}" not in self._ignored
            and not (tool and tool.stream == name)  # it is the reply's text
        ]
        if names and tool:  # to a tool, "5" may be 5, and an argument left out its default
            with suppress(Exception):
                old, new = _as_taken(tool, old), _as_taken(tool, new)
                return [n for n in names if not _same(old.get(n, _ABSENT), new.get(n, _ABSENT))]
        return names


def _as_taken(tool: Tool, args: dict[str, Any]) -> dict[str, Any]:
    properties = tool.spec.parameters.get("properties", {})
    defaults = {name: part["default"] for name, part in properties.items() if "default" in part}
    taken = defaults | tool.validate(args)
    return taken if args.keys() <= taken.keys() else args  # its own types may rename arguments


def _same(old: Any, new: Any) -> bool:
    """Equality as in JSON, where `true` is not 1."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[name], new[name]) for name in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, bool) == isinstance(new, bool) and bool(old == new)


def _other_arguments(logged: ToolCall, call: ToolCall, names: list[str]) -> Difference:
    old, new = logged.args, call.args
    if old is None or new is None:
        group = f"`{call.name}` is called with {'broken' if new is None else 'whole'} arguments"
        return Difference(group, spelled(call))
    group = f"`{call.name}` is called with another {', '.join(f'`{n}`' for n in sorted(names))}"
    changes = (f"{name} was {_value(old, name)} and is {_value(new, name)}" for name in names)
    return Difference(group, "; ".join(changes))


def _value(args: dict[str, Any], name: str) -> str:
    return cut(json.dumps(args[name], ensure_ascii=False), SHOWN) if name in args else "left out"


def spelled(call: ToolCall) -> str:
    """A call, short enough for one line."""
    return f"{call.name}({cut(call.arguments, SHOWN)})"


def cut(text: str, limit: int) -> str:
    """The text, with no more than so many characters."""
    return text if len(text) <= limit else text[: limit - 1] + "…"
