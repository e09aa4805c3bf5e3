"""A session's workflow: orders one at a time, and a timer for the next deadline.

It knows nothing of the conversation. So it ends when it has nothing to do, and the next order
starts it again.
"""

import asyncio
from collections import deque
from contextlib import suppress
from datetime import timedelta

import msgspec
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from turnlog.session.text import to_json
from turnlog.temporal.orders import (
    ACTIVITY,
    MAX_BYTES,
    MOVING,
    Backlog,
    Failure,
    Order,
    Outcome,
    fits,
    pack,
    unpack,
)

LONGEST_RUN = timedelta(days=30)  # Temporal insists on one; a dead worker is found by heartbeat
RETRIES = RetryPolicy(  # about a day in all
    backoff_coefficient=1.5, maximum_interval=timedelta(minutes=5), maximum_attempts=300
)

_OF_TIMERS = ("schedule", "unschedule")  # a cancel leaves timers alone
_DROPPED = Outcome(
    failure=Failure("TurnlogError", "The session was cancelled before this had a result.")
)


@workflow.defn(name="turnlog.session", sandboxed=False)  # the sandbox would import turnlog anew
class SessionWorkflow:
    @workflow.init
    def __init__(self, backlog: RawValue) -> None:
        handed = unpack(backlog, Backlog)
        self._alarm = handed.alarm
        self._queue = deque(self._with_reply(order) for order in handed.orders)
        self._activity: workflow.ActivityHandle[RawValue] | None = None
        self._verb = ""  # of that activity
        self._interruption: workflow.ActivityHandle[RawValue] | None = None

    @workflow.run
    async def run(self, backlog: RawValue) -> None:
        while self._queue or self._alarm or not workflow.all_handlers_finished():
            if not self._queue:
                await self._until_there_is_work()
                continue
            order, reply = self._queue.popleft()
            reply.set_result(await self._carry_out(self._with_burst(order)))
            if workflow.info().is_continue_as_new_suggested():
                await self._move_on()

    @workflow.signal
    def send(self, order: RawValue) -> None:
        try:
            self._accept(unpack(order, Order))
        except msgspec.MsgspecError as error:  # to raise would block the session for good
            workflow.logger.error("A signal is not an order, and is ignored: %s", error)

    @workflow.update
    async def ask(self, order: RawValue) -> RawValue:
        return pack(await self._accept(unpack(order, Order)))

    @ask.validator
    def check(self, order: RawValue) -> None:
        unpack(order, Order)
        if workflow.info().is_continue_as_new_suggested() and self._activity:
            # An update cannot follow the workflow into its next run, so let them run out.
            raise ApplicationError("The workflow is about to continue as new.", type=MOVING)

    def _accept(self, order: Order) -> asyncio.Future[Outcome]:
        kept: list[tuple[Order, asyncio.Future[Outcome]]] = []
        if order.verb == "cancel":
            while self._queue:
                if (waiting := self._queue.pop())[0].verb in _OF_TIMERS:
                    kept.insert(0, waiting)
                else:
                    waiting[1].set_result(_DROPPED)
            if self._activity and self._verb not in _OF_TIMERS:
                self._activity.cancel()
                self._interrupt(order)
        self._queue += [accepted := self._with_reply(order), *kept]
        return accepted[1]

    def _with_burst(self, order: Order) -> Order:
        """The order, with those right behind it that share its turn. Nobody waits for those."""
        burst, size = [], len(to_json(order))
        while order.queues and self._queue and self._queue[0][0].queues:
            if (size := size + len(to_json(self._queue[0][0]))) > MAX_BYTES:
                break
            burst.append(self._queue.popleft()[0])
        return order.replace(burst=burst)

    def _interrupt(self, cancel: Order) -> None:
        """Send the cancel through the store too, since the next heartbeat may be far off."""
        if self._interruption is None and workflow.patched("interrupt"):
            self._interruption = workflow.start_activity(
                ACTIVITY,
                pack(cancel.then("interrupt")),
                result_type=RawValue,
                schedule_to_close_timeout=timedelta(seconds=cancel.heartbeat_seconds),
                retry_policy=RetryPolicy(maximum_attempts=1),
                summary="interrupt",
            )

    @staticmethod
    def _with_reply(order: Order) -> tuple[Order, asyncio.Future[Outcome]]:
        return order, asyncio.get_running_loop().create_future()

    async def _until_there_is_work(self) -> None:
        if self._alarm is None:
            await workflow.wait_condition(
                lambda: bool(self._queue) or workflow.all_handlers_finished()
            )
            return
        deadline, wake = self._alarm
        seconds = max(deadline - workflow.time(), 1)  # the worker's clock may be behind this one
        try:
            await workflow.wait_condition(lambda: bool(self._queue), timeout=seconds)
        except TimeoutError:
            self._alarm = None
            self._accept(wake)
        except asyncio.CancelledError:
            self._accept(wake.then("cancel"))

    async def _carry_out(self, order: Order) -> Outcome:
        activity = workflow.start_activity(
            ACTIVITY,
            pack(order),
            result_type=RawValue,
            start_to_close_timeout=LONGEST_RUN,
            heartbeat_timeout=timedelta(seconds=order.heartbeat_seconds),
            retry_policy=RETRIES,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=order.verb,
        )
        self._activity, self._verb = activity, order.verb
        while not activity.done():
            try:
                await workflow.wait_condition(activity.done)
            except asyncio.CancelledError:  # as from Temporal's own UI
                self._accept(order.then("cancel"))
        self._activity = None
        if interruption := self._interruption:  # it must not reach a later turn
            with suppress(ActivityError, asyncio.CancelledError):
                await interruption
            self._interruption = None
        try:
            outcome = unpack(activity.result(), Outcome)
        except (ActivityError, asyncio.CancelledError) as error:
            if self._queue and self._queue[0][0].verb == "cancel":
                return _DROPPED
            workflow.logger.error("An order is given up: %s", error.__cause__)
            return Outcome(failure=Failure("TurnlogError", f"Given up: {error.__cause__}"))
        self._alarm = None if outcome.deadline is None else (outcome.deadline, order.then("wake"))
        return outcome

    async def _move_on(self) -> None:
        """Continue as new, unless what is left cannot be handed over yet."""

        def awaited() -> bool:
            return any(order.reply for order, _ in self._queue)

        await workflow.wait_condition(lambda: awaited() or workflow.all_handlers_finished())
        backlog = pack(Backlog([order for order, _ in self._queue], self._alarm))
        if (self._queue or self._alarm) and not awaited() and fits(backlog):
            workflow.continue_as_new(backlog)
