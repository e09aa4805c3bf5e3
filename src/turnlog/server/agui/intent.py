"""What a request means, worked out by laying the client's transcript beside the log's."""

import re
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile

from turnlog import Answer, Deny, InvalidAnswer, InvalidInput, Message, Pending, Provide
from turnlog.server.agui.request import ClientMessage, Resume, RunInput
from turnlog.server.agui.waits import Waits, answer_of, interrupt_id
from turnlog.server.edits import (
    edit_of,
    has_every_version,
    key_of,
    not_editable,
    undoes_an_operator,
    was_taken_back,
)
from turnlog.server.errors import HTTPError
from turnlog.server.policy import not_theirs
from turnlog.server.thread import Thread, result_id
from turnlog.server.waits import passed_over, ran_last
from turnlog.server.wire import outcome_text
from turnlog.session.answers import TOO_LATE
from turnlog.session.originals import is_edit, repeats

_LATER_PART = re.compile(r"#\d+\Z")
_TAKEN_OVER = "An operator has this conversation, so your answer was not taken."
_DELETED = "That conversation has been deleted, so your answer was not taken."


@dataclass(frozen=True)
class Intent:
    """What to do to the session. With no inputs, the client only needs to be brought up to date.

    Attributes:
        earlier: The keys of the messages before the last, which an earlier request may have had.
        rewind: The turn to take back first.
        stale: Whether the client lacks messages, so that it needs a snapshot.
        refusal: What to tell a client that has only answers, if some of them cannot be taken.
    """

    messages: list[Message] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    key: str | None = None
    earlier: dict[str, str] | None = None
    rewind: int | None = None
    stale: bool = False
    refusal: str | None = None


def is_covered(request: RunInput, log: Thread) -> bool:
    """Whether this much of the log is enough to tell what the request means."""
    if _resumes_unknown(request, log) or (request.seen and request.seen not in log.places):
        return False
    said = _resent(request, log)
    if said and is_edit(said, log.lines[log.places[said.id]].message):
        return has_every_version(log, said.id)  # it may be a late copy of what an edit replaced
    theirs = request.conversation
    only_new = [message.role for message in theirs] in ([], ["user"])
    return only_new or any(_id_in_log(message) in log.places for message in reversed(theirs))


def _resumes_unknown(request: RunInput, log: Thread) -> bool:
    waited = {interrupt_id(item.wait) for item in log.waits}
    return any(resume.interrupt_id not in waited for resume in request.resume or ())


def _resent(request: RunInput, log: Thread) -> Message | None:
    """The transcript's last message, if it is the user's and the log has its id."""
    last = request.conversation[-1:]
    return last[0].said() if last and last[0].role == "user" and last[0].id in log.places else None


def intent_of(
    request: RunInput, log: Thread, waits: Waits, *, operator: str | None, stock_chat: bool
) -> Intent:
    """Take from the request what is new and is the client's to say, and nothing else.

    While an `operator` has the session, nothing is rewound, and a message leaves the waits open.
    """
    theirs = request.conversation
    shared, anchor = _last_shared(theirs, log)
    queued = {message.id for message in log.queued}
    new = [each for each in _new_messages(theirs[shared + 1 :]) if each.id not in queued]
    if refusal := _refusal_of_answers(request, log, waits, stock_chat):
        kept = _own(request, waits, operator, bool(new)) if operator else _results(request, waits)
        told = None if new else refusal
        return replace(_adding(new, log), answers=kept, stale=True, refusal=told)
    answers = _answers(request, log, waits)
    # A client cannot send an edit past an open interrupt without cancelling that.
    resolves = any(resume.status == "resolved" for resume in request.resume or ())
    goes_on = resolves or any(isinstance(answer, Provide) for answer in answers)
    is_queued = any(message.id in queued for message in theirs)
    if anchor is not None and not (operator or goes_on or is_queued):
        edited = _edited(request, log, anchor)
        redo = (
            _redo(request, theirs[shared:], log, anchor, new)
            if edited is None
            else _from(log, anchor, anchor, edited)
        )
        if redo and (waits.view.caller.operator or not undoes_an_operator(log, redo.rewind)):
            return redo
    if new and was_taken_back(log, new[0]):  # a late copy, or a stale tab's
        new = [message for message in new if not was_taken_back(log, message)]
    if new and _drops_a_question(request, log):
        raise not_editable("late")
    if not (new or answers):
        _refuse_stray_result(theirs, log)
        return Intent(stale=True)
    # A call's later wait may have begun with someone else's answer, and a stock chat sends no
    # message past an interrupt that it knows of.
    is_told = ran_last(log, waits.view.caller.user)
    unheard = [w for w in waits.interrupts if stock_chat or w.id != w.call_id or not is_told]
    if request.resume and not stock_chat:  # it has had all that began with those that it answers
        unheard = _begun_after(request.resume, unheard, log)
    has_history = stock_chat or anchor is not None or len(theirs) > len(new) + len(answers)
    held = _calls_in(theirs, log)
    handed = [w for w in waits.frontend if not stock_chat and (w.call_id in held or is_told)]
    own = _own(request, waits, operator, bool(new)) if operator else answers
    if new and operator:
        answers = own
    else:
        _require_cover([wait for wait in waits.interrupts if wait not in unheard], answers)
        if 0 < len(own) < len(answers):  # the rest would have all of them refused
            return Intent(answers=own, stale=True, refusal=_TAKEN_OVER)
        answers += passed_over(handed, answers) if new else []
    stale = has_history and bool(log.lines) and anchor != len(log.lines) - 1
    stale |= any(message.role == "assistant" for message in theirs[shared + 1 :])
    stale |= bool(unheard) or _has_other_results(theirs, log)
    return replace(_adding(new, log), answers=answers, stale=stale)


