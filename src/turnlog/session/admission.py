"""From a caller's inputs to the entries that begin a run, whatever state the session is in."""

from collections.abc import Callable, Iterator
from typing import Literal

from turnlog.errors import InvalidAnswer, InvalidInput, PendingCalls
from turnlog.session import entries as e
from turnlog.session.answers import Answer, Approve, Deny, Pending, Provide
from turnlog.session.fold import fingerprint
from turnlog.session.messages import Message, Record
from turnlog.session.result import located
from turnlog.session.state import Call, State, Turn
from turnlog.session.steps import closed, closing, settled

IfPending = Literal["raise", "cancel", "queue"]

UNNAMED = "agent"

_FITS = {"approval": (Approve, Deny), "external": (Provide, Deny)}
_SUPERSEDED = "a new message came"


class Admission(Record, frozen=True):
    """What is new in a caller's inputs, once they have been checked against the session.

    Attributes:
        agent: The name of the agent that they were given to.
        vouched: A parent has checked the answers against their deadlines, when they came.
        repeat: The turn whose result the caller gets again, if there is nothing to do.
    """

    agent: str
    messages: list[Message]
    answers: list[Answer]
    key: str | None
    if_pending: IfPending
    now: float
    vouched: bool = False
    repeat: int | None = None

    def check(
        self, state: State, where: tuple[str, str], vet: Callable[[Pending, Approve], None]
    ) -> "Admission":
        """Drop what the session has had before, and raise if the rest does not fit it."""
        turn = state.turn
        asked = state.keys.get(self.key) if self.key is not None else None
        messages = self.messages if asked is None else []
        waits = {wait.id: wait for wait in turn.pending}
        answers: dict[str, Answer] = {}
        for answer in self.answers:
            mark = fingerprint(answer)
            if mark in state.answers:
                asked = state.answers[mark]
            elif mark not in answers:
                wait = _fitted(waits.pop(answer.id, None), answer, 0 if self.vouched else self.now)
                if isinstance(answer, Approve):
                    vet(wait, answer)
                answers[mark] = answer
        if answers and self.agent != turn.agent and UNNAMED not in (self.agent, turn.agent):
            raise InvalidAnswer(
                f"The agent {turn.agent!r} waits for this answer, and {self.agent!r} would finish "
                "the turn with other tools and rules. Give it to an agent of that name."
            )
        live = [] if turn.stop else [w for w in waits.values() if not w.expired(self.now)]
        if messages and self.if_pending == "cancel":
            _refuse_half_cancelled(turn, waits)
        if messages and live and self.if_pending == "raise":
            raise PendingCalls(
                f"Calls wait for an answer: {', '.join(f'{w.name} ({w.id})' for w in live)}. "
                'Answer them, or send the message with if_pending="cancel" or "queue".',
                located(live, *where),
            )
        news = self.replace(messages=messages, answers=list(answers.values()))
        if asked is not None and asked > turn.number:  # it was appended, and has had no turn
            asked = None
        if messages or answers or (asked is None and state.unanswered):
            return news
        if asked in (None, turn.number) and (_failed(turn) or needs_recovery(turn, self.now)):
            return news
        if (turn.result is None) if asked is None else (asked not in state.ends):
            raise InvalidInput("The session has no turn to continue. Send a message.")
        return news.replace(repeat=turn.number if asked is None else asked)

    def entries(self, state: State) -> Iterator[e.Entry]:
        """The entries that take the inputs in. Apply each before taking the next."""
        turn, agent = state.turn, self.agent
        if turn.status != "over":
            yield from self._reopen(turn)
        if _failed(turn) and not self.messages:
            yield e.Resumed(turn.number, "retry", agent)
        elif turn.status == "over":
            yield e.Began(turn.number + 1, agent)
        for n, message in enumerate(self.messages):
            yield e.Said(message, None if n else self.key)

    def _reopen(self, turn: Turn) -> Iterator[e.Entry]:
        crashed, cancel = turn.status == "running", e.Stopped("cancelled", _SUPERSEDED)
        waiting = not turn.stop and any(not wait.expired(self.now) for wait in turn.pending)
        agent = turn.agent if waiting and not self.answers else self.agent  # the waits stay its own
        if crashed:
            yield e.Resumed(turn.number, "crash", agent)
        if self.messages and not self.answers and (self.if_pending == "cancel" or not waiting):
            yield from [settled(call, "expired") for call in turn.open_calls if self._late(call)]
            yield from closing(turn, cancel)
            return
        if not crashed:
            cause: e.Cause = (
                "answer" if self.answers else "message" if self.messages else "deadline"
            )
            yield e.Resumed(turn.number, cause, agent)
        answers = {answer.id: answer for answer in self.answers}
        for call in turn.open_calls:
            if crashed and self.messages and not call.pending:
                yield closed(call, cancel)
                continue
            if crashed and self.messages and call.phase in ("ready", "orphaned"):
                yield e.Waited(call.id, "child", call.pending)
            yield from self._answer(call, [answers[w.id] for w in call.pending if w.id in answers])
            if call.pending and self.messages and self.if_pending == "cancel":
                yield closed(call, cancel)

    def _answer(self, call: Call, answers: list[Answer]) -> Iterator[e.Entry]:
        for answer in answers:
            yield e.Answered(call.id, answer)
        if call.phase == "child":
            if answers or any(wait.expired(self.now) for wait in call.pending):
                yield e.Woken(call.id)
        elif call.phase in _FITS:
            match answers:
                case [Approve()]:
                    yield e.Woken(call.id)
                case [Deny(reason=reason)]:
                    yield settled(call, "denied", reason=reason)
                case [Provide(output=output, media=media, error=True)]:
                    yield settled(call, "error", output=output, media=media)
                case [Provide(output=output, media=media)]:
                    said = call.answer
                    if said is None and call.terminal and isinstance(output, str):
                        said = output
                    yield settled(call, "ok", output=output, media=media, answer=said)
                case _ if self._late(call):
                    yield settled(call, "expired")

    def _late(self, call: Call) -> bool:
        return call.phase in _FITS and any(wait.expired(self.now) for wait in call.pending)


def needs_recovery(turn: Turn, now: float) -> bool:
    """Whether a turn, seen by the holder of its lease, has lost its writer or passed a deadline."""
    return turn.status == "running" or any(wait.expired(now) for wait in turn.pending)


def _refuse_half_cancelled(turn: Turn, unanswered: dict[str, Pending]) -> None:
    for call in turn.open_calls:
        if len({wait.id in unanswered for wait in call.pending}) > 1:
            raise InvalidAnswer(
                f"The sub-agent {call.request.name} would be cancelled before it could act on the "
                "answer. Answer or deny all of its waits."
            )


def _failed(turn: Turn) -> bool:
    return turn.status == "over" and turn.result is not None and turn.result.reason == "failed"


def _fitted(wait: Pending | None, answer: Answer, now: float) -> Pending:
    if wait is None:
        raise InvalidAnswer(
            f"No call {answer.id!r} waits in this session: it is unknown, or was already answered "
            "in another way, cancelled or expired. `pending()` lists the calls that wait."
        )
    if wait.expired(now):
        raise InvalidAnswer(f"The call {wait.name} ({wait.id}) has expired.")
    if not isinstance(answer, _FITS[wait.kind]):
        raise InvalidAnswer(
            f"The call {wait.name} ({wait.id}) is an {wait.kind} wait, which takes "
            f"{_FITS[wait.kind][0].__name__} or Deny, not {type(answer).__name__}."
        )
    return wait
