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
    """A turn begins, with the cause `start`; or goes on, for a cause that `TurnResumed` names.

    If it `overlaps`, items from before it may yet change.
    """

    cause: str
    overlaps: bool = False


class MessageItem(_Item, frozen=True):
    """Something that was said: by a user, the model, a terminal tool, an operator or the system.

    Attributes:
        usage: What the model spent on it, as `started_at` is when its request began.
        call_id: The terminal call whose answer it is.
        revised: Its text comes from the turn's result: a middleware changed or supplied it.
        held: The model cannot read it yet, since it is queued behind the running `turn` or behind
            a `wait`. After the first, it is the one item that moves: to where it is said.
    """

    message: Message
    usage: Usage | None = None
    started_at: float | None = None
    call_id: str | None = None
    revised: bool = False
    held: Literal["turn", "wait"] | None = None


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
    """A call's wait, here or in a sub-agent. One that is `closed` ended with no answer.

    Attributes:
        ended_seq: The `seq` of the event that ended it, as `ended_at` is the time of that.
    """

    wait: Pending
    status: Literal["open", "answered", "closed"] = "open"
    answer: Answer | None = None
    ended_at: float | None = None
    ended_seq: int | None = None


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


class HandoffItem(_Item, frozen=True):
    """This agent is in charge from here on."""

    agent: str


class TimerItem(_Item, frozen=True):
    """A timer is set, in place of any with its key; or it has fired, or is dropped.

    Each of those is an item of its own. Only the first has `text`, `due` and `unless_reply`.
    """

    key: str
    status: Literal["set", "fired", "dropped"]
    text: str | None = None
    due: float | None = None
    unless_reply: bool = False


class ReminderItem(_Item, frozen=True):
    """A wait has gone unanswered for its `remind_after`."""

    wait: Pending


class ResolutionItem(_Item, frozen=True):
    """What became of a call whose result is, and stays, `unknown`."""

    call_id: str
    name: str
    happened: bool
    failed: bool
    output: Any
    by: str | None


class EndItem(_Item, frozen=True):
    """A turn is over. One that is only suspended has open waits instead."""

    result: Result[Any]


