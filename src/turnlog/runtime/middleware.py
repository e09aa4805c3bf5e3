"""Middleware: the positions at which to watch, guard, change or stop a turn."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

from turnlog.errors import InvalidInput, check_seconds
from turnlog.models.protocol import Reply, Request
from turnlog.session.answers import Answer, Approve, Deny
from turnlog.session.events import Durable
from turnlog.session.messages import Message, Record, ToolResult
from turnlog.session.result import Result
from turnlog.tools.context import Context, DepsT
from turnlog.tools.gates import check_role
from turnlog.tools.tool import Tool, Toolset

T = TypeVar("T")
U = TypeVar("U")

Next = Callable[[T], Awaitable[U]]
Inputs = Sequence[str | Message | Answer]
Hold = Literal["sentence", "reply"] | None

HOLDS: tuple[Hold, ...] = (None, "sentence", "reply")  # from the shortest to the longest


class Ask(Record, frozen=True):
    """From `on_acting`: the call needs approval. If this gate already has that, it goes on."""

    reason: str | None = None
    role: str | None = None
    expires_in: float | None = None
    remind_after: float | None = None


class ToolUse(Record, frozen=True):
    """A call, as `on_acting` sees it. To run it with other arguments, pass on a `replace`.

    Attributes:
        args: Validated, and of the tool's own types.
        approval: The answer that approved this middleware's own `ask`, on a resume.
        tool_approval: The answer that approved the tool's `approval=True` or `approval="reason"`.
            Pass on one of your own to give that approval in a person's place.
    """

    id: str
    name: str
    args: dict[str, Any]
    tool: Tool
    approval: Approve | None = None
    tool_approval: Approve | None = None

    def deny(self, reason: str | None = None) -> Deny:
        """Return this to refuse the call."""
        return Deny(self.id, reason)

    def ask(
        self,
        reason: str | None = None,
        *,
        role: str | None = None,
        expires_in: float | None = None,
        remind_after: float | None = None,
    ) -> Ask:
        """Return this to make the call wait for approval. The arguments are those of `Gate`."""
        check_role(role)
        check_seconds("expires_in", expires_in)
        check_seconds("remind_after", remind_after)
        return Ask(reason, role, expires_in, remind_after)


class Middleware(Generic[DepsT]):
    """Override any of the positions. The first middleware in an agent's list is the outermost.

    To stop, call `ctx.stop(reason)`, before or after `next`; after that, `None` may be returned.

    Attributes:
        tools: Tools that come with this middleware.
        in_subagents: The methods that also run in sub-agents, at any depth, with the sub-agent's
            context. They run once where a sub-agent lists an equal middleware itself.
        innermost: The methods that run inside those of all other middleware, wherever this one is
            listed. So a tracer sees a request as it is sent.
        hold: How long the model's text is kept from readers. It is `"sentence"` for a class with
            `on_output`, and `"reply"` for one with `on_model_call`, which may replace the reply.
            Set it to `None` in a class that only counts or traces.
        guards_input: Whether `on_agent` must see every user's message before it is stored, those
            of `steer` and `append` too. Set it to false in a class that blocks and changes none.
    """

    tools: Sequence[Callable[..., Any] | Toolset] = ()
    in_subagents: ClassVar[Collection[str]] = ("on_acting", "on_output")
    innermost: ClassVar[Collection[str]] = ()
    hold: Hold = None
    guards_input: bool = True
    _hold_is_implied: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = [base for base in cls.__mro__ if base is cls or not issubclass(base, Middleware)]
        defined = {name for base in own for name in vars(base)}
        if "hold" in defined:
            cls._hold_is_implied = False
            return
        holds = [base.hold for base in cls.__bases__ if issubclass(base, Middleware)]
        holds += ["sentence"] if "on_output" in defined else []
        if "on_model_call" in defined and "reply" not in holds:
            holds, cls._hold_is_implied = ["reply"], True
        cls.hold = longest_hold(holds)

    @property
    def fingerprint(self) -> str:
        """What tells this middleware from another, in any process. By default its class's name.

        An agent with no name recovers only turns begun with the same tools and fingerprints.
        """
        return type(self).__qualname__

    def check_tools(self, tools: Sequence[Tool], prefixes: Sequence[str]) -> None:
        """Raises to refuse a run before anything is stored. Tools that passed are not shown again.

        Args:
            tools: All that the run can reach, those of its toolsets and of other agents included.
            prefixes: How the names begin of tools that toolsets may add or drop at any time.
        """

    async def on_input(self, ctx: Context[DepsT], message: Message) -> Message | str | None:
        """Sees each message from outside before it is stored. Returns it, changed or not."""
        return message

    async def on_output(self, ctx: Context[DepsT], text: str) -> str | None:
        """Sees all that the agent says before any reader does. Returns it, changed or not."""
        return text

    async def on_agent(
        self, ctx: Context[DepsT], inputs: Inputs, next: Next[Inputs, Result]
    ) -> Result | None:
        """Wraps the whole run. A stop before `next` stores nothing at all."""
        return await next(inputs)

    async def on_system_prompt(self, ctx: Context[DepsT], prompt: str) -> str:
        """Returns the system prompt of the next step."""
        return prompt

    async def on_reasoning(
        self, ctx: Context[DepsT], request: Request, next: Next[Request, Reply]
    ) -> Reply | None:
        """Wraps one step's reasoning, retries included, and earlier middleware's side requests."""
        return await next(request)

    async def on_model_call(
        self, ctx: Context[DepsT], request: Request, next: Next[Request, Reply]
    ) -> Reply | None:
        """Wraps one request to the provider."""
        return await next(request)

    async def on_acting(
        self, ctx: Context[DepsT], call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult | Deny | Ask | None:
        """Wraps one call. `next` returns its result, or raises `Suspend` if the call waits.

        Of a returned result only the output and the media count: the status is what happened.
        """
        return await next(call)

    async def after_acting(self, ctx: Context[DepsT], results: list[ToolResult]) -> None:
        """Runs once all of a step's results are committed, and again after a crash."""

    def on_event(self, ctx: Context[DepsT], event: Durable) -> None:
        """Told of each durable event of the run, right after its commit. It must not block."""

    def on_finish(self, ctx: Context[DepsT]) -> None:
        """Told that the run is over, however it ended, after its last event. It must not block."""

    async def aclose(self) -> None:
        """Called when the agent closes."""


def longest_hold(holds: Sequence[Hold]) -> Hold:
    """The hold that satisfies all of these."""
    for hold in holds:
        if hold not in HOLDS:
            raise InvalidInput(f'hold is "sentence", "reply" or None, not {hold!r:.80}.')
    return max(holds, key=HOLDS.index, default=None)
