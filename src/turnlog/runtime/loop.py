"""The loop: do what `next_step` says, until it says to finish."""

from __future__ import annotations

from typing import TYPE_CHECKING, assert_never

from turnlog.runtime.acting import Acting
from turnlog.runtime.reasoning import Reasoning
from turnlog.session.entries import Stopped
from turnlog.session.messages import ToolResult
from turnlog.session.steps import CallModel, Finish, Review, RunCalls, Write, next_step
from turnlog.tools.tool import resolved

if TYPE_CHECKING:
    from turnlog.runtime.run import Run


async def take_steps(run: Run) -> Finish:
    """Take the turn to its end. A commit may bring a cancel or a message, and so a new decision."""
    supervisor, turn, reviewed = run.supervisor, run.state.turn, -1
    while True:
        supervisor.stage_requests()
        seen = not run.hooks.after_acting or reviewed == turn.steps
        match step := next_step(turn, run.setup.rules, reviewed=seen):
            case Write():
                run.journal.stage_all(step.entries)
            case CallModel():
                if _out_of_tokens(run.parent):
                    supervisor.halt(Stopped("limit", "token budget"))
                elif await supervisor.commit():
                    await supervisor.supervise([Reasoning(run).run()])
            case RunCalls():
                # With no middleware in between, a reply and its starts share one append.
                if not run.hooks.acting or await supervisor.commit():
                    await supervisor.supervise(Acting(run, call).run() for call in step.calls)
            case Review():
                if await supervisor.commit():
                    reviewed = turn.steps
                    await supervisor.supervise([_review(run, step.results)])
            case Finish():
                if await supervisor.read_mail(surely=not turn.stop):
                    return step
            case _:
                assert_never(step)


async def _review(run: Run, results: list[ToolResult]) -> None:
    for hook in run.hooks.after_acting:
        await resolved(hook(run.ctx, results))


def _out_of_tokens(run: Run | None) -> bool:
    """Whether this run, or one above it, has spent its budget."""
    return run is not None and (run.setup.rules.spent(run.state.turn) or _out_of_tokens(run.parent))
