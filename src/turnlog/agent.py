"""`Agent`: a model, tools and middleware, and the verbs that run turns with them."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Unpack

from typing_extensions import TypedDict

from turnlog.errors import InvalidInput
from turnlog.log.journal import Journal
from turnlog.loops import is_shared, run_on
from turnlog.models import resolve
from turnlog.models.protocol import Model, Settings
from turnlog.runtime.audience import Emit
from turnlog.runtime.inputs import key_of, name_of
from turnlog.runtime.middleware import Hooks, Middleware
from turnlog.runtime.recovery import Sweep
from turnlog.runtime.run import Run
from turnlog.runtime.setup import Order, Setup, Toolbox
from turnlog.runtime.stream import StartedTurn, Stream
from turnlog.runtime.subagents import Subagent
from turnlog.session.admission import UNNAMED, IfPending
from turnlog.session.answers import Answer
from turnlog.session.messages import Media, Message, new_id
from turnlog.session.result import OutputT, Result
from turnlog.session.steps import Rules
from turnlog.sessions import DEFAULT_USER, Sessions
from turnlog.stores import open_store
from turnlog.stores.protocol import Key, Store
from turnlog.streaming.observers import Observer
from turnlog.sync import block_on
from turnlog.tools.context import Context, DepsT
from turnlog.tools.structured import OutputTool
from turnlog.tools.tool import Options, Tool, Toolset, check_seconds, tool

Input = str | Media | Message | Answer
Tools = Sequence["Callable[..., Any] | Toolset | Agent[Any, Any]"]


class RunOptions(TypedDict, Generic[DepsT], total=False):
    """The keywords of `run`, `stream`, `start` and `run_sync`.

    Attributes:
        session: By default a new one.
        user: Whose session it is. By default `"default"`.
        key: Makes a message safe to send twice: the same key is the same turn.
        if_pending: What a new message does while calls wait: `"raise"` `PendingCalls` (the
            default), `"cancel"` them, or `"queue"` behind them.
        rewind: For an edit: the turn that this message replaces, with all that followed it. If
            the message is refused or blocked, nothing is taken back.
        by: Who gives the answers, for the record.
        deps: In place of the agent's, for this run.
        tools: Beside the agent's, for this run.
        model: In place of the agent's, for this run.
        settings: Over the agent's, for this run.
    """

    session: str | None
    user: str
    key: str | None
    if_pending: IfPending
    rewind: int | None
    by: str | None
    deps: DepsT
    tools: Tools
    model: str | Model | None
    settings: Settings | None


class Agent(Sessions, Generic[DepsT, OutputT]):
    """An agent. Nothing connects, and no key is needed, until it is first used.

    Args:
        model: `"provider:name"`, or a `Model`.
        name: Its name as a sub-agent, and in the log. `recover` takes only turns of this name,
            and a named agent takes no answers for another.
        description: What a parent's model is told of it, as a sub-agent.
        instructions: The system prompt, or a function of the context that gives it.
        tools: Tools, plain functions, toolsets and other agents.
        deps: A function of `(user, session)` that gives `ctx.deps`, in whatever process.
        output: A type. The turn ends when the model gives a valid value of it.
        require_terminal: Whether a turn must end with a terminal tool, not with plain text.
        max_steps: The most replies of the model in one turn.
        token_budget: Once a turn has spent this many tokens, it calls no model again.
        time_budget: Seconds after which a run is cut off. Time spent suspended does not count.
        expires_in: Seconds after which a wait expires, unless its tool says otherwise.

    The remaining arguments are those of `Sessions`.
    """

    def __init__(
        self,
        model: str | Model,
        *,
        name: str = UNNAMED,
        description: str | None = None,
        instructions: str | Callable[[Context[DepsT]], str | Awaitable[str]] = "",
        tools: Tools = (),
        middleware: Sequence[Middleware[DepsT]] = (),
        store: str | Store | None = None,
        deps: Callable[[str, str], Awaitable[DepsT]] | Callable[[str, str], DepsT] | None = None,
        output: type[OutputT] | None = None,
        settings: Settings | None = None,
        require_terminal: bool = False,
        max_steps: int = 50,
        token_budget: int | None = None,
        time_budget: float | None = None,
        expires_in: float | None = None,
        observers: Sequence[Observer] = (),
        lease_seconds: float = 15.0,
        busy_seconds: float = 60.0,
        store_retry_seconds: float = 3.0,
    ) -> None:
        super().__init__(
            store,
            observers=observers,
            lease_seconds=lease_seconds,
            busy_seconds=busy_seconds,
            store_retry_seconds=store_retry_seconds,
        )
        if deps is not None and not callable(deps):
            raise InvalidInput(f"deps is a function of (user, session), not {deps!r:.80}.")
        if instructions and not (isinstance(instructions, str) or callable(instructions)):
            raise InvalidInput(f"instructions is text or a function, not {instructions!r:.80}.")
        if isinstance(output, dict):
            raise InvalidInput("output is a type, such as a dataclass, and not a JSON Schema.")
        check_seconds("time_budget", time_budget)
        check_seconds("expires_in", expires_in)
        if max_steps < 1:
            raise InvalidInput(f"max_steps must be at least 1, not {max_steps!r}.")
        for each in middleware:
            if not isinstance(each, Middleware):
                raise InvalidInput(f"{each!r:.80} is not an instance of turnlog.Middleware.")
        self.name, self.description = name_of("name", name), description
        self.middleware = tuple(middleware)
        items = _as_tools([*tools, *(item for each in middleware for item in each.tools)])
        toolbox = Toolbox(items if output is None else [*items, OutputTool.of(output)])
        rules = Rules(max_steps, require_terminal or output is not None, token_budget)
        self._setup = Setup(
            name, resolve(model), instructions or "", toolbox, Hooks(middleware), rules,
            _checked(settings) or Settings(), deps, time_budget, expires_in, self.aclose,
        )  # fmt: skip
        self._models: dict[str, Model] = {}
        self._runs: set[asyncio.Task[Result[Any]]] = set()

    @property
    def model(self) -> Model:
        """The model that it asks."""
        return self._setup.model

    @property
    def tools(self) -> dict[str, Tool]:
        """Its tools by name, without those that a toolset adds when a run begins."""
        return self._setup.toolbox.tools.copy()

    async def run(self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]) -> Result[OutputT]:
        """Run a turn until it ends or waits. With no input, continue an unfinished one.

        Cancelling the caller cancels the turn.
        """
        run = self._begin(*self._order(inputs, options))
        try:
            return await asyncio.shield(run.task)
        except asyncio.CancelledError:
            await run.cancelled()
            raise

    def stream(self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]) -> Stream[OutputT]:
        """`run`, as an async iterator of events. A bare `break` does not close it."""
        key, order = self._order(inputs, options)
        return Stream(lambda emit: self._begin(key, order, emit), key.session)

    async def start(
        self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]
    ) -> StartedTurn[OutputT]:
        """Return once the input is committed. The turn goes on without its caller."""
        run = self._begin(*self._order(inputs, options))
        try:
            await run.accepted.wait()
        except asyncio.CancelledError:
            if run.admitted:
                run.unattended()
            else:
                await run.cancelled()
            raise
        if not run.turn:
            await run.task  # it was refused, so raise why
        run.unattended()
        return StartedTurn(run)

    def run_sync(self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]) -> Result[OutputT]:
        """`run`, for code without asyncio. It works in any thread, and under a running loop."""
        return block_on(lambda: self.run(*inputs, **options))

    async def recover(self, *, every: float | None = None) -> list[Result[OutputT]]:
        """Finish this agent's turns whose writer died, and those with a wait past its deadline.

        Any number of workers may do this at once. With `every`, it sweeps that often, in seconds,
        until it is cancelled; turns that it has begun go on.
        """
        sweep = Sweep(self._logs, self.name, lambda log: self._begin(log.key, Order(), journal=log))
        if every is not None:
            await sweep.forever(every)
        return await sweep.once()

    def as_tool(self, **options: Unpack[Options]) -> Tool:
        """The agent as a sub-agent, with a tool's options. `tools=[agent]` does this by itself."""
        description = self.description or f"Hand a task to the agent {self.name!r}."
        return Subagent.of(lambda: self._setup, description).replace(**options)

    @contextmanager
    def override(
        self, *, model: str | Model | None = None, store: str | Store | None = None
    ) -> Iterator["Agent[DepsT, OutputT]"]:
        """Within a `with` block, use another model or store. It is for tests."""
        before = self._setup, self._logs
        if model is not None:
            self._setup = dataclasses.replace(self._setup, model=resolve(model))
        if store is not None:
            self._logs = dataclasses.replace(self._logs, store=open_store(store))
        try:
            yield self
        finally:
            self._setup, self._logs = before

    async def aclose(self, *, timeout: float | None = None) -> None:
        """Let running turns end, then close connections. The agent may be used again afterwards.

        Turns that still run after `timeout` seconds are left as a crash leaves them, for `recover`.
        """
        for loop in {task.get_loop() for task in self._runs.copy()}:
            if is_shared(loop):
                await run_on(loop, self._drain(timeout))
        toolbox = self._setup.toolbox
        parts: list[Model | Toolset | Middleware[Any]] = [self.model, *self._models.values()]
        for part in [*parts, *toolbox.sets, *self.middleware]:
            await part.aclose()
        for child in toolbox.tools.values():
            if isinstance(child, Subagent):
                await child.function().aclose()
        await super().aclose()

    async def _drain(self, timeout: float | None) -> None:
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self._runs.copy() if task.get_loop() is loop]:
            for task in (await asyncio.wait(tasks, timeout=timeout))[1]:
                task.cancel()
            await asyncio.wait(tasks)

    def _order(self, inputs: Sequence[Any], options: RunOptions[DepsT]) -> tuple[Key, Order]:
        if strange := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"Unexpected keyword argument {strange.pop()!r}.")
        get: Callable[..., Any] = options.get
        session, key, model = get("session"), get("key"), get("model")
        if session is None and (not inputs or isinstance(inputs[0], Answer)):
            raise InvalidInput("Give a message, or the session= whose turn is to be continued.")
        if session is None and key is not None:
            raise InvalidInput("key= needs session=: a key names a turn within one session.")
        if (if_pending := get("if_pending", "raise")) not in ("raise", "cancel", "queue"):
            raise InvalidInput(f"if_pending is 'raise', 'cancel' or 'queue', not {if_pending!r}.")
        if isinstance(model, str):
            model = self._models.get(model) or self._models.setdefault(model, resolve(model))
        order = Order(
            inputs, None if key is None else name_of("key", key), if_pending, get("by"),
            get("deps"), _as_tools(get("tools") or ()), model, _checked(get("settings")),
            get("rewind"),
        )  # fmt: skip
        name = new_id("session") if session is None else session
        return key_of(get("user", DEFAULT_USER), name), order

    def _begin(
        self, key: Key, order: Order, emit: Emit | None = None, journal: Journal | None = None
    ) -> Run:
        async def opener() -> Journal:
            return journal or await logs.open(key)

        logs = self._logs
        run = Run(self._setup, logs, key, order, emit, opener=opener)
        self._runs.add(run.task)
        run.task.add_done_callback(self._runs.discard)
        return run


def _checked(settings: object) -> Settings | None:
    if settings is None or isinstance(settings, Settings):
        return settings
    raise InvalidInput(f"settings is a turnlog.Settings(...), not {settings!r:.80}.")


def _as_tools(items: Tools) -> list[Tool | Toolset]:
    def as_tool(item: Any) -> Tool | Toolset:
        if isinstance(item, Tool | Toolset):
            return item
        return item.as_tool() if isinstance(item, Agent) else tool(item)

    return [as_tool(item) for item in items]
