"""Threads for sync tools.

An executor would make a call wait for a free worker while its time limit runs, and would keep the
process from exiting behind a call that was given up. These threads do neither.
"""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from turnlog.loops import after_fork

T = TypeVar("T")

IDLE_SECONDS = 30

Outcome = tuple[Any, BaseException | None]


class _Job:
    """A function for a thread, and the future that its outcome goes to."""

    outcome: Outcome | None = None

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function, self.context = function, contextvars.copy_context()
        self.future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    def report(self, outcome: Outcome) -> None:
        self.outcome = outcome
        if not self.future.done():
            self.future.set_result(outcome)


_idle: list[SimpleQueue[_Job]] = []
after_fork(_idle.clear)


async def in_thread(
    function: Callable[[], T],
    given_up: Callable[[Callable[[], Awaitable[T]]], object] | None = None,
) -> T:
    """Run `function` at once on another thread, with the caller's context variables.

    A cancel cannot stop the thread. `given_up` is then handed a way to wait for it again.
    """
    job = _Job(function)
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), name="turnlog-tool", daemon=True).start()
    jobs.put(job)

    async def result() -> T:
        value: T
        value, error = job.outcome or await job.future
        if error is not None:
            raise error
        return value

    try:
        return await result()
    except asyncio.CancelledError:
        if given_up:
            job.future = job.future.get_loop().create_future()
            given_up(result)
        raise


def _work(jobs: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run(jobs, jobs.get(timeout=IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # unless a caller has just picked this thread
                _idle.remove(jobs)
                return


def _run(jobs: SimpleQueue[_Job], job: _Job) -> None:
    outcome: Outcome
    try:
        outcome = job.context.run(job.function), None
    except BaseException as error:
        outcome = None, error
    _idle.append(jobs)
    with suppress(RuntimeError):  # the loop has closed
        job.future.get_loop().call_soon_threadsafe(job.report, outcome)
