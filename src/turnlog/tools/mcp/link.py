"""One life of a connection, in a task of its own: the SDK must be left where it was entered."""

import asyncio
import atexit
import concurrent.futures
import contextvars
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import anyio
import mcp
import mcp_types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

from turnlog.tools.mcp.address import Address, Exchange, exchange
from turnlog.tools.mcp.switchboard import Switchboard, current_call

logger = logging.getLogger("turnlog")

CLOSE_SECONDS = 10.0

_open: set["Link"] = set()


class InputRequired(mcp.MCPError):
    """A request has ended with questions in place of a result."""

    def __init__(self, result: mcp_types.InputRequiredResult) -> None:
        super().__init__(mcp_types.INVALID_PARAMS, "it asks for input, which only a tool may do")
        self.result = result


class _Client(mcp.Client):
    """Hands a server's questions to the caller. The SDK would hold them until they are answered."""

    async def _drive_input_required(self, first: Any, retry: Any) -> Any:
        if isinstance(first, mcp_types.InputRequiredResult):
            raise InputRequired(first)
        return first


class Link:
    """A connection, from its handshake until it is lost or retired. It begins when it is made.

    Attributes:
        handshake: What HTTP said while it connected.
        retired: It takes no new requests, and closes once those that it has are answered.
    """

    def __init__(
        self,
        address: Address,
        patience: float,
        changed: Callable[[], None],
        switchboard: Switchboard,
    ) -> None:
        self._switchboard = switchboard
        self._address, self._patience, self._changed = address, patience, changed
        self.handshake = Exchange()
        self.retired = False
        self._pid, self._users = os.getpid(), 0
        self._client: mcp.Client | None = None
        self._failure: Exception = ConnectionError("it was closed")
        self._settled, self._unused = asyncio.Event(), asyncio.Event()
        self._scope = anyio.CancelScope()
        self._watcher: asyncio.Task[None] | None = None
        self._watching = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._hold(), context=contextvars.Context())
        _open.add(self)

    @property
    def ours(self) -> bool:
        """Whether it belongs to this process, and not to the one that this was forked from."""
        return self._pid == os.getpid()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep it from closing."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self.retired:
                self.retire()

    async def client(self) -> mcp.Client:
        """Wait for the handshake, and raise what made it fail."""
        await self._settled.wait()
        if self._client is None:
            raise self._failure
        return self._client

    async def watch(self, client: mcp.Client) -> None:
        """Subscribe to changes of the tool list. Servers before 2026 send them unasked."""
        tools = client.server_capabilities.tools
        if tools and tools.list_changed:
            if self._watcher is None:
                self._watching.clear()
                self._watcher = self._loop.create_task(self._listen(client))
            await self._watching.wait()

    def retire(self) -> None:
        """Close, as soon as nobody uses it."""
        self.retired = True
        if not self._users:
            self._abandon()

    async def closed(self) -> None:
        """Wait for it to close, but not for the long call of another agent that shares it."""
        await asyncio.wait([self._task], timeout=CLOSE_SECONDS)

    def _abandon(self) -> None:
        self._unused.set()
        grace = CLOSE_SECONDS / 2 if self._client else 0  # a frozen server never says goodbye
        self._scope.deadline = min(self._scope.deadline, self._loop.time() + grace)

    async def _hold(self) -> None:
        exchange.set(self.handshake)
        self._scope.deadline = min(self._scope.deadline, self._loop.time() + self._patience)
        client = _Client(
            self._transport(),
            client_info=mcp_types.Implementation(name="turnlog", version=version("turnlog")),
            message_handler=self._notified,
            elicitation_callback=self._switchboard.on_question,
            elicitation_capabilities=mcp_types.ElicitationCapability(),  # forms, and no URLs
            cache=None,
            validate_tool_results=False,  # the tool has run, whatever shape its result has
        )
        try:
            with self._scope:
                async with client:
                    if not self._unused.is_set():
                        self._scope.deadline = float("inf")
                    self._client = client
                    self._settled.set()
                    await self._unused.wait()
            self._failure = TimeoutError()
        except Exception as error:
            self._failure = error
        finally:
            self.retired, self._client = True, None
            self._settled.set()
            if self._watcher:
                self._watcher.cancel()
            _open.discard(self)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """The streams, watched for their end.

        The SDK reports a server that died while idle only by failing the next call, in the same
        way as a call that the server had received.
        """
        onward, messages = anyio.create_memory_object_stream[Any]()

        async def relay(incoming: Any) -> None:
            with onward, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    self._note_asker(message, incoming)
                    await onward.send(message)
            if self._client:
                self._changed()
                self.retire()

        with onward, messages:
            async with self._address.open() as streams, anyio.create_task_group() as group:
                group.start_soon(relay, streams[0])
                yield messages, streams[1]
                group.cancel_scope.cancel()

    def _note_asker(self, item: Any, stream: Any) -> None:
        """Over streamable HTTP, a message comes in the context of the request that it is about."""
        message = getattr(item, "message", None)
        if isinstance(message, mcp_types.JSONRPCRequest) and message.method == "elicitation/create":
            context = getattr(stream, "last_context", None)
            if context and (call := context.get(current_call)):
                self._switchboard.heard_on[message.id] = call

    async def _notified(self, message: object) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            self._changed()

    async def _listen(self, client: mcp.Client) -> None:
        try:
            with suppress(SubscriptionLost, mcp.ConnectionClosedError):
                async with client.listen(tools_list_changed=True) as changes:
                    self._watching.set()
                    async for _ in changes:
                        self._changed()
            self._watcher = None  # a change may be missed until the next listing subscribes again
            self._changed()
        except (ListenNotSupportedError, mcp.MCPError) as error:
            logger.debug("No subscription to an MCP server's tools: %s", type(error).__name__)
        finally:
            self._watching.set()


@atexit.register
def _close_all() -> None:
    """Runs before the background loops end, which would unwind the SDK from the wrong task."""

    async def close(link: Link) -> None:
        link._abandon()
        await link.closed()

    ours = [link for link in _open.copy() if link.ours]
    closing = [asyncio.run_coroutine_threadsafe(close(link), link._loop) for link in ours]
    concurrent.futures.wait(closing, CLOSE_SECONDS)
