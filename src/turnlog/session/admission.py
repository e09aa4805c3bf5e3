"""Admission: what a caller's inputs do to a session, whatever state it is in."""

from collections.abc import Callable, Iterator
from typing import Literal

from turnlog.errors import InvalidAnswer, InvalidInput, PendingCalls, TakenOver
from turnlog.session import entries as e
from turnlog.session.answers import Answer, Approve, Deny, Pending, Provide, answers_to
from turnlog.session.commands import UNNAMED, Submit
from turnlog.session.fold import fingerprint
from turnlog.session.messages import Record
from turnlog.session.result import located
from turnlog.session.state import Call, State, Turn
from turnlog.session.steps import closed, closing, settled

MAX_CRASHES = 3

# How a session stands, as the holder of its lease sees it.
Standing = Literal[
    "idle",
    "unanswered",  # the user spoke last, outside any turn
    "failed",
    "waiting",
    "overdue",  # calls wait, but the writer died or another wait has expired
    "stalled",  # nothing waits any more, and the writer died or every wait has expired
]
# What is new in the inputs. A `repeat` has nothing new, and names the latest turn.
Input = Literal["message", "queued", "superseding", "answer", "nothing", "repeat"]
Action = Literal["begin", "supersede", "resume", "retry", "refuse", "recall", "keep", "give_up"]

_INPUTS: tuple[Input, ...] = ("message", "queued", "superseding", "answer", "nothing", "repeat")
# fmt: off
TABLE: dict[Standing, tuple[Action, ...]] = {
    #              message      queued       superseding  answer    nothing   repeat
    "idle":       ("begin",     "begin",     "begin",     "refuse", "recall", "recall"),
    "unanswered": ("begin",     "begin",     "begin",     "refuse", "begin",  "recall"),
    "failed":     ("begin",     "begin",     "begin",     "refuse", "retry",  "retry"),
    "waiting":    ("refuse",    "resume",    "supersede", "resume", "recall", "recall"),
    "overdue":    ("refuse",    "resume",    "supersede", "resume", "resume", "resume"),
    "stalled":    ("supersede", "supersede", "supersede", "resume", "resume", "resume"),
}
# fmt: on

_MESSAGE: dict[str, Input] = {"raise": "message", "queue": "queued", "cancel": "superseding"}
_FITS = {"approval": (Approve, Deny), "external": (Provide, Deny)}
_SUPERSEDED = "a new message came"

Vet = Callable[[Pending, Answer], None]


class Admission(Record, frozen=True):
    """What is to be done with a caller's inputs.

    Attributes:
        news: The inputs, less those that the session has had before.
        turn: For `recall`, the turn whose result the caller gets again.
        setup: What the turn is to keep of the caller's set-up.
    """

    action: Action
    news: Submit
    now: float
    turn: int = 0
    setup: e.TurnSetup | None = None

    def entries(self, state: State) -> Iterator[e.Entry]:
        """The entries that take the inputs in. Apply each before taking the next."""
        turn, news = state.turn, self.news
        if self.action == "give_up":
            yield from closing(
                turn, e.Stopped("failed", f"it lost {turn.crashes + 1} workers in a row")
            )
        elif self.action == "retry":
            yield self._resumed(turn, "retry")
        elif self.action == "resume":
            yield from self._resume(turn)
        elif self.action == "supersede":
            if turn.status == "running":
                yield e.Resumed(turn.number, "crash", turn.agent)
            yield from [settled(call, "expired") for call in turn.open_calls if self._late(call)]
            yield from closing(turn, e.Stopped("cancelled", _SUPERSEDED))
        if self.action in ("begin", "supersede"):
            yield e.Began(turn.number + 1, news.agent, news.fingerprint, self.setup)
        for n, message in enumerate(news.messages):
            yield e.Said(message, None if n else news.key)

    def _resumed(self, turn: Turn, cause: e.Cause) -> e.Resumed:
        news = self.news
        if _live(turn, self.now) and not news.answers:  # the waits stay their own agent's
            return e.Resumed(turn.number, cause, turn.agent)
        changed = news.fingerprint if news.fingerprint != turn.fingerprint else None
        setup = self.setup if self.setup != turn.setup else None
        return e.Resumed(turn.number, cause, news.agent, changed, setup)

    def _resume(self, turn: Turn) -> Iterator[e.Entry]:
        news, crashed = self.news, turn.status == "running"
        cause: e.Cause = "answer" if news.answers else "message" if news.messages else "deadline"
        yield self._resumed(turn, "crash" if crashed else cause)
        cancel = e.Stopped("cancelled", _SUPERSEDED)
        for call in turn.open_calls:
            if crashed and news.messages and not call.pending:
                yield closed(call, cancel)
                continue
            if crashed and news.messages and call.phase in ("ready", "orphaned"):
                yield e.Waited(call.id, "child", call.pending)
            own = [a for wait in call.pending for a in news.answers if answers_to(wait, a)]
            yield from self._answer(call, own)
            if call.pending and news.messages and news.if_pending == "cancel":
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


