"""A connection that outlives its links, and knows whether a failed call can have run.

All connections live on one background loop. So a server has one child process, whichever loops,
threads and tasks use and close it.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import mcp
import mcp_types

from turnlog.loops import background_loop
from turnlog.tools.mcp.address import Address, Exchange, exchange
from turnlog.tools.mcp.elicitation import Outcome
from turnlog.tools.mcp.failures import MCPUnavailable, RequestFailed
from turnlog.tools.mcp.link import Link
from turnlog.tools.mcp.switchboard import Switchboard
from turnlog.tools.signals import OutcomeUnknown, ToolError

logger = logging.getLogger("turnlog")

T = TypeVar("T")

LIST_SECONDS = 300.0  # not every server announces a change
RELIST_SECONDS = 30.0  # after a failure, so that a server that is down does not delay every run
REFRESH_WAIT_SECONDS = 5.0  # how long a run waits for a new list, if there is an old one
MAX_PAGES = 1000


@dataclass(frozen=True)
class Listing:
    """What a server offers."""

    tools: list[mcp_types.Tool]
    instructions: str
    has_resources: bool


class Connection:
    """Lists and calls a server's tools, connecting whenever it has to."""

    def __init__(self, name: str, address: Address, patience: float) -> None:
        self._name, self._address, self._patience = name, address, patience
        self._link: Link | None = None
        self._switchboard = Switchboard()
        self._listed: Listing | None = None
        self._listing: asyncio.Task[Listing] | None = None
        self._changes = self._waiting = 0
        self._fresh_until = -math.inf

    async def listing(self) -> Listing:
        """What the server offers: the same object, with no request, while it is thought fresh."""
        if self._listed is not None and time.monotonic() < self._fresh_until:
            return self._listed
        return await _elsewhere(self._shared_listing())

    async def request(
        self, send: Callable[[mcp.Client], Awaitable[Outcome]], idempotent: bool
    ) -> Outcome:
        """Make a request. It is sent a second time only if it cannot have run, or may run twice.

        Raises:
            ToolError: It was refused, or never reached the server.
            OutcomeUnknown: It may have run.
        """
        return await _elsewhere(self._switchboard.call(partial(self._request, send, idempotent)))

    async def answer(self, open_request: str, answer: mcp_types.ElicitResult) -> Outcome:
        """Go on with a request that is open for the answer to a question. Raises as `request`."""
        return await _elsewhere(self._switchboard.answer(open_request, answer))

    async def aclose(self) -> None:
        """Close the link. The next request opens another."""
        if self._link and self._link.ours:
            await _elsewhere(self._close(self._link))

    def drop(self) -> None:
        """Begin to close the link, from any thread."""
        if self._link and self._link.ours:
            background_loop("mcp").call_soon_threadsafe(self._switchboard.hang_up)
            background_loop("mcp").call_soon_threadsafe(self._link.retire)

    async def _close(self, link: Link) -> None:
        await asyncio.sleep(0)  # a caller that was just cancelled leaves in this pass of the loop
        if self._listing and not self._waiting:  # it would keep the link open for nobody
            self._listing.cancel()
            self._listing = None
        self._changed()
        self._switchboard.hang_up()
        link.retire()
        await link.closed()

    def _changed(self) -> None:
        self._changes += 1
        self._fresh_until = -math.inf

    async def _shared_listing(self) -> Listing:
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

    async def _refresh(self) -> Listing:
        connected = self._link and not self._link.retired
        for last in (not connected, True):
            try:
                async with self._client() as (link, client), asyncio.timeout(self._patience):
                    await link.watch(client)
                    changes = self._changes
                    has_resources = client.server_capabilities.resources is not None
                    tools = await _all_pages(client)
                    self._listed = Listing(tools, client.instructions or "", has_resources)
            except RequestFailed as failure:
                problem = f"The MCP server {self._name!r} did not list its tools: {failure}"
                oauth_error = failure.oauth_error
                if last or oauth_error:
                    break
            else:
                if changes == self._changes:
                    self._fresh_until = time.monotonic() + LIST_SECONDS
                return self._listed
        if self._listed is None:
            raise MCPUnavailable(problem, oauth_error)
        logger.warning("%s. Its last list is kept.", problem)
        self._fresh_until = time.monotonic() + RELIST_SECONDS
        return self._listed

    async def _request(self, send: Callable[[mcp.Client], Awaitable[T]], idempotent: bool) -> T:
        failures: list[RequestFailed] = []
        while len(failures) < 2:
            try:
                async with self._client() as (_, client):
                    return await send(client)
            except RequestFailed as failure:
                failures.append(failure)
                safe = failure.fate == "unsent" or (failure.fate == "unknown" and idempotent)
                if failure.oauth_error or not safe:  # nobody is asked twice to sign in
                    break
        server = f"MCP server {self._name!r}"
        if lost := [failure for failure in failures if failure.fate == "unknown"]:
            raise OutcomeUnknown(f"the {server} gave no answer: {lost[0]}")
        if failures[-1].oauth_error:
            raise ToolError(
                f"The {server} needs a sign-in, so the tool did not run: {failures[-1]}"
            )
        if failures[-1].fate == "unsent":
            raise ToolError(f"The {server} is unavailable, so the tool did not run: {failures[-1]}")
        raise ToolError(f"The {server} answered with an error: {failures[-1]}")

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[tuple[Link, mcp.Client]]:
        """A connected client. Whatever goes wrong with it is raised as `RequestFailed`."""
        if self._link is None or self._link.retired or not self._link.ours:
            self._link = Link(self._address, self._patience, self._changed, self._switchboard)
            self._changed()
        link = self._link
        with link.in_use():
            try:
                client = await link.client()
            except Exception as error:
                raise self._failure(error, link.handshake, sent=False) from None
            exchange.set(http := Exchange())
            try:
                yield link, client
            except Exception as error:
                failure = self._failure(error, http, sent=True)
                if failure.fate == "unsent" or isinstance(error, TimeoutError):  # gone, or frozen
                    link.retire()
                raise failure from None

    def _failure(self, error: Exception, http: Exchange, sent: bool) -> RequestFailed:
        if isinstance(error, TimeoutError):
            error = TimeoutError(f"no answer within {self._patience:g} s")
        return RequestFailed(error, http, self._address, sent)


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
