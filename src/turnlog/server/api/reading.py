"""The operations that change nothing."""

from contextlib import suppress
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from turnlog import InvalidInput, Key, Message, UnknownSession
from turnlog import events as ev
from turnlog.log.logs import known, unknown
from turnlog.runtime.inputs import key_of
from turnlog.server.api.events import (
    STRIDE,
    Ending,
    Provisional,
    SessionEvent,
    SessionEvents,
    Wait,
    ending_of,
    seq_before,
    wait_of,
)
from turnlog.server.api.items import Item, item_of
from turnlog.server.api.operation import Call, Operations
from turnlog.server.api.stream import StreamEncoder, frames_of
from turnlog.server.following import Follower
from turnlog.server.policy import Verb
from turnlog.server.sse import Frames
from turnlog.server.tail import tails
from turnlog.session.conversation import Conversation, begins_afresh
from turnlog.session.history import messages_of

operations = Operations()

PageSize = Annotated[int, Meta(ge=1, le=1000)]
EventId = Annotated[int, Meta(ge=0, lt=2**53, description="Only events past this `event_id`.")]
Child = Annotated[str, Meta(description="The id of a sub-agent's call, to read its own log.")]
LogId = Annotated[
    str, Meta(description="A page's `log_id`. A session that was begun anew since is unknown.")
]

_RESUME = ("Last-Event-ID", "Overrides `after`. A browser's EventSource sends it by itself.")
_STREAMED = SessionEvent | Item | Provisional


class Identity(Struct, omit_defaults=True):
    """The caller, the name of the agent, and the address at which the site ends a sign-in."""

    user: str
    operator: bool
    agent: str
    sign_out: str | None = None


@operations.at("GET", "/me")
async def identify(call: Call) -> Identity:
    """Say who the server takes the caller for."""
    return Identity(call.caller.user, call.caller.operator, call.agent.name, call.service.sign_out)


class Amount(Struct):
    limit: PageSize = 100


class Waits(Struct):
    """Calls that wait, latest session first."""

    waiting: list[Wait]


@operations.at("GET", "/waiting")
async def list_waiting(call: Call, query: Amount) -> Waits:
    """List all that waits for an answer in the caller's sessions; for an operator, everyone's."""
    found = await call.agent.waiting(user=call.scope, limit=query.limit)
    holders: dict[tuple[str, str], str | None] = dict.fromkeys((w.user, w.session) for w in found)
    for user, session in holders:
        with suppress(UnknownSession):
            holders[user, session] = (await call.agent.latest_turn(session, user=user)).operator
    return Waits([wait_of(w, call.view.during(holders[w.user, w.session])) for w in found])


class Session(Struct):
    """Where a session stands.

    `result` is how its latest run ended, and `operator` who has taken it over. `allowed` is what
    this caller may do with it. Events past the id `head` are yet to happen. `background`
    has the id and name of each background call with no result yet; their waits are in `pending`.
    """

    session: str
    user: str
    status: Literal["running", "waiting", "idle"]
    turn: int
    pending: list[Wait]
    result: Ending | None
    operator: str | None
    allowed: list[Verb]
    background: dict[str, str]
    head: int


_STATUS: dict[str, Literal["running", "waiting", "idle"]] = {
    "running": "running",
    "suspended": "waiting",
    "over": "idle",
}


