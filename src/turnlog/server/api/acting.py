"""The operations that run turns, or change a session."""

from contextlib import aclosing, suppress
from hashlib import sha256
from typing import Annotated, Any, Literal, Unpack

from msgspec import Meta, Struct
from msgspec.structs import asdict

from turnlog import (
    Answer,
    Approve,
    Deny,
    InvalidInput,
    Media,
    Message,
    Provide,
    Resolve,
    Result,
    RunOptions,
    TakenOver,
    UnknownSession,
)
from turnlog import events as ev
from turnlog.server.api.events import STRIDE, Ending, ending_of
from turnlog.server.api.operation import IDEMPOTENCY_KEY, Call, Operations
from turnlog.server.errors import HTTPError
from turnlog.session.labels import COPIED_BY
from turnlog.session.messages import new_id

operations = Operations()

RECENT = 250  # how many entries back a retried message is looked for

Patience = Annotated[bool, Meta(description="Respond only when the run has ended.")]


class _Body(Struct, forbid_unknown_fields=True):
    pass


class Words(_Body):
    """A message: text, media or both."""

    text: str = ""
    media: list[Media] = []

    def parts(self) -> list[str | Media]:
        if not (self.text.strip() or self.media):
            raise InvalidInput("A message needs text or media.")
        if any((each.data is None) == (each.url is None) for each in self.media):
            raise InvalidInput("Media has either `data`, in base64, or a `url`.")
        return [self.text, *self.media] if self.text else [*self.media]


class Accepted(Struct):
    """The input is stored. The run's events are those past the id `after`.

    `result` is set if the run has ended, as that of a repeated request has. `turn` is null if no
    turn runs, because an operator has the session or the answers needed none. A message that is
    `queued` came while a turn ran: `turn` is the one that is to follow, and the events past `after`
    include the rest of the running one.
    """

    session: str
    turn: int | None = None
    after: int = 0
    result: Ending | None = None
    queued: bool = False


class _Receipt:
    """What a run's events have said so far of the input that began it."""

    def __init__(self, call: Call) -> None:
        self.accepted, self.begun = Accepted(call.key.session), False
        self.result: Result[Any] | None = None
        self._view, self._first = call.view, 0

    @property
    def is_stored(self) -> bool:
        return self.begun or self.accepted.queued

    def note(self, batch: list[ev.Event]) -> None:
        for event in batch:
            if isinstance(event, ev.DurableEvent):
                self._first = self._first or _before(event)
            if isinstance(event, ev.QueuedEvent) and not event.seq:  # this request's own
                self.accepted.queued = True
            elif isinstance(event, ev.TurnStarted | ev.TurnResumed):
                self.accepted = Accepted(event.session, event.turn, _before(event))
                self.begun = True
            elif isinstance(event, ev.TurnFinished):  # or of a turn that this input ended
                if event.result.reason == "accepted":
                    self.accepted = Accepted(event.session, None, self._first)
                elif not self.begun:
                    self.accepted = Accepted(event.session, event.result.turn, _before(event))
                self.result = event.result
                self.accepted.result = ending_of(event.result, self._view)


async def _begin(
    call: Call, *inputs: Message | Answer, wait: bool, **options: Unpack[RunOptions[Any]]
) -> Accepted:
    call.connection.store_inputs(inputs)
    receipt = _Receipt(call)
    options = {**options, **call.where}
    try:
        async with aclosing(call.service.run(call.view, *inputs, **options)) as batches:
            async for batch in batches:
                receipt.note(batch)
                if receipt.is_stored and not wait:
                    break
    except HTTPError as refusal:
        if not (receipt.is_stored and refusal.status == 503):  # to try again would say it twice
            raise
    if (ended := receipt.result) and ended.pending:
        receipt.accepted.result = ending_of(ended, await call.session_view())
    return receipt.accepted


def _before(event: ev.Durable) -> int:
    return max(event.seq * STRIDE - 1, 0)


def _users(call: Call, words: Words) -> Message:
    by = None if call.caller.user == call.key.user else call.caller.user
    return Message.user(*words.parts()).replace(by=by)


