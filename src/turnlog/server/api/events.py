"""Session events: the log's events in the API's vocabulary. Each maps from one, with no memory."""

from collections.abc import Iterator
from typing import Any, Literal, assert_never

from msgspec import Struct
from msgspec.structs import asdict

from turnlog import Approve, Deny, Media, Pending, Provide, Result, Thinking, Usage
from turnlog import events as ev
from turnlog.server.policy import View

STRIDE = 10  # an `event_id` is the `seq` of its source times this, plus its place among those


class Wait(Pending, frozen=True, omit_defaults=False):
    """A call that waits. `answerable` says whether this caller may answer it."""

    answerable: bool = False


class Ending(Struct):
    """How a run ended. `output` is what a terminal tool returned."""

    turn: int
    reason: str
    stop_reason: str | None
    text: str
    output: Any
    usage: Usage
    pending: list[Wait]


def wait_of(wait: Pending, view: View) -> Wait:
    """A wait, as this caller is told of it."""
    return Wait(**asdict(view.wait(wait)), answerable=view.may_answer(wait))


def ending_of(result: Result[Any], view: View) -> Ending:
    """A result, as this caller is told of it."""
    r = view.result(result)
    pending = [wait_of(wait, view) for wait in r.pending]
    return Ending(r.turn, r.reason, r.stop_reason, r.text, r.value, r.usage, pending)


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
    """The model's text, a terminal tool's answer, or with `by` an operator's reply."""


class SystemMessage(_Said, tag="system.message"):
    """A note from the application. Only operators get it."""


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
    """A call was settled. A call that waits has no such event."""

    tool_use_id: str
    name: str
    status: str
    output: Any
    reason: str | None
    media: tuple[Media, ...]
    withheld: bool
    started_at: float | None


class ToolConfirmation(_Event, tag="user.tool_confirmation"):
    """A wait was approved, perhaps with new `input`, or denied."""

    tool_use_id: str
    approved: bool
    by: str | None
    input: dict[str, Any] | None = None
    reason: str | None = None


class CustomToolResult(_Event, tag="user.custom_tool_result"):
    """An external call was given its result, which `agent.tool_result` holds."""

    tool_use_id: str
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


class RequestStart(_Event, tag="span.model_request_start"):
    """When the request for a reply began. It is stored with the reply."""

    message_id: str


class RequestEnd(_Event, tag="span.model_request_end"):
    """The reply is whole."""

    message_id: str
    model: str | None
    usage: Usage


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
    | RequestStart | RequestEnd
)  # fmt: skip
Provisional = Delta | Retraction

_SAID: dict[str, type[UserMessage | AgentMessage | SystemMessage]] = {
    "user": UserMessage,
    "assistant": AgentMessage,
    "system": SystemMessage,
}


def seq_before(event_id: int) -> int:
    """The `after` that reads the log from the source of this event on."""
    return max(event_id // STRIDE - 1, 0)


def session_events(event: ev.Durable, view: View, after: int) -> list[SessionEvent]:
    """What this caller gets for one durable event, less what is not past the id `after`."""
    shown, found = view.durable(event), []
    for place, each in enumerate(_mapped(shown, view) if shown else ()):
        if each and (event_id := event.seq * STRIDE + place) > after:
            each.event_id, each.at = event_id, each.at or event.at
            found.append(each)
    return found


def _mapped(event: ev.Durable, view: View) -> Iterator[SessionEvent | None]:
    match event:
        case ev.MessageEvent():
            yield from _message(event)
        case ev.ToolCallEvent():
            yield ToolUse(event.id, event.name, event.args, event.message_id, event.terminal)
        case ev.ToolResultEvent():
            outcome = event.status, event.output, event.reason, event.media, event.withheld
            yield ToolOutcome(event.id, event.name, *outcome, event.started_at)
            yield AgentMessage(event.id, event.answer, [], None) if event.answer else None
        case ev.Suspended():
            yield RequiresAction([wait_of(wait, view) for wait in event.pending])
        case ev.AnswerEvent():
            yield _answer(event.answer)
        case ev.TurnStarted():
            yield Running(event.turn, "start")
        case ev.TurnResumed():
            yield Running(event.turn, event.cause)
        case ev.TurnFinished():
            yield Idle(ending_of(event.result, view))
        case ev.CompactionEvent():
            yield Compacted(event.summary)
        case ev.RewindEvent():
            yield Rewound(event.turn)
        case ev.TakeoverEvent() | ev.HandbackEvent():
            pass
        case _:
            assert_never(event)


def _message(event: ev.MessageEvent) -> Iterator[SessionEvent | None]:
    """A `None` keeps the place of what is absent, so an event has the same id for every caller."""
    message, usage, text = event.message, event.usage, event.text
    thinking = "".join(block.text for block in message.content if type(block) is Thinking)
    media = [block for block in message.content if type(block) is Media]
    yield RequestStart(message.id, at=event.started_at or event.at) if usage else None
    yield AgentThinking(message.id, thinking) if thinking else None
    yield _SAID[message.role](message.id, text, media, message.by) if text or media else None
    yield RequestEnd(message.id, message.model, usage) if usage else None


def _answer(answer: Approve | Deny | Provide) -> SessionEvent:
    match answer:
        case Approve():
            return ToolConfirmation(answer.id, True, answer.by, input=answer.args)
        case Deny():
            return ToolConfirmation(answer.id, False, answer.by, reason=answer.reason)
    return CustomToolResult(answer.id, answer.by)