@operations.at("GET", "/sessions/{session}")
async def get_session(call: Call) -> Session:
    """Say where a session stands."""
    head, _ = await _head(call, call.key)
    turn = await call.agent.latest_turn(**call.where)
    view = call.view.during(turn.operator)
    return Session(
        **call.where,
        status=_STATUS[turn.status],
        turn=turn.number,
        pending=[wait_of(wait, view) for wait in (*turn.background_pending, *turn.pending)],
        result=ending_of(turn.result, view) if turn.result else None,
        operator=turn.operator,
        allowed=[verb for verb in get_args(Verb) if call.view.may(verb)],
        background=turn.background,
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
    events = await call.agent.events(**call.where, child=_log(call, query).part or None)
    return History(messages_of(Conversation(call.view.events(events)).items))


class Earlier(Log):
    before: Annotated[
        int, Meta(ge=0, lt=2**53, description="The `before` of the page that follows.")
    ] = 0
    limit: PageSize = 100


class ConversationPage(Struct):
    """Items in order. `before` names the page of earlier ones, and is null if there is none.

    To keep the latest page up to date, follow the stream of the log `log_id` from the id `head`,
    with `items=true`.
    """

    items: list[Item]
    before: int | None
    head: int
    log_id: str


@operations.at("GET", "/sessions/{session}/conversation")
async def get_conversation(call: Call, query: Earlier) -> ConversationPage:
    """Read the conversation as it stands, from its end: whole turns, of at least `limit` items."""
    key = _log(call, query)
    head, log_id = await _head(call, key)
    end = min(query.before - 1, head // STRIDE) if query.before else head // STRIDE
    async for tail in tails(call.agent, key, end):
        items = Conversation(call.view.events(tail)).items
        earlier = range(len(items) - query.limit, 0, -1)
        if start := next((place for place in earlier if begins_afresh(items[place])), 0):
            break
    view = await call.session_view()
    page = [item_of(item, view) for item in items[start:]]
    return ConversationPage(page, items[start].seq if start else None, head, log_id)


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
    key, seq, size = _log(call, query), seq_before(query.after), query.limit + 2
    head, _ = await _head(call, key)
    events = SessionEvents(await call.session_view(), min(query.after, head), head)
    await events.look_back(call.agent, key)
    found: list[SessionEvent] = []
    while len(found) <= query.limit:
        page = await call.agent.events(**call.where, after=seq, limit=size, child=key.part or None)
        found += [each for event in page for each in events.encode(event)[0]]
        if len(page) < size:
            break
        seq = page[-1].seq
    return EventPage(found[: query.limit], len(found) > query.limit)


class Following(Log):
    after: EventId = 0
    deltas: Annotated[bool, Meta(description="Also text as it is streamed.")] = False
    items: Annotated[bool, Meta(description="The conversation's items, not events.")] = False
    log_id: LogId | None = None


@operations.at("GET", "/sessions/{session}/stream", header=_RESUME, sends=_STREAMED)
async def follow_events(call: Call, query: Following) -> Frames:
    """Follow session events as SSE: those so far, then new ones as any replica commits them.

    Each connection sends the deltas of an unfinished message from its start.
    """
    key, after = _log(call, query), query.after
    if last := call.request.headers.get(_RESUME[0]):
        if not (last.isascii() and last.isdigit() and len(last) < 17):
            raise InvalidInput(f"Last-Event-ID is the id of an event, not {last!r:.80}.")
        after = int(last)
    head, log_id = await _head(call, key)
    if query.log_id not in (None, log_id):
        raise unknown(key)
    if after > head:
        raise InvalidInput(f"The session has no event {after}. If it was made anew, read from 0.")
    events = SessionEvents(await call.session_view(), after, head)
    past = await events.look_back(call.agent, key)
    encode = StreamEncoder(events, items=query.items).encode
    seq = seq_before(after)
    return frames_of(
        Follower(call.service, key, seq, past, encode, deltas=query.deltas, log_id=log_id)
    )


async def _head(call: Call, key: Key) -> tuple[int, str]:
    """The id past which a log's events are yet to happen, and the id of that log."""
    page = known(key, await call.agent.store.read(key, 0, 0))
    return (page.version + 1) * ev.SEQ_STRIDE * STRIDE - 1, page.log_id


def _log(call: Call, query: Log) -> Key:
    if query.child is not None:
        call.require_operator("read a sub-agent's log")
    return key_of(call.key.user, call.key.session, query.child or None)
