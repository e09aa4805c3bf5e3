"""The entries of a log, and their stored form: one JSON object each."""

import time
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from turnlog.errors import InvalidInput, StoreError, WrongKey
from turnlog.session.answers import Answer, Pending, Resolve, Unresolved
from turnlog.session.messages import Message, Record, ToolResult, Usage
from turnlog.session.result import Result
from turnlog.session.sent import Sent
from turnlog.session.text import valid
from turnlog.session.usage import UNKNOWN, Charge

FORMAT = 2
MAX_ENTRY_BYTES = 64 * 2**20
ENCRYPTED = b"\xfftl\x01"  # how an encrypted entry begins, as no JSON does

HeldWhen = Literal["always", "unless_cancelled"] | None
Cause = Literal["answer", "message", "deadline", "retry", "crash"]
Rating = Literal["up", "down"]


class _Entry(Record, frozen=True, kw_only=True, gc=False, tag=str.lower):
    # `encode` raises it where an entry needs more. A plain default would be left out of the JSON.
    v: Annotated[int, msgspec.Meta(le=FORMAT)] = msgspec.field(default_factory=(1).__int__)
    at: float = msgspec.field(default_factory=time.time)
    forked: bool = False  # it happened in another session, and is counted there


class TurnSetup(Record, frozen=True):
    """What `run` was given for one turn alone.

    Attributes:
        tools: The options and schemas of the tools that have no body.
        unstored: Names what no log can hold, and whoever continues the turn must give again.
    """

    model: str | None = None
    settings: dict[str, Any] | None = None
    tools: tuple[dict[str, Any], ...] = ()
    unstored: tuple[str, ...] = ()

    def fits(self, turn: "TurnSetup | None") -> bool:
        """Whether a message that came with this may join that turn: it has its model and deps."""
        turn = turn or TurnSetup()
        lacking = {"model=", "deps="}.intersection(self.unstored).difference(turn.unstored)
        return not lacking and self.model in (None, turn.model)


class Began(_Entry, frozen=True):
    """A turn begins. `fingerprint` tells apart the agents that have no name.

    Attributes:
        overlaps: A background call or a queued message from before it is still open.
        guarded: The agent has input guards, so text from outside should come by way of it.
    """

    turn: int
    agent: str
    fingerprint: str | None = None
    setup: TurnSetup | None = None
    overlaps: bool = False
    guarded: bool = False


class Resumed(_Entry, frozen=True):
    """A turn goes on after a wait, a failure or the death of its writer.

    `fingerprint` and `setup` are given where they change.
    """

    turn: int
    cause: Cause
    agent: str
    fingerprint: str | None = None
    setup: TurnSetup | None = None


class Resolved(_Entry, frozen=True):
    """What became of a call that was settled `unknown`. With `failed`, its body raised."""

    answer: Resolve
    name: str
    failed: bool = False
    withheld: bool = False


class Said(_Entry, frozen=True):
    """A message from outside. While calls are open it is queued behind them.

    If it `wakes` the agent, any worker begins a turn for it. So it does for one that is `held`
    behind a wait, should that turn be cancelled before the model has read it.

    With `resolved`, it tells of a call in a sub-agent that is still open. A `Resolved` of its own
    would be illegal to a reader that learns of that call only when the sub-agent ends.
    """

    message: Message
    key: str | None = None
    wakes: bool = False
    held: bool = False
    resolved: Resolved | None = None


class Queued(_Entry, frozen=True):
    """A message came while a turn ran, with this set-up. It is `Said` after that turn."""

    message: Message
    key: str | None = None
    setup: TurnSetup | None = None


