"""The worker processes, the stores that they use, and the faults that both suffer."""

import asyncio
import multiprocessing
import os
import random
import signal
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import cycle
from pathlib import Path

from chaos import disk
from chaos.lag import note_lag
from chaos.ledger import Ledger
from chaos.shop import LEASE_SECONDS
from chaos.worker import work
from tests.servers import PostgresServer, RedisServer
from tests.stores.relay import Relay

WORKERS = 4
OUTAGE_SECONDS = (1, 30, 2, 4, 8, 16)
SKEW_SECONDS = 8 * 3600
SERVERS = {"sqlite": None, "redis": RedisServer, "postgres": PostgresServer}

_processes = multiprocessing.get_context("forkserver")


class Worker:
    """A process that runs `chaos.worker.work`."""

    def __init__(self, *arguments: object) -> None:
        theirs, self.orders = _processes.Pipe(duplex=False)
        self._process = _processes.Process(target=work, args=(*arguments, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.paused = False

    def pause(self, paused: bool) -> None:
        self.paused = paused
        if not self.orders.closed:
            os.kill(self._process.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self.orders.close()


class Site(ExitStack):
    """A store and its workers. Each public coroutine injects one fault.

    Attributes:
        url: The store's own address, for now. The workers reach a server through a relay.
    """

    def __init__(self, store: str, folder: Path, ledger: Ledger, seed: int, fenced: bool) -> None:
        super().__init__()
        self._store, self._file, self._ledger = store, folder / "sessions.db", ledger
        self._outages, self._skews = cycle(OUTAGE_SECONDS), cycle([SKEW_SECONDS, -SKEW_SECONDS])
        self._random, self._fenced = random.Random(seed), fenced
        self._workers: list[Worker] = []
        self._server = self._relay = None

    def __enter__(self) -> "Site":
        _processes.set_forkserver_preload(["chaos.worker", "asyncpg", "redis.asyncio"])
        with ExitStack() as stack:
            self.url = f"sqlite:///{self._file}"
            if server := SERVERS[self._store]:
                self._server = server().__enter__()
                stack.callback(lambda: self._server.__exit__())
                self.url = self._server.empty_store()
                self._relay = stack.enter_context(Relay(self.url))
            stack.callback(self.stop_workers)
            self._hire()
            self.push(stack.pop_all())
        return self

    def stop_workers(self) -> None:
        while self._workers:
            self._workers.pop().kill()

    async def kill(self) -> None:
        """`kill -9` a worker, paused or not, and start another."""
        self._workers.pop(self._random.randrange(WORKERS)).kill()
        self._hire()

    async def pause(self) -> None:
        """SIGSTOP a worker for two to three leases, while further faults go on."""
        [worker, *_] = await self._awake(3)
        worker.pause(True)
        seconds = LEASE_SECONDS * self._random.uniform(2, 3)
        asyncio.get_running_loop().call_later(seconds, worker.pause, False)

    async def race_approvals(self) -> None:
        """Two workers send the same keyed message, and then answer its approval at one moment."""
        name, kind = (
            f"{self._random.getrandbits(48):x}",
            self._random.choice(["refund", "delegate"]),
        )
        await self._tell(f"race{name}", kind, f"job{name}", time.monotonic() + 0.3)

    async def race_messages(self) -> None:
        """Two workers each send a message of their own to a new session."""
        await self._tell(f"race{self._random.getrandbits(48):x}")

    async def cut(self) -> None:
        """Break all connections for a moment. A file has none, so it is locked instead."""
        seconds = self._random.choice([0.01, 0.01, 0.1, LEASE_SECONDS * 1.5])
        await self._keep_out(seconds if self._relay else seconds * 3)

    async def outage(self) -> None:
        """As `cut`, for 1 to 30 seconds."""
        await self._keep_out(next(self._outages))

    async def black_hole(self) -> None:
        """Drop all that the open connections carry from now on, without closing them."""
        self._relay.silence()

    async def full_disk(self) -> None:
        """Fill the store's disk for a while. A server may not survive that, so it is restarted."""
        with disk.filled(self._file.parent):
            await asyncio.sleep(self._random.uniform(0.3, 1))
        if self._server:
            await self.restart()

    async def skew(self) -> None:
        """Replace a worker by one whose clock is eight hours wrong."""
        self._workers.pop(self._random.randrange(WORKERS)).kill()
        self._hire(next(self._skews))

    async def failover(self) -> None:
        """Promote a replica that is in sync, while the workers write."""
        replica = await asyncio.to_thread(self._server.replica().__enter__)
        old, self._server = self._server, replica
        with ExitStack() as stack:
            stack.push(old)
            await asyncio.to_thread(old.fail_over, replica)
        self._switch(old.port)

    async def lagging_failover(self) -> None:
        """Promote a replica that lacks the latest writes, and note which those are."""
        replica = await asyncio.to_thread(self._server.replica().__enter__)
        old, self._server = self._server, replica
        with ExitStack() as stack:
            stack.push(old)
            await asyncio.to_thread(replica.promote)
            await asyncio.sleep(self._random.uniform(0.05, 0.4))
            self._relay.refusing = True
            self._relay.cut()
            await note_lag(self.url, self._moved(old.port), self._ledger)
            old.kill()
        self._switch(old.port)

    async def lose_reply(self) -> None:
        """Let an append reach the server, and cut its connection before the reply."""
        self._relay.lose_reply_to = b'"v":'
        await _until(lambda: self._relay.lose_reply_to is None)

    async def restart(self) -> None:
        """`kill -9` the server and start it again. For a file, kill all who have it open."""
        if self._server:
            await asyncio.to_thread(self._server.restart)
        else:
            self.stop_workers()
            self._hire()

    async def _keep_out(self, seconds: float) -> None:
        if self._relay:
            self._relay.refusing = True
            self._relay.cut()
            await asyncio.sleep(seconds)
            self._relay.refusing = False
        else:
            with closing(sqlite3.connect(self._file, timeout=0)) as db:
                await _until(lambda: _locks(db))
                await asyncio.sleep(seconds)

    def _moved(self, old_port: int) -> str:
        return self.url.replace(f"127.0.0.1:{old_port}", f"127.0.0.1:{self._server.port}")

    def _switch(self, old_port: int) -> None:
        self.url = self._moved(old_port)
        self._relay.redirect(self._server.port)
        self._relay.refusing = False

    def _hire(self, skew: float = 0) -> None:
        url = self._relay.url if self._relay else self.url
        while len(self._workers) < WORKERS:
            seed = self._random.getrandbits(48)
            self._workers.append(Worker(url, self._fenced, self._ledger, seed, skew))

    async def _awake(self, least: int) -> list[Worker]:
        await _until(lambda: sum(not worker.paused for worker in self._workers) >= least)
        awake = [worker for worker in self._workers if not worker.paused]
        return self._random.sample(awake, len(awake))

    async def _tell(self, *order: object) -> None:
        for worker in (await self._awake(2))[:2]:
            worker.orders.send(order)


def _locks(db: sqlite3.Connection) -> bool:
    with suppress(sqlite3.OperationalError):
        db.execute("BEGIN IMMEDIATE")
    return db.in_transaction


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.005)
