"""The operation that reads the feed."""

from typing import Any

from msgspec import Struct

from turnlog.server.api.operation import Call, Operations
from turnlog.server.errors import HTTPError
from turnlog.session.events import feed_json

operations = Operations()


class FeedRequest(Struct, forbid_unknown_fields=True):
    """The reader's name, and the `receipt` of the batch before, which acknowledges it."""

    name: str
    receipt: str | None = None


class FeedPage(Struct):
    """Events as the log has them. There are none if the reader has caught up."""

    events: list[Any]
    receipt: str


@operations.at("POST", "/feed")
async def read_feed(call: Call, body: FeedRequest) -> FeedPage:
    """Read the next batch of every session's events. Only for operators with no scope."""
    if not call.caller.operator or call.caller.scope:
        raise HTTPError(403, "forbidden", "Only an operator with no scope may read the feed.")
    batch = await call.agent.feed_batch(body.name, receipt=body.receipt)
    return FeedPage(list(map(feed_json, batch.events)), batch.receipt)
