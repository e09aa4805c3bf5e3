"""A call that may have happened is not made again."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from turnlog.runtime.scope import Scope
from turnlog.runtime.subagent import Subagent
from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Tool

_IN_THIS_TURN = "the same call was cut off, and may have happened"
_UNTIL_RESOLVED = (
    "the same call was cut off earlier and may have happened, so it is held until an operator "
    "resolves it. (If this tool only looks things up, its developer can mark it idempotent=True.)"
)


def held_back(scope: Scope, tool: Tool, args: dict[str, Any]) -> str | None:
    """Why a call with these validated arguments may not run, if it may not."""
    if tool.idempotent and not isinstance(tool, Subagent):
        return None
    for name, twin, why in _doubts(scope):
        with suppress(ToolError):
            if name == tool.name and twin is not None and tool.validate(twin) == args:
                return why
    return None


def _doubts(scope: Scope) -> Iterator[tuple[str, Any, str]]:
    """What was cut off, here or in an agent above."""
    for each in scope.lineage():
        for call in each.state.unresolved.values():
            if call.held:
                yield from ((call.name, args, _UNTIL_RESOLVED) for args in (call.args, call.asked))
        yield from ((name, args, _IN_THIS_TURN) for name, args in each.state.turn.cut_off)
