"""A history as it is being read: messages in order, and each result paired with its call."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Literal

from turnlog.importing.files import Node
from turnlog.session.messages import Block, Media, Role, Status, Thinking, ToolCall, Usage

# Fields that only number, order or label things, and that turnlog makes anew.
_BOOKKEEPING = {
    "id", "type", "object", "index", "status", "created_at", "finished_at", "updated_at",
    "cache_control", "reply_id", "cur_iter", "parentId",
}  # fmt: skip


class Notes:
    """What an import mended or left out. A note that recurs is given once, with a count."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._fields: set[str] = set()

    def add(self, place: str, note: str) -> None:
        self._places.setdefault(note, place.rstrip(", "))
        self._counts[note] += 1

    def unread(self, node: Node) -> None:
        """Note the fields of an object that nothing has read."""
        self._fields.update(name for name in node.unread() if name not in _BOOKKEEPING)

    def lines(self) -> list[str]:
        lines = []
        for note, place in self._places.items():
            more = f" and {count - 1} more" if (count := self._counts[note]) > 1 else ""
            lines.append(f"{place}{more}: {note}" if place else note)
        if self._fields:
            names = ", ".join(sorted(self._fields))
            lines.append(f"left out, since a session has no place for these fields: {names}")
        return lines


@dataclass(frozen=True)
class Outcome:
    """A call's result, as the file has it."""

    status: Status
    output: Any = None
    reason: str | None = None
    media: tuple[Media, ...] = ()


@dataclass
class Call:
    """A call, with all that the file says of it anywhere.

    Attributes:
        queued: AgentScope had yet to run it: for sure, or only if another call of its reply asks.
        truncated: The file has only the start of its arguments.
    """

    request: ToolCall
    place: str
    draft: "Draft"
    waits_for: Literal["approval", "external"] | None = None
    reason: str | None = None
    outcome: Outcome | None = None
    queued: Literal["surely", "if another asks"] | None = None
    truncated: bool = False


@dataclass(eq=False)
class Draft:
    """A message as read so far. For the model, a `summary` stands for all that came before it."""

    role: Role | Literal["summary"]
    at: float
    blocks: list[Block] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)


class HistoryBuilder:
    """Takes blocks, calls and results in the file's order."""

    def __init__(self) -> None:
        self.session: str | None = None
        self.user: str | None = None
        self.drafts: list[Draft] = []
        self.notes = Notes()
        self._at: float | None = None
        self._open = False  # whether the latest draft takes more blocks
        self._answered: Draft | None = None  # the latest draft when a result last came
        self._unsettled: dict[str, deque[Call]] = {}

    def set_time(self, at: float) -> None:
        """Date what comes next. The first date also serves for what came before it."""
        for draft in self.drafts if self._at is None else ():
            draft.at = at
        self._at = at

    def end_message(self) -> None:
        """What comes next is another message, unless this one is only the reasoning for it."""
        if self._open and not all(type(block) is Thinking for block in self.drafts[-1].blocks):
            self._open = False

    def add(self, role: Role | Literal["summary"], block: Block) -> Draft:
        """Add a block to the message that is being read."""
        if not (self._open and self.drafts[-1].role == role):
            self.drafts.append(Draft(role, time.time() if self._at is None else self._at))
        self._open = True
        self.drafts[-1].blocks.append(block)
        return self.drafts[-1]

    def join_reply(self) -> None:
        """What comes next belongs to the latest reply, unless that has had a result since."""
        self._open = bool(self.drafts) and self.drafts[-1] is not self._answered

    def call(self, request: ToolCall, place: str) -> Call:
        """Add a call. An id may be used again by a later call, or by a copy of this one."""
        same_id = self._unsettled.setdefault(request.wire_id or "", deque())
        if request.wire_id and same_id and self._is_copy(request, earlier := same_id[-1]):
            self.notes.add(place, "a second copy of a call is merged with the first")
            return earlier
        draft = self.add("assistant", request)
        if same_id and same_id[-1].draft is not draft:
            same_id.clear()
        draft.calls.append(call := Call(request, place, draft))
        same_id.append(call)
        return call

    def settle(self, wire_id: str, outcome: Outcome, place: str) -> None:
        """Give the call with this id its result."""
        if call := self._find(wire_id, place):
            if call.draft is not self.drafts[-1]:
                self.notes.add(place, "a result that came late is moved up to its call")
            call.outcome = outcome
            self._unsettled[wire_id].popleft()
            self._answered = latest = self.drafts[-1]
            # A result ends the reply, unless a call of it waits: then no model has spoken since.
            self._open = self._open and any(c.waits_for and not c.outcome for c in latest.calls)

    def suspend(self, wire_id: str, reason: str | None, place: str) -> None:
        """Note that the call with this id was handed to an outside executor."""
        if call := self._find(wire_id, place):
            call.waits_for, call.reason = "external", reason or call.reason

    def _find(self, wire_id: str, place: str) -> Call | None:
        if calls := self._unsettled.get(wire_id):
            return calls[0]
        problem = "is nowhere before it" if calls is None else "already has one"
        self.notes.add(place, f"a result is left out, since its call {wire_id!r:.80} {problem}")
        return None

    def _is_copy(self, request: ToolCall, earlier: Call) -> bool:
        """Whether a call repeats one of the latest reply. If so, that reply is open again."""
        if (request.name, request.args) != (earlier.request.name, earlier.request.args):
            return False
        reply, latest = earlier.draft, self.drafts[-1]
        if self._open and self.drafts[-2:-1] == [reply] and latest.role == "assistant":
            self.drafts.pop()  # it is the start of the message that holds the copy
            reply.blocks += [block for block in latest.blocks if block not in reply.blocks]
            for call in latest.calls:
                call.draft = reply
                reply.calls.append(call)
        if self.drafts[-1] is not reply:
            return False
        self._open = True
        return True
