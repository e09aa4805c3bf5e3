"""The conversation as a list of messages, and the entry that takes part of it back."""

from collections.abc import Container, Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from turnlog.errors import InvalidInput
from turnlog.session import entries as e
from turnlog.session import prompts
from turnlog.session.calls import found_result, results_id
from turnlog.session.conversation import CallItem, Conversation, Item, MessageItem
from turnlog.session.events import events_of
from turnlog.session.fold import apply, fold
from turnlog.session.messages import Message, ToolCall, ToolResult
from turnlog.session.state import State
from turnlog.session.text import to_json

REPORT_LENGTH = 500


def standing(entries: Iterable[e.Entry]) -> list[e.Entry]:
    """The entries that no rewind has taken back, of a whole log or of its end."""
    kept: list[e.Entry] = []
    starts: dict[int, int] = {}
    for entry in entries:
        if isinstance(entry, e.Rewound):
            del kept[starts.get(entry.turn, 0) :]
            continue
        if isinstance(entry, e.Began):
            starts[entry.turn] = len(kept)
        kept.append(entry)
    return kept


def without_withdrawn(entries: Iterable[e.Entry]) -> list[e.Entry]:
    """The entries, less those of the messages that one of them withdraws."""
    kept: list[e.Entry] = []
    gone: set[str] = set()
    for entry in reversed([*entries]):
        if isinstance(entry, e.Withheld):
            gone.update(entry.withdrawn)
        if not (isinstance(entry, e.Said | e.Queued) and entry.message.id in gone):
            kept.append(entry)
    return kept[::-1]


def history(entries: Iterable[e.Entry]) -> list[Message]:
    """Every message, each reply followed by the results that its calls have so far."""
    events = (each for n, entry in enumerate(entries, 1) for each in events_of(entry, n, "", ""))
    return messages_of(Conversation(events).items)


def messages_of(items: Iterable[Item]) -> list[Message]:
    """A conversation in the form of a prompt, where a terminal tool's answer is in its result.

    A background call's result follows its reply once there is one, and queued messages come last.
    """
    said: list[tuple[Message, dict[str, ToolResult]]] = []
    queued: list[Message] = []
    places: dict[str, dict[str, ToolResult]] = {}  # for each call, the results of its reply
    for item in items:
        match item:
            case MessageItem(call_id=str(id), message=message):
                places[id][id] = places[id][id].replace(answer=message.text)
            case MessageItem(held="turn"):
                queued.append(item.message)
            case MessageItem(message=message):
                results: dict[str, ToolResult] = {}
                said.append((message, results))
                places |= {call.id: results for call in message.calls}
            case CallItem(result=result) if result:  # its reply may have been rewound
                places.setdefault(result.id, {})[result.id] = result
    messages = []
    for message, settled in said:
        messages.append(message)
        if settled:
            messages.append(Message("tool", tuple(settled.values()), results_id(message)))
    return messages + queued


def start_of(entries: Sequence[e.Entry], turn: int) -> int:
    """How many entries come before this turn."""
    for position, entry in enumerate(entries):
        if isinstance(entry, e.Began) and entry.turn == turn:
            return position
    raise _no_such_turn(turn)


def up_to(entries: Sequence[e.Entry], turn: int) -> list[e.Entry]:
    """The entries before a turn, and the later ones of the calls then in the background."""
    start = start_of(entries, turn)
    background = fold(entries[:start]).background
    later = (entry for entry in entries[start:] if getattr(entry, "id", None) in background)
    return [*entries[:start], *later]


class Past:
    """A second fold, which trails its log at the start of the turn that was last taken back.

    So each further edit or regeneration folds only the entries since the one before.
    """

    def __init__(self) -> None:
        self.state = State()
        self._of_open_calls: list[e.Entry] = []  # which a later entry may yet have news of

    def before(self, turn: int) -> "Past":
        """Itself, unless it has gone past the start of this turn."""
        return Past() if turn in range(self.state.turn.number + 1) else self

    def advance(self, later: Sequence[e.Entry], turn: int) -> Sequence[e.Entry]:
        """Go up to a turn that stands, given the entries past `state`. Returns those left."""
        start, state = start_of(later, turn), self.state
        if any(isinstance(entry, e.Rewound) and entry.turn <= turn for entry in later[start:]):
            raise _no_such_turn(turn)
        for entry in later[:start]:
            apply(state, entry)
        ids = state.background.keys() | state.unresolved.keys()
        earlier = (*self._of_open_calls, *later[:start]) if ids else ()
        self._of_open_calls = [entry for entry in earlier if _tells_of(entry, ids)]
        return later[start:]

    def rewind(self, undone: Sequence[e.Entry], state: State, turn: int) -> e.Rewound:
        """The entry that takes the conversation, now at `state`, back to here."""
        before = self.state
        then = before.messages + (results := _background_results(undone, before))
        calls = _call_texts([*self._of_open_calls, *undone], state)
        if effects := _effects(undone, calls, told=before.background):
            then.append(prompts.rewind_note(effects))
        then += map(prompts.system_note, notices := _unread_notices(undone))
        wakes = state.woken and bool(notices or ((results or effects) and not state.turn.held))
        keep = [*map(eq, then, state.messages), False].index(False)
        return e.Rewound(turn, keep, tuple(then[keep:]), before.turn.in_charge, wakes)


