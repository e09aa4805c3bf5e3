"""A session's logs as they are to be without one message, or any copy that turnlog made of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from turnlog.errors import InvalidInput
from turnlog.session import entries as e
from turnlog.session.answers import Answer, Approve, Deny, Pending, Provide, Resolve, Unresolved
from turnlog.session.calls import results_id
from turnlog.session.fold import apply, fold
from turnlog.session.history import Past
from turnlog.session.messages import Message, Source, Text, ToolCall, ToolResult
from turnlog.session.prompts import LEFT_BEHIND, is_left_behind, result_text
from turnlog.session.result import Result
from turnlog.session.sources import sources_of
from turnlog.session.state import State
from turnlog.session.steps import TAKEN_OVER

T = TypeVar("T")

MARK = "[redacted]"
QUOTE = 12  # characters in a row, from which on a note is taken to quote a message

_NESTING = (Struct, tuple, list)


@dataclass
class Target:
    """What is to go, by id.

    Attributes:
        arguments: The calls whose arguments go.
        results: The calls whose results go.
        sources: The passages in those results, which replies that cite them have copied.
        timers: Those that became the messages when they fired, by key and time.
    """

    messages: set[str] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    results: set[str] = field(default_factory=set)
    sources: set[Source] = field(default_factory=set)
    timers: set[tuple[str, float]] = field(default_factory=set)

    @property
    def calls(self) -> set[str]:
        """The calls of which anything goes."""
        return self.arguments | self.results


def target_of(logs: Mapping[str, Sequence[e.Entry]], id: str) -> Target:
    """What goes with a message, given a session's logs by part, each before its sub-agents'.

    Raises:
        InvalidInput: No message or call has this id, or a call still needs what would go.
    """
    target, state = Target(), fold(logs[""])
    for part, entries in logs.items():
        _add_messages(target, entries, {id}, whole=part in target.arguments)
        _add_origins(target, entries)
    for part in filter(None, reversed([*logs])):
        _add_call(target, part, logs[part])
    if target == Target():
        raise InvalidInput(f"The session has no message {id!r:.80}.")
    settled = {each.result.id for log in logs.values() for each in log if type(each) is e.Settled}
    if target.calls - settled:
        raise InvalidInput(f"A call of {id!r} is still open. Answer or cancel it first.")
    if target.arguments & state.unresolved.keys():  # they keep it from being made a second time
        raise InvalidInput(f"The outcome of a call of {id!r} is unknown. Resolve it first.")
    is_own = any(_holds(entry, target) for entry in logs[""])
    if not is_own and any(call.child for call in state.background.values()):
        raise InvalidInput("A sub-agent is at work in the background. Wait for it, or cancel it.")
    return target


def origin_of(logs: Mapping[str, Sequence[e.Entry]], id: str) -> set[tuple[str, float]]:
    """Where and when a message or a call was written, which is the same in its session's copies."""
    return {
        (part, entry.at)
        for part, entries in logs.items()
        for entry in entries
        if isinstance(entry, e.Said | e.Queued | e.Replied)
        if id in (entry.message.id, results_id(entry.message), *(c.id for c in entry.message.calls))
    }


def texts_of(logs: Mapping[str, Sequence[e.Entry]], target: Target) -> Iterator[str]:
    """What the target says."""
    for entry in chain.from_iterable(logs.values()):
        if isinstance(entry, e.Said | e.Queued | e.Replied):
            if entry.message.id in target.messages:
                yield entry.message.text
            yield from (c.arguments for c in entry.message.calls if c.id in target.arguments)
        elif isinstance(entry, e.Settled) and entry.id in target.results:
            yield result_text(entry.result)


def unquoted(note: str, texts: Iterable[str]) -> str:
    """A note with a mark in place of each passage that it shares with these texts."""
    passages = {note[n : n + QUOTE] for n in range(len(note) - QUOTE + 1)}
    quoted = passages.intersection(t[n : n + QUOTE] for t in texts for n in range(len(t)))
    starts = (n for n in range(len(note)) if note[n : n + QUOTE] in quoted)
    gone = {n for start in starts for n in range(start, start + QUOTE)}
    runs = groupby(range(len(note)), gone.__contains__)
    return "".join(MARK if is_gone else "".join(note[n] for n in run) for is_gone, run in runs)


