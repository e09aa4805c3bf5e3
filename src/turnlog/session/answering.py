"""Answers: which wait each one is for, whether it fits, and what it does to its call."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from turnlog.errors import InvalidAnswer
from turnlog.session import entries as e
from turnlog.session.answers import (
    TOO_LATE,
    Answer,
    Approve,
    Deny,
    Pending,
    Provide,
    Resolve,
    answers_to,
)
from turnlog.session.calls import fingerprint
from turnlog.session.state import Call, State
from turnlog.session.steps import settled

_FITS = {"approval": (Approve, Deny), "external": (Provide, Deny), "input": (Provide, Deny)}

Vet = Callable[[Pending, Answer], None]


def new_answers(
    state: State, answers: Sequence[Answer], now: float, vet: Vet
) -> tuple[list[Answer], list[Call], int | None]:
    """The answers that the session has not had, the calls named, and the turn of any repeats.

    Raises if a new one does not fit. `vet` is shown each with its wait, and may raise too.
    """
    named = AnswerIndex(answers).named(state.calls)
    waits = {wait.id: wait for call in named for wait in call.pending}
    unresolved = set(state.unresolved)
    aliases = {wait.call_id: wait.id for wait in waits.values() if wait.kind == "external"}
    news: dict[str, Answer] = {}
    asked = None
    for answer in answers:
        mark = fingerprint(answer)
        if mark in state.answers:
            asked = state.answers[mark]
        elif mark in news:
            continue
        elif isinstance(answer, Resolve):
            news[mark] = _resolving(unresolved, answer)
        else:
            id = aliases.get(answer.id, answer.id) if isinstance(answer, Provide) else answer.id
            vet(_fitted(waits.pop(id, None), answer, now), answer)
            news[mark] = answer
    return list(news.values()), named, asked


class AnswerIndex:
    """Answers by the wait that they name, so that no wait has to look through them all."""

    def __init__(self, answers: Iterable[Answer]) -> None:
        self._by_id: dict[str, list[Answer]] = {}
        for answer in answers:
            self._by_id.setdefault(answer.id, []).append(answer)

    def __contains__(self, answer: Answer) -> bool:
        return answer in self._by_id.get(answer.id, ())

    def named(self, calls: Iterable[Call], *, or_expiring: bool = False) -> list[Call]:
        """Those of the calls that have a wait which an answer names, or which has a deadline."""
        ids = self._by_id
        found = {
            call.id: call
            for call in calls
            for wait in call.pending
            if wait.id in ids or wait.call_id in ids or (or_expiring and wait.expires_at)
        }
        return list(found.values())

    def to(self, *waits: Pending) -> list[Answer]:
        """The answers to these waits, in the order of the waits."""
        return [
            answer
            for wait in waits
            for id in dict.fromkeys((wait.id, wait.call_id))
            for answer in self._by_id.get(id, ())
            if answers_to(wait, answer)
        ]


def answer_entries(call: Call, answers: AnswerIndex, now: float) -> Iterator[e.Entry]:
    """What answers, or a deadline, do to a call. Apply each entry before taking the next."""
    own = answers.to(*call.pending)
    for answer in own:
        yield e.Answered(call.id, answer)
    if call.phase == "child":
        if own or any(wait.expired(now) for wait in call.pending):
            yield e.Woken(call.id)
    elif call.phase in _FITS:
        match own:
            case [Deny(reason=reason)]:
                yield settled(call, "denied", reason=reason)
            case [_] if call.phase != "external":
                yield e.Woken(call.id)
            case [Provide(output=output, media=media, error=True)]:
                yield settled(call, "error", output=output, media=media)
            case [Provide(output=output, media=media)]:
                said = call.answer
                if said is None and call.terminal and isinstance(output, str):
                    said = output
                yield settled(call, "ok", output=output, media=media, answer=said)
            case _ if is_late(call, now):
                yield settled(call, "expired")


def is_late(call: Call, now: float) -> bool:
    """Whether a wait of the call's own is past its deadline."""
    return call.phase in _FITS and any(wait.expired(now) for wait in call.pending)


def _resolving(unresolved: set[str], answer: Resolve) -> Resolve:
    if answer.id not in unresolved:
        raise InvalidAnswer(
            f"The session has no unknown call {answer.id!r}: there is no such call, or it was "
            "already resolved in another way. `unresolved()` lists the calls that are unknown."
        )
    unresolved.remove(answer.id)
    return answer


def _fitted(wait: Pending | None, answer: Answer, now: float) -> Pending:
    if wait is None:
        raise InvalidAnswer(
            f"No call {answer.id!r} waits in this session: it is unknown, or was already answered "
            "in another way, cancelled or expired. `pending()` lists the calls that wait.",
            TOO_LATE,
        )
    if wait.expired(now):
        raise InvalidAnswer(f"The call {wait.name} ({wait.id}) has expired.", TOO_LATE)
    if not isinstance(answer, _FITS[wait.kind]):
        raise InvalidAnswer(
            f"The call {wait.name} ({wait.id}) is an {wait.kind} wait, which takes "
            f"{_FITS[wait.kind][0].__name__} or Deny, not {type(answer).__name__}."
        )
    if wait.begun and isinstance(answer, Approve) and answer.args not in (None, wait.args):
        raise InvalidAnswer(
            f"The call {wait.name} ({wait.id}) has already done part of its work with these "
            "arguments, so they cannot be edited. Approve it as it is, or deny it."
        )
    if wait.kind == "input" and isinstance(answer, Provide) and (answer.error or answer.media):
        raise InvalidAnswer(
            f"The question of {wait.name} takes a plain value. To decline, use Deny."
        )
    return wait
