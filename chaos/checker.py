"""Holds what the store has against what the ledger says happened."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, takewhile

from chaos.ledger import (
    Abandoned,
    Acknowledged,
    Attempt,
    Effect,
    Lagged,
    Line,
    Refused,
    Steered,
    TimerSet,
    Wrong,
)
from turnlog import Approve
from turnlog.session.entries import Settled, decode
from turnlog.session.events import Durable, events_of
from turnlog.stores.protocol import INBOX

Logs = dict[str, list[Durable]]

_NEVER_RAN = ("denied", "skipped", "cancelled", "expired")
_NO_BODY = ("clerk", "pick_date", "transfer")
_COUNTED = {
    "compacted": "compactions",
    "deferred": "background calls",
    "queued": "queued messages",
    "handed_off": "hand-offs",
    "resolved": "unknown calls resolved",
}

LAST_MESSAGE = "Anything else?"  # which each session is sent once sweeps have nothing left to do


def violations(logs: Logs, lines: list[Line]) -> Iterator[Wrong]:
    """Every broken rule. `logs` has each session's events, followed by its sub-agents'."""
    yield from (line for line in lines if isinstance(line, Wrong))
    yield from _acknowledgements(logs, lines)
    effects = [line for line in lines if isinstance(line, Effect)]
    # The store has forgotten what the lagged writes said of these calls, and only of these.
    lagged = {word for line in lines if isinstance(line, Lagged) for word in _words(line)}
    remembered = [effect for effect in effects if effect.call not in lagged]
    events = [event for log in logs.values() for event in log]
    yield from _repeats(logs, remembered)
    yield from _results(
        events, remembered, {effect.call for effect in effects}, _lagged_inner_results(lines)
    )
    yield from _needless_losses(events, lines)
    yield from _timers(logs, lines, lagged)


def _timers(logs: Logs, lines: list[Line], lagged: set[str]) -> Iterator[Wrong]:
    """A caller's timer must have fired by sweeps alone, and a tool's by the end."""
    by_callers = defaultdict(set)
    for line in (line for line in lines if isinstance(line, TimerSet)):
        by_callers[line.session].add(line.text)
    for session, log in logs.items():
        texts = [e.text for e in log if e.type == "message" and e.role != "assistant"]
        results = (e for e in log if e.type == "tool_result" and e.status == "ok")
        by_tools = {f"timer_{e.id}" for e in results if e.name.startswith("remind")}
        scheduled = {event.text for event in log if event.type == "scheduled"}
        unswept = by_callers[session].difference(takewhile(LAST_MESSAGE.__ne__, texts), lagged)
        for text in unswept | (by_tools | scheduled).difference(texts):
            yield Wrong("timer lost", f"{text} in {session}")
        for text in (t for t, count in Counter(texts).items() if t in scheduled and count > 1):
            yield Wrong("timer fired twice", f"{text} in {session}")


def _lagged_inner_results(lines: list[Line]) -> set[str]:
    """The calls of sub-agents whose results a replica lacked. Their parent may have gone on."""
    inner = (line for line in lines if isinstance(line, Lagged) and line.part not in ("", INBOX))
    entries = (decode(data.encode()) for line in inner for data in line.entries)
    return {entry.id for entry in entries if isinstance(entry, Settled)}


def _words(lagged: Lagged) -> list[str]:
    return re.findall(r"\w+", " ".join(lagged.entries))


def _lagged_facts(lagged: Lagged) -> Iterator[tuple[object, ...]]:
    if lagged.part == INBOX:
        yield from ((word,) for word in _words(lagged))
        return
    for data in lagged.entries:
        yield from _facts(list(events_of(decode(data.encode()), 1, "", lagged.session)))


def _needless_losses(events: list[Durable], lines: list[Line]) -> Iterator[Wrong]:
    abandoned = {c: line.how for line in lines if isinstance(line, Abandoned) for c in line.calls}
    for event in (event for event in events if event.type == "deferred"):
        abandoned.pop(event.id, None)  # its turn is meant to leave it
    for event in (event for event in events if event.type == "tool_result"):
        where = f"{event.name} {event.id} in {event.session}"
        if event.status == "unknown" and event.id in abandoned:
            yield Wrong("unknown though its worker lived", f"{where}: it {abandoned[event.id]}")
        elif event.status == "expired":  # no round lasts as long as a wait may
            yield Wrong("expired early", where)


def _acknowledgements(logs: Logs, lines: list[Line]) -> Iterator[Wrong]:
    stored = {(session, *fact) for session, log in logs.items() for fact in _facts(log)}
    for lagged in (line for line in lines if isinstance(line, Lagged)):
        stored |= {(lagged.session, *fact) for fact in _lagged_facts(lagged)}
    for line in lines:
        match line:
            case Acknowledged(job=str(job)):
                facts = [(line.turn, line.reason, line.text), (job,)]
            case Acknowledged():
                facts = [(line.turn, line.reason, line.text), (line.call, line.answer)]
            case Steered():
                facts = [(line.text,)]
            case _:
                continue
        if isinstance(line, Acknowledged) and line.reason == "accepted":  # by no turn
            del facts[0]
        if not all((line.session, *fact) in stored for fact in facts):
            yield Wrong("acknowledged turn lost", repr(line))


def _facts(log: list[Durable]) -> Iterator[tuple[object, ...]]:
    for event in log:
        if event.type == "turn_finished":
            yield event.result.turn, event.result.reason, event.result.text
        elif event.type == "answered":
            yield event.answer.id, type(event.answer).__name__
        elif event.type == "resolved":
            yield event.id, "Resolve"
        elif event.type == "message" and event.role != "assistant":
            yield (event.text.split()[-1],)


def _repeats(logs: Logs, effects: list[Effect]) -> Iterator[Wrong]:
    runs = defaultdict(list)
    for effect in effects:
        runs[effect.session, effect.job, effect.tool, effect.step].append(effect.call)
    for (session, job, tool, step), calls in runs.items():
        if len(set(calls)) > 1 or len(calls) > (3 if tool == "look_up" else 1):
            rule = "step ran twice" if step else "effect twice"
            yield Wrong(rule, f"{tool} {step} of {job} in {session} ran as {calls}")
    for session, log in logs.items():
        said = Counter(e.text for e in log if e.type == "message" and e.role == "user")
        for text in (text for text, count in said.items() if count > 1):
            yield Wrong("message stored twice", f"{text!r} in {session}")


def _results(
    events: list[Durable], effects: list[Effect], ever_ran: set[str], forgotten: set[str]
) -> Iterator[Wrong]:
    ran = {effect.call for effect in effects}
    calls = {event.id: event for event in events if event.type == "tool_call"}
    answers = [event.answer for event in events if event.type == "answered"]
    approved = {answer.id for answer in answers if isinstance(answer, Approve)}
    deferred = {event.id for event in events if event.type == "deferred"}
    partial = {event.id for event in events if event.type == "tool_result" and event.partial}
    results = defaultdict(list)
    for event in events:
        if event.type == "tool_result":
            results[event.id].append(event.status)
    for id, call in calls.items():
        where = f"{call.name} {id} in {call.session}: {results[id]}"
        if not results[id] and id in forgotten:
            continue
        if len(results[id]) != 1:
            kind = "background call" if id in deferred else "call"
            yield Wrong(f"{kind} without its one result", where)
        elif results[id][0] in _NEVER_RAN and id in ran and id not in partial:
            yield Wrong("untrue result", f"{where}, but it ran")
        elif results[id] == ["ok"] and id not in ever_ran and not call.name.startswith(_NO_BODY):
            yield Wrong("untrue result", f"{where}, but it never ran")
    for effect in effects:
        if effect.call not in calls:
            yield Wrong("effect that is in no log", repr(effect))
        elif effect.tool in ("refund", "payout") and effect.call not in approved:
            yield Wrong("effect without approval", repr(effect))


def evidence(logs: Logs, lines: list[Line]) -> Counter[str]:
    """How much happened, which shows that the faults hit something."""
    seen = Counter({"sessions": len(logs)})
    attempts = defaultdict(list)
    for line in lines:
        match line:
            case Acknowledged():
                seen["acknowledged runs"] += 1
            case Effect():
                seen["effects"] += 1
                seen["steps"] += bool(line.step)
                seen["refunds by sub-agents"] += line.tool == "refund" and "clerk" in line.job
            case Refused():
                seen[f"callers told {line.error}"] += 1
            case Lagged():
                seen["entries lost to lag"] += len(line.entries)
            case Attempt():
                attempts[line.kind, line.target].append(line)
    for (kind, _), group in attempts.items():
        seen[f"{kind}s that overlapped across processes"] += sum(
            a.pid != b.pid and a.began < b.ended and b.began < a.ended
            for a, b in combinations(group, 2)
        )
    for event in (event for log in logs.values() for event in log):
        seen["turns taken over"] += event.type == "turn_resumed" and event.cause == "crash"
        seen["unknown results"] += event.type == "tool_result" and event.status == "unknown"
        seen["timers fired"] += event.type == "unscheduled" and event.fired
        if event.type in _COUNTED:
            seen[_COUNTED[event.type]] += 1
    return seen
