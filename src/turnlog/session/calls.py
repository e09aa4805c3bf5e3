"""The life of a call: the part of the fold that takes one from the model's reply to its result."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from turnlog.errors import IllegalEntry
from turnlog.session import entries as e
from turnlog.session import prompts
from turnlog.session.answers import Answer, Approve, Provide, Unresolved, answers_to
from turnlog.session.messages import Message, ToolResult
from turnlog.session.state import Approval, Call, Origin, Phase, State, Turn

_NEVER_RAN = {"denied", "skipped", "cancelled"}

# From each phase, the phases and the results that a call may go to.
MOVES: dict[Phase, set[str]] = {
    "ready": {"approval", "external", "child", "started", "error", *_NEVER_RAN},
    "approval": {"ready", "expired", *_NEVER_RAN},
    "external": {"ok", "error", "expired", *_NEVER_RAN},
    "input": {"ready", "expired", *_NEVER_RAN},
    "child": {"ready", *_NEVER_RAN},
    "started": {"ok", "error", "unknown", "external", "input", "child"},
    "orphaned": {"started", "unknown", "child"},
    "settled": set(),
}


def require(condition: object, rule: str) -> None:
    """Refuse an entry that breaks this rule."""
    if not condition:
        raise IllegalEntry(rule)


def show(state: State, message: Message, *, wakes: bool = False) -> None:
    """Put a message before the model; or, while calls are open, behind them.

    If it `wakes`, the turn does not end before the model has seen it.
    """
    shown = prompts.system_note(message) if message.role == "system" else message
    (state.queued if state.turn.open else state.messages).append(shown)
    state.turn.unseen |= wakes


def fingerprint(answer: Answer) -> str:
    """Equal for answers that say the same, whoever gave them."""
    if isinstance(answer, Approve):
        answer = answer.replace(operator=True)
    elif isinstance(answer, Provide):
        answer = answer.replace(message_id=None, original=None)
    data = msgspec.json.encode(answer.replace(by=None), order="sorted")
    return blake2b(data, digest_size=12).hexdigest()


def results_id(reply: Message) -> str:
    """The id of the message that holds the results of this reply's calls."""
    return f"{reply.id}_results"


def _call(state: State, id: str, to: str | None = None) -> Call:
    if (call := state.call(id)) is None:
        raise IllegalEntry(f"The latest step has no call {id!r}.")
    if to is not None and to not in MOVES[call.phase]:
        raise IllegalEntry(f"The call {id!r} cannot go from {call.phase} to {to}.")
    return call


def started(state: State, entry: e.Started) -> None:
    call = _call(state, entry.id, "started")
    if call.phase != "ready":
        may_repeat = call.idempotent or (call.start and call.start.resumable)
        require(may_repeat, "Only an idempotent or resumable call starts again.")
    call.phase, call.start = "started", entry
    call.starts += 1
    call.moves += 1
    call.started_at = call.started_at or entry.at


def stepped(state: State, entry: e.Stepped) -> None:
    call = _call(state, entry.id)
    before = call.steps.get(entry.name)
    require(call.phase == "started", "Only a call that runs takes steps.")
    require(before and not before.done if entry.done else not before, "A step runs once.")
    call.steps[entry.name] = entry
    call.moves += 1
    if entry.done:  # it has got further, so its crashes are counted anew
        call.starts = 1
        if call.origin is None:
            state.turn.crashes = 0


def waited(state: State, entry: e.Waited) -> None:
    call = _call(state, entry.id, entry.kind)
    require(entry.pending or entry.kind == "child", "A wait says what it waits for.")
    call.phase, call.pending, call.starts, call.answer = entry.kind, entry.pending, 0, entry.answer
    call.moves += 1
    if entry.kind != "child":
        call.wait = entry
    elif entry.unresolved is not None:
        news = [inner for inner in entry.unresolved if inner.id not in call.resolutions]
        _take_over_unknown(state, call, news)


def _take_over_unknown(state: State, call: Call, unknown: Sequence[Unresolved]) -> None:
    """List a sub-agent's unknown calls, in place of those that it had before."""
    for id in call.unresolved or ():
        state.unresolved.pop(id, None)
    for inner in unknown:
        state.unresolved[inner.id] = _placed(state, call, inner, (call.request.name, *inner.path))
    call.unresolved = tuple(inner.id for inner in unknown)


def answered(state: State, entry: e.Answered) -> None:
    call, answer = _call(state, entry.id), entry.answer
    left = tuple(wait for wait in call.pending if not answers_to(wait, answer))
    require(left != call.pending, f"The call {answer.id!r} does not wait.")
    call.pending = left
    if call.phase not in ("approval", "external", "input"):
        call.answers.append(answer)
    elif call.wait and isinstance(answer, Approve):
        _approve(call, Approval(call.wait, answer))
    elif call.wait and call.phase == "input" and isinstance(answer, Provide):
        call.inputs[call.wait.gate or ""] = answer.output
    _remember(state, answer)


def _approve(call: Call, new: Approval) -> None:
    gate = (new.wait.gate, new.role)
    others = (old for old in call.approvals if (old.wait.gate, old.role) != gate)
    call.approvals = (new,) if new.is_edit else (*others, new)
    if new.answer.args is not None:
        call.edited_args = new.answer.args


def _remember(state: State, answer: Answer) -> None:
    state.answers[fingerprint(answer)] = state.turn.number
    state.asked = max(state.asked, state.turn.number)


