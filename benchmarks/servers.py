"""The servers on which the durable runtimes keep their sessions."""

import itertools
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.contenders import RESTATE, RESTATE_SERVER, Contender
from benchmarks.processes import TELEMETRY_OFF, node_modules
from tests.servers import PostgresServer, RedisServer, Server, free_port


class RestateServer(Server):
    """One node, which syncs its log. `port` is its ingress."""

    def __init__(self) -> None:
        super().__init__()
        self._admin, self._node, self._service = free_port(), free_port(), free_port()
        self._numbers = itertools.count()

    def command(self) -> list[str]:
        program = next(node_modules(RESTATE_SERVER).glob("@restatedev/*/bin/restate-server"))
        settings = TELEMETRY_OFF | {
            "RESTATE_LISTEN_MODE": "tcp",
            "RESTATE_DEFAULT_NUM_PARTITIONS": "1",  # the cheapest, on a small machine
            "RESTATE_BIND_ADDRESS": f"127.0.0.1:{self._node}",
            "RESTATE_ADVERTISED_ADDRESS": f"http://127.0.0.1:{self._node}",
            "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{self._admin}",
            "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{self.port}",
        }
        return ["env", *map("=".join, settings.items()), str(program)]

    def ready(self) -> bool:
        with urllib.request.urlopen(f"http://127.0.0.1:{self._admin}/health", timeout=1):
            return super().ready()

    def empty_database(self) -> str:
        """Its ingress, its admin API, a port for the service, and an unused prefix for keys."""
        addresses = f"http://127.0.0.1:{self.port} http://127.0.0.1:{self._admin}"
        return f"{addresses} {self._service} {next(self._numbers)}"


@contextmanager
def server_of(
    contender: Contender, store: str = "Postgres"
) -> Iterator[tuple[Callable[[], str], int]]:
    """A new server: a function that gives an empty database on it, and its process id."""
    if store == "Redis":
        with RedisServer() as redis:
            yield redis.empty_store, redis.process.pid
    else:
        with RestateServer() if contender == RESTATE else PostgresServer() as server:
            yield server.empty_database, server.process.pid
