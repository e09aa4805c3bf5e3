"""`MCPServer`: a server's tools, under stable names and with the user's options."""

import difflib
import os
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

import httpx2
import mcp
import mcp_types
from mcp.client.oauth import BrowserAuth
from typing_extensions import TypedDict

from turnlog.errors import InvalidInput
from turnlog.session.text import valid_text
from turnlog.tools.context import Context
from turnlog.tools.mcp import resources
from turnlog.tools.mcp.address import Address, Command, Url, redacted
from turnlog.tools.mcp.checking import CheckedTool
from turnlog.tools.mcp.connection import Connection, Listing
from turnlog.tools.mcp.content import error_text, output_of
from turnlog.tools.mcp.elicitation import Answers, Asked, Form, Outcome, converse
from turnlog.tools.mcp.failures import MCPUnavailable
from turnlog.tools.mcp.link import InputRequired
from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Options, Tool, Toolset

_FLAGS = ("approval", "terminal", "idempotent")

CONNECT_SECONDS = 60.0
SIGN_IN_SECONDS = 300.0  # how long the SDK waits for a person at the browser

Send = Callable[..., Awaitable[Outcome]]  # of the context, the arguments and the client


class ServerOptions(TypedDict, total=False):
    """How a server's tools are offered. Tools are named as their server names them.

    Attributes:
        approval: The tools that wait for approval: their names, `True` for all, or a function of
            the context and the arguments.
        terminal: The tools whose success ends the turn.
        idempotent: The tools that may be sent again when their outcome is unknown.
        only: Offer no tools but these.
        exclude: Do not offer these.
        resources: Offer the tools `list_resources` and `read_resource`, if the server has any.
        instructions: Add the server's own instructions to the prompt. By default `True`.
        options: Any keywords of `@tool`, for single tools. They win over the rest.
        prefix: Begins each tool's name. By default the server's name and two underscores.
        timeout: Seconds after which a call is settled `unknown`. By default 600.
        connect_timeout: Seconds for connecting, and for listing the tools. By default 60, and 360
            if a person may have to sign in with a browser.
    """

    approval: bool | Collection[str] | Callable[[Context[Any], dict[str, Any]], Any]
    terminal: bool | Collection[str]
    idempotent: bool | Collection[str]
    only: Collection[str]
    exclude: Collection[str]
    resources: bool
    instructions: bool
    options: Mapping[str, Options]
    prefix: str
    timeout: float | None
    connect_timeout: float


class MCPServer(Toolset):
    """The tools of an MCP server. It connects when a run first needs them.

    Args:
        name: Names the server in errors, and begins the names of its tools.
        command: The program of a stdio server.
        args: That program's arguments.
        env: Its environment variables. It gets only a few basic ones of this process's.
        cwd: Its working directory.
        url: The address of an HTTP server.
        headers: Sent with each request, such as `Authorization`.
        auth: One of the MCP SDK's OAuth providers.
        sse: The HTTP server speaks the older SSE transport, not streamable HTTP.
        **options: `approval`, `idempotent` and the others that `ServerOptions` describes.

    Raises:
        InvalidInput: It has both a command and a URL, or neither.

    Examples:
        ```python
        shop = MCPServer("shop", url="https://shop.example.com/mcp", approval=["refund"])
        agent = Agent("openai:gpt-6-luna", tools=[shop])
        ```
    """

    def __init__(
        self,
        name: str,
        *,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        sse: bool = False,
        **options: Unpack[ServerOptions],
    ) -> None:
        self._address: Address
        if command and not (url or headers or auth or sse):
            folder = None if cwd is None else os.path.expanduser(cwd)
            self._address = Command(os.path.expanduser(command), args, dict(env or {}), folder)
        elif url and not (command or args or env or cwd):
            self._address = Url(url, dict(headers or {}), auth, sse)
        else:
            raise InvalidInput(
                "An MCP server takes either a command (with args, env and cwd) or a url (with "
                "headers and auth)."
            )
        self.name = name
        self._options = _checked(options)
        patience = CONNECT_SECONDS + (SIGN_IN_SECONDS if isinstance(auth, BrowserAuth) else 0)
        self._connection = Connection(name, self._address, options.get("connect_timeout", patience))
        self._prefix = options.get("prefix", f"{name}__")
        self._offer: tuple[Listing | None, tuple[Tool, ...]] = (None, ())
        self._made: dict[str, tuple[mcp_types.Tool, Tool]] = {}
        weakref.finalize(self, self._connection.drop).atexit = False

    def __repr__(self) -> str:
        return f"MCPServer({self.name!r})"

    @property
    def prefixes(self) -> Sequence[str]:
        """What begins the name of each of its tools."""
        return [self._prefix]

    async def tools(self, ctx: Context[Any] | None = None) -> Sequence[Tool]:
        """List the server's tools.

        Args:
            ctx: The run's context.

        Returns:
            The tools as they are now, or as they last were if the server is down.

        Raises:
            MCPUnavailable: They have never been listed, and cannot be now.
        """
        listing = await self._connection.listing()
        if listing is not self._offer[0]:
            listed = {each.name: each for each in listing.tools}
            if self._options.get("resources") and listing.has_resources:
                listed = {each.name: each for each in (resources.LIST, resources.READ)} | listed
            self._check_names(list(listed))
            offered = filter(self._offers, listed.values())
            self._made = made = {each.name: (each, self._tool(each)) for each in offered}
            self._offer = listing, tuple(tool for _, tool in made.values())
        return self._offer[1]

    async def instructions(self, ctx: Context[Any] | None = None) -> str:
        """Read what the server says of how to use its tools.

        Args:
            ctx: The run's context.

        Returns:
            Text for the system prompt, under a line that names the server as its source.

        Raises:
            MCPUnavailable: The tools have never been listed.
        """
        if not (self._options.get("instructions", True) and await self.tools(ctx)):
            return ""
        if not (text := valid_text((await self._connection.listing()).instructions).strip()):
            return ""
        names = f", whose names here begin with {self._prefix}" if self._prefix else ""
        return f"The MCP server {self.name!r} says this of its tools{names}:\n{text}"

    async def aclose(self) -> None:
        """Disconnect, and end a stdio server's process. The next run connects again."""
        await self._connection.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _check_names(self, known: list[str]) -> None:
        for option, names in self._options.items():
            named = isinstance(names, frozenset | dict)
            for name in sorted(set(names).difference(known), key=str) if named else ():
                alike = difflib.get_close_matches(str(name), known, 10, 0)
                raise MCPUnavailable(
                    f"{option}= names {name!r}, but the MCP server {self.name!r} has no such tool. "
                    f"Its closest names: {', '.join(alike) or 'none'}."
                )

    def _offers(self, listed: mcp_types.Tool) -> bool:
        name, get = listed.name, self._options.get
        chosen = name in get("only", [name]) or _reads_resources(listed)
        return chosen and name not in get("exclude", ()) and _is_for_models(listed)

    def _tool(self, listed: mcp_types.Tool) -> Tool:
        """Nothing here reads the server's annotations: a hint grants nothing."""
        name, get = listed.name, self._options.get
        if name in self._made and self._made[name][0] == listed:
            return self._made[name][1]
        options: dict[str, Any] = {
            "name": self._prefix + name,
            "description": listed.description or listed.title,
            "timeout": get("timeout", 600.0),
        }
        for flag in _FLAGS:
            chosen = get(flag, False)
            options[flag] = name in chosen if isinstance(chosen, frozenset) else chosen
        send: Send = partial(_call_tool, name)
        if _reads_resources(listed):
            send = resources.REQUESTS[name]
            options |= {"idempotent": True, "terminal": False}
        options |= get("options", {}).get(name, {})
        how = options["idempotent"], options["terminal"]
        body = partial(_call, self.name, self._connection, self._address, send, *how)
        return CheckedTool(body, schema=listed.input_schema, **options)


