"""Reading all sessions at once: the feed, and the search that is built from it."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Unpack

from turnlog.errors import InvalidInput, SessionBusy, StoreError
from turnlog.feed.opened import OpenFeed
from turnlog.feed.projection import Progress, Projection, catch_up, forget, in_use
from turnlog.feed.reading import SESSIONS, FeedBatch, batches, holding, reader_name, tracker_of
from turnlog.feed.search import SEARCH, conditions_of, matches
from turnlog.feed.worklist import WORKLIST
from turnlog.log.titles import with_titles
from turnlog.reports.tables import REPORT_TABLES
from turnlog.session.events import FeedEvent
from turnlog.stores.changes import OWN_PREFIX
from turnlog.stores.protocol import Key, SessionInfo
from turnlog.verbs.connected import Connected
from turnlog.verbs.filters import Filters, query_of

logger = logging.getLogger("turnlog")

POLL_SECONDS = 0.1
FORGET_SECONDS = 2.0

PROJECTIONS: tuple[Projection, ...] = (SEARCH, REPORT_TABLES, WORKLIST)


class Feeding(Connected):
    """The verbs that stand on the feed."""

    async def feed(
        self, name: str, *, follow: bool = True, on_wait: Callable[[], object] | None = None
    ) -> AsyncGenerator[list[FeedEvent], None]:
        """Read the durable events of all sessions, from where this name left off.

        Each event comes at least once, and in order within its session. Asking for the next batch
        acknowledges the last. While another process reads the name, this waits. Closing the feed
        or the agent ends it, and frees the name.

        Args:
            name: The reader's name. A new name starts from the beginning.
            follow: Whether to wait for new events for ever. If not, it ends when it has caught up.
            on_wait: Called once, if it has to wait for another reader of the name.

        Yields:
            Batches of events. A session that is deleted gives the event `deleted`. Drop repeats
            by each event's `feed_id`.

        Raises:
            StoreError: The store is away at the start, or later for `busy_seconds`.
        """
        self._require_no_scope()
        logs, name = self._logs, reader_name(name)
        patience = math.inf if follow else logs.busy_seconds
        reading = batches(logs, name, reads_past=True, patience=patience, on_wait=on_wait)
        async with aclosing(OpenFeed(reading, self._open_feeds)) as feed:
            async for batch in feed:
                if batch.events:
                    try:
                        yield batch.events
                    except asyncio.CancelledError:  # by `asyncio.run`, which lets it await no more
                        feed.leave_to_loop()
                        raise
                elif follow:
                    await asyncio.sleep(POLL_SECONDS)
                else:
                    return

    async def feed_batch(self, name: str, *, receipt: str | None = None) -> FeedBatch:
        """Read one batch of `feed`, for a reader that keeps nothing open.

        Args:
            name: The reader's name.
            receipt: That of the batch before. Without it, that batch comes again.

        Returns:
            The batch's `events`, of which there may be none, and its `receipt`.

        Raises:
            SessionBusy: Another process is reading the name.
        """
        self._require_no_scope()
        logs, name = self._logs, reader_name(name)
        feed = batches(logs, name, reads_past=True, patience=0, receipt=receipt, marks=SESSIONS)
        async with aclosing(feed):
            return await anext(feed)

    async def feeds(self) -> list[str]:
        """List the readers of the feed.

        Returns:
            Their names, those of observers included.
        """
        self._require_no_scope()
        names = (reader.name for reader in await tracker_of(self._logs).readers())
        return sorted(name for name in names if not name.startswith(OWN_PREFIX))

    async def drop_feed(self, name: str) -> None:
        """Forget a reader of the feed, and all that the store keeps for it.

        Args:
            name: The reader's name.

        Raises:
            SessionBusy: A process is reading it.
            InvalidInput: There is no such reader.
        """
        logs = self._logs
        if name not in await self.feeds():
            raise InvalidInput(f"The feed has no reader {name!r:.80}.")
        async with holding(logs.store, name, logs.lease_seconds, 0):
            await tracker_of(logs).drop(name)

    async def search(
        self,
        text: str,
        *,
        hidden: bool = True,
        failed_tool: str | None = None,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> list[SessionInfo]:
        """Find the sessions that hold every word of a text.

        It sees all that was committed before it began. The first search of a store builds the
        index.

        Args:
            text: Words, codes or Chinese, in any case. Nothing in it is query syntax.
            hidden: Whether to look in what end users may not see: tools' arguments and results,
                system messages and sub-agents.
            failed_tool: Only sessions in which a call of this tool ended as `error` or `unknown`.
                With this, the text may be empty.
            progress: As for `reindex`, while the index catches up.
            **filters: The keywords that `Filters` describes.

        Returns:
            One page of sessions, latest first.

        Examples:
            ```python
            agent = Agent(ScriptedModel("I will look into it."))
            await agent.run("Please move BK-20931 to Friday", session="s1")
            assert [info.session for info in await agent.search("bk-20931")] == ["s1"]
            ```
        """
        logs, query = self._logs, query_of(filters)
        conditions = conditions_of(
            text, logs.narrowed(query), hidden=hidden, failed_tool=failed_tool
        )
        if not conditions:
            return []
        found: list[SessionInfo] = []
        db = await catch_up(logs, SEARCH, progress=progress)
        async with aclosing(matches(db, conditions, query)) as matching:
            async for info in matching:
                if not logs.scope or logs.scope.admits(info.labels, info.user):
                    found.append(info)
                if len(found) == query.limit:
                    break
        return await with_titles(logs, found)

    async def reindex(self, *, resume: bool = False, progress: Progress | None = None) -> None:
        """Build the search index, and the other derived tables, anew from the logs.

        Args:
            resume: Keep what they hold, and only catch up, as after an interruption.
            progress: Called with the number of sessions that are done, and of how many.
        """
        self._require_no_scope()
        for projection in PROJECTIONS:
            await catch_up(self._logs, projection, progress=progress, rebuild=not resume)

    async def _refresh_projections(self) -> None:
        """Have the derived tables that exist catch up, so that they hold nothing that is gone."""
        for projection in await in_use(self._logs, PROJECTIONS):
            db = await catch_up(self._logs, projection)
            if purges := projection.purges(db.dialect):
                await db.write([(sql, [()]) for sql in purges], erases=True)

    async def _unindex(self, key: Key) -> None:
        """Take a deleted session out of the derived tables. Their next use would do it too."""
        try:
            for projection in await in_use(self._logs, PROJECTIONS):
                await forget(self._logs, projection, key, FORGET_SECONDS)
        except (StoreError, SessionBusy) as error:
            logger.warning("%r stays in the index until that is next used: %s", key.session, error)

    def _require_no_scope(self) -> None:
        if self._logs.scope:
            raise InvalidInput("The feed has every session, so it cannot be used within a scope.")
