"""The conversation as a list of messages, and the entry that takes part of it back."""

from collections.abc import Container, Iterable, Sequence
from itertools import takewhile

from turnlog.errors import InvalidInput
from turnlog.session import entries as e
from turnlog.session import prompts
from turnlog.session.calls import results_id
from turnlog.session.conversation import CallItem, Conversation, Item, MessageItem
from turnlog.session.events import events_of
from turnlog.session.fold import fold
from turnlog.session.messages import Message, ToolResult
from turnlog.session.state import State


def standing(entries: Iterable[e.Entry]) -> list[e.Entry]:
    """The entries that no rewind has taken back."""
    kept: list[e.Entry] = []
    starts: dict[int, int] = {}
    for entry in entries:
        if isinstance(entry, e.Rewound):
            del kept[starts[entry.turn] :]
            continue
        if isinstance(entry, e.Began):
            starts[entry.turn] = len(kept)
        kept.append(entry)
    return kept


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
    raise InvalidInput(f"The session has no turn {turn!r}.")


def rewind(entries: Sequence[e.Entry], state: State, turn: int) -> e.Rewound:
    """The entry that takes the conversation, now at `state`, back to before a standing turn."""
    start = start_of(entries, turn)
    before = fold(entries[:start])
    then = before.messages
    then += (results := _background_results(entries[start:], before))
    if effects := _effects(entries, start, told=before.background):
        then.append(prompts.rewind_note(effects))
    then += map(prompts.system_note, notices := _unread_notices(entries))
    wakes = state.woken and bool(notices or ((results or effects) and not state.turn.held))
    same = (old == new for old, new in zip(then, state.messages, strict=False))
    keep = [*same, False].index(False)
    return e.Rewound(turn, keep, tuple(then[keep:]), before.turn.in_charge, wakes)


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


def _effects(entries: Sequence[e.Entry], start: int, told: Container[str]) -> list[str]:
    """The calls that may have changed something, so that the model does not make them again."""
    calls: dict[str, str] = {}
    effects: dict[str, str] = {}  # the latest word on each call
    for position, entry in enumerate(entries):
        match entry:
            case e.Replied(message=message):
                calls |= {c.id: prompts.call_text(c.name, c.arguments) for c in message.calls}
                for call in (call for call in message.calls if call.id in entry.terminal):
                    calls[call.id] = call.name  # its arguments may be the answer that is taken back
            case _ if position < start:
                pass
            case e.Deferred():
                effects[entry.id] = f"{calls[entry.id]}: sent to the background"
            case e.Resolved(answer=answer):
                found = "ran" if answer.happened else "did not happen"
                effects[answer.id] = f"{calls.get(answer.id, entry.name)}: {found}"
            case e.Settled(result=r) if r.id in told or r.id not in calls:
                pass
            case e.Settled(result=r) if r.answer is not None and r.answer != r.output:
                pass  # it only streamed a reply
            case e.Settled(result=r) if entry.started_at is not None:
                effects[r.id] = f"{calls[r.id]}: {'unfinished' if r.partial else r.status}"
            case e.Settled(result=r) if r.status == "ok":  # it was provided
                effects[r.id] = f"{calls[r.id]}: ok"
            case e.Settled(result=r):  # it never ran, even if it was sent to the background
                effects.pop(r.id, None)
    return list(effects.values())
