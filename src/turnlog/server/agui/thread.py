"""The log as a chat shows it: the messages that stand, in order."""

from collections.abc import Callable, Iterable
from itertools import dropwhile
from typing import NamedTuple

from turnlog import Answer, Message, Sessions, Text, ToolResult
from turnlog import events as ev
from turnlog.server.agui.frames import answer_id, result_id

_FIRST_LOOK = 12  # entries, which is enough for a turn with a call in it


class Line(NamedTuple):
    """A message, with the turn that it was said in. One from between turns has none."""

    message: Message
    turn: int | None
    seq: int


def result_of(event: ev.ToolResultEvent) -> ToolResult:
    """The result that an event tells of, without its media."""
    return ToolResult(
        event.id, event.name, event.status, event.output, event.reason, withheld=event.withheld
    )


def messages_of(event: ev.Durable) -> list[Message]:
    """What an event adds to a chat. A terminal tool's answer is a reply of the assistant's."""
    match event:
        case ev.MessageEvent(message=message):
            spoken = message.role == "assistant" and (message.text or message.calls)
            return [message] if spoken or message.role == "user" else []
        case ev.ToolResultEvent(id=id, answer=answer):
            result = Message("tool", (result_of(event),), result_id(id))
            return [result, Message.assistant(answer, id=answer_id(id))] if answer else [result]
    return []


class Thread:
    """The fold of a log's events, or of those from the start of some turn on.

    Attributes:
        whole: Whether it reaches back to the start of the log.
        turns: The number of the latest turn, rewound or not.
        places: Where in `lines` each id is.
        rewound: The latest line under each id that a rewind took back.
        answers: The answers that each call has had.
        waits: The id, name and reason of every call that has waited.
    """

    def __init__(self, events: Iterable[ev.Durable] = (), *, whole: bool = True) -> None:
        self.whole = whole
        self.lines: list[Line] = []
        self.rewound: dict[str, Line] = {}
        self.answers: dict[str, list[Answer]] = {}
        self.waits: set[tuple[str, str, str | None]] = set()
        self._starts: dict[int, int] = {}
        self._turn: int | None = None
        for event in events if whole else dropwhile(lambda e: e.type != "turn_started", events):
            self._add(event)
        self.turns = max(self._starts, default=0)
        self.places = {line.message.id: place for place, line in enumerate(self.lines)}

    @property
    def last(self) -> str | None:
        """The id of the latest message."""
        return self.lines[-1].message.id if self.lines else None

    @property
    def is_idle(self) -> bool:
        """Whether no turn runs or waits."""
        return self._turn is None

    def _add(self, event: ev.Durable) -> None:
        match event:
            case ev.TurnStarted():
                self._turn, self._starts[event.turn] = event.turn, len(self.lines)
            case ev.TurnResumed():
                self._turn = event.turn
            case ev.TurnFinished(result=result) if result.reason != "suspended":
                if result.text:
                    self._conclude(result.text, event.seq)
                self._turn = None
            case ev.RewindEvent():
                start = self._starts.get(event.turn, 0)
                self.rewound |= {line.message.id: line for line in self.lines[start:]}
                del self.lines[start:]
            case ev.AnswerEvent(answer=answer):
                self.answers.setdefault(answer.id, []).append(answer)
            case ev.Suspended():
                self.waits |= {(wait.id, wait.name, wait.reason) for wait in event.pending}
            case _:
                self.lines += [Line(each, self._turn, event.seq) for each in messages_of(event)]

    def _conclude(self, text: str, seq: int) -> None:
        """End the turn on its result's text, which a middleware may have changed or supplied."""
        for place in reversed(range(self._starts.get(self._turn or 0, 0), len(self.lines))):
            line = self.lines[place]
            if line.message.role != "assistant":
                continue
            if line.message.calls:
                break
            if line.message.text != text:
                self.lines[place] = line._replace(
                    message=line.message.replace(content=(Text(text),))
                )
            return
        self.lines.append(Line(Message.assistant(text, id=f"reply:{seq}"), self._turn, seq))


async def read_back(
    sessions: Sessions, session: str, user: str, head: int, enough: Callable[[Thread], bool]
) -> Thread:
    """The end of a log up to `head`: its latest turn, and more only until that is `enough`."""
    events: list[ev.Durable] = []
    end, size = head, _FIRST_LOOK
    while True:
        start = max(end - size * ev.SEQ_STRIDE, 0)
        events[:0] = await _between(sessions, session, user, start, end)
        thread = Thread(events, whole=start < ev.SEQ_STRIDE)
        if thread.whole or (thread.lines and enough(thread)):
            return thread
        end, size = start, size * 4


async def _between(
    sessions: Sessions, session: str, user: str, start: int, end: int
) -> list[ev.Durable]:
    found: list[ev.Durable] = []
    while start < end:
        limit = (end - start) // ev.SEQ_STRIDE + 1
        page = await sessions.events(session, user=user, after=start, limit=limit)
        found += [event for event in page if event.seq <= end]
        start = page[-1].seq if len(page) == limit else end
    return found
