"""Parameters that are plain text, numbers and flags, as most are, and so need no pydantic."""

import inspect
import math
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

REQUIRED = inspect.Parameter.empty

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


class Parameter(NamedTuple):
    """One that the model gives. `kind` is its type."""

    name: str
    kind: Any
    description: str
    default: Any


class PlainParameters:
    """Their schema, and the arguments that need no converting. All else is left to pydantic."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self._expected = [(each.name, _types(each), each.default) for each in parameters]
        self._names = {each.name for each in parameters}

    @property
    def schema(self) -> dict[str, Any]:
        """What pydantic would write, since an approval holds only while the schema is the same."""
        properties = {each.name: _schema(each) for each in self._parameters}
        schema = {"additionalProperties": False, "properties": properties}
        if required := [each.name for each in self._parameters if each.default is REQUIRED]:
            schema["required"] = required
        return schema | {"type": "object"}

    def read(self, args: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments with their defaults, if each already has its parameter's very type."""
        values = {}
        for name, types, default in self._expected:
            values[name] = value = args.get(name, default)
            if type(value) not in types or (type(value) is float and not math.isfinite(value)):
                return None
        return values if args.keys() <= self._names else None


def is_plain(parameter: Parameter) -> bool:
    """Whether its type is a scalar or an optional one, and any default is of that type."""
    first, *others = types = _types(parameter)
    is_scalar = any(first is each for each in _JSON_TYPES) and others in ([], [NoneType])
    return is_scalar and (parameter.default is REQUIRED or type(parameter.default) in types)


def _types(parameter: Parameter) -> tuple[Any, ...]:
    kind = parameter.kind
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _schema(parameter: Parameter) -> dict[str, Any]:
    choices = [{"type": _JSON_TYPES[each]} for each in _types(parameter)]
    schema: dict[str, Any] = choices[0] if len(choices) == 1 else {"anyOf": choices}
    if parameter.default is not REQUIRED:
        schema["default"] = parameter.default
    if parameter.description:
        schema["description"] = parameter.description
    return dict(sorted(schema.items()))
