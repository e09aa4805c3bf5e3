"""A connection that outlives its links, and knows whether a failed call can have run.

All connections live on one background loop. So a server has one child process, whichever loops,
threads and tasks use and close it.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeVar

import httpx2
import mcp
import mcp_types
from mcp.shared.exceptions import SessionNotFoundError

from turnlog.errors import TurnlogError
from turnlog.loops import background_loop
from turnlog.tools.context import Context
from turnlog.tools.mcp.address import Address, Exchange, exchange, redacted
from turnlog.tools.mcp.link import Link
from turnlog.tools.signals import OutcomeUnknown, ToolError

logger = logging.getLogger("turnlog")

T = TypeVar("T")
Fate = Literal["unsent", "refused", "unknown"]

LIST_SECONDS = 300.0  # not every server announces a change
RELIST_SECONDS = 30.0  # after a failure, so that a server that is down does not delay every run
REFRESH_WAIT_SECONDS = 5.0  # how long a run waits for a new list, if there is an old one
MAX_PAGES = 1000

# The SDK also gives these codes to a reply that never came, or that it could not read.
_NO_ANSWER = (
    mcp_types.CONNECTION_CLOSED,
    mcp_types.REQUEST_TIMEOUT,
    mcp_types.PARSE_ERROR,
    mcp_types.INVALID_REQUEST,
)


class MCPUnavailable(TurnlogError):
    """An MCP server is out of reach, or lacks a tool that an option names. Nothing was stored."""


class _Failed(Exception):
    """A request's failure, in words that hold no secret."""

    def __init__(self, fate: Fate, why: str) -> None:
        super().__init__(why)
        self.fate = fate


