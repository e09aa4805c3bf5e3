"""Calls that wait, and the answers that end a wait."""

from typing import Any, Literal

from msgspec.structs import force_setattr

from turnlog.session.messages import Media, Record


class Pending(Record, frozen=True):
    """A call that waits. It has no result until it is answered.

    Attributes:
        id: What an answer names. A call's first wait has the call's id, and later ones their own.
        kind: An `approval` takes `Approve` or `Deny`; an `external` call, `Provide` or `Deny`.
        reason: Why it waits, if that was given.
        created_at: Unix seconds, as is `expires_at`.
        path: The names of the sub-agents between the session's agent and the call.
        role: Who is to approve, if the gate says.
        call_id: The id of the call.
        client: Whether the user's own front end declared the tool; `None` if that is not known.
    """

    id: str
    name: str
    args: dict[str, Any]
    kind: Literal["approval", "external"]
    created_at: float
    reason: str | None = None
    expires_at: float | None = None
    path: tuple[str, ...] = ()
    session: str = ""
    user: str = ""
    role: str | None = None
    call_id: str = ""
    client: bool | None = None

    def __post_init__(self) -> None:
        if not self.call_id:
            force_setattr(self, "call_id", self.id)

    def expired(self, now: float) -> bool:
        """Whether its deadline has passed."""
        return self.expires_at is not None and self.expires_at <= now


class Approve(Record, frozen=True, tag="approve"):
    """Let a call run.

    Attributes:
        args: Replaces all of the call's arguments.
        by: Who answered, for the record.
        always: Asks permission rules to remember this for the session.
        operator: A front end sets it to false for an end user's approval.
    """

    id: str
    args: dict[str, Any] | None = None
    by: str | None = None
    always: bool = False
    operator: bool = True


class Deny(Record, frozen=True, tag="deny"):
    """Refuse a call. The model is told the reason."""

    id: str
    reason: str | None = None
    by: str | None = None


class Provide(Record, frozen=True, tag="provide"):
    """Give an external call its result, or with `error=True` its failure."""

    id: str
    output: Any
    error: bool = False
    by: str | None = None
    media: tuple[Media, ...] = ()


Answer = Approve | Deny | Provide


def answers_to(wait: Pending, answer: Answer) -> bool:
    """Whether an answer names this wait. A result may name the call, whose id the tool knew."""
    names_call = isinstance(answer, Provide) and wait.kind == "external"
    return answer.id == wait.id or (names_call and answer.id == wait.call_id)
