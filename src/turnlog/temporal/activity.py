"""The activity: one order, carried out with the agent's own verbs."""

import asyncio
import logging
from contextlib import suppress
from typing import Any, TypedDict

from temporalio import activity
from temporalio.common import RawValue

from turnlog.agent import Agent
from turnlog.errors import (
    InvalidAnswer,
    InvalidInput,
    ModelError,
    PendingCalls,
    SessionBusy,
    StoreError,
    TurnlogError,
    UnknownSession,
)
from turnlog.runtime.stream import StartedTurn
from turnlog.session.admission import MAX_CRASHES
from turnlog.session.result import Result, TurnInfo
from turnlog.sessions import Sessions
from turnlog.temporal.orders import ACTIVITY, Failure, Order, Outcome, fits, pack, unpack
from turnlog.tools.output import as_json

logger = logging.getLogger("turnlog")

HANDBACK_HEARTBEATS = 4  # a handback passes no workflow, so one looks for it this often

_REFUSALS = (InvalidAnswer, InvalidInput, PendingCalls, UnknownSession)


class _Where(TypedDict):
    session: str
    user: str


class GivenUp(TurnlogError):
    """A turn has lost its worker too often."""


class WakeFailed(TurnlogError):
    """A turn with no caller has failed. The next attempt tries it again, and learns why."""


class Turns:
    """An agent's activity."""

    def __init__(self, agent: Agent[Any, Any]) -> None:
        self._agent = agent

    @activity.defn(name=ACTIVITY)
    async def carry_out(self, packed: RawValue) -> RawValue:
        """What it raises, Temporal retries. An error that is final is part of the outcome."""
        order = unpack(packed, Order)
        beating = asyncio.create_task(_beat(order.heartbeat_seconds / 8))
        try:
            outcome = await Attempt(self._agent, order).outcome()
        finally:
            beating.cancel()
        if fits(reply := pack(outcome)):
            return reply
        message = "The outcome is too large for Temporal. Read it with `latest_turn(session)`."
        return pack(Outcome(None, Failure("TurnlogError", message), outcome.deadline))


