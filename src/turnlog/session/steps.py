"""The one place that decides what a turn does next. A new turn, a resume and a recovery all ask."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from turnlog.session.entries import Ended, Entry, Reminded, Settled, Stopped
from turnlog.session.messages import Record, Status, ToolResult
from turnlog.session.result import Reason, Result
from turnlog.session.state import Call, Turn

MAX_STARTS = 3
MAX_REMINDERS = 2

CRASH = "the process that ran it crashed"
_CAUSES = {
    "stopped": "the turn was stopped",
    "cancelled": "the turn was cancelled",
    "limit": "the turn hit a limit",
    "failed": "the turn failed",
}


class Rules(Record, frozen=True):
    """The part of an agent's configuration that bears on the next step."""

    max_steps: int = 50
    require_terminal: bool = False
    token_budget: int | None = None

    def spent(self, turn: Turn) -> bool:
        """Whether the turn has used up its tokens."""
        return self.token_budget is not None and turn.usage.total_tokens >= self.token_budget


class CallModel(Record, frozen=True):
    """Ask the model."""


class RunCalls(Record, frozen=True):
    """Run these calls at once."""

    calls: list[Call]


class Write(Record, frozen=True):
    """Append what follows from the log alone."""

    entries: list[Entry]


class Review(Record, frozen=True):
    """Show the step's results to `after_acting`."""

    results: list[ToolResult]


class Finish(Record, frozen=True):
    """End the run."""

    reason: Reason
    detail: str | None = None


Step = CallModel | RunCalls | Write | Review | Finish


def next_step(turn: Turn, rules: Rules, *, reviewed: bool = True) -> Step:
    """What to do now. `reviewed` says whether `after_acting` has seen the latest results."""
    stop = turn.stop
    if turn.open:
        return Write([closed(call, stop) for call in turn.open_calls]) if stop else _act(turn)
    if turn.calls and not reviewed and (stop is None or stop.reason == "stopped"):
        return Review(turn.results)
    if stop:
        return Finish(stop.reason, stop.detail)
    if not turn.unseen and (ending := _ending(turn, rules)):
        return ending
    if turn.steps >= rules.max_steps:
        return Finish("max_steps")
    if rules.spent(turn):
        return Finish("limit", "token budget")
    return CallModel()


def _ending(turn: Turn, rules: Rules) -> Step | None:
    if turn.calls:
        return Finish("terminal_tool") if turn.terminal_result else None
    if turn.finish == "length":
        return Finish("limit", "output length")
    if turn.finish != "stop":
        return None
    if not rules.require_terminal:
        return Finish("completed")
    if turn.reminders >= MAX_REMINDERS:
        return Finish("limit", "the model did not call a terminal tool")
    return Write([Reminded()]) if turn.steps < rules.max_steps else Finish("max_steps")


def _act(turn: Turn) -> Step:
    calls = turn.open_calls
    if verdicts := [verdict for call in calls if (verdict := _verdict(turn, call))]:
        return Write([*verdicts])
    ordinary = [call for call in calls if not call.terminal]
    ready = [call for call in ordinary or calls[:1] if call.phase in ("ready", "orphaned")]
    if not ready:
        return Finish("suspended")
    return RunCalls(list(takewhile(lambda call: not call.alone, ready)) or ready[:1])


def _verdict(turn: Turn, call: Call) -> Settled | None:
    """The result of a call that must not run, if this is one."""
    if call.phase == "orphaned" and not (call.idempotent and call.starts < MAX_STARTS):
        return settled(call, "unknown", reason=CRASH)
    if call.phase != "ready":
        return None
    if call.terminal:
        siblings = turn.calls.values()
        if any(other.terminal and other.result for other in siblings):
            return settled(call, "skipped", reason="only the first terminal call of a reply runs")
        if any(other.result and not other.succeeded for other in siblings):
            return settled(call, "skipped", reason="another call of the same reply did not succeed")
    return None


def settled(call: Call, status: Status, **fields: Any) -> Settled:
    """The entry that gives a call its result."""
    fields["partial"] = call.started_at is not None and status not in ("ok", "error", "unknown")
    result = ToolResult(call.id, call.request.name, status, edited_args=call.edited_args, **fields)
    return Settled(result, call.started_at)


def closed(call: Call, stop: Stopped) -> Settled:
    """The true result of a call that is still open when its turn is stopped."""
    cause = _CAUSES[stop.reason]
    if call.phase == "orphaned":
        return settled(call, "unknown", reason=CRASH)
    if call.phase == "started":
        return settled(call, "unknown", reason=cause)
    return settled(call, "cancelled" if stop.reason == "cancelled" else "skipped", reason=cause)


def outcome(turn: Turn, finish: Finish) -> Result[Any]:
    """The result of a run that ends now."""
    result: Result[Any] = Result(finish.reason, turn.number, finish.detail, usage=turn.usage)
    if finish.reason == "suspended":
        return result.replace(pending=turn.pending)
    if terminal := turn.terminal_result:
        return result.replace(text=terminal.answer or "", tool=terminal.name, value=terminal.output)
    if turn.reply and not turn.calls:
        return result.replace(text=turn.reply.text)
    return result


def closing(turn: Turn, stop: Stopped, *, refused: bool = False) -> Iterator[Entry]:
    """The entries that end an open turn at once. Apply each before taking the next."""
    yield from [closed(call, stop) for call in turn.open_calls]
    yield Ended(outcome(turn, Finish(stop.reason, stop.detail)), refused)
