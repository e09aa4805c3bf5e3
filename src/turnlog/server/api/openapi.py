"""From the operations' annotations and docstrings to an OpenAPI 3.1 document."""

import inspect
from collections.abc import Sequence
from types import NoneType
from typing import Any

import msgspec

import turnlog
from turnlog.server.api.operation import CSV, Operation
from turnlog.server.errors import Failure
from turnlog.server.sse import Frames

Schemas = dict[Any, dict[str, Any]]


def _parameter(place: str, name: str, description: str) -> dict[str, Any]:
    described = {"name": name, "in": place, "description": description}
    return {**described, "required": place == "path", "schema": {"type": "string"}}


_USER = _parameter("query", "user", "Whose sessions. Only an operator may name another user.")
_SESSION = [
    _parameter("path", "session", "Any Unicode text, percent-encoded; a slash too."),
    _parameter("query", "session", "Overrides the path, which cannot hold '', '.' or '..'."),
]


def describe(operations: Sequence[Operation]) -> dict[str, Any]:
    """The document."""
    used = [op.types.get(part) for op in operations for part in ("body", "return")]
    used += [op.sends for op in operations]
    types = [
        Failure,
        *(each for each in used if each not in (None, NoneType, Frames, CSV)),
    ]
    references, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas: Schemas = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for op in operations:
        paths.setdefault(op.path, {})[op.method.lower()] = _operation(op, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "turnlog session API", "version": turnlog.__version__},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(op: Operation, schemas: Schemas) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(op.handler) or "").partition("\n\n")
    success: dict[str, Any] = {"description": "Success."}
    if op.types["return"] == Frames:
        success["content"] = {"text/event-stream": {"schema": schemas[op.sends]}}
    elif op.types["return"] is CSV:
        success["content"] = {"text/csv": {"schema": {"type": "string"}}}
    elif op.types["return"] is not NoneType:
        success |= _json(schemas[op.types["return"]])
    described = {
        "operationId": op.handler.__name__,
        "summary": summary,
        "description": description,
        "parameters": _parameters(op),
        "responses": {
            str(op.status): success,
            "default": {"description": "A refusal.", **_json(schemas[Failure])},
        },
    }
    if body := op.types.get("body"):
        required = any(field.required for field in msgspec.structs.fields(body))
        described["requestBody"] = {"required": required, **_json(schemas[body])}
    return described


def _parameters(op: Operation) -> list[dict[str, Any]]:
    found = [_USER, *_SESSION] if "{session}" in op.path else [_USER]
    if query := op.types.get("query"):
        shape = msgspec.json.schema_components([query])[1][query.__name__]
        found += [
            {"name": name, "in": "query", "schema": each, "required": name in shape["required"]}
            for name, each in shape["properties"].items()
            if name != _USER["name"]
        ]
    return [*found, _parameter("header", *op.header)] if op.header else found


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
