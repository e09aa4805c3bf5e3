"""A run's events, on their way to a reader who may be slow."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, Self

from turnlog.runtime.audience import Emit
from turnlog.runtime.run import Run
from turnlog.session import events as ev
from turnlog.session.result import OutputT, Result

BACKLOG = 64  # beyond this many unread events, deltas are merged


class Backlog:
    """Unread events. When they pile up, deltas merge and only a tool's latest report stays."""

    def __init__(self) -> None:
        self.arrived = asyncio.Event()
        self._queue: deque[tuple[ev.Event, list[str] | None]] = deque()
        self._merging: dict[Hashable, tuple[ev.Event, list[str] | None]] = {}

    def put(self, event: ev.Event) -> None:
        if len(self._queue) >= BACKLOG or self._merging:
            inner = event.innermost if type(event) is ev.SubagentEvent else event
            if type(inner) is ev.TextDelta or type(inner) is ev.ThinkingDelta:
                return self._merge((type(inner), inner.attempt), event, inner.text)
            if type(inner) is ev.ArgsDelta:
                return self._merge(inner.id, event, inner.text)
            if type(inner) is ev.ToolProgress:
                self._merging[ev.ToolProgress, inner.id] = (event, None)
                return None
            self._flush()
        self._queue.append((event, None))
        self.arrived.set()
        return None

    def take(self) -> ev.Event | None:
        if not self._queue:
            self._flush()
            if not self._queue:
                return None
        event, pieces = self._queue.popleft()
        return event if pieces is None else _with_text(event, "".join(pieces))

    def _merge(self, kind: Hashable, event: ev.Event, text: str) -> None:
        if (merged := self._merging.get(kind)) and merged[1]:
            merged[1].append(text)
        else:
            self._merging[kind] = (event, [text])

    def _flush(self) -> None:
        self._queue.extend(self._merging.values())
        self._merging.clear()


def _with_text(event: ev.Event, text: str) -> ev.Event:
    if isinstance(event, ev.SubagentEvent):
        return event.replace(event=_with_text(event.event, text))
    return event.replace(text=text)


class Stream(Generic[OutputT]):
    """The events of one run, which begins when the first is asked for. Closing it cancels the turn.

    Attributes:
        session: The session that the run is on.
    """

    def __init__(self, begin: Callable[[Emit], Run], session: str) -> None:
        self.session = session
        self._begin = begin
        self._backlog: Backlog | None = Backlog()
        self._run: Run | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ev.EventOf[OutputT]:
        while backlog := self._backlog:
            if event := backlog.take():
                return event
            run = self._running(backlog)
            if run.task.done():
                self._backlog = None
                run.task.result()
                break
            backlog.arrived.clear()
            try:
                await backlog.arrived.wait()
            except asyncio.CancelledError:
                await self.aclose()
                raise
        raise StopAsyncIteration

    def ready(self) -> list[ev.Event]:
        """Take the events that have already arrived, for a reader that works in batches."""
        return list(iter(self._backlog.take, None)) if self._backlog else []

    async def result(self) -> Result[OutputT]:
        """Read to the end, and return how the run ended."""
        async for _ in self:
            pass
        if self._run is None:
            raise RuntimeError("The stream was closed before its run began.")
        return await asyncio.shield(self._run.task)

    def detach(self) -> None:
        """Stop reading, and let the turn go on without a reader."""
        if backlog := self._backlog:
            self._backlog = None
            backlog.arrived.set()
            if self._run and self._run.audience.narrator:
                self._run.audience.narrator.mute()
                self._run.unattended()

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

    def _running(self, backlog: Backlog) -> Run:
        if self._run is None:
            self._run = self._begin(backlog.put)
            self._run.task.add_done_callback(lambda _: backlog.arrived.set())
        return self._run


class StartedTurn(Generic[OutputT]):
    """A turn whose input is committed, and which goes on without its caller.

    Attributes:
        session: The session that it is on.
        turn: Its number.
    """

    def __init__(self, run: Run) -> None:
        self.session, self.turn, self._task = run.key.session, run.turn, run.task

    async def result(self) -> Result[OutputT]:
        """Wait for the run to end. Giving up the wait does not cancel the turn."""
        return await asyncio.shield(self._task)