async def _call(
    server: str,
    connection: Connection,
    address: Address,
    send: Send,
    idempotent: bool,
    terminal: bool,
    ctx: Context[Any],
    args: dict[str, Any],
) -> Any:
    async def request(asked: Asked | None, answers: Answers) -> Outcome:
        if asked and asked.open_request:
            return await connection.answer(asked.open_request, *answers.values())
        more = {"input_responses": answers or None, "request_state": asked.state} if asked else {}
        return await connection.request(partial(send, ctx, args, **more), idempotent)

    result = await converse(ctx, server, request)
    if result.is_error:
        raise ToolError(redacted(error_text(result), address))
    return output_of(result, structured=terminal)


async def _call_tool(
    name: str, ctx: Context[Any], args: dict[str, Any], client: mcp.Client, **answers: Any
) -> Outcome:
    async def report(progress: float, total: float | None, message: str | None) -> None:
        ctx.progress(message or "", progress, total)

    try:
        return await client.call_tool(name, args, progress_callback=report, **answers)
    except InputRequired as required:
        requests = required.result.input_requests or {}
        forms = {key: Form.of(request.params) for key, request in requests.items()}
        return Asked(forms, required.result.request_state)


def _reads_resources(listed: mcp_types.Tool) -> bool:
    return listed is resources.LIST or listed is resources.READ


def _is_for_models(listed: mcp_types.Tool) -> bool:
    """A server keeps some tools for the buttons of its own app, such as one that confirms."""
    match listed.meta:
        case {"ui": {"visibility": list() | str() as audience}}:
            return "model" in audience
        case {"openai/visibility": "private"}:
            return False
    return True


def _checked(given: ServerOptions) -> dict[str, Any]:
    """The options with each choice of tools as a set. A misspelt keyword must not pass."""
    options: dict[str, Any] = dict(given)
    for name in options.keys() - ServerOptions.__optional_keys__:
        raise TypeError(f"Unexpected keyword argument {name!r}.")
    for name in options.keys() & {*_FLAGS, "only", "exclude"}:
        value = options[name]
        for_all = name in _FLAGS and isinstance(value, bool)
        if isinstance(value, Collection) and not isinstance(value, Mapping):
            options[name] = frozenset([value] if isinstance(value, str) else value)
        elif not (for_all or (name == "approval" and callable(value))):
            raise InvalidInput(f"{name}= takes a list of tool names, not {value!r:.80}.")
    options["options"] = dict(options.get("options", {}))
    for tool, keywords in options["options"].items():
        for name in keywords.keys() - Options.__optional_keys__:
            raise InvalidInput(f"The options of {tool!r} have {name!r}, which @tool does not take.")
    return options
