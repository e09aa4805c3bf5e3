"""The fold: what each entry does to the state, and which entries may not follow at all."""

from collections.abc import Callable, Iterable
from hashlib import blake2b
from itertools import takewhile
from typing import Any

import msgspec

from turnlog.errors import IllegalEntry
from turnlog.session import entries as e
from turnlog.session import prompts
from turnlog.session.answers import Answer, Approve, answers_to
from turnlog.session.messages import Message, with_text
from turnlog.session.sent import advance
from turnlog.session.sources import still_cited
from turnlog.session.state import Approval, Call, Phase, State, Turn

TITLE_LENGTH = 80

_OPERATOR = "turnlog.operator"  # where format 1 keeps a takeover, among the values

_NEVER_RAN = {"denied", "skipped", "cancelled"}

# The life of a call: from each phase, the phases and the results that it may go to.
MOVES: dict[Phase, set[str]] = {
    "ready": {"approval", "external", "child", "started", "error", *_NEVER_RAN},
    "approval": {"ready", "expired", *_NEVER_RAN},
    "external": {"ok", "error", "expired", *_NEVER_RAN},
    "child": {"ready", *_NEVER_RAN},
    "started": {"ok", "error", "unknown", "external", "child"},
    "orphaned": {"started", "unknown", "child"},
    "settled": set(),
}


def fold(entries: Iterable[e.Entry]) -> State:
    """The state after these entries."""
    state = State()
    for entry in entries:
        apply(state, entry)
    return state


def apply(state: State, entry: e.Entry) -> None:
    """Advance the state by one entry, or raise `IllegalEntry` and leave it as it was."""
    effect, statuses = _RULES[type(entry)]
    if state.turn.status not in statuses:
        raise IllegalEntry(
            f"{type(entry).__name__} cannot follow a turn that is {state.turn.status}."
        )
    effect(state, entry)
    state.version += 1
    state.created_at = state.created_at or entry.at


def fingerprint(answer: Answer) -> str:
    """Equal for answers that say the same, whoever gave them."""
    if isinstance(answer, Approve):
        answer = answer.replace(operator=True)
    data = msgspec.json.encode(answer.replace(by=None), order="sorted")
    return blake2b(data, digest_size=12).hexdigest()


def revise(state: State, entry: e.Replied | e.Settled, text: str) -> e.Replied | e.Settled:
    """Give other text to the turn's last words, which are staged. Returns the entry to store."""
    turn = state.turn
    if isinstance(entry, e.Replied):
        content, sources = entry.message.content, still_cited(entry.message.sources, text)
        message = entry.message.replace(content=with_text(content, text), sources=sources)
        turn.reply, shown = message, _as_shown(message)
        entry = entry.replace(message=message)
    else:
        call = turn.calls[entry.result.id]
        assert call.result and turn.reply
        call.result = call.result.replace(answer=text or None)
        shown = Message("tool", tuple(turn.results), results_id(turn.reply))
        entry = entry.replace(result=entry.result.replace(answer=text or None))
    place = next(
        n for n in reversed(range(len(state.messages))) if state.messages[n].id == shown.id
    )
    state.messages[place] = shown
    return entry


def _as_shown(reply: Message) -> Message:
    return prompts.interrupted(reply) if reply.interrupted else reply


def without(messages: Iterable[Message], ids: tuple[str, ...]) -> list[Message]:
    """The messages, with the content of some left out and every call still paired."""
    return [_emptied(message) if message.id in ids else message for message in messages]


def _emptied(message: Message) -> Message:
    results = [r.replace(output=None, media=(), withheld=True) for r in message.results]
    return message.replace(content=tuple(results)) if results else prompts.REFUSED


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise IllegalEntry(rule)


def _call(state: State, id: str, to: str) -> Call:
    call = state.turn.calls.get(id)
    if call is None:
        raise IllegalEntry(f"The latest step has no call {id!r}.")
    if to not in MOVES[call.phase]:
        raise IllegalEntry(f"The call {id!r} cannot go from {call.phase} to {to}.")
    return call


def _show(state: State, message: Message) -> None:
    if message.role == "user":
        state.turn.unseen = True
    state.messages.append(prompts.system_note(message) if message.role == "system" else message)


def _began(state: State, entry: e.Began) -> None:
    _require(entry.turn == state.turn.number + 1, "Turns are numbered in order.")
    if state.turn.number not in (state.asked, state.asked - 1):
        state.ends.pop(state.turn.number, None)
    state.turn = Turn(entry.turn, entry.agent, entry.fingerprint, entry.setup, "running")
    state.unanswered = False


