"""What a log adds up to. Only `fold` changes these records."""

from typing import Any, Literal

from msgspec import Struct, field

from turnlog.session.answers import Answer, Approve, Pending
from turnlog.session.entries import Stopped, TurnSetup, Waited
from turnlog.session.messages import Message, Record, ToolCall, ToolResult, Usage
from turnlog.session.result import Result
from turnlog.session.sent import Prompt

Phase = Literal["ready", "approval", "external", "child", "started", "orphaned", "settled"]


class Approval(Record, frozen=True):
    """An approval, with what its giver was shown."""

    wait: Waited
    answer: Approve

    @property
    def role(self) -> str | None:
        return self.wait.pending[0].role

    @property
    def args(self) -> dict[str, Any]:
        """The arguments that it is for."""
        return self.wait.pending[0].args if self.answer.args is None else self.answer.args

    @property
    def is_edit(self) -> bool:
        return self.args != self.wait.pending[0].args


class Call(Struct):
    """A call of the latest step.

    Attributes:
        phase: `orphaned` is `started` by a writer that has since died.
        starts: How often its body has begun since it last waited.
        wait: Its latest wait of its own.
        approvals: Those that stand: the latest at each gate, since the last edit.
        edited_args: What an approver put in place of the model's arguments.
        answers: The answers to its sub-agent's waits.
        answer: What it will have said to the user, once its result is provided.
        pending: Its unanswered waits: its own one, or its sub-agent's.
    """

    request: ToolCall
    terminal: bool = False
    alone: bool = False
    phase: Phase = "ready"
    starts: int = 0
    started_at: float | None = None
    idempotent: bool = False
    child: bool = False
    pending: tuple[Pending, ...] = ()
    wait: Waited | None = None
    approvals: tuple[Approval, ...] = ()
    edited_args: dict[str, Any] | None = None
    answer: str | None = None
    answers: list[Answer] = []
    result: ToolResult | None = None

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.status == "ok" and not self.result.withheld


class Turn(Struct):
    """The latest turn.

    Attributes:
        reply: The model's latest reply, which `finish` and `calls` belong to.
        open: How many of those calls have no result.
        unseen: Whether the model has yet to see something that was said to it.
        cut_off: Calls that ended `unknown`, here or in a sub-agent, and may not be repeated.
        done: The names of the tools that succeeded, here or in a sub-agent.
        crashes: How often it was taken over since it last made progress.
        result: How its latest run ended.
    """

    number: int = 0
    agent: str = ""
    fingerprint: str | None = None
    setup: TurnSetup | None = None
    status: Literal["running", "suspended", "over"] = "over"
    steps: int = 0
    usage: Usage = Usage()
    reply: Message | None = None
    finish: str | None = None
    calls: dict[str, Call] = {}
    open: int = 0
    unseen: bool = False
    reminders: int = 0
    silences: int = 0
    cut_off: list[tuple[str, Any]] = []
    done: dict[str, None] = {}
    crashes: int = 0
    stop: Stopped | None = None
    result: Result[Any] | None = None

    @property
    def pending(self) -> list[Pending]:
        return [wait for call in self.calls.values() for wait in call.pending]

    @property
    def deadline(self) -> float | None:
        """When the first of its waits expires."""
        return min((w.expires_at for w in self.pending if w.expires_at is not None), default=None)

    @property
    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.result is None]

    @property
    def results(self) -> list[ToolResult]:
        return [call.result for call in self.calls.values() if call.result is not None]

    @property
    def terminal_result(self) -> ToolResult | None:
        for call in self.calls.values():
            if call.terminal and call.succeeded:
                return call.result
        return None


class State(Struct):
    """A session after its first `version` entries.

    Attributes:
        messages: What the model sees. Fully paired whenever no call is open.
        queued: Messages that wait behind open calls.
        unanswered: Whether the last message is a user's that came outside any turn.
        context_tokens: The size of `messages` at the latest reply, by the provider's count.
        refused: The ids of the messages that were new in a request that the provider refused.
        keys: The turn of each idempotency key. A message between turns belongs to the next.
        answers: The turn of each answer, by the answer's fingerprint.
        ends: The position of the latest `Ended` of the latest turn, and of each that was asked for.
        asked: The latest turn that a key or an answer names; it may be yet to begin.
        fetched: A log's id, and how much of its inbox has been dealt with.
        operator: Who has taken the session over, if anyone has.
        fixed: The names of the labels that cannot be changed.
        prompts: For each purpose, that of the latest request.
    """

    version: int = 0
    created_at: float = 0.0
    title: str = ""
    turn: Turn = field(default_factory=Turn)
    messages: list[Message] = []
    queued: list[Message] = []
    unanswered: bool = False
    values: dict[str, Any] = {}
    context_tokens: int = 0
    refused: tuple[str, ...] = ()
    keys: dict[str, int] = {}
    answers: dict[str, int] = {}
    ends: dict[int, int] = {}
    asked: int = 0
    fetched: tuple[str, int] = ("", 0)
    operator: str | None = None
    labels: dict[str, str] = {}
    fixed: tuple[str, ...] = ()
    prompts: dict[str, Prompt] = {}
