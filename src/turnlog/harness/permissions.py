"""Permissions: each call is allowed, asked about or denied, by rules checked against the tools."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Literal

from turnlog import (
    Approve,
    Ask,
    Context,
    Deny,
    InvalidInput,
    InvalidSetup,
    Middleware,
    Next,
    Tool,
    ToolResult,
    ToolUse,
)
from turnlog.harness.access import Access, PathTest, adding
from turnlog.harness.patterns import COMMAND_ARGUMENTS
from turnlog.harness.rules import Rule

logger = logging.getLogger("turnlog.harness")

Decision = Literal["allow", "ask", "deny"]

_ALWAYS = "turnlog.always"

# A rule on a path, written for any tool on the right, holds for the tool on the left as well.
_WRITERS = ("write_file", "edit_file")
_BOUND_BY = {
    "read_file": ("read_file",),
    "write_file": ("read_file", *_WRITERS),
    "edit_file": ("read_file", *_WRITERS),
    "list_files": ("read_file", "list_files"),
    "search_files": ("read_file", "list_files", "search_files"),
    "shell": ("read_file",),
}


class Permissions(Middleware):
    """Decides each call, those of sub-agents and MCP tools too. Deny wins, then ask, then allow.

    A run raises `InvalidSetup`, and stores nothing, if a `deny` or an `ask` can match no tool.

    Args:
        allow: Tools' names and `Rule`s for the calls that run at once.
        ask: The same for calls that wait for approval.
        deny: The same for calls that are refused.
        default: For a call that no rule names: `"ask"` if `allow` is given, or else `"allow"`.

    Raises:
        InvalidInput: A rule or `default` has another form.

    Examples:
        ```python
        rules = Permissions(allow=["read_file"], deny=[Rule("*_file", path=".env")])
        ```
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
            raise InvalidInput(f"default must be 'allow', 'ask' or 'deny', not {default!r}.")
        self.allow, self.ask, self.deny = _rules(allow or ()), _rules(ask), _rules(deny)
        self.default = default or ("allow" if allow is None else "ask")
        self._warned: set[str] = set()

    @property
    def fingerprint(self) -> str:
        lists = [
            sorted({r.fingerprint for r in each}) for each in (self.allow, self.ask, self.deny)
        ]
        return _digest(type(self).__qualname__, lists, self.default)

    def check_tools(self, tools: Sequence[Tool], prefixes: Sequence[str]) -> None:
        for kind, rules in ("deny", self.deny), ("ask", self.ask), ("allow", self.allow):
            for rule in rules:
                reasons = [rule.mismatch(tool) for tool in tools if rule.names(tool.name)]
                if None in reasons:
                    continue
                why = reasons[0] if reasons else "no tool has such a name"
                problem = f"The {kind} rule for {rule.tool!r} can match no call: {why}."
                may_return = not reasons and rule.tool.startswith(tuple(prefixes))
                if kind != "allow" and not may_return:
                    raise InvalidSetup(f"{problem} Correct the rule, or remove it.")
                if problem not in self._warned:
                    self._warned.add(problem)
                    logger.warning("%s", problem)

    async def on_acting(
        self, ctx: Context, call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult | Deny | Ask:
        if any(_holds_for(rule, call) for rule in self.deny):
            return call.deny("a permission rule forbids it")
        asking = [rule for rule in self.ask if _holds_for(rule, call)]
        unlisted = not asking and not any(rule.matches(call, strictly=True) for rule in self.allow)
        if unlisted and self.default == "deny":
            return call.deny("no permission rule allows it")
        asking += [rule for rule in (*self.deny, *self.ask) if rule.cannot_tell(call)]
        must_ask = bool(asking) or (unlisted and self.default == "ask")
        is_granted, call = _with_grants(ctx, call, asking)
        if must_ask and not (call.approval or is_granted):
            return call.ask(
                "A permission rule asks for approval."
                if asking
                else "No permission rule allows it."
            )
        if call.name not in _BOUND_BY:
            return await next(call)
        with adding(self._access(call.name, approved=asking)):
            return await next(call)

    def _access(self, tool: str, approved: list[Rule]) -> Access:
        """The paths that a call may not touch, whatever its arguments say."""
        rules = [*self.deny, *(rule for rule in self.ask if rule not in approved)]

        def tests(tools: Sequence[str]) -> tuple[PathTest, ...]:
            return tuple(rule.covers for rule in rules if _is_on_paths(rule, tools))

        return Access(tests(_BOUND_BY[tool]), tests(_WRITERS) if tool == "shell" else ())


def _holds_for(rule: Rule, call: ToolUse) -> bool:
    """Whether a `deny` or an `ask` is about this call."""
    if rule.tool == call.name and (why := rule.mismatch(call.tool)):  # a toolset's tool came late
        raise InvalidSetup(f"The rule for {rule.tool!r} can match no call: {why}.")
    if call.name in _WRITERS and _is_on_paths(rule, _BOUND_BY[call.name]):
        return rule.fits(call.args, strictly=False)
    return rule.matches(call, strictly=False)


def _is_on_paths(rule: Rule, tools: Sequence[str]) -> bool:
    return rule.arguments.keys() == {"path"} and any(map(rule.names, tools))


def _with_grants(ctx: Context, call: ToolUse, asking: list[Rule]) -> tuple[bool, ToolUse]:
    """Record any "always". Returns whether one answers the rules, and the call as it goes on.

    A grant stands for the agent, its tool as it is, the rules that asked, and a command word for
    word. Only an operator gives one, and only for the gate that they were shown.
    """
    state, answers = ctx.root.state, (call.approval, call.tool_approval)
    lasting = [bool(answer and answer.always and answer.operator) for answer in answers]
    if not (any(lasting) or _ALWAYS in state):
        return False, call
    commands = [call.args.get(name) for name in COMMAND_ARGUMENTS]
    rules = sorted(rule.fingerprint for rule in asking)
    at_rules = _digest(
        ctx.root.agent, call.name, sorted(call.tool.contract.items()), rules, commands
    )
    at_tool = _digest(at_rules, "the tool's own approval")
    for grant, is_given in zip((at_rules, at_tool), lasting, strict=True):
        if is_given:
            state.setdefault(_ALWAYS, {})[grant] = call.name
    grants = state[_ALWAYS]
    if at_tool in grants or (at_rules in grants and call.tool.approval is True):
        call = call.replace(tool_approval=call.tool_approval or Approve(call.id))
    return at_rules in grants, call


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _rules(given: Sequence[str | Rule]) -> list[Rule]:
    items = [given] if isinstance(given, str | Rule) else given
    return [item if isinstance(item, Rule) else Rule(item) for item in items]
