"""A request to a model, as a log gives it back."""

from turnlog.models.protocol import Settings, ToolSpec
from turnlog.session.messages import Message, Record, Usage
from turnlog.session.sent import FailedAttempt, Outcome


class LoggedRequest(Record, frozen=True, omit_defaults=False):
    """One request to a model, with the attempts at it that failed. Times are Unix seconds.

    Attributes:
        turn: The number of its turn.
        purpose: `"step"` for a step of the turn, or the name of a side request, as `"summary"`.
        model: The `Model.id` of the model that was asked last.
        system: The system prompt.
        tools: The tools on offer.
        settings: The settings that were sent.
        messages: The log's messages, less those that a middleware left out.
        changed: The places in `messages` of those that a middleware rewrote. They are given as
            they were before that.
        added: The places of those that a middleware added. A note stands for each.
        removed: How many of the log's messages a middleware left out.
        started_at: When its last attempt was sent.
        ended_at: When that attempt ended.
        outcome: `"answered"`; `"discarded"` if the reply was not used; `"interrupted"` if a
            cancel cut it off; or `"failed"`.
        failed_attempts: The attempts that gave no reply.
        usage: Its tokens and cost.
        reply_id: The id of the message that holds its reply, if one does.
        complete: False if the store has lost the static instructions and tools, which `system`
            and `tools` then lack.
    """

    turn: int
    purpose: str
    model: str
    system: str
    tools: list[ToolSpec]
    settings: Settings
    messages: list[Message]
    changed: list[int]
    added: list[int]
    removed: int
    started_at: float
    ended_at: float
    outcome: Outcome
    failed_attempts: list[FailedAttempt]
    usage: Usage
    reply_id: str | None
    complete: bool
