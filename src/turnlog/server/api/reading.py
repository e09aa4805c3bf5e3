"""The operations that change nothing."""

import base64
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from turnlog import InvalidInput, Message, SessionInfo
from turnlog.server.api.events import (
    STRIDE,
    Ending,
    SessionEvent,
    Wait,
    ending_of,
    seq_before,
    session_events,
    wait_of,
)
from turnlog.server.api.following import Follower
from turnlog.server.api.operation import Call, Operations
from turnlog.server.sse import Frames

operations = Operations()

PageSize = Annotated[int, Meta(ge=1, le=1000)]
EventId = Annotated[int, Meta(ge=0, lt=2**53, description="Only events past this `event_id`.")]
Child = Annotated[str, Meta(description="The id of a sub-agent's call, to read its own log.")]

_RESUME = ("Last-Event-ID", "Overrides `after`. A browser's EventSource sends it by itself.")


class Identity(Struct):
    """The caller, and the name of the agent."""

    user: str
    operator: bool
    agent: str


@operations.at("GET", "/me")
async def identify(call: Call) -> Identity:
    """Say who the server takes the caller for."""
    return Identity(call.caller.user, call.caller.operator, call.agent.name)


class Listing(Struct):
    status: Literal["running", "waiting", "idle"] | None = None
    cursor: Annotated[str, Meta(description="The `next` of the page before.")] | None = None
    limit: PageSize = 100


class SessionPage(Struct):
    """Sessions, latest first. `next` is null on the last page."""

    sessions: list[SessionInfo]
    next: str | None


@operations.at("GET", "/sessions")
async def list_sessions(call: Call, query: Listing) -> SessionPage:
    """List the caller's sessions; for an operator, everyone's."""
    after = _place(query.cursor) if query.cursor else None
    found = await call.agent.sessions(
        user=call.scope, status=query.status, after=after, limit=query.limit + 1
    )
    page = found[: query.limit]
    return SessionPage(page, _cursor(page[-1]) if len(found) > len(page) else None)


def _cursor(last: SessionInfo) -> str:
    place = msgspec.json.encode((last.user, last.session, last.updated_at))
    return base64.urlsafe_b64encode(place).decode()


def _place(cursor: str) -> SessionInfo:
    try:
        place = base64.urlsafe_b64decode(cursor)
        user, session, at = msgspec.json.decode(place, type=tuple[str, str, float])
    except ValueError:
        raise InvalidInput(f"The cursor {cursor!r:.80} is not the `next` of a page.") from None
    return SessionInfo(user, session, "idle", at, at)


class Amount(Struct):
    limit: PageSize = 100


class Waits(Struct):
    """Calls that wait, latest session first."""

    waiting: list[Wait]


@operations.at("GET", "/waiting")
async def list_waiting(call: Call, query: Amount) -> Waits:
    """List all that waits for an answer in the caller's sessions; for an operator, everyone's."""
    found = await call.agent.waiting(user=call.scope, limit=query.limit)
    return Waits([wait_of(wait, call.view) for wait in found])


class Session(Struct):
    """Where a session stands.

    `result` is how its latest run ended, and `operator` who has taken it over. Events past the id
    `head` are yet to happen.
    """

    session: str
    user: str
    status: Literal["running", "waiting", "idle"]
    turn: int
    pending: list[Wait]
    result: Ending | None
    operator: str | None
    head: int


_STATUS: dict[str, Literal["running", "waiting", "idle"]] = {
    "running": "running",
    "suspended": "waiting",
    "over": "idle",
}


@operations.at("GET", "/sessions/{session}")
async def get_session(call: Call) -> Session:
    """Say where a session stands."""
    head = await _head(call)
    turn = await call.agent.latest_turn(**call.where)
    return Session(
        **call.where,
        status=_STATUS[turn.status],
        turn=turn.number,
        pending=[wait_of(wait, call.view) for wait in turn.pending],
        result=ending_of(turn.result, call.view) if turn.result else None,
        operator=await call.service.operator_of(**call.where),
        head=head,
    )


class Log(Struct):
    child: Child | None = None


class History(Struct):
    """The conversation."""

    messages: list[Message]


@operations.at("GET", "/sessions/{session}/messages")
async def get_history(call: Call, query: Log) -> History:
    """Read the whole conversation."""
    messages = await call.agent.history(**call.where, child=_child(call, query))
    return History([shown for message in messages if (shown := call.view.message(message))])


class Paging(Log):
    after: EventId = 0
    limit: PageSize = 100


class EventPage(Struct):
    """Events in order. If there are `more`, the last one's id is the next `after`."""

    events: list[SessionEvent]
    more: bool


@operations.at("GET", "/sessions/{session}/events")
async def list_events(call: Call, query: Paging) -> EventPage:
    """Read a page of session events."""
    child, seq, size = _child(call, query), seq_before(query.after), query.limit + 2
    found: list[SessionEvent] = []
    while len(found) <= query.limit:
        page = await call.agent.events(**call.where, after=seq, limit=size, child=child)
        found += [each for event in page for each in session_events(event, call.view, query.after)]
        if len(page) < size:
            break
        seq = page[-1].seq
    return EventPage(found[: query.limit], len(found) > query.limit)


class Following(Log):
    after: EventId = 0
    deltas: Annotated[bool, Meta(description="Also text as this replica streams it.")] = False


@operations.at("GET", "/sessions/{session}/stream", header=_RESUME)
async def follow_events(call: Call, query: Following) -> Frames:
    """Follow session events as SSE: those so far, then new ones as any replica commits them.

    Each connection sends the deltas of an unfinished message from its start.
    """
    child, after = _child(call, query), query.after
    if last := call.request.headers.get(_RESUME[0]):
        if not (last.isascii() and last.isdigit() and len(last) < 17):
            raise InvalidInput(f"Last-Event-ID is the id of an event, not {last!r:.80}.")
        after = int(last)
    if child:
        await call.agent.events(**call.where, limit=1, child=child)  # raises if it is unknown
    elif after > await _head(call):
        raise InvalidInput(f"The session has no event {after}. If it was made anew, read from 0.")
    key = call.key.sibling(child or "")
    return Follower(call.service, call.view, key, after, query.deltas).frames()


async def _head(call: Call) -> int:
    return (await call.agent.head(**call.where) + 1) * STRIDE - 1


def _child(call: Call, query: Log) -> str | None:
    if query.child is not None:
        call.require_operator("read a sub-agent's log")
    return query.child
