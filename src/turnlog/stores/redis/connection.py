"""Connections to one Redis node: for the script, and for notifications."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple, NoReturn

from turnlog.errors import InvalidInput, needs_extra
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.pool import ServerFull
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

_FULL = "max number of clients"
_HUNG_UP = re.compile("while (writing|reading)|closed by server")
_SCRIPT = files(__package__).joinpath("store.lua").read_bytes()
_DIGEST = sha1(_SCRIPT, usedforsecurity=False).hexdigest()


class Operation(NamedTuple):
    """One run of the store's script, on the keys of one bucket."""

    bucket: int
    keys: Sequence[str]
    arguments: Sequence[Argument]

    @property
    def parameters(self) -> tuple[Argument, ...]:
        return len(self.keys), *self.keys, *self.arguments


class Link:
    """One connection, on which nothing is retried."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def call(self, *command: Argument) -> Any:
        """Send a command, and return its reply."""
        await self.connection.send_command(*command)
        return await self.connection.read_response()

    async def evaluate(self, operation: Operation) -> Any:
        """Run the store's script."""
        try:
            return await self.call("EVALSHA", _DIGEST, *operation.parameters)
        except exceptions.NoScriptError:
            return await self.call("EVAL", _SCRIPT, *operation.parameters)

    async def evaluate_many(self, operations: Sequence[Operation]) -> list[Any]:
        """Run the script many times in one round trip. An error takes the place of its reply."""
        commands = [("EVALSHA", _DIGEST, *operation.parameters) for operation in operations]
        await self.connection.send_packed_command(self.connection.pack_commands(commands))
        replies = []
        for _ in commands:
            try:
                replies.append(await self.connection.read_response())
            except exceptions.ResponseError as error:
                replies.append(error)
        return replies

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
            if self._durable and (danger := await self._danger(link)):
                raise self._endpoint.failure(f"{danger}, or add ?durable=false to the URL.")
        except BaseException as error:
            await link.abort()
            if _FULL in str(error) or (_HUNG_UP.search(str(error)) and await _is_up(address)):
                raise ServerFull(str(error)) from None
            raise
        return link

    async def _danger(self, link: Link) -> str | None:
        """How the node could lose data, and the remedy."""
        info = (await link.call("INFO")).decode()
        facts = dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
        policy = facts.get("maxmemory_policy", "noeviction")
        if facts.get("aof_enabled") != "1":
            return "appendonly is no, so a restart loses turns. Set `appendonly yes`"
        if policy.startswith("allkeys") or (policy.startswith("volatile") and self._expires):
            return (
                f"maxmemory-policy is {policy}, so sessions may be evicted. "
                "Set `maxmemory-policy noeviction`"
            )
        try:
            reply = [word.decode() for word in await link.call("CONFIG", "GET", "*appendfsync*")]
        except exceptions.ResponseError:
            reply = []
        settings = dict(zip(reply[::2], reply[1::2], strict=True))
        for name, safe in ("appendfsync", "always"), ("no-appendfsync-on-rewrite", "no"):
            if name not in settings:
                return f"{name} cannot be read, so a crash may lose turns. Allow `CONFIG GET`"
            if settings[name] != safe:
                return f"{name} is {settings[name]}, so a crash loses turns. Set `{name} {safe}`"
        return None


async def _is_up(address: Address) -> bool:
    """Whether a server that hung up on us was only full, and not a proxy with nothing behind it.

    A full server says why before it hangs up, but a client that speaks first may never read that.
    """
    try:
        reader, writer = await asyncio.open_connection(*address)
        with closing(writer), suppress(TimeoutError):
            return _FULL.encode() in await asyncio.wait_for(reader.readline(), 0.25)
    except OSError:
        return False
    return True  # it has room again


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
