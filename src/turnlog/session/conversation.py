"""The conversation as people are shown it: the one projection of a log that front ends encode.

It is a fold of durable events, so it serves a stored log, a follower and a running turn alike. To
show a caller less, filter the events first.

A new kind of item is a record here, a member of `Item`, and a case in `Projection.apply`. The
type checker then names each encoder that has yet to say what it does with it.
"""

from collections.abc import Iterable
from typing import Any, Literal, assert_never

from turnlog.session import events as ev
from turnlog.session.answers import Answer, Pending
from turnlog.session.entries import Rating
from turnlog.session.messages import Message, Record, Source, Thinking, ToolResult, Usage, with_text
from turnlog.session.result import Result
from turnlog.session.sources import still_cited


class _Item(Record, frozen=True, gc=False):
    """A part of the conversation. A later state of it has the same `id`, and keeps its place.

    Attributes:
        seq: The `seq` of the event that added it, as `at` is that event's time.
        turn: The turn that it belongs to. What comes between turns has none.
    """

    id: str
    seq: int
    at: float
    turn: int | None


class StartItem(_Item, frozen=True):
    """A turn begins, with the cause `start`; or goes on, for a cause that `TurnResumed` names."""

    cause: str


class MessageItem(_Item, frozen=True):
    """Something that was said: by a user, the model, a terminal tool, an operator or the system.

    Attributes:
        usage: What the model spent on it, as `started_at` is when its request began.
        call_id: The terminal call whose answer it is.
        revised: Its text comes from the turn's result: a middleware changed or supplied it.
    """

    message: Message
    usage: Usage | None = None
    started_at: float | None = None
    call_id: str | None = None
    revised: bool = False


class CallItem(_Item, frozen=True):
    """A tool call. It has no `result` while it runs or waits.

    Attributes:
        args: What the model asked for, or `None` if that is broken or hidden.
        background: It has left its turn, and goes on beside the conversation.
        settled_seq: The `seq` of its result, as `settled_at` is the time of that.
    """

    call_id: str
    name: str
    args: dict[str, Any] | None = None
    terminal: bool = False
    result: ToolResult | None = None
    started_at: float | None = None
    settled_at: float | None = None
    settled_seq: int = 0
    background: bool = False


class WaitItem(_Item, frozen=True):
    """A call's wait, here or in a sub-agent. One that is `closed` ended with no answer."""

    wait: Pending
    status: Literal["open", "answered", "closed"] = "open"
    answer: Answer | None = None
    ended_at: float | None = None


class SummaryItem(_Item, frozen=True):
    """From here on the model sees `summary` in place of older messages."""

    summary: str


class TakeoverItem(_Item, frozen=True):
    """An operator takes the session over; with no `operator`, the agent has it back."""

    operator: str | None


class RatingItem(_Item, frozen=True):
    """One person's opinion of a reply. With no `rating` and no `comment`, it is withdrawn."""

    message_id: str
    rating: Rating | None
    comment: str | None
    by: str | None


class EndItem(_Item, frozen=True):
    """A turn is over. One that is only suspended has open waits instead."""

    result: Result[Any]


Item = (
    StartItem | MessageItem | CallItem | WaitItem | SummaryItem | TakeoverItem | RatingItem
    | EndItem
)  # fmt: skip


