"""`MCPConfig`: the servers of an `mcpServers` JSON file, in the spellings of the usual clients."""

import asyncio
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import msgspec

from turnlog.errors import InvalidInput
from turnlog.tools.context import Context
from turnlog.tools.mcp.server import MCPServer, ServerOptions
from turnlog.tools.tool import Tool, Toolset

Scalar = str | int | float | bool

_SYNONYMS = {
    "servers": "mcpservers",
    "serverurl": "url",
    "httpurl": "url",
    "transport": "type",
    "transporttype": "type",
    "includetools": "only",
    "excludetools": "exclude",
    "disabledtools": "exclude",
}
_TYPES = ("", "stdio", "http", "streamablehttp", "sse")
_IN_PYTHON = "is not read from the file. Give it to MCPConfig"
_REFUSED = {  # to pass over one of these would quietly do something else than was meant
    "approval": _IN_PYTHON,
    "terminal": _IN_PYTHON,
    "idempotent": _IN_PYTHON,
    "envfile": 'is not supported. Put the variables in "env", as "${NAME}"',
}
_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")


class _Entry(msgspec.Struct):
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


class MCPConfig(Toolset):
    """The tools of every server in a file. The file is read when a run first needs them.

    Args:
        options: The options of single servers, by their names in the file.

    The remaining keywords are options for all of the servers.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: Mapping[str, ServerOptions] | None = None,
        /,
        **defaults: Unpack[ServerOptions],
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self._options, self._defaults = options or {}, defaults

    def __repr__(self) -> str:
        return f"MCPConfig({str(self.path)!r})"

    @cached_property
    def servers(self) -> dict[str, MCPServer]:
        """The servers that are not disabled, by name."""
        entries = _read(self.path)
        for name in self._options.keys() - entries.keys():
            raise InvalidInput(f"{self.path} has no server {name!r}. It has {list(entries)}.")
        servers = {}
        for name, fields in entries.items():
            try:
                entry = _entry(fields)
                if entry.enabled and not entry.disabled:
                    options = self._defaults | self._options.get(name, {})
                    servers[name] = _server(name, entry, options)
            except (InvalidInput, msgspec.ValidationError) as error:
                raise InvalidInput(f"{self.path}, server {name!r}: {error}") from None
        return servers

    async def tools(self, ctx: Context[Any] | None = None) -> Sequence[Tool]:
        """The tools of all the servers, which connect at the same time."""
        lists = await asyncio.gather(*(server.tools(ctx) for server in self.servers.values()))
        return [tool for tools in lists for tool in tools]

    async def aclose(self) -> None:
        """Disconnect from every server."""
        if "servers" in vars(self):
            await asyncio.gather(*(server.aclose() for server in self.servers.values()))


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_unique)
        servers = _fields(document).get("mcpservers")
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"{path} is not JSON in Unicode, without comments or trailing commas: {error}."
        ) from None
    if not isinstance(servers, dict):
        raise InvalidInput(f'{path} has no "mcpServers" object that gives the servers by name.')
    return servers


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


def _entry(value: object) -> _Entry:
    fields = _fields(value)
    for name in fields.keys() & _REFUSED.keys():
        raise InvalidInput(f"{name!r} {_REFUSED[name]}.")
    return msgspec.convert(fields, _Entry, strict=False)


def _server(name: str, entry: _Entry, options: ServerOptions) -> MCPServer:
    if (kind := _plain(entry.type)) not in _TYPES:
        raise InvalidInput(f'"type" is "stdio", "http" or "sse", not {entry.type!r}.')
    # The file's choice of tools and the caller's both hold.
    exclude, only = options.get("exclude", ()), options.get("only", entry.only)
    options["exclude"] = [*entry.exclude, *([exclude] if isinstance(exclude, str) else exclude)]
    if only is not None and entry.only is not None:
        names = [only] if isinstance(only, str) else only
        options["only"] = names
        options["exclude"] = [*options["exclude"], *set(names).difference(entry.only)]
    return MCPServer(
        name,
        command=entry.command and _expanded(entry.command).strip(),
        args=[_expanded(arg) for arg in entry.args],
        env={key: _expanded(value) for key, value in entry.env.items()},
        cwd=_expanded(entry.cwd) if entry.cwd else None,
        url=entry.url and _expanded(entry.url).strip(),
        headers={key: _expanded(value) for key, value in entry.headers.items()},
        sse=kind == "sse",
        **options,
    )


def _expanded(value: Scalar) -> str:
    """A value as text, with the environment's variables put in."""

    def lookup(match: re.Match[str]) -> str:
        name, default = match.groups()
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise InvalidInput(f"It needs the environment variable {name}, which is not set.")
        return os.environ[name]

    return _VARIABLE.sub(lookup, value) if isinstance(value, str) else json.dumps(value)