def left_behind(request: RunInput, log: Thread, waits: Waits) -> list[Answer]:
    """Answers for the calls in replies that a stock chat had already when it made this request.

    It runs only a run's new calls, and after another request or a reload sends nothing by itself.
    """
    held = _calls_in(request.conversation, log)
    given = {answer.id: answer for answer in _results(request, waits)}
    left = (wait for wait in waits.frontend if wait.call_id in held)
    return [given.get(wait.id) or Deny(wait.id) for wait in left]


def _adding(new: list[Message], log: Thread) -> Intent:
    """Each has its own key, since a client sends a message again with those that follow it."""
    keys = {message.id: key_of(message, log.rewound) for message in new}
    return Intent(new, key=keys.pop(new[-1].id), earlier=keys) if new else Intent()


def _id_in_log(message: ClientMessage) -> str:
    if message.role == "tool":
        return result_id(message.tool_call_id or "")
    return _LATER_PART.sub("", message.id) if message.role == "assistant" else message.id


def _last_shared(theirs: list[ClientMessage], log: Thread) -> tuple[int, int | None]:
    """The place of the last message that both have: in the client's transcript, and in the log."""
    for index in reversed(range(len(theirs))):
        if (place := log.places.get(_id_in_log(theirs[index]))) is None:
            continue
        if (role := log.lines[place].message.role) != theirs[index].role:
            raise InvalidInput(f"The id {theirs[index].id!r:.80} belongs to a {role} message.")
        if role != "user":  # a client keeps results in an order of its own
            results = {_id_in_log(message) for message in theirs if message.role == "tool"}
            while place + 1 < len(log.lines) and log.lines[place + 1].message.id in results:
                place += 1
        return index, place
    return -1, None


def _calls_in(theirs: list[ClientMessage], log: Thread) -> set[str]:
    """The ids of the log's calls that the client has."""
    ids = {_id_in_log(message) for message in theirs}
    return {call.id for line in log.lines if line.message.id in ids for call in line.message.calls}


def _has_other_results(theirs: list[ClientMessage], log: Thread) -> bool:
    """Whether the client's own result of a call is not the logged one, as after a cancel."""
    own = {m.tool_call_id: m.content for m in theirs if m.role == "tool" and m.id != _id_in_log(m)}
    latest = (line.message for line in log.lines if own and line.turn == log.lines[-1].turn)
    results = (result for message in latest for result in message.results if result.id in own)
    return any(own[result.id] != outcome_text(result) for result in results)


def _new_messages(unknown: list[ClientMessage]) -> list[Message]:
    """The user's messages at the end. One before a reply that the log lacks is not news."""
    replies = [index for index, message in enumerate(unknown) if message.role == "assistant"]
    last = unknown[replies[-1] + 1 :] if replies else unknown
    return list({m.id: m.said() for m in last if m.role == "user"}.values())


# Edits and regenerations


