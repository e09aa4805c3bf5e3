"""The activity: one order, carried out with the agent's own verbs."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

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
from turnlog.session.result import Result, TurnInfo
from turnlog.temporal.orders import ACTIVITY, Failure, Order, Outcome, fits, pack, unpack
from turnlog.tools.output import as_json

logger = logging.getLogger("turnlog")

_REFUSALS = (InvalidAnswer, InvalidInput, PendingCalls, UnknownSession)


class GivenUp(TurnlogError):
    """A turn has lost its worker too often."""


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
        self._number = activity.info().attempt
        self._admitted = False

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
            if order.verb == "wake" and not self._admitted:
                return outcome  # with the same deadline it would only fail again, at once
        return outcome.replace(deadline=_deadline(await self._latest()))

    async def _act(self) -> Result[Any] | None:
        agent, order = self._agent, self._order
        if order.verb == "interrupt":
            with suppress(UnknownSession):
                await agent.cancel(order.session, user=order.user)
            return None
        if order.verb == "cancel":
            await self._cancel()
            return None
        if order.verb == "wake" and not await self._is_due(await self._latest()):
            return None  # answered elsewhere; what has happened since is not ours to continue
        started = await agent.start(
            *order.messages,
            *order.answers,
            session=order.session,
            user=order.user,
            key=order.key,
            if_pending=order.if_pending,
        )
        self._admitted = True
        result = await self._result(started)
        if result.reason == "failed" and self._number > 1:  # with no error: it was not even tried
            raise GivenUp(f"The turn has failed: {result.stop_reason}.")
        return result

    async def _is_due(self, turn: TurnInfo | None) -> bool:
        """Whether a deadline has passed, or an earlier attempt to settle it was left unfinished."""
        if turn and self._number > 1 and (turn.result is None or turn.result.reason == "failed"):
            return True
        return (deadline := _deadline(turn)) is not None and deadline <= await self._agent.now()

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
        return error.retryable if isinstance(error, ModelError) else not self._admitted

    async def _cancel(self) -> None:
        """A dead worker's lease may still stand, so take the session to see the cancel through."""
        agent, order = self._agent, self._order
        if await self._latest() and await agent.cancel(order.session, user=order.user):
            await agent.append(session=order.session, user=order.user)

    async def _latest(self) -> TurnInfo | None:
        try:
            return await self._agent.latest_turn(self._order.session, user=self._order.user)
        except UnknownSession:
            return None


def _deadline(turn: TurnInfo | None) -> float | None:
    waits = turn.pending if turn else []
    return min((wait.expires_at for wait in waits if wait.expires_at is not None), default=None)


async def _beat(seconds: float) -> None:
    while True:  # the SDK sends only as many of these as the heartbeat timeout needs
        activity.heartbeat()
        await asyncio.sleep(seconds)