class Replied(_Entry, frozen=True):
    """The model's reply. `terminal` and `alone` name calls, so that the fold needs no tools."""

    message: Message
    usage: Usage = Usage()
    finish: Literal["stop", "length", "pause"] = "stop"
    started_at: float | None = None
    terminal: tuple[str, ...] = ()
    alone: tuple[str, ...] = ()
    sent: Sent | None = None  # its request, unless that was as before

    @property
    def itemized_usage(self) -> Usage:
        """Its usage with a charge, which turnlog 0.1 and importers did not write."""
        if self.usage.charges or not any(self.usage.counts):
            return self.usage
        model, at = self.message.model or UNKNOWN, self.started_at or self.at
        charge = Charge(*self.usage.counts, model=model, purpose="step", at=at)
        return self.usage.replace(charges=(charge,))


class Reminded(_Entry, frozen=True):
    """The model answered in plain text where a terminal tool is required, or was `silent`."""

    silent: bool = False


class Started(_Entry, frozen=True):
    """A tool's body is about to run: with `args`, if a middleware changed them.

    Attributes:
        hold: When an identical call is held back, should this one end `unknown`: `always`, or
            unless it was a cancel that cut it off.
    """

    id: str
    idempotent: bool = False
    child: bool = False
    args: dict[str, Any] | None = None
    hold: HeldWhen = None
    resumable: bool = False


class Stepped(_Entry, frozen=True):
    """A step of a resumable tool is about to run; or is `done`, with a value or an error."""

    id: str
    name: str
    done: bool = False
    value: Any = None
    error: str | None = None


class Deferred(_Entry, frozen=True):
    """A call leaves its turn, and goes on in the background."""

    id: str
    name: str


class Orphaned(_Entry, frozen=True):
    """The worker that ran a background call has died."""

    id: str


class Waited(_Entry, frozen=True):
    """A call waits: for its own answer, or for those of its sub-agent.

    Attributes:
        answer: A terminal call's streamed argument, which is shown once the call succeeds.
        gate: For an approval, the middleware that asks, or the gate's place in the tool's list.
            For an input, the question.
        contract: For an approval, digests of the tool's version and of each argument's schema.
        unresolved: For a sub-agent, its calls that are unknown. `None` says nothing of them.
    """

    id: str
    kind: Literal["approval", "external", "input", "child"]
    pending: tuple[Pending, ...]
    answer: str | None = None
    gate: str | None = None
    contract: dict[str, str] | None = None
    unresolved: tuple[Unresolved, ...] | None = None


class Answered(_Entry, frozen=True):
    """An answer to the call `id`, or to a call of its sub-agent."""

    id: str
    answer: Answer


class Woken(_Entry, frozen=True):
    """A call's wait is over, and it may run."""

    id: str


class Settled(_Entry, frozen=True):
    """A call has its one result.

    Attributes:
        cut_off: The calls that ended `unknown` within its sub-agent, as name and arguments.
        done: The tools that succeeded within its sub-agent, and the finished steps of others.
        unresolved: The calls of its sub-agent that are still unknown.
        held: If it is `unknown`, whether an identical call is held back until it is resolved.
        late: It was cut off, but its body or its `reconcile` has since told what happened.
        quiet: It ends a background call on a caller's order, and so does not wake the agent.
        handed_out: The tools within its sub-agent whose calls got no external result.
    """

    result: ToolResult
    started_at: float | None = None
    cut_off: tuple[tuple[str, Any], ...] = ()
    done: tuple[str, ...] = ()
    unresolved: tuple[Unresolved, ...] = ()
    held: bool = False
    late: bool = False
    quiet: bool = False
    handed_out: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        """The id of the call."""
        return self.result.id


class Stopped(_Entry, frozen=True):
    """The turn is to end as soon as its running calls have settled.

    Unless it is `stopped` or `patient`, they are cut off. `by_middleware` is as for `Stored`.
    """

    reason: Literal["stopped", "cancelled", "limit", "failed"]
    detail: str | None = None
    patient: bool = False
    by_middleware: bool = False


class Ended(_Entry, frozen=True):
    """A run is over. `refused` says that the provider turned the request itself down."""

    result: Result[Any]
    refused: bool = False


