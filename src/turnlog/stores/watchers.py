"""Who waits for which log to change, on any loop of this process."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from turnlog.loops import after_fork
from turnlog.stores.forks import fork_safe_lock

Topic = TypeVar("Topic")

_lock = fork_safe_lock()
_all: WeakSet["Watchers[Any]"] = WeakSet()


class _Watcher:
    def __init__(self, wake: Callable[[], object]) -> None:
        self.loop = asyncio.get_running_loop()
        self.wake = wake
        self.stopped = False


class Watchers(Generic[Topic]):
    """Callbacks by topic. Any thread may wake them; each runs on the loop that added it."""

    def __init__(self) -> None:
        self._topics: dict[Topic, set[_Watcher]] = {}
        with _lock:
            _all.add(self)

    def __bool__(self) -> bool:
        return bool(self._topics)

    def topics(self) -> list[Topic]:
        """The topics that someone watches."""
        return list(self._topics)

    def add(self, topic: Topic, wake: Callable[[], object]) -> Callable[[], None]:
        """Call `wake` for each change to `topic`, until the returned function is called."""
        watcher = _Watcher(wake)
        with _lock:
            self._topics.setdefault(topic, set()).add(watcher)

        def stop() -> None:
            watcher.stopped = True
            with _lock:
                watchers = self._topics.get(topic, set())
                watchers.discard(watcher)
                if not watchers:
                    self._topics.pop(topic, None)

        return stop

    def wake(self, topics: Iterable[Topic]) -> None:
        """Wake the watchers of these topics, with one call to each loop."""
        if not self._topics:
            return
        by_loop = defaultdict(list)
        with _lock:
            for topic in topics:
                for watcher in tuple(self._topics.get(topic, ())):
                    by_loop[watcher.loop].append(watcher)
        for loop, watchers in by_loop.items():
            call_on(loop, _deliver, watchers)

    def wake_all(self) -> None:
        """Wake everyone, because changes may have been missed."""
        self.wake(self.topics())


def call_on(loop: asyncio.AbstractEventLoop, call: Callable[..., object], *args: object) -> None:
    """Schedule a call from any thread. A loop that has closed no longer wants it."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(call, *args)


def _deliver(watchers: list[_Watcher]) -> None:
    for watcher in watchers:
        try:
            if not watcher.stopped:
                watcher.wake()
        except Exception as error:
            watcher.loop.call_exception_handler({"message": "A watcher failed", "exception": error})


def _forget_parents_watchers() -> None:
    for watchers in _all:
        watchers._topics.clear()


after_fork(_forget_parents_watchers)