def _resumed(state: State, entry: e.Resumed) -> None:
    turn = state.turn
    _require(entry.turn == turn.number, "Only the latest turn can be resumed.")
    if turn.status == "over":
        _require(turn.result and turn.result.reason == "failed", "A finished turn stays finished.")
        turn.stop, turn.crashes, state.unanswered = None, 0, False
    turn.status, turn.agent = "running", entry.agent
    turn.fingerprint, turn.setup = entry.fingerprint or turn.fingerprint, entry.setup or turn.setup
    turn.crashes += entry.cause == "crash"
    for call in turn.calls.values():
        if call.phase == "started":
            call.phase = "orphaned"


def _said(state: State, entry: e.Said) -> None:
    message, turn = entry.message, state.turn
    _require(
        message.role != "tool" and not (message.calls or message.results),
        "Calls and results cannot come from outside.",
    )
    if turn.open:
        state.queued.append(message)
    else:
        _show(state, message)
    if turn.status == "over":
        state.unanswered = message.role == "user"
    if entry.key is not None:
        state.keys[entry.key] = number = turn.number + (turn.status == "over")
        state.asked = max(state.asked, number)
    if not state.title and message.role == "user":
        state.title = message.text[:TITLE_LENGTH]


def _replied(state: State, entry: e.Replied) -> None:
    turn, message = state.turn, entry.message
    _require(not turn.open, "The model cannot reply while a call is open.")
    _require(message.role == "assistant" and not message.results, "A reply is the assistant's.")
    requests = message.calls
    calls = {c.id: Call(c, c.id in entry.terminal, c.id in entry.alone) for c in requests}
    _require(len(calls) == len(requests), "Each call has an id of its own.")
    turn.reply, turn.finish, turn.calls, turn.open = message, entry.finish, calls, len(calls)
    advance(state.prompts, entry.sent)
    turn.steps += 1
    turn.usage += entry.itemized_usage
    turn.unseen, turn.crashes = False, 0
    state.messages.append(_as_shown(message))
    if not message.interrupted:  # which the provider did not count
        state.context_tokens, state.refused = entry.usage.total_tokens, ()


def _reminded(state: State, entry: e.Reminded) -> None:
    _require(not state.turn.open, "Nothing can come between a call and its result.")
    state.turn.reminders += not entry.silent
    state.turn.silences += entry.silent
    _show(state, prompts.SILENT if entry.silent else prompts.REMINDER)


def _started(state: State, entry: e.Started) -> None:
    call = _call(state, entry.id, "started")
    _require(call.phase == "ready" or call.idempotent, "Only an idempotent call starts again.")
    call.phase, call.idempotent, call.child = "started", entry.idempotent, entry.child
    call.starts += 1
    call.started_at = call.started_at or entry.at


def _waited(state: State, entry: e.Waited) -> None:
    call = _call(state, entry.id, entry.kind)
    _require(entry.pending or entry.kind == "child", "A wait says what it waits for.")
    call.phase, call.pending, call.starts = entry.kind, entry.pending, 0
    if entry.kind != "child":
        call.wait = entry
    call.answer = entry.answer


def _answered(state: State, entry: e.Answered) -> None:
    call = state.turn.calls.get(entry.id)
    if call is None or not any(answers_to(wait, entry.answer) for wait in call.pending):
        raise IllegalEntry(f"The call {entry.answer.id!r} does not wait.")
    call.pending = tuple(wait for wait in call.pending if not answers_to(wait, entry.answer))
    if call.phase not in ("approval", "external"):
        call.answers.append(entry.answer)
    elif call.wait and isinstance(entry.answer, Approve):
        _approve(call, Approval(call.wait, entry.answer))
    state.answers[fingerprint(entry.answer)] = state.turn.number
    state.asked = max(state.asked, state.turn.number)


def _approve(call: Call, new: Approval) -> None:
    others = (
        old for old in call.approvals if (old.wait.gate, old.role) != (new.wait.gate, new.role)
    )
    call.approvals = (new,) if new.is_edit else (*others, new)
    if new.answer.args is not None:
        call.edited_args = new.answer.args


def _woken(state: State, entry: e.Woken) -> None:
    call = _call(state, entry.id, "ready")
    approved = call.approvals and call.approvals[-1].wait == call.wait
    _require(call.phase == "child" or approved, "Only an approval lets this call run.")
    call.phase = "ready"


def _settled(state: State, entry: e.Settled) -> None:
    turn, result = state.turn, entry.result
    call = _call(state, result.id, result.status)
    call.phase, call.result, call.pending = "settled", result, ()
    if result.status == "unknown" and (call.child or not call.idempotent):
        turn.cut_off.append((result.name, call.request.args))
        if call.edited_args is not None:
            turn.cut_off.append((result.name, call.edited_args))
    if result.status == "ok":
        turn.done[result.name] = None
    if call.child:
        turn.cut_off += entry.cut_off
        turn.done |= dict.fromkeys(entry.done)
    turn.open -= 1
    if not turn.open and turn.reply:
        state.messages.append(Message("tool", tuple(turn.results), results_id(turn.reply)))
        for message in state.queued:
            _show(state, message)
        state.queued.clear()


