"""The sweep that finds what is due: work whose worker died, deadlines, timers and notices."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

from turnlog import vitals
from turnlog.backoff import pause
from turnlog.errors import SessionBusy, StoreError, UnreadableLog
from turnlog.log.lease import is_held_here
from turnlog.log.logs import Logs
from turnlog.runtime.call_leases import is_running
from turnlog.runtime.config import AgentConfig
from turnlog.runtime.turn import TurnRunner
from turnlog.runtime.writer import Writer
from turnlog.session.result import Result
from turnlog.session.state import State, Turn
from turnlog.stores.protocol import Key, Query

logger = logging.getLogger("turnlog")

AT_ONCE = 16
SLOT_SECONDS = 0.25  # a turn that takes longer goes on, and the sweep goes on without it
LONGEST_PAUSE = 5.0
CENSUS_SECONDS = 60  # how often the waiting sessions are counted, if anyone takes metrics


def owns(config: AgentConfig, turn: Turn) -> bool:
    """Whether this agent's sweeps take up a session with this latest turn.

    Named agents go by their name, and the others by their tools and middleware.
    """
    own, theirs = config.fingerprint, turn.fingerprint
    is_alike = own is None or theirs is None or own == theirs
    return is_alike and turn.agent in (config.name, "")  # a session with no turn yet is anyone's


class Sweep:
    """Recovers one agent's turns. The lease decides who gets a turn, so any number may sweep."""

    def __init__(
        self, logs: Logs, config: AgentConfig, begin: Callable[[Writer], TurnRunner]
    ) -> None:
        self._logs, self._config, self._begin = logs, config, begin
        self._running: dict[asyncio.Future[Result[Any]], TurnRunner] = {}
        self._results: list[Result[Any]] = []
        self._again: list[Key] = []  # sessions where messages had queued behind a crashed turn
        self._strangers: set[str] = set()
        self._failures = 0  # of the store, in a row
        self._next_census = 0.0

    async def once(self, key: Key | None = None) -> list[Result[Any]]:
        """Sweep the store, or one session, and return how each turn that was recovered ended."""
        if key is None:
            await self._sweep()
        else:
            await self._recover(key, None)
        while self._running or self._again:
            if self._again:
                await self._visit(self._again.pop(), None)
            else:
                await asyncio.wait(self._running)
        return self._results

    async def forever(self, every: float) -> NoReturn:
        """Sweep every so many seconds, and less often while the store is down."""
        failures = 0
        while True:
            try:
                await self._sweep()
                failures = 0
            except StoreError as error:
                failures += 1
                logger.warning("The recovery sweep could not use the store: %s", error)
            self._results.clear()
            self._again.clear()
            longest = max(every, LONGEST_PAUSE)
            await asyncio.sleep(pause(failures + 1, every, longest) if failures else every)

    async def _sweep(self) -> None:
        now, store, self._failures = await self._logs.now(), self._logs.store, 0
        slots = asyncio.Semaphore(AT_ONCE)
        try:
            async with asyncio.TaskGroup() as tasks:
                async for info in self._logs.scan(Query(due=now)):
                    key = Key(info.user, info.session)
                    if info.agent in (self._config.name, "") and not is_held_here(store, key):
                        await slots.acquire()
                        visit = tasks.create_task(self._visit(key, info.due or info.updated_at))
                        visit.add_done_callback(lambda _: slots.release())
        except ExceptionGroup as failed:
            raise failed.exceptions[0] from None
        if vitals.sinks and time.monotonic() >= self._next_census:
            await self._count_waiting(now)

    async def _visit(self, key: Key, due_since: float | None) -> None:
        """Recover one session. Its failure is its own, unless all others fail too."""
        try:
            await self._recover(key, due_since)
        except SessionBusy:
            pass  # its writer lives
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, UnreadableLog):
                self._failures += 1
                if self._failures > 2 * AT_ONCE:
                    raise
            unexpected = not isinstance(error, StoreError)
            logger.warning(
                "Could not recover session %r: %s", key.session, error, exc_info=unexpected
            )
            return
        self._failures = 0

    async def _recover(self, key: Key, due_since: float | None) -> None:
        writer = await Writer.open(self._logs, key, wait=False)
        now = writer.journal.now()
        try:
            is_due = self._owns(writer) and await self._has_work(writer.state, now)
        except BaseException:
            await writer.close()
            raise
        if is_due:
            vitals.record("sweep_lag", max(now - (due_since or now), 0))
            run = self._begin(writer)
            run.unattended()
            self._running[run.outcome] = run
            run.outcome.add_done_callback(self._ended)
            await asyncio.wait([run.outcome], timeout=SLOT_SECONDS)
        else:
            await writer.close()

    async def _has_work(self, state: State, now: float) -> bool:
        deadline = state.deadline
        if state.turn.status == "running" or state.owes_turn or (deadline or math.inf) <= now:
            return True
        return not all([await is_running(self._logs, c.id) for c in state.running_in_background])

    async def _count_waiting(self, now: float) -> None:
        self._next_census = time.monotonic() + CENSUS_SECONDS
        count, oldest = 0, now
        async for info in self._logs.scan(Query(status="waiting")):
            count, oldest = count + 1, min(oldest, info.updated_at)
        vitals.record("waiting", count)
        vitals.record("oldest_wait", now - oldest)

    def _owns(self, writer: Writer) -> bool:
        turn = writer.state.turn
        if owns(self._config, turn):
            return True
        is_namesake = turn.agent == self._config.name
        if is_namesake and turn.fingerprint and turn.fingerprint not in self._strangers:
            self._strangers.add(turn.fingerprint)
            logger.warning(
                "Session %r is left to the unnamed agent that began its turn, which had other "
                "tools or middleware. Give an agent a name= to recover its turns across deploys.",
                writer.key.session,
            )
        return False

    def _ended(self, outcome: asyncio.Future[Result[Any]]) -> None:
        run = self._running.pop(outcome)
        if run.result and run.is_news:
            self._results.append(run.result)
        if run.result and run.is_news and run.owes_turn:
            self._again.append(run.key)
