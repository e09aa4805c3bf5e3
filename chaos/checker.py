"""Holds what the store has against what the ledger says happened."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

from chaos.ledger import (
    Abandoned,
    Acknowledged,
    Attempt,
    Effect,
    Lagged,
    Line,
    Refused,
    Steered,
    Wrong,
)
from turnlog import Approve
from turnlog.session.entries import decode
from turnlog.session.events import Durable, events_of
from turnlog.stores.protocol import INBOX

Logs = dict[str, list[Durable]]

_NEVER_RAN = ("denied", "skipped", "cancelled", "expired")
_NO_BODY = ("clerk", "pick_date")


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
    yield from _results(events, remembered, {effect.call for effect in effects})
    yield from _needless_losses(events, lines)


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
        if not all((line.session, *fact) in stored for fact in facts):
            yield Wrong("acknowledged turn lost", repr(line))


def _facts(log: list[Durable]) -> Iterator[tuple[object, ...]]:
    for event in log:
        if event.type == "turn_finished":
            yield event.result.turn, event.result.reason, event.result.text
        elif event.type == "answered":
            yield event.answer.id, type(event.answer).__name__
        elif event.type == "message" and event.role == "user":
            yield (event.text.split()[-1],)


def _repeats(logs: Logs, effects: list[Effect]) -> Iterator[Wrong]:
    runs = defaultdict(list)
    for effect in effects:
        runs[effect.session, effect.job, effect.tool].append(effect.call)
    for (session, job, tool), calls in runs.items():
        if len(set(calls)) > 1 or len(calls) > (3 if tool == "look_up" else 1):
            yield Wrong("effect twice", f"{tool} of {job} in {session} ran as {calls}")
    for session, log in logs.items():
        said = Counter(e.text for e in log if e.type == "message" and e.role == "user")
        for text in (text for text, count in said.items() if count > 1):
            yield Wrong("message stored twice", f"{text!r} in {session}")


def _results(events: list[Durable], effects: list[Effect], ever_ran: set[str]) -> Iterator[Wrong]:
    ran = {effect.call for effect in effects}
    calls = {event.id: event for event in events if event.type == "tool_call"}
    answers = [event.answer for event in events if event.type == "answered"]
    approved = {answer.id for answer in answers if isinstance(answer, Approve)}
    results = defaultdict(list)
    for event in events:
        if event.type == "tool_result":
            results[event.id].append(event.status)
    for id, call in calls.items():
        where = f"{call.name} {id} in {call.session}: {results[id]}"
        if len(results[id]) != 1:
            yield Wrong("call without its one result", where)
        elif results[id][0] in _NEVER_RAN and id in ran:
            yield Wrong("untrue result", f"{where}, but it ran")
        elif results[id] == ["ok"] and id not in ever_ran and call.name not in _NO_BODY:
            yield Wrong("untrue result", f"{where}, but it never ran")
    for effect in effects:
        if effect.call not in calls:
            yield Wrong("effect that is in no log", repr(effect))
        elif effect.tool == "refund" and effect.call not in approved:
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
        seen["compactions"] += event.type == "compacted"
    return seen
