"""One small driver for each runtime, all with the same shape.

Each module has `async def connect(setup, stack) -> Runtime`, and leaves what must be closed on the
stack; one that is raced over HTTP has `service` of the same form. A driver imports only what its
set-up uses, so that its start is timed fairly.
"""

import importlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.script import Desk


@dataclass(frozen=True)
class Setup:
    """How a runtime is to be set up.

    Attributes:
        database: A SQLite file, or a place on a server. Without one, sessions are kept in memory.
        cached: Whether a stored session may stay in memory between its turns. `None` leaves it
            to the runtime's default.
        one_turn: Asks for the quickest start. The OpenAI SDK starts sooner with its own transport,
            and costs less afterwards with aiohttp.
        desk: Asks for the most careful set-up, with these tools, instead of the cheapest.
    """

    url: str
    database: str | None = None
    cached: bool | None = None
    one_turn: bool = False
    desk: Desk | None = None


@dataclass
class Heard:
    """What a run streamed to its caller: pieces of text, and the results of tools."""

    text: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)


class Runtime(NamedTuple):
    """`say(session, message, heard)` runs a turn; `approve(session, heard)` resumes one."""

    say: Callable[[str, str, Heard], Awaitable[None]]
    approve: Callable[[str, Heard], Awaitable[None]] | None = None


@asynccontextmanager
async def connected(name: str, setup: Setup) -> AsyncIterator[Runtime]:
    """The runtime of this name, ready for use."""
    async with AsyncExitStack() as stack:
        yield await importlib.import_module(f"{__name__}.{name}").connect(setup, stack)


def transport(setup: Setup, stack: AsyncExitStack) -> Any:
    """The `http_client` for the OpenAI SDK, which every peer uses. `None` is its default."""
    if setup.one_turn:
        return None
    from openai import DefaultAioHttpClient

    client = DefaultAioHttpClient()
    stack.push_async_callback(client.aclose)
    return client


async def openai_client(setup: Setup, stack: AsyncExitStack) -> Any:
    """The OpenAI SDK's client for the mock."""
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=setup.url, api_key="none", http_client=transport(setup, stack))
    return await stack.enter_async_context(client)
