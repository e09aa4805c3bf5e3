"""What a log keeps of a request: only how it differs from the one before."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from turnlog.session.messages import Message, Record

Outcome = Literal["answered", "discarded", "interrupted", "failed"]
EditKind = Literal["changed", "removed", "added"]

Splice = tuple[int, str, int]  # new text, between so much of the old one's start and of its end
Span = tuple[int, int]
Tools = tuple[Span | dict[str, Any], ...]  # runs of static tools, and the specs of all others
Edit = tuple[EditKind, int, int]  # at which of the log's messages, and how many


class FailedAttempt(Record, frozen=True):
    """An attempt that gave no reply. Times are Unix seconds.

    Attributes:
        kind: The `kind` of the `ModelError`, or the class of any other error.
        status: The HTTP status, if there was one.
    """

    model: str
    started_at: float
    ended_at: float
    kind: str
    status: int | None = None


class Prompt(Record, frozen=True):
    """All of a request that the log's messages do not tell.

    Attributes:
        static: The digest of the agent's static instructions and tools, which are stored apart.
        system: The system prompt, less the static instructions.
        place: Where in `system` those go; -1 if they were left out.
        edits: Where middleware changed the messages. What it wrote there is not kept.
    """

    model: str = ""
    static: str = ""
    system: str = ""
    place: int = 0
    tools: Tools = ()
    settings: dict[str, Any] = {}
    edits: tuple[Edit, ...] = ()


class Sent(Record, frozen=True):
    """A request. Each field of `Prompt` is `None` if it is as in the last of the same purpose.

    Attributes:
        ago: How many entries came after it was sent, if they changed the messages.
        started_at: When it was sent, where its entry does not say.
    """

    purpose: str = "step"
    model: str | None = None
    static: str | None = None
    system: Splice | None = None
    place: int | None = None
    tools: Tools | None = None
    settings: dict[str, Any] | None = None
    edits: tuple[Edit, ...] | None = None
    ago: int = 0
    started_at: float | None = None
    outcome: Outcome = "answered"
    failures: tuple[FailedAttempt, ...] = ()


NO_PROMPT = Prompt()
AS_BEFORE = Sent()


def difference(old: Prompt, new: Prompt) -> Sent:
    """What `advance` needs to make `new` from `old`."""
    if old == new:
        return AS_BEFORE
    names = [name for name in Prompt.__struct_fields__ if getattr(old, name) != getattr(new, name)]
    changes = {name: getattr(new, name) for name in names}
    if "system" in changes:
        changes["system"] = _splice(old.system, new.system)
    return Sent(**changes)


def advance(prompts: dict[str, Prompt], sent: Sent | None) -> None:
    """Bring the latest prompt of each purpose up to date with a request."""
    if sent is None:
        return
    old = prompts.get(sent.purpose, NO_PROMPT)
    changes = {n: v for n in Prompt.__struct_fields__ if (v := getattr(sent, n)) is not None}
    if sent.system:
        head, middle, tail = sent.system
        changes["system"] = old.system[:head] + middle + old.system[len(old.system) - tail :]
    prompts[sent.purpose] = old.replace(**changes)


def _splice(old: str, new: str) -> Splice:
    most = min(len(old), len(new))
    head = bisect_left(range(most), True, key=lambda n: not new.startswith(old[: n + 1]))
    tail = bisect_left(range(most - head), True, key=lambda n: not new.endswith(old[-n - 1 :]))
    return head, new[head : len(new) - tail], tail


def edits_of(logged: list[Message], sent: Sequence[Message]) -> tuple[Edit, ...]:
    """Where the messages that were sent are not those of the log."""
    if logged == sent:
        return ()
    edits: list[Edit] = []
    for kind, run in groupby(_compared(logged, sent), key=lambda pair: pair[0]):
        if kind:
            places = [place for _, place in run]
            edits.append((kind, places[0], len(places)))
    return tuple(edits)


def _compared(
    logged: list[Message], sent: Sequence[Message]
) -> Iterator[tuple[EditKind | None, int]]:
    places = {message.id: place for place, message in enumerate(logged) if message.id}
    due = 0
    for message in sent:
        is_due = due < len(logged) and logged[due] == message
        place = due if is_due else places.get(message.id, -1)
        if place < due:
            yield "added", due
            continue
        yield from (("removed", skipped) for skipped in range(due, place))
        yield None if is_due or logged[place] == message else "changed", place
        due = place + 1
    yield from (("removed", skipped) for skipped in range(due, len(logged)))
