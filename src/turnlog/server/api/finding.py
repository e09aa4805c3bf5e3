"""The operations that find sessions, and that label them to be found."""

from typing import Annotated

from msgspec import Meta, Struct

from turnlog import Filters, SessionInfo
from turnlog.server.api.cursors import Cursor, cursor_at, place_of
from turnlog.server.api.operation import Call, Operations
from turnlog.server.api.reading import PageSize
from turnlog.session.result import Reason
from turnlog.stores.protocol import SessionStatus

operations = Operations()

Time = Annotated[str, Meta(description="Of the last write: Unix seconds, or an ISO date or time.")]
Label = Annotated[str, Meta(description="`name:value`. It may be repeated. Operators only.")]


class Listing(Struct):
    status: SessionStatus | None = None
    reason: Annotated[Reason, Meta(description="How the latest turn ended.")] | None = None
    label: Label | None = None
    since: Time | None = None
    until: Time | None = None
    cursor: Cursor | None = None
    limit: PageSize = 100

    def filters(self, call: Call) -> Filters:
        """The filters, for one session more than the page holds."""
        return Filters(
            user=call.scope, labels=call.labels, status=self.status, reason=self.reason,
            since=self.since, until=self.until, limit=self.limit + 1, without=call.unlisted,
            after=_place(self.cursor) if self.cursor else None,
        )  # fmt: skip


class SessionPage(Struct):
    """Sessions, latest first. `next` is null on the last page. Only operators see `labels`."""

    sessions: list[SessionInfo]
    next: str | None


@operations.at("GET", "/sessions")
async def list_sessions(call: Call, query: Listing) -> SessionPage:
    """List the caller's sessions; for an operator, everyone's."""
    return _page(call, await call.agent.sessions(**query.filters(call)), query.limit)


class Searching(Listing, kw_only=True):
    q: Annotated[str, Meta(description="Words, codes or Chinese. Nothing in it is query syntax.")]
    failed_tool: Annotated[str, Meta(description="A tool that failed. Operators only.")] | None = (
        None
    )


@operations.at("GET", "/search")
async def search_sessions(call: Call, query: Searching) -> SessionPage:
    """Find the sessions that hold every word.

    An end user searches what was said in their own. An operator searches everyone's, and also
    tools' arguments and results, system messages and sub-agents.
    """
    if query.failed_tool is not None:
        call.require_operator("filter by a tool's failures")
    found = await call.agent.search(
        query.q, hidden=call.caller.operator, failed_tool=query.failed_tool, **query.filters(call)
    )
    return _page(call, found, query.limit)


class Labeling(Struct, forbid_unknown_fields=True):
    """Labels to add or change."""

    labels: dict[str, str]


@operations.at("POST", "/sessions/{session}/labels", 204)
async def label_session(call: Call, body: Labeling) -> None:
    """Label a session, once no turn runs in it. Operators only."""
    call.require_operator("label a session")
    await call.agent.label(body.labels, **call.where)


def _page(call: Call, found: list[SessionInfo], limit: int) -> SessionPage:
    page = [info if call.caller.operator else info.replace(labels={}) for info in found[:limit]]
    return SessionPage(page, _cursor(page[-1]) if len(found) > limit else None)


def _cursor(last: SessionInfo) -> str:
    return cursor_at((last.user, last.session, last.updated_at))


def _place(cursor: str) -> SessionInfo:
    user, session, at = place_of(cursor, tuple[str, str, float])
    return SessionInfo(user, session, "idle", at, at)
