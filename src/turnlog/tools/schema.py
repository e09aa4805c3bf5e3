"""From types to JSON Schema, and from a model's JSON back to values, with pydantic."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Annotated, Any, NotRequired

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from turnlog.errors import InvalidInput
from turnlog.session.text import to_json
from turnlog.tools.arguments import decoded
from turnlog.tools.descriptions import annotated, fields_of, joined
from turnlog.tools.plain import REQUIRED, Parameter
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


def shape_of(parameters: Iterable[Parameter]) -> Shape:
    """The shape of a call's arguments."""
    fields: dict[str, Any] = {}
    for name, kind, written, default in parameters:
        if isinstance(default, FieldInfo):
            kind = Annotated[kind, default]
        if description := joined([written, *annotated(kind)]):
            kind = Annotated[kind, Field(description=description)]
        if default is not REQUIRED and not isinstance(default, FieldInfo):
            kind = NotRequired[Annotated[kind, Field(default=default)]]
        fields[name] = kind
    return Shape(with_config(extra="forbid")(TypedDict("Arguments", fields)))  # type: ignore[operator]