def redacted_calls(entries: Sequence[e.Entry]) -> set[str]:
    """The ids of the calls whose arguments a redaction has taken out of this log."""
    target, ids = Target(), {each.message_id for each in entries if isinstance(each, e.Redacted)}
    if ids:
        _add_messages(target, entries, ids, whole=False)
    return target.arguments


def _add_messages(
    target: Target, entries: Sequence[e.Entry], ids: set[str], *, whole: bool
) -> None:
    """A sub-agent's log goes `whole` with its call, since it is all made of its task and answer."""
    children = {entry.id for entry in entries if isinstance(entry, e.Started) and entry.child}
    for entry in entries:
        if not isinstance(entry, e.Said | e.Queued | e.Replied):
            continue
        message, terminal = entry.message, entry.terminal if isinstance(entry, e.Replied) else ()
        if whole or message.id in ids:
            target.messages.add(message.id)
        for call in message.calls:
            said = whole or message.id in ids or call.id in ids
            returned = whole or results_id(message) in ids or call.id in ids
            echoes = call.id in children or call.id in terminal
            if said or (returned and echoes):
                target.arguments.add(call.id)
            if returned or (said and echoes):
                target.results.add(call.id)


def _add_call(target: Target, id: str, entries: Sequence[e.Entry]) -> None:
    """A sub-agent's task is its call's arguments, and its last words are that call's result."""
    said = (entry.message for entry in entries if isinstance(entry, e.Said))
    if (task := next(said, None)) and task.id in target.messages:
        target.arguments.add(id)
    if (state := fold(entries)).turn.status == "over" and _ends_with(state, target):
        target.results.add(id)


def _add_origins(target: Target, entries: Sequence[e.Entry]) -> None:
    """Add the passages in the target's results, and the timers that its messages came from."""
    timers: dict[str, float] = {}
    for entry, following in pairwise([*entries, None]):
        match entry, following:
            case e.Settled(result=result), _ if result.id in target.results:
                target.sources.update(sources_of(result))
            case e.Scheduled(key=key, due=due), _:
                timers[key] = due
            case e.Unscheduled(key=key, fired=True), e.Said(message=message):
                if message.id in target.messages:
                    target.timers.add((key, timers[key]))


def redacted(entries: Sequence[e.Entry], target: Target) -> list[e.Entry]:
    """The entries without the target. Each keeps its place, and gives as many events as before."""
    state, found, seen = State(), list[e.Entry](), False
    is_resolved = False  # the target is a resolved call, perhaps a sub-agent's
    its_turn, past = None, Past()
    for entry in entries:
        new = _without(entry, target, state)
        if _holds(entry, target):
            seen, its_turn = True, state.turn.number
        news = entry.resolved if isinstance(entry, e.Said) else entry
        is_resolved |= isinstance(news, e.Resolved) and news.answer.id in target.calls
        match new:
            case e.Compacted() if seen:  # the model goes back to the messages themselves
                new = new.replace(summary=MARK, redacted=True)
            case e.Rewound() if seen or is_resolved:  # it holds copies, and counts on the summaries
                past = past.before(new.turn)
                undone = past.advance(found[past.state.version :], new.turn)
                again = past.rewind(undone, state, new.turn)
                new = new.replace(keep=again.keep, messages=again.messages)
            case e.Replied(sent=sent) | e.Spent(sent=sent) if seen and sent and sent.system:
                new = new.replace(sent=sent.replace(system=(0, MARK, 0), place=-1))  # it may quote
            case e.Ended(result=result) if seen and result.reason == "failed":  # errors quote
                new = new.replace(result=result.replace(stop_reason=_mark(result.stop_reason)))
            case e.Ended(result=Result(reason="stopped") as result) if result.turn == its_turn:
                new = new.replace(result=result.replace(stop_reason=_reason(result.stop_reason)))
            case e.Stopped(reason="stopped") if state.turn.number == its_turn:
                new = new.replace(detail=_reason(new.detail))
            case e.Settled() if new.cut_off and target.arguments:  # no id says whose these are
                new = new.replace(cut_off=tuple((name, None) for name, _ in new.cut_off))
        apply(state, new)
        found.append(new)
    return found


def scrubbed(value: T, target: Target) -> T:
    """A record with every part of the target blanked, however deep in it that lies."""
    new: Any = value
    if isinstance(value, tuple | list):
        new = type(value)([scrubbed(item, target) for item in value])
    elif isinstance(value, Struct):
        fields = zip(value.__struct_fields__, astuple(value), strict=True)
        parts = {n: scrubbed(v, target) for n, v in fields if v and isinstance(v, _NESTING)}
        new = _blanked(replace(value, **parts), target)
    result: T = new
    return result


