"""`MCPConfig`: the servers of a config file, as one toolset."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack, cast

import httpx2
import msgspec

from turnlog.errors import InvalidInput
from turnlog.tools.context import Context
from turnlog.tools.mcp.config_file import ServerEntry, entry_of, read_servers
from turnlog.tools.mcp.server import MCPServer, ServerOptions
from turnlog.tools.mcp.variables import expanded
from turnlog.tools.tool import Tool, Toolset


class EntryOptions(ServerOptions, total=False):
    """The options of one server in a file, which may also say how to sign in to it."""

    auth: httpx2.Auth


class MCPConfig(Toolset):
    """The tools of every server in a file. The file is read when a run first needs them.

    Args:
        path: A JSON file, as Claude, VS Code, Cursor and other clients keep their servers in.
        options: The options of single servers, by their names in the file.
        **defaults: Options for all of the servers.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: Mapping[str, EntryOptions] | None = None,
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
        entries = read_servers(self.path)
        for name in self._options.keys() - entries.keys():
            raise InvalidInput(f"{self.path} has no server {name!r}. It has {list(entries)}.")
        servers = {}
        for name, fields in entries.items():
            try:
                entry = entry_of(fields)
                if entry.enabled and not entry.disabled:
                    options = cast(EntryOptions, self._defaults) | self._options.get(name, {})
                    servers[name] = _server(name, entry, options, self.path)
            except (InvalidInput, msgspec.ValidationError) as error:
                raise InvalidInput(f"{self.path}, server {name!r}: {error}") from None
        return servers

    @property
    def prefixes(self) -> Sequence[str]:
        """What begins the names of each server's tools."""
        return [prefix for server in self.servers.values() for prefix in server.prefixes]

    async def tools(self, ctx: Context[Any] | None = None) -> Sequence[Tool]:
        """List the tools of all the servers, which connect at the same time.

        Args:
            ctx: The run's context.

        Returns:
            The tools.

        Raises:
            MCPUnavailable: A server's tools have never been listed, and cannot be now.
        """
        lists = await asyncio.gather(*(server.tools(ctx) for server in self.servers.values()))
        return [tool for tools in lists for tool in tools]

    async def instructions(self, ctx: Context[Any] | None = None) -> str:
        """Collect what the servers say of how to use their tools.

        Args:
            ctx: The run's context.

        Returns:
            Text for the system prompt.
        """
        texts = [await server.instructions(ctx) for server in self.servers.values()]
        return "\n\n".join(filter(None, texts))

    async def aclose(self) -> None:
        """Disconnect from every server."""
        if "servers" in vars(self):
            await asyncio.gather(*(server.aclose() for server in self.servers.values()))


def _server(name: str, entry: ServerEntry, options: EntryOptions, file: Path) -> MCPServer:
    # The file's choice of tools and the caller's both hold.
    exclude, only = options.get("exclude", ()), options.get("only", entry.only)
    options["exclude"] = [*entry.exclude, *([exclude] if isinstance(exclude, str) else exclude)]
    if only is not None and entry.only is not None:
        names = [only] if isinstance(only, str) else only
        options["only"] = names
        options["exclude"] = [*options["exclude"], *set(names).difference(entry.only)]
    text = partial(expanded, file=file)
    url = text(entry.url or "").strip()
    ends_in_sse = url.partition("?")[0].rstrip("/").endswith("/sse")
    return MCPServer(
        name,
        command=text(entry.command or "").strip(),
        args=[text(arg) for arg in entry.args],
        env={key: text(value) for key, value in entry.env.items()},
        cwd=text(entry.cwd) if entry.cwd else None,
        url=url,
        headers={key: text(value) for key, value in entry.headers.items()},
        sse=entry.type == "sse" or (entry.type in ("", "remote") and ends_in_sse),
        **options,
    )