class Sending(Words):
    """A user's message. `if_pending` says what it does while calls wait."""

    if_pending: Literal["queue", "cancel", "raise"] = "queue"
    wait: Patience = False


@operations.at("POST", "/sessions/{session}/messages", 202, IDEMPOTENCY_KEY)
async def send_message(call: Call, body: Sending) -> Accepted:
    """Send a message, which makes the session if it is new. The turn outlives the request.

    While a turn runs it is stored at once, and all that come meanwhile get one reply afterwards.
    """
    key = call.idempotency_key
    id = f"msg_{sha256(key.encode()).hexdigest()[:16]}" if key else new_id("msg")
    message = _users(call, body).replace(id=id)
    if key and not body.wait and (accepted := await _accepted_before(call, message)):
        return accepted
    accepted = await _begin(
        call, message, wait=body.wait, key=key, if_pending=body.if_pending, if_running="queue"
    )
    return (accepted.queued and await _place_of(call, message, queued=True)) or accepted


async def _accepted_before(call: Call, message: Message) -> Accepted | None:
    """What a retry is told while a turn runs. The key alone would wait for that turn's end."""
    with suppress(UnknownSession):
        if (await call.agent.latest_turn(**call.where)).status == "running":
            return await _place_of(call, message, queued=False)
    return None


async def _place_of(call: Call, message: Message, *, queued: bool) -> Accepted | None:
    """Where a message stands among recent events. One that is `queued` may be in the inbox yet."""
    head = await call.agent.head(**call.where)
    latest = await call.agent.latest_turn(**call.where)
    next_turn = None if latest.operator else latest.number + 1
    session, begun = call.key.session, None
    found = Accepted(session, next_turn, (head + 1) * STRIDE - 1, queued=True) if queued else None
    for event in await call.agent.events(**call.where, after=max(head - RECENT * ev.SEQ_STRIDE, 0)):
        match event:
            case ev.TurnStarted() | ev.TurnResumed():
                begun = event
            case ev.QueuedEvent() if event.message.id == message.id:
                found = Accepted(session, next_turn, _before(event), queued=True)
            case ev.MessageEvent() if begun and event.message.id == message.id:
                found = Accepted(session, begun.turn, _before(begun))
            case ev.TurnFinished(result=result):
                begun = None
                if found and not found.queued and found.turn == result.turn:
                    found.result = ending_of(result, call.view)
    return found


class Approval(_Body, tag="approve"):
    """Let a call run. `args` replaces all of its arguments."""

    id: str
    args: dict[str, Any] | None = None
    always: bool = False


class Denial(_Body, tag="deny"):
    """Refuse a call. The model is told the reason."""

    id: str
    reason: str | None = None


class Provision(_Body, tag="provide"):
    """Give an external call its result, or with `error` its failure; or answer a question."""

    id: str
    output: Any
    error: bool = False


class Resolution(_Body, tag="resolve"):
    """Say what became of the unknown call `id`. It never runs the call. Operators only."""

    id: str
    happened: bool
    output: Any = None


_ANSWERS: dict[type, type[Answer]] = {
    Approval: Approve,
    Denial: Deny,
    Provision: Provide,
    Resolution: Resolve,
}


class Answering(_Body):
    """Answers to any of the calls that wait."""

    answers: Annotated[list[Approval | Denial | Provision | Resolution], Meta(min_length=1)]
    wait: Patience = False

    def values(self) -> list[Answer]:
        return [_ANSWERS[type(each)](**asdict(each)) for each in self.answers]


@operations.at("POST", "/sessions/{session}/answers", 202)
async def answer_waits(call: Call, body: Answering) -> Accepted:
    """Answer calls that wait. An identical repeat changes nothing."""
    await call.agent.head(**call.where)  # raises if the session is unknown
    return await _begin(call, *body.values(), wait=body.wait)


class Continuing(_Body):
    """How to go on."""

    wait: Patience = False


@operations.at("POST", "/sessions/{session}/continue", 202)
async def continue_turn(call: Call, body: Continuing) -> Accepted:
    """Try a failed turn again, or finish one that was cut off."""
    accepted = await _begin(call, wait=body.wait)
    if accepted.turn is None:
        raise TakenOver((await call.agent.latest_turn(**call.where)).operator or "")
    return accepted


