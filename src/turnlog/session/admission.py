"""Admission: what a caller's inputs do to a session, whatever state it is in."""

from collections.abc import Iterator, Mapping
from typing import Literal

from turnlog.errors import InvalidAnswer, InvalidInput, PendingCalls, TakenOver
from turnlog.session import entries as e
from turnlog.session.answering import AnswerIndex, Vet, answer_entries, is_late, new_answers
from turnlog.session.answers import CANNOT_GO_ON, Answer, Pending, Resolve, is_implied, is_shut_out
from turnlog.session.commands import UNNAMED, Submit
from turnlog.session.messages import Message, Record
from turnlog.session.result import located
from turnlog.session.state import Call, State, Turn
from turnlog.session.steps import closed, closing, settled
from turnlog.session.timers import heard

MAX_CRASHES = 3

# How a session stands, as the holder of its lease sees it.
Standing = Literal[
    "idle",
    "unanswered",  # the user spoke last, outside any turn
    "woken",  # a notice, a timer or a background result has come since the latest turn
    "failed",
    "waiting",
    "overdue",  # calls wait, but the writer died or another wait has expired
    "stalled",  # nothing waits any more, and the writer died or every wait has expired
]
# What is new in the inputs. A `repeat` has nothing new and names the latest turn. `due` is a
# sweep's, or what is left when the inputs were all for the background.
Input = Literal["message", "queued", "superseding", "answer", "nothing", "repeat", "due"]
# `recall` gives a stored result again. `keep` stores messages for the operator who has the session.
Action = Literal["begin", "supersede", "resume", "retry", "refuse", "recall", "keep", "give_up"]

# fmt: off
INPUTS: tuple[Input, ...] = (
                  "message",   "queued",  "superseding", "answer", "nothing", "repeat", "due")
TABLE: dict[Standing, tuple[Action, ...]] = {
    "idle":       ("begin",    "begin",     "begin",     "refuse", "recall", "recall", "recall"),
    "unanswered": ("begin",    "begin",     "begin",     "refuse", "begin",  "recall", "recall"),
    "woken":      ("begin",    "begin",     "begin",     "refuse", "begin",  "recall", "begin"),
    "failed":     ("begin",    "begin",     "begin",     "refuse", "retry",  "retry",  "recall"),
    "waiting":    ("refuse",   "resume",    "supersede", "resume", "recall", "recall", "recall"),
    "overdue":    ("refuse",   "resume",    "supersede", "resume", "resume", "resume", "resume"),
    "stalled":    ("supersede", "supersede", "supersede", "resume", "resume", "resume", "resume"),
}
# fmt: on

_MESSAGE: dict[str, Input] = {"raise": "message", "queue": "queued", "cancel": "superseding"}
_SUPERSEDED = "a new message came"


