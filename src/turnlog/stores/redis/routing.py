"""Sends each bucket's operations to the node that holds it. A lone server never redirects."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from turnlog.errors import Conflict
from turnlog.stores.pool import Pool
from turnlog.stores.redis.connection import (
    LOST,
    UNSETTLED,
    Address,
    Argument,
    Dialer,
    Link,
    Listener,
    Moved,
)
from turnlog.stores.watchers import Watchers


class Routes:
    """What redirections have taught this process about the nodes."""

    def __init__(self, seed: Address) -> None:
        self._nodes = [seed]
        self._holders: dict[int, Address] = {}

    @contextmanager
    def visit(self, bucket: int) -> Iterator[Address]:
        """The node to ask. If it fails, the next visit asks another who holds the bucket now."""
        node = self._holders.get(bucket) or self._nodes[0]
        try:
            yield node
        except Moved as moved:
            holder = self._holders[bucket] = moved.host or node[0], moved.port
            self._nodes = [*dict.fromkeys([*self._nodes, holder])]
            raise
        except Conflict:
            raise
        except BaseException:
            self._nodes = sorted(self._nodes, key=lambda other: other == node)
            self._holders = {b: n for b, n in self._holders.copy().items() if n != node}
            raise
        self._holders[bucket] = node

    async def subscribe(self, dialer: Dialer, prefix: str, watchers: Watchers[str]) -> Listener:
        """A listener on any node: a Cluster passes announcements to all of them."""
        with self.visit(0) as node:
            return Listener(await dialer.dial(node), prefix, watchers)


class Router:
    """One event loop's connections to the nodes."""

    def __init__(self, dialer: Dialer, routes: Routes, size: int) -> None:
        self._dialer, self._routes, self._size = dialer, routes, size
        self._pools: dict[Address, Pool[Link]] = {}

    async def run(
        self,
        bucket: int,
        keys: Sequence[str],
        arguments: Sequence[Argument],
        accept: Callable[[Any], Any],
    ) -> Any:
        """Run the script, and return what `accept` makes of its reply."""

        async def evaluate(link: Link) -> Any:
            return accept(await link.evaluate(keys, arguments))

        pause = 0.0
        while True:
            try:
                with self._routes.visit(bucket) as node:
                    return await self._pool(node).run(evaluate)
            except (Moved, *UNSETTLED):  # The script did not run. Its slot has moved, or is moving.
                await asyncio.sleep(pause)
                pause = 0.05

    async def aclose(self) -> None:
        for pool in list(self._pools.values()):
            await pool.aclose()

    def _pool(self, node: Address) -> Pool[Link]:
        if node not in self._pools:
            self._pools[node] = Pool(partial(self._dialer.dial, node), LOST, self._size)
        return self._pools[node]
