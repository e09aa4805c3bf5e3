"""The events of a stream: a task as it stands, and then each change in it."""

from collections.abc import Iterator

from turnlog import Event
from turnlog import events as ev
from turnlog.server.a2a.tasks import REPLY, Task
from turnlog.server.wire import Json


class Updates:
    """What one client has of a task. An artifact can be replaced, which takes text back."""

    def __init__(self, task: Task) -> None:
        self._task, self._ids = task, {"taskId": task.id, "contextId": task.session}
        self._status, self._artifacts = task.status(), dict(task.artifacts)
        self._attempt: str | None = None  # whose text the reply has, where the log has not

    def of(self, event: Event) -> Iterator[Json]:
        """The updates for an event, which the task has had if it is a durable one."""
        match event:
            case ev.TextDelta():
                append, self._attempt = self._attempt == event.attempt, event.attempt
                yield self._artifact(_reply(event.text), append=append)
            case ev.Retracted() if event.attempt == self._attempt:
                yield from self._restore()
            case ev.DurableEvent():
                yield from self._changes(event)

    def _changes(self, event: ev.DurableEvent) -> Iterator[Json]:
        task = self._task
        if task.state == self._status["state"] == "TASK_STATE_SUBMITTED":
            return  # the event is another task's
        for id, artifact in task.artifacts.items():
            if self._artifacts.get(id) is not artifact:
                self._artifacts[id] = artifact
                self._attempt = None if id == REPLY else self._attempt
                yield self._artifact(artifact, lastChunk=True)
        if isinstance(event, ev.MessageEvent) and event.message.calls and event.message.text:
            aside = {"message": task.message_json(event.message)}  # the next reply replaces it
            yield {"statusUpdate": self._ids | {"status": self._status | aside}}
        is_an_edge = isinstance(event, ev.TurnStarted | ev.TurnResumed | ev.TurnFinished)
        if is_an_edge or task.state != self._status["state"]:
            if self._attempt:
                yield from self._restore()
            self._status = task.status()
            yield {"statusUpdate": self._ids | {"status": self._status}}

    def _restore(self) -> Iterator[Json]:
        self._attempt = None
        yield self._artifact(self._artifacts.get(REPLY) or _reply(""))

    def _artifact(self, artifact: Json, **flags: bool) -> Json:
        return {"artifactUpdate": {**self._ids, "artifact": artifact, **flags}}


def _reply(text: str) -> Json:
    return {"artifactId": REPLY, "parts": [{"text": text}]}