class Cancelling(Struct):
    background: Annotated[bool, Meta(description="Cancel all background calls too.")] = False
    call: Annotated[str, Meta(description="Cancel only this background call.")] | None = None


class Cancelled(Struct):
    """Whether there was anything to cancel."""

    cancelled: bool


@operations.at("POST", "/sessions/{session}/cancel")
async def cancel_turn(call: Call, query: Cancelling) -> Cancelled:
    """Cancel the turn that runs or waits, on whatever replica. Background calls go on.

    A message that was held behind its waits is then answered.
    """
    background = query.background if query.call is None else [query.call]
    cancelled = await call.agent.cancel(**call.where, background=background)
    # The cancel stands if a first message is not stored yet, or a sweep must begin the next turn.
    with suppress(UnknownSession, HTTPError):
        turn = await call.agent.latest_turn(**call.where)
        if cancelled and turn.status == "over" and turn.owes_turn:
            await _begin(call, wait=False)
    return Cancelled(cancelled)


@operations.at("POST", "/sessions/{session}/steer", 204)
async def steer_turn(call: Call, body: Words) -> None:
    """Give the model a message at its next step. If no turn runs, it is kept for the next."""
    call.require("steer")
    message = _users(call, body)
    call.connection.store_inputs([message])
    await call.agent.steer(message, **call.where)


class Forking(_Body):
    """Copy the session as it was before `turn`, or as it is; under the name `to`, or a new one."""

    turn: int | None = None
    to: str | None = None


class Forked(Struct):
    """The name of the copy, which belongs to the same user."""

    session: str


@operations.at("POST", "/sessions/{session}/fork", 201)
async def fork_session(call: Call, body: Forking) -> Forked:
    """Copy a session. An operator who has taken it over keeps only the original.

    An operator's copy of someone else's session is not in that user's lists.
    """
    call.require("fork")
    labels = {} if call.key.user == call.caller.user else {COPIED_BY: call.caller.user}
    async with call.connection.reading():
        if not call.caller.operator:
            call.connection.store(await _size(call))
        copy = await call.agent.fork(**call.where, turn=body.turn, to=body.to, labels=labels)
    return Forked(copy)


async def _size(call: Call) -> int:
    """The bytes of the session's own log."""
    size = count = 0
    while entries := (await call.agent.store.read(call.key, count, 1000)).entries:
        size, count = size + sum(map(len, entries)), count + len(entries)
    return size


@operations.at("DELETE", "/sessions/{session}", 204)
async def delete_session(call: Call) -> None:
    """Delete a session, once no turn runs in it."""
    call.require("delete")
    await call.agent.delete(**call.where)


class Taking(_Body):
    """With `force`, the session is taken even from another operator."""

    force: bool = False


@operations.at("POST", "/sessions/{session}/takeover", 204)
async def take_over(call: Call, body: Taking) -> None:
    """Take a session over, once no turn runs in it. Operators only.

    Until it is handed back, the user's messages are stored and the model is not called.
    """
    call.require_operator("take a session over")
    await call.agent.takeover(**call.where, by=call.caller.user, force=body.force)


@operations.at("POST", "/sessions/{session}/replies", 204, IDEMPOTENCY_KEY)
async def reply(call: Call, body: Words) -> None:
    """Reply in the agent's place. Operators only."""
    call.require_operator("reply in the agent's place")
    await call.agent.head(**call.where)  # an append would make an unknown session
    message = Message.assistant(*body.parts(), by=call.caller.user)
    await call.agent.append(message, **call.where, key=call.idempotency_key)


@operations.at("POST", "/sessions/{session}/handback", 204)
async def hand_back(call: Call) -> None:
    """Give a session back to the agent. Operators only.

    It answers a user who spoke last, and the notices and results that came meanwhile.
    """
    call.require_operator("hand a session back")
    await call.agent.handback(**call.where)
    turn = await call.agent.latest_turn(**call.where)
    messages = await call.agent.history(**call.where)
    if turn.owes_turn or (messages and messages[-1].role == "user" and not turn.pending):
        await _begin(call, wait=False)
