"""Event loops: the shared background ones, and resources that belong to a single loop."""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from functools import cache
from typing import Any, Generic, TypeVar

T = TypeVar("T")

EXIT_SECONDS = 30.0

_unfinished: set[asyncio.Task[None]] = set()
_loops: dict[str, asyncio.AbstractEventLoop] = {}
_inherited: list[object] = []


def background_loop(
    name: str, new: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
) -> asyncio.AbstractEventLoop:
    """The loop called `name`, on a daemon thread that starts at first use in each process."""
    if name not in _loops:
        loop = new()
        if _loops.setdefault(name, loop) is loop:
            threading.Thread(target=loop.run_forever, name=f"turnlog-{name}", daemon=True).start()
        else:
            loop.close()
    return _loops[name]


def is_shared(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether work can be handed to this loop: it is the running one, or a background one."""
    return loop is asyncio.get_running_loop() or loop in _loops.values()


async def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await work that belongs to a loop for which `is_shared` holds."""
    if loop is asyncio.get_running_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def _forget_loops() -> None:
    # Collecting a parent's loop would unregister its sockets from the selector that both share.
    _inherited.extend(_loops.values())
    _loops.clear()


def finish_before_exit(task: asyncio.Task[None]) -> None:
    """Have a program that uses the blocking verbs wait for this task, for a while, as it exits."""
    if task.get_loop() in _loops.values():
        _wait_early_at_exit()
        _unfinished.add(task)
        task.add_done_callback(_unfinished.discard)


@cache
def _wait_early_at_exit() -> None:
    """`atexit` runs too late for a task that needs an executor, or an MCP server.

    Executors are shut down by this earlier hook, in which the last to register runs first.
    """
    with suppress(RuntimeError):  # the program is exiting already
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_wait_for_unfinished)  # type: ignore[attr-defined]


def _wait_for_unfinished() -> None:
    for loop in {task.get_loop() for task in _unfinished.copy()}.intersection(_loops.values()):
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_finish(), loop).result(EXIT_SECONDS)
    _unfinished.clear()


async def _finish() -> None:
    while tasks := [
        task for task in _unfinished.copy() if task.get_loop() is asyncio.get_running_loop()
    ]:
        await asyncio.wait(tasks)


@atexit.register
def _close_resources() -> None:
    _wait_for_unfinished()  # those of threads that outlived the main one
    for loop in list(_loops.values()):
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(2)


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child, on systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


after_fork(_forget_loops)


def never_finalize(resource: object) -> None:
    """Keep an object alive even as the interpreter exits, which no ordinary reference does."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


class PerLoop(Generic[T]):
    """A resource, such as a connection pool, opened once for each event loop that asks for it.

    It is closed by `aclose`, or else when its loop shuts down. A forked child has new loops, so
    it never shares a connection with its parent. `connect` returns a class-based context manager:
    a loop that shuts down would close a generator-based one a second time.
    """

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._connect = connect
        self._pid = os.getpid()
        self._open: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[T, None]]] = {}

    async def get(self) -> T:
        """This loop's resource. A failure to open it is not remembered."""
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            self._disown_parents()
            holder = self._hold(loop)
            resource = await anext(holder)
            if self._open.setdefault(loop, (resource, holder))[1] is not holder:
                await holder.aclose()
        return self._open[loop][0]

    async def aclose(self, unless: Callable[[], object] = lambda: False) -> None:
        """Close the resource on every loop that still runs. The next `get` opens it again.

        `unless` is asked on each of those loops, so that its answer still holds at the close.
        """
        self._disown_parents()
        for loop in list(self._open):
            if is_shared(loop):
                await run_on(loop, self._close(loop, unless))

    async def _close(self, loop: asyncio.AbstractEventLoop, unless: Callable[[], object]) -> None:
        if loop in self._open and not unless():
            await self._open[loop][1].aclose()

    def _disown_parents(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(self._open)
            self._pid, self._open = os.getpid(), {}

    async def _hold(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[T, None]:
        # A generator, because a loop that shuts down closes its generators.
        async with self._connect() as resource:
            try:
                yield resource
            finally:
                if loop in self._open and self._open[loop][0] is resource:
                    del self._open[loop]
