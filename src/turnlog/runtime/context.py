"""The engine's side of `Context`. Its methods that are not async work from a tool's thread too."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING, Any

from turnlog.log.logs import read_all
from turnlog.models.protocol import Reply, Request
from turnlog.runtime.reasoning import ask
from turnlog.session.entries import Compacted, Stopped
from turnlog.session.events import ToolProgress
from turnlog.session.history import history
from turnlog.session.messages import Message, Usage
from turnlog.tools.context import Context
from turnlog.tools.output import split_output

if TYPE_CHECKING:
    from turnlog.runtime.run import Run


class RunContext(Context[Any]):
    """A window on a run.

    Attributes:
        child: The run of the sub-agent that this context's call has begun.
    """

    child: Run | None = None
    _stops_parents = False

    def __init__(
        self, run: Run, deps: Any, parent: Context[Any] | None, call_id: str | None = None
    ) -> None:
        self.run, self.deps, self.parent, self.call_id = run, deps, parent, call_id
        self.user, self.session, self.agent = run.key.user, run.key.session, run.setup.name
        self.store = run.logs.store

    def for_call(self, call_id: str) -> RunContext:
        ctx = RunContext(self.run, self.deps, self.parent, call_id)
        ctx.inputs = self.inputs
        return ctx

    def for_parents(self) -> RunContext:
        """The context for a parent's middleware, whose stop ends the turns above this one too."""
        ctx = copy(self)
        ctx._stops_parents = True
        return ctx

    @property
    def state(self) -> dict[str, Any]:
        return self.run.supervisor.values

    @property
    def messages(self) -> list[Message]:
        return self.run.state.messages.copy()

    @property
    def tool_names(self) -> list[str]:
        return list(self.run.toolbox.tools)

    @property
    def usage(self) -> Usage:
        return self.run.state.turn.usage

    @property
    def context_tokens(self) -> int:
        return self.run.state.context_tokens

    def stop(self, reason: str | None = None) -> None:
        stop = Stopped("stopped", None if reason is None else str(reason))
        run: Run | None = self.run
        while run:
            run.supervisor.stop = run.supervisor.stop or stop
            run = run.parent if self._stops_parents else None

    def progress(self, message: Any, done: float | None = None, total: float | None = None) -> None:
        run = self.run
        call = run.state.turn.calls.get(self.call_id or "")
        if run.audience.narrator and call and not call.result:
            report = split_output(message)[0]
            run.audience.emit(
                ToolProgress(call.id, call.id, call.request.name, report, done, total)
            )

    def compact(self, summary: str, upto: int) -> None:
        self.run.journal.stage(Compacted(int(upto), str(summary)))
        self.run.supervisor.wake()

    async def ask(self, request: Request) -> Reply:
        return await ask(self.run, request)

    async def history(self) -> list[Message]:
        return history(await read_all(self.store, self.run.key))