class Connection:
    """Lists and calls a server's tools, connecting whenever it has to."""

    def __init__(self, name: str, address: Address, patience: float) -> None:
        self._name, self._address, self._patience = name, address, patience
        self._link: Link | None = None
        self._listed: list[mcp_types.Tool] | None = None
        self._listing: asyncio.Task[list[mcp_types.Tool]] | None = None
        self._changes = self._waiting = 0
        self._fresh_until = -math.inf

    async def tools(self) -> list[mcp_types.Tool]:
        """The server's tools: the same list, with no request, while it is thought to be fresh."""
        if self._listed is not None and time.monotonic() < self._fresh_until:
            return self._listed
        return await _elsewhere(self._shared_listing())

    async def call(
        self, name: str, args: dict[str, Any], ctx: Context[Any], idempotent: bool
    ) -> mcp_types.CallToolResult:
        """Call a tool. It is sent a second time only if it cannot have run, or may run twice."""
        return await _elsewhere(self._call(name, args, ctx, idempotent))

    async def aclose(self) -> None:
        """Close the link. The next request opens another."""
        if self._link and self._link.ours:
            await _elsewhere(self._close(self._link))

    def drop(self) -> None:
        """Begin to close the link, from any thread."""
        if self._link and self._link.ours:
            background_loop("mcp").call_soon_threadsafe(self._link.retire)

    async def _close(self, link: Link) -> None:
        await asyncio.sleep(0)  # a caller that was just cancelled leaves in this pass of the loop
        if self._listing and not self._waiting:  # it would keep the link open for nobody
            self._listing.cancel()
            self._listing = None
        self._changed()
        link.retire()
        await link.closed()

    def _changed(self) -> None:
        self._changes += 1
        self._fresh_until = -math.inf

    async def _shared_listing(self) -> list[mcp_types.Tool]:
        listing, loop = self._listing, asyncio.get_running_loop()
        if listing is None or listing.done() or listing.get_loop() is not loop:
            listing = self._listing = loop.create_task(self._refresh())
            # Its callers may have left, and asyncio would log an error that nobody has read.
            listing.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._waiting += 1
        try:
            await asyncio.wait(
                [listing], timeout=None if self._listed is None else REFRESH_WAIT_SECONDS
            )
        finally:
            self._waiting -= 1
        if listing.done() or self._listed is None:
            return listing.result()
        self._fresh_until = time.monotonic() + RELIST_SECONDS
        return self._listed

    async def _refresh(self) -> list[mcp_types.Tool]:
        connected = self._link and not self._link.retired
        for last in (not connected, True):
            try:
                async with self._client() as (link, client), asyncio.timeout(self._patience):
                    await link.watch(client)
                    changes = self._changes
                    self._listed = await _all_pages(client)
            except _Failed as failure:
                problem = f"The MCP server {self._name!r} did not list its tools: {failure}"
                if last:
                    break
            else:
                if changes == self._changes:
                    self._fresh_until = time.monotonic() + LIST_SECONDS
                return self._listed
        if self._listed is None:
            raise MCPUnavailable(problem)
        logger.warning("%s. Its last list is kept.", problem)
        self._fresh_until = time.monotonic() + RELIST_SECONDS
        return self._listed

    async def _call(
        self, name: str, args: dict[str, Any], ctx: Context[Any], idempotent: bool
    ) -> mcp_types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress(message or "", progress, total)

        failures: list[_Failed] = []
        while len(failures) < 2:
            try:
                async with self._client() as (_, client):
                    return await client.call_tool(name, args, progress_callback=report)
            except _Failed as failure:
                failures.append(failure)
                if failure.fate == "refused" or (failure.fate == "unknown" and not idempotent):
                    break
        server = f"MCP server {self._name!r}"
        if lost := [failure for failure in failures if failure.fate == "unknown"]:
            raise OutcomeUnknown(f"the {server} gave no answer: {lost[0]}")
        if failures[-1].fate == "unsent":
            raise ToolError(f"The {server} is unavailable, so the tool did not run: {failures[-1]}")
        raise ToolError(f"The {server} answered with an error: {failures[-1]}")

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[tuple[Link, mcp.Client]]:
        """A connected client. Whatever goes wrong with it is raised as `_Failed`."""
        if self._link is None or self._link.retired or not self._link.ours:
            self._link = Link(self._address, self._patience, self._changed)
            self._changed()
        link = self._link
        with link.in_use():
            try:
                client = await link.client()
            except Exception as error:
                raise _Failed("unsent", self._why(error, link.handshake)) from None
            exchange.set(http := Exchange())
            try:
                yield link, client
            except Exception as error:
                fate = _fate(error, http)
                if fate == "unsent" or isinstance(error, TimeoutError):  # gone, or frozen
                    link.retire()
                raise _Failed(fate, self._why(error, http)) from None

    def _why(self, error: BaseException, http: Exchange) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        match error:
            case TimeoutError():
                why = f"no answer within {self._patience:g} s"
            case FileNotFoundError(filename=missing):
                why = f"{missing!r} was not found; check its command and cwd"
            case mcp.MCPError(__cause__=httpx2.ConnectError() as cause):
                why = f"could not connect ({cause})"
            case mcp.MCPError() | MCPUnavailable() | OSError():
                why = str(error)
            case _:  # the text of another library's error may quote a header in any form
                why = type(error).__name__
        status = f" (HTTP {http.status})" if http.status >= 300 else ""
        return redacted(why, self._address) + status


def _fate(error: Exception, http: Exchange) -> Fate:
    """What became of a request that failed."""
    unreached = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    # The protocol says 404 for a forgotten session, and many servers say 400.
    forgotten = isinstance(error, SessionNotFoundError) or (http.in_session and http.status == 400)
    if forgotten or (unreached and not http.status):
        return "unsent"
    if 300 <= http.status < 500:
        return "refused"
    if http.status >= 500 or not isinstance(error, mcp.MCPError) or error.code in _NO_ANSWER:
        return "unknown"
    return "refused"


async def _all_pages(client: mcp.Client) -> list[mcp_types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: dict[str, mcp_types.Tool] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            return [tools[name] for name in sorted(tools)]  # so that a cached prompt stays valid
    raise MCPUnavailable(f"its list has more than {MAX_PAGES:,} pages")


async def _elsewhere(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop("mcp")))
