"""Tool names and schemas, fitted to what providers take.

Fitting only ever loosens a schema. Arguments are validated later, against the user's own types.
"""

import re
import zlib
from functools import lru_cache
from typing import Any

Schema = dict[str, Any]

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "not", *_COMBINATORS}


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
        narrow: Also avoid `const`, `oneOf`, and keywords beside a `$ref`, as Gemini wants.
    """
    fitted: Schema = _fit(_flatten(schema, schema, frozenset()), narrow)
    return fitted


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
    node: Any = root
    for step in ref.split("/")[1:]:
        node = node.get(step) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def _fit(node: Any, narrow: bool) -> Any:
    if isinstance(node, list):
        return [_fit(item, narrow) for item in node]
    if not isinstance(node, dict):
        return node
    fitted: Schema = {}
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            fitted[key] = {name: _fit(item, narrow) for name, item in value.items()}
        elif key not in ("$schema", "discriminator"):
            fitted[key] = _fit(value, narrow) if key in _SCHEMAS else value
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
