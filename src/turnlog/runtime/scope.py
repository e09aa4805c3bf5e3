"""The ports of a run: all that a model step, a tool call or a middleware can reach of it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from copy import copy
from functools import cached_property
from typing import Any, Protocol

from turnlog.errors import StoreError, TurnlogError
from turnlog.log.cache import Folded
from turnlog.log.logs import Logs
from turnlog.log.static import Static
from turnlog.runtime.config import AgentConfig, RunRequest
from turnlog.runtime.hooks import Hooks
from turnlog.runtime.link import Link
from turnlog.runtime.middleware import Inputs
from turnlog.runtime.values import Values
from turnlog.runtime.writer import Writer
from turnlog.session.entries import Entry, Stopped
from turnlog.session.messages import Message
from turnlog.session.result import Result
from turnlog.session.state import Call, State
from turnlog.session.usage import Usage
from turnlog.stores.protocol import Key
from turnlog.streaming.dispatcher import EventDispatcher
from turnlog.tools.context import Context


class Control:
    """What work may ask of its writer. This one has none: it serves guards outside any turn.

    Attributes:
        stop: How the turn was asked to end, if it was. Any thread may set it.
        abandoned: The run is going down without ending its turn, as in a crash.
        unbooked: What guards have spent while no turn ran, and no entry holds yet.
        tenant: The labels of the scope in which the session began.
        children: The tasks of its sub-agents' runs.
        link: For work beside the turns, its way to the session, of which its state is only a copy.
    """

    stop: Stopped | None = None
    abandoned = False
    unbooked: Usage | None = None
    link: Link | None = None
    _values: Values | None = None

    def __init__(self, state: State) -> None:
        self._state, self.tenant = state, state.tenant
        self.children: set[asyncio.Task[Any]] = set()

    @cached_property
    def subagents(self) -> dict[str, State]:
        """At a root, the states of the sub-agents that run under it at any depth, by call."""
        return {}

    @property
    def halted(self) -> bool:
        """Whether the turn is to end without waiting for what runs."""
        return self.stop is not None and self.stop.reason != "stopped" and not self.stop.patient

    @property
    def commits(self) -> bool:
        """Whether what is recorded now will be committed. Work that resists a cancel runs on."""
        return not (self.halted or self.abandoned)

    @property
    def values(self) -> Values:
        """The working copy of `ctx.state`."""
        if self._values is None:
            fresh = Values(self._state.values)
            self._values = fresh if self._values is None else self._values  # tools' threads race
        return self._values

    @property
    def staged(self) -> list[Entry]:
        """What has been recorded, and is not in the store yet."""
        return []

    @property
    def labels(self) -> dict[str, str]:
        """A copy of the session's labels."""
        return self._state.labels.copy()

    def label(self, values: dict[str, str]) -> None:
        """Give the session labels, with the next commit. Outside a turn there is none."""

    def now(self) -> float:
        """The time by which deadlines are set."""
        raise TurnlogError("No turn is running.")

    def add(self, entry: Entry) -> None:
        """Have an entry committed with the next ones."""
        raise TurnlogError("No turn is running.")

    def record(self, entry: Entry) -> asyncio.Future[None]:
        """Have an entry committed soon. The future is done once it is in the store."""
        raise TurnlogError("No turn is running.")

    def note(self, entry: Callable[[], Entry]) -> None:
        """Add an entry to the turn's next commit. It is made only once it can be staged."""

    async def keep_static(self, digest: str, static: Static) -> None:
        """See that the store has the instructions and tools that a request's record names."""

    def spend(self, usage: Usage) -> None:
        """Count tokens that belong to none of the turn's replies."""
        self.unbooked = (self.unbooked or Usage()) + usage

    async def open_child(self, call_id: str) -> Writer:
        """The writer of the sub-agent that runs for this call."""
        raise TurnlogError("No turn is running.")

    def fail(self, error: StoreError) -> None:
        """Write nothing more: a sub-agent's writes may be missing."""


class ChildRun(Protocol):
    """The run of a sub-agent."""

    @property
    def state(self) -> State | None:
        """Its log's state, once its inputs are in."""

    async def result(self) -> Result[Any]:
        """How it ended. Cancelling this wait ends it too."""


class Scope:
    """One run, as its work sees it.

    Attributes:
        lead: The session's own agent. `config` is the agent in charge, which `speaker` names if
            the session has been handed off.
        parent: In a sub-agent, the scope of the run above, and `caller` the context of its call.
        memo: Scratch space that lasts while the session is cached.
        spawn: Begins the run of a sub-agent, for the call of that context.
        screen: Passes messages that begin no turn through the input guards.
        linger: Takes over a call that was given up, and a way to wait for its body. With `True`,
            that body's outcome is the call's.
    """

    deps: Any = None
    inputs: Inputs = ()
    speaker: str | None = None
    spawn: Callable[[AgentConfig, RunRequest, Context[Any]], ChildRun]
    screen: Callable[[Scope, list[Message]], Awaitable[list[Message]]]
    linger: Callable[[Scope, Call, Callable[[], Awaitable[Any]], bool], None]

    def __init__(
        self,
        config: AgentConfig,
        request: RunRequest,
        key: Key,
        logs: Logs,
        log: Folded,
        control: Control,
        events: EventDispatcher,
        parent: Scope | None = None,
        caller: Context[Any] | None = None,
    ) -> None:
        self.lead, self.request, self.key, self.logs = config, request, key, logs.unscoped
        self.log_id, self.state, self.memo = log.log_id, log.state, log.memo
        self.control, self.events, self.parent, self.caller = control, events, parent, caller
        self.become(config)

    def become(self, config: AgentConfig) -> None:
        """Put this agent in charge, with its own model and tools."""
        self.config = config
        self.hooks: Hooks = config.hooks.under(self.parent.hooks) if self.parent else config.hooks
        self.model, self.settings, self.toolbox = config.model, config.settings, config.toolbox

    def detached(self, state: State, control: Control) -> Scope:
        """A scope like this one for work that outlives the run, and so has a state of its own."""
        scope = copy(self)
        scope.state, scope.control, scope.memo = state, control, {}
        return scope

    @property
    def wait_limits(self) -> tuple[float | None, ...]:
        """The `expires_in` of its agent, then of each call and agent above it."""
        return (self.config.expires_in, self.lead.expires_in, *self.request.wait_limits)

    @property
    def root(self) -> Scope:
        """The scope of the session's own run."""
        return self.parent.root if self.parent else self

    def lineage(self) -> Iterator[Scope]:
        """This scope, then each one above it."""
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def spend(self, usage: Usage) -> None:
        """Count tokens that belong to none of this turn's replies, here and in every parent."""
        for scope in self.lineage():
            scope.control.spend(usage)
