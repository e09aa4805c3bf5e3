"""`CancelTask`: take back a message that has had no turn, or else end its turn."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from turnlog.log.cache import Folded
from turnlog.runtime.writer import deliver, hand_in, send
from turnlog.server.a2a.context import Context, find
from turnlog.server.a2a.errors import Code, refusal
from turnlog.server.a2a.tasks import Task, not_found
from turnlog.server.connection import Connection
from turnlog.server.errors import HTTPError
from turnlog.server.service import Service
from turnlog.session.commands import Cancel, Posted, Withdraw

CANCEL_SECONDS = 10.0  # how long it waits for the session's writer to act


async def cancel_task(id: str, connection: Connection, service: Service) -> Task:
    """The task after the cancel. Only the log makes it `CANCELED`, so it then never runs."""
    context, task = await find(id, connection, service)
    if task.is_over:
        raise _too_late(task)
    if (own := task.queued) and (not task.turn or own.id in task.unread):
        async with _reading(context, task) as log:
            withdrawal = Withdraw(log.log_id, (own.id,))
        await send(service.agent._logs, context.key, withdrawal)
        context, task = await find(id, connection, service)
        await _wait(context, lambda: task.turn or task.is_over)
    if task.turn and not task.is_over:
        await _end_turn(context, task)
        await _wait(context, lambda: task.is_over)
    if task.is_over and task.state != "TASK_STATE_CANCELED":
        raise _too_late(task)
    return task


async def _end_turn(context: Context, task: Task) -> None:
    """Its background calls and unread messages go with it, but for those of other queued tasks."""
    async with _reading(context, task) as log:
        calls = log.state.background.values()
        ids = tuple(call.id for call in calls if call.origin and call.origin.turn == task.turn)
        commands: list[Posted] = [Cancel(log.log_id, task.turn, ids)]
        if unread := tuple(id for id in task.unread if context.tasks.queued.get(id, task) is task):
            commands.insert(0, Withdraw(log.log_id, unread, with_cancel=True))
    logs = context.service.agent._logs
    if await hand_in(logs, context.key, *commands):
        await deliver(logs, context.key)


@asynccontextmanager
async def _reading(context: Context, task: Task) -> AsyncIterator[Folded]:
    """The task's own log, so that no command reaches a later session of the same name."""
    async with context.service.agent._logs.reading(context.key) as log:
        if log.state.created_at != context.tasks.began_at:
            raise not_found(task.id)
        yield log


async def _wait(context: Context, until: Callable[[], object]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(context.wait(until), CANCEL_SECONDS)


def _too_late(task: Task) -> HTTPError:
    return refusal(Code.TASK_NOT_CANCELABLE, f"The task {task.id} is in {task.state}.")
