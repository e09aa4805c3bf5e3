"""Calls that wait, and the answers that end a wait."""

from typing import Any, Literal

from msgspec.structs import force_setattr

from turnlog.session.messages import Media, Record

TOO_LATE = (
    "Your answer was not taken. That has been answered in another way, cancelled, or has expired."
)
CANNOT_GO_ON = "Your answer was not taken, since this conversation cannot be continued from here."
MOVED_ON = "The user sent a message instead."  # the reason of a denial that nobody wrote


class Pending(Record, frozen=True, gc=False):
    """A call that waits. It has no result until it is answered.

    Attributes:
        id: What an answer names. A call's first wait has the call's id, and later ones their own.
        name: The tool's name.
        args: The arguments that it would run with.
        kind: An `approval` takes `Approve` or `Deny`; an `external` call, or a tool's question for
            `input`, takes `Provide` or `Deny`.
        created_at: When it began to wait, in Unix seconds.
        reason: Why it waits, if that was given.
        expires_at: When it is settled `expired`, if it has a deadline.
        path: The names of the sub-agents between the session's agent and the call.
        session: The session that it waits in.
        user: That session's user.
        role: Who is to approve, if the gate says.
        call_id: The id of the call.
        client: Whether the user's own front end declared the tool; `None` if that is not known.
        schema: For `input`, the JSON Schema of the value that is asked for.
        remind_at: When a `reminder` event is due, if it still waits then.
        background: The call is in the background, so the conversation goes on meanwhile.
        begun: The call has done some of its work, so its arguments can no longer be edited.
    """

    id: str
    name: str
    args: dict[str, Any]
    kind: Literal["approval", "external", "input"]
    created_at: float
    reason: str | None = None
    expires_at: float | None = None
    path: tuple[str, ...] = ()
    session: str = ""
    user: str = ""
    role: str | None = None
    call_id: str = ""
    client: bool | None = None
    schema: dict[str, Any] | None = None
    remind_at: float | None = None
    background: bool = False
    begun: bool = False

    def __post_init__(self) -> None:
        if not self.call_id:
            force_setattr(self, "call_id", self.id)

    def expired(self, now: float) -> bool:
        """Check the wait's deadline.

        Args:
            now: The time in Unix seconds, as `Sessions.now` gives it.

        Returns:
            Whether the deadline has passed.
        """
        return self.expires_at is not None and self.expires_at <= now


class Approve(Record, frozen=True, tag="approve"):
    """Let a call run.

    Attributes:
        id: The `id` of the `Pending` that it answers.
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
    """Refuse a call. The model is told the reason.

    Attributes:
        id: The `id` of the `Pending` that it answers.
        reason: What the model is told.
        by: Who answered, for the record.
    """

    id: str
    reason: str | None = None
    by: str | None = None


class Provide(Record, frozen=True, tag="provide"):
    """Give an external call its result, or with `error=True` its failure; or answer a question.

    Attributes:
        id: The `id` of the `Pending` that it answers.
        output: The result or the answer, as a JSON value.
        error: The call failed, and `output` says how.
        by: Who answered, for the record.
        media: Images, audio or documents that go with the result.
        message_id: The id of the chat message that gave the answer, if a front end took one for it.
        original: If a guard changed `output`, a mark by which a repeat of the answer is known.
    """

    id: str
    output: Any
    error: bool = False
    by: str | None = None
    media: tuple[Media, ...] = ()
    message_id: str | None = None
    original: str | None = None


class Resolve(Record, frozen=True, tag="resolve"):
    """Say what became of a call whose outcome was `unknown`. It never runs the call.

    Attributes:
        id: The id of the call.
        output: What the call would have returned, if it `happened`.
        happened: Whether the call had its effect.
        by: Who found out, for the record.
    """

    id: str
    output: Any = None
    happened: bool = True
    by: str | None = None


Answer = Approve | Deny | Provide | Resolve
"""What `run` takes in place of a message, for a call that waits or is unknown."""


class Unresolved(Record, frozen=True):
    """A call whose outcome is `unknown`, and that nobody has resolved yet.

    Attributes:
        id: The call's id, which a `Resolve` names.
        name: The tool's name.
        args: What it ran with, and `asked` what the model wrote, if that differs.
        at: When it was settled, in Unix seconds.
        reason: How it was cut off.
        held: Whether an identical call is kept from running until this one is resolved.
        path: The names of the sub-agents between the session's agent and the call.
        agent: The agent that the session had been handed to, if it had.
        own_deps: Its turn was given `deps=`, without which its `reconcile` must not run.
        session: The session that it is in.
        user: That session's user.
    """

    id: str
    name: str
    args: dict[str, Any]
    at: float
    reason: str | None = None
    held: bool = False
    path: tuple[str, ...] = ()
    asked: dict[str, Any] | None = None
    agent: str | None = None
    own_deps: bool = False
    session: str = ""
    user: str = ""


def is_implied(answer: Answer) -> bool:
    """Whether it is a denial that nobody wrote, and that only stands for a new message."""
    return isinstance(answer, Deny) and answer.reason == MOVED_ON


def is_shut_out(by: str | None, wait: Pending, operator: str | None) -> bool:
    """Whether a takeover keeps this person from a wait.

    The user's own consent stays theirs, as does the result of a tool that their own app has run.
    """
    is_own = wait.user == by and (wait.role == "user" or wait.client)
    return operator not in (None, by) and not is_own


def answers_to(wait: Pending, answer: Answer) -> bool:
    """Whether an answer names this wait. A result may name the call, whose id the tool knew."""
    names_call = isinstance(answer, Provide) and wait.kind == "external"
    return answer.id == wait.id or (names_call and answer.id == wait.call_id)
