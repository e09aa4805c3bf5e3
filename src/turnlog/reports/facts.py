"""From a session's entries to the facts that reports count. Pure."""

import math
from collections.abc import Iterator
from hashlib import blake2b
from typing import Literal, NamedTuple

from msgspec import Struct, field

from turnlog.session import entries as e
from turnlog.session.usage import Charge
from turnlog.stores.protocol import Key

PICO = 10**12  # dollars are whole picodollars, so that what is added can be taken out exactly
MICRO = 10**6
BUCKET_RATIO = 1.2  # between one class of durations and the next
MAX_NAME_LENGTH = 200  # a model may make up a tool's name

Kind = Literal["turn", "request", "unpriced", "cut_off", "call", "failure", "rating"]


class Cell(NamedTuple):
    """What facts must share to be added up.

    Attributes:
        name: A turn's outcome, a request's purpose, a call's tool, or a rating.
        bucket: The class of its duration, from 1; or 0 if it has none.
    """

    kind: Kind
    model: str
    name: str
    bucket: int = 0


class Amounts(NamedTuple):
    """What is added up. `number` is how many turns, requests, calls or ratings."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    number: int = 1
    picodollars: int = 0
    microseconds: int = 0

    def plus(self, other: "Amounts", sign: int = 1) -> "Amounts":
        """The sum, or with a sign of -1 the difference."""
        return Amounts(*[mine + sign * theirs for mine, theirs in zip(self, other, strict=True)])


NOTHING = Amounts(number=0)


class Fact(NamedTuple):
    """Something that happened.

    A later fact with the same `id` takes its place, as a turn's end does for its wait. A copy of
    the session yields the same ids, which is how the two come to count once.
    """

    id: str
    at: float
    cell: Cell
    amounts: Amounts


class _Stopwatch(Struct, omit_defaults=True):
    """How long a turn or a call has run, without the time that it has waited."""

    since: float | None = None
    seconds: float = 0.0

    def start(self, at: float) -> None:
        self.since = self.since or at  # a crash does not stop it

    def stop(self, at: float) -> float:
        if self.since is not None:
            self.seconds += max(at - self.since, 0)
        self.since = None
        return self.seconds


class _OpenCall(_Stopwatch):
    model: str = ""


class FactReader(Struct, omit_defaults=True):
    """Reads one session's entries in order. It can be stored, and go on later.

    Attributes:
        created_at: The time of its first entry, which its copies share.
        turn: The id of the latest turn's fact; none if a fork has only inherited that turn.
        model: The one that replied last, or else the first that was asked.
        calls: Those that have no result yet, by id.
    """

    created_at: float = 0.0
    turn: str | None = None
    began_at: float = 0.0
    stopwatch: _Stopwatch = field(default_factory=_Stopwatch)
    model: str = ""
    calls: dict[str, _OpenCall] = {}

    def read(self, key: Key, entry: e.Entry, position: int) -> Iterator[Fact]:
        """The facts of the entry at this position of the log `key`."""
        self.created_at = self.created_at or entry.at
        if entry.forked:
            return
        place = (key.user, key.part, position, entry.at)
        if isinstance(entry, e.Settled):
            call = self.calls.pop(entry.id, None) or _OpenCall()
            if self.turn:
                yield _call(_id(*place, entry.id), entry, call)
        elif isinstance(entry, e.Started):
            self.calls.setdefault(entry.id, _OpenCall()).start(entry.at)
        elif isinstance(entry, e.Waited):
            self.calls.setdefault(entry.id, _OpenCall()).stop(entry.at)
        elif key.part:  # its parent's log has a sub-agent's requests too
            if isinstance(entry, e.Replied):
                charges = e.charges_of(entry)
                model = _short(charges[-1].model if charges else entry.message.model)
                self.calls |= {call.id: _OpenCall(model=model) for call in entry.message.calls}
        elif isinstance(entry, e.Began | e.Resumed | e.Ended):
            yield from self._turn(_id(*place), entry)
        elif isinstance(entry, e.Rated):
            cell = Cell("rating", _short(entry.model), entry.rating or "")
            id = _id(key.user, self.created_at, entry.message_id, entry.by)
            yield Fact(id, entry.at, cell, Amounts())
        else:
            reply = entry.message if isinstance(entry, e.Replied) else None
            for number, charge in enumerate(e.charges_of(entry)):
                yield from _request(_id(*place, reply and reply.id, number), entry.at, charge)
                if reply or (charge.purpose == "step" and not self.model):
                    self.model = _short(charge.model)
            if reply:
                self.calls |= {call.id: _OpenCall(model=self.model) for call in reply.calls}
            elif isinstance(entry, e.Spent) and (sent := entry.sent) and sent.purpose == "step":
                refused = sent.failures and sent.failures[0].model  # which costs nothing
                self.model = self.model or _short(refused or "")

    def _turn(self, id: str, entry: e.Began | e.Resumed | e.Ended) -> Iterator[Fact]:
        if isinstance(entry, e.Ended):
            seconds = self.stopwatch.stop(entry.at)
            if self.turn:
                cell = Cell("turn", self.model, entry.result.reason)
                yield _timed(self.turn, self.began_at, cell, seconds)
            return
        if isinstance(entry, e.Began) or self.turn is None:
            self.turn, self.began_at, self.stopwatch, self.model = id, entry.at, _Stopwatch(), ""
        self.stopwatch.start(entry.at)
        yield Fact(self.turn, self.began_at, Cell("turn", self.model, "running"), Amounts())


def _call(id: str, entry: e.Settled, call: _OpenCall) -> Fact:
    kind: Kind = "failure" if entry.result.status in ("error", "unknown") else "call"
    cell = Cell(kind, call.model, _short(entry.result.name))
    if entry.started_at is None:
        return Fact(id, entry.at, cell, Amounts())
    return _timed(id, entry.at, cell, call.stop(entry.at))


def _request(id: str, at: float, charge: Charge) -> Iterator[Fact]:
    cost = charge.cost
    kind: Kind = "unpriced" if cost is None else "request"
    cell = Cell(kind, _short(charge.model), _short(charge.purpose))
    if any(charge.counts):
        amounts = Amounts(*charge.counts[:-1], charge.requests or 1, round((cost or 0) * PICO))
        yield Fact(id, at, cell, amounts)
    if charge.cut_off:
        yield Fact(_id(id), at, cell._replace(kind="cut_off"), Amounts(number=charge.cut_off))


def _timed(id: str, at: float, cell: Cell, seconds: float) -> Fact:
    bucket = 1 + int(math.log(max(seconds * 1000, 1), BUCKET_RATIO))
    return Fact(id, at, cell._replace(bucket=bucket), Amounts(microseconds=round(seconds * MICRO)))


def _short(name: str | None) -> str:
    """A name as a SQL index can hold it."""
    return (name or "")[:MAX_NAME_LENGTH].replace("\0", "\ufffd")


def _id(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()
