"""`on_agent`, kept in a task apart from the turn that it wraps.

A middleware may put a time-out around `next`, or never return. Neither may cut a write short or
keep the turn from ending.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from turnlog.errors import TurnlogError
from turnlog.log.lease import next_change
from turnlog.runtime.context import RunContext
from turnlog.runtime.hooks import chain
from turnlog.runtime.input_guards import within_on_agent
from turnlog.runtime.middleware import Inputs, Next
from turnlog.runtime.supervisor import GRACE_SECONDS, Supervisor, as_failure
from turnlog.session.entries import Settled, Stopped
from turnlog.session.result import Result

POLL_SECONDS = 0.1
POLLS_BEFORE_COMMIT = 10  # how long a terminal tool's result waits for the middleware's text


class AgentMiddlewareRunner:
    """Runs a turn inside its `on_agent` middleware.

    Args:
        is_running: Whether the inputs have been taken in, and the turn is not over.
    """

    def __init__(
        self,
        ctx: RunContext,
        supervisor: Supervisor,
        turn: Next[Inputs, Result],
        is_running: Callable[[], bool],
    ) -> None:
        self._ctx, self._supervisor = ctx, supervisor
        self._turn, self._is_running = turn, is_running
        self._inner: asyncio.Task[Result] | None = None
        self._changed, self._writing = asyncio.Event(), asyncio.Lock()
        self._told_of_halt = False  # `next` ended because of it, so what runs now is clean-up

    async def run(self, inputs: Inputs) -> Result | None:
        """What the middleware returned, or `None` if the turn was halted before it did."""
        outer = self._spawn(self._outer, inputs)
        try:
            await self._until_done(outer)
            if self._inner:
                await asyncio.wait([self._inner])
        finally:
            if self._inner and self._inner.cancel():
                await asyncio.wait([self._inner])
            if outer.cancel():
                await asyncio.wait([outer], timeout=GRACE_SECONDS)
        if self._supervisor.halted and (outer.cancelled() or not outer.done()):
            return None
        if error := asyncio.CancelledError() if outer.cancelled() else outer.exception():
            raise as_failure(error)
        return outer.result()

    async def _until_done(self, outer: asyncio.Task[Result]) -> None:
        supervisor, polls = self._supervisor, 0
        while not outer.done():
            between = self._is_running() and self._is_between()
            await next_change(self._changed, POLL_SECONDS if between else None)
            if not (between and self._is_between()) or outer.done():
                continue
            async with self._writing:
                polls += 1
                holds_result = any(isinstance(entry, Settled) for entry in supervisor.staged)
                if holds_result and polls >= POLLS_BEFORE_COMMIT and not supervisor.stop_is_new:
                    await supervisor.commit(busy=True)
                await supervisor.look_for_cancel()
            if supervisor.halted:
                if self._told_of_halt:
                    await asyncio.wait([outer], timeout=GRACE_SECONDS)
                return

    def _is_between(self) -> bool:
        return self._inner is not None and self._inner.done()

    async def _outer(self, inputs: Inputs) -> Result:
        within_on_agent.set(self._ctx.scope.key[:2])
        return await chain(self._ctx.scope.hooks.agent, self._ctx, self._next)(inputs)

    async def _innermost(self, inputs: Inputs) -> Result:
        within_on_agent.set(None)
        async with self._writing:
            return await self._turn(inputs)

    async def _next(self, inputs: Inputs) -> Result:
        if self._inner and not self._inner.done():
            raise TurnlogError("on_agent called `next` again while the turn was running.")
        if self._told_of_halt:
            raise TurnlogError(
                "on_agent called `next` again, but the turn was cut off and is over."
            )
        self._inner = inner = self._spawn(self._innermost, inputs)
        try:
            return await asyncio.shield(inner)
        except asyncio.CancelledError:
            if self._is_running():
                self._supervisor.halt(Stopped("cancelled"))
            else:
                inner.cancel()
            await asyncio.wait([inner])
            raise
        finally:
            self._told_of_halt = self._supervisor.halted

    def _spawn(self, function: Next[Inputs, Any], inputs: Inputs) -> asyncio.Task[Result]:
        task = asyncio.ensure_future(function(inputs))
        task.add_done_callback(lambda _: self._changed.set())
        return task
