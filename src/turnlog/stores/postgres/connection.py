"""Connections to Postgres: for statements, and for notifications or the poll that replaces them."""

import asyncio
import time
from importlib.resources import files
from typing import Any, NoReturn

from turnlog.errors import needs_extra
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.protocol import INBOX, Store
from turnlog.stores.watchers import Watchers

with needs_extra("postgres"):
    import asyncpg

SCHEMA_VERSION = 1

FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
LOST = (
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

_SCHEMA = files(__package__).joinpath("schema.sql").read_text("utf-8")
_GREETING = "SELECT pg_backend_pid(), to_regclass('turnlog_schema') IS NOT NULL"
_STAMPS = """
SELECT topic, number, version + releases FROM unnest($1::text[]) AS topic
LEFT JOIN turnlog_logs ON session = left(topic, 32) AND part = substr(topic, 33)
"""


class Link:
    """One connection.

    Attributes:
        direct: Whether it has a backend to itself. Behind a pooler nothing outlasts a statement.
    """

    def __init__(self, connection: "asyncpg.Connection[Any]") -> None:
        self.connection = connection
        self.direct = False
        self._prepared: dict[str, Any] = {}

    async def call(self, statement: str, *values: object) -> list[Any]:
        """Run one of a few fixed statements, and return its rows."""
        if not self.direct:
            return await self.connection.fetch(statement, *values)
        if statement not in self._prepared:
            name = f"turnlog_{len(self._prepared)}"
            self._prepared[statement] = await self.connection.prepare(statement, name=name)
        rows: list[Any] = await self._prepared[statement].fetch(*values)
        return rows

    async def abort(self) -> None:
        self.connection.terminate()


async def dial(endpoint: Endpoint) -> Link:
    """A new connection to a database that has the store's tables."""
    link = Link(await asyncpg.connect(endpoint.url, statement_cache_size=0))
    try:
        [(backend, installed)] = await link.call(_GREETING)
        if not installed:
            await link.connection.execute(_SCHEMA)
        [(version,)] = await link.call("SELECT max(version) FROM turnlog_schema")
        if version != SCHEMA_VERSION:
            raise endpoint.failure(
                f"the tables have schema version {version}, and this turnlog reads version "
                f"{SCHEMA_VERSION}. Upgrade turnlog."
            )
        # A pooler greets its client with a process id that it has made up.
        link.direct = backend == link.connection.get_server_pid()
        if link.direct:
            await link.connection.execute("SET default_transaction_isolation = 'read committed'")
    except BaseException:
        await link.abort()
        raise
    return link


class Listener:
    """Wakes watchers on the server's notifications."""

    def __init__(self, link: Link, watchers: Watchers[str], endpoint: Endpoint) -> None:
        self._link, self._connection, self._watchers = link, link.connection, watchers
        self._span = endpoint.timeout * 6
        self._channels: set[str] = set()
        self._renewed = time.monotonic()
        self.abort = link.abort

    async def deliver(self) -> NoReturn:
        lost = asyncio.Event()
        self._connection.add_termination_listener(lambda _: lost.set())
        await lost.wait()
        raise ConnectionError("the server closed the connection")

    async def update(self, add: set[str], drop: set[str]) -> None:
        for name in add:
            await self._connection.add_listener(f"turnlog_{name}", self._notified)
        for name in drop:
            await self._connection.remove_listener(f"turnlog_{name}", self._notified)
        self._channels = (self._channels | add) - drop
        await self._ask_for(add)
        await self._link.call("SELECT turnlog_await_writers($1)", list(add))
        now, renewed = time.monotonic(), self._renewed
        if now > renewed + self._span / 3:
            await self._ask_for(self._channels)
            self._renewed = now
            if time.monotonic() > renewed + self._span:
                raise ConnectionError("this process was paused, and the server stopped notifying")

    async def _ask_for(self, channels: set[str]) -> None:
        if sessions := list(channels - {INBOX}):
            await self._link.call("SELECT turnlog_watch($1, $2)", sessions, self._span)

    def _notified(self, _connection: object, _pid: int, _channel: str, topic: object, /) -> None:
        self._watchers.wake([str(topic)])


class Poller:
    """Stands in for `Listener` behind a pooler, with one query for all watched logs."""

    def __init__(self, link: Link, watchers: Watchers[str], endpoint: Endpoint) -> None:
        self._link, self._watchers, self._endpoint = link, watchers, endpoint
        self.abort = link.abort

    async def deliver(self) -> NoReturn:
        seen: set[tuple[Any, ...]] = set()
        while True:
            topics = self._watchers.topics()
            rows = await self._endpoint.bounded(self._link.call(_STAMPS, topics)) if topics else []
            stamps = set(map(tuple, rows))
            self._watchers.wake(topic for topic, *_ in stamps - seen)
            # A session with no log yet has no row in which the release of its lease would show.
            seen = {stamp for stamp in stamps if stamp[1] is not None or stamp[0][32:]}
            await asyncio.sleep(Store.poll_seconds)

    async def update(self, add: set[str], drop: set[str]) -> None:
        """There are no channels to change, and each poll tests the connection."""


async def subscribe(endpoint: Endpoint, watchers: Watchers[str]) -> Listener | Poller:
    """A new connection that wakes `watchers`."""
    link = await dial(endpoint)
    return (Listener if link.direct else Poller)(link, watchers, endpoint)
