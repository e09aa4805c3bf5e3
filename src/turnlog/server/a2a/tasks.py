"""A session's turns as tasks. A task is a record of what happened, so a rewind leaves it be."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from turnlog import Answer, Media, Message, Pending, Provide, Result
from turnlog import events as ev
from turnlog.server.a2a.errors import Code, refusal
from turnlog.server.a2a.request import State
from turnlog.server.errors import HTTPError
from turnlog.server.policy import View
from turnlog.server.wire import Json, present, time_mark
from turnlog.session.answers import is_implied
from turnlog.session.conversation import CallItem, Item, MessageItem, Projection, WaitItem, is_news
from turnlog.session.originals import is_edit
from turnlog.session.steps import TAKEN_OVER
from turnlog.session.text import to_json

REPLY = "reply"  # the id of the artifact that holds the agent's latest words

_HELD = (
    "Your message has answered nothing. It is kept, and the agent reads it once this wait is over. "
    "Send an answer with this task's taskId, or cancel the task."
)
_WITHDRAWN: Result[Any] = Result("cancelled", 0, "the agent has not acted on the message")

_STATES: dict[str, State] = {
    "completed": "TASK_STATE_COMPLETED",
    "terminal_tool": "TASK_STATE_COMPLETED",
    "suspended": "TASK_STATE_INPUT_REQUIRED",
    "cancelled": "TASK_STATE_CANCELED",
    "stopped": "TASK_STATE_REJECTED",
}


def task_id(session: str, began_at: float, turn: int) -> str:
    """It names the session, for any replica to find; and its beginning, as names are used again."""
    name = urlsafe_b64encode(session.encode()).decode().rstrip("=")
    return f"{name}.{time_mark(began_at)}.{turn}"


def place_of(id: str) -> tuple[str, int]:
    """The session that a task's id names, and the turn in which the task came to be."""
    if found := re.fullmatch(r"([\w-]+)\.[\w-]+\.([1-9]\d{0,8})(-\d+)?", id, re.ASCII):
        with suppress(ValueError):
            return urlsafe_b64decode(found[1] + "==").decode(), int(found[2]) - bool(found[3])
    raise not_found(id)


def not_found(id: str) -> HTTPError:
    """The error for a task that does not exist, or is someone else's."""
    return refusal(Code.TASK_NOT_FOUND, f"You have no task {id!r:.100}.")


