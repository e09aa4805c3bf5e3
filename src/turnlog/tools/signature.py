"""A function's annotations and docstring, read as a tool's parameters."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Union, get_args, get_origin, get_type_hints

from turnlog.errors import InvalidInput
from turnlog.tools.context import Context
from turnlog.tools.descriptions import docstring_of
from turnlog.tools.plain import Parameter, PlainParameters, is_plain

if TYPE_CHECKING:
    from turnlog.tools.schema import Shape


class Signature:
    """A function's parameters, as a tool's. `scope` has local names for string annotations."""

    def __init__(self, function: Callable[..., Any], name: str, scope: dict[str, Any]) -> None:
        self._names = _globals(function), scope
        self.context: str | None = None
        try:
            self._signature = inspect.signature(function)
            # The parameters that a partial has bound by position are gone from its signature.
            written = inspect.signature(function.func) if isinstance(function, partial) else None
            self._docs = docstring_of(function, (written or self._signature).parameters)
            self.description = self._docs.description
            bound = function.keywords if isinstance(function, partial) else {}
            free = [each for each in self._signature.parameters.values() if each.name not in bound]
            self._parameters = given = list(self._given_by_the_model(free))
            self._plain = PlainParameters(given) if all(map(is_plain, given)) else None
            self.schema = (self._plain or self._shape).schema
        except (NameError, InvalidInput) as error:
            raise InvalidInput(f"The tool {name!r} cannot be given a schema: {error}") from error
        self.annotations = {each.name: each.kind for each in given}

    def read(self, args: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the function's own types, or a `ToolError` that says what is wrong."""
        values = self._plain.read(args) if self._plain else None
        return self._shape.read(args) if values is None else values

    @cached_property
    def _shape(self) -> "Shape":
        from turnlog.tools.schema import shape_of  # loads pydantic, which is slow

        return shape_of(self._parameters)

    @cached_property
    def returns(self) -> "Shape | None":
        """The shape of what the function returns, if it says so in a way that can be checked."""
        from turnlog.tools.schema import Shape

        try:
            return Shape(self._type(self._signature.return_annotation))
        except (NameError, InvalidInput):
            return None

    def _type(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(holder, *self._names, include_extras=True)["it"]

    def _given_by_the_model(self, parameters: Iterable[inspect.Parameter]) -> Iterator[Parameter]:
        for parameter in parameters:
            name, default = parameter.name, parameter.default
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise InvalidInput(f"its parameter {name!r} cannot be passed by name.")
            if self._is_context(parameter):
                self.context = name
            else:
                description = self._docs.parameters.get(name, "")
                yield Parameter(name, self._type(parameter.annotation), description, default)

    def _is_context(self, parameter: inspect.Parameter) -> bool:
        if parameter.annotation is parameter.empty:
            return parameter.name == "ctx"
        try:
            kind = self._type(parameter.annotation)
        except NameError:  # imported only for type checkers, or its deps are
            return bool(re.match(r"(turnlog\.)?Context\b", str(parameter.annotation)))
        if get_origin(kind) in (Annotated, Union, UnionType):
            kind = get_args(kind)[0]
        return (get_origin(kind) or kind) is Context


def _globals(function: Any) -> dict[str, Any]:
    """The names of the module in which a callable's annotations were written."""
    target = inspect.unwrap(function.func if isinstance(function, partial) else function)
    target = target if inspect.isroutine(target) else inspect.unwrap(type(target).__call__)
    return getattr(target, "__globals__", {})
