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
    RunOptions,
    TakenOver,
    UnknownSession,
)
from turnlog import events as ev
from turnlog.server.api.events import STRIDE, Ending, ending_of
from turnlog.server.api.operation import Call, Operations
from turnlog.server.errors import HTTPError

operations = Operations()

RECENT = 250  # how many entries back a retried message is looked for

Patience = Annotated[bool, Meta(description="Respond only when the run has ended.")]

_ONCE = ("Idempotency-Key", "Within a session, the same key is the same request, done once.")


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
    turn runs, because an operator has the session.
    """

    session: str
    turn: int | None = None
    after: int = 0
    result: Ending | None = None


class _Receipt:
    """What a run's events have said so far of the input that began it."""

    def __init__(self, call: Call) -> None:
        self.accepted, self.begun = Accepted(call.key.session), False
        self._view = call.view

    def note(self, batch: list[ev.Event]) -> None:
        for event in batch:
            if isinstance(event, ev.TurnStarted | ev.TurnResumed):
                self.accepted = Accepted(event.session, event.turn, _before(event))
                self.begun = True
            elif isinstance(event, ev.TurnFinished):  # or of a turn that this input ended
                if not self.begun:
                    self.accepted = Accepted(event.session, event.result.turn, _before(event))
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
                if receipt.begun and not wait:
                    break
    except HTTPError as refusal:
        if not (receipt.begun and refusal.status == 503):  # to try again would say it twice
            raise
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


@operations.at("POST", "/sessions/{session}/messages", 202, _ONCE)
async def send_message(call: Call, body: Sending) -> Accepted:
    """Send a message, which makes the session if it is new. The turn outlives the request."""
    key = call.request.headers.get(_ONCE[0]) or None
    message = _users(call, body)
    if key:
        message = message.replace(id=f"msg_{sha256(key.encode()).hexdigest()[:16]}")
        if not body.wait and (accepted := await _under_way(call, message)):
            return accepted
    return await _begin(call, message, wait=body.wait, key=key, if_pending=body.if_pending)


async def _under_way(call: Call, message: Message) -> Accepted | None:
    """The running turn that has this message. The key alone would wait for that turn's end."""
    with suppress(UnknownSession):
        turn, begun = await call.agent.latest_turn(**call.where), None
        if turn.status != "running":
            return None
        after = max(await call.agent.head(**call.where) - RECENT * ev.SEQ_STRIDE, 0)
        for event in await call.agent.events(**call.where, after=after):
            if isinstance(event, ev.TurnStarted | ev.TurnResumed) and event.turn == turn.number:
                begun = event
            elif begun and isinstance(event, ev.MessageEvent) and event.message.id == message.id:
                return Accepted(event.session, turn.number, _before(begun))
    return None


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
    """Give an external call its result, or with `error` its failure."""

    id: str
    output: Any
    error: bool = False


_ANSWERS: dict[type, type[Answer]] = {Approval: Approve, Denial: Deny, Provision: Provide}


class Answering(_Body):
    """Answers to any of the calls that wait."""

    answers: Annotated[list[Approval | Denial | Provision], Meta(min_length=1)]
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


class Cancelled(Struct):
    """Whether there was a turn to cancel."""

    cancelled: bool


@operations.at("POST", "/sessions/{session}/cancel")
async def cancel_turn(call: Call) -> Cancelled:
    """Cancel the turn that runs or waits, on whatever replica."""
    return Cancelled(await call.agent.cancel(**call.where))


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
    """Copy a session. An operator who has taken it over keeps only the original."""
    call.require("fork")
    async with call.connection.reading():
        if not call.caller.operator:
            call.connection.store(await _size(call))
        copy = await call.agent.fork(**call.where, turn=body.turn, to=body.to)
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


@operations.at("POST", "/sessions/{session}/replies", 204, _ONCE)
async def reply(call: Call, body: Words) -> None:
    """Reply in the agent's place. Operators only."""
    call.require_operator("reply in the agent's place")
    await call.agent.head(**call.where)  # an append would make an unknown session
    message = Message.assistant(*body.parts(), by=call.caller.user)
    await call.agent.append(message, **call.where, key=call.request.headers.get(_ONCE[0]) or None)


@operations.at("POST", "/sessions/{session}/handback", 204)
async def hand_back(call: Call) -> None:
    """Give a session back to the agent, which answers a user who spoke last. Operators only."""
    call.require_operator("hand a session back")
    await call.agent.handback(**call.where)
    messages = await call.agent.history(**call.where)
    if messages and messages[-1].role == "user" and not await call.agent.pending(**call.where):
        await _begin(call, wait=False)