class Projection:
    """Turns events into items, from any point in a log. It keeps only what may still change.

    Attributes:
        turn: The turn that runs or waits, as far as the events have told.
        reply: What the latest turn has said last, unless calls came after that.
    """

    def __init__(self, events: Iterable[ev.Durable] = ()) -> None:
        self.turn: int | None = None
        self.reply: MessageItem | None = None
        self._calls: dict[str, CallItem] = {}
        self._waits: dict[str, WaitItem] = {}  # by call, which has one wait at a time
        self._call_ids: dict[str, str] = {}  # by the id of their wait
        self._sources: tuple[Source, ...] = ()  # of the latest reply, for its terminal call
        self._supplied: MessageItem | None = None  # a last message that may be a middleware's
        self._owners: dict[str, str] = {}  # the background call that each such wait is within
        self._knows_reply = False  # so that a `reply` of None is not just for lack of events
        for event in events:
            self.apply(event)

    def apply(self, event: ev.Durable) -> list[Item]:
        """Take in the next event. Returns the items that it added or changed, as they now are."""
        match event:
            case ev.MessageEvent():
                return [self._said(event)]
            case ev.ToolCallEvent(id=id):
                head = self._head("call", event)
                self._calls[id] = CallItem(*head, id, event.name, event.args, event.terminal)
                return [self._calls[id]]
            case ev.ToolResultEvent():
                return self._settled(event)
            case ev.TurnStarted():
                self.turn, self.reply, self._knows_reply = event.turn, None, True
                return [StartItem(*self._head("start", event), "start")]
            case ev.TurnResumed():
                self.turn = event.turn
                return [StartItem(*self._head("start", event), event.cause)]
            case ev.TurnFinished():
                return [] if event.result.reason == "suspended" else self._finished(event)
            case ev.Suspended():
                return self._waiting(event, None)
            case ev.AnswerEvent():
                return self._answered(event)
            case ev.CompactionEvent():
                return [SummaryItem(*self._head("summary", event), event.summary)]
            case ev.TakeoverEvent():
                return [TakeoverItem(*self._head("takeover", event), event.by)]
            case ev.HandbackEvent():
                return [TakeoverItem(*self._head("takeover", event), None)]
            case ev.RatingEvent(message_id=reply, by=by):
                head = (f"rating:{reply}:{by or ''}", event.seq, event.at, None)
                return [RatingItem(*head, reply, event.rating, event.comment, by)]
            case ev.DeferredEvent(id=id):
                call = self._calls.get(id) or CallItem(*self._head("call", event), id, event.name)
                self._calls[id] = call.replace(background=True)
                return [self._calls[id]]
            case ev.BackgroundWait():
                return self._waiting(event, event.id)
            case (
                ev.ReminderEvent()
                | ev.ResolvedEvent()
                | ev.QueuedEvent()
                | ev.HandoffEvent()
                | ev.ScheduledEvent()
                | ev.UnscheduledEvent()
            ):
                return []
            case ev.RewindEvent():
                self.reply = None
                return []
            case ev.RedactionEvent():
                return []
            case _:
                assert_never(event)

    def _said(self, event: ev.MessageEvent) -> Item:
        head = self._head("message", event)
        item = MessageItem(*head, event.message, event.usage, event.started_at)
        if event.usage is not None:  # the model's own, and not an operator's
            self.reply, self._knows_reply = None if event.message.calls else item, True
            self._sources = event.message.sources
        is_supplied = event.role == "assistant" and event.usage is None and not event.message.by
        self._supplied = item if is_supplied and self.turn else None
        return item

    def _settled(self, event: ev.ToolResultEvent) -> list[Item]:
        call = self._calls.pop(event.id, None)
        call = (call or CallItem(*self._head("call", event), event.id, event.name)).replace(
            result=_result_of(event),
            started_at=event.started_at,
            settled_at=event.at,
            settled_seq=event.seq,
        )
        own = [event.id] if event.id in self._waits else []
        own = own or (self._waits_of(event.id) if self._owners else [])
        changed = [*self._close(own, event), call]
        self._knows_reply |= not call.background
        if event.answer:
            sources = still_cited(self._sources, event.answer)
            sources += tuple(source for source in self._sources if source.tool is None)
            message = Message.assistant(event.answer, id=event.id).replace(sources=sources)
            self.reply = MessageItem(*self._head("message", event), message, call_id=event.id)
            changed.append(self.reply)
        return changed

    def _waiting(self, event: ev.Suspended | ev.BackgroundWait, owner: str | None) -> list[Item]:
        """It lists all that waits in the turn, or in one background call, so the rest has ended."""
        # In format 1, an approved call waits for its result under the id of its approval.
        listed = {f"{wait.kind}:{wait.id}": wait for wait in event.pending}
        gone = [id for id in self._waits_of(owner) if self._waits[id].id not in listed]
        changed = self._close(gone, event)
        for id, wait in listed.items():
            if wait.call_id not in self._waits:
                self._waits[wait.call_id] = WaitItem(id, event.seq, event.at, self.turn, wait)
                changed.append(self._waits[wait.call_id])
            if owner:
                self._owners[wait.call_id] = owner
        self._call_ids = {item.wait.id: call_id for call_id, item in self._waits.items()}
        return changed

    def _waits_of(self, owner: str | None) -> list[str]:
        return [id for id in self._waits if self._owners.get(id) == owner]

    def _answered(self, event: ev.AnswerEvent) -> list[Item]:
        answer = event.answer  # a result may name the call, and not its wait
        if item := self._waits.pop(self._call_ids.get(answer.id, answer.id), None):
            return [item.replace(status="answered", answer=answer, ended_at=event.at)]
        return []

    def _close(self, ids: list[str], event: ev.Durable) -> list[Item]:
        return [self._waits.pop(id).replace(status="closed", ended_at=event.at) for id in ids]

    def _finished(self, event: ev.TurnFinished[Any]) -> list[Item]:
        changed = self._close(self._waits_of(None), event)
        supplied, self._supplied = self._supplied, None
        if supplied and supplied.message.text == event.result.text:
            self.reply = supplied
        if revised := self._revised(event):
            self.reply = revised
            changed.append(revised)
        changed.append(EndItem(*self._head("end", event), event.result))
        self.turn = None
        return changed

    def _revised(self, event: ev.TurnFinished[Any]) -> MessageItem | None:
        """The turn's last words, if its result says something else. The result is the truth."""
        text, reply = event.result.text, self.reply
        if not self._knows_reply or text == (reply.message.text if reply else ""):
            return None
        if not text and event.result.reason not in ("completed", "terminal_tool"):
            return None  # a turn that was cut short has no final text, and takes none back
        if reply is None:
            message = Message.assistant(text, id=f"reply:{event.seq}")
            return MessageItem(*self._head("message", event), message, revised=True)
        content = with_text(reply.message.content, text)
        message = reply.message.replace(content=content, sources=event.result.sources)
        return reply.replace(message=message, revised=True)

    def _head(self, kind: str, event: ev.Durable) -> tuple[str, int, float, int | None]:
        return f"{kind}:{event.seq}", event.seq, event.at, self.turn


