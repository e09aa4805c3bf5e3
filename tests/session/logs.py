"""Short logs, written by hand, that leave a session in each of its standings."""

from turnlog.session import entries as e
from turnlog.session.answers import Pending
from turnlog.session.messages import Message, ToolCall, ToolResult
from turnlog.session.result import Result

NOW = 1000.0

BEGUN = [e.Began(1, "agent"), e.Said(Message.user("Hi", id="m1"), "first")]


def calling(*ids):
    return e.Replied(Message("assistant", tuple(ToolCall(id, "pay", "{}") for id in ids), "m2"))


def waiting(id, kind="approval", expires_at=None):
    return e.Waited(id, kind, (Pending(id, "pay", {}, kind, 0, expires_at=expires_at),))


def result(id, status):
    return e.Settled(ToolResult(id, "pay", status))


def ended(reason):
    return e.Ended(Result(reason, 1))


IDLE = [*BEGUN, e.Replied(Message.assistant("Hello", id="m2")), ended("completed")]
WAITS = [*BEGUN, calling("a", "b"), waiting("a")]
STANDINGS = {
    "idle": IDLE,
    "unanswered": [*IDLE, e.Said(Message.user("Hello?", id="m3"))],
    "woken": [*IDLE, e.Said(Message("system", (), "m3"), wakes=True)],
    "failed": [*BEGUN, ended("failed")],
    "waiting": [*WAITS, waiting("b"), ended("suspended")],
    "overdue": [*WAITS, waiting("b", expires_at=NOW), ended("suspended")],
    "stalled": [*BEGUN, calling("a"), e.Started("a")],
}