class Stored(_Entry, frozen=True):
    """A change to `ctx.state`.

    Attributes:
        by_middleware: It follows a step's results, yet none of those calls made it.
    """

    values: dict[str, Any] = {}
    removed: tuple[str, ...] = ()
    by_middleware: bool = False


class Spent(_Entry, frozen=True):
    """Tokens spent on no reply of this log: on side requests, discarded replies or sub-agents.

    Attributes:
        outside: They belong to no turn: a guard spent them on a message that began none.
        sent: A request that no reply stands for. Its tokens, if any, are in another entry.
    """

    usage: Usage
    outside: bool = False
    sent: Sent | None = None


class Rated(_Entry, frozen=True):
    """Someone's opinion of a reply, in place of their earlier one.

    Attributes:
        by: Who gave it, where that is not the session's user.
        model: The one that wrote the reply.
    """

    message_id: str
    rating: Rating | None = None
    comment: str | None = None
    by: str | None = None
    model: str | None = None


class Compacted(_Entry, frozen=True):
    """From now on the model sees `summary` in place of its first `upto` messages.

    One that is `redacted` may have quoted a message that was removed, and no longer counts.
    """

    upto: int
    summary: str
    redacted: bool = False


class Withheld(_Entry, frozen=True):
    """The model no longer sees these messages: with them it is refused, without them it is not.

    Or it names those that their sender has `withdrawn`, while they were queued or held behind a
    wait. It then has no `ids`, so that a reader who knows of no withdrawals refuses it.
    """

    ids: tuple[str, ...] = ()
    withdrawn: tuple[str, ...] = ()


class Rewound(_Entry, frozen=True):
    """The conversation goes back to before `turn`: the first `keep` messages, then `messages`.

    `agent` was in charge then, if the session had been handed off. If it `wakes`, the agent is
    still owed a turn, for news among `messages`.
    """

    turn: int
    keep: int
    messages: tuple[Message, ...] = ()
    agent: str | None = None
    wakes: bool = False


class Fetched(_Entry, frozen=True):
    """The first `count` items in the inbox of the log `log_id` have been dealt with.

    Attributes:
        left: How many more the writer has seen, and put off. They keep the session due.
    """

    log_id: str
    count: int
    left: int = 0


ERASURE = "turnlog:erase_user"  # in an operator's place, so that no turn begins during an erasure


class Assigned(_Entry, frozen=True):
    """An operator takes the session over; or, with none, it is handed back to the agent."""

    operator: str | None = None


class Labeled(_Entry, frozen=True):
    """The session's labels get these values. Those named in `fixed` can never change again.

    Attributes:
        adopted: They are fixed by a scope in which the session did not begin.
    """

    values: dict[str, str]
    fixed: tuple[str, ...] = ()
    adopted: bool = False


class Redacted(_Entry, frozen=True):
    """Earlier entries were overwritten in this same write, to remove a message."""

    message_id: str


class HandedOff(_Entry, frozen=True):
    """The agent `name` is in charge from the next step on. `back` says that it is the first."""

    name: str
    back: bool = False


class Scheduled(_Entry, frozen=True):
    """A timer is set, in place of any with the same key. `due` is in Unix seconds.

    `call` names the sub-agent's call that set it, whose result is in another log.
    """

    key: str
    text: str
    due: float
    unless_reply: bool = False
    call: str | None = None


class Unscheduled(_Entry, frozen=True):
    """A timer has `fired`, or is dropped."""

    key: str
    fired: bool = False


TimerChange = Scheduled | Unscheduled


class Planned(_Entry, frozen=True):
    """A running call has set or dropped a timer, which takes effect with the call's result.

    This is kept in case a crash cuts the call off, and it is then found to have happened.
    """

    call: str
    change: TimerChange


class Overdue(_Entry, frozen=True):
    """A wait has gone unanswered for its `remind_after`."""

    wait: Pending


class Forked(_Entry, frozen=True):
    """The log is a copy. The turn that the original still owes is not owed here."""


