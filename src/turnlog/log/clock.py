"""The store's clock, by which deadlines are set and checked."""

import time
from collections.abc import Callable

from turnlog.stores.protocol import Page

# A page's time is as old as the page's journey. A worker's clock that is this close is the better.
AGREEMENT_SECONDS = 0.5

Clock = Callable[[], float]


def local() -> float:
    """The time on this worker's clock, in Unix seconds."""
    return time.time()


def clock_of(page: Page) -> Clock:
    """The clock of the store that has just given this page."""
    if page.now is None or abs(page.now - local()) < AGREEMENT_SECONDS:
        return local
    offset = page.now - time.monotonic()
    return lambda: time.monotonic() + offset
