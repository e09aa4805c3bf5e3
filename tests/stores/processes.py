"""Runs a test's function in a process of its own."""

import asyncio
import multiprocessing
import os
import signal
import traceback

from turnlog.threads import in_thread

# A fork server is nearly as quick as a fork, and brings none of pytest's threads along.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["turnlog.agent", "turnlog.testing", "asyncpg", "redis.asyncio"])


class Child:
    """Starts `await function(*arguments)` elsewhere. Leaving the `with` block kills it."""

    def __init__(self, function, *arguments, context=context):
        self._outcome, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(sender, function, arguments))
        self._process.start()
        sender.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._outcome.close()

    async def result(self):
        """What the function returned or raised."""
        # Not in the default executor, whose few threads would hide the failure of a later child.
        failed, value = await in_thread(self._outcome.recv)
        if failed:
            raise value
        return value

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)


async def elsewhere(function, *arguments, **options):
    """The result of `await function(*arguments)` in another process."""
    with Child(function, *arguments, **options) as child:
        return await child.result()


async def together(count, function, *arguments):
    """The results of `await function(barrier, number, *arguments)` in `count` processes."""
    barrier = context.Barrier(count, timeout=120)
    return await asyncio.gather(
        *(elsewhere(function, barrier, n, *arguments) for n in range(count))
    )


def _run(sender, function, arguments):
    try:
        sender.send((False, asyncio.run(function(*arguments))))
    except Exception as error:
        error.add_note(traceback.format_exc())
        sender.send((True, error))
