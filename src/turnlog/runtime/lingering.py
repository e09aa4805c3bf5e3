"""A body that outlives its call: it says that it still runs, and then resolves the call itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any

from turnlog.errors import StoreError
from turnlog.runtime import call_leases
from turnlog.runtime.link import Link
from turnlog.runtime.reconciling import Finder
from turnlog.runtime.scope import Control, Scope
from turnlog.session.commands import Report
from turnlog.session.entries import Entry, Settled
from turnlog.session.state import Call, State, Turn
from turnlog.tools.signals import Suspend

logger = logging.getLogger("turnlog")

_tasks: set[asyncio.Task[None]] = set()


def linger(scope: Scope, call: Call, thread: Callable[[], Awaitable[Any]], is_body: bool) -> None:
    """Hold the call's lease until the thread ends. If that is the body, report its outcome."""
    state = state_around(scope.state, call)
    finder = Finder(
        scope.detached(state, Control(state)), call, scope.toolbox.tools[call.request.name]
    )

    async def wait() -> None:
        try:
            with suppress(StoreError):
                if lease := await call_leases.acquire(scope.logs, call.id, 0):
                    await call_leases.release(call.id, lease)
            if not is_body:
                with suppress(Exception, Suspend):
                    await thread()
            elif outcome := await finder.by_waiting(thread):
                await _report_late(scope, outcome, finder.sequels(outcome))
        finally:
            for lease in call_leases.lingering.pop(call.id, ()):
                await lease.release()

    call_leases.lingering.setdefault(call.id, [])
    _begin(wait())


def outlast(scope: Scope, call: Call, task: asyncio.Task[Any]) -> None:
    """`linger` for a task that has been cancelled, if it goes on all the same."""
    if not task.done() and call.phase == "started":
        linger(scope, call, lambda: asyncio.wait([task]), False)


def report_late(scope: Scope, outcome: Entry, sequels: Sequence[Entry]) -> None:
    """Have the log told how a body ended that would not be cancelled."""
    if isinstance(outcome, Settled):
        _begin(_report_late(scope, outcome, sequels))


async def _report_late(scope: Scope, outcome: Settled, sequels: Sequence[Entry]) -> None:
    root = scope.root
    if root is not scope and root.control.children:  # its call is handed up when they have ended
        await asyncio.wait(root.control.children)
    news = Report(root.log_id, outcome.id, -1, -1, [*sequels, outcome])
    await Link.to(root.logs, root.key).report(news)


def state_around(state: State, call: Call) -> State:
    """A private copy of the session's state, in which this call alone is open."""
    own = deepcopy(call)
    own.origin, private = None, copy(state)
    private.turn = Turn(
        state.turn.number, state.turn.agent, status="running", calls={call.id: own}, open=1
    )
    private.messages, private.values = state.messages.copy(), state.values.copy()
    private.background, private.unresolved = {}, {}
    return private


def _begin(work: Coroutine[Any, Any, None]) -> None:
    def ended(task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("Could not store how a call that was cut off ended", exc_info=error)

    _tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(ended)