def results_id(reply: Message) -> str:
    """The id of the message that holds the results of this reply's calls."""
    return f"{reply.id}_results"


def _stopped(state: State, entry: e.Stopped) -> None:
    state.turn.stop = entry


def _ended(state: State, entry: e.Ended) -> None:
    turn = state.turn
    suspended = entry.result.reason == "suspended"
    _require(bool(turn.open) == suspended, "A turn is suspended if, and only if, calls are open.")
    _require(all(c.phase != "started" for c in turn.open_calls), "A running call must settle.")
    turn.status, turn.result, turn.crashes = "suspended" if suspended else "over", entry.result, 0
    state.ends[turn.number] = state.version + 1
    if entry.refused:
        new = takewhile(lambda message: message.role != "assistant", reversed(state.messages))
        state.refused += tuple(m.id for m in new if m.id and m.id not in state.refused)


def _stored(state: State, entry: e.Stored) -> None:
    state.values.update(entry.values)
    for name in entry.removed:
        state.values.pop(name, None)
    if _OPERATOR in entry.values:
        operator = state.values.pop(_OPERATOR)
        _assigned(state, e.Assigned(None if operator is None else str(operator)))


def _assigned(state: State, entry: e.Assigned) -> None:
    state.operator = entry.operator
    if entry.operator is None and state.turn.status == "over" and state.messages:
        last = state.messages[-1]
        state.unanswered |= last.role == "user" and state.turn.unseen and bool(last.id)


def _labeled(state: State, entry: e.Labeled) -> None:
    labels = state.labels | entry.values  # a new one, since index rows share it
    kept = all(labels.get(name) == state.labels.get(name) for name in state.fixed)
    _require(kept, "A fixed label cannot change.")
    state.labels, state.fixed = labels, state.fixed + entry.fixed


def _spent(state: State, entry: e.Spent) -> None:
    if not entry.outside:
        _require(state.turn.status == "running", "Only a turn that is running spends tokens.")
        state.turn.usage += entry.usage
    advance(state.prompts, entry.sent)


def _rated(state: State, entry: e.Rated) -> None:
    _require(state.version, "Only a session that exists can be rated.")


def _compacted(state: State, entry: e.Compacted) -> None:
    if entry.redacted:
        return
    kept = state.messages[entry.upto :]
    _require(not state.turn.open, "A compaction cannot touch an open call.")
    _require(0 < entry.upto <= len(state.messages), "A compaction replaces messages that exist.")
    _require(not kept or kept[0].role != "tool", "A compaction cannot part a call from its result.")
    state.messages, state.context_tokens = [prompts.summary_note(entry.summary), *kept], 0


def _withheld(state: State, entry: e.Withheld) -> None:
    state.messages = without(state.messages, entry.ids)


def _rewound(state: State, entry: e.Rewound) -> None:
    state.messages = [*state.messages[: entry.keep], *entry.messages]
    state.turn = Turn(state.turn.number, state.turn.agent, state.turn.fingerprint)
    state.unanswered, state.context_tokens, state.refused = False, 0, ()


def _fetched(state: State, entry: e.Fetched) -> None:
    state.fetched = (entry.log_id, entry.count)


_RUNNING, _OVER = {"running"}, {"over"}
_OPEN = {"running", "suspended"}
_ANY = _OPEN | _OVER

# For each kind of entry: its effect, and the statuses of the turn in which it may come.
_RULES: dict[type, tuple[Callable[[State, Any], None], set[str]]] = {
    e.Began: (_began, _OVER),
    e.Resumed: (_resumed, _ANY),
    e.Said: (_said, _ANY),
    e.Replied: (_replied, _RUNNING),
    e.Reminded: (_reminded, _RUNNING),
    e.Started: (_started, _RUNNING),
    e.Waited: (_waited, _RUNNING),
    e.Answered: (_answered, _RUNNING),
    e.Woken: (_woken, _RUNNING),
    e.Settled: (_settled, _OPEN),
    e.Stopped: (_stopped, _RUNNING),
    e.Ended: (_ended, _OPEN),
    e.Stored: (_stored, _ANY),
    e.Spent: (_spent, _ANY),
    e.Rated: (_rated, _ANY),
    e.Compacted: (_compacted, _RUNNING),
    e.Withheld: (_withheld, _RUNNING),
    e.Rewound: (_rewound, _OVER),
    e.Fetched: (_fetched, _ANY),
    e.Assigned: (_assigned, _ANY),
    e.Labeled: (_labeled, _ANY),
    e.Redacted: (lambda state, entry: None, _ANY),
}
