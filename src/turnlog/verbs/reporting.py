"""What was spent, and how turns went."""

from collections.abc import Iterable, Mapping

from turnlog.errors import InvalidInput
from turnlog.feed.projection import Progress, catch_up
from turnlog.log.logs import read_known
from turnlog.reports.query import Selection, groupings_of, report_of, usage_of
from turnlog.reports.rows import Report
from turnlog.reports.tables import REPORT_TABLES
from turnlog.runtime.booking import store_owed
from turnlog.runtime.inputs import Time, key_of, labels_of, name_of, time_of
from turnlog.session.entries import charges_of
from turnlog.session.usage import Usage
from turnlog.verbs.connected import DEFAULT_USER, Connected


class Reporting(Connected):
    """The verbs that add up what sessions hold. They see all that was committed before them."""

    async def usage(
        self,
        session: str | None = None,
        *,
        user: str | None = None,
        labels: Mapping[str, str | int] | None = None,
        since: Time | None = None,
        until: Time | None = None,
    ) -> Usage:
        """Add up the tokens and dollars that were spent, counting each request once.

        Rewound turns count. What a fork has inherited counts only in its original.

        Args:
            session: Only this session's. By default every session's.
            user: Only this user's. By default everyone's; with `session`, the default user's.
            labels: Only that of the sessions that have all of these labels now.
            since: Only from this time on: Unix seconds, a datetime or a date.
            until: Only before this time.

        Returns:
            The total. Its `cost` is `None` if any request has no known price.

        Raises:
            UnknownSession: There is no such session.
        """
        chosen = self._selection(user, labels, since, until)
        await store_owed(self._logs)
        if session is None:
            return await usage_of(await catch_up(self._logs, REPORT_TABLES), chosen)
        key = key_of(DEFAULT_USER if user is None else user, session)
        async with self._logs.reading(key) as log:
            if not labels_of(labels).items() <= log.state.labels.items():
                return Usage()
        entries = await read_known(self.store, key)
        return Usage.of(
            c for entry in entries if chosen.covers(entry.at) for c in charges_of(entry)
        )

    async def report(
        self,
        by: str | Iterable[str] = "day",
        *,
        user: str | None = None,
        labels: Mapping[str, str | int] | None = None,
        since: Time | None = None,
        until: Time | None = None,
        progress: Progress | None = None,
    ) -> Report:
        """Report on turns, outcomes, latency, tokens, dollars, tool calls and ratings.

        Args:
            by: Any of `"day"` (in UTC), `"model"`, `"purpose"`, `"tool"` and `"label:NAME"`.
            user: Only this user's sessions. By default everyone's.
            labels: Only the sessions that have all of these labels now.
            since: Only from this time on: Unix seconds, a datetime or a date.
            until: Only before this time.
            progress: Told how many new sessions are read, and of how many, before the report.

        Returns:
            A row for each group, and the total.

        Raises:
            InvalidInput: A grouping or a time cannot be used.
        """
        groupings, chosen = groupings_of(by), self._selection(user, labels, since, until)
        await store_owed(self._logs)
        db = await catch_up(self._logs, REPORT_TABLES, progress=progress)
        return await report_of(db, chosen, groupings)

    def _selection(
        self, user: str | None, labels: object, since: object, until: object
    ) -> Selection:
        scope = self._logs.scope
        pairs = {*labels_of(labels).items(), *(scope.labels.items() if scope else ())}
        user = None if user is None else name_of("user", user)
        start, end = time_of("since", since), time_of("until", until)
        if start is not None and end is not None and start > end:
            raise InvalidInput(f"`since` ({since}) is later than `until` ({until}). Swap them.")
        return Selection(user, sorted(pairs), start, end)
