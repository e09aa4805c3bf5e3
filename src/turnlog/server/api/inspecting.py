"""The operations that look into a turn: where its time went, and what the model saw."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from turnlog import FailedAttempt, LoggedRequest, Message, ToolSpec
from turnlog.server.api.operation import Call, Operations
from turnlog.server.api.reading import Log
from turnlog.server.timeline import Timeline, timeline_of
from turnlog.session.sent import Outcome
from turnlog.session.usage import Tokens

operations = Operations()

TurnNumber = Annotated[int, Meta(ge=1, description="By default the latest.")]


class WhichTurn(Log):
    turn: TurnNumber | None = None
    last: Annotated[int, Meta(ge=1, description="Only so many messages of each.")] | None = None


class ModelRequest(Struct):
    """One request to a model. Times are Unix seconds, and `cost` is in dollars.

    `changed` and `added` are places in `messages` at which a middleware rewrote or added one, and
    `removed` counts those that it left out. `reply_id` names the message that holds the reply.
    `complete` is false if the store has lost the agent's instructions and tools. `skipped`
    counts the earlier messages that `last` left out; places count from the first of those.
    """

    turn: int
    purpose: str
    model: str
    system: str
    tools: list[ToolSpec]
    settings: dict[str, Any]
    messages: list[Message]
    changed: list[int]
    added: list[int]
    removed: int
    started_at: float
    ended_at: float
    outcome: Outcome
    failed_attempts: list[FailedAttempt]
    usage: Tokens
    cost: float | None
    reply_id: str | None
    complete: bool
    skipped: int


class ModelRequests(Struct):
    """The requests of one turn, in order."""

    requests: list[ModelRequest]


@operations.at("GET", "/sessions/{session}/requests")
async def list_requests(call: Call, query: WhichTurn) -> ModelRequests:
    """Read what the model saw in one turn. Only an operator may."""
    call.require_operator("read the model's requests")
    turn = query.turn
    if turn is None and query.child is None:
        turn = (await call.agent.latest_turn(**call.where)).number
    found = await call.agent.requests(**call.where, turn=turn, child=query.child)
    return ModelRequests([_shown(request, query.last) for request in found])


def _shown(request: LoggedRequest, last: int | None) -> ModelRequest:
    fields = msgspec.structs.asdict(request)
    fields |= {"settings": msgspec.to_builtins(request.settings), "usage": request.usage.tokens}
    skipped = max(len(request.messages) - last, 0) if last else 0
    fields |= {"messages": request.messages[skipped:], "skipped": skipped}
    return ModelRequest(**fields, cost=request.usage.cost if request.usage.requests else None)


class OneTurn(Struct):
    turn: TurnNumber | None = None


@operations.at("GET", "/sessions/{session}/timeline")
async def get_timeline(call: Call, query: OneTurn) -> Timeline:
    """Account for the time of one turn. Only an operator sees retries, sub-agents and cost."""
    return await timeline_of(call.agent, call.view, call.key, query.turn)


class Export(Struct):
    """A session as JSON Lines, as `turnlog export` writes it."""

    lines: str


@operations.at("GET", "/sessions/{session}/export")
async def export_session(call: Call) -> Export:
    """Export a session, to replay it as a test, once no turn runs in it. Operators only."""
    call.require_operator("export a session")
    return Export((await call.agent.export(**call.where)).decode(errors="replace"))
