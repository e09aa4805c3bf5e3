"""Permission rules: allow, ask or deny, by tool and by argument."""

import hashlib
import inspect
import re
import shlex
from collections.abc import Sequence
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Literal
from uuid import UUID

from turnlog import Approve, Ask, Context, Deny, InvalidInput, Middleware, Next, ToolResult, ToolUse
from turnlog.harness.patterns import COMMAND_ARGUMENTS, is_computed, possibly, resembles, surely

Decision = Literal["allow", "ask", "deny"]

_ALWAYS = "turnlog.always"
_UNLISTED = "No permission rule allows it."


class Rule:
    """Names some calls: `Rule("shell", command="git status *")`. Every argument has to match.

    Args:
        tool: A tool's name, in which `*` stands for any text.
        arguments: For each, a pattern, any other value that it must equal, a list of those, or a
            function of the value.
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

    def __repr__(self) -> str:
        shown = (
            f"{name}={getattr(wanted, '__name__', None) or repr(wanted)}"
            for name, wanted in self.arguments.items()
        )
        return f"Rule({', '.join([repr(self.tool), *shown])})"

    def matches(self, call: ToolUse, *, strictly: bool) -> bool:
        """Whether it names the call beyond doubt, or, unless `strictly`, on any reading."""
        if not fnmatchcase(call.name, self.tool):
            return False
        for name, wanted in self.arguments.items():
            self._check_argument(call, name, wanted)
            if name not in call.args or not _fits(name, call.args[name], wanted, strictly):
                return False
        return True

    def cannot_tell(self, call: ToolUse) -> bool:
        """Whether it is about the call's command, which is known only once it runs."""
        return fnmatchcase(call.name, self.tool) and any(
            is_computed(_command(call.args.get(name, "")))
            for name in self.arguments
            if name in COMMAND_ARGUMENTS
        )

    def _check_argument(self, call: ToolUse, name: str, wanted: object) -> None:
        known = call.tool.spec.parameters.get("properties")
        if call.name != self.tool or known is None:
            return
        if name not in known and name not in call.args:
            raise InvalidInput(f"{self} names no argument of the tool. Use: {', '.join(known)}")
        declared = known.get(name)
        kind = declared.get("type") if isinstance(declared, dict) else None
        if isinstance(kind, str) and _text_against_numbers(call.args.get(name), wanted):
            raise InvalidInput(
                f"{self} compares text with a number: {name} is of type {kind}. "
                "Give a value of that type, or a function."
            )


class Permissions(Middleware):
    """Decides each call, those of sub-agents and MCP tools too. Deny wins, then ask, then allow.

    Args:
        allow: Tools' names and `Rule`s, as are `ask` and `deny`.
        default: For a call that no rule names: `"ask"` if `allow` is given, or else `"allow"`.
    """

    def __init__(
        self,
        *,
        allow: Sequence[str | Rule] | None = None,
        ask: Sequence[str | Rule] = (),
        deny: Sequence[str | Rule] = (),
        default: Decision | None = None,
    ) -> None:
        if default not in (None, "allow", "ask", "deny"):
            raise InvalidInput(f"default is 'allow', 'ask' or 'deny', not {default!r}.")
        self.allow, self.ask, self.deny = _rules(allow or ()), _rules(ask), _rules(deny)
        self.default = default or ("allow" if allow is None else "ask")

    async def on_acting(
        self, ctx: Context, call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult | Deny | Ask:
        if any(rule.matches(call, strictly=False) for rule in self.deny):
            return call.deny("a permission rule forbids it")
        self._check_spelling(ctx, call.name)
        asking = [rule for rule in self.ask if rule.matches(call, strictly=False)]
        unlisted = not asking and not any(rule.matches(call, strictly=True) for rule in self.allow)
        if unlisted and self.default == "deny":
            return call.deny("no permission rule allows it")
        asking += [rule for rule in (*self.deny, *self.ask) if rule.cannot_tell(call)]
        must_ask = bool(asking) or (unlisted and self.default == "ask")
        grant, given = _grant(call, asking), call.approval or call.tool_approval
        if given and given.always:
            ctx.root.state.setdefault(_ALWAYS, {})[grant] = call.name
        if grant in ctx.root.state.get(_ALWAYS, ()):
            return await next(call.replace(tool_approval=call.tool_approval or Approve(call.id)))
        if must_ask and not call.approval:
            return call.ask("A permission rule asks for approval." if asking else _UNLISTED)
        return await next(call)

    @property
    def fingerprint(self) -> str:
        return ascii([type(self).__qualname__, self.allow, self.ask, self.deny, self.default])

    def _check_spelling(self, ctx: Context, name: str) -> None:
        """A slip in a tool's name must not let through the call that the rule was written for."""
        for rule in (*self.deny, *self.ask):
            is_stray = resembles(name, rule.tool) and not _names_a_tool(rule, ctx)
            if is_stray and all(other.tool != name for other in self.allow):
                raise InvalidInput(
                    f"{rule} names no tool of this agent, and looks like a slip for {name!r}. "
                    f"Correct it, or list {name!r} in allow= if another tool is meant."
                )


def _names_a_tool(rule: Rule, ctx: Context | None) -> bool:
    if ctx is None:
        return False
    found = any(fnmatchcase(name, rule.tool) for name in ctx.tool_names)
    return found or _names_a_tool(rule, ctx.parent)


def _grant(call: ToolUse, asking: list[Rule]) -> str:
    """What "always" stands for: the tool, the rules that asked, and a command word for word."""
    commands = [call.args.get(name) for name in COMMAND_ARGUMENTS]
    return hashlib.sha256(ascii([call.name, asking, commands]).encode()).hexdigest()[:32]


def _fits(name: str, value: object, wanted: object, strictly: bool) -> bool:
    if callable(wanted):
        return bool(wanted(value))
    choices = _items(wanted)
    values = [_command(value)] if name in COMMAND_ARGUMENTS else _items(value)
    patterns = [choice for choice in choices if isinstance(choice, str)]
    test = surely if strictly else possibly
    found = [test(name, v, patterns) if isinstance(v, str) else v in choices for v in values]
    return bool(found) and all(found) if strictly else any(found)


def _text_against_numbers(value: object, wanted: object) -> bool:
    """Whether the value is text and all that is wanted is numbers, or the reverse."""
    value, choices = _plain(value), _items(wanted)
    if not (choices and isinstance(value, str | int | float)):
        return False
    other = int | float if isinstance(value, str) else str
    return all(isinstance(choice, other) for choice in choices)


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


def _rules(given: Sequence[str | Rule]) -> list[Rule]:
    items = [given] if isinstance(given, str | Rule) else given
    return [item if isinstance(item, Rule) else Rule(item) for item in items]
