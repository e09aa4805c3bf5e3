"""From annotations and docstrings to JSON Schema, and from a model's JSON back to arguments."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, NotRequired, Union, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from turnlog.errors import InvalidInput
from turnlog.session.text import to_json
from turnlog.tools.arguments import decoded
from turnlog.tools.context import Context
from turnlog.tools.descriptions import annotated, docstring_of, fields_of, joined
from turnlog.tools.signals import ToolError

MAX_PROBLEMS = 10


class _ForModels(GenerateJsonSchema):
    """Schemas without titles, and with the descriptions of fields that pydantic passes over."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # a title repeats the name, at a cost in tokens

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _with_fields(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _with_fields(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _with_fields(super().typed_dict_schema(schema), schema.get("cls"))


def _with_fields(schema: dict[str, Any], cls: type | None) -> dict[str, Any]:
    if cls is None or cls.__module__ == __name__:  # a tool's own parameters have theirs
        return schema
    fields = getattr(cls, "model_fields", {})
    for name, text in fields_of(cls).items():
        alias = fields[name].alias if name in fields else None
        if text and (field := schema.get("properties", {}).get(alias or name)) is not None:
            field.setdefault("description", text)
    return schema


@contextmanager
def _described() -> Iterator[None]:
    try:
        yield
    except PydanticUserError as error:
        raise InvalidInput(error.message) from error


class Shape:
    """A Python type, as a schema and as a check."""

    def __init__(self, kind: Any) -> None:
        with _described():
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)

    @cached_property
    def schema(self) -> dict[str, Any]:
        with _described():
            schema = self._adapter.json_schema(schema_generator=_ForModels)
        if reference := schema.pop("$ref", None):  # a recursive type; providers want an object here
            schema |= schema["$defs"][reference.rpartition("/")[2]]
        schema.pop("title", None)
        return schema

    def read(self, value: Any) -> Any:
        """The JSON value as an instance of the type, or a `ToolError` that says what is wrong."""
        try:
            return self._adapter.validate_json(to_json(value))
        except ValidationError as error:
            if (unquoted := self._unquoted(value)) != value:
                return self.read(unquoted)
            problems = [
                f"{'.'.join(map(str, problem['loc'])) or 'arguments'}: {problem['msg']}"
                for problem in error.errors()[:MAX_PROBLEMS]
            ]
            raise ToolError("Invalid arguments. " + "; ".join(problems)) from None

    def _unquoted(self, value: Any) -> Any:
        try:
            return decoded(value, self.schema)
        except InvalidInput:  # a return type may be checked, and yet have no schema
            return value


class Signature:
    """A function's parameters, as a tool's. `scope` has local names for string annotations."""

    def __init__(self, function: Callable[..., Any], name: str, scope: dict[str, Any]) -> None:
        self._names = _globals(function), scope
        self.context: str | None = None
        self.annotations: dict[str, Any] = {}
        try:
            self._signature = inspect.signature(function)
            # The parameters that a partial has bound by position are gone from its signature.
            written = inspect.signature(function.func) if isinstance(function, partial) else None
            self._docs = docstring_of(function, (written or self._signature).parameters)
            self.description = self._docs.description
            bound = function.keywords if isinstance(function, partial) else {}
            parameters = self._signature.parameters.values()
            self.shape = Shape(self._arguments([p for p in parameters if p.name not in bound]))
            self.schema = self.shape.schema
        except (NameError, InvalidInput) as error:
            raise InvalidInput(f"The tool {name!r} cannot be given a schema: {error}") from error

    @cached_property
    def returns(self) -> Shape | None:
        """The shape of what the function returns, if it says so in a way that can be checked."""
        try:
            return Shape(self._type(self._signature.return_annotation))
        except (NameError, InvalidInput):
            return None

    def _type(self, annotation: Any) -> Any:
        if annotation is inspect.Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return get_type_hints(holder, *self._names, include_extras=True)["it"]

    def _arguments(self, parameters: list[inspect.Parameter]) -> Any:
        fields: dict[str, Any] = {}
        for parameter in parameters:
            name, default = parameter.name, parameter.default
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise InvalidInput(f"its parameter {name!r} cannot be passed by name.")
            if self._is_context(parameter):
                self.context = name
                continue
            kind = self.annotations[name] = self._type(parameter.annotation)
            if isinstance(default, FieldInfo):
                kind = Annotated[kind, default]
            if description := joined([self._docs.parameters.get(name), *annotated(kind)]):
                kind = Annotated[kind, Field(description=description)]
            if default is not parameter.empty and not isinstance(default, FieldInfo):
                kind = NotRequired[Annotated[kind, Field(default=default)]]
            fields[name] = kind
        return with_config(extra="forbid")(TypedDict("Arguments", fields))  # type: ignore[operator]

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
