"""Threads for sync tools.

An executor would make a call wait for a free worker while its time limit runs, and would keep the
process from exiting behind a call that was given up. These threads do neither.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from turnlog.loops import after_fork

T = TypeVar("T")

IDLE_SECONDS = 30

_Job = tuple[Callable[[], Any], contextvars.Context, "asyncio.Future[Any]"]
_idle: list[SimpleQueue[_Job]] = []
after_fork(_idle.clear)


async def in_thread(function: Callable[[], T]) -> T:
    """Run `function` at once on another thread, with the caller's context variables."""
    future = asyncio.get_running_loop().create_future()
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), name="turnlog-tool", daemon=True).start()
    jobs.put((function, contextvars.copy_context(), future))
    value: T
    value, error = await future
    if error is not None:
        raise error
    return value


def _work(jobs: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run(jobs, *jobs.get(timeout=IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # unless a caller has just picked this thread
                _idle.remove(jobs)
                return


def _run(
    jobs: SimpleQueue[_Job],
    function: Callable[[], Any],
    context: contextvars.Context,
    future: "asyncio.Future[Any]",
) -> None:
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = context.run(function), None
    except BaseException as error:
        outcome = None, error
    _idle.append(jobs)
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_report, future, outcome)


def _report(future: "asyncio.Future[Any]", outcome: object) -> None:
    if not future.done():
        future.set_result(outcome)
