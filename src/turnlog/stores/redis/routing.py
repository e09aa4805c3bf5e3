"""Sends each bucket's operations to the node that holds it. A lone server never redirects."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from turnlog.backoff import pause
from turnlog.errors import Conflict
from turnlog.stores.batching import Batcher
from turnlog.stores.pool import Pool, PoolTerms
from turnlog.stores.redis.connection import (
    LOST,
    UNSETTLED,
    Address,
    Dialer,
    Link,
    Listener,
    Moved,
    Operation,
)
from turnlog.stores.watchers import Watchers


class Routes:
    """What redirections have taught this process about the nodes."""

    def __init__(self, seed: Address) -> None:
        self._nodes = [seed]
        self._holders: dict[int, Address] = {}

    def holder(self, bucket: int) -> Address:
        """The node that holds the bucket, as far as this process knows."""
        return self._holders.get(bucket) or self._nodes[0]

    @contextmanager
    def visit(self, bucket: int) -> Iterator[Address]:
        """The node to ask. If it fails, the next visit asks another who holds the bucket now."""
        node = self.holder(bucket)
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

    def __init__(self, dialer: Dialer, routes: Routes, terms: PoolTerms) -> None:
        self._dialer, self._routes, self._terms = dialer, routes, terms
        self._batchers: dict[Address, Batcher[Link, Operation]] = {}

    async def run(
        self,
        operation: Operation,
        accept: Callable[[Any], Any] = lambda reply: reply,
        sends: int = 0,
    ) -> Any:
        """Run the script, and return what `accept` makes of its reply."""
        redirections, deadline = 0, math.inf
        while True:
            try:
                with self._routes.visit(operation.bucket) as node:
                    return await self._batcher(node).run(operation, accept, sends)
            except (Moved, *UNSETTLED):  # The script did not run. Its slot has moved, or is moving.
                deadline = min(deadline, time.monotonic() + self._terms.endpoint.timeout)
                if time.monotonic() >= deadline:
                    raise
                redirections += 1
                await asyncio.sleep(pause(redirections, 0.002, 0.1))

    async def run_many(self, operations: Sequence[Operation]) -> dict[int, Any]:
        """The replies by bucket to one operation for each, with one round trip to each node."""
        by_node = defaultdict(list)
        for operation in operations:
            by_node[self._routes.holder(operation.bucket)].append(operation)
        parts = await asyncio.gather(*map(self._run_together, by_node.values()))
        return {bucket: reply for part in parts for bucket, reply in part.items()}

    async def _run_together(self, operations: list[Operation]) -> dict[int, Any]:
        with self._routes.visit(operations[0].bucket) as node:
            pool = self._batcher(node).pool
            replies = await pool.run(lambda link: link.evaluate_many(operations))
        found = {op.bucket: reply for op, reply in zip(operations, replies, strict=True)}
        failed = [op for op in operations if isinstance(found[op.bucket], Exception)]
        again = await asyncio.gather(*map(self.run, failed))  # alone, each follows its redirection
        return found | {op.bucket: reply for op, reply in zip(failed, again, strict=True)}

    async def aclose(self) -> None:
        for batcher in list(self._batchers.values()):
            await batcher.aclose()

    def _batcher(self, node: Address) -> Batcher[Link, Operation]:
        if node not in self._batchers:
            pool = Pool(partial(self._dialer.dial, node), LOST, self._terms)
            self._batchers[node] = Batcher(pool, Link.evaluate, Link.evaluate_many)
        return self._batchers[node]
