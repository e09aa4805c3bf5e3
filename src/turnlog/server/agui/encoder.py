"""One agent's events as AG-UI's, opened and closed in the order that a client insists on."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.json import encode

from turnlog import Event, Message, ToolResult
from turnlog import events as ev
from turnlog.server.agui import frames
from turnlog.server.agui.waits import wait_id_of
from turnlog.server.thread import answer_id
from turnlog.server.wire import Json, delta_frame, frame, present
from turnlog.session.conversation import (
    CallItem,
    HandoffItem,
    Item,
    MessageItem,
    Projection,
    reasoning_of,
)

Role = Literal["assistant", "reasoning"]


@dataclass
class FrameBuffer:
    """What the agents of one run share.

    Attributes:
        out: Frames that are yet to be sent.
        held: The ids of the messages that the client has.
        given: The calls whose results this request gave, which the client need not be told.
        owners: The sub-agent of each wait.
        stale: Whether the client shows something that only a snapshot can put right.
    """

    held: set[str]
    given: Collection[str] = ()
    out: list[bytes] = field(default_factory=list)
    owners: dict[str, str] = field(default_factory=dict)
    stale: bool = False


@dataclass(slots=True)
class _Call:
    name: str
    template: bytes
    pieces: list[str] = field(default_factory=list)
    open: bool = True


@dataclass(slots=True)
class _Draft:
    """A message as far as the client has it."""

    id: str
    role: Role
    attempt: str
    template: bytes = b""
    pieces: list[str] = field(default_factory=list)
    calls: dict[str, _Call] = field(default_factory=dict)

    def json(self) -> Json:
        calls = [frames.call_json(id, c.name, "".join(c.pieces)) for id, c in self.calls.items()]
        content = "".join(self.pieces)
        return present(id=self.id, role=self.role, content=content, toolCalls=calls or None)


class EventEncoder:
    """The session's agent, or with a `tag` the sub-agent that runs for that call."""

    def __init__(self, buffer: FrameBuffer, tag: str | None = None) -> None:
        self._buffer, self._tag = buffer, tag
        self.projection = Projection()
        self._drafts: dict[str, _Draft] = {}
        self._open: _Draft | None = None
        self._parts = 1
        self._results: list[Json] = []
        self._children: dict[str, EventEncoder] = {}
        self._waits: list[str] = []
        self._ended = False

    def take(self, event: Event) -> None:
        """Say what the event says."""
        match event:
            case ev.TextDelta():
                self._say("assistant", event.attempt, event.text)
            case ev.ThinkingDelta():
                self._say("reasoning", event.attempt, event.text)
            case ev.ArgsDelta():
                self._argue(event.attempt, event.id, event.name, event.text)
            case ev.Retracted():
                self._retract(event.attempt)
            case ev.ToolProgress(id=id, message=report, done=done, total=total):
                value = present(toolCallId=id, message=report, done=done, total=total)
                self._send("CUSTOM", name="turnlog.progress", value=value)
            case ev.SubagentEvent():
                if not (child := self.child(event.id, event.name))._ended:
                    child.take(event.event)
            case _:
                self.commit(event)

    def commit(self, event: ev.Durable) -> list[Item]:
        """Say what a durable event does to the conversation. Returns the items that it changed."""
        if self._tag and isinstance(event, ev.Suspended):
            self._waits = [wait.id for wait in event.pending]
            for id in self._waits:
                self._buffer.owners.setdefault(id, self._tag)
        items = self.projection.apply(event)
        for item in items:
            match item:
                case MessageItem(revised=True):
                    self._buffer.stale |= not self._tag
                case MessageItem(message=message) if message.role == "assistant":
                    self.reply(message)
                case CallItem(result=result) if result:
                    self._result(result)
                case CallItem(background=True):
                    self._send(
                        "CUSTOM", name="turnlog.deferred", value={"toolCallId": item.call_id}
                    )
                case HandoffItem():
                    self._send("CUSTOM", name="turnlog.handoff", value={"agent": item.agent})
        if isinstance(event, ev.ToolResultEvent):
            self._settle(event.id)
        return items

    def child(self, call_id: str, name: str) -> "EventEncoder":
        """The sub-agent that runs for a call, announced if it is new."""
        if call_id not in self._children:
            self._children[call_id] = child = EventEncoder(self._buffer, call_id)
            child._send(
                "SUBAGENT_STARTED",
                name=name,
                parentToolCallId=call_id,
                parentSubagentRunId=self._tag,
            )
        return self._children[call_id]

    def reply(self, message: Message) -> None:
        """Say whatever of a whole message was not streamed, and close it."""
        self._complete("reasoning", message.id, reasoning_of(message))
        self._complete("assistant", message.id, message.text)
        if message.sources and message.text:
            draft = self._open
            is_open = draft and (draft.attempt, draft.role) == (message.id, "assistant")
            if draft and is_open and "#" not in draft.id:
                self._pause(frames.metadata_of(message))
            else:  # it has ended, or was sent in parts
                self._buffer.stale |= not self._tag
        streamed = self._drafts[message.id].calls if message.id in self._drafts else {}
        for call in message.calls:
            arguments = call.arguments or "{}"
            if call.id in streamed:
                self._buffer.stale |= "".join(streamed[call.id].pieces) != arguments
            else:
                self._argue(message.id, call.id, call.name, arguments)
        self._buffer.stale |= bool(streamed.keys() - {call.id for call in message.calls})
        self._buffer.stale |= message.interrupted  # only a snapshot can mark it so
        self._settle(message.id)

    def close(self, interrupts: Collection[str] = (), error: str | None = None) -> None:
        """End all that is open. `interrupts` are the ids of those that the run ends on."""
        if self._ended:
            return
        self._ended = True
        for child in self._children.values():
            child.close(interrupts, error)
        for attempt in {draft.attempt for draft in self._drafts.values()}:
            self._end(attempt)
        if self._tag and error:
            self._send("SUBAGENT_ERROR", message=error)
        elif self._tag:
            asked = [id for id in interrupts if wait_id_of(id) in self._waits]
            waiting = present(type="suspended", interruptIds=asked or None)
            self._send("SUBAGENT_FINISHED", outcome=waiting if self._waits else {"type": "success"})

    def unlogged(self) -> Iterator[Json]:
        """The messages shown that the session's own log lacks, which a snapshot has to keep."""
        for message in (*(draft.json() for draft in self._drafts.values()), *self._results):
            yield present(**message, subagentRunId=self._tag)
        for child in self._children.values():
            yield from child.unlogged()

    def _say(self, role: Role, attempt: str, text: str) -> None:
        draft = self._open
        if draft is None or draft.attempt != attempt or draft.role != role:
            draft = self._begin(role, attempt)
        draft.pieces.append(text)
        self._buffer.out.append(draft.template % encode(text))

    def _begin(self, role: Role, attempt: str) -> _Draft:
        self._pause()
        id = answer_id(attempt) if attempt.startswith("call_") else attempt
        id = frames.reasoning_id(id) if role == "reasoning" else id
        if id in self._drafts:
            self._parts += 1
            id = f"{id}#{self._parts}"
        if role == "reasoning":
            self._send("REASONING_START", messageId=id)
        kind = "REASONING_MESSAGE" if role == "reasoning" else "TEXT_MESSAGE"
        self._send(f"{kind}_START", messageId=id, role=role)
        template = delta_frame(f"{kind}_CONTENT", messageId=id, subagentRunId=self._tag)
        self._open = self._draft(_Draft(id, role, attempt, template))
        return self._open

    def _pause(self, metadata: Json | None = None) -> None:
        """End the text or reasoning that is open. More of it will be a new message."""
        draft, self._open = self._open, None
        if draft and draft.role == "reasoning":
            self._send("REASONING_MESSAGE_END", messageId=draft.id)
            self._send("REASONING_END", messageId=draft.id)
        elif draft:
            self._send("TEXT_MESSAGE_END", messageId=draft.id, metadata=metadata)

    def _argue(self, attempt: str, id: str, name: str, text: str) -> None:
        draft = self._drafts.get(attempt) or self._draft(_Draft(attempt, "assistant", attempt))
        if (call := draft.calls.get(id)) is None:
            if self._open and self._open.attempt == attempt:
                self._pause()
            self._send("TOOL_CALL_START", toolCallId=id, toolCallName=name, parentMessageId=attempt)
            template = delta_frame("TOOL_CALL_ARGS", toolCallId=id, subagentRunId=self._tag)
            call = draft.calls[id] = _Call(name, template)
        call.pieces.append(text)
        self._buffer.out.append(call.template % encode(text))

    def _result(self, result: ToolResult) -> None:
        if child := self._children.get(result.id):
            child.close(error=None if result.status == "ok" else f"It ended as {result.status}.")
        if result.id not in self._buffer.given:
            message = frames.result_json(result)
            self._buffer.held.add(message["id"])
            if self._tag:
                self._results.append(message)
            fields = {name: value for name, value in message.items() if name != "id"}
            self._send("TOOL_CALL_RESULT", messageId=message["id"], **fields)

    def _complete(self, role: Role, attempt: str, text: str) -> None:
        """Say the rest of a whole text. A follower's deltas may have stopped short of its end."""
        drafts = (d for d in self._drafts.values() if d.attempt == attempt and d.role == role)
        said = "".join(piece for draft in drafts for piece in draft.pieces)
        if not text.startswith(said):
            self._buffer.stale = True
        elif rest := text[len(said) :]:
            self._say(role, attempt, rest)

    def _settle(self, attempt: str) -> None:
        for draft in self._end(attempt):
            if not self._tag:
                del self._drafts[draft.id]

    def _retract(self, attempt: str) -> None:
        for draft in self._end(attempt):
            self._buffer.stale = True
            if draft.role == "reasoning":  # a snapshot without any would leave it standing
                draft.pieces.clear()
            else:
                del self._drafts[draft.id]

    def _end(self, attempt: str) -> list[_Draft]:
        """Close an attempt's messages and calls, and return the messages."""
        if self._open and self._open.attempt == attempt:
            self._pause()
        drafts = [draft for draft in self._drafts.values() if draft.attempt == attempt]
        for id, call in (item for draft in drafts for item in draft.calls.items()):
            if call.open:
                call.open = False
                self._send("TOOL_CALL_END", toolCallId=id)
        return drafts

    def _draft(self, draft: _Draft) -> _Draft:
        self._buffer.held.add(draft.id)
        self._drafts[draft.id] = draft
        return draft

    def _send(self, type: str, **fields: Any) -> None:
        self._buffer.out.append(frame(type, **fields, subagentRunId=self._tag))
