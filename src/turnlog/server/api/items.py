"""The conversation's items in the API's vocabulary. A client shows them as they are."""

from typing import Any, Literal, assert_never

from msgspec import Struct

from turnlog import Answer, Media, Source, ToolResult
from turnlog.server.api.events import Ending, Wait, ending_of, media_of, wait_of
from turnlog.server.policy import View
from turnlog.session import conversation as c
from turnlog.session.entries import Rating
from turnlog.session.messages import Role
from turnlog.session.usage import Tokens


class _Item(Struct):
    id: str
    at: float
    turn: int | None


class StartItem(_Item, tag="item.start"):
    """A turn begins (`start`) or goes on (`answer`, `message`, `deadline`, `retry`, `crash`)."""

    cause: str


class MessageItem(_Item, tag="item.message"):
    """Something that was said. It replaces the deltas with its `message_id`.

    `call_id` is set for a terminal tool's answer, and `by` for an operator's words. A reply that
    holds only calls has no text. One that is `interrupted` was cut short. One that is `held` is
    queued behind the running turn or a wait. If it comes again with a new `at`, it moves last.
    """

    message_id: str
    role: Role
    text: str
    reasoning: str
    media: list[Media]
    by: str | None
    call_id: str | None
    interrupted: bool
    model: str | None
    usage: Tokens | None
    started_at: float | None
    sources: tuple[Source, ...]
    held: bool


class CallItem(_Item, tag="item.call"):
    """A tool call. `args` is null if hidden or broken, and `result` while it runs or waits.

    One in the `background` goes on beside the conversation, and may get its result turns later.
    """

    call_id: str
    name: str
    args: dict[str, Any] | None
    terminal: bool
    result: ToolResult | None
    started_at: float | None
    settled_at: float | None
    background: bool


class WaitItem(_Item, tag="item.wait"):
    """A call's wait, here or in a sub-agent. One that is `closed` ended with no answer."""

    wait: Wait
    status: Literal["open", "answered", "closed"]
    answer: Answer | None
    ended_at: float | None


class SummaryItem(_Item, tag="item.summary"):
    """From here on the model sees a summary in place of older messages. Only operators get it."""

    summary: str


class TakeoverItem(_Item, tag="item.takeover"):
    """An operator takes the session over; with a null `operator`, the agent has it back."""

    operator: str | None


class RatingItem(_Item, tag="item.rating"):
    """One person's opinion of a reply. With a null `rating` and `comment`, it is withdrawn."""

    message_id: str
    rating: Rating | None
    comment: str | None
    by: str | None


class HandoffItem(_Item, tag="item.handoff"):
    """This agent is in charge from here on."""

    agent: str


class TimerItem(_Item, tag="item.timer"):
    """A timer is set, has fired or is dropped; each is an item. Only operators get it."""

    key: str
    status: Literal["set", "fired", "dropped"]
    text: str | None
    due: float | None
    unless_reply: bool


class ReminderItem(_Item, tag="item.reminder"):
    """A wait has gone unanswered for its `remind_after`."""

    wait: Wait


class ResolutionItem(_Item, tag="item.resolution"):
    """What became of a call whose result is `unknown`. With `failed`, its body raised."""

    call_id: str
    name: str
    happened: bool
    failed: bool
    output: Any
    by: str | None


class EndItem(_Item, tag="item.end"):
    """A turn is over."""

    result: Ending


Item = (
    StartItem | MessageItem | CallItem | WaitItem | SummaryItem | TakeoverItem | RatingItem
    | HandoffItem | TimerItem | ReminderItem | ResolutionItem | EndItem
)  # fmt: skip


def item_of(item: c.Item, view: View) -> Item:
    """An item of this caller's conversation, as they are sent it."""
    head = item.id, item.at, item.turn
    match item:
        case c.StartItem():
            return StartItem(*head, item.cause)
        case c.MessageItem(message=m):
            return MessageItem(
                *head, m.id, m.role, m.text, c.reasoning_of(m), media_of(m), m.by, item.call_id,
                m.interrupted, m.model, item.usage and item.usage.tokens, item.started_at,
                m.sources, item.held is not None,
            )  # fmt: skip
        case c.CallItem():
            # What a terminal tool said is an item of its own, which a middleware may revise.
            result = item.result and item.result.replace(answer=None)
            return CallItem(
                *head, item.call_id, item.name, item.args, item.terminal, result,
                item.started_at, item.settled_at, item.background,
            )  # fmt: skip
        case c.WaitItem():
            wait = wait_of(item.wait, view if item.status == "open" else view.during(None))
            return WaitItem(*head, wait, item.status, item.answer, item.ended_at)
        case c.SummaryItem():
            return SummaryItem(*head, item.summary)
        case c.TakeoverItem():
            return TakeoverItem(*head, item.operator)
        case c.RatingItem():
            return RatingItem(*head, item.message_id, item.rating, item.comment, item.by)
        case c.HandoffItem():
            return HandoffItem(*head, item.agent)
        case c.TimerItem():
            return TimerItem(*head, item.key, item.status, item.text, item.due, item.unless_reply)
        case c.ReminderItem():
            return ReminderItem(*head, wait_of(item.wait, view))
        case c.ResolutionItem():
            return ResolutionItem(
                *head, item.call_id, item.name, item.happened, item.failed, item.output, item.by
            )
        case c.EndItem():
            return EndItem(*head, ending_of(item.result, view))
        case _:
            assert_never(item)