@dataclass
class Task:
    """One turn, as one caller sees it.

    Attributes:
        turn: It is 0 for a task that was queued, and is in no turn.
        at: When its state last changed.
        waits: Its waits by their ids, each in its latest state.
        unread: The messages that are held behind its waits, by their ids.
        notes: What has become of messages and waits in its latest run, for its status to tell.
        queued: The message that it was made for while another task ran or waited.
    """

    id: str
    session: str
    turn: int
    view: View
    at: float
    state: State = "TASK_STATE_SUBMITTED"
    result: Result[Any] | None = None
    messages: dict[str, Message] = field(default_factory=dict)
    artifacts: dict[str, Json] = field(default_factory=dict)
    waits: dict[str, WaitItem] = field(default_factory=dict)
    unread: dict[str, MessageItem] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    queued: Message | None = None

    @property
    def is_over(self) -> bool:
        return self.result is not None and self.result.reason != "suspended"

    def add(self, item: Item) -> None:
        """Take in an item of the turn, or one that comes before the next turn does."""
        match item:
            case MessageItem(message=message) if message.role in ("user", "assistant"):
                parts = _parts(message)
                if parts:
                    self.messages[message.id] = message
                if message.role == "assistant" and item.turn and (parts or item.revised):
                    about = present(sources=message.sources or None) or None
                    self._keep(REPLY, parts or [{"text": ""}], metadata=about)
            case CallItem(result=result) if result and result.media:
                self._keep(result.id, [_file(each) for each in result.media], name=result.name)
            case WaitItem():
                self.waits[item.wait.id] = item

    def end_run(self, result: Result[Any], at: float) -> None:
        """The turn is over, or waits."""
        self.state, self.result = _STATES.get(result.reason, "TASK_STATE_FAILED"), result
        self.at = at
        if isinstance(result.value, dict | list):
            self._keep("output", [{"data": result.value}], name=result.tool)

    def show(self, host: "Task") -> None:
        """Be in the turn of another task, and as that is now."""
        self.turn, self.state, self.result, self.at = host.turn, host.state, host.result, host.at
        self.messages, self.artifacts, self.waits = host.messages, host.artifacts, host.waits
        self.unread, self.notes = host.unread, host.notes

    def stand_alone(self, at: float) -> None:
        """Be in no turn, and hold only the message that it was made for."""
        assert self.queued
        alone = Task(self.id, self.session, 0, self.view, at)
        alone.messages[self.queued.id] = self.queued
        self.show(alone)

    def json(self, history: int | None = None, *, artifacts: bool = True) -> Json:
        """The task, with the last `history` of its messages."""
        messages = list(self.messages.values())
        messages = messages if history is None else messages[max(len(messages) - history, 0) :]
        return present(
            id=self.id,
            contextId=self.session,
            status=self.status(),
            artifacts=list(self.artifacts.values()) if artifacts else None,
            history=[self.message_json(message) for message in messages] or None,
        )

    def status(self) -> Json:
        """Its state, with what it waits for or how it ended."""
        moment = datetime.fromtimestamp(self.at, UTC).isoformat(timespec="milliseconds")
        message = None
        if self.result and (parts := self._explained(self.result) + self._noted()):
            id = f"{self.id}:status:{self.at}"
            message = message_json(id, parts, self.session, taskId=self.id)
        return present(state=self.state, message=message, timestamp=moment.replace("+00:00", "Z"))

    def message_json(self, message: Message) -> Json:
        """A message of the task's history."""
        marks = present(by=message.by, interrupted=message.interrupted or None) or None
        role = "ROLE_USER" if message.role == "user" else "ROLE_AGENT"
        fields = present(taskId=self.id, role=role, metadata=marks)
        return message_json(message.id, _parts(message), self.session, **fields)

    def _explained(self, result: Result[Any]) -> list[Json]:
        if waits := [item.wait for item in self.waits.values() if item.status == "open"]:
            lines = [wait.reason or f"{wait.name} is waiting for an answer." for wait in waits]
            return [{"text": "\n".join(lines)}, {"data": {"waits": [*map(self._wait, waits)]}}]
        if self.state == "TASK_STATE_COMPLETED":
            return []
        why = f": {result.stop_reason}" if result.stop_reason else "."
        return [{"text": f"The turn ended as {result.reason}{why}"}]

    def _noted(self) -> list[Json]:
        is_held = self.unread and self.state == "TASK_STATE_INPUT_REQUIRED"
        notes = [*self.notes, _HELD] if is_held else self.notes
        return [{"text": "\n".join(notes)}] if notes else []

    def _wait(self, wait: Pending) -> Json:
        return present(
            id=wait.id,
            kind=wait.kind,
            tool=wait.name,
            args=wait.args,
            reason=wait.reason,
            role=wait.role,
            schema=wait.schema,
            expiresAt=wait.expires_at and datetime.fromtimestamp(wait.expires_at, UTC),
            answerable=self.view.is_answerable(wait),
        )

    def _keep(self, id: str, parts: list[Json], **fields: Any) -> None:
        self.artifacts[id] = present(artifactId=id, parts=parts, **fields)


