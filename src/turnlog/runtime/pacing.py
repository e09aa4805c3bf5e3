"""Lets only a few runs begin in each pass of an event loop, so that a crowd does not stall it."""

import asyncio
import threading
from collections import deque

RUNS_IN_A_PASS = 8

_here = threading.local()


class _Line:
    """The runs that have begun in this pass of a loop, and those that wait for a later one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.begun = loop, 0
        self.waiting: deque[asyncio.Future[None]] = deque()

    def next_pass(self) -> None:
        self.begun = 0
        while self.waiting and self.begun < RUNS_IN_A_PASS:
            if not (waiter := self.waiting.popleft()).cancelled():
                self.admit()
                waiter.set_result(None)

    def admit(self) -> None:
        if not self.begun:
            self.loop.call_soon(self.next_pass)
        self.begun += 1


async def wait_in_line() -> None:
    """Return at once, unless this pass has had its share of runs. They begin in their order."""
    loop = asyncio.get_running_loop()
    line: _Line | None = getattr(_here, "line", None)
    if line is None or line.loop is not loop:
        line = _here.line = _Line(loop)
    if line.begun < RUNS_IN_A_PASS:
        line.admit()
    else:
        line.waiting.append(waiter := loop.create_future())
        await waiter
