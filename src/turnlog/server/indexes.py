"""The first building of each index, which takes a while in a large store.

It has a task of its own, so that a screen need not wait for it, and does not end it by leaving.
"""

import asyncio
from contextlib import suppress

from turnlog import SessionBusy
from turnlog.feed.projection import Projection, catch_up
from turnlog.log.logs import Logs


class Build:
    """One index, on its way to having read every session.

    Attributes:
        share: How much of that is done, from 0 to 1. It is 1 only at the end.
    """

    def __init__(self, logs: Logs, projection: Projection) -> None:
        self.share = 0.0
        self.task = asyncio.create_task(self._run(logs, projection))

    async def wait(self, seconds: float | None = None) -> bool:
        """Wait for its end, or for so long. Returns whether it has ended, or raises its error."""
        if not self.task.done():
            await asyncio.wait([self.task], timeout=seconds)
        if self.task.done():
            self.task.result()
        return self.task.done()

    async def _run(self, logs: Logs, projection: Projection) -> None:
        while self.share < 1:
            with suppress(SessionBusy):  # another replica is building it
                await catch_up(logs, projection, progress=self._note)
                self.share = 1.0

    def _note(self, done: int, total: int) -> None:
        self.share = done / (total + 1)


class Indexes:
    """This process's builds."""

    def __init__(self) -> None:
        self._builds: dict[Projection, Build] = {}

    def build(self, logs: Logs, projection: Projection) -> Build:
        """The build of an index. It begins now, if there has been none or the last one failed."""
        build = self._builds.get(projection)
        if not build or (build.task.done() and build.share < 1):
            build = self._builds[projection] = Build(logs, projection)
        return build

    async def stop(self) -> None:
        """End the builds. The next one goes on where they were."""
        tasks = [build.task for build in self._builds.values()]
        self._builds.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
