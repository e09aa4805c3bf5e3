"""Events. The durable ones are a view of the log; the provisional ones are never stored."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, Generic, Literal

from msgspec import to_builtins
from msgspec.structs import force_setattr

from turnlog.session import entries as e
from turnlog.session.answers import Answer, Pending
from turnlog.session.messages import Media, Message, Record, Role, Status, ToolCall, Usage
from turnlog.session.result import OutputT, Result, located

# `seq` is an entry's position times this, plus the event's place among those of the entry, so
# that a follower finds where to go on without reading what came before.
SEQ_STRIDE = 10_000
MAX_CALLS = SEQ_STRIDE - 1


class _HasOrigin:
    __slots__ = ("_origin",)  # a record has no other place for what is not a field


class _Event(Record, _HasOrigin, frozen=True, omit_defaults=False):
    @property
    def feed_id(self) -> str:
        """From the feed, an id that no other event has and that a repeat keeps. Otherwise empty.

        It is no field, so the event equals the same one from `events` or `stream`.
        """
        event = self.innermost if isinstance(self, SubagentEvent) else self
        if not ((origin := getattr(self, "_origin", "")) and isinstance(event, DurableEvent)):
            return ""
        facts = origin if isinstance(event, Deleted) else f"{origin} {event.seq} {event.at}"
        return f"evt_{blake2b(facts.encode(), digest_size=16).hexdigest()}"


class DurableEvent(_Event, frozen=True, gc=False):
    """An event that is in the log. `seq` rises through a session, with gaps; `at` is Unix time."""

    seq: int
    at: float
    user: str
    session: str


class TurnStarted(DurableEvent, frozen=True):
    """A new turn begins. If it `overlaps`, a background call or a queued message is still open."""

    turn: int
    agent: str
    overlaps: bool = False
    type: Literal["turn_started"] = "turn_started"


class TurnResumed(DurableEvent, frozen=True):
    """A turn goes on, for the cause `answer`, `message`, `deadline`, `retry` or `crash`."""

    turn: int
    cause: str
    type: Literal["turn_resumed"] = "turn_resumed"


class MessageEvent(DurableEvent, frozen=True):
    """A whole message. A model's also has its `usage`, and the time that its request began."""

    message: Message
    usage: Usage | None = None
    started_at: float | None = None
    type: Literal["message"] = "message"

    @property
    def role(self) -> Role:
        """Whose message it is."""
        return self.message.role

    @property
    def text(self) -> str:
        """Its visible text."""
        return self.message.text


class ToolCallEvent(DurableEvent, frozen=True):
    """The model asked for a tool. `args` is `None` if its arguments are broken."""

    id: str
    name: str
    args: dict[str, Any] | None
    message_id: str
    terminal: bool
    client: bool = False
    type: Literal["tool_call"] = "tool_call"


class ToolResultEvent(DurableEvent, frozen=True):
    """A call was settled; the fields are those of `ToolResult`. A call that waits has none."""

    id: str
    name: str
    status: Status
    output: Any
    reason: str | None
    media: tuple[Media, ...]
    withheld: bool
    answer: str | None
    started_at: float | None
    partial: bool = False
    edited_args: dict[str, Any] | None = None
    client: bool = False
    may_have_run: bool = False
    type: Literal["tool_result"] = "tool_result"


class Suspended(DurableEvent, frozen=True):
    """Calls wait for an approval or an external result."""

    pending: list[Pending]
    type: Literal["suspended"] = "suspended"


class AnswerEvent(DurableEvent, frozen=True):
    """A wait was answered."""

    answer: Answer
    type: Literal["answered"] = "answered"


class CompactionEvent(DurableEvent, frozen=True):
    """From now on the model sees a summary in place of older messages."""

    summary: str
    type: Literal["compacted"] = "compacted"


class RewindEvent(DurableEvent, frozen=True):
    """The turns from `turn` on are no longer part of the conversation."""

    turn: int
    type: Literal["rewound"] = "rewound"


class RedactionEvent(DurableEvent, frozen=True):
    """A message was removed from the events before this one. Drop any copy, and read them again."""

    message_id: str
    type: Literal["redacted"] = "redacted"


class TakeoverEvent(DurableEvent, frozen=True):
    """The operator `by` has taken the session over, and the agent is silent."""

    by: str
    type: Literal["taken_over"] = "taken_over"


class HandbackEvent(DurableEvent, frozen=True):
    """The agent has the session again."""

    type: Literal["handed_back"] = "handed_back"


class RatingEvent(DurableEvent, frozen=True):
    """Someone gave, changed or withdrew their opinion of a reply. `by` is `None` for the user."""

    message_id: str
    rating: e.Rating | None
    comment: str | None
    by: str | None
    type: Literal["rated"] = "rated"


class DeferredEvent(DurableEvent, frozen=True):
    """A call goes on in the background. Its one `tool_result` comes later."""

    id: str
    name: str
    type: Literal["deferred"] = "deferred"