Item = (
    StartItem | MessageItem | CallItem | WaitItem | SummaryItem | TakeoverItem | RatingItem
    | HandoffItem | TimerItem | ReminderItem | ResolutionItem | EndItem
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
        self._held: dict[str, MessageItem] = {}  # by their own id; if queued, by their message's
        self._knows_reply = False  # so that a `reply` of None is not just for lack of events
        for event in events:
            self.apply(event)

    @property
    def open_waits(self) -> list[WaitItem]:
        """The waits that have not ended, as far as the events have told."""
        return list(self._waits.values())

    def apply(self, event: ev.Durable) -> list[Item]:
        """Take in the next event. Returns the items that it added or changed, as they now are."""
        match event:
            case ev.MessageEvent():
                return self._said(event)
            case ev.QueuedEvent(message=message):
                item = MessageItem(*self._head("message", event), message, held="turn")
                self._held[message.id] = item
                return [item]
            case ev.ToolCallEvent(id=id):
                head = self._head("call", event)
                self._calls[id] = CallItem(*head, id, event.name, event.args, event.terminal)
                return [self._calls[id]]
            case ev.ToolResultEvent():
                return self._settled(event)
            case ev.TurnStarted():
                self.turn, self.reply, self._knows_reply = event.turn, None, True
                return [StartItem(*self._head("start", event), "start", event.overlaps)]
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
                return [self._calls[id], *self._release()]
            case ev.BackgroundWait():
                return self._waiting(event, event.id)
            case ev.ReminderEvent():
                return [ReminderItem(*self._head("reminder", event), event.wait)]
            case ev.ResolvedEvent():
                found = event.happened, event.failed, event.output, event.by
                head = self._head("resolution", event)
                return [ResolutionItem(*head, event.id, event.name, *found)]
            case ev.HandoffEvent():
                return [HandoffItem(*self._head("handoff", event), event.agent)]
            case ev.ScheduledEvent() | ev.UnscheduledEvent():
                return [self._timer(event)]
            case ev.RewindEvent():
                self.reply = None
                return []
            case ev.WithdrawnEvent(message_ids=ids):
                self._held = {id: x for id, x in self._held.items() if x.message.id not in ids}
                return []
            case ev.RedactionEvent():
                return []
            case _:
                assert_never(event)

    def _said(self, event: ev.MessageEvent) -> list[Item]:
        head = self._head("message", event)
        item = MessageItem(*head, event.message, event.usage, event.started_at)
        if event.role != "assistant":
            self._supplied = None
            return self._heard(item, event)
        if event.usage is not None:  # the model's own, and not an operator's
            self.reply, self._knows_reply = None if event.message.calls else item, True
            self._sources = event.message.sources
        is_supplied = event.usage is None and not event.message.by
        self._supplied = item if is_supplied and self.turn else None
        return [item]

    def _heard(self, item: MessageItem, event: ev.MessageEvent) -> list[Item]:
        id = event.message.id
        if _is_queued(self._held.get(id)):
            item = item.replace(id=self._held.pop(id).id)
        if self._waits and self._waits_of(None):
            item = item.replace(held="wait")
            self._held[item.id] = item
        return [item]

    def _release(self) -> list[Item]:
        """The messages behind a wait go to the model once the turn has no open call."""
        if not self._held or not all(call.background for call in self._calls.values()):
            return []
        ids = [id for id, item in self._held.items() if item.held == "wait"]
        return [self._held.pop(id).replace(held=None) for id in ids]

    def _timer(self, event: ev.ScheduledEvent | ev.UnscheduledEvent) -> TimerItem:
        head = self._head("timer", event)
        if isinstance(event, ev.UnscheduledEvent):
            return TimerItem(*head, event.key, "fired" if event.fired else "dropped")
        return TimerItem(*head, event.key, "set", event.text, event.due, event.unless_reply)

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
        if call.background:
            self._owners = {id: owner for id, owner in self._owners.items() if owner != event.id}
        return changed + self._release()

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
            return [_ended(item, event).replace(status="answered", answer=answer)]
        return []

    def _close(self, ids: list[str], event: ev.Durable) -> list[Item]:
        return [_ended(self._waits.pop(id), event) for id in ids]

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
                if _is_queued(items.get(item.id)):
                    del items[item.id]
                items[item.id] = item
            if isinstance(event, ev.RewindEvent):
                self.rewound += _take_back(items, event.turn)
            elif isinstance(event, ev.WithdrawnEvent):
                _withdraw(items, event.message_ids)
        self.items, self.open_turn = list(items.values()), projection.turn


def reasoning_of(message: Message) -> str:
    """A message's reasoning."""
    return "".join([block.text for block in message.content if type(block) is Thinking])


def begins_turn(item: Item) -> bool:
    """Whether the item is a turn's first."""
    return isinstance(item, StartItem) and item.cause == "start"


def begins_afresh(item: Item) -> bool:
    """Whether the item is a turn's first, and nothing before it changes, but by a rewind."""
    return isinstance(item, StartItem) and begins_turn(item) and not item.overlaps


def is_news(item: Item, event: ev.Durable) -> bool:
    """For a reader that cannot take back what it has shown: whether to show this event's item.

    That is so for all but a message, which is news once, when it is said, and if it is revised.
    """
    if not isinstance(item, MessageItem):
        return True
    return item.revised or (item.seq == event.seq and item.held != "turn")


def _ended(wait: WaitItem, event: ev.Durable) -> WaitItem:
    return wait.replace(status="closed", ended_at=event.at, ended_seq=event.seq)


def _is_queued(item: Item | None) -> bool:
    return isinstance(item, MessageItem) and item.held == "turn"


def _withdraw(items: dict[str, Item], message_ids: Iterable[str]) -> None:
    for id in message_ids:
        said = (item for item in reversed(items.values()) if isinstance(item, MessageItem))
        if item := next((item for item in said if item.message.id == id), None):
            del items[item.id]


def _take_back(items: dict[str, Item], turn: int) -> list[Item]:
    """If the turn began before the first of the items, all of them came after it, and go."""
    taken: list[Item] = []
    while items and not (taken and begins_turn(taken[-1]) and taken[-1].turn == turn):
        taken.append(items.popitem()[1])
    gone = {item.message.id for item in taken if isinstance(item, MessageItem)}
    for item in reversed(taken):  # an earlier reply may have been rated since
        is_rating = isinstance(item, RatingItem) and item.message_id not in gone
        still_waits = isinstance(item, WaitItem) and item.status == "open" and item.wait.background
        if is_rating or still_waits or _is_queued(item):
            items[item.id] = item
    return [item for item in reversed(taken) if item.id not in items]


def _result_of(event: ev.ToolResultEvent) -> ToolResult:
    return ToolResult(
        event.id, event.name, event.status, event.output, event.reason, event.media,
        event.withheld, event.edited_args, event.answer, event.partial, event.client,
        event.may_have_run,
    )  # fmt: skip
