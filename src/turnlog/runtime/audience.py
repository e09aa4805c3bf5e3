"""What a run shows of itself: to its reader, to `on_event`, and to the run above it."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from turnlog.session import events as ev
from turnlog.session.result import Result
from turnlog.streaming.deltas import Narrator

if TYPE_CHECKING:
    from turnlog.runtime.run import Run

logger = logging.getLogger("turnlog")

Emit = Callable[[ev.Event], object]


class Audience:
    """Those who watch one run.

    Attributes:
        narrator: The way to the reader, if there is one.
        returned: A terminal call's id, and the very object that its tool returned.
    """

    def __init__(self, run: Run, emit: Emit | None) -> None:
        self.narrator = Narrator(emit) if emit else None
        self.returned: tuple[str, Any] | None = None
        self._run, self._told = run, -1
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def tell(self, event: ev.Durable) -> None:
        """Send the reader a durable event, unless it has just had that one."""
        if self.narrator and event.seq != self._told:
            self._told = event.seq
            if isinstance(event, ev.TurnFinished):
                event = event.replace(result=self.presented(event.result))
            self.narrator.committed(event)

    def expect_answers(self) -> None:
        """Have a terminal call's held text shown, if its result is provided in this run."""
        for call in self._run.state.turn.calls.values():
            if self.narrator and call.answer is not None:
                self.narrator.expect(call.id)

    def emit(self, event: ev.Event) -> None:
        """Send the reader a provisional event, from any thread."""
        if self.narrator and threading.get_ident() == self._thread:
            self.narrator.emit(event)
        elif self.narrator and not self._run.journal.closed:
            self._loop.call_soon_threadsafe(self.narrator.emit, event)

    def notify(self, event: ev.Durable) -> None:
        """Call `on_event`, whose failure must not touch the turn."""
        for hook in self._run.hooks.event:
            try:
                hook(self._run.ctx, event)
            except Exception:
                logger.exception("on_event failed")

    def presented(self, result: Result) -> Result:
        """The result with its output as the tool's own type, where the log has only JSON."""
        run = self._run
        result = result.located(run.key.user, run.key.session)
        if result.tool is None:
            return result
        terminal = run.state.turn.terminal_result
        if self.returned and terminal and self.returned[0] == terminal.id:
            return result.replace(value=self.returned[1])
        tool = run.toolbox.tools.get(result.tool)
        return result.replace(value=tool.restore(result.value)) if tool else result

    def relay(self, call_id: str, name: str) -> Emit | None:
        """The way by which a sub-agent's events pass through, if anyone would see them."""
        observers = () if self._run.parent else self._run.logs.listeners

        def pass_on(event: ev.Event) -> None:
            self.emit(wrapped := ev.SubagentEvent(call_id, name, event))
            if observers and isinstance(wrapped.innermost, ev.DurableEvent):
                for observer in observers:
                    observer(wrapped)

        return pass_on if self.narrator or observers else None
