"""The sweep that finds turns whose writer died, or whose wait has passed its deadline."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

from turnlog.errors import SessionBusy, StoreError
from turnlog.log.logs import Logs
from turnlog.runtime.config import AgentConfig
from turnlog.runtime.turn import TurnRunner
from turnlog.runtime.writer import Writer
from turnlog.session.admission import needs_recovery
from turnlog.session.result import Result
from turnlog.stores.protocol import Key, Query

logger = logging.getLogger("turnlog")

AT_ONCE = 16


class Sweep:
    """Recovers one agent's turns. The lease decides who gets a turn, so any number may sweep."""

    def __init__(
        self, logs: Logs, config: AgentConfig, begin: Callable[[Writer], TurnRunner]
    ) -> None:
        self._logs, self._config, self._begin = logs, config, begin
        self._running: dict[asyncio.Future[Result[Any]], TurnRunner] = {}
        self._results: list[Result[Any]] = []
        self._strangers: set[str] = set()

    async def once(self) -> list[Result[Any]]:
        """Sweep, and return how each turn that was recovered ended."""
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
            if info.agent != self._config.name:
                continue
            if len(self._running) >= AT_ONCE:
                await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            try:
                await self._recover(Key(info.user, info.session))
            except SessionBusy:
                pass  # its writer lives
            except StoreError as error:  # one bad log must not hold up the others
                logger.warning("Could not recover session %r: %s", info.session, error)

    async def _recover(self, key: Key) -> None:
        writer = await Writer.open(self._logs, key, wait=False)
        if needs_recovery(writer.state.turn, writer.journal.now()) and self._owns(writer):
            run = self._begin(writer)
            run.unattended()
            self._running[run.outcome] = run
            run.outcome.add_done_callback(self._ended)
        else:
            await writer.close()

    def _owns(self, writer: Writer) -> bool:
        """Named agents go by their name, and the others by their tools and middleware."""
        turn, own = writer.state.turn, self._config.fingerprint
        if turn.agent != self._config.name:
            return False
        if own is None or turn.fingerprint is None or turn.fingerprint == own:
            return True
        if turn.fingerprint not in self._strangers:
            self._strangers.add(turn.fingerprint)
            logger.warning(
                "Session %r is left to the unnamed agent that began its turn, which had other "
                "tools or middleware. Give an agent a name= to recover its turns across deploys.",
                writer.key.session,
            )
        return False

    def _ended(self, outcome: asyncio.Future[Result[Any]]) -> None:
        if result := self._running.pop(outcome).result:
            self._results.append(result)
