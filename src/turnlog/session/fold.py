"""The fold: what each entry does to the state, and which entries may not follow at all."""

from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from typing import Any

from turnlog.errors import IllegalEntry
from turnlog.session import calls, prompts
from turnlog.session import entries as e
from turnlog.session.calls import require, results_id, show
from turnlog.session.messages import Message, ToolCall, ToolResult, with_text
from turnlog.session.sent import advance
from turnlog.session.sources import still_cited
from turnlog.session.state import WITHDRAWN, Call, State, Turn
from turnlog.session.steps import TAKEN_OVER
from turnlog.session.timers import is_a_reply

TITLE_LENGTH = 80

_OF_TOOLS = {ToolCall, ToolResult}
_OPERATOR = "turnlog.operator"  # where format 1 keeps a takeover, among the values


def fold(entries: Iterable[e.Entry]) -> State:
    """The state after these entries."""
    state = State()
    for entry in entries:
        apply(state, entry)
    return state


def apply(state: State, entry: e.Entry) -> None:
    """Advance the state by one entry, or raise `IllegalEntry` and leave it as it was."""
    effect, statuses = _RULES[type(entry)]
    if state.turn.status not in statuses and not _is_of_the_background(state, entry):
        raise IllegalEntry(
            f"{type(entry).__name__} cannot follow a turn that is {state.turn.status}."
        )
    effect(state, entry)
    state.version += 1
    state.created_at = state.created_at or entry.at


def _is_of_the_background(state: State, entry: e.Entry) -> bool:
    """A background call goes on whatever the turn does."""
    return getattr(entry, "id", None) in state.background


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


def reopener(state: State) -> Callable[[], None]:
    """What takes back the `Ended` that comes next, if that is neither a cancel nor a refusal."""
    turn = state.turn
    before, ended_at = (turn.status, turn.result, turn.crashes), state.ends.get(turn.number)

    def reopen() -> None:
        turn.status, turn.result, turn.crashes = before
        state.version -= 1
        del state.ends[turn.number]
        if ended_at:
            state.ends[turn.number] = ended_at

    return reopen


def _as_shown(reply: Message) -> Message:
    return prompts.interrupted(reply) if reply.interrupted else reply


def without(messages: Iterable[Message], ids: tuple[str, ...]) -> list[Message]:
    """The messages, with the content of some left out and every call still paired."""
    return [_emptied(message) if message.id in ids else message for message in messages]


def _emptied(message: Message) -> Message:
    results = [r.replace(output=None, media=(), withheld=True) for r in message.results]
    return message.replace(content=tuple(results)) if results else prompts.REFUSED


def _began(state: State, entry: e.Began) -> None:
    require(entry.turn == state.turn.number + 1, "Turns are numbered in order.")
    if state.turn.number not in (state.asked, state.asked - 1):
        state.ends.pop(state.turn.number, None)
    state.turn = Turn(
        entry.turn,
        entry.agent,
        entry.fingerprint,
        entry.setup,
        "running",
        in_charge=state.turn.in_charge,
        unattended=state.woken,
    )
    state.guarded = entry.guarded
    state.unanswered, state.woken, state.next_setup = False, False, None
    if not state.background:
        state.handed_up = ()
        state.reminded.clear()
        if state.planned:
            _keep_plans(state, lambda plan: plan.call in state.unresolved)


def _resumed(state: State, entry: e.Resumed) -> None:
    turn = state.turn
    require(entry.turn == turn.number, "Only the latest turn can be resumed.")
    if turn.status == "over":
        require(turn.result and turn.result.reason == "failed", "A finished turn stays finished.")
        turn.stop, turn.crashes, state.unanswered = None, 0, False
    turn.status, turn.agent, turn.unattended = "running", entry.agent, False
    turn.fingerprint, turn.setup = entry.fingerprint or turn.fingerprint, entry.setup or turn.setup
    turn.crashes += entry.cause == "crash"
    for call in turn.calls.values():
        if call.phase == "started":
            call.phase = "orphaned"


def _said(state: State, entry: e.Said) -> None:
    message, turn = entry.message, state.turn
    is_plain = _OF_TOOLS.isdisjoint(map(type, message.content))
    require(message.role != "tool" and is_plain, "Calls and results cannot come from outside.")
    if entry.resolved:
        calls.resolved_within(state, entry.resolved)
    show(state, message, wakes=entry.wakes or message.role == "user")
    state.woken |= entry.wakes
    turn.unattended &= message.role == "system"
    if entry.held:
        turn.held += ((message.id, entry.key),)
    if state.planned:
        _drop_plans_answered_by(state, entry)
    if state.backlog and state.backlog[0].message.id == message.id:
        del state.backlog[0]
    if turn.status == "over":
        state.unanswered = message.role == "user"
    if entry.key is not None:
        state.keys[entry.key] = number = turn.number + (turn.status == "over")
        state.asked = max(state.asked, number)
    if not state.title and message.role == "user":
        state.title = message.text[:TITLE_LENGTH]


