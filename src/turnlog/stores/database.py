"""A SQL database for tables that are derived from the logs, such as the search index."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

MAX_PARAMETERS = 500

Dialect = Literal["sqlite", "postgres"]
Statement = tuple[str, Sequence[Sequence[Any]]]
"""SQL, and the values for each time that it is run."""


class Database(ABC):
    """Runs SQL whose parameters are written `$1`, in either dialect. It fails with `StoreError`."""

    dialect: ClassVar[Dialect]

    @abstractmethod
    async def fetch(self, sql: str, *values: object) -> Sequence[Sequence[Any]]:
        """The rows of a query."""

    @abstractmethod
    async def write(self, statements: Sequence[Statement], *, erases: bool = False) -> None:
        """Run the statements in one transaction. With `erases`, leave no old copy in a file."""

    async def fetch_among(self, sql: str, values: Sequence[object]) -> list[Any]:
        """The rows of a query that ends in `IN`, for any number of values."""
        rows: list[Any] = []
        for start in range(0, len(values), MAX_PARAMETERS):
            some = values[start : start + MAX_PARAMETERS]
            markers = ", ".join(f"${n + 1}" for n in range(len(some)))
            rows += await self.fetch(f"{sql} ({markers})", *some)
        return rows
