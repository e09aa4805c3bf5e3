"""One caller's view of one context, from the end of its log and on as it grows."""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress

from turnlog import Answer, InvalidInput, Key, Message, Pending
from turnlog import events as ev
from turnlog.server.a2a.tasks import Task, Tasks, not_found, place_of
from turnlog.server.a2a.updates import Updates
from turnlog.server.connection import Connection
from turnlog.server.edits import key_of
from turnlog.server.service import Service
from turnlog.server.tail import began_at
from turnlog.server.thread import NO_SESSION, Thread, read_until
from turnlog.server.wire import Json
from turnlog.session.answering import AnswerIndex

Results = AsyncGenerator[list[Json], None]
"""Batches of a stream's results."""


class Context:
    """A session of the caller's own.

    Attributes:
        head: The `seq` up to which `tasks` have had the log.
        turn: The latest turn, as `log` is the end of the log, when that was last read.
    """

    def __init__(self, session: str, connection: Connection, service: Service) -> None:
        self.connection, self.service = connection, service
        self.key, self.view = Key(connection.caller.user, session), service.view(connection.caller)
        self.log, self.head, self.turn = NO_SESSION
        self.tasks = Tasks(session, self.view)

    async def read(self, enough: Callable[[Thread], bool] = lambda log: True) -> None:
        """Read the log anew, by default its latest turns."""
        async with self.connection.reading():
            self.log, self.head, self.turn = await read_until(self.service.agent, self.key, enough)
        self.view = self.view.during(self.turn.operator)
        self.tasks = Tasks(self.key.session, self.view)
        await self.note_beginning(self.log.events)
        for event in self.log.events:
            self.tasks.apply(event)

    async def note_beginning(self, events: Iterable[ev.Event]) -> None:
        """Call it before events are applied: another request may have begun an empty context."""
        if self.tasks.began_at is None:
            stored = (event for event in events if isinstance(event, ev.DurableEvent) and event.seq)
            if earliest := next(stored, None):
                self.tasks.began_at = await began_at(self.service.agent, self.key, earliest)

    async def task(self, turn: int) -> Task | None:
        """Read the log back to this turn."""
        await self.read(lambda log: _reaches(log, turn))
        return self.tasks.get(turn)

    async def reach(self, message: Message) -> None:
        """Read the log back to before a message first came, whatever has replaced it since."""
        if not self.head:
            return
        async with self.service.agent._logs.reading(self.key) as folded:
            turn = folded.state.keys.get(key_for(message))
        if turn is not None and not _reaches(self.log, turn - 1):
            await self.task(turn - 1)

    async def are_for_the_background(self, answers: Sequence[Answer]) -> bool:
        """Whether each is to a background call's wait, open or not."""

        def waits_in(log: Thread) -> list[Pending]:
            return [item.wait for item in log.waits if index.to(item.wait)]

        def reaches(log: Thread) -> bool:
            return len(index.to(*waits_in(log))) >= len(answers)

        index, log = AnswerIndex(answers), self.log
        if not reaches(log):
            async with self.connection.reading():
                log, *_ = await read_until(self.service.agent, self.key, reaches)
        return reaches(log) and all(wait.background for wait in waits_in(log))

    def apply(self, event: ev.Durable) -> bool:
        """Take in an event. Returns whether it is new."""
        if is_new := event.seq > self.head:
            self.head = event.seq
            self.tasks.apply(event)
        return is_new

    async def follow(self, task: Task, until: Callable[[], object]) -> Results:
        """A task's updates, from any replica. They are the log's, so all followers get the same."""
        updates = Updates(task)
        async with aclosing(self._events(until)) as events:
            async for event in events:
                if shown := self.view.durable(event):
                    yield list(updates.of(shown))

    async def wait(self, until: Callable[[], object]) -> None:
        """Take in new events until this is true."""
        async for _ in self._events(until):
            pass

    async def _events(self, until: Callable[[], object]) -> AsyncGenerator[ev.Durable, None]:
        log = self.service.agent.follow(self.key.session, user=self.key.user, after=self.head)
        async with aclosing(log):
            while not until():
                await self.note_beginning([event := await anext(log)])
                self.apply(event)
                yield event


def key_for(message: Message) -> str:
    """A message's idempotency key. A task is not undone by a rewind, so no rewind changes it."""
    return key_of(message, {})


def _reaches(log: Thread, turn: int) -> bool:
    return any(item.turn is not None and item.turn <= turn for item in log.items)


async def find(id: str, connection: Connection, service: Service) -> tuple[Context, Task]:
    """The caller's task with this id."""
    session, turn = place_of(id)
    context = Context(session, connection, service)
    with suppress(InvalidInput):  # no session can have that name
        await context.task(turn)
    if (task := context.tasks.named(id)) is None:
        raise not_found(id)
    return context, task
