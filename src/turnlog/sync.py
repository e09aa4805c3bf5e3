"""Every verb as a blocking call, on one background loop."""

import asyncio
import concurrent.futures
import inspect
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, Self, TypeVar

from turnlog.errors import TurnlogError
from turnlog.loops import background_loop
from turnlog.runtime.stream import StartedTurn, Stream

T = TypeVar("T")

INTERRUPT_SECONDS = 10.0


def block_on(start: Callable[[], Awaitable[T]]) -> T:
    """Run a coroutine with the caller's context variables. Ctrl-C cancels it in good order."""
    loop = background_loop("sync")  # not uvloop, on which tools' subprocesses behave otherwise
    with suppress(RuntimeError):
        if asyncio.get_running_loop() is loop:
            raise TurnlogError(
                "A blocking verb would deadlock here. In async code, await the verb."
            )
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    tasks: list[asyncio.Task[None]] = []

    async def run() -> None:
        try:
            outcome.set_result(await start())
        except BaseException as error:
            outcome.set_exception(error)

    loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())))
    try:
        return outcome.result()
    except KeyboardInterrupt:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        concurrent.futures.wait([outcome], INTERRUPT_SECONDS)
        raise


class Blocking:
    """An object's async methods as blocking ones. An async iterator becomes a plain one."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not inspect.ismethod(member):
            return member

        async def call(args: Any, kwargs: Any) -> Any:
            value = member(*args, **kwargs)
            value = await value if inspect.isawaitable(value) else value
            if isinstance(value, AsyncIterator):
                return BlockingIterator(value)
            return Blocking(value) if isinstance(value, StartedTurn) else value

        return lambda *args, **kwargs: block_on(lambda: call(args, kwargs))


class BlockingIterator(Blocking, Iterator[Any]):
    """A stream, or a follower, to read with a plain `for`. It is also a context manager."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self._taken: deque[Any] = deque()

    def __next__(self) -> Any:
        if not self._taken:
            block_on(self._take)
        if not self._taken:
            raise StopIteration
        return self._taken.popleft()

    async def _take(self) -> None:
        with suppress(StopAsyncIteration):
            self._taken.append(await anext(self._target))
        if isinstance(self._target, Stream):  # a hand-off between threads costs more than an event
            self._taken.extend(self._target.ready())

    def close(self) -> None:
        """Stop reading. That cancels a stream's turn."""
        block_on(self._target.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
