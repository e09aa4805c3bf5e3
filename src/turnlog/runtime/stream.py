"""What a caller holds of a run: a stream of its events, or a turn that goes on by itself."""

import asyncio
from collections.abc import Callable
from typing import Generic, Self

from turnlog.runtime.turn import TurnRunner
from turnlog.session import events as ev
from turnlog.session.result import OutputT, Result
from turnlog.streaming.backlog import Backlog
from turnlog.streaming.deltas import Emit


class Stream(Generic[OutputT]):
    """The events of one run, which begins when the first is asked for. Closing it cancels the turn.

    Attributes:
        session: The session that the run is on.
    """

    def __init__(self, begin: Callable[[Emit], TurnRunner], session: str) -> None:
        self.session = session
        self._begin = begin
        self._backlog: Backlog | None = Backlog()
        self._run: TurnRunner | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ev.EventOf[OutputT]:
        while (backlog := self._backlog) is not None:
            if (event := backlog.take()) is not None:
                return event
            outcome = (self._run or self._start(backlog)).outcome
            if outcome.done():
                self._backlog = None
                outcome.result()
                break
            try:
                await backlog.arrival(outcome.get_loop())
            except asyncio.CancelledError:
                await self.aclose()
                raise
        raise StopAsyncIteration

    def ready(self) -> list[ev.Event]:
        """Take the events that have already arrived, for a reader that works in batches.

        Returns:
            Those events, without waiting for any.
        """
        return list(iter(self._backlog.take, None)) if self._backlog else []

    async def result(self) -> Result[OutputT]:
        """Read to the end.

        Returns:
            How the run ended. If it failed, this raises what `Agent.run` would.

        Raises:
            RuntimeError: The stream was closed before its run began.
        """
        async for _ in self:
            pass
        if self._run is None:
            raise RuntimeError("The stream was closed before its run began.")
        return await asyncio.shield(self._run.outcome)

    def detach(self) -> None:
        """Stop reading, and let the turn go on without a reader. It begins now, at the latest."""
        if backlog := self._backlog:
            run = self._run or self._start(backlog)
            self._backlog = None
            backlog.wake()
            if run.events.deltas:
                run.events.deltas.mute()
                run.unattended()

    async def aclose(self) -> None:
        """Cancel the turn, unless it has ended or was detached, and wait until that is stored."""
        if self._backlog:
            self._backlog = None
            if self._run:
                await self._run.cancelled()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _start(self, backlog: Backlog) -> TurnRunner:
        self._run = self._begin(backlog.put)
        self._run.outcome.add_done_callback(backlog.wake)
        return self._run


class StartedTurn(Generic[OutputT]):
    """A turn whose input is committed, and which goes on without its caller.

    Attributes:
        session: The session that it is on.
        turn: Its number.
    """

    def __init__(self, run: TurnRunner) -> None:
        self.session, self.turn, self._outcome = run.key.session, run.turn, run.outcome

    async def result(self) -> Result[OutputT]:
        """Wait for the run to end. Giving up the wait does not cancel the turn.

        Returns:
            How it ended. If it failed, this raises what `Agent.run` would.
        """
        return await asyncio.shield(self._outcome)
