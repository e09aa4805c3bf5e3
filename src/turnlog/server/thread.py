"""The conversation as a chat client holds it: a list of messages, each with an id."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from turnlog import Key, Message, Result, Sessions, ToolCall, TurnInfo, UnknownSession
from turnlog import events as ev
from turnlog.server.policy import is_for_client
from turnlog.server.tail import tails
from turnlog.session.conversation import CallItem, Conversation, Item, MessageItem, WaitItem
from turnlog.session.text import to_json

NO_TURN = TurnInfo(0, "over", [], 0, None)


class Line(NamedTuple):
    """A message, with the turn that it was said in. One from between turns has none."""

    message: Message
    turn: int | None
    seq: int


def answer_id(call_id: str) -> str:
    """The id of the reply that a terminal call gives."""
    return f"{call_id}:answer"


def result_id(call_id: str) -> str:
    """The id of the message that holds a call's result."""
    return f"{call_id}:result"


def line_of(item: Item) -> Line | None:
    """The message that stands for an item, if a client shows one."""
    match item:
        case MessageItem(held="turn"):
            return None
        case MessageItem(call_id=str(id)) if item.message.text:
            return Line(item.message.replace(id=answer_id(id)), item.turn, item.seq)
        case MessageItem(message=message):
            spoken = message.role == "assistant" and (message.text or message.calls)
            return Line(message, item.turn, item.seq) if spoken or message.role == "user" else None
        case CallItem(result=result) if result:
            message = Message("tool", (result,), result_id(result.id))
            return Line(message, item.turn, item.settled_seq)
    return None


class Thread:
    """The messages of a log's events, or of those from the start of some turn on.

    Attributes:
        events: What it was made from, and `items` what stands after those.
        queued: The user's messages that are to follow the running turn, and are no lines yet.
        turns: The number of the latest turn, rewound or not.
        places: Where in `lines` each id is.
        rewound: The lines that rewinds took back, by their id, oldest first.
        waits: Every wait so far, rewound or not.
        is_idle: Whether no turn runs or waits.
    """

    def __init__(self, events: Iterable[ev.Durable] = ()) -> None:
        self.events = list(events)
        conversation = Conversation(self.events)
        self.items = conversation.items
        every = [*conversation.rewound, *conversation.items]
        self.lines = _lines(conversation.items)
        held = (i.message for i in self.items if isinstance(i, MessageItem) and i.held == "turn")
        self.queued = [message for message in held if message.role == "user"]
        self.places = {line.message.id: place for place, line in enumerate(self.lines)}
        self.rewound: dict[str, list[Line]] = {}
        for line in _lines(conversation.rewound):
            self.rewound.setdefault(line.message.id, []).append(line)
        self.waits = [item for item in every if isinstance(item, WaitItem)]
        self.turns = max((item.turn or 0 for item in every), default=0)
        self.is_idle = conversation.open_turn is None

    @property
    def last(self) -> Line | None:
        """The latest message."""
        return self.lines[-1] if self.lines else None

    @property
    def messages(self) -> list[Message]:
        """The messages. A client's call in format 1 has its arguments only in its wait."""
        own = {item.wait.call_id: item.wait.args for item in self.waits if is_for_client(item.wait)}
        return [_with_arguments(line.message, own) if own else line.message for line in self.lines]


class Standing(NamedTuple):
    """A session at one moment: the end of its log up to the `seq` `head`, and its latest turn."""

    log: Thread
    head: int
    turn: TurnInfo


async def read_until(sessions: Sessions, key: Key, enough: Callable[[Thread], bool]) -> Standing:
    """Read a session from its end until that is `enough`. An unknown session reads as empty."""
    with suppress(UnknownSession):
        while True:
            head = await sessions.head(key.session, user=key.user)
            turn = await sessions.latest_turn(key.session, user=key.user)
            async for tail in tails(sessions, key, head):
                if (log := Thread(tail)).lines and enough(log):
                    break
            if _reaches(log, turn) or await sessions.head(key.session, user=key.user) == head:
                return Standing(log, head, turn)
    return NO_SESSION


def _reaches(log: Thread, turn: TurnInfo) -> bool:
    """Whether the log has the turn's start and its run's end, which may come between two reads."""
    if turn.status == "running" or not turn.number:
        return log.turns >= turn.number
    runs = (e for e in reversed(log.events) if isinstance(e, ev.TurnResumed | ev.TurnFinished))
    last = next(runs, None)
    return isinstance(last, ev.TurnFinished) and _ending(last.result) == _ending(turn.result)


def _ending(result: Result[Any] | None) -> object:
    return result and (result.turn, result.reason, [wait.id for wait in result.pending])


def _lines(items: Iterable[Item]) -> list[Line]:
    """A result takes its place when it comes, after what was said while its call waited."""
    return sorted(filter(None, map(line_of, items)), key=lambda line: line.seq)


def _with_arguments(message: Message, args: dict[str, dict[str, object]]) -> Message:
    filled = {
        call.id: call.replace(arguments=to_json(args[call.id]).decode())
        for call in message.calls
        if call.id in args and not call.arguments
    }
    content = (filled.get(b.id, b) if isinstance(b, ToolCall) else b for b in message.content)
    return message.replace(content=tuple(content))


NO_SESSION = Standing(Thread(), 0, NO_TURN)
