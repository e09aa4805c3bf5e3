"""What a log adds up to. Only `fold` changes these records."""

from typing import Any, Literal

from msgspec import Struct, field

from turnlog.session.answers import Answer, Approve, Pending, Unresolved
from turnlog.session.entries import (
    Planned,
    Queued,
    Resolved,
    Scheduled,
    Started,
    Stepped,
    Stopped,
    TurnSetup,
    Waited,
)
from turnlog.session.messages import Message, Record, ToolCall, ToolResult, Usage
from turnlog.session.result import Result
from turnlog.session.sent import Prompt
from turnlog.session.usage import NO_USAGE

Phase = Literal["ready", "approval", "external", "input", "child", "started", "orphaned", "settled"]


MAX_STARTS = 3
WITHDRAWN = 0  # in place of a turn, for the key of a message that is to have none


class Origin(Record, frozen=True):
    """The turn that made a background call: its number, the agent in charge, and its set-up."""

    turn: int
    agent: str | None = None
    setup: TurnSetup | None = None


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


class Call(Struct, gc=False):
    """A call of the latest step.

    Attributes:
        phase: `orphaned` is `started` by a writer that has since died.
        starts: How often its body has begun since it last waited.
        wait: Its latest wait of its own.
        approvals: Those that stand: the latest at each gate, since the last edit.
        edited_args: What an approver put in place of the model's arguments.
        answers: The answers to its sub-agent's waits.
        unresolved: The ids of its sub-agent's unknown calls as of the latest wait, if that said.
        resolutions: By id, what has since been found out about those, for the sub-agent to hear.
        answer: What it will have said to the user, once its result is provided.
        pending: Its unanswered waits: its own one, or its sub-agent's.
        start: Its latest `Started`.
        steps: The latest entry of each of its steps, and `inputs` the answers to its questions.
        moves: How many entries it has had, and `epoch` how many workers it has lost.
        origin: For a background call, the turn that made it.
    """

    request: ToolCall
    terminal: bool = False
    alone: bool = False
    phase: Phase = "ready"
    starts: int = 0
    started_at: float | None = None
    start: Started | None = None
    pending: tuple[Pending, ...] = ()
    wait: Waited | None = None
    approvals: tuple[Approval, ...] = ()
    edited_args: dict[str, Any] | None = None
    answer: str | None = None
    answers: list[Answer] = []
    result: ToolResult | None = None
    steps: dict[str, Stepped] = {}
    inputs: dict[str, Any] = {}
    moves: int = 0
    epoch: int = 0
    origin: Origin | None = None
    unresolved: tuple[str, ...] | None = None
    resolutions: dict[str, Resolved] = {}

    @property
    def idempotent(self) -> bool:
        return self.start is not None and self.start.idempotent

    @property
    def child(self) -> bool:
        """Whether a sub-agent has run for it."""
        return self.start is not None and self.start.child

    @property
    def is_busy(self) -> bool:
        """Whether it runs, or is to: it has no result, and waits for nobody."""
        return self.phase in ("ready", "started", "orphaned")

    @property
    def ran_with(self) -> dict[str, Any]:
        """Its arguments, as approvers and middleware left them."""
        changed = self.start.args if self.start else None
        return next(a for a in (changed, self.edited_args, self.request.args, {}) if a is not None)

    @property
    def cut_off_step(self) -> str | None:
        """A step that has begun and not finished."""
        return next((step.name for step in self.steps.values() if not step.done), None)

    @property
    def finished_steps(self) -> list[str]:
        return [step.name for step in self.steps.values() if step.done and step.error is None]

    @property
    def may_restart(self) -> bool:
        """Whether its body may be entered again, after a crash."""
        resumes = self.start is not None and self.start.resumable and not self.cut_off_step
        return (self.idempotent or resumes) and self.starts < MAX_STARTS

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def succeeded(self) -> bool:
        return self.result is not None and self.result.status == "ok" and not self.result.withheld


