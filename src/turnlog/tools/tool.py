"""A tool: a function, what the model is told of it, and how its calls are treated."""

from __future__ import annotations
import __future__

import dataclasses
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Unpack, cast, overload

from typing_extensions import ParamSpec, TypedDict, TypeVar

from turnlog.errors import InvalidInput, check_seconds
from turnlog.models.protocol import ToolSpec
from turnlog.session.gates import Contract, contract_of
from turnlog.session.text import valid
from turnlog.threads import in_thread
from turnlog.tools.arguments import decoded
from turnlog.tools.context import Context
from turnlog.tools.gates import ApprovalOption, Gate, gates_of
from turnlog.tools.signals import Suspend, ToolError
from turnlog.tools.signature import Signature

if TYPE_CHECKING:
    from turnlog.tools.schema import Shape

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)

_STRINGS = __future__.annotations.compiler_flag


class Options(TypedDict, total=False):
    """The keywords of `@tool`. They are described under `Tool`."""

    name: str
    description: str | None
    terminal: bool
    approval: ApprovalOption
    external: bool | str
    idempotent: bool
    alone: bool
    stream: str | None
    timeout: float | None
    expires_in: float | None
    version: str | int | None
    client: bool
    remind_after: float | None
    background: bool
    resumable: bool
    reconcile: Callable[[Context[Any], dict[str, Any]], Any] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """A tool. `@tool` makes one from a function, and calling it calls that function.

    Attributes:
        name: What the model calls it. By default the function's name.
        description: What the model is told of it. By default the function's docstring.
        terminal: Its success ends the turn.
        approval: Whether a call waits for approval: a bool, a reason, a function of the context
            and the validated arguments that returns either, or a list of `Gate`s.
        external: Its body never runs. The call waits, and the caller provides the result. A text
            is the wait's reason.
        idempotent: It may run again, with the same `ctx.call_id`, after a crash.
        alone: It does not run at the same time as other calls of its step.
        stream: The argument of a terminal tool that is streamed to the user as text.
        timeout: Seconds after which a running call is settled `unknown`.
        expires_in: Seconds after which a waiting call is settled `expired`.
        schema: A JSON Schema, for a tool that has no annotations to make one from.
        version: Change it when the arguments come to mean something else. An approval that was
            asked for under another version no longer lets the call run.
        client: The user's own front end declared it and runs it, so its calls are theirs to see.
        remind_after: Seconds after which a waiting call gives a `reminder` event, once.
        background: The conversation goes on while a call runs or waits. Its result comes later,
            and wakes the agent. Within a sub-agent it runs as any other tool does.
        resumable: Its body is entered again after a question or a crash. It must be async, and do
            all that has an effect through `ctx.step`.
        reconcile: A function of the context and the arguments that finds out what became of a call
            that was cut off. It returns the call's result, or raises `NotDone`.
    """

    function: Callable[P, R]
    name: str
    description: str | None = None
    terminal: bool = False
    approval: ApprovalOption = False
    external: bool | str = False
    idempotent: bool = False
    alone: bool = False
    stream: str | None = None
    timeout: float | None = None
    expires_in: float | None = None
    schema: dict[str, Any] | None = None
    version: str | int | None = None
    client: bool = False
    remind_after: float | None = None
    background: bool = False
    resumable: bool = False
    reconcile: Callable[[Context[Any], dict[str, Any]], Any] | None = None
    _scope: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        vars(self).update(__name__=self.name, __doc__=self.function.__doc__)
        for option in "timeout", "expires_in", "remind_after":
            check_seconds(option, getattr(self, option))
        _ = self.gates
        if self.background and self.terminal:
            raise InvalidInput(
                f"The tool {self.name!r} cannot both end the turn and go on in the background."
            )
        if self.reconcile is not None and not callable(self.reconcile):
            raise InvalidInput(
                f"reconcile must be a function of (ctx, args), not {self.reconcile!r:.80}."
            )
        if self.stream is not None and not self.terminal:
            raise InvalidInput(f"The tool {self.name!r} has stream= but is not terminal=True.")
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise InvalidInput(
                f"The tool {self.name!r} is a generator. Return its result, and report what "
                "happens on the way with ctx.progress()."
            )

    @staticmethod
    def from_schema(
        schema: dict[str, Any],
        function: Callable[[Context[Any], dict[str, Any]], Any] | None = None,
        **options: Unpack[Options],
    ) -> Tool[..., Any]:
        """Make a tool that is described by JSON Schema.

        Args:
            schema: The schema of its arguments.
            function: Takes the context and a dict of arguments, which it must check itself. Without
                one, the tool is external.
            **options: The options that `Tool` describes. `name` is required.

        Returns:
            The tool.
        """
        if function is None:
            options["external"] = options.get("external") or True
        return Tool(function or (lambda ctx, args: None), schema=schema, **options)

    def replace(self, **options: Unpack[Options]) -> Tool[P, R]:
        """Copy the tool, with other options.

        Args:
            **options: Those to change.

        Returns:
            The copy.
        """
        return dataclasses.replace(self, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Tool[..., R]:
        bind = getattr(self.function, "__get__", None)
        bound = bind(instance, owner) if bind else self.function
        return self if bound is self.function else dataclasses.replace(self, function=bound)

    @cached_property
    def spec(self) -> ToolSpec:
        """What the model is told."""
        schema = self._signature.schema if self.schema is None else self.schema
        description = self.description
        if description is None:
            description = self._signature.description if self.schema is None else ""
        if self.stream is not None and self.stream not in schema.get("properties", ()):
            raise InvalidInput(f"The tool {self.name!r} has no argument {self.stream!r} to stream.")
        return ToolSpec(self.name, valid(description), schema)

    @property
    def annotations(self) -> Mapping[str, Any] | None:
        """The type of each argument, or `None` if the tool has only a JSON Schema."""
        return self._signature.annotations if self.schema is None else None

    @cached_property
    def gates(self) -> tuple[Gate, ...]:
        """`approval`, in whatever form it was given, as a list of gates."""
        return gates_of(self.approval)

    @cached_property
    def contract(self) -> Contract:
        """What an approval of one of its calls relies on."""
        return contract_of(
            self.spec.parameters, None if self.version is None else str(self.version)
        )

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        """Check a call's arguments.

        Args:
            args: The arguments, as JSON values.

        Returns:
            The same as the function's own types.

        Raises:
            ToolError: They do not fit. Its text tells the model what is wrong.
        """
        if self.schema is None:
            return self._signature.read(args)
        return cast(dict[str, Any], decoded(args, self.schema))

    def stored(self, value: Any, args: dict[str, Any]) -> Any:
        """Choose what the log keeps of a call's output.

        Args:
            value: What the body returned.
            args: The call's arguments, as JSON values.

        Returns:
            The value to store.
        """
        return value

    def restore(self, output: Any) -> Any:
        """Read a stored output back.

        Args:
            output: The output, as JSON values.

        Returns:
            It as the type that the function returns, if it still fits that, or else unchanged.
        """
        try:
            return shape.read(output) if (shape := self._returns) else output
        except ToolError:
            return output

    async def invoke(self, ctx: Context[Any], args: dict[str, Any]) -> Any:
        """Run the body; in a thread, unless it is async.

        Args:
            ctx: The run's context.
            args: The arguments that `validate` gave.

        Returns:
            What the body returned.
        """
        function: Callable[..., Any] = self.function
        positional = () if self.schema is None else (ctx, args)
        if positional:
            args = {}
        elif self._signature.context:
            args = {**args, self._signature.context: ctx}
        if self._is_async:
            value = await function(*positional, **args)
        else:
            value = await in_thread(lambda: function(*positional, **args), ctx.outlived_by)
        if type(value) is not str:  # a missing `await` or `raise` must not pass for a success
            value = await resolved(value)
            if isinstance(value, Exception | Suspend):
                raise value
        return value

    @property
    def takes_steps(self) -> bool:
        """Whether a call of it may have steps and questions."""
        return self.resumable

    @property
    def _returns(self) -> Shape | None:
        return self._signature.returns if self.schema is None else None

    @cached_property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self.function, self.name, self._scope)


