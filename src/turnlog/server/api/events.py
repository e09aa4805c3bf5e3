"""Session events: the log's events in the API's vocabulary."""

from collections.abc import Iterator
from typing import Any, Literal, assert_never

from msgspec import Struct
from msgspec.structs import asdict

from turnlog import (
    Answer,
    Approve,
    Deny,
    Key,
    Media,
    Message,
    Pending,
    Result,
    Sessions,
    Source,
)
from turnlog import events as ev
from turnlog.server.policy import View
from turnlog.server.tail import tails
from turnlog.session.conversation import (
    Item,
    MessageItem,
    Projection,
    WaitItem,
    is_news,
    reasoning_of,
)
from turnlog.session.entries import Rating
from turnlog.session.messages import Role
from turnlog.session.usage import Tokens

STRIDE = 10  # an `event_id` is the `seq` of its source times this, plus its place among those


class Wait(Pending, frozen=True, omit_defaults=False):
    """A call that waits. This caller may answer it if `answerable`, and edit it if `editable`."""

    answerable: bool = False
    editable: bool = False


class Ending(Struct):
    """How a run ended. `output` is what a terminal tool returned."""

    turn: int
    reason: str
    stop_reason: str | None
    text: str
    output: Any
    usage: Tokens
    pending: list[Wait]
    sources: tuple[Source, ...]


def wait_of(wait: Pending, view: View) -> Wait:
    """A wait, as this caller is told of it."""
    answerable = view.is_answerable(wait)
    editable = answerable and view.may_edit(wait)
    return Wait(**asdict(view.wait(wait)), answerable=answerable, editable=editable)


def ending_of(result: Result[Any], view: View) -> Ending:
    """A result, as this caller is told of it."""
    r = view.result(result)
    pending = [wait_of(wait, view) for wait in r.pending]
    return Ending(
        r.turn, r.reason, r.stop_reason, r.text, r.value, r.usage.tokens, pending, r.sources
    )


def media_of(message: Message) -> list[Media]:
    """A message's attachments."""
    return [block for block in message.content if type(block) is Media]


class _Event(Struct, kw_only=True):
    event_id: int = 0
    at: float = 0


class _Said(_Event):
    message_id: str
    text: str
    media: list[Media]
    by: str | None


class UserMessage(_Said, tag="user.message"):
    """A message to the agent. `by` names an operator who wrote it in the user's place."""


class AgentMessage(_Said, tag="agent.message"):
    """The model's text, a terminal tool's answer, or with `by` an operator's reply.

    One that is `revised` replaces the earlier one with its `message_id`, if there is one. One that
    is `interrupted` was cut short.
    """

    revised: bool = False
    interrupted: bool = False
    sources: tuple[Source, ...] = ()


class SystemMessage(_Said, tag="system.message"):
    """A note from the application. Only operators get it."""


class MessageQueued(_Said, tag="session.message_queued"):
    """A message came while a turn ran. It follows that turn, with the same `message_id`."""

    role: Role


class MessagesWithdrawn(_Event, tag="session.messages_withdrawn"):
    """Messages that were queued or held are taken back. Read the conversation again."""

    message_ids: tuple[str, ...]


class AgentThinking(_Event, tag="agent.thinking"):
    """The model's reasoning."""

    message_id: str
    text: str


class ToolUse(_Event, tag="agent.tool_use"):
    """The model asked for a tool. `input` is null if it is hidden or broken."""

    id: str
    name: str
    input: dict[str, Any] | None
    message_id: str
    terminal: bool


class ToolOutcome(_Event, tag="agent.tool_result"):
    """A call was settled. A call that waits has no such event.

    If it is `partial`, the call had done some work before its wait ended, and that work stands.
    If it `may_have_run`, it had been handed out for an external result when it was ended.
    """

    tool_use_id: str
    name: str
    status: str
    output: Any
    reason: str | None
    media: tuple[Media, ...]
    withheld: bool
    started_at: float | None
    partial: bool
    may_have_run: bool


class ToolDeferred(_Event, tag="agent.tool_deferred"):
    """A call goes on in the background. Its one `agent.tool_result` comes later."""

    tool_use_id: str
    name: str


class ToolResolved(_Event, tag="agent.tool_resolved"):
    """What became of a call whose result was `unknown`. With `failed`, its body raised."""

    tool_use_id: str
    name: str
    happened: bool
    failed: bool
    output: Any
    by: str | None