Entry = (
    Began | Resumed | Said | Replied | Reminded | Started | Waited | Answered | Woken | Settled
    | Stopped | Ended | Stored | Spent | Compacted | Withheld | Rewound | Fetched | Assigned
    | Labeled | Rated | Redacted | Queued | Stepped | Deferred | Orphaned | Resolved | HandedOff
    | Scheduled | Unscheduled | Planned | Overdue | Forked
)  # fmt: skip


def charges_of(entry: Entry) -> tuple[Charge, ...]:
    """The requests that an entry of a session's own log accounts for."""
    if entry.forked:
        return ()
    if isinstance(entry, Replied):
        return entry.itemized_usage.charges
    return entry.usage.itemized() if isinstance(entry, Spent) else ()


def _always(entry: Entry) -> bool:
    return True


# When an entry needs format 2: a reader of format 1 would not know it, or would act on it wrongly.
# Such a reader passes over fields that it does not know, so not every new field is listed.
_NEEDS_FORMAT_2: dict[type, Callable[[Any], object]] = {
    Began: attrgetter("setup"),
    Resumed: attrgetter("setup"),
    Said: attrgetter("wakes"),
    Started: attrgetter("resumable"),
    Waited: lambda entry: any(
        wait.role or wait.id != wait.call_id or wait.remind_at or wait.kind == "input"
        for wait in entry.pending
    ),
    Settled: attrgetter("late"),
    Spent: attrgetter("outside"),
    Compacted: attrgetter("redacted"),
    Withheld: attrgetter("withdrawn"),
    **dict.fromkeys((Assigned, Labeled, Rated, Redacted, Queued, Stepped, Deferred), _always),
    **dict.fromkeys((Orphaned, Resolved, HandedOff, Scheduled, Unscheduled, Overdue), _always),
    **dict.fromkeys((Planned, Forked), _always),
}


class _Versioned(msgspec.Struct):
    v: int


_encode = msgspec.json.Encoder().encode
_decoder = msgspec.json.Decoder(Entry)
_decode = _decoder.decode


def encode(entry: Entry) -> tuple[Entry, bytes]:
    """The entry, stamped with the oldest format that can read it, and its stored form."""
    if (needs := _NEEDS_FORMAT_2.get(type(entry))) and needs(entry):
        entry = entry.replace(v=2)
    try:
        try:
            data = _encode(entry)
        except (UnicodeEncodeError, TypeError):
            entry = valid(entry)
            data = _encode(entry)
    except (TypeError, RecursionError) as error:
        raise InvalidInput(f"A value cannot be stored: {error}") from error
    if len(data) > MAX_ENTRY_BYTES:
        raise InvalidInput(
            f"A message or result of {len(data):,} bytes is over the limit of {MAX_ENTRY_BYTES:,}."
        )
    return entry, data


def read_back(data: bytes) -> Entry:
    """A new entry as every later reader will get it. Records do not check their own fields."""
    try:
        entry: Entry = _decode(data)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"A value of the wrong type cannot be stored: {error}") from error
    return entry


def decode(data: bytes) -> Entry:
    """Read a stored entry. One that cannot be understood is refused, never skipped."""
    try:
        entry: Entry = _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if data.startswith(ENCRYPTED):
            raise WrongKey() from None
        _refuse_newer(data)
        raise StoreError(f"The log holds an entry that cannot be read: {error}") from error
    return entry


def decode_lines(lines: bytes) -> list[Entry]:
    """Many entries at once; or none, if `decode` would refuse any."""
    try:
        entries: list[Entry] = _decoder.decode_lines(lines)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    return entries


def _refuse_newer(data: bytes) -> None:
    try:
        version = msgspec.json.decode(data, type=_Versioned).v
    except msgspec.DecodeError:
        return
    if version > FORMAT:
        raise StoreError(
            f"The log holds an entry of format {version}, and this turnlog reads up to {FORMAT}. "
            "Upgrade turnlog."
        )
