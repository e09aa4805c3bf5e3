"""The servers in an MCP config file, whichever client it was written for."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from turnlog.errors import InvalidInput

Scalar = str | int | float | bool

_SYNONYMS = {
    "servers": "mcpservers",
    "contextservers": "mcpservers",
    "serverurl": "url",
    "transporttype": "type",
    "environment": "env",
    "includetools": "only",
    "enabledtools": "only",
    "excludetools": "exclude",
    "disabledtools": "exclude",
}
_TYPES = ("", "stdio", "local", "http", "streamablehttp", "remote", "sse")
_IN_PYTHON = "is not read from the file. Give it to MCPConfig"
_REFUSED = {  # to pass over one of these would quietly do something else than was meant
    "approval": _IN_PYTHON,
    "terminal": _IN_PYTHON,
    "idempotent": _IN_PYTHON,
    "envfile": 'is not supported. Put the variables in "env", as "${NAME}"',
    "headershelper": 'is not supported. Put the values in "headers", as "${NAME}"',
}
_STRING = r'("(?:\\.|[^"\\])*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])", re.DOTALL)


class ServerEntry(msgspec.Struct):
    """One server of a file. Its values may still hold variables."""

    type: str = ""
    command: str | None = None
    args: list[Scalar] = []
    env: dict[str, Scalar] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, Scalar] = {}
    only: list[str] | None = None
    exclude: list[str] = []
    disabled: bool = False
    enabled: bool = True


def read_servers(path: Path) -> dict[str, Any]:
    """The JSON value of each server in a file, by its name."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        for noise in _COMMENT, _TRAILING_COMMA:  # blanked, so that an error has the right place
            text = noise.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
        return _servers(json.loads(text, object_pairs_hook=_unique))
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not JSON in Unicode: {error}.") from None


def entry_of(value: object) -> ServerEntry:
    """A server's JSON value in the one spelling. A disabled server's other fields are not read."""
    fields = _fields(value)
    if fields.get("disabled") is True or fields.get("enabled") is False:
        return ServerEntry(disabled=True)
    for name in fields.keys() & _REFUSED.keys():
        raise InvalidInput(f"{name!r} {_REFUSED[name]}.")
    match transport := fields.pop("transport", None):
        case dict():
            fields = _unique([*fields.items(), *_fields(transport).items()])
        case str():
            fields = _unique([*fields.items(), ("type", transport)])
    match fields:
        case {"command": [program, *args]}:  # OpenCode
            more = msgspec.convert(fields.get("args", []), list)
            fields |= {"command": program, "args": args + more}
        case {"command": {"path": program, **rest}}:  # Zed
            fields |= _fields(rest) | {"command": program}
    if "httpurl" in fields:  # Gemini CLI, in which `url` alone means SSE
        fields = {"type": "http"} | _unique([*fields.items(), ("url", fields["httpurl"])])
    match fields.get("tools"):  # Copilot
        case [*names] if all(isinstance(name, str) for name in names) and "*" not in names:
            fields = _unique([*fields.items(), ("only", names)])
    entry = msgspec.convert(fields, ServerEntry, strict=False)
    if _plain(entry.type) not in _TYPES:
        raise InvalidInput(f'"type" is "stdio", "http" or "sse", not {entry.type!r}.')
    return msgspec.structs.replace(entry, type=_plain(entry.type))


def _servers(document: Any) -> dict[str, Any]:
    fields = _fields(document)
    settings = fields["mcp"] if isinstance(fields.get("mcp"), dict) else {}
    servers = fields.get("mcpservers")
    if servers is None or _is_server(servers):
        if settings and not _is_server(settings):
            return _servers(settings)
        # A plug-in's file lists them at the top, perhaps beside a "$schema".
        servers = {name: value for name, value in document.items() if isinstance(value, dict)}
        if not any(map(_is_server, servers.values())):
            servers = None
    if not isinstance(servers, dict):
        raise InvalidInput('It has no "mcpServers" object that gives the servers by name.')
    allowed, excluded = settings.get("allowed"), settings.get("excluded")  # Gemini CLI
    off = [name for name in servers if isinstance(allowed, list) and name not in allowed]
    off += [name for name in servers if isinstance(excluded, list) and name in excluded]
    return servers | {name: {"disabled": True} for name in off}


def _is_server(value: object) -> bool:
    fields = _fields(value) if isinstance(value, dict) else {}
    names = "command", "url", "httpurl"
    return any(isinstance(fields.get(name), str | list) for name in names)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise InvalidInput(f"{key!r} is given twice. Remove one.")
    return found


def _fields(value: object) -> dict[str, Any]:
    """An object's fields under their one spelling, without those that are null."""
    if not isinstance(value, dict):
        raise InvalidInput(f"Expected a JSON object, not {type(value).__name__}.")
    pairs = [(_plain(key), item) for key, item in value.items() if item is not None]
    return _unique([(_SYNONYMS.get(key, key), item) for key, item in pairs])


def _plain(word: str) -> str:
    return re.sub(r"[-_\s]", "", word).lower()