class Tasks(dict[int, Task]):
    """A session's tasks by turn, folded from its events as they are in the log.

    Attributes:
        began_at: When the session began. It must be set before the first event is applied.
        queued: The tasks that were made for messages while another ran or waited, by the
            message's id. Once its message is in a turn, each shows that turn.
    """

    def __init__(
        self,
        session: str,
        view: View,
        events: Iterable[ev.Durable] = (),
        began_at: float | None = None,
    ) -> None:
        self._session, self._view, self._projection = session, view, Projection()
        self._latest, self.began_at = 0, began_at
        self.queued: dict[str, Task] = {}
        self._joined: dict[str, Task] = {}  # those of them that are in the latest turn
        self._left: dict[str, Task] = {}  # and those that its cancel has left for the next
        for event in events:
            self.apply(event)

    @property
    def current(self) -> Task | None:
        """The task of the latest turn that has begun."""
        return self.get(self._latest)

    @property
    def listed(self) -> list[Task]:
        """Each turn once, and the tasks that are in none."""
        return [*self.values(), *(task for task in self.queued.values() if not task.turn)]

    def named(self, id: str) -> Task | None:
        """The task with this id. One that was queued and has begun also goes by its turn's."""
        for task in self.values():
            if id == self._id(task.turn):
                task.id = id
        tasks = (*self.queued.values(), *self.values())
        return next((task for task in tasks if task.id == id), None)

    def of_message(self, said: Message) -> Task | None:
        """The task that a message of the caller's went to. An edit of it has another."""
        own = [self.queued[said.id]] if said.id in self.queued else []
        had = [task for task in (*own, *self.values()) if said.id in task.messages]
        return min(had, key=lambda task: is_edit(said, task.messages[said.id]), default=None)

    def apply(self, event: ev.Durable) -> None:
        """Take in the next event."""
        match event:
            case ev.QueuedEvent() if event.message.role == "user":
                self._queue(event.message, event.seq).stand_alone(event.at)
            case ev.AnswerEvent() if self.current:
                _note_answer(self.current, event.answer)
            case ev.WithdrawnEvent():
                self._withdraw(event.message_ids, event.at)
            case ev.RewindEvent():
                self._withdraw([*self._left], event.at)
            case ev.TurnStarted() | ev.TurnResumed():
                self._begin_run(event)
        if (shown := self._view.durable(event)) is None:
            return
        for item in self._projection.apply(shown):
            if is_news(item, shown):
                self._take(item)
        if isinstance(shown, ev.TurnFinished) and (ended := self.get(shown.result.turn)):
            ended.end_run(shown.result, shown.at)
            if shown.result.reason == "cancelled":
                self._leave_unread(ended)
        for task in self._joined.values():
            task.show(self[self._latest])

    def _queue(self, message: Message, seq: int) -> Task:
        """The next turn may go to another message, so that turn's id alone would not do."""
        id = f"{self._id(self._latest + 1)}-{seq}"
        self.queued[message.id] = Task(id, self._session, 0, self._view, 0, queued=message)
        return self.queued[message.id]

    def _begin_run(self, event: ev.TurnStarted | ev.TurnResumed) -> None:
        turn = event.turn
        if turn not in self:
            self[turn] = Task(self._id(turn), self._session, turn, self._view, event.at)
            # A request's own run may come after events that were not read.
            self._joined, self._left = self._left if turn == self._latest + 1 else {}, {}
            for left in self._joined.values():
                self[turn].messages |= left.messages
        task, self._latest = self[turn], turn
        task.state, task.result, task.at, task.notes = "TASK_STATE_WORKING", None, event.at, []

    def _take(self, item: Item) -> None:
        if isinstance(item, MessageItem):
            self._note_message(item)
        if owner := self._owner(item):
            owner.add(item)

    def _note_message(self, item: MessageItem) -> None:
        host, id = self.get(item.turn or 0), item.message.id
        if (task := self.queued.get(id)) and task.state == "TASK_STATE_SUBMITTED":
            if host is None:
                task.end_run(Result("stopped", 0, TAKEN_OVER), item.at)
            else:
                self._joined[id] = task
                host.id = host.id if host.messages or host.waits else task.id
        if host and item.usage is not None:  # the model has replied
            host.unread.clear()
        elif host and item.held and item.message.role == "user" and not host.result:
            host.unread[id] = item

    def _leave_unread(self, cancelled: Task) -> None:
        """The next turn answers those messages, so they are no part of a task that is cancelled."""
        for id, item in cancelled.unread.items():
            cancelled.messages.pop(id, None)
            task = self._left[id] = self._joined.get(id) or self._queue(item.message, item.seq)
            self._joined.pop(id, None)
            task.stand_alone(cancelled.at)
            cancelled.notes.append(f"The message {id} is still to be answered, as task {task.id}.")
        cancelled.unread.clear()

    def _withdraw(self, ids: Iterable[str], at: float) -> None:
        for id in ids:
            task, host = self.queued.get(id), self.current
            if host and host.unread.pop(id, None) and task:
                host.messages.pop(id, None)
            if task:
                self._joined.pop(id, None)
                self._left.pop(id, None)
                task.stand_alone(at)
                task.end_run(_WITHDRAWN, at)

    def _owner(self, item: Item) -> Task | None:
        if isinstance(item, WaitItem) and item.status != "open":
            return next((t for t in reversed(self.values()) if item.wait.id in t.waits), None)
        return self.get(item.turn or self._latest)

    def _id(self, turn: int) -> str:
        return task_id(self._session, self.began_at or 0.0, turn)


def message_json(id: str, parts: list[Json], context: str, **fields: Any) -> Json:
    """A message, by default the agent's."""
    return {"messageId": id, "contextId": context, "role": "ROLE_AGENT", "parts": parts} | fields


def _note_answer(task: Task, answer: Answer) -> None:
    """Keep the caller's own message, if one was taken for this answer; or tell of its denial."""
    if isinstance(answer, Provide) and (id := answer.message_id):
        value = answer.output
        text = value if isinstance(value, str) else to_json(value).decode()
        task.messages[id] = Message.user(text, id=id)
    elif is_implied(answer) and (item := task.waits.get(answer.id)):
        task.notes.append(f"Your message was no answer to {item.wait.name}, and has denied it.")


def _parts(message: Message) -> list[Json]:
    text = [{"text": message.text}] if message.text else []
    return text + [_file(block) for block in message.content if type(block) is Media]


def _file(media: Media) -> Json:
    return present(raw=media.data, url=media.url, mediaType=media.mime_type, filename=media.name)
