"""What every family of verbs stands on: a store, and the terms on which it is written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Self

from turnlog.errors import InvalidInput, StoreError
from turnlog.feed.opened import OpenFeed
from turnlog.log.logs import Logs
from turnlog.log.scoped import ScopedLogs
from turnlog.runtime.booking import close_owed
from turnlog.runtime.inputs import labels_of
from turnlog.runtime.writer import writing
from turnlog.session.commands import Command
from turnlog.session.labels import LabelScope
from turnlog.session.messages import Message
from turnlog.stores import open_store
from turnlog.stores.protocol import Key, Store
from turnlog.streaming.observers import Delivery, Observer
from turnlog.sync import Blocking

if TYPE_CHECKING:
    from turnlog.feed.subscription import Subscription

DEFAULT_USER = "default"


class Connected:
    """A store, with this process's cache and observers. `Sessions` describes the arguments."""

    def __init__(
        self,
        store: str | Store | None = None,
        *,
        observers: Sequence[Observer] = (),
        lease_seconds: float = 15.0,
        busy_seconds: float = 60.0,
        store_retry_seconds: float = 3.0,
    ) -> None:
        if not lease_seconds > 0:
            raise InvalidInput(f"lease_seconds must be above 0, not {lease_seconds!r}.")
        for observer in observers:
            if not hasattr(observer, "observe"):
                raise InvalidInput(
                    f"{type(observer).__name__} has no `observe` method. If it is a Middleware, "
                    "as OpenTelemetry is, pass it in middleware=."
                )
        self._deliveries = [_delivery(observer) for observer in observers]
        self._subscriptions = [d for d in self._deliveries if not isinstance(d, Delivery)]
        if len({each.name for each in self._subscriptions}) < len(self._subscriptions):
            raise InvalidInput("Two observers have the same name. Give each its own name=.")
        self._open_feeds: set[OpenFeed] = set()
        listeners = [delivery.put for delivery in self._deliveries]
        terms = (lease_seconds, busy_seconds, store_retry_seconds)
        self._logs = Logs(open_store(store), *terms, listeners)
        if self._subscriptions:
            self._logs.before_write = self._subscribe

    @property
    def store(self) -> Store:
        """Where the sessions live."""
        return self._logs.store

    @property
    def sync(self) -> Blocking:
        """Every verb as a blocking call, for code without asyncio: `agent.sync.history(...)`."""
        return Blocking(self)

    def scoped(self, labels: Mapping[str, str], *, owner: str | None = None) -> Self:
        """Keep to the sessions that have some labels, such as one tenant's.

        Args:
            labels: A session that is begun or written in the scope gets these, for good.
            owner: A user whose sessions it also reaches if they only lack a label.

        Returns:
            A copy of this object, for which other sessions do not exist.

        Raises:
            InvalidInput: There is no label, or the object has a scope already.
        """
        if self._logs.scope or not (checked := labels_of(labels)):
            raise InvalidInput(
                "A scope needs at least one label, and cannot be put within another."
            )
        scoped = copy(self)
        scoped._logs = ScopedLogs(self._logs, LabelScope(checked, owner))
        scoped._open_feeds = set()  # or to close it would end this object's
        return scoped

    async def aclose(self) -> None:
        """Flush the observers, and close feeds and connections. The object may be used again."""
        for feed in self._open_feeds.copy():
            await feed.aclose()
        await close_owed(self._logs)
        for delivery in self._deliveries:
            await delivery.aclose()
        await self.store.aclose()

    async def __aenter__(self) -> Self:
        await self._resume_observers()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _subscribe(self, logs: Logs) -> None:
        """Have the observers that have a name read the feed."""
        for subscription in self._subscriptions:
            await subscription.start(logs)

    async def _resume_observers(self) -> None:
        """Deliver what is owed from before, without waiting for a write."""
        with suppress(StoreError):  # the first write tries again, and says what is wrong
            await self._subscribe(self._logs.unscoped)

    async def _apply(self, key: Key, command: Command) -> None:
        async with writing(self._logs, key) as writer:
            await writer.apply(command)

    async def _screened(self, key: Key, messages: list[Message]) -> list[Message]:
        """Messages from outside, as the guards leave them. Only an `Agent` has any."""
        return messages


def _delivery(observer: Observer) -> "Delivery | Subscription":
    if not isinstance(name := getattr(observer, "name", None), str):
        return Delivery(observer)
    from turnlog.feed.subscription import Subscription

    return Subscription(observer, name)
