"""How a run ended."""

from collections.abc import Iterable
from typing import Any, Generic, Literal

import msgspec
from msgspec.structs import replace
from typing_extensions import TypeVar

from turnlog.errors import NoOutput
from turnlog.session.answers import Pending
from turnlog.session.messages import Record, Source, Usage

OutputT = TypeVar("OutputT", default=Any)

_NESTED = (dict, list)

Reason = Literal[
    "completed",
    "terminal_tool",
    "suspended",
    "stopped",
    "cancelled",
    "max_steps",
    "limit",
    "failed",
    "taken_over",
    "accepted",
]


class Result(Record, Generic[OutputT], frozen=True):
    """How a run ended.

    Attributes:
        reason: How it ended, such as `"completed"`, or `"suspended"` if calls wait.
        turn: The turn's number in its session, from 1.
        stop_reason: The reason given to `ctx.stop`, the limit that was hit, or the error.
        text: The model's final text, or what a terminal tool said. Empty if there is neither.
            What the turn said before that is in its events.
        pending: The calls that wait, if the reason is `suspended`.
        usage: All that the turn has spent, over all of its runs, sub-agents included.
        tool: The terminal tool that succeeded.
        session: The session's name, which is new if `run` was given none.
        agent: The name of the agent that is in charge of the session now.
        sources: What the final reply cites.
    """

    reason: Reason
    turn: int
    stop_reason: str | None = None
    text: str = ""
    pending: list[Pending] = []
    usage: Usage = Usage()
    tool: str | None = None
    value: Any = msgspec.field(default=None, name="output")
    session: str = ""
    agent: str = ""
    sources: tuple[Source, ...] = ()

    @property
    def output(self) -> OutputT:
        """What the terminal tool returned. Raises `NoOutput` if none succeeded."""
        if self.tool is None:
            detail = f" ({self.stop_reason})" if self.stop_reason else ""
            raise NoOutput(
                f"The turn ended as {self.reason!r}{detail}, and no terminal tool succeeded, "
                "so there is no output. Check `result.reason` first."
            )
        output: OutputT = self.value
        return output

    def located(self, user: str, session: str) -> "Result[OutputT]":
        """Add the session's names, which a log does not hold so that it can move.

        Args:
            user: Whose session it is.
            session: The session's name.

        Returns:
            The result as a caller sees it.
        """
        pending = located(self.pending, user, session) if self.pending else []
        return self.replace(session=session, pending=pending, value=copied(self.value))


class TurnInfo(Record, frozen=True):
    """Where a session's latest turn stands.

    Attributes:
        number: The turn's number, from 1.
        status: `running` also holds for a turn whose writer has died.
        pending: Its waits, with those that are past their deadline but not yet settled.
        crashes: How often it was taken over since it last made progress.
        result: How its latest run ended, unless it is running.
        operator: Who has taken the session over, if anyone has.
        background: The ids and names of the session's background calls that have no result yet.
        background_pending: Their waits.
        due: When a sweep next has work here, in Unix seconds; 0 while something runs.
        deadline: When the next timer, reminder or expiry is, whatever runs meanwhile.
        owes_turn: A queued message, a notice or a background result has yet to be answered.
        awaits_handback: A notice or a background result will be owed a turn after the handback.
        unattended: It answers only notices or background results, and was never resumed. So no
            caller may know how it ended.
        guarded: The agent that began it had input guards, which a plain `Sessions` does not run.
    """

    number: int
    status: Literal["running", "suspended", "over"]
    pending: list[Pending]
    crashes: int
    result: Result[Any] | None
    operator: str | None = None
    background: dict[str, str] = {}
    background_pending: list[Pending] = []
    due: float | None = None
    deadline: float | None = None
    owes_turn: bool = False
    unattended: bool = False
    guarded: bool = False
    awaits_handback: bool = False


def located(pending: Iterable[Pending], user: str, session: str) -> list[Pending]:
    """Waits as a caller sees them: with their session, and arguments that are safe to edit."""
    return [replace(wait, user=user, session=session, args=copied(wait.args)) for wait in pending]


def copied(value: Any) -> Any:
    """A JSON value that shares nothing with the fold."""
    if type(value) not in _NESTED:
        return value
    copy = value.copy()
    for place, item in value.items() if type(value) is dict else enumerate(value):
        if type(item) in _NESTED:
            copy[place] = copied(item)
    return copy


class Timer(Record, frozen=True):
    """A timer that is set. `due` is in Unix seconds.

    Attributes:
        key: Its name in the session.
        text: What the agent is told when it fires.
        unless_reply: It is dropped when the user next writes.
    """

    key: str
    text: str
    due: float
    unless_reply: bool
