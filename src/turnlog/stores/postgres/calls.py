"""One event loop's calls of the store's functions. Those made together are one statement."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count, islice
from typing import Any, TypeVar

from turnlog.stores.batching import Batcher
from turnlog.stores.pool import Pool
from turnlog.stores.postgres.connection import LOST, REFUSED, Link

T = TypeVar("T")

Arguments = tuple[Any, ...]  # the first is the session, whose lock the function may take


class Calls:
    """A pool, and a batcher on it for each function."""

    def __init__(self, pool: Pool[Link]) -> None:
        self.pool = pool
        self._batchers: dict[str, Batcher[Link, Arguments]] = {}

    async def run(self, function: str, arguments: Arguments, accept: Callable[[list[Any]], T]) -> T:
        """What `accept` makes of the function's rows."""
        if function not in self._batchers:
            one, many = partial(_call, function), partial(_call_many, function)
            self._batchers[function] = Batcher(self.pool, one, many)
        sends = sum([len(value) for value in arguments if type(value) is bytes])
        return await self._batchers[function].run(arguments, accept, sends)

    async def aclose(self) -> None:
        await self.pool.aclose()


async def _call(function: str, link: Link, arguments: Arguments) -> list[Any]:
    return await link.call(_statement(function, len(arguments), 1), *arguments)


async def _call_many(function: str, link: Link, calls: list[Arguments]) -> list[Any]:
    """Sessions are locked in order, so that two statements cannot deadlock."""
    order = sorted(range(len(calls)), key=lambda place: calls[place][0])
    values = [value for place in order for value in calls[place]]
    try:
        rows = await link.call(_statement(function, len(calls[0]), len(calls)), *values)
    except LOST:
        raise
    except REFUSED as error:  # all were rolled back, and one's fault must not fail the others
        return [error] * len(calls)
    replies: list[list[Any]] = [[] for _ in calls]
    for row in rows:
        replies[order[row[-1]]].append(row)
    return replies


@cache
def _statement(function: str, arguments: int, calls: int) -> str:
    """The last column of each row says which of the calls gave it."""
    parameters = (f"${number}" for number in count(1))
    return " UNION ALL ".join(
        f"SELECT *, {call} FROM {function}({', '.join(islice(parameters, arguments))})"
        for call in range(calls)
    )
