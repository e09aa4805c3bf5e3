"""What the client, the workflow and the activity send one another, and the names they share."""

import hashlib
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from turnlog import errors
from turnlog.session.answers import Answer, Pending
from turnlog.session.commands import IfPending
from turnlog.session.messages import Message, Record
from turnlog.session.result import Result
from turnlog.session.text import to_json

R = TypeVar("R")

Verb = Literal["run", "cancel", "interrupt", "wake", "notify", "schedule", "unschedule"]

ACTIVITY = "turnlog.turn"
MOVING = "turnlog.moving"  # the type of a refusal that means: ask again in a moment
MAX_BYTES = 1_500_000  # Temporal takes 2 MiB, and a payload codec needs some room

_ERRORS = {kind.__name__: kind for kind in errors.TurnlogError.__subclasses__()}


class Order(Record, frozen=True):
    """One thing to do to a session. Carrying it out twice does no more than doing it once.

    Attributes:
        verb: `wake` does what has come due, as a sweep would. `interrupt` posts a cancel to the
            turn that another activity runs.
        key: The idempotency key, or the key of a timer.
        reply: Someone waits for the result. Otherwise it is not copied into Temporal's history.
        queues: It may share one turn with the messages beside it in the queue.
        burst: The orders that came behind it, and share its turn.
        text: That of a notice, or of a timer that is `due` then, in Unix seconds.
        background: For a cancel, whether it ends the background calls too.
        sent_at: When the client sent it, in Unix seconds. Deadlines are held against that.
    """

    verb: Verb
    user: str
    session: str
    heartbeat_seconds: Annotated[float, msgspec.Meta(ge=1, le=86400)]
    attempts: int
    messages: list[Message] = []
    answers: list[Answer] = []
    key: str | None = None
    if_pending: IfPending = "raise"
    reply: bool = False
    labels: dict[str, str] | None = None
    queues: bool = False
    burst: list["Order"] = []
    text: str = ""
    due: float = 0.0
    unless_reply: bool = False
    background: bool = False
    sent_at: float | None = None

    def then(self, verb: Literal["cancel", "interrupt", "wake"]) -> "Order":
        """Another order for the same session."""
        return Order(verb, self.user, self.session, self.heartbeat_seconds, self.attempts)


class Failure(Record, frozen=True):
    """An error on its way from a worker to a client."""

    type: str
    message: str
    pending: list[Pending] = []
    kind: errors.ModelErrorKind = "unavailable"
    status: int | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        name = type(error).__name__
        match error:
            case errors.ModelError():
                return cls("ModelError", error.message, kind=error.kind, status=error.status)
            case errors.PendingCalls():
                return cls(name, str(error), error.pending)
            case errors.TurnlogError():
                return cls(name, str(error))
        return cls(name, f"The run failed with {name}. The worker's log has the traceback.")

    def error(self, session: str) -> errors.TurnlogError:
        if self.type == "ModelError":
            error = errors.ModelError(self.message, self.kind, status=self.status)
            error.session = session
            return error
        if self.type == "PendingCalls":
            return errors.PendingCalls(self.message, self.pending)
        return _ERRORS.get(self.type, errors.TurnlogError)(self.message)


class Outcome(Record, frozen=True):
    """How an order ended.

    Attributes:
        deadline: When the session is next to be woken, by its log.
        dropped: Whether `unschedule` found its timer.
    """

    result: Result[Any] | None = None
    failure: Failure | None = None
    deadline: float | None = None
    dropped: bool = False


class Backlog(Record, frozen=True):
    """What a workflow's run hands to the next: orders, and the one that is due at a deadline."""

    orders: list[Order] = []
    alarm: tuple[float, Order] | None = None


def pack(record: Record) -> RawValue:
    """A record as plain JSON, whatever payload converter the application has."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=to_json(record)))


def unpack(value: RawValue, kind: type[R]) -> R:
    return msgspec.json.decode(value.payload.data, type=kind)


def fits(value: RawValue) -> bool:
    return value.payload.ByteSize() <= MAX_BYTES


def queue_of(agent: str) -> str:
    """An agent's default task queue. A worker must not be given another agent's turns."""
    return f"turnlog-{agent}"


def workflow_id(task_queue: str, user: str, session: str) -> str:
    """A digest, since users and sessions are any text and may be longer than an id."""
    return "turnlog-" + hashlib.sha256(to_json([task_queue, user, session])).hexdigest()
