"""Arguments that a model wrote as JSON text, where their schema asks for the value itself."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

Schema = dict[str, Any]


def decoded(value: Any, schema: Schema) -> Any:
    """The value, with each string read as JSON wherever the schema allows no string.

    Some models quote a list or an object, and do so again when they are told of it. A string
    that is not JSON stays as it is, for validation to refuse.
    """
    try:
        return _Decoder(schema).decode(value, [schema])
    except RecursionError:  # a schema that is nothing but a reference to itself
        return value


class _Decoder:
    """Walks a value beside its schema. It must bear any schema, since a server may have sent it."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def decode(self, value: Any, schemas: list[Any]) -> Any:
        """`schemas` are all those that may apply to the value: one from each branch of a union."""
        if not schemas:
            return value
        if isinstance(value, str) and not any(map(self._allows_string, schemas)):
            with suppress(msgspec.DecodeError, UnicodeError):
                meant = msgspec.json.decode(value)
                if type(meant) is not bool or self._names_boolean(schemas):  # or it passes for 1
                    return self.decode(meant, schemas)
        if not isinstance(value, dict | list):
            return value
        parts = [part for schema in schemas for part in self._parts(schema)]
        if isinstance(value, dict):
            return {key: self.decode(item, _of_field(parts, key)) for key, item in value.items()}
        return [self.decode(item, _of_item(parts, index)) for index, item in enumerate(value)]

    def _names_boolean(self, schemas: list[Any]) -> bool:
        parts = (part for schema in schemas for part in self._parts(schema))
        return any("boolean" in (part.get("type"), *_listed(part, "type")) for part in parts)

    def _allows_string(self, schema: Any) -> bool:
        if not isinstance(schema, dict):
            return True
        kinds = schema.get("type", "string")
        choices = [schema["const"]] if "const" in schema else _listed(schema, "enum") or [""]
        unions = filter(None, (_listed(schema, "anyOf"), _listed(schema, "oneOf")))
        return (
            "string" in (kinds if isinstance(kinds, list) else [kinds])
            and any(isinstance(choice, str) for choice in choices)
            and all(map(self._allows_string, [self._target(schema), *_listed(schema, "allOf")]))
            and all(any(map(self._allows_string, union)) for union in unions)
        )

    def _parts(self, schema: Any) -> Iterator[Schema]:
        """A schema, and all that it refers to or combines."""
        if isinstance(schema, dict):
            yield schema
            yield from self._parts(self._target(schema))
            for keyword in "allOf", "anyOf", "oneOf":
                for branch in _listed(schema, keyword):
                    yield from self._parts(branch)

    def _target(self, schema: Schema) -> Any:
        """What a `$ref` within the schema points to."""
        start, *path = str(schema.get("$ref")).split("/")
        target = self._root if start == "#" else None
        for name in path:
            target = target.get(name) if isinstance(target, dict) else None
        return target


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def _of_field(parts: list[Schema], name: str) -> list[Any]:
    schemas = []
    for part in parts:
        if isinstance(fields := part.get("properties"), dict) and name in fields:
            schemas.append(fields[name])
        elif "patternProperties" in part:
            return []  # the patterns may be in another dialect, so any value may be right
        elif others := part.get("additionalProperties"):
            schemas.append(others)
    return schemas


def _of_item(parts: list[Schema], index: int) -> list[Any]:
    schemas = []
    for part in parts:
        if index < len(first := _listed(part, "prefixItems") or _listed(part, "items")):
            schemas.append(first[index])
        elif "items" in part:
            schemas.append(part["items"])
    return schemas
