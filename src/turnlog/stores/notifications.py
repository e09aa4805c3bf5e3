"""Turns a server's notifications into wake-ups, over one connection for the whole process."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from turnlog.backoff import pause
from turnlog.loops import background_loop
from turnlog.stores.endpoint import Endpoint
from turnlog.stores.keys import channel
from turnlog.stores.pool import Connection
from turnlog.stores.watchers import Watchers

logger = logging.getLogger("turnlog")

_LOOP = "notifications"


class Subscription(Connection, Protocol):
    """A connection on which the server announces changes."""

    async def deliver(self) -> NoReturn:
        """Wake watchers as changes come, and raise when the connection is lost."""

    async def update(self, add: set[str], drop: set[str]) -> None:
        """Change the channels. Return only when the server has answered, even with no change."""


class Notifications:
    """Keeps a subscription standing while anyone watches, and wakes them all after a gap."""

    def __init__(
        self,
        endpoint: Endpoint,
        subscribe: Callable[[Watchers[str]], Coroutine[Any, Any, Subscription]],
    ) -> None:
        self._endpoint, self._subscribe = endpoint, subscribe
        self._watchers = Watchers[str]()
        self._channels: set[str] = set()
        self._more = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def watch(self, topic: str, wake: Callable[[], object]) -> Callable[[], None]:
        """See `Store.watch`."""
        stop = self._watchers.add(topic, wake)
        background_loop(_LOOP).call_soon_threadsafe(self._want, channel(topic))
        return stop

    async def aclose(self) -> None:
        """Close the connection, unless someone still watches."""
        if self._task:
            closing = asyncio.run_coroutine_threadsafe(self._close(), background_loop(_LOOP))
            await asyncio.wrap_future(closing)

    def _running(self) -> asyncio.Task[None] | None:
        task = self._task  # After a fork, it is the parent's.
        ours = task and task.get_loop() is asyncio.get_running_loop()
        return task if task and ours and not task.done() and not task.cancelling() else None

    def _want(self, name: str) -> None:
        if not self._running():
            self._channels, self._more = set(), asyncio.Event()
            self._task = asyncio.create_task(self._run())
        elif name not in self._channels:
            self._more.set()

    async def _close(self) -> None:
        if (task := self._running()) and not self._watchers:
            task.cancel()
            await asyncio.wait([task])

    async def _run(self) -> None:
        failures = 0  # of tries to connect: a server that only refuses to notify is polled briskly
        while self._watchers:
            try:
                failures += 1
                subscription = await self._endpoint.bounded(self._subscribe(self._watchers))
                failures = 0
                await self._follow(subscription)
            except Exception:
                logger.debug("Lost notifications from %s", self._endpoint.name, exc_info=True)
                self._watchers.wake_all()  # Until a subscription stands again, this is a poll.
                await asyncio.sleep(pause(max(failures, 1), 0.25, 2))

    async def _follow(self, subscription: Subscription) -> None:
        self._channels = set()
        try:
            async with asyncio.TaskGroup() as tasks:
                delivery = tasks.create_task(subscription.deliver())
                await self._maintain(subscription)
                delivery.cancel()
        finally:
            await subscription.abort()

    async def _maintain(self, subscription: Subscription) -> None:
        """Keep the channels current until none is wanted. A quiet spell tests the connection."""
        loop = asyncio.get_running_loop()
        period, drop_at = self._endpoint.timeout / 2, 0.0
        while True:
            self._more.clear()
            wanted = set(map(channel, self._watchers.topics()))
            add, drop = wanted - self._channels, set[str]()
            if loop.time() >= drop_at:
                if not wanted:
                    return
                drop, drop_at = self._channels - wanted, loop.time() + period
                self._channels -= drop
            await self._endpoint.bounded(subscription.update(add, drop))
            self._channels |= add
            self._watchers.wake(t for t in self._watchers.topics() if channel(t) in add)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(drop_at):
                    await self._more.wait()
