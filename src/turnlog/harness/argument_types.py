"""What a tool's arguments can be, read from its annotations or from its JSON Schema."""

from collections import abc
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

from turnlog import Tool

MAX_DEPTH = 16  # a type may refer to itself

_COLLECTIONS = (list, set, frozenset, tuple, abc.Sequence, abc.Set, abc.Collection)
_JSON_TYPES = {
    "string": str, "integer": int, "number": float, "boolean": bool, "null": NoneType,
    "object": dict,
}  # fmt: skip


def argument_types(tool: Tool) -> Mapping[str, Any] | None:
    """Each argument's type, or `None` if the tool's schema names no arguments."""
    if tool.annotations is not None:
        return tool.annotations
    schema = tool.spec.parameters
    if not isinstance(properties := schema.get("properties"), dict):
        return None
    return {name: _Declared(part, schema) for name, part in properties.items()}


def alternatives(kind: Any, depth: int = MAX_DEPTH) -> Iterator[object]:
    """The classes, and the single values, that a value of this type or an item of it can be.

    Where that cannot be told, the class is `object`.
    """
    origin, inner = get_origin(kind), list(get_args(kind))
    if not depth:
        return
    if isinstance(kind, _Declared):
        inner = kind.alternatives()
    elif origin is Annotated:
        inner = inner[:1]
    elif origin is Literal:
        yield from inner
        return
    elif alias := getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None):
        inner = [alias]
    elif (origin or kind) in _COLLECTIONS:
        inner = [each for each in inner if each is not ...] or [object]
    elif origin not in (Union, UnionType):
        kind = origin or kind
        is_class = isinstance(kind, type) and kind is not Any
        yield from kind if is_class and issubclass(kind, Enum) else [kind if is_class else object]
        return
    for each in inner:
        yield from alternatives(each, depth - 1)


def is_text(kind: type) -> bool:
    """Whether a rule's patterns are matched against values of this class."""
    is_address = hasattr(kind, "scheme") or kind.__name__ == "EmailStr"
    return is_address or issubclass(kind, str | PurePath | UUID)


class _Declared:
    """A part of a JSON Schema, as a type."""

    def __init__(self, part: object, schema: dict[str, Any]) -> None:
        self._part, self._schema = part if isinstance(part, dict) else {}, schema

    def alternatives(self) -> list[Any]:
        part, schema = self._part, self._schema
        if values := [part["const"]] if "const" in part else part.get("enum"):
            return [Literal[tuple(values)]]
        if isinstance(reference := part.get("$ref"), str):
            target: Any = schema
            for name in reference.split("/")[1:]:
                target = target.get(name) if isinstance(target, dict) else None
            return [_Declared(target, schema)]
        if names := part.get("type"):
            items = _Declared(part.get("items"), schema)
            names = names if isinstance(names, list) else [names]
            return [items if n == "array" else _JSON_TYPES.get(str(n), object) for n in names]
        choices = part.get("anyOf") or part.get("oneOf") or part.get("allOf")
        return [_Declared(each, schema) for each in choices] if choices else [object]
