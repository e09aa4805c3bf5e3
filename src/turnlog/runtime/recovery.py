"""The sweep that finds turns whose writer died, or whose wait has passed its deadline."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

from turnlog.errors import SessionBusy, StoreError
from turnlog.log.journal import Journal
from turnlog.log.logs import Logs
from turnlog.runtime.run import Run
from turnlog.session.admission import needs_recovery
from turnlog.session.entries import Stopped
from turnlog.session.result import Result
from turnlog.session.steps import closing
from turnlog.stores.protocol import Key, Query

logger = logging.getLogger("turnlog")

MAX_CRASHES = 3
AT_ONCE = 16


class Sweep:
    """Recovers one agent's turns. The lease decides who gets a turn, so any number may sweep."""

    def __init__(self, logs: Logs, agent: str, begin: Callable[[Journal], Run]) -> None:
        self._logs, self._agent, self._begin = logs, agent, begin
        self._running: dict[asyncio.Task[Result[Any]], Run] = {}
        self._results: list[Result[Any]] = []

    async def once(self) -> list[Result[Any]]:
        """Sweep, and return how each turn that was taken over ended."""
        await self._sweep()
        if self._running:
            await asyncio.wait(self._running)
        return self._results

    async def forever(self, every: float) -> NoReturn:
        """Sweep every so many seconds, whether the store is up or not."""
        while True:
            try:
                await self._sweep()
            except StoreError as error:
                logger.warning("The recovery sweep could not use the store: %s", error)
            self._results.clear()
            await asyncio.sleep(every)

    async def _sweep(self) -> None:
        async for info in self._logs.scan(Query(due=time.time())):
            if info.agent != self._agent:
                continue
            if len(self._running) >= AT_ONCE:
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            try:
                await self._take_over(Key(info.user, info.session))
            except SessionBusy:
                pass  # its writer lives
            except StoreError as error:  # one bad log must not hold up the others
                logger.warning("Could not recover session %r: %s", info.session, error)

    async def _take_over(self, key: Key) -> None:
        journal = await self._logs.open(key, wait=False)
        turn, due = journal.state.turn, needs_recovery(journal.state.turn, time.time())
        if due and turn.crashes < MAX_CRASHES:
            run = self._begin(journal)
            run.unattended()
            self._running[run.task] = run
            run.task.add_done_callback(self._ended)
            return
        try:
            if due:
                given_up = Stopped("failed", f"given up after {turn.crashes + 1} crashes")
                journal.stage_all(closing(turn, given_up))
                await journal.commit(last=True)
                self._results += [turn.result.located(*key[:2])] if turn.result else []
        finally:
            await self._logs.close(journal)

    def _ended(self, task: asyncio.Task[Result[Any]]) -> None:
        run = self._running.pop(task)
        if task.cancelled():
            return
        if not task.exception():
            self._results.append(task.result())
        elif run.result:
            self._results.append(run.result)
