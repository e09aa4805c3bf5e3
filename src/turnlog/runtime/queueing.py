"""Messages that come while a turn runs: guarded and stored at once, and answered after it."""

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from itertools import groupby

from turnlog.errors import SessionBusy, UnknownSession
from turnlog.log.lease import RETRY_SECONDS, next_change, watching
from turnlog.log.logs import Logs
from turnlog.runtime.booking import Booking
from turnlog.runtime.call_leases import holding
from turnlog.runtime.config import AgentConfig, RunRequest
from turnlog.runtime.equipment import put_in_charge
from turnlog.runtime.handoffs import has_input_guards, team_of
from turnlog.runtime.input_guards import screen
from turnlog.runtime.inputs import split_inputs
from turnlog.runtime.scope import Control, Scope
from turnlog.runtime.setup import setup_of
from turnlog.runtime.writer import Writer, send
from turnlog.session.commands import Queue
from turnlog.session.messages import Message
from turnlog.session.originals import marked
from turnlog.stores.protocol import Key
from turnlog.streaming.dispatcher import EventDispatcher


async def screened(
    config: AgentConfig, logs: Logs, key: Key, request: RunRequest, messages: list[Message]
) -> list[Message]:
    """Messages that come outside any run, as the agent's guards leave them."""
    if not (messages and has_input_guards(config)):
        return messages
    log = await logs.private_copy(key)
    scope = Scope(config, request, key, logs, log, Control(log.state), EventDispatcher())
    await put_in_charge(scope, log.state.turn.in_charge)
    try:
        return await screen(scope, messages)
    finally:
        if scope.control.unbooked:
            await Booking(logs, key, scope.control.unbooked).store()


async def open_or_queue(
    config: AgentConfig,
    logs: Logs,
    key: Key,
    request: RunRequest,
    queued: Callable[[list[Message], int], object],
) -> Writer:
    """The session's writer. If that takes a wait, the request's messages are stored before it.

    The request is then left with no inputs, and `queued` is told of them and of their turn.
    """
    with suppress(SessionBusy):
        return await Writer.open(logs, key, wait=False)
    async with AsyncExitStack() as on_failure:
        async with holding(logs, request.name):
            writer = await _queue_and_open(config, logs, key, request, queued)
            on_failure.push_async_callback(writer.close)
        on_failure.pop_all()
    return writer


async def _queue_and_open(
    config: AgentConfig,
    logs: Logs,
    key: Key,
    request: RunRequest,
    queued: Callable[[list[Message], int], object],
) -> Writer:
    messages, answers = split_inputs(request.inputs, request.by)
    needs_a_run = any(member.hooks.input_guards for member in team_of(config).values())
    if answers or not messages or request.rewind is not None or needs_a_run:
        return await Writer.open(logs, key)
    with watching(logs.store, key) as changed:
        while not (place := await _place(logs, key, request.key)):  # nothing is committed yet
            with suppress(SessionBusy):
                return await Writer.open(logs, key, wait=False)
            await next_change(changed, RETRY_SECONDS)
    log_id, turn, is_repeat = place
    if is_repeat:
        queued([], turn)
        return await Writer.open_when_free(logs, key)
    messages = marked(await screened(config, logs, key, request, messages), request.inputs)
    config.models.get(request.model or config.model).check(messages)
    request.inputs, request.key, request.due = (), request.key or messages[0].id, True
    earlier, setup = request.earlier or {}, setup_of(request)
    for own, group in groupby(messages, lambda message: earlier.get(message.id, request.key)):
        await send(logs, key, Queue(log_id, list(group), own, setup))
    queued(messages, turn)
    return await Writer.open_when_free(logs, key)


async def _place(logs: Logs, key: Key, once: str | None) -> tuple[str, int, bool] | None:
    """The id of the log, the turn for a message with this key, and whether that has it already."""
    with suppress(UnknownSession):
        async with logs.reading(key) as log:
            had = None if once is None else log.state.keys.get(once)
            return log.log_id, had or log.state.turn.number + 1, had is not None
    await logs.check(key)
    return None
