"""Empty stores, and the CPU time that this process and a store's server spend together."""

import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.servers import PostgresServer, RedisServer


class Site(NamedTuple):
    """A store, and the process id of its server if it has one."""

    name: str
    url: str
    pid: int | None = None

    def cpu_seconds(self) -> float:
        """A clock of the CPU time of this process, and of the server's that serve clients."""
        began, server = time.process_time(), 0
        for process in self._serving():
            with suppress(OSError):
                server += int((process / "schedstat").read_text().split()[0])
        _overhead[0] += time.process_time() - began
        return time.process_time() - _overhead[0] + server / 1e9

    def _serving(self) -> Iterator[Path]:
        if self.pid:
            yield Path(f"/proc/{self.pid}")
            for child in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split():
                with suppress(OSError):
                    if b"127.0.0.1" in Path(f"/proc/{child}/cmdline").read_bytes():
                        yield Path(f"/proc/{child}")


_overhead = [0.0]  # of reading the clock


def sites(names: Iterable[str]) -> Iterator[Site]:
    """An empty store of each kind: SQLite, Postgres or Redis. It lasts until the next is taken."""
    for name in names:
        if name == "SQLite":
            with tempfile.TemporaryDirectory() as folder:
                yield Site(name, f"sqlite:///{folder}/sessions.db")
        else:
            with {"Postgres": PostgresServer, "Redis": RedisServer}[name]() as server:
                yield Site(name, server.empty_store(), server.process.pid)
