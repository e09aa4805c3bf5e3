"""Every error that turnlog raises on purpose."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

ModelErrorKind = Literal[
    "auth", "rate", "quota", "overflow", "filtered", "unavailable", "bad_request"
]


class TurnlogError(Exception):
    """The base of turnlog's errors."""


class InvalidInput(TurnlogError, ValueError):
    """An argument cannot be used. Nothing was stored."""


class InvalidSetup(InvalidInput):
    """The agent's own configuration is wrong. The text is for its developer, not for its users."""


class InvalidAnswer(TurnlogError):
    """An answer fits no waiting call, or contradicts an earlier one. Nothing was stored.

    Args:
        message: The error's text.
        notice: What to tell an end user, if that text is for a developer. It is kept as an
            attribute, which is otherwise the text.
    """

    def __init__(self, message: str, notice: str | None = None) -> None:
        super().__init__(message)
        self.notice = notice or message


class UnknownSession(TurnlogError, LookupError):
    """This user has no such session."""


class SessionBusy(TurnlogError):
    """Another caller held the session for as long as this one would wait."""


class PendingCalls(TurnlogError):
    """A message arrived while calls wait for an answer.

    Args:
        message: The error's text.
        pending: The waits. They are kept as an attribute.
    """

    def __init__(self, message: str, pending: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.pending = list(pending)


class TakenOver(TurnlogError):
    """An operator has taken the session over. Nothing was stored.

    Args:
        operator: Who has it. It is kept as an attribute.
    """

    def __init__(self, operator: str) -> None:
        super().__init__("An operator has this session, and has not handed it back yet.")
        self.operator = operator


class LimitReached(TurnlogError):
    """A request was not made, since a limit such as a budget is reached.

    Args:
        reason: Which limit. It is kept as an attribute.
        ends_turn: False if the request was `optional`, so that the turn goes on. It is kept too.
    """

    def __init__(self, reason: str, ends_turn: bool = True) -> None:
        super().__init__(reason)
        self.reason, self.ends_turn = reason, ends_turn

    def __str__(self) -> str:
        return f"A limit is reached: {self.reason}."


class NoOutput(TurnlogError):
    """`Result.output` was read, but no terminal tool gave one."""


class IllegalEntry(TurnlogError):
    """An entry does not follow from the log before it."""


class StoreError(TurnlogError):
    """The store failed, or this writer may no longer write to it."""


class UnreadableLog(StoreError):
    """One session's log is damaged, or was written by a newer turnlog. The store itself works."""


class WrongKey(StoreError):
    """The store is encrypted, and its key was not given. Nothing was changed.

    Args:
        message: A text in place of the usual one.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message or "The store is encrypted. Give its keys in TURNLOG_KEYS.")


class Conflict(StoreError):
    """An append was refused: the log, or the holder of its lease, is not the expected one."""


class ModelError(TurnlogError):
    """A request to a model failed.

    Args:
        message: What the provider said, without any key.

    Attributes:
        kind: What went wrong, in terms that are the same for every provider.
        status: The HTTP status, if there was one.
        retryable: Whether the same request may succeed later.
        retry_after: The provider's hint, in seconds.
        request_id: The provider's id for the request, which its support will ask for.
        usage: The `Usage` that the provider had counted, if it had begun to reply.
        session: The session whose turn failed; `run(session=...)` tries it again.
    """

    def __init__(
        self,
        message: str,
        kind: ModelErrorKind = "unavailable",
        *,
        status: int | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.kind = kind
        self.status = status
        self.retryable = kind in ("rate", "unavailable") if retryable is None else retryable
        self.retry_after = retry_after
        self.request_id = request_id
        self.usage: Any = None
        self.session: str | None = None

    def __str__(self) -> str:
        return self.message + ("" if self.session is None else f" (session {self.session!r})")


class MissingExtra(TurnlogError, ImportError):
    """A feature needs an optional dependency that is not installed."""


def check_seconds(option: str, value: object) -> None:
    """Refuse a length of time that is not `None` or a number of seconds."""
    if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise InvalidInput(f"{option} must be a number of seconds, not {value!r:.80}.")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency, so that a failure names the remedy."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f'{error.name} is not installed. Run: pip install "turnlog[{extra}]"'
        ) from error
