"""A stored turn, sorted into what a replay must feed it and what it must give back."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from turnlog.session import entries as e
from turnlog.session.answers import Approve, Deny
from turnlog.session.fold import apply
from turnlog.session.messages import Message, ToolCall, ToolResult, Usage
from turnlog.session.redaction import redacted_calls
from turnlog.session.result import Result
from turnlog.session.state import State

Effect = e.Stored | e.Labeled | e.Stopped


@dataclass(eq=False)
class RecordedCall:
    """A call, and what became of it.

    Attributes:
        redacted: Its arguments were taken out of the log.
        passed: It got past its gates: its body began, or it was handed to an outside executor.
        at_gate: Its latest wait was for an approval.
        deferred: It went on in the background, so the turn had no result of it.
        answers: Those that were given at its gates, in order.
        effects: What it did to the session, each with its place in the turn.
    """

    request: ToolCall
    redacted: bool = False
    result: ToolResult | None = None
    passed: bool = False
    at_gate: bool = False
    deferred: bool = False
    answers: list[Approve | Deny] = field(default_factory=list)
    effects: list[tuple[int, Effect]] = field(default_factory=list)


class Interjection(NamedTuple):
    """What came from outside in mid-turn: after so many replies, calls and results.

    Attributes:
        follows_ending: The turn would have ended there, if nothing had come.
    """

    entry: e.Said | e.Resolved
    replies: int
    calls: int
    results: int
    follows_ending: bool


class Recording:
    """One stored turn.

    Args:
        notices: What the model was told of background calls' results, by their place.
        redacted: The ids of the calls whose arguments were taken out of the log.

    Attributes:
        position: How many of the log's entries come before it.
        labels: Those that its runs were given, by how many replies had come before each run.
        ending: How the agent ended it. `None` if something else cut it short, such as a cancel
            or a failure, or if it has not ended: then the log does not say what would have come.
    """

    def __init__(
        self,
        entries: Sequence[e.Entry],
        position: int,
        past: State,
        notices: Mapping[int, Message],
        redacted: Collection[str],
    ) -> None:
        began = entries[0]
        assert isinstance(began, e.Began)
        self.began, self.position, self._past = began, position, past
        self.entries = _own(entries)
        self.inputs: list[Message] = []
        self.interjections: list[Interjection] = []
        self.calls: dict[str, RecordedCall] = {}
        self.replies: list[e.Replied] = []
        self.labels: dict[int, list[e.Labeled]] = {0: []}
        self.ending: Result[Any] | None = None
        self._redacted = redacted
        self._running: dict[str, RecordedCall] = {}
        self._latest: RecordedCall | None = None  # the call that the entry before settled
        self._results = 0  # a deferred call counts as one
        self._stop: e.Stopped | None = None
        for place, entry in enumerate(self.entries):
            if place in notices:
                self._interject(e.Said(notices[place]))
            else:
                self._take(place, entry)

    @property
    def is_replayable(self) -> bool:
        """Whether the model had something to answer, and gave a whole reply to compare with."""
        has_reply = any(not reply.message.interrupted for reply in self.replies)
        return has_reply and bool(self.inputs or self._past.messages)

    @property
    def usage(self) -> Usage:
        """What it spent, less its sub-agents' steps, which a replay does not take."""
        has_child = any(isinstance(entry, e.Started) and entry.child for entry in self.entries)
        charges = usage_of(self.entries).itemized()
        left_out = ("subagent", "unknown") if has_child else ()
        return Usage.of(charge for charge in charges if charge.purpose not in left_out)

    def past(self) -> State:
        """A copy of the state that it began from."""
        state = _copy(self._past)
        state.unanswered, state.turn.result = not self.inputs, None  # a failure is not tried again
        return state

    def _interject(self, entry: e.Said | e.Resolved) -> None:
        follows_ending = False
        if self.replies:
            reply = self.replies[-1]
            results = {call.id: self.calls[call.id].result for call in reply.message.calls}
            is_final = any((r := results[id]) and r.status == "ok" for id in reply.terminal)
            follows_ending = not results or (is_final and self._results == len(self.calls))
        place = (len(self.replies), len(self.calls), self._results)
        self.interjections.append(Interjection(entry, *place, follows_ending))

    def _take(self, place: int, entry: e.Entry) -> None:
        latest, self._latest = self._latest, None
        match entry:
            case e.Said(message=message) if not (self.replies or self.interjections):
                self.inputs.append(message)
            case e.Said() | e.Resolved():
                self._interject(entry)
            case e.Withheld(withdrawn=ids) if ids:
                self._latest = latest
                self.interjections = [
                    each
                    for each in self.interjections
                    if not (isinstance(each.entry, e.Said) and each.entry.message.id in ids)
                ]
            case e.Compacted() if place == 1:  # an imported summary, which no middleware made
                self._past.turn.status = "running"
                apply(self._past, entry)
                self._past.turn.status, self._past.version = "over", self.position
            case e.Replied(message=message):
                self.replies.append(entry)
                self.calls |= {
                    call.id: RecordedCall(call, message.redacted or call.id in self._redacted)
                    for call in message.calls
                }
            case e.Deferred(id=id):
                self.calls[id].deferred = True
                self._results += 1
            case e.Started(id=id) | e.Waited(id=id) if id in self.calls:
                call = self.calls[id]
                call.at_gate = isinstance(entry, e.Waited) and entry.kind == "approval"
                call.passed |= not call.at_gate
                if isinstance(entry, e.Started) and not call.deferred:
                    self._running[id] = call
                else:
                    self._latest = self._running.pop(id, None)
            case e.Answered(id=id, answer=Approve() | Deny() as answer) if id in self.calls:
                self.calls[id].answers += [answer] if self.calls[id].at_gate else []
            case e.Settled(result=result) if result.id in self.calls:
                self.calls[result.id].result = result
                self._results += 1
                self._latest = self._running.pop(result.id, None) or latest
            case e.Stored() | e.Labeled() | e.Stopped():
                self._latest = latest
                self._stop = entry if isinstance(entry, e.Stopped) else self._stop
                cause = latest or next(iter(self._running.values()), None)
                if cause and _may_be_a_tools(entry):
                    cause.effects.append((place, entry))
                elif isinstance(entry, e.Labeled) and len(self.replies) in self.labels:
                    self.labels[len(self.replies)].append(entry)
            case e.Spent() | e.Scheduled() | e.Unscheduled() | e.Planned() | e.HandedOff():
                self._latest = latest
            case e.Resumed():
                self.ending = None
                self.labels.setdefault(len(self.replies), [])
            case e.Ended(result=result):
                self.ending = result if self._is_the_agents(result) else None

    def _is_the_agents(self, result: Result[Any]) -> bool:
        if result.reason == "stopped":  # with no stop, it is a takeover or the end of an import
            return self._stop is not None
        if result.reason == "limit":  # with a stop, it ran out of time or money
            return self._stop is None
        return result.reason not in ("cancelled", "failed")