class HandedOff(_Event, tag="agent.handed_off"):
    """This agent is in charge of the session from now on."""

    agent: str


class TimerChanged(_Event, tag="session.timer"):
    """A timer is set, has fired, or is dropped. Only operators get it."""

    key: str
    status: Literal["set", "fired", "dropped"]
    text: str | None = None
    due: float | None = None
    unless_reply: bool = False


class Reminder(_Event, tag="session.reminder"):
    """A wait has gone unanswered for its `remind_after`."""

    wait: Wait


class ToolConfirmation(_Event, tag="user.tool_confirmation"):
    """A wait was approved, perhaps with new `input`, or denied."""

    tool_use_id: str
    wait_id: str
    approved: bool
    by: str | None
    input: dict[str, Any] | None = None
    reason: str | None = None


class CustomToolResult(_Event, tag="user.custom_tool_result"):
    """An external call was given its result, which `agent.tool_result` holds."""

    tool_use_id: str
    wait_id: str
    by: str | None


class RequiresAction(_Event, tag="session.requires_action"):
    """These calls wait for an answer."""

    pending: list[Wait]


class Running(_Event, tag="session.status_running"):
    """A run begins. Its cause is `start`, `answer`, `message`, `deadline`, `retry` or `crash`."""

    turn: int
    cause: str


class Idle(_Event, tag="session.status_idle"):
    """A run has ended: the turn is over, or suspended."""

    result: Ending


class Compacted(_Event, tag="session.compacted"):
    """The model now sees a summary in place of older messages. Only operators get it."""

    summary: str


class Rewound(_Event, tag="session.rewound"):
    """The turns from `turn` on are no longer part of the conversation."""

    turn: int


class Redacted(_Event, tag="session.redacted"):
    """A message was removed from the events before this one. Read the conversation again."""

    message_id: str


class OperatorChanged(_Event, tag="session.operator_changed"):
    """An operator has taken the session over; with a null `operator`, the agent has it back."""

    operator: str | None


class Rated(_Event, tag="session.rated"):
    """Someone gave, changed or withdrew their opinion of a reply. `by` is null for the user."""

    message_id: str
    rating: Rating | None
    comment: str | None
    by: str | None


class RequestStart(_Event, tag="span.model_request_start"):
    """When the request for a reply began. It is stored with the reply."""

    message_id: str


class RequestEnd(_Event, tag="span.model_request_end"):
    """The reply is whole."""

    message_id: str
    model: str | None
    usage: Tokens


class Delta(Struct, tag="agent.delta"):
    """More of the message `message_id`. It is provisional, and has no id."""

    message_id: str
    kind: Literal["text", "thinking"]
    text: str


class Retraction(Struct, tag="agent.retracted"):
    """The deltas so far of `message_id` are taken back."""

    message_id: str


SessionEvent = (
    UserMessage | AgentMessage | SystemMessage | AgentThinking | ToolUse | ToolOutcome
    | ToolConfirmation | CustomToolResult | RequiresAction | Running | Idle | Compacted | Rewound
    | OperatorChanged | Rated | Redacted | RequestStart | RequestEnd | MessageQueued
    | ToolDeferred | ToolResolved | HandedOff | TimerChanged | Reminder | MessagesWithdrawn
)  # fmt: skip
Provisional = Delta | Retraction


