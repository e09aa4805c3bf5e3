"""The pauses between tries, for every part that tries again: models, stores and webhooks."""

import random
from collections.abc import Iterator
from itertools import count


def pause(attempt: int, first: float, longest: float) -> float:
    """Seconds to wait after the failure of try number `attempt`, counted from 1.

    The pause doubles from `first` up to `longest`, less up to a quarter of jitter, so that callers
    who failed together do not come back together.
    """
    return min(first * 2.0 ** min(attempt - 1, 64), longest) * random.uniform(0.75, 1)


def pauses(first: float, longest: float) -> Iterator[float]:
    """The pause after each failure in turn, without end."""
    return (pause(attempt, first, longest) for attempt in count(1))