class Admission(Record, frozen=True):
    """What is to be done with a caller's inputs.

    Attributes:
        said: The new messages, behind any that were queued.
        answers: The new answers to the turn's waits, and `aside` those that need no turn.
        waits: Those of the turn's calls that were named.
        turn: For `recall`, the turn whose result the caller gets again, if there is one.
        setup: What the turn is to keep of the caller's set-up.
        found: Results for calls that a crash had cut off, which `reconcile` has found out.
    """

    action: Action
    submit: Submit
    now: float
    said: list[e.Said] = []
    answers: list[Answer] = []
    aside: list[Answer] = []
    waits: list[Pending] = []
    turn: int = 0
    setup: e.TurnSetup | None = None
    found: Mapping[str, e.Settled] = {}

    def entries(self, state: State) -> Iterator[e.Entry]:
        """The entries that take the inputs in. Apply each before taking the next."""
        turn = state.turn
        if self.action == "give_up":
            why = f"it lost {turn.crashes + 1} workers in a row"
            yield from closing(turn, e.Stopped("failed", why))
        elif self.action == "retry":
            yield self._resumed(turn, "retry")
        elif self.action == "resume":
            yield from self._resume(turn)
        elif self.action == "supersede":
            if turn.status == "running":
                yield e.Resumed(turn.number, "crash", turn.agent)
            yield from self.found.values()
            yield from [settled(c, "expired") for c in turn.open_calls if is_late(c, self.now)]
            yield from closing(turn, e.Stopped("cancelled", _SUPERSEDED))
        if self.action in ("begin", "supersede"):
            yield self._began(state)
        is_held = self.action == "resume" and self.said and turn.pending
        yield from heard(state, [s.replace(held=True) for s in self.said] if is_held else self.said)

    def _began(self, state: State) -> e.Began:
        submit, overlaps = self.submit, bool(state.background or state.backlog)
        number = state.turn.number + 1
        return e.Began(
            number, submit.agent, submit.fingerprint, self.setup, overlaps, submit.guarded
        )

    def _resumed(self, turn: Turn, cause: e.Cause) -> e.Resumed:
        submit = self.submit
        if not self.answers and any(_live(turn, self.now)):  # the waits stay their own agent's
            return e.Resumed(turn.number, cause, turn.agent)
        changed = submit.fingerprint if submit.fingerprint != turn.fingerprint else None
        setup = self.setup if self.setup != turn.setup else None
        return e.Resumed(turn.number, cause, submit.agent, changed, setup)

    def _resume(self, turn: Turn) -> Iterator[e.Entry]:
        crashed, cancel = turn.status == "running", e.Stopped("cancelled", _SUPERSEDED)
        cause: e.Cause = "answer" if self.answers else "message" if self.said else "deadline"
        yield self._resumed(turn, "crash" if crashed else cause)
        yield from self.found.values()
        answers, calls = AnswerIndex(self.answers), turn.calls.values()
        for call in turn.open_calls if self.said else answers.named(calls, or_expiring=True):
            if crashed and self.said and not call.pending:
                yield closed(call, cancel)
                continue
            if crashed and self.said and call.phase in ("ready", "orphaned"):
                yield e.Waited(call.id, "child", call.pending)
            yield from answer_entries(call, answers, self.now)
            if call.pending and self.said and self.submit.if_pending == "cancel":
                yield closed(call, cancel)


def admit(state: State, submit: Submit, now: float, where: tuple[str, str], vet: Vet) -> Admission:
    """Drop what the session has had before, and decide on the rest, or raise if it does not fit."""
    turn, asked = state.turn, state.keys.get(submit.key) if submit.key is not None else None
    is_queued = state.is_queued(submit.key)
    has_had_its_turn = submit.vouched and turn.number  # a sub-agent has only one
    own = submit.messages if asked is None and not (is_queued or has_had_its_turn) else []
    said = list(_keyed(own, submit, state))
    if submit.messages and not own:  # a repeat must not end the waits that have begun since
        submit = submit.replace(answers=[a for a in submit.answers if not is_implied(a)])
    is_old = asked is not None and asked <= turn.number
    if state.backlog_may_follow and not is_old and (turn.status != "running" or own or is_queued):
        said[:0] = [e.Said(q.message, q.key, q.message.role == "system") for q in state.backlog]
    answers: list[Answer] = []
    aside: list[Answer] = []
    waits: list[Pending] = []
    if submit.vouched:  # a parent that lost a write may have answers for waits that are gone
        submit = submit.replace(answers=AnswerIndex(submit.answers).to(*state.pending))
    if submit.answers:
        news, named, repeated = new_answers(
            state, submit.answers, 0 if submit.vouched else now, vet
        )
        asked = asked if repeated is None else repeated
        waits = [wait for call in named if call.origin is None for wait in call.pending]
        answers = AnswerIndex(news).to(*waits)
        in_turn = {answer.id for answer in answers}
        aside = [answer for answer in news if answer.id not in in_turn]
        _check_answers(state, submit, news, named, bool(own), now, where)

    given: Input
    if answers:
        given = "answer"
    elif said:
        given = _MESSAGE[submit.if_pending if own or submit.if_pending == "cancel" else "queue"]
    elif asked is not None and not aside and _is_past(state, asked):
        return _recall(state, Admission("recall", submit, now), asked)
    elif aside or submit.due:
        given = "due"
    else:  # a key beyond the latest turn is that of a message that has had no turn yet
        given = "repeat" if asked == turn.number else "nothing"

    action = TABLE[standing_of(state, now)][INPUTS.index(given)]
    if state.operator is not None and given != "answer":
        is_for_the_model = said or action in ("begin", "retry")
        action = "keep" if is_for_the_model or (action, given) == ("recall", "nothing") else action
    if action == "refuse":
        raise _pending_calls([*_live(turn, now)], where)
    if action == "resume" and not (said or answers) and turn.crashes >= MAX_CRASHES:
        action = "give_up"
    admission = Admission(action, submit, now, said, answers, aside, waits)
    if action == "recall" and (given != "due" or (turn.result and not aside)):
        return _recall(state, admission, turn.number if asked == turn.number else None)
    return admission


