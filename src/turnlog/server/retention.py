"""A retention period, and the loop by which a server applies it."""

import asyncio
import logging
from dataclasses import KW_ONLY, dataclass
from typing import NoReturn

from turnlog import InvalidInput, Sessions

logger = logging.getLogger("turnlog.server")


@dataclass(frozen=True)
class Retention:
    """How long a server keeps sessions after their last write. Any number of servers may apply it.

    Attributes:
        waiting: Also delete those that wait for an answer or a timer, or whose worker has died.
        notes: Also delete a user's notes, when the last of their sessions goes.
        every: Seconds between two passes. The first is at the start.
    """

    seconds: float
    _: KW_ONLY
    waiting: bool = False
    notes: bool = False
    every: float = 3600

    def __post_init__(self) -> None:
        for name, value in ("seconds", self.seconds), ("every", self.every):
            if type(value) not in (int, float) or not value > 0:
                raise InvalidInput(
                    f"A retention's `{name}` must be a number above 0, not {value!r}."
                )

    async def enforce(self, sessions: Sessions) -> NoReturn:
        """Delete what is too old, now and for ever, whether the store is up or not.

        Args:
            sessions: The agent or the `Sessions` whose store is pruned.
        """
        while True:
            try:
                if count := await sessions.prune(
                    self.seconds, waiting=self.waiting, notes=self.notes
                ):
                    logger.info("The retention period has deleted %d sessions.", count)
            except Exception:
                logger.exception("The retention period could not be applied")
            await asyncio.sleep(self.every)
