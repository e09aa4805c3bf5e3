"""`CancelTask`: take back a message that has had no turn, or else end its turn."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from turnlog.runtime.writer import deliver, hand_in, send
from turnlog.server.a2a.context import Context, find
from turnlog.server.a2a.errors import Code, refusal
from turnlog.server.a2a.tasks import Task, not_found
from turnlog.server.connection import Connection
from turnlog.server.errors import HTTPError
from turnlog.server.service import Service
from turnlog.session.commands import Cancel, Withdraw

CANCEL_SECONDS = 10.0  # how long it waits for the session's writer to act


async def cancel_task(id: str, connection: Connection, service: Service) -> Task:
    """The task after the cancel. Only the log makes it `CANCELED`, so it then never runs."""
    context, task = await find(id, connection, service)
    if task.is_over:
        raise _too_late(task)
    logs, log_id = service.agent._logs, await _log_id(context, task)
    if (own := task.queued) and (not task.turn or own.id in task.unread):
        await send(logs, context.key, Withdraw(log_id, (own.id,)))
        context, task = await find(id, connection, service)
        await _wait(context, lambda: task.turn or task.is_over)
    if task.turn and not task.is_over:
        others = context.tasks.queued.keys() - {own and own.id}
        unread = Withdraw(log_id, tuple(id for id in task.unread if id not in others), True)
        commands = [unread] if unread.ids else []
        if await hand_in(logs, context.key, *commands, Cancel(log_id, task.turn)):
            await deliver(logs, context.key)
        await _wait(context, lambda: task.is_over)
    if task.is_over and task.state != "TASK_STATE_CANCELED":
        raise _too_late(task)
    return task


async def _log_id(context: Context, task: Task) -> str:
    """Commands name the task's log, so that they never reach a later session of the same name."""
    async with context.service.agent._logs.reading(context.key) as log:
        if log.state.created_at != context.tasks.began_at:
            raise not_found(task.id)
        return log.log_id


async def _wait(context: Context, until: Callable[[], object]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(context.wait(until), CANCEL_SECONDS)


def _too_late(task: Task) -> HTTPError:
    return refusal(Code.TASK_NOT_CANCELABLE, f"The task {task.id} is in {task.state}.")
