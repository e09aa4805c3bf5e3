"""An agent as a tool: a run of its own, on a log of its own, under its parent's lease."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from turnlog.errors import ModelError
from turnlog.runtime.config import AgentConfig, RunRequest, Toolbox
from turnlog.runtime.context import RunContext
from turnlog.session.answers import Pending, Unresolved
from turnlog.session.state import State
from turnlog.tools.context import Context
from turnlog.tools.signals import Suspend, ToolError
from turnlog.tools.tool import Tool

MAX_DEPTH = 8

_TASK = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "The task, with all that it needs."}},
    "required": ["task"],
    "additionalProperties": False,
}


class ChildWaits(Suspend):
    """The sub-agent is suspended on the `pending` calls, and the outcome of others is `unknown`."""

    def __init__(self, pending: tuple[Pending, ...], unknown: tuple[Unresolved, ...]) -> None:
        super().__init__()
        self.pending, self.unknown = pending, unknown


@dataclass(frozen=True, eq=False)
class Subagent(Tool[..., Any]):
    """Its `function` gives the agent's config. A call may start again: its own log is the guard."""

    @staticmethod
    def of(config: Callable[[], AgentConfig], description: str) -> Subagent:
        return Subagent(config, config().name, description, idempotent=True, schema=_TASK)

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(args.get("task"), str):
            raise ToolError("Invalid arguments. task: a string is required")
        return args

    async def invoke(self, ctx: Context[Any], args: dict[str, Any]) -> Any:
        caller = cast(RunContext, ctx)
        scope, call = caller.scope, caller.scope.state.turn.calls[cast(str, ctx.call_id)]
        if len(list(scope.lineage())) > MAX_DEPTH:
            raise ToolError(f"Sub-agents nest {MAX_DEPTH} deep at most. Do this task yourself.")
        request = RunRequest(
            [args["task"], *call.answers], key="task", sent_at=scope.request.sent_at
        )
        request.wait_limits = (self.expires_in, *scope.wait_limits)
        caller.child = scope.spawn(self.function(), request, caller)
        try:
            result = await caller.child.result()
        except ModelError as error:
            raise ToolError(f"The sub-agent's model failed ({error.kind}).") from error
        if result.reason == "suspended":
            path = (self.name,)
            waits = (w.replace(path=path + w.path, user="", session="") for w in result.pending)
            state = cast(State, caller.child.state)
            raise ChildWaits(tuple(waits), tuple(state.unresolved.values()))
        if result.reason not in ("completed", "terminal_tool"):
            detail = f" ({result.stop_reason})" if result.stop_reason else ""
            raise ToolError(
                f"The sub-agent ended as {result.reason}{detail}. {result.text}".strip()
            )
        return result.text if result.text or result.tool is None else result.output


def tool_at(toolbox: Toolbox, path: Sequence[str], name: str) -> Tool | None:
    """The tool of this name in the sub-agent at the end of the path, if it is known here."""
    tools = toolbox.tools
    for step in path:
        child = tools.get(step)
        tools = child.function().toolbox.tools if isinstance(child, Subagent) else {}
    return tools.get(name)
