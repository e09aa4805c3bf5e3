"""A session's turns as tasks. A task is a record of what happened, so a rewind leaves it be."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, takewhile
from typing import Any

from turnlog import Answer, Media, Message, Pending, Provide, Result
from turnlog import events as ev
from turnlog.server.a2a.errors import Code, refusal
from turnlog.server.a2a.request import State
from turnlog.server.errors import HTTPError
from turnlog.server.policy import View
from turnlog.server.wire import Json, present, time_mark
from turnlog.session.conversation import CallItem, Item, MessageItem, Projection, WaitItem, is_news
from turnlog.session.steps import TAKEN_OVER
from turnlog.session.text import to_json

REPLY = "reply"  # the id of the artifact that holds the agent's latest words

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
        at: When its state last changed.
        waits: Its waits by their ids, each in its latest state.
        queued: The ids of the messages that it was made for while another task ran.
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
    queued: set[str] = field(default_factory=set)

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
        if self.result and (parts := self._explained(self.result)):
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
        joined: The tasks that were queued, and whose messages went to a turn that waited or to an
            operator. They have no turn of their own, and each shows the one that it joined.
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
        self.joined: list[Task] = []
        for event in events:
            self.apply(event)

    @property
    def current(self) -> Task | None:
        """The task of the latest turn that has begun."""
        return self.get(self._latest)

    def named(self, id: str) -> Task | None:
        """The task with this id. One that was queued and has begun also goes by its turn's."""
        for task in self.values():
            if task.state != "TASK_STATE_SUBMITTED" and id == self._id(task.turn):
                task.id = id
        return next((task for task in (*self.joined, *self.values()) if task.id == id), None)

    def of_message(self, id: str) -> Task | None:
        """The task that a message of the caller's went to."""
        own = (task for task in self.joined if id in task.queued)
        return next(chain(own, (task for task in self.values() if id in task.messages)), None)

    def apply(self, event: ev.Durable) -> None:
        """Take in the next event."""
        if isinstance(event, ev.QueuedEvent) and event.message.role == "user":
            # The next turn may yet go to another message, so its id alone would not do.
            queued = self._task(self._latest + 1, event.at, f"-{event.seq}")
            queued.messages[event.message.id] = event.message
            queued.queued.add(event.message.id)
        if isinstance(event, ev.AnswerEvent) and (said := _said_in(event.answer)) and self.current:
            self.current.messages[said.id] = said
        if (shown := self._view.durable(event)) is None:
            return
        if isinstance(shown, ev.TurnStarted) and not shown.overlaps:
            self.pop(shown.turn, None)  # what was queued has left in events that were not read
        if isinstance(shown, ev.TurnStarted | ev.TurnResumed):
            task, self._latest = self._task(shown.turn, shown.at), shown.turn
            task.state, task.result, task.at = "TASK_STATE_WORKING", None, shown.at
        for item in self._projection.apply(shown):
            if is_news(item, shown):
                self._take(item)
        if isinstance(shown, ev.TurnFinished) and (ended := self.get(shown.result.turn)):
            ended.end_run(shown.result, shown.at)
        if host := self.current:
            for task in takewhile(lambda task: task.turn == host.turn, reversed(self.joined)):
                task.state, task.result, task.at = host.state, host.result, host.at

    def _take(self, item: Item) -> None:
        queued = self.get(self._latest + 1)
        if isinstance(item, MessageItem) and queued and item.message.id in queued.queued:
            self._join(self.pop(queued.turn), item)
        if owner := self._owner(item):
            owner.add(item)

    def _join(self, task: Task, said: MessageItem) -> None:
        self.joined.append(task)
        if host := self.get(said.turn or 0):
            task.turn, task.waits = host.turn, host.waits
            task.messages, task.artifacts = host.messages, host.artifacts
        else:
            task.turn = 0
            task.end_run(Result("stopped", 0, TAKEN_OVER), said.at)

    def _owner(self, item: Item) -> Task | None:
        if isinstance(item, WaitItem) and item.status != "open":
            return next((t for t in reversed(self.values()) if item.wait.id in t.waits), None)
        return self.get(item.turn or self._latest)

    def _task(self, turn: int, at: float, suffix: str = "") -> Task:
        if turn not in self:
            self[turn] = Task(self._id(turn) + suffix, self._session, turn, self._view, at)
        return self[turn]

    def _id(self, turn: int) -> str:
        return task_id(self._session, self.began_at or 0.0, turn)


def message_json(id: str, parts: list[Json], context: str, **fields: Any) -> Json:
    """A message, by default the agent's."""
    return {"messageId": id, "contextId": context, "role": "ROLE_AGENT", "parts": parts} | fields


def _said_in(answer: Answer) -> Message | None:
    """The caller's own message, if one was taken for this answer."""
    if not (isinstance(answer, Provide) and answer.message_id):
        return None
    value = answer.output
    text = value if isinstance(value, str) else to_json(value).decode()
    return Message.user(text, id=answer.message_id)


def _parts(message: Message) -> list[Json]:
    text = [{"text": message.text}] if message.text else []
    return text + [_file(block) for block in message.content if type(block) is Media]


def _file(media: Media) -> Json:
    return present(raw=media.data, url=media.url, mediaType=media.mime_type, filename=media.name)
