"""A history as the entries that turnlog would have written for it."""

from collections.abc import Collection, Iterator

from turnlog.errors import InvalidInput
from turnlog.importing.builder import Call, Draft, HistoryBuilder, Notes, Outcome
from turnlog.session import entries as e
from turnlog.session.answers import Pending
from turnlog.session.commands import UNNAMED
from turnlog.session.events import MAX_CALLS
from turnlog.session.fold import apply
from turnlog.session.messages import Message, ToolResult, new_id
from turnlog.session.state import State, Turn
from turnlog.session.steps import Finish, outcome

NO_RESULT = "the imported history has no result for it"
NO_REPLY = "the imported history has no final reply for this turn"


def entries_of(history: HistoryBuilder, external: Collection[str]) -> list[e.Entry]:
    """The log. Its last turn is over or suspended, never running, so no sweep takes it up."""
    state, entries = State(), []
    for entry in _entries(history, external, state):
        apply(state, entry)
        entries.append(entry)
    for name in sorted(set(external) - {wait.name for wait in state.turn.pending}):
        history.notes.add("", f"no call of {name!r} is left open in the last step")
    return entries


def _entries(history: HistoryBuilder, external: Collection[str], state: State) -> Iterator[e.Entry]:
    """Apply each entry to `state` before taking the next."""
    drafts = history.drafts
    last = max((n for n, draft in enumerate(drafts) if draft.role == "assistant"), default=-1)
    at = drafts[0].at
    for n, draft in enumerate(drafts):
        turn = state.turn
        if draft.role == "user" and turn.status == "running" and turn.reply and not turn.open:
            yield _end(turn, at)
        at = draft.at
        # What follows the last reply is outside any turn, so that `run()` answers it.
        if state.turn.status == "over" and (n <= last or draft.role == "summary"):
            yield e.Began(turn.number + 1, UNNAMED, at=at)
        if draft.role == "summary" and state.messages and not turn.open:
            yield e.Compacted(len(state.messages), _message(draft).text, at=at)
        elif draft.role != "assistant":
            yield e.Said(_message(draft), at=at)
        else:
            yield from _reply(draft, external if n == last else None, history.notes)
    if state.turn.status == "running":
        yield _end(state.turn, at)


def _message(draft: Draft) -> Message:
    role = "user" if draft.role == "summary" else draft.role
    return Message(role, tuple(draft.blocks), new_id("msg"))


def _reply(draft: Draft, external: Collection[str] | None, notes: Notes) -> Iterator[e.Entry]:
    """`external` is `None` unless this is the last step, where alone a call can wait."""
    if len(draft.calls) > MAX_CALLS:
        raise InvalidInput(f"{draft.calls[0].place}: a reply has more than {MAX_CALLS:,} calls.")
    yield e.Replied(_message(draft), draft.usage, at=draft.at)
    asks = any(call.waits_for == "approval" and not call.outcome for call in draft.calls)
    for call in draft.calls:
        request = call.request
        kind = call.waits_for or ("external" if request.name in (external or ()) else None)
        args = None if call.truncated else request.args
        if not kind and (call.queued == "surely" or (call.queued and asks)):
            kind = "approval"  # it has not run, and an import must not be what runs it
        if call.outcome:
            yield from _settle(call, call.outcome)
        elif kind and external is not None and args is not None:
            wait = Pending(request.id, request.name, args, kind, draft.at, call.reason)
            yield e.Waited(request.id, kind, (wait,), at=draft.at)
        else:
            if external is None:
                why = "the conversation went on without it"
            elif kind:
                why = "its arguments are not a whole JSON object, so it cannot wait"
            else:
                why = "if it waits for one, name the tool as external"
            what = f"the call {request.name} ({request.wire_id}) has no result"
            notes.add(call.place, f"{what}, and is settled as unknown: {why}")
            yield from _settle(call, Outcome("unknown", reason=NO_RESULT))


def _settle(call: Call, how: Outcome) -> Iterator[e.Entry]:
    request, at = call.request, call.draft.at
    if how.status != "denied":
        yield e.Started(request.id, at=at)
    result = ToolResult(request.id, request.name, how.status, how.output, how.reason, how.media)
    yield e.Settled(result, at=at)


def _end(turn: Turn, at: float) -> e.Ended:
    if turn.open:
        finish = Finish("suspended")
    elif turn.reply and not turn.calls:
        finish = Finish("completed")
    else:
        finish = Finish("stopped", NO_REPLY)
    return e.Ended(outcome(turn, finish), at=at)
