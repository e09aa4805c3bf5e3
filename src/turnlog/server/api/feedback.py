"""The operations that give and read feedback."""

from typing import Annotated

from msgspec import Meta, Struct

from turnlog import Feedback
from turnlog.server.api.operation import Call, Operations
from turnlog.session.entries import Rating

operations = Operations()


class Opinion(Struct, forbid_unknown_fields=True):
    """It replaces the caller's earlier one. With no `rating` and no `comment`, it withdraws it."""

    message_id: Annotated[str, Meta(description="By default the latest reply.")] | None = None
    rating: Rating | None = None
    comment: str | None = None


@operations.at("POST", "/sessions/{session}/feedback", 204)
async def give_feedback(call: Call, body: Opinion) -> None:
    """Rate a reply, or comment on it. The model never sees this."""
    await call.agent.rate(
        rating=body.rating,
        comment=body.comment,
        message_id=body.message_id,
        by=call.caller.user,
        **call.where,
    )


class Opinions(Struct):
    """Each person's latest opinion of each reply. `by` is null for the session's user."""

    feedback: list[Feedback]


@operations.at("GET", "/sessions/{session}/feedback")
async def get_feedback(call: Call) -> Opinions:
    """Read the caller's feedback on a session; for an operator, everyone's."""
    found = await call.agent.feedback(**call.where)
    return Opinions([each for each in found if call.caller.operator or each.by is None])