def recordings(entries: Sequence[e.Entry]) -> Iterator[Recording]:
    """Each turn of a log, those that were rewound included."""
    starts = [n for n, entry in enumerate(entries) if isinstance(entry, e.Began)]
    state, redacted = State(), redacted_calls(entries)
    for start, end in zip(starts, [*starts[1:], len(entries)], strict=False):
        for entry in entries[state.version : start]:
            apply(state, entry)
        past, notices = _copy(state), {}
        for place, entry in enumerate(entries[start:end]):
            is_late = isinstance(entry, e.Settled) and entry.id in state.background
            apply(state, entry)
            if is_late:
                notices[place] = (state.queued if state.turn.open else state.messages)[-1]
        yield Recording(entries[start:end], start, past, notices, redacted)


def usage_of(entries: Sequence[e.Entry]) -> Usage:
    """What these entries have spent."""
    replies = (entry.itemized_usage for entry in entries if isinstance(entry, e.Replied))
    others = (entry.usage for entry in entries if isinstance(entry, e.Spent))
    return Usage.of(charge for usage in (*replies, *others) for charge in usage.itemized())


def _own(entries: Sequence[e.Entry]) -> Sequence[e.Entry]:
    """The entries up to the end of the turn that they begin with."""
    runs = [n for n, entry in enumerate(entries) if isinstance(entry, e.Resumed | e.Ended)]
    return entries[: runs[-1] + 1] if runs and isinstance(entries[runs[-1]], e.Ended) else entries


def _may_be_a_tools(entry: Effect) -> bool:
    if isinstance(entry, e.Labeled):
        return True
    return not entry.by_middleware and (isinstance(entry, e.Stored) or entry.reason == "stopped")


def _copy(state: State) -> State:
    """The state with nothing owed: the log says when each timer, result and queued message came.

    Messages never change, so they are shared. What only tells repeats from news is left out.
    An open sub-agent may know better of its unknown calls, so the log says what those held back.
    """
    idle = replace(state, timers={}, background={}, backlog=[], woken=False, next_setup=None)
    copy = deepcopy(replace(idle, messages=[], keys={}, answers={}, ends={}, prompts={}))
    copy.messages = state.messages.copy()
    for id in filter(state.holder_of, state.unresolved):
        copy.unresolved[id] = state.unresolved[id].replace(held=False)
    return copy