class BackgroundWait(DurableEvent, frozen=True):
    """The background call `id` waits for these answers. No turn is suspended by that."""

    id: str
    pending: list[Pending]
    type: Literal["background_wait"] = "background_wait"


class ReminderEvent(DurableEvent, frozen=True):
    """A wait has gone unanswered for its `remind_after`."""

    wait: Pending
    type: Literal["reminder"] = "reminder"


class ResolvedEvent(DurableEvent, frozen=True):
    """What became of the call `id`, whose result was `unknown`. With `failed`, its body raised."""

    id: str
    name: str
    happened: bool
    output: Any
    by: str | None
    failed: bool = False
    type: Literal["resolved"] = "resolved"


class QueuedEvent(DurableEvent, frozen=True):
    """A message came while a turn ran. It follows that turn, as a `message` with the same id."""

    message: Message
    type: Literal["queued"] = "queued"


class WithdrawnEvent(DurableEvent, frozen=True):
    """Messages that were queued, or held behind a wait, are taken back before they had a reply."""

    message_ids: tuple[str, ...]
    type: Literal["withdrawn"] = "withdrawn"


class HandoffEvent(DurableEvent, frozen=True):
    """This agent is in charge of the session from now on."""

    agent: str
    type: Literal["handed_off"] = "handed_off"


class ScheduledEvent(DurableEvent, frozen=True):
    """A timer is set for `due`, in Unix seconds. With `unless_reply` a user's message drops it."""

    key: str
    text: str
    due: float
    unless_reply: bool
    type: Literal["scheduled"] = "scheduled"


class UnscheduledEvent(DurableEvent, frozen=True):
    """A timer has `fired`, or was dropped: by name, or by a user's message."""

    key: str
    fired: bool
    type: Literal["unscheduled"] = "unscheduled"


# Its result may hold a tool's own object, so this event alone can be in a cycle.
class TurnFinished(DurableEvent, Generic[OutputT], frozen=True, gc=True):
    """The last event of every run, a suspended one too."""

    result: Result[OutputT]
    type: Literal["turn_finished"] = "turn_finished"


class Deleted(DurableEvent, frozen=True):
    """The session is deleted. Only the feed has this, and `at` is when it was found out.

    `log_id` tells it from the deletion of another session of the same name, where it is known.
    """

    log_id: str = ""
    type: Literal["deleted"] = "deleted"


class TextDelta(_Event, frozen=True):
    """More text. `attempt` is the id of its message, or of its terminal call."""

    attempt: str
    text: str
    type: Literal["text_delta"] = "text_delta"


class ThinkingDelta(_Event, frozen=True):
    """More of the model's reasoning."""

    attempt: str
    text: str
    type: Literal["thinking_delta"] = "thinking_delta"


class ArgsDelta(_Event, frozen=True):
    """More of the JSON arguments of the call `id`."""

    attempt: str
    text: str
    id: str
    name: str
    client: bool = False
    type: Literal["args_delta"] = "args_delta"


class ToolProgress(_Event, frozen=True):
    """A running tool's report. `attempt` and `id` are both the call's id."""

    attempt: str
    id: str
    name: str
    message: Any
    done: float | None = None
    total: float | None = None
    type: Literal["tool_progress"] = "tool_progress"


class Retracted(_Event, frozen=True):
    """Every delta so far with this `attempt` is taken back."""

    attempt: str
    type: Literal["retracted"] = "retracted"


class SubagentEvent(_Event, frozen=True):
    """An event of the sub-agent that runs for the call `id`. Its own log has the durable ones.

    If the event is durable, this has its `user`, `session` and `at` too.
    """

    id: str
    name: str
    event: "Event"
    type: Literal["subagent"] = "subagent"

    @property
    def innermost(self) -> "Event":
        """The event itself, however deep the sub-agent is."""
        return self.event.innermost if isinstance(self.event, SubagentEvent) else self.event

    @property
    def user(self) -> str:
        """Whose session it is."""
        return self._durable.user

    @property
    def session(self) -> str:
        """The session that the sub-agent works for."""
        return self._durable.session

    @property
    def at(self) -> float:
        """The event's time, in Unix seconds."""
        return self._durable.at

    @property
    def seq(self) -> int:
        """From the feed, the event's `seq` in the sub-agent's own log.

        Elsewhere it has none, since a stream's latest `seq` is where `follow` goes on from.
        """
        if not hasattr(self, "_origin"):
            raise AttributeError("Outside the feed, a sub-agent's seq is `event.innermost.seq`.")
        return self._durable.seq

    @property
    def _durable(self) -> DurableEvent:
        if not isinstance(event := self.innermost, DurableEvent):
            raise AttributeError(f"A {event.type} event is not stored, and has no place in a log.")
        return event


