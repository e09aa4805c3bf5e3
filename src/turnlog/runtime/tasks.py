"""An agent's runs and background calls in this process, kept so that closing it can wait."""

import asyncio
import time

from turnlog.loops import is_shared, run_on


class Tasks:
    """Tasks on any number of loops. Each has a future that is done if an outage strands it."""

    def __init__(self) -> None:
        self._stranded: dict[asyncio.Task[None], asyncio.Future[None]] = {}

    def add(self, task: asyncio.Task[None], stranded: asyncio.Future[None]) -> None:
        self._stranded[task] = stranded

    def discard(self, task: asyncio.Task[None]) -> None:
        self._stranded.pop(task, None)

    async def drain(self, timeout: float | None, outage_timeout: float) -> None:
        """Wait for them and for those that they begin.

        One that outlasts `timeout`, or an outage by `outage_timeout`, is left as a crash leaves it.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while tasks := [
            t for t in self._stranded.copy() if is_shared(t.get_loop()) and not t.done()
        ]:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            ends = (run_on(t.get_loop(), self._end(t, left, outage_timeout)) for t in tasks)
            await asyncio.gather(*ends)

    async def _end(self, task: asyncio.Task[None], timeout: float | None, outage: float) -> None:
        if stranded := self._stranded.get(task):
            either: list[asyncio.Future[None]] = [task, stranded]
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if stranded.done():
                await asyncio.wait([task], timeout=outage if timeout is None else timeout)
        task.cancel()
        await asyncio.wait([task])