def _edited(request: RunInput, log: Thread, anchor: int) -> list[Message] | None:
    """The transcript's last message, if it is one of the user's that has new content."""
    said = _resent(request, log)
    if said is None or not is_edit(said, log.lines[anchor].message):
        return None
    if was_taken_back(log, said) and not request.has_seen(log.last):
        return None
    seen = max(anchor, log.places.get(request.seen, -1)) if request.seen else len(log.lines)
    if any(line.message.role == "user" for line in log.lines[seen + 1 :]):
        raise not_editable("late")
    return [said]


def _redo(
    request: RunInput, tail: list[ClientMessage], log: Thread, anchor: int, new: list[Message]
) -> Intent | None:
    """A transcript that stops short is an edit only if the client once had what it leaves out.

    Otherwise it is a stale tab, a reconnect or a retry, which look just the same.
    """
    last = len(log.lines) - 1
    seen = last if request.asks_to_rewind else log.places.get(request.seen or "", -1)
    asked = [place for place, line in enumerate(log.lines) if line.message.role == "user"]
    if new:
        replaced = next((place for place in asked if place > anchor), None)
        if replaced is None:
            return None
        unmarked = request.seen is None and _branches(tail, log, anchor, replaced, new)
        return _from(log, replaced, anchor, new) if unmarked or seen >= asked[-1] else None
    dropped = takewhile(lambda line: line.message.role != "user", log.lines[anchor + 1 :])
    turns = [line.turn for line in dropped if line.message.role == "assistant"]
    if not turns or turns[0] is None:
        return None
    if request.was_turned_away and anchor >= max(asked, default=0):
        return None  # the cut is the same for that last reply, which has no turn to run again
    if seen < last and not (request.seen is None and _goes_back(request, log, anchor, asked)):
        return None
    again = max((place for place in asked if place <= anchor), default=None)
    # Most clients cut back to the question, whichever of the replies to it was chosen.
    if again is None or any(turn not in (None, log.lines[again].turn) for turn in turns):
        raise not_editable("unasked")
    question = log.lines[again].message
    held = any(message.id == question.id for message in request.messages)
    return _from(log, again, anchor, [question]) if held else None


def _drops_a_question(request: RunInput, log: Thread) -> bool:
    """Whether the client has cut off a message of the user's that it was shown, as an edit does.

    Not if a rewind has cut the log off there too, and nothing has been asked since.
    """
    every = [*chain.from_iterable(log.rewound.values()), *log.lines]
    seqs = {line.message.id: line.seq for line in every}
    held = [seqs[id] for id in map(_id_in_log, request.conversation) if id in seqs]
    if not held or not any(x.message.role == "user" and x.seq > held[-1] for x in log.lines):
        return False
    seen = seqs.get(request.seen or "", 0)
    return any(line.message.role == "user" and held[-1] < line.seq <= seen for line in every)


def _goes_back(request: RunInput, log: Thread, again: int, asked: list[int]) -> bool:
    """Whether a whole transcript ends at an earlier question. A retry would end at the latest."""
    return (
        again in asked[1:-1]
        and request.conversation[-1].role == "user"
        and any(message.role == "assistant" for message in request.conversation)
        and log.is_idle
        and all(line.turn is not None for line in log.lines[again:])
    )


def _branches(
    tail: list[ClientMessage], log: Thread, anchor: int, replaced: int, new: list[Message]
) -> bool:
    """Whether a transcript puts its new messages right after a reply, in the place of whole turns.

    With no mark of what the client was shown, that is taken at its word, unless it would cut off
    a turn that is still open or an operator's words, which the client need never have seen.
    """
    said = [message for message in tail[1:] if message.role == "user"]
    begun = {None, *(line.turn for line in log.lines[anchor:replaced])}
    return (
        any(message.role == "assistant" for message in tail)
        and len(said) == len(new)
        and new[0].id not in log.rewound
        and log.is_idle
        and all(line.turn not in begun for line in log.lines[replaced:])
    )


def _from(log: Thread, place: int, anchor: int, messages: list[Message]) -> Intent | None:
    if (edit := edit_of(log, place, messages)) is None:
        return None
    shows_more = anchor > place or edit.takes_more
    return Intent(edit.messages, key=edit.key, rewind=edit.turn, stale=shows_more)


# Answers


