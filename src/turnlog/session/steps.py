"""The one place that decides what a turn does next. A new turn, a resume and a recovery all ask."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from turnlog.session.entries import Ended, Entry, Reminded, Settled, Stopped
from turnlog.session.messages import Media, Message, Record, Status, Text, ToolResult
from turnlog.session.prompts import LEFT_BEHIND
from turnlog.session.result import Reason, Result, copied
from turnlog.session.state import Call, Turn

MAX_REMINDERS = 2
MAX_SILENCES = 2

CRASH = "the process that ran it crashed"
TAKEN_OVER = "an operator has the session"
FROM_ABOVE = Stopped("cancelled", "the call that its agent ran for was cut off")
_UNASKED = (CRASH, LEFT_BEHIND, FROM_ABOVE.detail)  # cancels that are no Stop, and lift no hold
_CAUSES = {
    "stopped": "the turn was stopped",
    "cancelled": "the turn was cancelled",
    "limit": "the turn hit a limit",
    "failed": "the turn failed",
}


class TurnLimits(Record, frozen=True):
    """The part of an agent's configuration that bears on the next step."""

    max_steps: int = 50
    require_terminal: bool = False
    token_budget: int | None = None
    max_handoffs: int = 8

    def spent(self, turn: Turn) -> bool:
        """Whether the turn has used up its tokens."""
        return self.token_budget is not None and turn.usage.total_tokens >= self.token_budget


class Restraint(Record, frozen=True):
    """Why a run may not call the model: an operator has the session, or the set-up is missing.

    Attributes:
        stop: How the turn ends, once nothing waits.
        runs_tools: Whether calls still run, as those that the operator has approved do.
    """

    stop: Stopped
    runs_tools: bool = False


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


_CALL_MODEL = CallModel()


def next_step(
    turn: Turn, limits: TurnLimits, reviewed: bool = True, restraint: Restraint | None = None
) -> Step:
    """What to do now. `reviewed` says whether `after_acting` has seen the latest results."""
    stop = turn.stop
    if turn.open:
        if stop:
            return Write([closed(call, stop) for call in turn.open_calls])
        return _act(turn, restraint)
    may_review = (not restraint or restraint.runs_tools) and (not stop or stop.reason == "stopped")
    if turn.calls and may_review and not reviewed:
        return Review([result for result in turn.results if result.status != "deferred"])
    if stop := stop or (restraint.stop if restraint else None):
        return Finish(stop.reason, stop.detail)
    if not turn.unseen and (ending := _ending(turn, limits)):
        return ending
    if turn.steps >= limits.max_steps:
        return Finish("max_steps")
    if turn.handoffs > limits.max_handoffs:
        return Finish("limit", "hand-offs")
    if limits.spent(turn):
        return Finish("limit", "token budget")
    return _CALL_MODEL


def _ending(turn: Turn, limits: TurnLimits) -> Step | None:
    if turn.calls:
        return Finish("terminal_tool") if turn.terminal_result else None
    if turn.finish == "length":
        return Finish("limit", "output length")
    if turn.finish != "stop" or turn.reply is None or turn.reply.interrupted:
        return None
    if limits.require_terminal:
        if turn.reminders >= MAX_REMINDERS:
            return Finish("limit", "the model did not call a terminal tool")
    elif not _is_silent(turn.reply):
        return Finish("completed")
    elif turn.silences >= MAX_SILENCES:
        return Finish("limit", "the model said nothing")
    if turn.steps >= limits.max_steps:
        return Finish("max_steps")
    return Write([Reminded(silent=not limits.require_terminal)])


def _is_silent(reply: Message) -> bool:
    for block in reply.content:
        if type(block) is Media or (type(block) is Text and block.text.strip()):
            return False
    return True


def _act(turn: Turn, restraint: Restraint | None) -> Step:
    calls = [call for call in turn.calls.values() if call.phase in ("ready", "orphaned")]
    ordinary = [call for call in calls if not call.terminal]
    obstacle = _obstacle_to_ending(turn) if len(ordinary) < len(calls) else None
    if verdicts := [verdict for call in calls if (verdict := _verdict(call, obstacle))]:
        return Write([*verdicts])
    ready = ordinary or [call for call in calls[:1] if _may_end(turn, call)]
    if not ready:
        return Finish("suspended")
    if restraint and not (ordinary and restraint.runs_tools):
        return Write([closed(call, restraint.stop) for call in ready])
    return RunCalls(list(takewhile(lambda call: not call.alone, ready)) or ready[:1])