def _queued(state: State, entry: e.Queued) -> None:
    if state.planned:
        _drop_plans_answered_by(state, entry)
    state.backlog.append(entry)
    state.next_setup = state.next_setup or entry.setup


def _drop_plans_answered_by(state: State, entry: e.Said | e.Queued) -> None:
    if is_a_reply(state, entry):
        _keep_plans(state, lambda plan: not getattr(plan.change, "unless_reply", False))


def _keep_plans(state: State, is_kept: Callable[[e.Planned], bool]) -> None:
    state.planned = {key: plan for key, plan in state.planned.items() if is_kept(plan)}


def _replied(state: State, entry: e.Replied) -> None:
    turn, message = state.turn, entry.message
    require(not turn.open, "The model cannot reply while a call is open.")
    require(message.role == "assistant", "A reply is the assistant's.")
    made: dict[str, Call] = {}
    for block in message.content:
        if type(block) is ToolCall:
            require(block.id not in made, "Each call has an id of its own.")
            made[block.id] = Call(block, block.id in entry.terminal, block.id in entry.alone)
        elif type(block) is ToolResult:
            raise IllegalEntry("A reply is the assistant's.")
    turn.reply, turn.finish, turn.calls, turn.open = message, entry.finish, made, len(made)
    advance(state.prompts, entry.sent)
    turn.steps += 1
    turn.usage += entry.itemized_usage
    turn.unseen, turn.held, state.woken = False, (), False
    turn.crashes, turn.speaker = 0, turn.in_charge
    state.messages.append(_as_shown(message))
    if not message.interrupted:  # which the provider did not count
        state.context_tokens, state.refused = entry.usage.total_tokens, ()


def _reminded(state: State, entry: e.Reminded) -> None:
    require(not state.turn.open, "Nothing can come between a call and its result.")
    state.turn.reminders += not entry.silent
    state.turn.silences += entry.silent
    show(state, prompts.SILENT if entry.silent else prompts.REMINDER, wakes=True)


def _stopped(state: State, entry: e.Stopped) -> None:
    state.turn.stop = entry


def _ended(state: State, entry: e.Ended) -> None:
    turn = state.turn
    suspended = entry.result.reason == "suspended"
    require(bool(turn.open) == suspended, "A turn is suspended if, and only if, calls are open.")
    if suspended:
        phases = [call.phase for call in turn.calls.values()]
        require("started" not in phases, "A running call must settle.")
    turn.status, turn.result, turn.crashes = "suspended" if suspended else "over", entry.result, 0
    state.ends[turn.number] = state.version + 1
    if turn.held and entry.result.reason == "cancelled":  # the next turn answers those messages
        state.woken, state.next_setup = True, state.next_setup or turn.setup
        state.keys |= {key: turn.number + 1 for _, key in turn.held if key is not None}
        state.asked = turn.number + 1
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
        if _was_silenced(state):
            state.woken, state.next_setup = True, state.next_setup or state.turn.setup


def _was_silenced(state: State) -> bool:
    """Whether a takeover kept the model from its calls' results, and nobody has replied since."""
    turn = state.turn
    if not (turn.result and turn.result.stop_reason == TAKEN_OVER) or turn.terminal_result:
        return False
    replies = (message for message in reversed(state.messages) if message.role == "assistant")
    return any(reply.calls for reply in islice(replies, 1))


def _labeled(state: State, entry: e.Labeled) -> None:
    labels = state.labels | entry.values  # a new one, since index rows share it
    kept = all(labels.get(name) == state.labels.get(name) for name in state.fixed)
    require(kept, "A fixed label cannot change.")
    state.labels, state.fixed = labels, state.fixed + entry.fixed
    if entry.fixed and not entry.adopted:
        state.tenant = {name: labels[name] for name in entry.fixed if name in labels}


def _spent(state: State, entry: e.Spent) -> None:
    if not entry.outside:
        require(state.turn.status == "running", "Only a turn that is running spends tokens.")
        state.turn.usage += entry.usage
    advance(state.prompts, entry.sent)


def _rated(state: State, entry: e.Rated) -> None:
    require(state.version, "Only a session that exists can be rated.")