_Progress = (
    TurnStarted | TurnResumed | MessageEvent | ToolCallEvent | ToolResultEvent | Suspended
    | AnswerEvent | CompactionEvent | RewindEvent | TakeoverEvent | HandbackEvent
    | RatingEvent | RedactionEvent
    | DeferredEvent | BackgroundWait | ReminderEvent | ResolvedEvent | QueuedEvent | HandoffEvent
    | ScheduledEvent | UnscheduledEvent | WithdrawnEvent
)  # fmt: skip
Delta = TextDelta | ThinkingDelta | ArgsDelta
Provisional = Delta | ToolProgress | Retracted | SubagentEvent
Durable = _Progress | TurnFinished[Any]
Event = Durable | Provisional
"""Any event of a stream. Its `type` says which."""
FeedEvent = Durable | SubagentEvent | Deleted
EventOf = _Progress | TurnFinished[OutputT] | Provisional
"""An event of an agent with this type of output."""


def identify(events: Iterable[FeedEvent], origin: str) -> None:
    """Give events their `feed_id`. `origin` tells their log from any other."""
    for event in events:
        force_setattr(event, "_origin", origin)


def in_place_of(old: Event, new: Durable) -> FeedEvent:
    """A later reading of an event, in the same `subagent` events and with the same `feed_id`."""
    event: FeedEvent = new
    if isinstance(old, SubagentEvent):
        event = old.replace(event=in_place_of(old.event, new))
    if origin := getattr(old, "_origin", ""):
        identify([event], origin)
    return event


def feed_json(event: FeedEvent) -> dict[str, Any]:
    """An event of the feed as a JSON object, with its `feed_id`."""
    place = {"seq": event.seq, "at": event.at, "user": event.user, "session": event.session}
    return {"feed_id": event.feed_id, **place, **to_builtins(event)}


def events_of(entry: e.Entry, position: int, user: str, session: str) -> list[Durable]:
    """The events of the entry at this position, counted from 1."""
    if type(entry) is e.Started:  # for the entries of every turn, `match` is too slow
        return []
    seq, at = position * SEQ_STRIDE, entry.at
    if type(entry) is e.Settled:
        r = entry.result
        return [
            ToolResultEvent(
                seq, at, user, session, r.id, r.name, r.status, r.output, r.reason, r.media,
                r.withheld, r.answer, entry.started_at, r.partial, r.edited_args, r.client,
                r.may_have_run,
            )
        ]  # fmt: skip
    if type(entry) is e.Replied:
        message, usage = entry.message, entry.itemized_usage
        events: list[Durable] = [
            MessageEvent(seq, at, user, session, message, usage, entry.started_at)
        ]
        for c in message.content:
            if type(c) is ToolCall:
                event = ToolCallEvent(
                    seq + len(events), at, user, session,
                    c.id, c.name, c.args, message.id, c.id in entry.terminal, c.client,
                )  # fmt: skip
                events.append(event)
        return events
    if type(entry) is e.Said:
        if entry.resolved:
            return _rarer_events_of(entry.resolved, (seq, at, user, session))
        return [MessageEvent(seq, at, user, session, entry.message)]
    if type(entry) is e.Began:
        return [TurnStarted(seq, at, user, session, entry.turn, entry.agent, entry.overlaps)]
    if type(entry) is e.Ended:
        result = entry.result.located(user, session)
        finished = TurnFinished(seq + 1, at, user, session, result)
        if result.pending:
            return [Suspended(seq, at, user, session, result.pending), finished]
        return [finished]
    return _rarer_events_of(entry, (seq, at, user, session))


def _rarer_events_of(entry: e.Entry, head: tuple[int, float, str, str]) -> list[Durable]:
    user, session = head[2:]
    match entry:
        case e.Resumed():
            return [TurnResumed(*head, entry.turn, entry.cause)]
        case e.Answered():
            return [AnswerEvent(*head, entry.answer)]
        case e.Compacted():
            return [CompactionEvent(*head, entry.summary)]
        case e.Rewound():
            return [RewindEvent(*head, entry.turn)]
        case e.Redacted():
            return [RedactionEvent(*head, entry.message_id)]
        case e.Assigned(operator=by) if by != e.ERASURE:
            return [HandbackEvent(*head) if by is None else TakeoverEvent(*head, by)]
        case e.Rated():
            return [RatingEvent(*head, entry.message_id, entry.rating, entry.comment, entry.by)]
        case e.Waited(pending=waits) if waits and waits[0].background:
            return [BackgroundWait(*head, entry.id, located(waits, user, session))]
        case e.Deferred():
            return [DeferredEvent(*head, entry.id, entry.name)]
        case e.Overdue():
            return [ReminderEvent(*head, located([entry.wait], user, session)[0])]
        case e.Resolved(answer=a):
            return [
                ResolvedEvent(*head, a.id, entry.name, a.happened, a.output, a.by, entry.failed)
            ]
        case e.Queued():
            return [QueuedEvent(*head, entry.message)]
        case e.Withheld(withdrawn=ids) if ids:
            return [WithdrawnEvent(*head, ids)]
        case e.HandedOff():
            return [HandoffEvent(*head, entry.name)]
        case e.Scheduled():
            return [ScheduledEvent(*head, entry.key, entry.text, entry.due, entry.unless_reply)]
        case e.Unscheduled():
            return [UnscheduledEvent(*head, entry.key, entry.fired)]
        case _:
            return []