def seq_before(event_id: int) -> int:
    """The `after` that reads the log from the source of this event on."""
    return max(event_id // STRIDE - 1, 0)


class SessionEvents:
    """Encodes a log for one caller, from just past the id `after`.

    The view knows who has the session as of the id `head`, and learns of later takeovers.
    """

    def __init__(self, view: View, after: int, head: int) -> None:
        self.view, self.after, self._head = view, after, head
        self._projection = Projection()

    async def look_back(self, sessions: Sessions, key: Key) -> list[ev.Durable]:
        """Read and return the turn up to `after`, since what follows may change its items."""
        tail = await anext(tails(sessions, key, seq_before(self.after)))
        self._projection = Projection(self.view.events(tail))
        return tail

    def encode(self, event: ev.Durable) -> tuple[list[SessionEvent], list[Item]]:
        """The session events for the log's next event, and the items that it adds or changes."""
        if (shown := self.view.durable(event)) is None:
            return [], []
        items, found = self._projection.apply(shown), []
        if isinstance(event, ev.TakeoverEvent | ev.HandbackEvent):
            items += self._projection.open_waits  # since others may answer them now
            if event.seq * STRIDE > self._head:
                self.view = self.view.during(getattr(event, "by", None))
        first = -1 if isinstance(event, ev.TurnFinished) else 0  # a revision precedes the end
        for place, each in enumerate(_mapped(shown, items, self.view), first):
            if each and (event_id := event.seq * STRIDE + place) > self.after:
                each.event_id, each.at = event_id, each.at or event.at
                found.append(each)
        return found, items


def _mapped(event: ev.Durable, items: list[Item], view: View) -> Iterator[SessionEvent | None]:
    """A `None` keeps the place of what is absent, so an event has the same id for every caller."""
    news = (item for item in items if isinstance(item, MessageItem) and is_news(item, event))
    said = next(map(_said, news), None)
    match event:
        case ev.MessageEvent(message=message, usage=usage):
            thinking = reasoning_of(message)
            yield RequestStart(message.id, at=event.started_at or event.at) if usage else None
            yield AgentThinking(message.id, thinking) if thinking else None
            yield said
            yield RequestEnd(message.id, message.model, usage.tokens) if usage else None
        case ev.ToolCallEvent():
            yield ToolUse(event.id, event.name, event.args, event.message_id, event.terminal)
        case ev.ToolResultEvent():
            outcome = event.status, event.output, event.reason, event.media, event.withheld
            progress = event.started_at, event.partial, event.may_have_run
            yield ToolOutcome(event.id, event.name, *outcome, *progress)
            yield said
        case ev.Suspended() | ev.BackgroundWait():
            yield RequiresAction([wait_of(wait, view) for wait in event.pending])
        case ev.AnswerEvent(answer=answer):
            calls = (item.wait.call_id for item in items if isinstance(item, WaitItem))
            yield _answer(next(calls, answer.id), answer)
        case ev.TurnStarted():
            yield Running(event.turn, "start")
        case ev.TurnResumed():
            yield Running(event.turn, event.cause)
        case ev.TurnFinished():
            yield said
            yield Idle(ending_of(event.result, view))
        case ev.CompactionEvent():
            yield Compacted(event.summary)
        case ev.RewindEvent():
            yield Rewound(event.turn)
        case ev.RedactionEvent():
            yield Redacted(event.message_id)
        case ev.TakeoverEvent():
            yield OperatorChanged(event.by)
        case ev.HandbackEvent():
            yield OperatorChanged(None)
        case ev.QueuedEvent(message=m):
            yield MessageQueued(m.id, m.text, media_of(m), m.by, m.role)
        case ev.WithdrawnEvent():
            yield MessagesWithdrawn(event.message_ids)
        case ev.DeferredEvent():
            yield ToolDeferred(event.id, event.name)
        case ev.ResolvedEvent():
            found = event.happened, event.failed, event.output, event.by
            yield ToolResolved(event.id, event.name, *found)
        case ev.HandoffEvent():
            yield HandedOff(event.agent)
        case ev.ScheduledEvent():
            yield TimerChanged(event.key, "set", event.text, event.due, event.unless_reply)
        case ev.UnscheduledEvent():
            yield TimerChanged(event.key, "fired" if event.fired else "dropped")
        case ev.ReminderEvent():
            yield Reminder(wait_of(event.wait, view))
        case ev.RatingEvent():
            yield Rated(event.message_id, event.rating, event.comment, event.by)
        case _:
            assert_never(event)


def _said(item: MessageItem) -> SessionEvent | None:
    message = item.message
    text, media = message.text, media_of(message)
    if not (text or media or item.revised):
        return None
    if message.role == "assistant":
        marks = item.revised, message.interrupted
        return AgentMessage(message.id, text, media, message.by, *marks, message.sources)
    kind = UserMessage if message.role == "user" else SystemMessage
    return kind(message.id, text, media, message.by)


def _answer(call_id: str, answer: Answer) -> SessionEvent:
    match answer:
        case Approve():
            return ToolConfirmation(call_id, answer.id, True, answer.by, input=answer.args)
        case Deny():
            return ToolConfirmation(call_id, answer.id, False, answer.by, reason=answer.reason)
    return CustomToolResult(call_id, answer.id, answer.by)
