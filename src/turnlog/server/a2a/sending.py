"""A client's message: which task it is for, what it does there, and what comes of it."""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from itertools import count
from typing import Any

from turnlog import Answer, InvalidAnswer, InvalidInput, Media, Message, Provide, Result
from turnlog import events as ev
from turnlog.server.a2a.context import Context, Results, find, key_for
from turnlog.server.a2a.errors import Code, no_push, refusal
from turnlog.server.a2a.repeats import context_for, reuses_an_id, value_in
from turnlog.server.a2a.request import SendParams
from turnlog.server.a2a.tasks import Task, message_json
from turnlog.server.a2a.updates import Updates
from turnlog.server.connection import Connection
from turnlog.server.errors import HTTPError
from turnlog.server.service import Service
from turnlog.server.waits import own_waits, passed_over, ran_last
from turnlog.server.wire import Json, blocked_text

_STORED: Result[Any] = Result("accepted", 0)


class Sending:
    """One `SendMessage` or `SendStreamingMessage`.

    Attributes:
        task: The task that the message went to, once the first result has been given.
    """

    def __init__(self, params: SendParams, connection: Connection, service: Service) -> None:
        if params.configuration.task_push_notification_config:
            raise no_push()
        self._params, self._connection, self._service = params, connection, service
        self._said, self._answers = params.message.said(), params.message.answers()
        self.task: Task | None = None
        self._named: Task | None = None
        self._updates: Updates | None = None
        self._result: Result[Any] | None = None
        self._has_turn = False
        try:
            service.agent.model.check([self._said] if self._said else [])
        except InvalidInput as error:
            raise refusal(Code.CONTENT_TYPE_NOT_SUPPORTED, str(error)) from None

    def snapshot(self, task: Task) -> Json:
        """The result that gives a whole task."""
        self.task = task
        return {"task": task.json(self._params.configuration.history_length)}

    async def results(self, *, updates: bool) -> Results:
        """A message; or a task and, if they are wanted, its updates until it ends or waits."""
        context, named = await self._open()
        await self._settle_id(context)
        self._named = named = named and context.tasks.named(named.id)
        task = self._had_it(context, named)
        if self._was_for_an_operator(context):
            yield [self._no_task(context, None)]
            return
        if named and named.is_over and not task:
            why = f"The task {named.id} is over. Send the message with its contextId alone."
            raise refusal(Code.UNSUPPORTED_OPERATION, why)
        if not self._said and await context.are_for_the_background(self._answers):
            yield [self._no_task(context, await self._store_answers(context))]
            return
        if task:
            results = self._watch(context, task)
        else:
            results = self._run(context, await self._inputs(context, named), updates)
        async with aclosing(results):
            async for batch in results:
                yield batch

    async def _open(self) -> tuple[Context, Task | None]:
        message = self._params.message
        if message.task_id:
            context, task = await find(message.task_id, self._connection, self._service)
            if message.context_id not in ("", task.session):
                raise InvalidInput(f"The task {task.id} is not of that contextId.")
            return context, task
        if not message.context_id and self._answers:
            raise InvalidInput("Answers need a taskId or a contextId.")
        if self._said and not message.context_id:
            return await context_for(self._said, self._connection, self._service), None
        context = Context(message.context_id, self._connection, self._service)
        await context.read()
        return context, None

    async def _settle_id(self, context: Context) -> None:
        """Read back to the message. Other words under a used id are a new one, and get a suffix."""
        suffixes = count(2)
        while said := self._said:
            await context.reach(said)
            if not reuses_an_id(context.log, said):
                return
            self._said = said.replace(id=f"{self._params.message.message_id}~{next(suffixes)}")

    def _was_for_an_operator(self, context: Context) -> bool:
        """Whether the log has this message from between turns, and no task was made for it."""
        log, said = context.log, self._said
        if said is None or said.id not in log.places or log.lines[log.places[said.id]].turn:
            return False
        return said.id not in context.tasks.queued

    def _had_it(self, context: Context, named: Task | None) -> Task | None:
        """The task that has had this message, as far as the log was read."""
        if self._said:
            return context.tasks.of_message(self._said)
        if named is None:
            return None
        if strange := [answer.id for answer in self._answers if answer.id not in named.waits]:
            raise InvalidAnswer(f"The task {named.id} has no wait {strange[0]!r:.80}.")
        had = (type(named.waits[answer.id].answer) is type(answer) for answer in self._answers)
        return named if named.is_over and all(had) else None

    async def _inputs(self, context: Context, named: Task | None) -> list[Message | Answer]:
        said, answers = self._said, self._answers
        if said is None:
            return [*answers]
        is_for_the_turn = named and named.turn == context.turn.number
        if not (is_for_the_turn and ran_last(context.log, context.key.user)):
            return [*answers, said]
        waits = await own_waits(self._service.agent, context.view, context.turn.pending)
        is_text = not any(isinstance(block, Media) for block in said.content)
        is_asked = len(waits) == 1 and waits[0].kind != "approval"
        if is_asked and is_text and not answers:
            return [Provide(waits[0].id, value_in(said.text, waits[0]), message_id=said.id)]
        denials = [] if context.turn.operator else passed_over(waits, answers)
        return [*answers, *denials, said]

    async def _store_answers(self, context: Context) -> Result[Any]:
        """Answers for the background belong to no task, even if a turn follows them at once."""
        self._connection.store_inputs(self._answers)
        run = self._service.run(context.view, *self._answers, session=context.key.session)
        async with aclosing(run) as batches:
            async for batch in batches:
                for event in batch:
                    if isinstance(event, ev.TurnStarted):
                        return _STORED
                    if isinstance(event, ev.TurnFinished) and not event.result.turn:
                        return context.view.result(event.result)  # a guard may have blocked them
        return _STORED

    async def _run(
        self, context: Context, inputs: Sequence[Message | Answer], live: bool
    ) -> Results:
        self._connection.store_inputs(inputs)
        said = next((each for each in inputs if isinstance(each, Message)), None)
        run = self._service.run(
            context.view, *inputs, session=context.key.session,
            key=key_for(said) if said else None,
            if_pending="queue", if_running="queue",
            prompt=self._params.configuration.return_immediately,
        )  # fmt: skip
        is_queued = False
        try:
            async with aclosing(run) as batches:
                async for batch in batches:
                    if is_queued := isinstance(batch[0], ev.QueuedEvent) and not batch[0].seq:
                        break
                    await context.note_beginning(batch)
                    yield [each for event in batch for each in self._take(event, context, live)]
        except HTTPError:
            if not (self.task and self.task.is_over):  # if it is, its status has told of this
                raise
        if self.task is None:
            async with aclosing(self._ran_elsewhere(context, is_queued)) as results:
                async for out in results:
                    yield out

    def _take(self, event: ev.Event, context: Context, live: bool) -> Iterable[Json]:
        if isinstance(event, ev.TurnFinished):
            self._result = context.view.result(event.result)
        if isinstance(event, ev.DurableEvent) and not context.apply(event):
            return ()
        if self._updates:
            shown = context.view.event(event) if live else None
            return self._updates.of(shown) if shown else ()
        if task := self._begun_by(event, context):
            self._updates = Updates(task)
            return [self.snapshot(task)]
        return ()

    def _begun_by(self, event: ev.Event, context: Context) -> Task | None:
        """The task, once it has the inputs."""
        task, named = context.tasks.current, self._named
        task = named if named and task and named.turn == task.turn else task
        self._has_turn |= isinstance(event, ev.TurnStarted | ev.TurnResumed)
        if self._said:
            return task if self._has_turn and task and self._said.id in task.messages else None
        return task if isinstance(event, ev.TurnResumed) else None

    async def _ran_elsewhere(self, context: Context, is_queued: bool) -> Results:
        """The inputs were queued, had before, blocked, for the background, or for an operator."""
        result, task = self._result, None
        if is_queued and not context.turn.operator:
            await context.wait(lambda: self._had_it(context, None))
            task = self._had_it(context, None)
        elif result and result.turn:
            task = await context.task(result.turn)
            task = (self._said and self._had_it(context, None)) or task
        elif result and result.reason == "cancelled" and self._said:  # it has just been withdrawn
            await context.task(0)
            task = self._had_it(context, None)
        if task:
            async with aclosing(self._watch(context, task)) as results:
                async for batch in results:
                    yield batch
        else:
            yield [self._no_task(context, result)]

    async def _watch(self, context: Context, task: Task) -> Results:
        yield [self.snapshot(task)]
        async with aclosing(context.follow(task, lambda: task.result)) as results:
            async for batch in results:
                yield batch

    def _no_task(self, context: Context, result: Result[Any] | None) -> Json:
        """The answer to inputs that began no turn. With no result, they are for an operator."""
        if result is None:
            text, reason = "An operator has this conversation, and will reply.", "taken_over"
        elif (reason := result.reason) == "accepted":
            text = "The answers are stored."
        else:
            text = blocked_text(result)
        id, about = f"{self._params.message.message_id}:reply", {"reason": reason}
        return {"message": message_json(id, [{"text": text}], context.key.session, metadata=about)}