class Conversation:
    """The items that stand after some events: a whole log's, or those from a turn's start on.

    Attributes:
        items: In order, each in its latest state.
        rewound: The items that rewinds took back.
        open_turn: The turn that runs or waits, if one does.
    """

    def __init__(self, events: Iterable[ev.Durable] = ()) -> None:
        projection, items = Projection(), dict[str, Item]()
        self.rewound: list[Item] = []
        for event in events:
            for item in projection.apply(event):
                items[item.id] = item
            if isinstance(event, ev.RewindEvent):
                self.rewound += _take_back(items, event.turn)
        self.items, self.open_turn = list(items.values()), projection.turn


def reasoning_of(message: Message) -> str:
    """A message's reasoning."""
    return "".join([block.text for block in message.content if type(block) is Thinking])


def begins_turn(item: Item) -> bool:
    """Whether the item is a turn's first. Nothing before it changes any more, but by a rewind."""
    return isinstance(item, StartItem) and item.cause == "start"


def _take_back(items: dict[str, Item], turn: int) -> list[Item]:
    """If the turn began before the first of the items, all of them came after it, and go."""
    taken: list[Item] = []
    while items and not (taken and begins_turn(taken[-1]) and taken[-1].turn == turn):
        taken.append(items.popitem()[1])
    gone = {item.message.id for item in taken if isinstance(item, MessageItem)}
    for item in reversed(taken):  # an earlier reply may have been rated since
        if isinstance(item, RatingItem) and item.message_id not in gone:
            items[item.id] = item
    return [item for item in reversed(taken) if item.id not in items]


def _result_of(event: ev.ToolResultEvent) -> ToolResult:
    return ToolResult(
        event.id, event.name, event.status, event.output, event.reason, event.media,
        event.withheld, event.edited_args, event.answer, event.partial, event.client,
    )  # fmt: skip
