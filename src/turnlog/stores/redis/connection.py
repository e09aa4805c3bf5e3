"""Connections to one Redis node: for the script, and for notifications."""

import asyncio
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any, NoReturn

from turnlog.errors import InvalidInput, needs_extra
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.watchers import Watchers

with needs_extra("redis"):
    from redis import exceptions
    from redis.asyncio.connection import Connection, parse_url

Address = tuple[str, int]
Argument = str | bytes | float

FAILURES = (exceptions.RedisError,)
# After a failover the old primary is read-only, and a new connection finds the new one.
LOST = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError)
Moved = exceptions.MovedError
UNSETTLED = (exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError)

_SCRIPT = files(__package__).joinpath("store.lua").read_bytes()
_DIGEST = sha1(_SCRIPT, usedforsecurity=False).hexdigest()


class Link:
    """One connection, on which nothing is retried."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def call(self, *command: Argument) -> Any:
        """Send a command, and return its reply."""
        await self.connection.send_command(*command)
        return await self.connection.read_response()

    async def evaluate(self, keys: Sequence[str], arguments: Sequence[Argument]) -> Any:
        """Run the store's script."""
        try:
            return await self.call("EVALSHA", _DIGEST, len(keys), *keys, *arguments)
        except exceptions.NoScriptError:
            return await self.call("EVAL", _SCRIPT, len(keys), *keys, *arguments)

    async def abort(self) -> None:
        await self.connection.disconnect(nowait=True)


class Dialer:
    """Opens connections, and refuses a node that could lose what it has acknowledged."""

    def __init__(self, endpoint: Endpoint, expires: bool) -> None:
        self._endpoint, self._expires = endpoint, expires
        durable = endpoint.take("durable", "true")
        if durable.lower() not in ("true", "false"):
            raise InvalidInput(f"durable={durable!r} in {endpoint.name} must be true or false.")
        self._durable = durable.lower() == "true"
        if endpoint.database and not endpoint.database.isdecimal():  # redis-py would use 0
            raise InvalidInput(
                f"The database in {endpoint.name} must be a number. For a name, use ?prefix=."
            )
        try:
            self._options: dict[str, Any] = {"socket_timeout": None, **parse_url(endpoint.url)}
            self._options |= {"protocol": 2, "decode_responses": False}
            self._class = self._options.pop("connection_class", Connection)
            self.seed = self._options.pop("host", "localhost"), self._options.pop("port", 6379)
            self._class(**self._options)
        except (TypeError, ValueError, exceptions.RedisError) as error:
            problem = endpoint.describe(error)
            raise InvalidInput(f"{endpoint.name} has a bad option: {problem}") from None

    async def dial(self, address: Address) -> Link:
        """A new connection to this node."""
        link = Link(self._class(host=address[0], port=address[1], **self._options))
        try:
            await link.connection.connect()  # type: ignore[no-untyped-call]
            if self._durable:
                self._check((await link.call("INFO")).decode())
        except BaseException:
            await link.abort()
            raise
        return link

    def _check(self, info: str) -> None:
        # INFO, because hosted servers often forbid CONFIG.
        facts = dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
        policy = facts.get("maxmemory_policy", "noeviction")
        if facts.get("aof_enabled") != "1":
            risk, remedy = "appendonly is no, so a restart loses turns", "appendonly yes"
        elif policy.startswith("allkeys") or (policy.startswith("volatile") and self._expires):
            risk = f"maxmemory-policy is {policy}, so sessions may be evicted"
            remedy = "maxmemory-policy noeviction"
        else:
            return
        raise self._endpoint.failure(f"{risk}. Set `{remedy}`, or add ?durable=false to the URL.")


class Listener:
    """A connection that subscribes to the script's announcements."""

    def __init__(self, link: Link, prefix: str, watchers: Watchers[str]) -> None:
        self._connection, self._prefix, self._watchers = link.connection, prefix, watchers
        self._pong = asyncio.Event()
        self.abort = link.abort

    async def deliver(self) -> NoReturn:
        while True:
            reply: Any = await self._connection.read_response()
            match reply:
                case [b"message", _, topic] if topic.endswith(b"*"):
                    session = topic[:-1].decode()
                    self._watchers.wake(t for t in self._watchers.topics() if t.startswith(session))
                case [b"message", _, topic]:
                    self._watchers.wake([topic.decode()])
                case [b"pong", _] | b"PONG":
                    self._pong.set()

    async def update(self, add: set[str], drop: set[str]) -> None:
        self._pong.clear()
        for command, names in ("SUBSCRIBE", add), ("UNSUBSCRIBE", drop):
            if names:
                await self._connection.send_command(command, *(self._prefix + n for n in names))
        await self._connection.send_command("PING")
        await self._pong.wait()
