"""Giving events to an observer until it takes them, each time as the store holds them then."""

import asyncio
import logging
from contextvars import ContextVar
from typing import Any, cast

from turnlog.backoff import pauses
from turnlog.feed.rereading import reread
from turnlog.session.events import FeedEvent
from turnlog.stores.protocol import Store
from turnlog.streaming.observers import Observer

logger = logging.getLogger("turnlog")

# Not an argument of `observe`, so that it also reaches an observer that another one wraps.
_offered: ContextVar[tuple[Store, list[FeedEvent]] | None] = ContextVar("offered", default=None)


class _Outdated(Exception):
    """Some of the events that an observer holds have been redacted or deleted."""

    def __init__(self, current: list[FeedEvent]) -> None:
        self.current = current


async def offer(observer: Observer, name: str, store: Store, events: list[FeedEvent]) -> None:
    """Return once the observer has taken these freshly read events, or none of them is left."""
    waits, known = pauses(0.1, 60), events
    while events:
        token = _offered.set((store, known))
        try:
            await observer.observe(cast(Any, events.copy()))
            return
        except _Outdated as outdated:
            known = outdated.current  # a copy of our own, since an observer may change what it gets
        except Exception:
            logger.exception("The observer %r failed, and gets its batch again", name)
            await asyncio.sleep(next(waits))
        finally:
            _offered.reset(token)
        events = await reread(store, known)


async def require_current() -> None:
    """For an observer that has waited: end its `observe` if the store has erased what it holds.

    It is then called again with what is left. Events that are not from the feed are not checked.
    """
    if offered := _offered.get():
        store, known = offered
        if (current := await reread(store, known)) != known:
            raise _Outdated(current)
