"""Connections to Postgres: for statements, and for notifications or the poll that replaces them."""

import asyncio
import time
from typing import Any, NoReturn

from turnlog.errors import needs_extra
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.pool import ServerFull
from turnlog.stores.postgres import schema
from turnlog.stores.postgres.options import Options
from turnlog.stores.protocol import INBOX, Store
from turnlog.stores.watchers import Watchers

with needs_extra("postgres"):
    import asyncpg

FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
REFUSED = asyncpg.PostgresError
DEADLOCK = asyncpg.DeadlockDetectedError
LOST = (
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.ReadOnlySQLTransactionError,  # after a failover, a new connection finds the primary
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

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


async def connect(endpoint: Endpoint, options: Options) -> Link:
    """A new connection, on which nothing has been done."""
    try:
        return Link(
            await asyncpg.connect(endpoint.url, statement_cache_size=0, **options.arguments)
        )
    except asyncpg.PostgresError as error:
        # The second is how PgBouncer says it.
        if isinstance(error, asyncpg.TooManyConnectionsError) or "max_client_conn" in str(error):
            raise ServerFull(str(error)) from None
        if isinstance(error, asyncpg.UndefinedObjectError):
            raise endpoint.failure(f"{error}. Remove that option from the URL.") from None
        raise


async def dial(endpoint: Endpoint, options: Options) -> Link:
    """A new connection to a database whose tables are up to date."""
    link = await connect(endpoint, options)
    try:
        await schema.migrate(link.connection, endpoint.name)
        # A pooler greets its client with a process id that it has made up.
        [(backend,)] = await link.call("SELECT pg_backend_pid()")
        link.direct = backend == link.connection.get_server_pid() and not options.pooled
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


async def subscribe(
    endpoint: Endpoint, options: Options, watchers: Watchers[str]
) -> Listener | Poller:
    """A new connection that wakes `watchers`."""
    link = await dial(endpoint, options)
    return (Listener if link.direct else Poller)(link, watchers, endpoint)