def _blanked(record: Any, target: Target) -> Any:
    """A record without its own fields that an id ties to the target."""
    match record:
        case Message(id=id) if id in target.messages:
            return _blank(record)
        case ToolCall(id=id) if id in target.arguments:
            return record.replace(arguments="{}", opaque=None)
        case Pending(call_id=id) if id in target.arguments:
            return record.replace(args={}, reason=_mark(record.reason))
        case Source() if record in target.sources:
            return Source(MARK, id=record.id, tool=record.tool)
        case e.Rated(message_id=id) if id in target.messages or id in target.results:
            return record.replace(comment=_mark(record.comment))
        case Unresolved(id=id) if id in target.calls:
            if id in target.results:
                record = record.replace(reason=_mark(record.reason))
            return record.replace(args={}, asked=None) if id in target.arguments else record
        case Resolve(id=id, output=output) if id in target.results and output is not None:
            return record.replace(output=MARK)
        case e.Said(resolved=e.Resolved(answer=answer)) if answer.id in target.calls:
            return record.replace(message=_blank(record.message))
        case e.Started(id=id) if id in target.arguments:
            return record.replace(args=None)
        case e.Waited(id=id) if id in target.arguments:
            is_question = record.kind == "input"
            gate = _mark(record.gate) if is_question else record.gate
            return record.replace(answer=_mark(record.answer), gate=gate)
        case e.Stepped(id=id) if id in target.results:
            return record.replace(value=None, error=_mark(record.error))
        case e.Scheduled(key=key, due=due) if (key, due) in target.timers:
            return record.replace(text=MARK)
        case ToolResult():
            return _result(record, target)
    return record


def _without(entry: e.Entry, target: Target, state: State) -> e.Entry:
    """`scrubbed`, and then the copies that only the entry's place in the log ties to the target."""
    match entry := scrubbed(entry, target):
        case e.Answered(answer=answer):
            waits = (wait.call_id for wait in state.pending if wait.id == answer.id)
            return entry.replace(answer=_answer(answer, next(waits, answer.id), target))
        case e.Ended(result=result) if _ends_with(state, target):
            value = None if result.value is None else MARK
            blank = result.replace(text=_mark(result.text), value=value, sources=())
            return entry.replace(result=blank)
    return entry


def _holds(entry: e.Entry, target: Target) -> bool:
    if not isinstance(entry, e.Said | e.Queued | e.Replied):
        return False
    message = entry.message
    calls = {call.id for call in message.calls}
    return message.id in target.messages or bool(calls & target.calls)


def _ends_with(state: State, target: Target) -> bool:
    """Whether the turn's last words are in the target."""
    turn = state.turn
    if turn.terminal_result:
        return turn.terminal_result.id in target.results
    return turn.reply is not None and turn.reply.id in target.messages


def _blank(message: Message) -> Message:
    """Built anew, so that it keeps nothing but what is named here."""
    calls = message.calls
    words = (Text(MARK),) if message.text or not calls else ()
    return Message(
        message.role, (*words, *calls), message.id, message.model, message.by, redacted=True
    )


def _result(result: ToolResult, target: Target) -> ToolResult:
    if result.id in target.arguments:
        result = result.replace(edited_args=None)
    if result.id not in target.results:
        return result
    reason = LEFT_BEHIND if is_left_behind(result) else _mark(result.reason)
    return ToolResult(
        result.id, result.name, result.status, MARK if result.status in ("ok", "error") else None,
        reason, withheld=result.withheld, edited_args=result.edited_args,
        answer=_mark(result.answer), partial=result.partial, client=result.client,
        may_have_run=result.may_have_run,
    )  # fmt: skip


def _answer(answer: Answer, call_id: str, target: Target) -> Answer:
    match answer:
        case Approve() if call_id in target.arguments:
            return answer.replace(args=None)
        case Deny() if call_id in target.results:
            return answer.replace(reason=_mark(answer.reason))
        case Provide() if call_id in target.results:
            return answer.replace(output=MARK, media=(), original=None)
    return answer


def _reason(detail: str | None) -> str | None:
    """Why a turn was stopped, where those are the application's words."""
    return detail if detail == TAKEN_OVER else _mark(detail)


def _mark(text: str | None) -> str | None:
    return text and MARK
