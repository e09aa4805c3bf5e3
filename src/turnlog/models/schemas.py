"""Tool names and schemas, fitted to what providers take.

Fitting only ever loosens a schema. Arguments are validated later, against the user's own types.
"""

import re
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

Schema = dict[str, Any]

MAX_INLINED_NODES = 5000

_DEFINITIONS = ("$defs", "definitions")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", *_DEFINITIONS}
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "not", *_COMBINATORS}
_SCHEMAS |= {"propertyNames", "contains", "if", "then", "else", "unevaluatedProperties"}


@lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """A tool's name if every provider takes it, or else a stand-in that is always the same."""
    # DashScope keeps "search" for itself.
    if _NAME.fullmatch(name) and name != "search":
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")
    readable = readable if readable[:1].isalpha() else f"tool_{readable}".rstrip("_")
    return f"{readable[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def fit(schema: Schema, *, narrow: bool = False) -> Schema:
    """The schema of a tool's arguments, with a plain object at its root.

    Args:
        narrow: Also avoid `const`, `oneOf`, and keywords beside a `$ref`, as Gemini wants. It
            reads references, so they are not inlined.
    """
    flat = _flatten(schema, schema, frozenset())
    return _fit(flat if narrow else _inlined(flat, schema), narrow)


def _inlined(flat: Schema, root: Schema) -> Schema:
    """Many hosts and models drop or misread `$ref`, so only a recursive one is left."""
    room, kept = MAX_INLINED_NODES, False

    def inline(node: Schema, path: frozenset[str]) -> Schema:
        nonlocal room, kept
        room -= 1
        ref = node.get("$ref")
        if isinstance(ref, str) and ref not in path and room > 0 and (found := _target(ref, root)):
            rest = {key: value for key, value in node.items() if key != "$ref"}
            return inline(found | rest, path | {ref})
        kept = kept or ref is not None
        node = {key: value for key, value in node.items() if key not in _DEFINITIONS}
        return _mapped(node, lambda child: inline(child, path))

    try:
        inlined = inline(flat, frozenset("#"))
    except RecursionError:
        return flat
    if room <= 0:  # definitions that use each other twice would double at every level
        return flat
    return inlined | {key: flat[key] for key in _DEFINITIONS if kept and key in flat}


def _mapped(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy of a schema, with `change` applied to each schema directly within it."""

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(apply, value))
        return change(value) if isinstance(value, dict) else value

    mapped = dict(node)
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            mapped[key] = {name: apply(item) for name, item in value.items()}
        elif key in _SCHEMAS:
            mapped[key] = apply(value)
    return mapped


def _flatten(node: Schema, root: Schema, seen: frozenset[str]) -> Schema:
    """Providers refuse a reference or a union at the root, so pool the branches' properties."""
    if isinstance(ref := node.get("$ref"), str) and ref not in seen:
        rest = {key: value for key, value in node.items() if key != "$ref"}
        return _flatten(_target(ref, root) | rest, root, seen | {ref})
    flat = {k: v for k, v in node.items() if k not in (*_COMBINATORS, "$ref", "not", "enum")}
    properties = dict(flat.get("properties") or {})
    required = list(flat.get("required") or [])
    for keyword in _COMBINATORS:
        branches = [_flatten(b, root, seen) for b in node.get(keyword, ()) if isinstance(b, dict)]
        for branch in branches:
            for name, value in branch["properties"].items():
                known = properties.setdefault(name, value)
                properties[name] = value if known == value else {"anyOf": [known, value]}
            required += [
                name
                for name in branch.get("required", ())
                if keyword == "allOf" or all(name in b.get("required", ()) for b in branches)
            ]
    flat |= {"type": "object", "properties": properties}
    return flat | {"required": list(dict.fromkeys(required))} if required else flat


def _target(ref: str, root: Schema) -> Schema:
    node: Any = root if ref == "#" or ref.startswith("#/") else None
    for step in ref.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def _fit(node: Schema, narrow: bool) -> Schema:
    plain = {key: value for key, value in node.items() if key not in ("$schema", "discriminator")}
    fitted = _mapped(plain, lambda child: _fit(child, narrow))
    if isinstance(fitted.get("items"), list):  # the older way to write a tuple
        fitted["prefixItems"] = fitted.pop("items")
    if fitted.get("type") == "array":  # OpenAI refuses an array without `items`
        members = fitted.get("prefixItems")
        fitted.setdefault("items", {"anyOf": members} if members and "maxItems" in node else {})
    return _narrowed(fitted) if narrow else fitted


def _narrowed(node: Schema) -> Schema:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    if len(node.get("allOf", ())) == 1:
        node.setdefault("anyOf", node.pop("allOf"))
    if "$ref" in node and len(node) > 1:
        node.setdefault("anyOf", [{"$ref": node.pop("$ref")}])
    return node
