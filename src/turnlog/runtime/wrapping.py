"""`on_agent`, kept in a task apart from the turn that it wraps.

A middleware may put a time-out around `next`, or never return. Neither may cut a write short or
keep the turn from ending.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from turnlog.errors import TurnlogError
from turnlog.log.lease import next_change
from turnlog.runtime.middleware import Inputs, Next, chain
from turnlog.runtime.supervisor import GRACE_SECONDS, raise_failure
from turnlog.session.entries import Stopped
from turnlog.session.result import Result

if TYPE_CHECKING:
    from turnlog.runtime.run import Run

POLL_SECONDS = 0.1


class Wrapping:
    """Runs a turn inside its `on_agent` middleware."""

    def __init__(self, run: Run, turn: Next[Inputs, Result]) -> None:
        self._run, self._turn = run, turn
        self._inner: asyncio.Task[Result] | None = None
        self._changed = asyncio.Event()
        self._told_of_halt = False  # `next` ended because of it, so what runs now is clean-up

    async def run(self, inputs: Inputs) -> Result | None:
        """What the middleware returned, or `None` if the turn was halted before it did."""
        run = self._run
        outer = self._spawn(chain(run.hooks.agent, run.ctx, self._next), inputs)
        try:
            await self._until_done(outer)
            if self._inner:
                await asyncio.wait([self._inner])
        finally:
            if self._inner and self._inner.cancel():
                await asyncio.wait([self._inner])
            if outer.cancel():
                await asyncio.wait([outer], timeout=GRACE_SECONDS)
        if run.supervisor.halted and (outer.cancelled() or not outer.done()):
            return None
        raise_failure([outer])
        return outer.result()

    async def _until_done(self, outer: asyncio.Task[Result]) -> None:
        supervisor = self._run.supervisor
        while not outer.done():
            between = self._run.admitted and self._inner is not None and self._inner.done()
            await next_change(self._changed, POLL_SECONDS if between else None)
            if between and not outer.done() and self._inner and self._inner.done():
                await supervisor.look_for_cancel()
                if supervisor.halted:
                    if self._told_of_halt:
                        await asyncio.wait([outer], timeout=GRACE_SECONDS)
                    return

    async def _next(self, inputs: Inputs) -> Result:
        if self._inner and not self._inner.done():
            raise TurnlogError("on_agent called `next` again while the turn was running.")
        if self._told_of_halt:
            raise TurnlogError(
                "on_agent called `next` again, but the turn was cut off and is over."
            )
        self._inner = inner = self._spawn(self._turn, inputs)
        try:
            return await asyncio.shield(inner)
        except asyncio.CancelledError:
            if self._run.admitted:
                self._run.supervisor.halt(Stopped("cancelled"))
            else:
                inner.cancel()
            await asyncio.wait([inner])
            raise
        finally:
            self._told_of_halt = self._run.supervisor.halted

    def _spawn(self, function: Next[Inputs, Any], inputs: Inputs) -> asyncio.Task[Result]:
        task = asyncio.ensure_future(function(inputs))
        task.add_done_callback(lambda _: self._changed.set())
        return task
