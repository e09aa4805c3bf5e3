"""`TemporalAgent`: the verbs of an agent that runs on Temporal workers."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal, get_args

from temporalio.client import Client, WithStartWorkflowOperation, WorkflowUpdateFailedError
from temporalio.common import RawValue, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from turnlog.agent import Input
from turnlog.errors import InvalidInput
from turnlog.runtime.inputs import key_of, name_of, split_inputs
from turnlog.session.commands import UNNAMED, IfPending
from turnlog.session.messages import new_id
from turnlog.session.result import Result
from turnlog.temporal import orders
from turnlog.temporal.orders import Backlog, Order, Outcome, pack, unpack
from turnlog.temporal.workflow import SessionWorkflow
from turnlog.verbs.connected import DEFAULT_USER

ASK_AGAIN_SECONDS = 0.25

# The workflow has too many callers, or ended just as the update came.
_NOT_NOW = (RPCStatusCode.RESOURCE_EXHAUSTED, RPCStatusCode.ABORTED)


class TemporalAgent:
    """Hands inputs to an agent's workers. To read a session, open its store with `Sessions`.

    Args:
        client: A connected Temporal client.
        name: The `name` of the workers' agent.
        task_queue: The workers' queue, if it is not the default for that name.
        heartbeat_seconds: How long a silent worker keeps a turn.
        attempts: How often a turn is tried while its model, its `deps` or its toolsets fail. What
            `send` has handed over is tried for about a day, until it is in the log.

    Raises:
        InvalidInput: An option is out of range.
    """

    def __init__(
        self,
        client: Client,
        name: str = UNNAMED,
        *,
        task_queue: str | None = None,
        heartbeat_seconds: float = 15.0,
        attempts: int = 12,
    ) -> None:
        if not (1 <= heartbeat_seconds <= 86400 and isinstance(attempts, int) and attempts >= 1):
            raise InvalidInput(
                "heartbeat_seconds is from 1 to 86400, and attempts a whole number from 1; not "
                f"{heartbeat_seconds!r} and {attempts!r}."
            )
        self.task_queue = task_queue or orders.queue_of(name_of("name", name))
        self._client, self._terms = client, (heartbeat_seconds, attempts)

    async def run(
        self,
        *inputs: Input,
        session: str,
        user: str = DEFAULT_USER,
        key: str | None = None,
        if_pending: IfPending = "raise",
        by: str | None = None,
    ) -> Result[Any]:
        """Run a turn on a worker, as `Agent.run` does and with its errors.

        It waits for a worker. Giving up the wait does not cancel the turn.

        Args:
            *inputs: A message, or answers to waits.
            session: The session's name.
            user: Whose session it is.
            key: Makes a message safe to send twice.
            if_pending: What a message does while calls wait, as in `RunOptions`.
            by: Who gives the answers, for the record.

        Returns:
            How the run ended. Its `output` is plain JSON.
        """
        order = self._with_inputs(self._order("run", user, session), inputs, key, if_pending, by)
        outcome = await self._ask(self.workflow_id(session, user=user), order.replace(reply=True))
        if outcome.failure:
            raise outcome.failure.error(session)
        assert outcome.result
        return outcome.result

    async def send(
        self,
        *inputs: Input,
        session: str,
        user: str = DEFAULT_USER,
        key: str | None = None,
        if_pending: IfPending = "queue",
        by: str | None = None,
    ) -> None:
        """Return once Temporal has stored the inputs, whether or not any worker runs.

        Nobody is there to hear a refusal, so a message queues behind waiting calls by default.

        Args:
            *inputs: A message, or answers to waits.
            session: The session's name.
            user: Whose session it is.
            key: Makes a message safe to send twice.
            if_pending: What a message does while calls wait, as in `RunOptions`.
            by: Who gives the answers, for the record.
        """
        order = self._order("run", user, session)
        await self._signal(self._with_inputs(order, inputs, key, if_pending, by))

    async def cancel(self, session: str, *, user: str = DEFAULT_USER) -> None:
        """Cancel the turn that runs or waits, and drop the inputs that no worker has begun.

        It returns once Temporal has stored the cancel. Inputs sent after that are not affected.

        Args:
            session: The session's name.
            user: Whose session it is.
        """
        await self._signal(self._order("cancel", user, session))

    def workflow_id(self, session: str, *, user: str = DEFAULT_USER) -> str:
        """Name the session's workflow, for Temporal's own tools.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            The workflow's id.
        """
        return orders.workflow_id(self.task_queue, *key_of(user, session)[:2])

    def _order(self, verb: Literal["run", "cancel"], user: str, session: str) -> Order:
        return Order(verb, user, session, *self._terms)

    @staticmethod
    def _with_inputs(
        order: Order, inputs: Sequence[Input], key: str | None, mode: IfPending, by: str | None
    ) -> Order:
        if mode not in get_args(IfPending):
            raise InvalidInput(f"if_pending must be one of {get_args(IfPending)}, not {mode!r}.")
        messages, answers = split_inputs(inputs, by)
        if key is not None:
            key = name_of("key", key)
        elif messages:  # so that a retry of the activity is the same turn
            key = new_id("key")
        return order.replace(messages=messages, answers=answers, key=key, if_pending=mode)

    async def _signal(self, order: Order) -> None:
        await self._client.start_workflow(
            SessionWorkflow.run,
            pack(Backlog()),
            id=self.workflow_id(order.session, user=order.user),
            task_queue=self.task_queue,
            start_signal="send",
            start_signal_args=[_packed(order)],
        )

    async def _ask(self, workflow_id: str, order: Order) -> Outcome:
        packed, update_id = _packed(order), new_id("update")
        while True:
            start = WithStartWorkflowOperation(
                SessionWorkflow.run,
                pack(Backlog()),
                id=workflow_id,
                task_queue=self.task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            )
            try:
                reply = await self._client.execute_update_with_start_workflow(
                    SessionWorkflow.ask, packed, id=update_id, start_workflow_operation=start
                )
                return unpack(reply, Outcome)
            except WorkflowUpdateFailedError as error:
                cause = error.cause
                if not (isinstance(cause, ApplicationError) and cause.type == orders.MOVING):
                    raise
            except RPCError as error:
                if error.status not in _NOT_NOW:
                    raise
            await asyncio.sleep(ASK_AGAIN_SECONDS)


def _packed(order: Order) -> RawValue:
    if not orders.fits(packed := pack(order)):
        raise InvalidInput(
            f"The inputs take {packed.payload.ByteSize():,} bytes as JSON, and Temporal carries "
            f"{orders.MAX_BYTES:,}. Store the message with `append(Message.user(...))`, then run "
            "with no input."
        )
    return packed