def _answers(request: RunInput, log: Thread, waits: Waits) -> list[Answer]:
    """Answers to calls that wait now. No other is passed on: its call might come to wait."""
    open_ids = {interrupt_id(wait) for wait in (*waits.interrupts, *waits.optional)}
    answers: list[Answer] = []
    for resume in request.resume or ():
        if resume.interrupt_id in open_ids:
            answers.append(answer_of(resume))
        else:
            _check_closed(resume, log, waits)
    return answers + _results(request, waits)


def _own(request: RunInput, waits: Waits, operator: str, writes: bool) -> list[Answer]:
    """The answers that a takeover leaves to the user.

    A client that `writes` has to cancel its interrupts, so such a cancel is no answer.
    """
    view = waits.view.during(operator)
    every = (*waits.interrupts, *waits.optional, *waits.frontend)
    ids = {interrupt_id(wait): wait.id for wait in every if view.is_answerable(wait)}
    meant = (r for r in request.resume or () if r.status == "resolved" or not writes)
    resumed = [answer_of(resume) for resume in meant if resume.interrupt_id in ids]
    return resumed + [answer for answer in _results(request, waits) if answer.id in ids.values()]


def _results(request: RunInput, waits: Waits) -> list[Answer]:
    results = {m.tool_call_id: m for m in request.conversation if m.role == "tool"}
    given = [wait for wait in waits.frontend if wait.call_id in results]
    return [results[wait.call_id].provided().replace(id=wait.id) for wait in given]


def _refusal_of_answers(
    request: RunInput, log: Thread, waits: Waits, stock_chat: bool
) -> str | None:
    """Why its resumes cannot be taken, where an error would leave their interrupts open."""
    resumes = request.resume or ()
    if waits.held & {resume.interrupt_id for resume in resumes}:
        return _TAKEN_OVER
    if stock_chat and _resumes_unknown(request, log):
        return _DELETED
    return TOO_LATE if stock_chat and any(_is_late(r, log, waits) for r in resumes) else None


def _begun_after(resumes: list[Resume], waits: list[Pending], log: Thread) -> list[Pending]:
    began = {interrupt_id(item.wait): item.seq for item in log.waits}
    latest = max(began[resume.interrupt_id] for resume in resumes)
    return [wait for wait in waits if began[interrupt_id(wait)] > latest]


def _is_late(resume: Resume, log: Thread, waits: Waits) -> bool:
    """Whether it resolves an interrupt that has ended in another way."""
    live = map(interrupt_id, (*waits.interrupts, *waits.statuses))
    if resume.status == "cancelled" or resume.interrupt_id in live:
        return False
    # Another's answer is not compared, or a caller could guess at what is hidden in it.
    own = (w for w in log.waits if waits.view.may_answer(w.wait))
    given = next((w.answer for w in own if interrupt_id(w.wait) == resume.interrupt_id), None)
    return not (given and repeats(answer_of(resume), given))


def _check_closed(resume: Resume, log: Thread, waits: Waits) -> None:
    """Let a repeat pass, and a cancel too, which is a client's only way past a dead interrupt."""
    for wait in waits.statuses:
        if interrupt_id(wait) == resume.interrupt_id:
            raise not_theirs(wait)
    if all(interrupt_id(item.wait) != resume.interrupt_id for item in log.waits):
        raise InvalidAnswer(f"This thread has no interrupt {resume.interrupt_id!r:.80}.")
    if _is_late(resume, log, waits):
        raise InvalidAnswer(
            f"The interrupt {resume.interrupt_id!r} is not open: it was answered in another way, "
            'cancelled or expired. Resume it with the status "cancelled" to go on.'
        )


def _require_cover(known: list[Pending], answers: list[Answer]) -> None:
    answered = {answer.id for answer in answers}
    if missing := [f"{w.name} ({interrupt_id(w)})" for w in known if w.id not in answered]:
        raise HTTPError(
            409,
            "pending_interrupts",
            f"`resume` must answer every open interrupt, and leaves out {', '.join(missing)}.",
        )


def _refuse_stray_result(theirs: list[ClientMessage], log: Thread) -> None:
    if theirs and theirs[-1].role == "tool" and _id_in_log(theirs[-1]) not in log.places:
        raise InvalidAnswer(
            f"No call {theirs[-1].tool_call_id!r:.80} waits for a result from this client."
        )
