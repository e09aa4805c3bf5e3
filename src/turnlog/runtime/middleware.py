"""Middleware: six positions at which to watch, change or stop a turn."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from turnlog.models.protocol import Reply, Request
from turnlog.session.answers import Answer, Approve, Deny
from turnlog.session.events import Durable
from turnlog.session.messages import Message, Record, ToolResult
from turnlog.session.result import Result
from turnlog.tools.context import Context, DepsT
from turnlog.tools.tool import Tool, Toolset

T = TypeVar("T")
U = TypeVar("U")

Next = Callable[[T], Awaitable[U]]
Hook = Callable[..., Any]
Inputs = Sequence[str | Message | Answer]


class Ask(Record, frozen=True):
    """From `on_acting`: the call needs approval. If it already has that, it goes on."""

    reason: str | None = None


class ToolUse(Record, frozen=True):
    """A call, as `on_acting` sees it. To run it with other arguments, pass on a `replace`.

    Attributes:
        args: Validated, and of the tool's own types.
        approval: The answer that approved it, on a resume.
    """

    id: str
    name: str
    args: dict[str, Any]
    tool: Tool
    approval: Approve | None = None

    def deny(self, reason: str | None = None) -> Deny:
        """Return this to refuse the call."""
        return Deny(self.id, reason)

    def ask(self, reason: str | None = None) -> Ask:
        """Return this to make the call wait for approval."""
        return Ask(reason)


class Middleware(Generic[DepsT]):
    """Override any of the six positions. The first middleware in an agent's list is the outermost.

    To stop, call `ctx.stop(reason)`, before or after `next`; after that, `None` may be returned.

    Attributes:
        tools: Tools that come with this middleware.
        in_subagents: The methods that also run in sub-agents, at any depth, with the sub-agent's
            context. They run once where a sub-agent lists an equal middleware itself.
    """

    tools: Sequence[Callable[..., Any] | Toolset] = ()
    in_subagents: ClassVar[Collection[str]] = ("on_acting",)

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
        """Wraps one step's reasoning, retries included."""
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

    async def aclose(self) -> None:
        """Called when the agent closes."""


class Hooks:
    """The positions that a list of middleware overrides, so that the others cost nothing."""

    def __init__(
        self, own: Sequence[Middleware[Any]], inherited: Sequence[Middleware[Any]] = ()
    ) -> None:
        def at(position: str, inherited: Sequence[Middleware[Any]] = inherited) -> list[Hook]:
            passed_down = [each for each in inherited if position in each.in_subagents]
            hooks = [getattr(each, position) for each in (*passed_down, *own)]
            default = getattr(Middleware, position)
            return [hook for hook in hooks if getattr(hook, "__func__", None) is not default]

        self._own, self._inherited = own, inherited
        self.agent = at("on_agent")
        self.system_prompt = at("on_system_prompt")
        self.reasoning = at("on_reasoning")
        self.model_call = at("on_model_call")
        self.acting = at("on_acting")
        self.own_acting = len(at("on_acting", ()))
        self.after_acting = at("after_acting")
        self.event = at("on_event")

    def under(self, parent: "Hooks") -> "Hooks":
        """These hooks in a sub-agent, inside those that its parents pass down."""
        above = (*parent._inherited, *parent._own)
        return Hooks(self._own, [each for each in above if each not in self._own])


def chain(hooks: Sequence[Hook], ctx: Context[Any], innermost: Next[T, U]) -> Next[T, U]:
    """`innermost`, wrapped in the hooks."""
    for hook in reversed(hooks):
        innermost = partial(_enter, hook, ctx, innermost)
    return innermost


def _enter(hook: Hook, ctx: Context[Any], next: Next[T, U], value: T) -> Any:
    return hook(ctx, value, next)