class Attempt:
    """One attempt at an order. The key and the answers make another attempt safe."""

    def __init__(self, agent: Agent[Any, Any], order: Order) -> None:
        self._agent, self._order = agent, order
        self._where: _Where = {"session": order.session, "user": order.user}
        self._number = activity.info().attempt
        self._admitted = self._dropped = False
        self._owes_retry = order.verb != "cancel"  # to a turn that has failed outside any activity

    async def outcome(self) -> Outcome:
        order, outcome = self._order, Outcome()
        try:
            if (result := await self._act()) and order.reply:
                outcome = Outcome(result.replace(value=as_json(result.value)))
        except Exception as error:
            if self._may_pass(error):
                raise
            trace = not isinstance(error, TurnlogError)
            logger.error("Session %r: %s", order.session, error, exc_info=trace)
            outcome = Outcome(failure=Failure.of(error))
        return outcome.replace(deadline=await self._next_wake(), dropped=self._dropped)

    async def _act(self) -> Result[Any] | None:
        agent, order, where = self._agent, self._order, self._where
        match order.verb:
            case "run":
                return await (self._run_burst() if order.burst else self._run(order))
            case "wake":
                return await self._wake()
            case "notify":
                await Sessions.notify(agent, order.text, **where, key=order.key)  # only stores it
                return await self._wake()
            case "schedule":
                after = order.due - await agent.now()
                await agent.schedule(
                    order.text, after=after, key=order.key, unless_reply=order.unless_reply, **where
                )
            case "unschedule":
                self._dropped = await agent.unschedule(order.key or "", **where)
            case "interrupt":
                with suppress(UnknownSession):
                    await agent.cancel(**where)
            case "cancel":
                await self._cancel()
        return None

    async def _run(self, order: Order) -> Result[Any]:
        started = await self._agent.start(
            *order.messages, *order.answers, **self._where,
            key=order.key, if_pending=order.if_pending, labels=order.labels, sent_at=order.sent_at,
        )  # fmt: skip
        self._admitted = True
        result = await self._result(started)
        if result.reason == "failed" and self._number > 1:  # with no error: it was not even tried
            raise GivenUp(f"The turn has failed: {result.stop_reason}.")
        return result

    async def _run_burst(self) -> Result[Any]:
        """Store each order's messages under its own key, and answer them all in one turn."""
        orders = [self._order, *self._order.burst]
        for order in orders:
            try:
                await self._agent.append(*order.messages, **self._where, key=order.key)
            except InvalidInput as error:  # a guard's refusal is of that message alone
                logger.error("Session %r: %s", order.session, error)
        labels = {name: value for order in orders for name, value in (order.labels or {}).items()}
        turn = self._order.then("wake").replace(labels=labels, sent_at=orders[-1].sent_at)
        return await self._run(turn)

    async def _wake(self) -> Result[Any] | None:
        """Do what is due. A turn that failed for a caller elsewhere is not ours to retry."""
        if (turn := await self._latest()) is None:
            return None
        if self._number > 1 and _has_failed(turn.result):
            self._owes_retry = False
            return await self._run(self._order.then("wake"))
        results: list[Result[Any]] = []
        with suppress(SessionBusy):  # its writer lives, and the next wake looks again
            results = await self._agent.recover(**self._where)
        result = results[-1] if results else turn.result if turn.unattended else None
        if result and _has_failed(result):
            self._admitted, self._owes_retry = True, False
            error = GivenUp if turn.crashes >= MAX_CRASHES else WakeFailed
            raise error(f"The turn has failed: {result.stop_reason}.")
        return results[-1] if results else None

    async def _next_wake(self) -> float | None:
        """The next deadline. While work runs outside any activity, a heartbeat later at most."""
        if (turn := await self._latest()) is None:
            return None
        if self._owes_retry and turn.unattended and _has_failed(turn.result):
            return await self._agent.now()
        if turn.due is None and not turn.awaits_handback:
            return None
        now = await self._agent.now()
        soon = now + self._order.heartbeat_seconds
        if turn.due is None or turn.due > now:
            look = now + HANDBACK_HEARTBEATS * self._order.heartbeat_seconds
            return min(turn.due or look, look) if turn.awaits_handback else turn.due
        if self._order.verb == "wake":  # what is due still could not be done, so do not hurry
            return min(turn.deadline, soon) if turn.deadline and turn.deadline > now else soon
        return now if turn.owes_turn else min(turn.deadline or soon, soon)

    async def _result(self, started: StartedTurn[Any]) -> Result[Any]:
        try:
            return await started.result()
        except asyncio.CancelledError:
            why, task = activity.cancellation_details(), asyncio.current_task()
            if not (task and why and why.cancel_requested):
                raise  # a shutdown or a lost heartbeat: the turn is left for the next attempt
            task.uncancel()
        await self._cancel()
        return await started.result()

    def _may_pass(self, error: Exception) -> bool:
        """Whether another attempt can do better."""
        if isinstance(error, StoreError | SessionBusy):
            return True
        if isinstance(error, (*_REFUSALS, GivenUp)):
            return False
        if not (self._admitted or self._order.reply):
            return True  # it is in no log yet, and nobody would hear that it was given up
        if self._number >= self._order.attempts:
            return False
        if isinstance(error, ModelError):
            return error.retryable
        return isinstance(error, WakeFailed) or not self._admitted

    async def _cancel(self) -> None:
        """A dead worker's lease may still stand, so take the session to see the cancel through."""
        agent, background = self._agent, self._order.background
        if await self._latest() and await agent.cancel(**self._where, background=background):
            await agent.append(**self._where)

    async def _latest(self) -> TurnInfo | None:
        try:
            return await self._agent.latest_turn(**self._where)
        except UnknownSession:
            return None


def _has_failed(result: Result[Any] | None) -> bool:
    return result is not None and result.reason == "failed"


async def _beat(seconds: float) -> None:
    while True:  # the SDK sends only as many of these as the heartbeat timeout needs
        activity.heartbeat()
        await asyncio.sleep(seconds)
