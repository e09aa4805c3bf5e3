"""A tool: a function, what the model is told of it, and how its calls are treated."""

from __future__ import annotations

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, Unpack, overload

from typing_extensions import ParamSpec, TypedDict, TypeVar

from turnlog.errors import InvalidInput
from turnlog.models.protocol import ToolSpec
from turnlog.session.text import valid
from turnlog.threads import in_thread
from turnlog.tools.context import Context
from turnlog.tools.signals import ToolError

if TYPE_CHECKING:
    from turnlog.tools.schema import Signature

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)

Verdict = bool | str | None
Approval = bool | str | Callable[[Context[Any], dict[str, Any]], Verdict | Awaitable[Verdict]]


class Options(TypedDict, total=False):
    """The keywords of `@tool`. They are described under `Tool`."""

    name: str
    description: str | None
    terminal: bool
    approval: Approval
    external: bool
    idempotent: bool
    alone: bool
    stream: str | None
    timeout: float | None
    expires_in: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """A tool. `@tool` makes one from a function, and calling it calls that function.

    Attributes:
        terminal: Its success ends the turn.
        approval: Whether a call waits for approval: a bool, a reason, or a function of the context
            and the validated arguments that returns either.
        external: Its body never runs. The call waits, and the caller provides the result.
        idempotent: It may run again, with the same `ctx.call_id`, after a crash.
        alone: It does not run at the same time as other calls of its step.
        stream: The argument of a terminal tool that is streamed to the user as text.
        timeout: Seconds after which a running call is settled `unknown`.
        expires_in: Seconds after which a waiting call is settled `expired`.
        schema: A JSON Schema, for a tool that has no annotations to make one from.
    """

    function: Callable[P, R]
    name: str
    description: str | None = None
    terminal: bool = False
    approval: Approval = False
    external: bool = False
    idempotent: bool = False
    alone: bool = False
    stream: str | None = None
    timeout: float | None = None
    expires_in: float | None = None
    schema: dict[str, Any] | None = None

    def __post_init__(self) -> None:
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
        """A tool described by JSON Schema, whose `function` checks the arguments itself.

        Without a function the tool is external. `name=` is required.
        """
        if function is None:
            options["external"] = True
        return Tool(function or (lambda ctx, args: None), schema=schema, **options)

    def replace(self, **options: Unpack[Options]) -> Tool[P, R]:
        """The same tool with other options."""
        return dataclasses.replace(self, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Tool[..., R]:
        if instance is None:
            return self
        return dataclasses.replace(self, function=MethodType(self.function, instance))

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

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        """JSON arguments as the function's own types, or a `ToolError` that says what is wrong."""
        return self._signature.shape.read(args) if self.schema is None else args

    def restore(self, output: Any) -> Any:
        """A stored output as the type that the function returns, if it still fits that."""
        shape = self._signature.returns if self.schema is None else None
        try:
            return shape.read(output) if shape else output
        except ToolError:
            return output

    async def invoke(self, ctx: Context[Any], args: dict[str, Any]) -> Any:
        """Run the body with validated arguments; in a thread, unless it is async."""
        function: Callable[..., Any] = self.function
        positional = () if self.schema is None else (ctx, args)
        if positional:
            args = {}
        elif self._signature.context:
            args = {**args, self._signature.context: ctx}
        if self._is_async:
            return await function(*positional, **args)
        return await resolved(await in_thread(lambda: function(*positional, **args)))

    @cached_property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @cached_property
    def _signature(self) -> Signature:
        from turnlog.tools.schema import Signature  # loads pydantic, which `import turnlog` spares

        return Signature(self.function, self.name)


async def resolved(value: Any) -> Any:
    """What a user's function gave, whether it is sync or async."""
    return await value if inspect.isawaitable(value) else value


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a function a tool. Use it bare, or with the options that `Tool` describes."""
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, Tool):
        return function.replace(**options)
    if not callable(function):
        raise InvalidInput(f"A tool is a function, an Agent or a Toolset, not {function!r}.")
    named = getattr(function, "func", function)
    options.setdefault("name", getattr(named, "__name__", type(named).__name__))
    return Tool(function, **options)


class Toolset(ABC):
    """Tools that are known only when a run begins, such as those of an MCP server."""

    @abstractmethod
    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        """The tools for this run. Return the same objects while they do not change."""

    async def aclose(self) -> None:  # noqa: B027
        """Close connections. The set may be used again afterwards."""