def admit(state: State, submit: Submit, now: float, where: tuple[str, str], vet: Vet) -> Admission:
    """Drop what the session has had before, and decide on the rest, or raise if it does not fit.

    `vet` is shown each new answer with its wait, and may raise too.
    """
    turn = state.turn
    news, asked = submit, None
    if submit.answers or submit.key in state.keys:
        news, asked = _without_repeats(state, submit, now, where, vet)
    if news.answers:
        _check_answers(state, news, now, where)
        given: Input = "answer"
    elif news.messages:
        given = _MESSAGE[news.if_pending]
    elif asked is not None and asked < turn.number:
        return _recall(state, news, now, asked)
    else:  # a key beyond the latest turn is that of a message that has had no turn yet
        given = "repeat" if asked == turn.number else "nothing"
    action = TABLE[standing_of(state, now)][_INPUTS.index(given)]
    is_for_the_model = news.messages or action in ("begin", "retry")
    is_idle_call = action == "recall" and given == "nothing"
    if state.operator is not None and given != "answer" and (is_for_the_model or is_idle_call):
        action = "keep"
    if action == "refuse":
        raise _pending_calls(_live(turn, now), where)
    if action == "recall":
        return _recall(state, news, now, turn.number if asked == turn.number else None)
    if action == "resume" and given in ("nothing", "repeat") and turn.crashes >= MAX_CRASHES:
        action = "give_up"
    return Admission(action, news, now)


def standing_of(state: State, now: float) -> Standing:
    """The row of the table that a session is in."""
    turn = state.turn
    if turn.status == "over":
        if turn.result and turn.result.reason == "failed":
            return "failed"
        return "unanswered" if state.unanswered else "idle"
    if not _live(turn, now):
        return "stalled"
    return "overdue" if needs_recovery(turn, now) else "waiting"


def needs_recovery(turn: Turn, now: float) -> bool:
    """Whether a turn, seen by the holder of its lease, has lost its writer or passed a deadline."""
    return turn.status == "running" or any(wait.expired(now) for wait in turn.pending)


def _live(turn: Turn, now: float) -> list[Pending]:
    return [] if turn.stop else [wait for wait in turn.pending if not wait.expired(now)]


def _without_repeats(
    state: State, submit: Submit, now: float, where: tuple[str, str], vet: Vet
) -> tuple[Submit, int | None]:
    """What is new, and the turn that a repeated key or answer belongs to."""
    asked = state.keys.get(submit.key) if submit.key is not None else None
    messages = submit.messages if asked is None else []
    waits = {wait.id: wait for wait in state.turn.pending}
    aliases = {wait.call_id: wait.id for wait in waits.values() if wait.kind == "external"}
    answers: dict[str, Answer] = {}
    for answer in submit.answers:
        mark = fingerprint(answer)
        if mark in state.answers:
            asked = state.answers[mark]
        elif mark not in answers:
            id = aliases.get(answer.id, answer.id) if isinstance(answer, Provide) else answer.id
            wait = _fitted(waits.pop(id, None), answer, 0 if submit.vouched else now)
            vet(located([wait], *where)[0], answer)
            answers[mark] = answer
    return submit.replace(messages=messages, answers=list(answers.values())), asked


def _check_answers(state: State, news: Submit, now: float, where: tuple[str, str]) -> None:
    turn = state.turn
    if state.operator is not None and any(a.by != state.operator for a in news.answers):
        raise TakenOver(state.operator)
    if news.agent != turn.agent and UNNAMED not in (news.agent, turn.agent):
        raise InvalidAnswer(
            f"The agent {turn.agent!r} waits for this answer, and {news.agent!r} would finish "
            "the turn with other tools and rules. Give it to an agent of that name."
        )
    if not news.messages:
        return

    def is_answered(wait: Pending) -> bool:
        return any(answers_to(wait, answer) for answer in news.answers)

    if news.if_pending == "raise" and (left := [w for w in _live(turn, now) if not is_answered(w)]):
        raise _pending_calls(left, where)
    for call in turn.open_calls if news.if_pending == "cancel" else ():
        if len(set(map(is_answered, call.pending))) > 1:
            raise InvalidAnswer(
                f"The sub-agent {call.request.name} would be cancelled before it could act on the "
                "answer. Answer or deny all of its waits."
            )


def _recall(state: State, news: Submit, now: float, asked: int | None) -> Admission:
    if (state.turn.result is None) if asked is None else (asked not in state.ends):
        raise InvalidInput("The session has no turn to continue. Send a message.")
    return Admission("recall", news, now, state.turn.number if asked is None else asked)


def _pending_calls(waits: list[Pending], where: tuple[str, str]) -> PendingCalls:
    return PendingCalls(
        f"Calls wait for an answer: {', '.join(f'{w.name} ({w.id})' for w in waits)}. "
        'Answer them, or send the message with if_pending="cancel" or "queue".',
        located(waits, *where),
    )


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
