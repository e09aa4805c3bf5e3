"""Empty stores, and the CPU time that this process and a store's server spend together."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tests.servers import PostgresServer, RedisServer


class Site(NamedTuple):
    """A store, and the process id of its server if it has one. `another` makes one beside it."""

    name: str
    url: str
    another: Callable[[], str]
    pid: int | None = None

    def cpu_seconds(self) -> float:
        """A clock of the CPU time of this process, and of the server's that serve clients."""
        began = time.process_time()
        for process in self._serving():
            with suppress(OSError):
                _served[process] = int((process / "schedstat").read_text().split()[0])
        _overhead[0] += time.process_time() - began
        return time.process_time() - _overhead[0] + sum(_served.values()) / 1e9

    def _serving(self) -> Iterator[Path]:
        if self.pid:
            yield Path(f"/proc/{self.pid}")
            for child in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split():
                with suppress(OSError):
                    if b"127.0.0.1" in Path(f"/proc/{child}/cmdline").read_bytes():
                        yield Path(f"/proc/{child}")


_served: dict[Path, int] = {}  # nanoseconds by process, which stay when a connection closes
_overhead = [0.0]  # of reading the clock


def sites(names: Iterable[str]) -> Iterator[Site]:
    """An empty store of each kind: SQLite, Postgres or Redis. It lasts until the next is taken."""
    for name in names:
        if name == "SQLite":
            with tempfile.TemporaryDirectory() as folder:
                another = (f"sqlite:///{folder}/{number}.db" for number in count()).__next__
                yield Site(name, another(), another)
        else:
            with {"Postgres": PostgresServer, "Redis": RedisServer}[name]() as server:
                yield Site(name, server.empty_store(), server.empty_store, server.process.pid)
