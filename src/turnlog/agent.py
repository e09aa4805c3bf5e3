"""`Agent`: a model, tools and middleware, and the verbs that run turns with them."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, Literal, Unpack

from typing_extensions import TypedDict

from turnlog.errors import InvalidInput, SessionBusy, check_seconds
from turnlog.models.protocol import Model, Settings
from turnlog.runtime.config import AgentConfig, Reader, RunRequest, Toolbox, fingerprint_of
from turnlog.runtime.handoffs import Handoff
from turnlog.runtime.hooks import Hooks
from turnlog.runtime.inputs import key_of, labels_of, name_of, time_of
from turnlog.runtime.middleware import Middleware
from turnlog.runtime.models import Models, model_of
from turnlog.runtime.queueing import screened
from turnlog.runtime.recovery import Sweep
from turnlog.runtime.stream import StartedTurn, Stream
from turnlog.runtime.subagent import Subagent
from turnlog.runtime.tasks import Tasks
from turnlog.runtime.turn import TurnRunner, follow_up
from turnlog.runtime.writer import Writer
from turnlog.session.answers import Answer, Pending
from turnlog.session.commands import UNNAMED, IfPending
from turnlog.session.labels import Labels
from turnlog.session.messages import Media, Message, new_id
from turnlog.session.result import OutputT, Result
from turnlog.session.steps import TurnLimits
from turnlog.sessions import Sessions
from turnlog.stores import open_store
from turnlog.stores.protocol import Key, Store
from turnlog.streaming.deltas import Emit
from turnlog.streaming.observers import Observer
from turnlog.sync import block_on
from turnlog.tools.context import Context, DepsT
from turnlog.tools.structured import OutputTool
from turnlog.tools.tool import Options, Tool, Toolset, tool
from turnlog.verbs.connected import DEFAULT_USER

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
        if_running: What a new message does while a turn runs: `"wait"` for it (the default), or
            `"queue"`: be stored at once, and get one reply with all others that came meanwhile.
        rewind: For an edit: the turn that this message replaces, with all that followed it. If
            the message is refused or blocked, nothing is taken back.
        labels: Added to the session's labels, by which it can be found.
        by: Who gives the answers, for the record.
        sent_at: When the inputs were sent, in Unix seconds, if a queue has held them since. A wait
            whose deadline has passed meanwhile still takes its answer, unless it is settled.
        authorize: Called with each new answer and the wait that it is for, before anything is
            stored and while nobody else can write. It raises to refuse them all.
        deps: In place of the agent's, for this turn.
        tools: Beside the agent's, for this turn.
        model: In place of the agent's, for this turn.
        settings: Over the agent's, for this turn.

    The last four hold for the whole turn. Settings, a model's name and tools with no body are
    stored with it. The rest must be given again with each answer.
    """

    session: str | None
    user: str
    key: str | None
    if_pending: IfPending
    if_running: Literal["wait", "queue"]
    rewind: int | None
    labels: Mapping[str, str | int] | None
    by: str | None
    sent_at: float | None
    authorize: Callable[[Pending, Answer], None] | None
    deps: DepsT
    tools: Tools
    model: str | Model | None
    settings: Settings | None