def _may_end(turn: Turn, terminal: Call) -> bool:
    """Whether it is the first terminal call that is open, and no other kind is."""
    calls = turn.open_calls
    return calls[0] is terminal and all(call.terminal for call in calls)


def _obstacle_to_ending(turn: Turn) -> str | None:
    """Why no terminal call of the reply may run any more, if none may."""
    ended = [call for call in turn.calls.values() if call.result]
    if any(call.terminal for call in ended):
        return "only the first terminal call of a reply runs"
    if not all(call.succeeded for call in ended):
        return "another call of the same reply did not succeed"
    if any(call.edited_args not in (None, call.request.args) for call in ended):
        return "an approver changed another call of the same reply"
    if any(call.child and call.result and call.result.reason for call in ended):
        return "something was cut off within another call of the same reply"
    return None


def _verdict(call: Call, obstacle: str | None) -> Settled | None:
    """The result of a call that must not run, if this is one."""
    if call.phase == "orphaned" and not call.may_restart:
        return cut_off(call, CRASH)
    if obstacle and call.terminal and call.phase == "ready":
        return settled(call, "skipped", reason=obstacle)
    return None


def settled(call: Call, status: Status, **fields: Any) -> Settled:
    """The entry that gives a call its result."""
    if status not in ("ok", "error", "unknown"):
        fields["partial"] = call.started_at is not None
        fields["may_have_run"] = call.phase == "external"
    if call.steps and status != "ok":
        fields["reason"] = _with_steps(call, fields.get("reason"))
    fields["edited_args"], request = copied(call.edited_args), call.request
    result = ToolResult(request.id, request.name, status, client=request.client, **fields)
    return Settled(result, call.started_at)


def _with_steps(call: Call, reason: str | None) -> str | None:
    done = call.finished_steps
    parts = [reason] if reason else []
    parts += [f"its step {call.cut_off_step} was cut off"] if call.cut_off_step else []
    parts += [f"these steps had finished, and stand: {', '.join(done)}"] if done else []
    return "; ".join(parts) or None


def cut_off(call: Call, reason: str | None, *, by_cancel: bool = False) -> Settled:
    """The entry for a call that began, and whose outcome nobody knows."""
    hold = call.start and call.start.hold
    held = hold == "always" or (hold is not None and not by_cancel)
    return settled(call, "unknown", reason=reason).replace(held=held)


def closed(call: Call, stop: Stopped) -> Settled:
    """The true result of a call that is still open when its turn is stopped."""
    is_cancel = stop.reason == "cancelled"
    is_asked_for = is_cancel and stop.detail not in _UNASKED
    cause = stop.detail if is_cancel and not is_asked_for else _CAUSES[stop.reason]
    if call.phase == "orphaned":
        return cut_off(call, CRASH)
    if call.phase == "started":
        return cut_off(call, cause, by_cancel=is_asked_for)
    return settled(call, "cancelled" if is_cancel else "skipped", reason=cause)


def stop_below(entry: Settled) -> Stopped:
    """What ends the turn of a sub-agent whose call is settled without it."""
    reason = entry.result.reason
    if reason == _CAUSES["cancelled"]:
        return Stopped("cancelled")
    return Stopped("cancelled", reason) if reason in _UNASKED else FROM_ABOVE


def outcome(turn: Turn, finish: Finish) -> Result[Any]:
    """The result of a run that ends now."""
    result: Result[Any] = Result(
        finish.reason,
        turn.number,
        finish.detail,
        usage=turn.usage,
        agent=turn.in_charge or turn.agent,
    )
    if finish.reason == "suspended":
        return result.replace(pending=turn.pending)
    if turn.reply and turn.reply.sources and (turn.terminal_result or not turn.calls):
        result = result.replace(sources=turn.reply.sources)
    if terminal := turn.terminal_result:
        output = copied(terminal.output)
        return result.replace(text=terminal.answer or "", tool=terminal.name, value=output)
    if turn.reply and not turn.calls:
        return result.replace(text=turn.reply.text)
    return result


def closing(turn: Turn, stop: Stopped, *, refused: bool = False) -> Iterator[Entry]:
    """The entries that end an open turn at once. Apply each before taking the next."""
    yield from [closed(call, stop) for call in turn.open_calls]
    yield Ended(outcome(turn, Finish(stop.reason, stop.detail)), refused)
