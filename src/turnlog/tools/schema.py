"""From annotations and docstrings to JSON Schema, and from a model's JSON back to arguments."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, NotRequired, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from turnlog.errors import InvalidInput
from turnlog.session.text import to_json
from turnlog.tools.context import Context
from turnlog.tools.signals import ToolError

MAX_PROBLEMS = 10


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # a title repeats the name, at a cost in tokens


class Shape:
    """A Python type, as a schema and as a check."""

    def __init__(self, kind: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(kind)

    @cached_property
    def schema(self) -> dict[str, Any]:
        schema = self._adapter.json_schema(schema_generator=_Untitled)
        if reference := schema.pop("$ref", None):  # a recursive type; providers want an object here
            schema |= schema["$defs"][reference.rpartition("/")[2]]
        schema.pop("title", None)
        return schema

    def read(self, value: Any) -> Any:
        """The JSON value as an instance of the type, or a `ToolError` that says what is wrong."""
        try:
            return self._adapter.validate_json(to_json(value))
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, problem['loc'])) or 'arguments'}: {problem['msg']}"
                for problem in error.errors()[:MAX_PROBLEMS]
            ]
            raise ToolError("Invalid arguments. " + "; ".join(problems)) from None


class Docs(NamedTuple):
    description: str
    parameters: dict[str, str]


class Signature:
    """A function's parameters, as a tool's."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        target = function.func if isinstance(function, partial) else function
        target = target if inspect.isroutine(target) else type(target).__call__
        self._docs = _docs(inspect.getdoc(target) or "")
        self.description = self._docs.description
        self.context: str | None = None
        try:
            self._hints = get_type_hints(target, include_extras=True)
            bound = function.keywords if isinstance(function, partial) else {}
            parameters = inspect.signature(function).parameters.values()
            self.shape = Shape(self._arguments([p for p in parameters if p.name not in bound]))
            self.schema = self.shape.schema
        except (NameError, PydanticUserError, InvalidInput) as error:
            raise InvalidInput(f"The tool {name!r} cannot be given a schema: {error}") from error

    @cached_property
    def returns(self) -> Shape | None:
        """The shape of what the function returns, if it says so in a way that can be checked."""
        try:
            return Shape(self._hints.get("return", Any))
        except PydanticUserError:
            return None

    def _arguments(self, parameters: list[inspect.Parameter]) -> Any:
        fields: dict[str, Any] = {}
        for parameter in parameters:
            name, default = parameter.name, parameter.default
            kind = self._hints.get(name, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise InvalidInput(f"its parameter {name!r} cannot be passed by name.")
            if _is_context(kind):
                self.context = name
                continue
            if name in self._docs.parameters:
                kind = Annotated[kind, Field(description=self._docs.parameters[name])]
            if isinstance(default, FieldInfo):
                kind = Annotated[kind, default]
            elif default is not parameter.empty:
                kind = NotRequired[Annotated[kind, Field(default=default)]]
            fields[name] = kind
        return with_config(extra="forbid")(TypedDict("Arguments", fields))  # type: ignore[operator]


def _is_context(kind: Any) -> bool:
    if get_origin(kind) not in (list, dict, set, tuple) and type(None) in get_args(kind):
        kind = kind if get_origin(kind) is Context else get_args(kind)[0]
    return (get_origin(kind) or kind) is Context


def _docs(docstring: str) -> Docs:
    if "\n" not in docstring:
        return Docs(docstring, {})
    import docstring_parser  # slow to import, and most tools have one line

    parsed = docstring_parser.parse(docstring)
    described = {p.arg_name: p.description for p in parsed.params if p.description}
    return Docs((parsed.description or "").strip(), described)