async def called(function: Callable[..., Any], *args: Any) -> Any:
    """What a user's function gives, when a sync one may block and so gets a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    return await resolved(await in_thread(lambda: function(*args)))


async def resolved(value: Any) -> Any:
    """What a user's function gave, whether it is sync or async."""
    return await value if inspect.isawaitable(value) else value


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a function a tool. Use it as a decorator, bare or with options.

    Args:
        function: A sync or async function. Its annotations and docstring describe it to the model.
        **options: `approval`, `idempotent`, `timeout` and the others that `Tool` describes.

    Returns:
        The `Tool`, which can still be called as the function. Without `function`, a decorator.

    Raises:
        InvalidInput: `function` is not one, or hides a `Tool` inside a partial or a decorator.

    Examples:
        ```python
        @tool(approval=True, timeout=30)
        def refund(order: str, cents: int) -> str:
            return f"Refunded {cents} cents on {order}."
        ```
    """
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, Tool):
        return function.replace(**options)
    if not callable(function):
        raise InvalidInput(f"A tool must be a function, an Agent or a Toolset, not {function!r}.")
    named = inspect.unwrap(getattr(function, "func", function))
    if isinstance(named, Tool):
        raise InvalidInput(
            f"The tool {named.name!r} is wrapped in something that would hide its options. "
            "Put @tool outermost, around the partial or the decorator."
        )
    options.setdefault("name", getattr(named, "__name__", type(named).__name__))
    return Tool(function, _scope=_scope_of(named), **options)


def _scope_of(function: object) -> dict[str, Any]:
    """The local names that a nested function's string annotations use, while they can be had."""
    code = getattr(function, "__code__", None)
    if code is None or not (code.co_flags & inspect.CO_NESTED and code.co_flags & _STRINGS):
        return {}
    used = re.findall(r"\w+", " ".join(map(str, function.__annotations__.values())))
    frame = inspect.currentframe()
    while frame and code not in frame.f_code.co_consts:
        frame = frame.f_back
    return {name: frame.f_locals[name] for name in used if frame and name in frame.f_locals}


class Toolset(ABC):
    """Tools that are known only when a run begins, such as those of an MCP server."""

    @property
    def prefixes(self) -> Sequence[str]:
        """How its tools' names begin. A permission rule may name such a tool while it is away."""
        return ()

    @abstractmethod
    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        """Give the tools for a run.

        Args:
            ctx: The run's context.

        Returns:
            The tools. Return the same objects while they do not change.
        """

    async def instructions(self, ctx: Context[Any]) -> str:
        """Say how to use the tools. It is asked for after `tools`.

        Args:
            ctx: The run's context.

        Returns:
            Text for the system prompt, which may be empty.
        """
        return ""

    async def aclose(self) -> None:  # noqa: B027
        """Close connections. The set may be used again afterwards."""