class Agent(Sessions, Generic[DepsT, OutputT]):
    """An agent. Nothing connects, and no key is needed, until it is first used.

    Args:
        model: `"provider:name"`, a `Model`, or a function of the context that gives either for each
            run, so that tenants can have their own models and keys.
        name: Its name as a sub-agent, and in the log. `recover` takes only turns of this name, and
            a named agent takes no answers for another.
        description: What a parent's model is told of it, as a sub-agent.
        instructions: The system prompt, or a function of the context that gives it.
        tools: Tools, plain functions, toolsets and other agents.
        handoffs: Agents that it may hand the conversation to, which gives the model a tool
            `transfer_to_<name>` for each. A name stands for another agent of the same team.
        max_handoffs: How often one turn may be handed on before it ends as `limit`.
        middleware: Code that runs around the agent's work. The first is the outermost.
        store: A URL or a `Store`. By default `TURNLOG_STORE`, or else SQLite in `.turnlog/`.
        deps: A function of `(user, session)` that gives `ctx.deps`, in whatever process.
        output: A type. The turn ends when the model gives a valid value of it.
        settings: Defaults for its requests, such as `Settings(temperature=0)`.
        require_terminal: Whether a turn must end with a terminal tool, not with plain text.
        max_steps: The most replies of the model in one turn.
        token_budget: Once a turn has spent this many tokens, it calls no model again.
        time_budget: Seconds after which a run is cut off. Time spent suspended does not count.
        expires_in: Seconds after which a wait expires, unless its tool says otherwise.
        observers: They are given durable events, as a `Webhook` is.
        lease_seconds: How long a worker that has died keeps others out of its session.
        busy_seconds: How long a caller waits for a session before it gets `SessionBusy`.
        store_retry_seconds: How long a failed write is retried before the run gives up.

    Raises:
        InvalidInput: An argument cannot be used, or two tools have one name.

    Examples:
        ```python
        def order_status(order: str) -> str:
            return "It ships on Monday."

        agent = Agent("openai:gpt-6-luna", name="shop", tools=[order_status])
        ```
    """

    def __init__(
        self,
        model: str | Model | Callable[[Context[DepsT]], str | Model | Awaitable[str | Model]],
        *,
        name: str = UNNAMED,
        description: str | None = None,
        instructions: str | Callable[[Context[DepsT]], str | Awaitable[str]] = "",
        tools: Tools = (),
        handoffs: Sequence["Agent[Any, Any] | str"] = (),
        max_handoffs: int = 8,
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
            raise InvalidInput(f"deps must be a function of (user, session), not {deps!r:.80}.")
        if instructions and not (isinstance(instructions, str) or callable(instructions)):
            raise InvalidInput(
                f"instructions must be text or a function, not {instructions!r:.80}."
            )
        if isinstance(output, dict):
            raise InvalidInput("output must be a type, such as a dataclass, and not a JSON Schema.")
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
        items += [_handoff_to(receiver) for receiver in handoffs]
        toolbox = Toolbox(items if output is None else [*items, OutputTool.of(output)])
        self._config = AgentConfig(
            name=name,
            fingerprint=fingerprint_of(toolbox, middleware) if name == UNNAMED else None,
            model=model_of(model),
            models=Models(),
            instructions=instructions or "",
            toolbox=toolbox,
            hooks=Hooks(self.middleware),
            limits=TurnLimits(
                max_steps, require_terminal or output is not None, token_budget, max_handoffs
            ),
            settings=_checked(settings) or Settings(),
            deps=deps,
            time_budget=time_budget,
            expires_in=expires_in,
            aclose=self.aclose,
            erase=self._erase_elsewhere,
            tasks=Tasks(),
            hands_off=bool(handoffs),
        )

    @property
    def model(self) -> Model:
        """The model that it asks. For a function, a stand-in that only has an `id`."""
        return self._config.model

    @property
    def tools(self) -> dict[str, Tool]:
        """Its tools by name, without those that a toolset adds when a run begins."""
        return self._config.toolbox.tools.copy()

    async def run(self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]) -> Result[OutputT]:
        """Run a turn until it ends or waits.

        Cancelling the caller's task cancels the turn.

        Args:
            *inputs: A message, as text, `Media` or a `Message`; or answers to waits, such as
                `Approve`. With none, it continues the session's unfinished or failed turn.
            **options: `session`, `user` and the other keywords that `RunOptions` describes.

        Returns:
            How the run ended. If calls wait, its `reason` is `"suspended"` and they are in
            `pending`.

        Raises:
            InvalidInput: An input or an option cannot be used. Nothing was stored.
            InvalidAnswer: An answer fits no wait, or contradicts an earlier answer.
            PendingCalls: A message came while calls wait, and `if_pending` is `"raise"`.
            UnknownSession: There is no input, and no such session to continue.
            TakenOver: An operator has the session, and the answers are someone else's.
            SessionBusy: Another caller held the session for `busy_seconds`.
            ModelError: The provider failed after retries. The turn is stored as `failed`.
            StoreError: The store failed. Try again with the same `key`.

        Examples:
            ```python
            agent = Agent(ScriptedModel("It ships on Monday."))
            result = await agent.run("Where is my order?", session="s1", user="mei")
            assert (result.reason, result.text) == ("completed", "It ships on Monday.")
            ```
        """
        run = self._begin(*self._request(inputs, options))
        try:
            return await run.outcome
        except asyncio.CancelledError:
            await run.cancelled()
            raise

    def stream(self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]) -> Stream[OutputT]:
        """Run a turn as `run` does, and give its events as they happen.

        Use it with `async with`: closing the stream cancels the turn, but a bare `break` does not
        close it. Reading it raises what `run` would.

        Args:
            *inputs: As for `run`.
            **options: The keywords that `RunOptions` describes.

        Returns:
            An async iterator of events. The run begins when the first is asked for.

        Raises:
            InvalidInput: An option cannot be used.

        Examples:
            ```python
            async with Agent(ScriptedModel("Hello!")).stream("Hi") as stream:
                async for event in stream:
                    if event.type == "text_delta":
                        print(event.text, end="")
            ```
        """
        key, request = self._request(inputs, options)
        return Stream(lambda emit: self._begin(key, request, emit), key.session)

    async def start(
        self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]
    ) -> StartedTurn[OutputT]:
        """Begin a turn, and return once its input is stored. The turn goes on without its caller.

        If the input is refused, it raises what `run` would.

        Args:
            *inputs: As for `run`.
            **options: The keywords that `RunOptions` describes.

        Returns:
            The turn, whose `result()` waits for its end.

        Examples:
            ```python
            turn = await Agent(ScriptedModel("Hello!")).start("Hi")
            assert (await turn.result()).text == "Hello!"
            ```
        """
        run, accepted = self._begin(*self._request(inputs, options)), asyncio.Event()
        run.accepted = accepted.set
        run.outcome.add_done_callback(lambda _: accepted.set())
        try:
            await accepted.wait()
        except asyncio.CancelledError:
            if run.phase == "running":
                run.unattended()
            else:
                await run.cancelled()
            raise
        if not run.turn:
            await run.outcome  # it was refused, so raise why
        run.unattended()
        return StartedTurn(run)

    def run_sync(self, *inputs: Input, **options: Unpack[RunOptions[DepsT]]) -> Result[OutputT]:
        """`run`, for code without asyncio. It works in any thread, and raises what `run` does.

        Args:
            *inputs: As for `run`.
            **options: The keywords that `RunOptions` describes.

        Returns:
            How the run ended.

        Examples:
            ```python
            assert Agent(ScriptedModel("Hello!")).run_sync("Hi").text == "Hello!"
            ```
        """
        return block_on(lambda: self.run(*inputs, **options))

    async def notify(
        self,
        text: str,
        *,
        session: str,
        user: str = DEFAULT_USER,
        key: str | None = None,
        wait: bool = True,
    ) -> Result[OutputT] | None:
        """Wake the agent with the application's own words, which the user does not see.

        Args:
            text: What the agent is told, such as "The gate has changed to B12."
            session: The session's name.
            user: Whose session it is.
            key: Makes it safe to send twice.
            wait: If false, it returns `None` once the notice is stored, and the turn goes on.

        Returns:
            The result of the turn that it begins. If a turn is running it returns `None` at once,
            and the notice is answered after that turn.

        Raises:
            UnknownSession: There is no such session.
            InvalidInput: A guard blocked the text.

        Examples:
            ```python
            agent = Agent(ScriptedModel("Hello!", "Your gate is now B12."))
            await agent.run("Hi", session="s1")
            await agent.notify("The gate has changed to B12.", session="s1", key="gate-b12")
            ```
        """
        await super().notify(text, session=session, user=user, key=key)
        where, request = key_of(user, session), RunRequest(key=key, due=True)
        writer = None
        with suppress(SessionBusy):
            writer = await Writer.open(self._logs, where, wait=False) if wait else None
        if writer is None:
            follow_up(self._config, self._logs, where, request)
            return None
        run = self._begin(where, request, None, writer)
        try:
            return await asyncio.shield(run.outcome)
        except asyncio.CancelledError:
            run.unattended()
            raise

    async def recover(
        self, *, every: float | None = None, session: str | None = None, user: str = DEFAULT_USER
    ) -> list[Result[OutputT]]:
        """Do what is due in this agent's sessions. Any number of workers may do this at once.

        It finishes turns and background calls whose worker died, settles waits that are past
        their deadline, gives reminders, fires timers, and answers what is queued.

        Args:
            every: Sweep this often, in seconds, until cancelled. Turns that it has begun go on.
            session: Look only at this session.
            user: Whose `session` it is.

        Returns:
            How each turn that it ran ended.

        Raises:
            SessionBusy: The one `session` has a writer.

        Examples:
            ```python
            for result in await Agent(ScriptedModel(), name="shop").recover():
                print(result.session, result.reason)
            ```
        """

        def begin(writer: Writer) -> TurnRunner:
            return self._begin(writer.key, RunRequest(due=True), None, writer)

        await self._resume_observers()
        sweep = Sweep(self._logs, self._config, begin)
        if every is not None:
            await sweep.forever(every)
        return await sweep.once(None if session is None else key_of(user, session))

    def as_tool(self, **options: Unpack[Options]) -> Tool:
        """The agent as a sub-agent, with a tool's options. `tools=[agent]` does this by itself.

        Args:
            **options: The options that `Tool` describes, such as `timeout` or `background`.

        Returns:
            A tool with one argument, `task`.
        """
        description = self.description or f"Hand a task to the agent {self.name!r}."
        return Subagent.of(lambda: self._config, description).replace(**options)

    @contextmanager
    def override(
        self, *, model: str | Model | None = None, store: str | Store | None = None
    ) -> Iterator["Agent[DepsT, OutputT]"]:
        """Within a `with` block, use another model or store. It is for tests.

        Args:
            model: The model to use in place of the agent's.
            store: The store to use in its place, such as `"memory://"`.

        Yields:
            The same agent.

        Examples:
            ```python
            agent = Agent("openai:gpt-6-luna")
            with agent.override(model=ScriptedModel("Hello!"), store="memory://"):
                assert agent.run_sync("Hi").text == "Hello!"
            ```
        """
        before = self._config, self._logs
        if model is not None:
            self._config = dataclasses.replace(self._config, model=model_of(model))
        if store is not None:
            self._logs = dataclasses.replace(self._logs, store=open_store(store))
        try:
            yield self
        finally:
            self._config, self._logs = before

    @contextmanager
    def streaming_to(self, reader: Reader) -> Iterator[None]:
        """Within a `with` block, stream the turns that no caller began. It is for a server.

        Those are the turns of a sweep, a notice or a background result in this process.

        Args:
            reader: Called with each run's `Key` and the future of its result. It returns the
                function that takes the run's events, or `None`.

        Yields:
            Nothing. The reader is dropped when the block ends.
        """
        (readers := self._config.readers).append(reader)
        try:
            yield
        finally:
            readers.remove(reader)

    async def aclose(self, *, timeout: float | None = None) -> None:
        """Let running turns and background calls end, then close connections.

        The agent may be used again afterwards.

        Args:
            timeout: The most seconds to wait. Work that still runs then is left for `recover`.
        """
        await self._config.tasks.drain(timeout, self._logs.retry_seconds)
        toolbox = self._config.toolbox
        parts: list[Model | Models | Toolset | Middleware[Any]] = [self.model, self._config.models]
        for part in [*self.middleware, *parts, *toolbox.sets]:  # a budget may still need the model
            await part.aclose()
        for member in self._members():
            await member.aclose()
        await super().aclose()

    async def _erase_elsewhere(self, user: str, tenants: Sequence[Labels] | None) -> None:
        for middleware in self.middleware:
            await middleware.on_erase(user, tenants)
        for member in self._members():
            await member.erase(user, tenants)

    def _members(self) -> Iterator[AgentConfig]:
        """Its sub-agents, and the agents that it hands off to."""
        for each in self._config.toolbox.tools.values():
            if isinstance(each, Subagent) or (isinstance(each, Handoff) and each.receiver):
                yield each.function()

    async def _screened(self, key: Key, messages: list[Message]) -> list[Message]:
        return await screened(self._config, self._logs, key, RunRequest(), messages)

    def _request(self, inputs: Sequence[Any], options: RunOptions[DepsT]) -> tuple[Key, RunRequest]:
        if strange := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"Unexpected keyword argument {strange.pop()!r}.")
        get: Callable[..., Any] = options.get
        session, key, model = get("session"), get("key"), get("model")
        if session is None and (not inputs or isinstance(inputs[0], Answer)):
            raise InvalidInput("Give a message, or the session= whose turn is to be continued.")
        if session is None and key is not None:
            raise InvalidInput("key= needs session=: a key names a turn within one session.")
        if (if_pending := get("if_pending", "raise")) not in ("raise", "cancel", "queue"):
            raise InvalidInput(
                f"if_pending must be 'raise', 'cancel' or 'queue', not {if_pending!r}."
            )
        if model is not None:
            self._config.models.get(model)  # a wrong name is refused at once
        tools = get("tools")
        request = RunRequest(
            inputs, None if key is None else name_of("key", key), if_pending, get("by"),
            get("deps"), _as_tools(tools) if tools else (), model, _checked(get("settings")),
            get("rewind"), get("authorize"),
        )  # fmt: skip
        if "labels" in options:
            request.labels = labels_of(options["labels"])
        if "sent_at" in options:
            request.sent_at = time_of("sent_at", options["sent_at"])
        if (if_running := get("if_running", "wait")) != "wait":
            if if_running != "queue":
                raise InvalidInput(f"if_running must be 'wait' or 'queue', not {if_running!r}.")
            request.queues = True
        name = new_id("session") if session is None else session
        return key_of(get("user", DEFAULT_USER), name), request

    def _begin(
        self, key: Key, request: RunRequest, emit: Emit | None = None, writer: Writer | None = None
    ) -> TurnRunner:
        return TurnRunner(self._config, self._logs, key, request, emit, writer)


def _checked(settings: object) -> Settings | None:
    if settings is None or isinstance(settings, Settings):
        return settings
    raise InvalidInput(f"settings must be a turnlog.Settings(...), not {settings!r:.80}.")


def _handoff_to(receiver: "Agent[Any, Any] | str") -> Handoff:
    if isinstance(receiver, str):
        return Handoff.to(receiver)
    if not isinstance(receiver, Agent) or receiver.name == UNNAMED:
        raise InvalidInput(f"handoffs holds agents that have a name=, not {receiver!r:.80}.")
    return Handoff.to(receiver.name, receiver.description, lambda: receiver._config)


def _as_tools(items: Tools) -> list[Tool | Toolset]:
    def as_tool(item: Any) -> Tool | Toolset:
        if isinstance(item, Tool | Toolset):
            return item
        return item.as_tool() if isinstance(item, Agent) else tool(item)

    return [as_tool(item) for item in items]