def _no_such_turn(turn: int) -> InvalidInput:
    return InvalidInput(f"The session has no turn {turn!r}.")


def _tells_of(entry: e.Entry, ids: Container[str]) -> bool:
    """Whether it holds the arguments of one of these calls."""
    if isinstance(entry, e.Replied):
        return any(call.id in ids for call in entry.message.calls)
    return isinstance(entry, e.Settled) and entry.id in ids


def _background_results(undone: Sequence[e.Entry], before: State) -> list[Message]:
    """The results of calls from before the rewound turns, which the model still waits for."""
    return [
        prompts.background_note(before.background[entry.id].request, entry.result)
        for entry in undone
        if isinstance(entry, e.Settled) and entry.id in before.background
    ]


def _unread_notices(entries: Sequence[e.Entry]) -> list[Message]:
    """The notices, fired timers among them, that no turn has put to the model yet."""
    latest = takewhile(lambda entry: not isinstance(entry, e.Began | e.Replied), reversed(entries))
    return [entry.message for entry in latest if isinstance(entry, e.Said) and entry.wakes][::-1]


def _effects(entries: Sequence[e.Entry], calls: dict[str, str], told: Container[str]) -> list[str]:
    """The calls that may have changed something, so that the model does not make them again."""
    children = {entry.id for entry in entries if isinstance(entry, e.Started) and entry.child}
    effects: dict[str, str] = {}  # the latest word on each call
    for entry in entries:
        match entry:
            case e.Deferred():
                effects[entry.id] = f"{calls[entry.id]}: sent to the background"
            case (e.Resolved() as news) | e.Said(resolved=e.Resolved() as news):
                answer, result = news.answer, found_result(news)
                found = f"ran. {prompts.result_text(result)}" if result else "did not happen"
                effects[answer.id] = f"{calls.get(answer.id, news.name)}: {found}"
            case e.Settled(result=r) if r.id in told or r.id not in calls:
                pass
            case e.Settled(result=r) if r.answer is not None and r.answer != r.output:
                pass  # it only streamed a reply
            case e.Settled(result=r) if entry.started_at or r.status == "ok" or r.may_have_run:
                effects[r.id] = f"{calls[r.id]}: {_ending(r, is_child=r.id in children)}"
            case e.Settled(result=r):  # it never ran, even if it was sent to the background
                effects.pop(r.id, None)
    return list(effects.values())


def _call_texts(entries: Sequence[e.Entry], state: State) -> dict[str, str]:
    """Each call by its id, with the arguments that an approver gave it, if one did."""
    edits = {each.id: each.result.edited_args for each in entries if isinstance(each, e.Settled)}
    edits |= {id: call.edited_args for id, call in state.background.items()}
    return {  # a terminal call's arguments may be the answer that is taken back
        call.id: call.name if call.id in entry.terminal else _as_run(call, edits.get(call.id))
        for entry in entries
        if isinstance(entry, e.Replied)
        for call in entry.message.calls
    }


def _as_run(call: ToolCall, edited_args: dict[str, Any] | None) -> str:
    if edited_args in (None, call.args):
        return prompts.call_text(call.name, call.arguments)
    return f"{prompts.call_text(call.name, to_json(edited_args).decode())}, as an approver set it"


def _ending(result: ToolResult, *, is_child: bool) -> str:
    """A call's status, and what happened within it: its steps, or its sub-agent's report."""
    parts: list[str] = ["unfinished" if result.partial else result.status]
    if result.may_have_run:
        parts.append("it was handed out, and may have run")
    if is_child and not result.answer and (output := result.output):  # an answer is taken back
        report = output if isinstance(output, str) else to_json(output).decode()
        is_long = result.status == "ok" and len(report) > REPORT_LENGTH
        parts.append(f"{report[:REPORT_LENGTH]}…" if is_long else report)
    return " - ".join([*parts, result.reason] if result.reason else parts)