def _keyed(messages: list[Message], submit: Submit, state: State) -> Iterator[e.Said]:
    """The messages under their keys, but for earlier ones that the session has had."""
    key = submit.key
    for message in messages:
        if not (own := submit.earlier and submit.earlier.get(message.id)):
            yield e.Said(message, key)
            key = None
        elif not (own in state.keys or state.is_queued(own)):
            yield e.Said(message, own)


def _is_past(state: State, turn: int) -> bool:
    """Whether another turn has followed this one, or is owed."""
    latest = state.turn
    return turn < latest.number or (
        turn == latest.number and latest.status == "over" and state.woken
    )


def standing_of(state: State, now: float) -> Standing:
    """The row of the table that a session is in."""
    turn = state.turn
    if turn.status != "over":
        if not any(_live(turn, now)):
            return "stalled"
        waits = (wait for call in turn.calls.values() for wait in call.pending if wait.expires_at)
        is_overdue = turn.status == "running" or any(wait.expired(now) for wait in waits)
        return "overdue" if is_overdue else "waiting"
    if state.woken:
        return "woken"
    if turn.result and turn.result.reason == "failed":
        return "failed"
    return "unanswered" if state.unanswered else "idle"


def _live(turn: Turn, now: float) -> Iterator[Pending]:
    calls = () if turn.stop else turn.calls.values()
    return (wait for call in calls for wait in call.pending if not wait.expired(now))


def _check_answers(
    state: State,
    submit: Submit,
    news: list[Answer],
    named: list[Call],
    with_message: bool,
    now: float,
    where: tuple[str, str],
) -> None:
    turn, answers = state.turn, [answer for answer in news if not isinstance(answer, Resolve)]
    if not answers:
        return
    index = AnswerIndex(answers)
    if state.operator is not None:
        for wait in located((wait for call in named for wait in call.pending), *where):
            if any(is_shut_out(answer.by, wait, state.operator) for answer in index.to(wait)):
                raise TakenOver(state.operator)
    if submit.agent != turn.agent and UNNAMED not in (submit.agent, turn.agent):
        raise InvalidAnswer(
            f"The agent {turn.agent!r} waits for this answer, and {submit.agent!r} would finish "
            "the turn with other tools and rules. Give it to an agent of that name.",
            CANNOT_GO_ON,
        )
    must_cover = with_message and submit.if_pending == "raise"
    if must_cover and (left := [wait for wait in _live(turn, now) if not index.to(wait)]):
        raise _pending_calls(left, where)
    for call in turn.open_calls if with_message and submit.if_pending == "cancel" else ():
        if len({bool(index.to(wait)) for wait in call.pending}) > 1:
            raise InvalidAnswer(
                f"The sub-agent {call.request.name} would be cancelled before it could act on the "
                "answer. Answer or deny all of its waits."
            )


def _recall(state: State, admission: Admission, asked: int | None) -> Admission:
    if (state.turn.result is None) if asked is None else (asked not in state.ends):
        raise InvalidInput("The session has no turn to continue. Send a message.")
    return admission.replace(turn=state.turn.number if asked is None else asked)


def _pending_calls(waits: list[Pending], where: tuple[str, str]) -> PendingCalls:
    return PendingCalls(
        f"Calls wait for an answer: {', '.join(f'{w.name} ({w.id})' for w in waits)}. "
        'Answer them, or send the message with if_pending="cancel" or "queue".',
        located(waits, *where),
    )
