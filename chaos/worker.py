"""A worker process: callers that share sessions with other workers, and the recovery sweep."""

import asyncio
import logging
import os
import random
import time
import traceback
from collections.abc import Awaitable
from multiprocessing.connection import Connection

import turnlog
from chaos.ledger import Acknowledged, Attempt, Ledger, Refused, Steered, TimerSet, Wrong
from chaos.shop import PLANS, TIMER_SECONDS, shop
from chaos.stores import connect
from turnlog import Agent, Approve, Deny, Pending, Provide, Resolve, Result

CALLERS = 3
SESSIONS_IN_USE = 12

_EXPECTED = (
    turnlog.StoreError,
    turnlog.SessionBusy,
    turnlog.InvalidAnswer,
    turnlog.UnknownSession,
)


class Caller:
    """Uses the agent as an application does, and notes all that it is told."""

    def __init__(self, agent: Agent, ledger: Ledger, seed: int) -> None:
        self._agent, self._ledger, self._random = agent, ledger, random.Random(seed)

    async def roam(self) -> None:
        """For ever. The sessions in use shift each second, so that new ones keep starting."""
        while True:
            session = f"s{int(time.monotonic()) + self._random.randrange(SESSIONS_IN_USE)}"
            chance = self._random.random()
            if chance < 0.03:
                await self.guarded(self._agent.cancel(session, background=chance < 0.015))
            elif chance < 0.08:
                await self.guarded(self._steer(session))
            elif chance < 0.2:
                act = self._random.choice([self._notify, self._schedule, self._resolve])
                await self.guarded(act(session))
            else:
                await self.guarded(self.order(session))
            await asyncio.sleep(self._random.uniform(0, 0.03))

    async def order(
        self, session: str, kind: str | None = None, job: str | None = None, answer_at: float = 0
    ) -> None:
        """Send a job, and answer whatever waits in its session, though not before `answer_at`."""
        kind, job = kind or self._random.choice(list(PLANS)), job or self._name("job")
        if_pending = self._random.choices(["raise", "cancel", "queue"], [6, 1, 1])[0]
        options = {"if_pending": if_pending, "if_running": self._random.choice(["wait", "queue"])}
        try:
            run = self._agent.run(f"{kind} {job}", session=session, key=job, **options)
            result = await self._timed("message", session, run)
        except turnlog.PendingCalls as error:
            await self.answer(error.pending)
        else:
            self._acknowledge(result, job=job)
            await asyncio.sleep(answer_at - time.monotonic())
            await self.answer(result.pending or await self._agent.pending(session))

    async def answer(self, pending: list[Pending]) -> None:
        """Answer until nothing waits."""
        while pending:
            wait = pending[0]
            answer = Approve(wait.id) if wait.kind == "approval" else Provide(wait.id, "Monday")
            if self._random.random() < 0.15:
                answer = Deny(wait.id)
            run = self._agent.run(answer, session=wait.session)
            result = await self._timed("answer", wait.id, run)
            self._acknowledge(result, call=wait.id, answer=type(answer).__name__)
            pending = result.pending

    async def guarded(self, work: Awaitable[object]) -> None:
        """Note the work's error, if it has one."""
        try:
            await work
        except _EXPECTED as error:
            self._ledger.note(Refused(type(error).__name__))
        except Exception:
            self._ledger.note(Wrong("unexpected error", traceback.format_exc()))

    async def _steer(self, session: str) -> None:
        text = self._name("note")
        await self._agent.steer(text, session=session)
        self._ledger.note(Steered(session, text))

    async def _notify(self, session: str) -> None:
        text = self._name("notice")
        await self._agent.notify(text, session=session, key=text)
        self._ledger.note(Steered(session, text))

    async def _schedule(self, session: str) -> None:
        text, after = self._name("timer"), self._random.uniform(0, TIMER_SECONDS)
        await self._agent.schedule(text, after=after, session=session)
        self._ledger.note(TimerSet(session, text))

    async def _resolve(self, session: str) -> None:
        for unknown in await self._agent.unresolved(session=session):
            result = await self._agent.run(Resolve(unknown.id), session=session)
            self._acknowledge(result, call=unknown.id, answer="Resolve")

    async def _timed(self, kind: str, target: str, run: Awaitable[Result]) -> Result:
        began = time.monotonic()
        try:
            return await run
        finally:
            self._ledger.note(Attempt(kind, target, os.getpid(), began, time.monotonic()))

    def _acknowledge(self, result: Result, **what: str) -> None:
        head = result.session, result.turn, result.reason, result.text
        self._ledger.note(Acknowledged(*head, **what))

    def _name(self, prefix: str) -> str:
        return f"{prefix}{self._random.getrandbits(48):x}"


class _Alarm(logging.Handler):
    """Notes unexpected errors that have no caller, such as those of a recovered turn."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(logging.ERROR)
        self._ledger = ledger

    def emit(self, record: logging.LogRecord) -> None:
        # asyncpg leaves this behind when a time-out cuts off a connection that it has just opened.
        if "exception=ConnectionError('unexpected connection_lost() call')" in record.getMessage():
            return
        if not (record.exc_info and isinstance(record.exc_info[1], _EXPECTED)):
            self._ledger.note(Wrong("unexpected error", self.format(record)))


def work(
    url: str, fenced: bool, ledger: Ledger, seed: int, skew: float, orders: Connection
) -> None:
    """Work until killed, or until the other end of `orders` is gone, on a clock `skew` s ahead."""
    true_time = time.time
    time.time = lambda: true_time() + skew
    logging.basicConfig(handlers=[_Alarm(ledger)])
    agent = shop(connect(url, timeout=1, fenced=fenced, ledger=ledger), ledger, busy_seconds=1)
    callers = [Caller(agent, ledger, seed * CALLERS + number) for number in range(CALLERS)]

    async def serve() -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(callers[0].guarded(agent.recover(every=0.25)))
            for caller in callers:
                tasks.create_task(caller.roam())
            while True:
                try:
                    order = await asyncio.to_thread(orders.recv)
                except (EOFError, OSError):
                    os._exit(0)
                tasks.create_task(callers[0].guarded(callers[0].order(*order)))

    asyncio.run(serve())
