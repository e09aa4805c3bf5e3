"""The runs that clients have named, so that a Stop that comes late can be told from the rest."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from turnlog.server.access import Caller

REMEMBERED = 10_000


class RunIds:
    """The latest runs that this process has served."""

    def __init__(self) -> None:
        self._is_over: OrderedDict[int, bool] = OrderedDict()

    def is_over(self, caller: Caller, session: str, id: str) -> bool | None:
        """Whether the run has ended, or `None` if this process cannot tell."""
        return self._is_over.get(hash((caller.person, session, id)))

    @contextmanager
    def serving(self, caller: Caller, session: str, id: str) -> Iterator[None]:
        """The run lasts for the block. If its client leaves before the end, it is forgotten."""
        run = hash((caller.person, session, id))
        self._is_over[run] = False
        if len(self._is_over) > REMEMBERED:
            self._is_over.popitem(last=False)
        try:
            yield
        finally:
            self._is_over.pop(run, None)
        self._is_over[run] = True
