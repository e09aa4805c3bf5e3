"""Middleware: the positions at which to watch, guard, change or stop a turn."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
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
"""The work that a middleware wraps."""
Inputs = Sequence[str | Message | Answer]
"""What the caller gave `run`, as `on_agent` sees it."""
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
        id: The call's id.
        name: The tool's name.
        args: Validated, and of the tool's own types.
        tool: The tool itself.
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
        """Refuse the call.

        Args:
            reason: What the model is told.

        Returns:
            The value to return from `on_acting`.
        """
        return Deny(self.id, reason)

    def ask(
        self,
        reason: str | None = None,
        *,
        role: str | None = None,
        expires_in: float | None = None,
        remind_after: float | None = None,
    ) -> Ask:
        """Make the call wait for approval.

        Args:
            reason: What the approver is told.
            role: Who is to approve, as for a `Gate`.
            expires_in: Seconds after which the call is settled `expired`.
            remind_after: Seconds after which an unanswered wait gives a `reminder` event.

        Returns:
            The value to return from `on_acting`.
        """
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
            context. They run once where a sub-agent lists an equal middleware itself. Unless it is
            set, an `on_model_call` runs there too while `hold` is `"reply"`.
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

        Raises:
            InvalidSetup: Raise it if the tools do not suit this middleware.
        """

    def check_session(self, ctx: Context[DepsT]) -> None:
        """Raises to refuse a run before anything is stored or run. `turnlog check` asks it too.

        Args:
            ctx: The run's context, which is only to be read.

        Raises:
            InvalidSetup: Raise it if the session lacks what this middleware needs, such as a label.
        """

    async def on_input(self, ctx: Context[DepsT], message: Message) -> Message | str | None:
        """Guard each message from outside, before it is stored.

        Args:
            ctx: The run's context.
            message: The message. Its role cannot be changed.

        Returns:
            The message, a text to put in its place, or `ctx.stop(reason)` to block it.

        Examples:
            ```python
            class NoPasswords(Middleware):
                async def on_input(self, ctx, message):
                    return ctx.stop("A password.") if "password" in message.text else message
            ```
        """
        return message

    async def on_output(self, ctx: Context[DepsT], text: str) -> str | None:
        """Guard all that the agent says, before any reader or log gets it.

        Args:
            ctx: The run's context.
            text: A sentence, or as much as `hold` says.

        Returns:
            The text, changed or not, or `ctx.stop(reason)` to block it.
        """
        return text

    async def on_agent(
        self, ctx: Context[DepsT], inputs: Inputs, next: Next[Inputs, Result]
    ) -> Result | None:
        """Wraps the whole run. A stop before `next` stores nothing at all.

        Args:
            ctx: The run's context.
            inputs: The message or the answers that the caller gave.
            next: Runs the turn with those inputs.

        Returns:
            The result, changed or not, or `None` after `ctx.stop`.
        """
        return await next(inputs)

    async def on_system_prompt(self, ctx: Context[DepsT], prompt: str) -> str:
        """Change the system prompt of the next step.

        Args:
            ctx: The run's context.
            prompt: The prompt so far.

        Returns:
            The prompt to use.
        """
        return prompt

    async def on_reasoning(
        self, ctx: Context[DepsT], request: Request, next: Next[Request, Reply]
    ) -> Reply | None:
        """Wraps one step's reasoning, retries included, and earlier middleware's side requests.

        Args:
            ctx: The run's context.
            request: What the model is to be sent.
            next: Gets a reply to a request.

        Returns:
            The reply, changed or not, or `None` after `ctx.stop`.
        """
        return await next(request)

    async def on_model_call(
        self, ctx: Context[DepsT], request: Request, next: Next[Request, Reply]
    ) -> Reply | None:
        """Wraps one request to the provider.

        Args:
            ctx: The run's context.
            request: What the model is to be sent.
            next: Makes the request, once.

        Returns:
            The reply, changed or not, or `None` after `ctx.stop`.
        """
        return await next(request)

    async def on_acting(
        self, ctx: Context[DepsT], call: ToolUse, next: Next[ToolUse, ToolResult]
    ) -> ToolResult | Deny | Ask | None:
        """Wraps one call, and does so again when the call is resumed.

        Args:
            ctx: The run's context.
            call: The tool's name and arguments.
            next: Runs the tool and returns its result, or raises `Suspend` if the call waits.

        Returns:
            The result, `call.deny(...)` or `call.ask(...)`. Of a result only the output and the
            media count, since the status is what happened.

        Examples:
            ```python
            class OwnRecordsOnly(Middleware):
                async def on_acting(self, ctx, call, next):
                    if call.args.get("customer", ctx.user) != ctx.user:
                        return call.deny("That is another customer's record.")
                    return await next(call)
            ```
        """
        return await next(call)

    async def after_acting(self, ctx: Context[DepsT], results: list[ToolResult]) -> None:
        """Runs once all of a step's results are committed, and again after a crash.

        Args:
            ctx: The run's context.
            results: The results of the step's calls.
        """

    def on_event(self, ctx: Context[DepsT], event: Durable) -> None:
        """Told of each durable event of the run, right after its commit. It must not block.

        Args:
            ctx: The run's context.
            event: The event.
        """

    def on_finish(self, ctx: Context[DepsT]) -> None:
        """Told that the run is over, however it ended, after its last event. It must not block.

        Args:
            ctx: The run's context.
        """

    async def on_erase(self, user: str, tenants: Sequence[Mapping[str, str]] | None) -> None:
        """Delete what this middleware keeps of a user outside the store. It may be asked again.

        Args:
            user: The user whom `erase_user` names.
            tenants: Only what they have in these, each as `ctx.tenant` gives it. `None` is all.
        """

    async def aclose(self) -> None:
        """Called when the agent closes."""


def longest_hold(holds: Sequence[Hold]) -> Hold:
    """The hold that satisfies all of these."""
    for hold in holds:
        if hold not in HOLDS:
            raise InvalidInput(f'hold must be "sentence", "reply" or None, not {hold!r:.80}.')
    return max(holds, key=HOLDS.index, default=None)