def _compacted(state: State, entry: e.Compacted) -> None:
    if entry.redacted:
        return
    kept = state.messages[entry.upto :]
    require(not state.turn.open, "A compaction cannot touch an open call.")
    require(0 < entry.upto <= len(state.messages), "A compaction replaces messages that exist.")
    require(not kept or kept[0].role != "tool", "A compaction cannot part a call from its result.")
    note = prompts.summary_note(entry.summary, (c.request for c in state.background.values()))
    state.messages, state.context_tokens = [note, *kept], 0


def _withheld(state: State, entry: e.Withheld) -> None:
    if entry.withdrawn:
        _withdrawn(state, entry.withdrawn)
    else:
        require(state.turn.status == "running", "Only a running turn has a request refused.")
        state.messages = without(state.messages, entry.ids)


def _withdrawn(state: State, ids: tuple[str, ...]) -> None:
    turn, unread = state.turn, state.unread
    require(unread.keys() >= set(ids), "Only a message that is unread can be withdrawn.")
    state.keys |= {key: WITHDRAWN for id in ids if (key := unread[id]) is not None}
    state.backlog = [queued for queued in state.backlog if queued.message.id not in ids]
    if held := {id for id, _ in turn.held if id in ids}:
        turn.held = tuple(each for each in turn.held if each[0] not in held)
        state.queued = [message for message in state.queued if message.id not in held]
        if turn.open:
            turn.unseen &= bool(state.queued)
        else:
            state.messages = [message for message in state.messages if message.id not in held]
            state.woken &= state.messages[-1].role != "tool"
    if not state.woken:
        state.next_setup = next((queued.setup for queued in state.backlog if queued.setup), None)


def _rewound(state: State, entry: e.Rewound) -> None:
    state.messages = [*state.messages[: entry.keep], *entry.messages]
    if not entry.wakes:
        state.woken, state.next_setup = False, state.next_setup if state.backlog else None
    state.turn = Turn(state.turn.number, state.turn.agent, state.turn.fingerprint)
    state.unanswered, state.context_tokens, state.refused = False, 0, ()
    state.turn.in_charge = entry.agent


def _fetched(state: State, entry: e.Fetched) -> None:
    state.fetched, state.put_off = (entry.log_id, entry.count), entry.left


def _handed_off(state: State, entry: e.HandedOff) -> None:
    state.turn.in_charge = None if entry.back else entry.name
    state.turn.handoffs += 1


def _scheduled(state: State, entry: e.Scheduled) -> None:
    state.timers[entry.key] = entry
    state.planned.pop(entry.key, None)
    if entry.call:
        state.handed_up += ((entry.call, entry.key),)


def _unscheduled(state: State, entry: e.Unscheduled) -> None:
    require(entry.key in state.timers or not entry.fired, "Only a timer that is set can fire.")
    state.timers.pop(entry.key, None)
    if not entry.fired:
        state.planned.pop(entry.key, None)


def _planned(state: State, entry: e.Planned) -> None:
    state.planned[entry.change.key] = entry


def _overdue(state: State, entry: e.Overdue) -> None:
    state.reminded.add(entry.wait.id)


def _forked(state: State, entry: e.Forked) -> None:
    state.woken, state.next_setup, state.put_off, state.planned = False, None, 0, {}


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
    e.Started: (calls.started, _RUNNING),
    e.Waited: (calls.waited, _RUNNING),
    e.Answered: (calls.answered, _RUNNING),
    e.Woken: (calls.woken, _RUNNING),
    e.Settled: (calls.settled, _OPEN),
    e.Stopped: (_stopped, _RUNNING),
    e.Ended: (_ended, _OPEN),
    e.Stored: (_stored, _ANY),
    e.Spent: (_spent, _ANY),
    e.Rated: (_rated, _ANY),
    e.Compacted: (_compacted, _RUNNING),
    e.Withheld: (_withheld, _ANY),
    e.Rewound: (_rewound, _OVER),
    e.Fetched: (_fetched, _ANY),
    e.Queued: (_queued, _ANY),
    e.Stepped: (calls.stepped, _RUNNING),
    e.Deferred: (calls.deferred, _RUNNING),
    e.Orphaned: (calls.orphaned, set()),
    e.Resolved: (calls.resolved, _ANY),
    e.HandedOff: (_handed_off, _RUNNING),
    e.Scheduled: (_scheduled, _ANY),
    e.Unscheduled: (_unscheduled, _ANY),
    e.Planned: (_planned, _ANY),
    e.Overdue: (_overdue, _ANY),
    e.Forked: (_forked, _OVER),
    e.Assigned: (_assigned, _ANY),
    e.Labeled: (_labeled, _ANY),
    e.Redacted: (lambda state, entry: None, _ANY),
}