class Turn(Struct, gc=False):
    """The latest turn.

    Attributes:
        reply: The model's latest reply, which `finish` and `calls` belong to.
        open: How many of those calls have no result.
        unseen: Whether the model has yet to see something that was said to it.
        held: For each of those things that is a message held behind a wait, its id and its key.
        cut_off: Calls that ended `unknown`, here or in a sub-agent, and may not be repeated.
        in_charge: The agent that the session has been handed to, unless that is the first.
        speaker: The one that was in charge when `reply` was written.
        done: The tools that succeeded and the finished steps of others, here or in a sub-agent.
        failed: Its own calls that failed or were refused, each as a name and a status.
        handed_out: The tools whose calls got no external result, here or in a sub-agent.
        crashes: How often it was taken over since it last made progress.
        result: How its latest run ended.
        unattended: It answers only notices or background results, and was never resumed.
    """

    number: int = 0
    agent: str = ""
    fingerprint: str | None = None
    setup: TurnSetup | None = None
    status: Literal["running", "suspended", "over"] = "over"
    steps: int = 0
    usage: Usage = NO_USAGE
    reply: Message | None = None
    finish: str | None = None
    calls: dict[str, Call] = {}
    open: int = 0
    unseen: bool = False
    held: tuple[tuple[str, str | None], ...] = ()
    reminders: int = 0
    silences: int = 0
    speaker: str | None = None
    handoffs: int = 0
    in_charge: str | None = None
    cut_off: list[tuple[str, Any]] = []
    done: dict[str, None] = {}
    failed: tuple[str, ...] = ()
    handed_out: tuple[str, ...] = ()
    crashes: int = 0
    stop: Stopped | None = None
    result: Result[Any] | None = None
    unattended: bool = False

    @property
    def pending(self) -> list[Pending]:
        return [wait for call in self.calls.values() for wait in call.pending]

    @property
    def awaits_model(self) -> bool:
        """Whether its writer, if that has died, may have had a request under way."""
        return self.status == "running" and not (self.open or self.stop)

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
        put_off: How many further items there a writer has seen.
        operator: Who has taken the session over, if anyone has.
        background: The calls that have left their turns, and have no result yet.
        backlog: Messages that came while a turn ran, and follow it.
        woken: Something has come that the model has yet to be asked about.
        next_setup: The set-up that came with the backlog or a background result.
        planned: By timer, the changes that calls have made and that are not in effect yet.
        handed_up: The call and the key of each timer from a sub-agent that may still be running.
        reminded: The waits whose reminder has been given, since a turn last began with none open.
        fixed: The names of the labels that cannot be changed.
        tenant: The labels of the scope in which the session began.
        guarded: The agent that began the latest turn had input guards.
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
    put_off: int = 0
    operator: str | None = None
    background: dict[str, Call] = {}
    unresolved: dict[str, Unresolved] = {}
    timers: dict[str, Scheduled] = {}
    planned: dict[str, Planned] = {}
    handed_up: tuple[tuple[str, str], ...] = ()
    backlog: list[Queued] = []
    woken: bool = False
    next_setup: TurnSetup | None = None
    reminded: set[str] = set()
    labels: dict[str, str] = {}
    fixed: tuple[str, ...] = ()
    prompts: dict[str, Prompt] = {}
    tenant: dict[str, str] = {}
    guarded: bool = False

    def call(self, id: str) -> Call | None:
        """The call of this id, if it is in the background or in the latest step."""
        return self.background.get(id) or self.turn.calls.get(id)

    @property
    def calls(self) -> list[Call]:
        """Those in the background, then those of the latest step."""
        return [*self.background.values(), *self.turn.calls.values()]

    def holder_of(self, id: str) -> Call | None:
        """The open call within whose sub-agent this unknown call was made, if there is one."""
        calls = (*self.turn.open_calls, *self.background.values())
        return next((call for call in calls if id in (call.unresolved or ())), None)

    def is_queued(self, key: str | None) -> bool:
        """Whether a message with this idempotency key is in the backlog."""
        return key is not None and any(queued.key == key for queued in self.backlog)

    @property
    def unread(self) -> dict[str, str | None]:
        """The key of each message that is queued or held, and is still owed a reply, by its id."""
        held = self.turn.held if self.turn.status != "over" or self.woken else ()
        return dict(held) | {queued.message.id: queued.key for queued in self.backlog}

    @property
    def speaker(self) -> str | None:
        """The agent whose work is next, unless that is the first. A step keeps its own."""
        return self.turn.speaker if self.turn.open else self.turn.in_charge

    @property
    def background_pending(self) -> list[Pending]:
        return [wait for call in self.background.values() for wait in call.pending]

    @property
    def pending(self) -> list[Pending]:
        """All that waits, in the turn or in the background."""
        return [*self.background_pending, *self.turn.pending]

    @property
    def owes_turn(self) -> bool:
        """Whether something has come that any worker should now put to the model."""
        is_free = self.turn.status == "over" and self.operator is None
        return self.backlog_may_follow or (self.woken and is_free)

    @property
    def backlog_may_follow(self) -> bool:
        """Whether messages are queued, and need not wait for a turn of their own set-up."""
        turn, setup = self.turn, self.next_setup
        needs_own_turn = turn.status == "suspended" and setup and not setup.fits(turn.setup)
        return bool(self.backlog) and not needs_own_turn

    @property
    def deadline(self) -> float | None:
        """When the next timer, reminder or expiry is, in Unix seconds."""
        waits = [w for call in self.calls for w in call.pending if w.remind_at or w.expires_at]
        times = [wait.remind_at for wait in waits if wait.id not in self.reminded]
        times += [wait.expires_at for wait in waits]
        times += [timer.due for timer in self.timers.values()]
        return min((time for time in times if time is not None), default=None)

    @property
    def running_in_background(self) -> list[Call]:
        return [call for call in self.background.values() if call.is_busy]

    @property
    def due(self) -> float | None:
        """When a sweep next has work here: 0 while anything runs, since its worker may die."""
        if self.turn.status == "running" or self.owes_turn or self.put_off:
            return 0.0
        if not (self.turn.open or self.background or self.timers):
            return None
        return 0.0 if self.running_in_background else self.deadline