def woken(state: State, entry: e.Woken) -> None:
    call = _call(state, entry.id, "ready")
    if call.phase == "approval":
        approved = call.approvals and call.approvals[-1].wait == call.wait
        require(approved, "Only an approval lets this call run.")
    require(call.phase == "child" or not call.pending, "Only an answer ends this wait.")
    call.phase = "ready"
    call.moves += 1


def deferred(state: State, entry: e.Deferred) -> None:
    call, turn = _call(state, entry.id), state.turn
    require(call.phase == "ready" and not call.origin, "Only a call yet to begin is deferred.")
    call.origin = Origin(turn.number, turn.speaker, turn.setup)
    state.background[call.id] = call
    notice = ToolResult(call.id, call.request.name, "deferred")
    turn.calls[call.id] = Call(call.request, phase="settled", result=notice)
    _close_place(state)


def orphaned(state: State, entry: e.Orphaned) -> None:
    call = _call(state, entry.id)
    require(call.phase == "started", "Only a call that runs can lose its worker.")
    call.phase = "orphaned"
    call.epoch += 1


def settled(state: State, entry: e.Settled) -> None:
    turn, result = state.turn, entry.result
    call = _call(state, result.id, None if entry.late else result.status)
    if entry.late:
        require(call.phase in ("started", "orphaned"), "Only a call that began ends late.")
    call.phase, call.result, call.pending = "settled", result, ()
    if result.status == "ok" and call.edited_args is None:
        turn.done[result.name] = None
    else:
        _note_mishap(turn, call, result)
    if result.status == "unknown":
        _note_unknown(state, call, entry)
    if call.child:
        turn.cut_off += entry.cut_off
        turn.handed_out += entry.handed_out
        turn.done |= dict.fromkeys(entry.done)
        _take_over_unknown(state, call, entry.unresolved)
    if call.origin is None:
        _close_place(state)
        return
    del state.background[call.id]
    is_news = not entry.quiet
    show(state, prompts.background_note(call.request, result), wakes=is_news)
    if is_news:
        state.woken, state.next_setup = True, state.next_setup or call.origin.setup


def _note_mishap(turn: Turn, call: Call, result: ToolResult) -> None:
    """Keep for a parent what did not go as asked. Only names: a redaction could not follow more."""
    is_edited = call.edited_args not in (None, call.request.args)
    name = f"{result.name} with arguments that an approver changed" if is_edited else result.name
    if result.status == "ok":
        turn.done[name] = None
        return
    turn.done |= dict.fromkeys(f"the step {step} of {name}" for step in call.finished_steps)
    failure = f"{result.name} ({result.status})"
    if result.may_have_run:
        turn.handed_out += (name,)
    elif result.status not in ("unknown", "cancelled") and failure not in turn.failed:
        turn.failed += (failure,)


def _note_unknown(state: State, call: Call, entry: e.Settled) -> None:
    name, asked = call.request.name, call.request.args
    if call.child or not call.idempotent:
        state.turn.cut_off.append((name, asked))
        if call.edited_args is not None:
            state.turn.cut_off.append((name, call.edited_args))
    if not call.child:  # whose own calls say what is unknown
        args = call.ran_with
        other = None if asked == args else asked
        unknown = Unresolved(
            call.id, name, args, entry.at, entry.result.reason, entry.held, (), other
        )
        state.unresolved[call.id] = _placed(state, call, unknown, ())


def _placed(state: State, call: Call, unknown: Unresolved, path: tuple[str, ...]) -> Unresolved:
    origin = call.origin or Origin(state.turn.number, state.turn.speaker, state.turn.setup)
    own_deps = origin.setup is not None and "deps=" in origin.setup.unstored
    return unknown.replace(path=path, agent=origin.agent, own_deps=own_deps)


def _close_place(state: State) -> None:
    """One more call of the step has something in its place. After the last, the model may read."""
    turn = state.turn
    turn.open -= 1
    if not turn.open and turn.reply:
        state.messages.append(Message("tool", tuple(turn.results), results_id(turn.reply)))
        state.messages += state.queued
        state.queued.clear()


def resolved(state: State, entry: e.Resolved) -> None:
    answer = entry.answer
    require(answer.id in state.unresolved, "Only a call that is unknown can be resolved.")
    call = state.unresolved.pop(answer.id)
    state.turn.cut_off = [each for each in state.turn.cut_off if each not in twins_of(call)]
    if answer.happened and not entry.failed:
        state.turn.done[call.name] = None
    show(state, prompts.resolution_note(call, found_result(entry)))
    _remember(state, answer)


def resolved_within(state: State, entry: e.Resolved) -> None:
    """Keep what became of an open sub-agent's call, until that sub-agent can be told."""
    id = entry.answer.id
    if id in state.unresolved and (call := state.holder_of(id)):
        del state.unresolved[id]
        call.resolutions[id] = entry
    _remember(state, entry.answer)


def twins_of(call: Unresolved) -> list[tuple[str, Any]]:
    """The names and arguments that would repeat it: as it ran, and as the model asked."""
    return [(call.name, call.args), (call.name, call.asked)]


def found_result(entry: e.Resolved) -> ToolResult | None:
    """The result that a resolved call turns out to have had, if it happened."""
    answer = entry.answer
    result = ToolResult(
        answer.id, entry.name, "error" if entry.failed else "ok", answer.output,
        withheld=entry.withheld or answer.output is None,
    )  # fmt: skip
    return result if answer.happened else None
