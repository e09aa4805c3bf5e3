"""A conversation as the entries that turnlog would have written for it."""

from collections.abc import Collection, Iterator

from turnlog.errors import InvalidInput
from turnlog.importing.conversation import Call, Conversation, Notes, Outcome, Step
from turnlog.session import entries as e
from turnlog.session.admission import UNNAMED
from turnlog.session.answers import Pending
from turnlog.session.events import MAX_CALLS
from turnlog.session.fold import apply
from turnlog.session.messages import Message, ToolResult, new_id
from turnlog.session.state import State, Turn
from turnlog.session.steps import Finish, outcome

NO_RESULT = "the imported history has no result for it"
NO_REPLY = "the imported history has no final reply for this turn"


def replay(conversation: Conversation, external: Collection[str]) -> list[e.Entry]:
    """The log. Its last turn is over or suspended, never running, so no sweep takes it up."""
    state, entries = State(), []
    for entry in _entries(conversation, external, state):
        apply(state, entry)
        entries.append(entry)
    for name in sorted(set(external) - {wait.name for wait in state.turn.pending}):
        conversation.notes.add("", f"no call of {name!r} is left open in the last step")
    return entries


def _entries(
    conversation: Conversation, external: Collection[str], state: State
) -> Iterator[e.Entry]:
    """Apply each entry to `state` before taking the next."""
    steps = conversation.steps
    last = max((n for n, step in enumerate(steps) if step.role == "assistant"), default=-1)
    at = steps[0].at
    for n, step in enumerate(steps):
        turn = state.turn
        if step.role == "user" and turn.status == "running" and turn.reply and not turn.open:
            yield _end(turn, at)
        at = step.at
        # What follows the last reply is outside any turn, so that `run()` answers it.
        if state.turn.status == "over" and (n <= last or step.role == "summary"):
            yield e.Began(turn.number + 1, UNNAMED, at=at)
        if step.role == "summary" and state.messages and not turn.open:
            yield e.Compacted(len(state.messages), _message(step).text, at=at)
        elif step.role != "assistant":
            yield e.Said(_message(step), at=at)
        else:
            yield from _reply(step, external if n == last else None, conversation.notes)
    if state.turn.status == "running":
        yield _end(state.turn, at)


def _message(step: Step) -> Message:
    role = "user" if step.role == "summary" else step.role
    return Message(role, tuple(step.blocks), new_id("msg"))


def _reply(step: Step, external: Collection[str] | None, notes: Notes) -> Iterator[e.Entry]:
    """`external` is `None` unless this is the last step, where alone a call can wait."""
    if len(step.calls) > MAX_CALLS:
        raise InvalidInput(f"{step.calls[0].place}: a reply has more than {MAX_CALLS:,} calls.")
    yield e.Replied(_message(step), step.usage, at=step.at)
    for call in step.calls:
        request = call.request
        kind = call.waits_for or ("external" if request.name in (external or ()) else None)
        if call.outcome:
            yield from _settle(call, call.outcome)
        elif kind and external is not None and (args := request.args) is not None:
            wait = Pending(request.id, request.name, args, kind, step.at, call.reason)
            yield e.Waited(request.id, kind, (wait,), at=step.at)
        else:
            if external is None:
                why = "the conversation went on without it"
            elif kind:
                why = "its arguments are not a JSON object, so it cannot wait"
            else:
                why = "if it waits for one, name the tool as external"
            what = f"the call {request.name} ({request.wire_id}) has no result"
            notes.add(call.place, f"{what}, and is settled as unknown: {why}")
            yield from _settle(call, Outcome("unknown", reason=NO_RESULT))


def _settle(call: Call, how: Outcome) -> Iterator[e.Entry]:
    request, at = call.request, call.step.at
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
