"""What happens to a session beside its turns: what comes due, and calls in the background."""

from collections.abc import Iterable, Iterator, Sequence

from turnlog.session import entries as e
from turnlog.session import timers
from turnlog.session.answering import AnswerIndex, answer_entries
from turnlog.session.answers import Answer, Resolve
from turnlog.session.calls import found_result
from turnlog.session.commands import Report
from turnlog.session.prompts import LEFT_BEHIND, resolution_note
from turnlog.session.state import Call, State
from turnlog.session.steps import closed


def due_entries(state: State, now: float) -> Iterator[e.Entry]:
    """Fire the timers, and give the reminders, whose time has come."""
    yield from timers.fired(state, now)
    for wait in state.pending:
        is_due = wait.remind_at is not None and wait.remind_at <= now
        if is_due and wait.id not in state.reminded and not wait.expired(now):
            yield e.Overdue(wait)


def aside_entries(state: State, answers: Sequence[Answer], now: float) -> Iterator[e.Entry]:
    """What answers and deadlines do to background calls, and resolutions to unknown ones."""
    for answer in answers:
        if isinstance(answer, Resolve):
            yield resolving(state, e.Resolved(answer, state.unresolved[answer.id].name))
            yield from timers.planned_by(state, answer.id) if answer.happened else ()
    index = AnswerIndex(answers)
    for call in index.named(state.background.values(), or_expiring=True):
        yield from answer_entries(call, index, now)


def cancelled_entries(state: State, ids: Iterable[str]) -> list[e.Settled]:
    """The results of those of these background calls that are still open, cancelled now."""
    calls = (state.background[id] for id in ids if id in state.background)
    return [closed(call, e.Stopped("cancelled")).replace(quiet=True) for call in calls]


def reported_entries(state: State, report: Report) -> Sequence[e.Entry]:
    """What counts of a report. A worker that was replaced may still tell how its body ended."""
    call, last = state.call(report.id), report.entries[-1]
    if call and call.origin and (call.epoch, call.moves) == (report.epoch, report.moves):
        return [*report.entries[:-1], *_with_what_came_meanwhile(call, last)]
    if not (isinstance(last, e.Settled) and last.started_at and last.result.status in _KNOWN):
        return []
    changes = [entry for entry in report.entries if isinstance(entry, _CHANGES)]
    if call and call.phase in ("started", "orphaned") and not call.child:
        return [*changes, last.replace(late=True)]
    if report.id not in state.unresolved:
        return []
    return [*changes, resolving(state, resolution(last, by=None))]


def _with_what_came_meanwhile(call: Call, entry: e.Entry) -> list[e.Entry]:
    """A running sub-agent hears of no answer, so its outcome may be behind the session's log."""
    if isinstance(entry, e.Settled):
        ids = (inner.id for inner in entry.unresolved)
        return [entry, *(call.resolutions[id] for id in ids if id in call.resolutions)]
    if isinstance(entry, e.Waited):
        answers = AnswerIndex(call.answers)
        left = tuple(wait for wait in entry.pending if not answers.to(wait))
        if left != entry.pending:
            return [entry.replace(pending=left), e.Woken(call.id)]
    return [entry]


_KNOWN = ("ok", "error")
_CHANGES = e.TimerChange | e.Stored | e.Labeled  # which go with a call's outcome


def resolution(outcome: e.Settled, by: str | None, *, happened: bool = True) -> e.Resolved:
    """The entry for an outcome that is learnt after its call was settled `unknown`."""
    result = outcome.result
    answer = Resolve(result.id, result.output if happened else None, happened, by)
    return e.Resolved(answer, result.name, happened and result.status == "error", result.withheld)


def resolving(state: State, entry: e.Resolved) -> e.Resolved | e.Said:
    """A resolution as this log takes it, which depends on whether the call's sub-agent is open."""
    if not state.holder_of(id := entry.answer.id):
        return entry
    note = resolution_note(state.unresolved[id], found_result(entry))
    return e.Said(note.replace(role="system", id=f"{id}_resolved_within"), resolved=entry)


def handed_down(call: Call, child: State) -> list[e.Resolved | e.Said]:
    """The entries that tell a call's sub-agent what has been found out about its unknown calls."""
    news = (entry for id, entry in call.resolutions.items() if id in child.unresolved)
    return [resolving(child, entry) for entry in news]


def left_behind(state: State) -> list[e.Settled]:
    """The results, in a copy of a session, of the calls that are still open in the original."""
    stop = e.Stopped("cancelled", LEFT_BEHIND)
    return [
        closed(call, stop).replace(quiet=call.origin is not None)
        for call in (*state.turn.open_calls, *state.background.values())
    ]


def fork_entries(state: State) -> Iterator[e.Entry]:
    """What leaves a copy with nothing else that is live. Apply each before taking the next."""
    yield from [e.Unscheduled(key) for key in state.timers]
    yield from [e.Said(queued.message, queued.key) for queued in state.backlog]
    if state.woken or state.next_setup or state.put_off or state.planned:
        yield e.Forked()
