"""Asking the report's tables: the totals where they can answer, and the facts where they cannot."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from turnlog.errors import InvalidInput
from turnlog.reports.facts import NOTHING, PICO, Amounts, Cell
from turnlog.reports.rows import Report, row_of
from turnlog.reports.tables import CELL, DAY, FACTS, LABELS, TOTALS, digest
from turnlog.runtime.inputs import time_of
from turnlog.session.usage import Charge, Usage, unpriced
from turnlog.stores.database import Database
from turnlog.stores.keys import user_id

LABEL = "label:"
MAX_GROUPINGS = 6

_EPOCH = date(1970, 1, 1)
# The kinds of fact that have such a name.
_KINDS = {"tool": ("call", "failure"), "purpose": ("request", "unpriced", "cut_off")}
_SUMS = ", ".join(  # a year's picodollars may not fit in 64 bits
    f"SUM(CAST({name} AS DOUBLE PRECISION))" if name == "picodollars" else f"SUM({name})"
    for name in Amounts._fields
)

# A day if the report is by day, the values of the labels that it is by, and a cell.
Place = tuple[int | None, tuple[str | None, ...], Cell]
Found = dict[Place, Amounts]


@dataclass(frozen=True)
class Selection:
    """Which facts to count: those from `since` until just before `until`, of these sessions."""

    user: str | None
    labels: Sequence[tuple[str, str]]
    since: float | None
    until: float | None

    def covers(self, at: float) -> bool:
        """Whether a time is within the period."""
        return (self.since is None or self.since <= at) and (self.until is None or at < self.until)


def recent_days(until: object, now: float) -> float:
    """The start of the 30 days that end with `until`, or with today."""
    end = time_of("until", until)
    return (math.ceil((now if end is None else end) / DAY) - 30) * DAY


def groupings_of(by: str | Iterable[str]) -> tuple[str, ...]:
    """What a report is by, from names that may be joined by commas."""
    given = by.split(",") if isinstance(by, str) else list(by)
    names = tuple(dict.fromkeys(filter(None, (str(name).strip() for name in given))))
    for name in names:
        if name not in ("day", "model", *_KINDS) and not (name.startswith(LABEL) and name != LABEL):
            raise InvalidInput(
                f"A report is by day, model, purpose, tool or label:NAME, not by {name!r:.80}."
            )
    if len(names) > MAX_GROUPINGS:
        raise InvalidInput(f"A report is by {MAX_GROUPINGS} things at most, not {len(names)}.")
    if _KINDS.keys() <= set(names):
        raise InvalidInput("A report cannot be grouped by both tool and purpose.")
    return names


async def usage_of(db: Database, selection: Selection) -> Usage:
    """What the selected requests have used."""
    return Usage.of(
        _charge(cell, amounts, selection.since or 0.0)
        for (_, _, cell), amounts in (await _Query(db, selection, ()).run()).items()
        if cell.kind in _KINDS["purpose"]
    )


async def report_of(db: Database, selection: Selection, by: tuple[str, ...]) -> Report:
    """The selected facts, in groups."""
    found = await _Query(db, selection, by).run()
    groups: defaultdict[tuple[str | None, ...], list[tuple[Cell, Amounts]]] = defaultdict(list)
    for place, amounts in found.items():
        if all(place[2].kind in kinds for name, kinds in _KINDS.items() if name in by):
            groups[_group(place, by)].append((place[2], amounts))
    order = sorted(groups, key=lambda group: [(value is None, value) for value in group])
    rows = [row_of(dict(zip(by, group, strict=True)), groups[group]) for group in order]
    return Report(by, rows, row_of({}, [(place[2], sums) for place, sums in found.items()]))


def _charge(cell: Cell, amounts: Amounts, at: float) -> Charge:
    dollars = amounts.picodollars / PICO
    charge = Charge(*amounts[:6], model=cell.model, purpose=cell.name, at=at, dollars=dollars)
    if cell.kind == "unpriced":
        return unpriced(charge)
    return charge.replace(requests=0, cut_off=amounts.number) if cell.kind == "cut_off" else charge


def _plausible(at: float | None) -> float | None:
    """The time, brought within those whose day a SQL integer holds."""
    return None if at is None else float(min(max(at, -1e13), 1e13))


def _group(place: Place, by: tuple[str, ...]) -> tuple[str | None, ...]:
    day, values, cell = place
    labels = iter(values)
    own = {"model": cell.model or None, "tool": cell.name, "purpose": cell.name}
    own["day"] = None if day is None else (_EPOCH + timedelta(day)).isoformat()
    return tuple(own[name] if name in own else next(labels) for name in by)


class _Query:
    """One question, put as a few statements whose sums are added up."""

    def __init__(self, db: Database, selection: Selection, by: tuple[str, ...]) -> None:
        self._db, self._selection, self._by_day = db, selection, "day" in by
        self._by_labels = [name.removeprefix(LABEL) for name in by if name.startswith(LABEL)]
        self._found: Found = {}
        self._values: list[object] = []

    async def run(self) -> Found:
        selection = self._selection
        since, until = _plausible(selection.since), _plausible(selection.until)
        first = None if since is None else math.ceil(since / DAY)
        last = None if until is None else math.floor(until / DAY)
        named = {*self._by_labels, *(name for name, _ in selection.labels)}
        has_whole_days = first is None or last is None or first < last
        is_totalled = selection.user is None and len(named) < 2 and len(selection.labels) < 2
        if is_totalled and has_whole_days:
            await self._add_totals(first, last)
            if first is not None and since != first * DAY:
                await self._add_facts(since, first * DAY)
            if last is not None and until != last * DAY:
                await self._add_facts(last * DAY, until)
        else:
            await self._add_facts(since, until)
        return {place: amounts for place, amounts in self._found.items() if amounts.number}

    async def _add_totals(self, first: int | None, last: int | None) -> None:
        async def sums(values: list[str], column: str, *texts: str) -> Found:
            conditions = [f"{column} = {self._bind(digest(*texts))}"]
            conditions += self._between("day", first, last)
            return await self._sums(TOTALS, values, conditions)

        values = ["value"] * len(self._by_labels)
        if self._selection.labels:
            self._add(await sums(values, "pair", *self._selection.labels[0]))
            return
        everything = await sums([], "pair")
        if not values:
            self._add(everything)
            return
        labeled = await sums(values, "label", self._by_labels[0])
        self._add(labeled)
        for found, sign in (everything, 1), (labeled, -1):  # leaves those without the label
            for (day, _, cell), amounts in found.items():
                self._add({(day, (None,), cell): amounts}, sign)

    async def _add_facts(self, since: float | None, until: float | None) -> None:
        selection, source = self._selection, f"{FACTS} f"
        for n, name in enumerate(self._by_labels):
            source += (
                f" LEFT JOIN {LABELS} l{n}"
                f" ON l{n}.session = f.session AND l{n}.label = {self._bind(digest(name))}"
            )
        conditions = ["counted = 1", *self._between("at", since, until)]
        if selection.user is not None:
            conditions.append(f"owner = {self._bind(user_id(selection.user))}")
        for pair in selection.labels:
            labeled = f"SELECT session FROM {LABELS} WHERE pair = {self._bind(digest(*pair))}"
            conditions.append(f"f.session IN ({labeled})")
        values = [f"l{n}.value" for n in range(len(self._by_labels))]
        self._add(await self._sums(source, values, conditions))

    async def _sums(self, source: str, values: list[str], conditions: list[str]) -> Found:
        groups = ", ".join([*values, CELL, *(["day"] if self._by_day else [])])
        where = " AND ".join(conditions)
        bound, self._values = self._values, []
        sql = f"SELECT {_SUMS}, {groups} FROM {source} WHERE {where} GROUP BY {groups}"
        return dict(self._parsed(row, len(values)) for row in await self._db.fetch(sql, *bound))

    def _parsed(self, row: Sequence[Any], labels: int) -> tuple[Place, Amounts]:
        start = len(Amounts._fields)
        values = tuple(value and json.loads(value) for value in row[start : start + labels])
        cell = Cell(*row[start + labels :][: len(Cell._fields)])
        return (row[-1] if self._by_day else None, values, cell), Amounts(*map(int, row[:start]))

    def _add(self, found: Found, sign: int = 1) -> None:
        for place, amounts in found.items():
            self._found[place] = self._found.get(place, NOTHING).plus(amounts, sign)

    def _between(self, column: str, low: float | None, high: float | None) -> list[str]:
        bounds = ((">=", low), ("<", high))
        return [f"{column} {sign} {self._bind(at)}" for sign, at in bounds if at is not None]

    def _bind(self, value: object) -> str:
        self._values.append(value)
        return f"${len(self._values)}"
