"""The operations on what outlasts a turn: unknown calls, notices and timers. Operators only."""

from typing import Annotated

from msgspec import Meta, Struct

from turnlog import InvalidInput, Timer, Unresolved
from turnlog.server.api.operation import IDEMPOTENCY_KEY, Call, Operations
from turnlog.server.api.reading import Amount

operations = Operations()


class UnresolvedCalls(Struct):
    """Calls whose outcome is unknown, latest session first. Each takes a `resolve` answer."""

    unresolved: list[Unresolved]


@operations.at("GET", "/unresolved")
async def list_unresolved(call: Call, query: Amount) -> UnresolvedCalls:
    """List the unknown calls of all sessions. Operators only."""
    call.require_operator("list unknown calls")
    return UnresolvedCalls(await call.agent.unresolved(user=call.scope, limit=query.limit))


@operations.at("GET", "/sessions/{session}/unresolved")
async def get_unresolved(call: Call) -> UnresolvedCalls:
    """List a session's unknown calls. Operators only."""
    call.require_operator("list unknown calls")
    return UnresolvedCalls(await call.agent.unresolved(**call.where))


class Notice(Struct, forbid_unknown_fields=True):
    """The application's own words to the agent. The user does not see them."""

    text: str


@operations.at("POST", "/sessions/{session}/notices", 204, IDEMPOTENCY_KEY)
async def notify(call: Call, body: Notice) -> None:
    """Wake the agent with a notice. Its turn outlives the request. Operators only."""
    call.require_operator("notify the agent")
    await call.agent.notify(body.text, **call.where, key=call.idempotency_key, wait=False)


class Timers(Struct):
    """The timers that are set, the earliest first."""

    timers: list[Timer]


@operations.at("GET", "/sessions/{session}/timers")
async def list_timers(call: Call) -> Timers:
    """List a session's timers. Operators only."""
    call.require_operator("list timers")
    return Timers(await call.agent.timers(**call.where))


class Scheduling(Notice):
    """A notice for later. It replaces a timer with the same `key`."""

    after: Annotated[float, Meta(description="Seconds from now.")]
    key: str | None = None
    unless_reply: Annotated[bool, Meta(description="Drop it when the user next writes.")] = False


class Scheduled(Struct):
    """The timer's key."""

    key: str


@operations.at("POST", "/sessions/{session}/timers", 201)
async def schedule(call: Call, body: Scheduling) -> Scheduled:
    """Set a timer, which fires at a sweep of any replica. Operators only."""
    call.require_operator("set a timer")
    key = await call.agent.schedule(
        body.text, **call.where, after=body.after, key=body.key, unless_reply=body.unless_reply
    )
    return Scheduled(key)


class TimerKey(Struct):
    key: str | None = None


class Dropped(Struct):
    """Whether there was such a timer."""

    dropped: bool


@operations.at("DELETE", "/sessions/{session}/timers")
async def unschedule(call: Call, query: TimerKey) -> Dropped:
    """Drop the timer that `key` names. Operators only."""
    call.require_operator("drop a timer")
    if query.key is None:
        await call.agent.head(**call.where)  # an unknown session is the first thing to say
        raise InvalidInput("Name the timer, as in ?key=follow-up.")
    return Dropped(await call.agent.unschedule(query.key, **call.where))
