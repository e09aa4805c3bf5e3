"""The operation that has an index built, and says how far that is."""

from typing import Literal

from msgspec import Struct

from turnlog.feed.search import SEARCH
from turnlog.reports.tables import REPORT_TABLES
from turnlog.server.api.operation import Call, Operations

operations = Operations()

PATIENCE_SECONDS = 0.5


class IndexName(Struct):
    name: Literal["search", "report"] = "search"


class IndexProgress(Struct):
    """How much of the index is built, from 0 to 1."""

    share: float


@operations.at("GET", "/index")
async def build_index(call: Call, query: IndexName) -> IndexProgress:
    """Have the index of searches or of reports built, and say within a moment how far it is.

    The first search or report of a large store waits for that. To show progress, ask until it is 1.
    """
    if query.name == "report":
        call.require_operator("see reports")
    projection = SEARCH if query.name == "search" else REPORT_TABLES
    build = call.service.indexes.build(call.agent._logs, projection)
    await build.wait(PATIENCE_SECONDS)
    return IndexProgress(build.share)
