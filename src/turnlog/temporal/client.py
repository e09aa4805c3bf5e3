"""`TemporalAgent`: the verbs of an agent that runs on Temporal workers."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import timedelta
from functools import partial
from typing import Any, Literal, get_args

from temporalio.client import Client, WithStartWorkflowOperation, WorkflowUpdateFailedError
from temporalio.common import RawValue, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from turnlog.agent import Input
from turnlog.errors import InvalidInput
from turnlog.runtime.inputs import key_of, labels_of, name_of, notice_of, split_inputs, timer_of
from turnlog.session.commands import UNNAMED, IfPending
from turnlog.session.messages import new_id
from turnlog.session.result import Result
from turnlog.sessions import Sessions
from turnlog.temporal import orders
from turnlog.temporal.erasing import delete_workflow
from turnlog.temporal.orders import Backlog, Order, Outcome, Verb, pack, unpack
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
        labels: Mapping[str, str | int] | None = None,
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
            labels: Added to the session's labels.

        Returns:
            How the run ended. Its `output` is plain JSON.
        """
        order = self._with_inputs(self._order("run", user, session), inputs, key, if_pending, by)
        outcome = await self._outcome(order.replace(labels=labels_of(labels)))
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
        labels: Mapping[str, str | int] | None = None,
        if_running: Literal["wait", "queue"] = "wait",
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
            labels: Added to the session's labels.
            if_running: With `"queue"`, the messages that come while a turn runs get one reply.

        Raises:
            InvalidInput: An input or an option is not valid.
        """
        if if_running not in ("wait", "queue"):
            raise InvalidInput(f"if_running is 'wait' or 'queue', not {if_running!r}.")
        order = self._with_inputs(self._order("run", user, session), inputs, key, if_pending, by)
        queues = if_running == if_pending == "queue" and bool(order.messages) and not order.answers
        await self._signal(order.replace(labels=labels_of(labels), queues=queues))

    async def notify(
        self, text: str, *, session: str, user: str = DEFAULT_USER, key: str | None = None
    ) -> Result[Any] | None:
        """Wake the agent with the application's own words. Like `run`, it waits for a worker.

        Args:
            text: What the agent is told. The user does not see it.
            session: The session's name.
            user: Whose session it is.
            key: Makes it safe to send twice.

        Returns:
            How its turn ended, or `None` if that could not begin at once.

        Raises:
            UnknownSession: There is no such session.
            InvalidInput: A guard blocked the text.
        """
        key = new_id("key") if key is None else name_of("key", key)
        order = self._order("notify", user, session).replace(text=notice_of(text).text, key=key)
        return (await self._outcome(order)).result

    async def schedule(
        self,
        text: str,
        *,
        after: float | timedelta,
        session: str,
        user: str = DEFAULT_USER,
        key: str | None = None,
        unless_reply: bool = False,
    ) -> str:
        """Set a timer, which Temporal fires once, as a `notify`. It waits for a worker.

        Args:
            text: What the agent is told then.
            after: Seconds from now.
            session: The session's name.
            user: Whose session it is.
            key: Names the timer. One with the same key is replaced.
            unless_reply: Drop it when the user next writes.

        Returns:
            The timer's key.

        Raises:
            UnknownSession: There is no such session.
            InvalidInput: A guard blocked the text.
        """
        timer = timer_of(notice_of(text), after, key, unless_reply, time.time())
        order = self._order("schedule", user, session)
        await self._outcome(
            order.replace(
                text=timer.text, key=timer.key, due=timer.due, unless_reply=timer.unless_reply
            )
        )
        return timer.key

    async def unschedule(self, key: str, *, session: str, user: str = DEFAULT_USER) -> bool:
        """Drop a timer. It waits for a worker.

        Args:
            key: The timer's key.
            session: The session's name.
            user: Whose session it is.

        Returns:
            Whether there was a timer with this key.

        Raises:
            UnknownSession: There is no such session.
        """
        order = self._order("unschedule", user, session).replace(key=name_of("key", key))
        return (await self._outcome(order)).dropped

    async def cancel(
        self, session: str, *, user: str = DEFAULT_USER, background: bool = False
    ) -> None:
        """Cancel the turn that runs or waits, and drop the inputs that no worker has begun.

        It returns once Temporal has stored the cancel. Inputs sent after that are not affected.

        Args:
            session: The session's name.
            user: Whose session it is.
            background: Whether to cancel the background calls too.

        Raises:
            InvalidInput: `background` is not `True` or `False`.
        """
        if not isinstance(background, bool):
            raise InvalidInput(f"background is True or False, not {background!r:.80}.")
        await self._signal(self._order("cancel", user, session).replace(background=background))

    async def erase_user(self, user: str, sessions: Sessions) -> int:
        """Erase a user as `Sessions.erase_user` does, and their sessions' workflows too.

        Args:
            user: The user's name.
            sessions: The workers' agent, or the `Sessions` of its store. It may be scoped.

        Returns:
            How many sessions were deleted.
        """
        erasing = copy(sessions)
        erasing._erasers = [partial(delete_workflow, self._client, self.task_queue)]
        return await erasing.erase_user(user)

    def workflow_id(self, session: str, *, user: str = DEFAULT_USER) -> str:
        """Name the session's workflow, for Temporal's own tools.

        Args:
            session: The session's name.
            user: Whose session it is.

        Returns:
            The workflow's id.
        """
        return orders.workflow_id(self.task_queue, *key_of(user, session)[:2])

    def _order(self, verb: Verb, user: str, session: str) -> Order:
        return Order(verb, user, session, *self._terms, sent_at=time.time())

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

    async def _outcome(self, order: Order) -> Outcome:
        workflow_id = self.workflow_id(order.session, user=order.user)
        outcome = await self._ask(workflow_id, order.replace(reply=True))
        if outcome.failure:
            raise outcome.failure.error(order.session)
        return outcome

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
