"""An agent as a tool: a run of its own, on a log of its own, under its parent's lease."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from turnlog.errors import InvalidAnswer, ModelError, StoreError
from turnlog.runtime.setup import Order, Setup, Toolbox
from turnlog.session.answers import Approve, Pending
from turnlog.session.entries import Settled
from turnlog.session.state import State
from turnlog.tools.context import Context
from turnlog.tools.signals import OutcomeUnknown, Suspend, ToolError
from turnlog.tools.tool import Tool

if TYPE_CHECKING:
    from turnlog.runtime.context import RunContext
    from turnlog.runtime.run import Run

MAX_DEPTH = 8

_TASK = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "The task, with all that it needs."}},
    "required": ["task"],
    "additionalProperties": False,
}


class ChildWaits(Suspend):
    """The sub-agent is suspended on these calls."""

    def __init__(self, pending: tuple[Pending, ...]) -> None:
        super().__init__()
        self.pending = pending


@dataclass(frozen=True, eq=False)
class Subagent(Tool[..., Any]):
    """Its `function` gives the agent's setup. A call may start again: its own log is the guard."""

    @staticmethod
    def of(setup: Callable[[], Setup], description: str) -> Subagent:
        return Subagent(setup, setup().name, description, idempotent=True, schema=_TASK)

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(args.get("task"), str):
            raise ToolError("Invalid arguments. task: a string is required")
        return args

    async def invoke(self, ctx: Context[Any], args: dict[str, Any]) -> Any:
        caller, call_id = cast("RunContext", ctx), cast(str, ctx.call_id)
        parent = caller.run
        if parent.depth >= MAX_DEPTH:
            raise ToolError(f"Sub-agents nest {MAX_DEPTH} deep at most. Do this task yourself.")
        answers = [a for a in parent.state.turn.calls[call_id].answers if a.id != call_id]
        order = Order([args["task"], *answers], key="task")
        order.wait_limits = (self.expires_in, *parent.wait_limits)
        child = caller.child = parent.child(self.function(), order, caller, call_id)
        try:
            result = await asyncio.shield(child.task)
        except asyncio.CancelledError:
            if parent.supervisor.deserted:
                child.task.cancel()
            await child.cancelled()
            raise
        except StoreError as error:  # the parent must not go on without knowing what the child did
            parent.journal.lease.fail(error)
            raise
        except ModelError as error:
            raise _unfinished(
                child.state, f"The sub-agent's model failed ({error.kind})."
            ) from error
        if result.reason == "suspended":
            raise ChildWaits(
                tuple(
                    w.replace(path=(self.name, *w.path), user="", session="")
                    for w in result.pending
                )
            )
        if result.reason not in ("completed", "terminal_tool"):
            detail = f" ({result.stop_reason})" if result.stop_reason else ""
            why = f"The sub-agent ended as {result.reason}{detail}. {result.text}"
            raise _unfinished(child.state, why.strip())
        return result.text if result.text or result.tool is None else result.output


def _unfinished(state: State, why: str) -> Exception:
    """Tell the parent what its child did before it gave out, so that it is not done again."""
    if state.turn.cut_off:
        return OutcomeUnknown(f"{why} Its call of {state.turn.cut_off[0][0]} was cut off.")
    done = {r.name: 0 for message in state.messages for r in message.results if r.status == "ok"}
    return ToolError(f"{why} It had run {', '.join(done)}, and that stands." if done else why)


def with_cut_off_calls(entry: Settled, child: Run) -> Settled:
    """Hand up what was cut off in a sub-agent, whose own account of that may say anything."""
    if not (child.turn and (calls := child.state.turn.cut_off)):
        return entry
    names = ", ".join(dict.fromkeys(name for name, _ in calls))
    note = f"Cut off within this call, and may or may not have happened: {names}."
    result = entry.result.replace(reason=entry.result.reason or note)
    return entry.replace(result=result, cut_off=tuple(calls))


def cut_off_calls(run: Run | None) -> Iterator[tuple[str, Any]]:
    """The calls that no agent may repeat in this turn: the run's own, and those above it."""
    while run:
        yield from run.state.turn.cut_off
        run = run.parent


def vet(toolbox: Toolbox, wait: Pending, approval: Approve) -> None:
    """Refuse an approval that could not be acted on, before it is stored."""
    tools = toolbox.tools
    if (first := (*wait.path, wait.name)[0]) not in tools:
        raise InvalidAnswer(f"This agent has no tool {first!r} to run. Pass it in tools=.")
    for name in wait.path:
        child = tools.get(name)
        tools = child.function().toolbox.tools if isinstance(child, Subagent) else {}
    if approval.args is not None and wait.name in tools:
        try:
            tools[wait.name].validate(approval.args)
        except ToolError as error:
            raise InvalidAnswer(
                f"The edit of {wait.name} ({wait.id}) is refused. {error}"
            ) from None
