"""What a session's writer can be asked to do."""

from collections.abc import Mapping
from typing import Any, Literal

from turnlog.session.answers import Answer
from turnlog.session.entries import Entry, Rated, TimerChange, TurnSetup
from turnlog.session.labels import LabelScope
from turnlog.session.messages import Message, Record
from turnlog.session.usage import Usage

IfPending = Literal["raise", "cancel", "queue"]

UNNAMED = "agent"


class Submit(Record, frozen=True):
    """Take in a caller's messages and answers. With neither, continue the latest turn.

    Attributes:
        agent: The name of the agent that they were given to.
        fingerprint: That of the agent, if it has no name.
        key: The idempotency key. Leading messages may have their own, by id, in `earlier`.
        vouched: A parent has checked the answers against their deadlines, when they came.
        due: With no inputs, do only what has come due: never try a failed turn again.
        guarded: The agent has input guards.
    """

    agent: str
    messages: list[Message] = []
    answers: list[Answer] = []
    key: str | None = None
    if_pending: IfPending = "raise"
    fingerprint: str | None = None
    vouched: bool = False
    due: bool = False
    guarded: bool = False
    earlier: Mapping[str, str] | None = None


class Cancel(Record, frozen=True, tag="cancel"):
    """End a turn. It names its log and its turn, so that it never touches a later one.

    It ends the calls in `background` too. If it `silences`, the session is also taken from the
    agent, so that no queued message or notice begins another turn.

    With no `log_id`, it is for the first turn of a log that its sender could not see yet. That
    session must be within `scope`. With `run`, it is for whatever turn the run of that name has.
    """

    log_id: str
    turn: int
    background: tuple[str, ...] = ()
    silences: bool = False
    scope: LabelScope | None = None
    run: str | None = None


class Steer(Record, frozen=True, tag="steer"):
    """Give the model a message at its next step."""

    log_id: str
    message: Message


class Annotate(Record, frozen=True, tag="annotate"):
    """Add an entry that is about the conversation, and no part of it."""

    log_id: str
    entry: Rated


class Book(Record, frozen=True, tag="book"):
    """Count these requests, but for those that an entry past the first `after` counts already."""

    log_id: str
    usage: Usage
    after: int


class Queue(Record, frozen=True, tag="queue"):
    """Have messages answered after the running turn, unless the idempotency key has been used."""

    log_id: str
    messages: list[Message]
    key: str | None = None
    setup: TurnSetup | None = None


class Withdraw(Record, frozen=True, tag="withdraw"):
    """Take back those of these messages that are queued, or held behind a wait.

    A held one that the model is being asked about stays, unless this comes `with_cancel`.
    """

    log_id: str
    ids: tuple[str, ...]
    with_cancel: bool = False


class SetTimer(Record, frozen=True, tag="timer"):
    """Set a timer, or drop one."""

    log_id: str
    entry: TimerChange


class Report(Record, frozen=True, tag="report"):
    """Take what a call has done that runs outside any turn: in the background, or ending late.

    Attributes:
        epoch: As of the call that the reporter has, like `moves`. A report that does not follow
            from the call as the log has it is a repeat or comes from a replaced worker.
        entries: The call's own entry is the last. The others are what it changed or spent.
    """

    log_id: str
    id: str
    epoch: int
    moves: int
    entries: list[Entry]


class Append(Record, frozen=True):
    """Add messages and change `ctx.state`, unless the idempotency key has been used."""

    messages: list[Message]
    values: dict[str, Any]
    key: str | None = None


class Rewind(Record, frozen=True):
    """Take the conversation back to before a turn."""

    turn: int


class Assign(Record, frozen=True):
    """Give the session to an operator, or with none back to the agent."""

    operator: str | None
    force: bool = False


Posted = Cancel | Steer | Annotate | Book | Queue | Withdraw | SetTimer | Report
"""The commands that reach a writer in another process, through the session's inbox."""

Command = Posted | Append | Rewind | Assign
"""The commands that run no turn."""
