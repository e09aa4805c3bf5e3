"""A report as people read it: rows of figures, and their CSV."""

import csv
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import get_args

from msgspec.structs import asdict

from turnlog.reports.facts import MICRO, NOTHING, PICO, Amounts, Cell
from turnlog.session.records import Record
from turnlog.session.result import Reason

OUTCOMES = ("running", *(reason for reason in get_args(Reason) if reason != "taken_over"))

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")

Sums = Iterable[tuple[Cell, Amounts]]


class ReportRow(Record, frozen=True, omit_defaults=False):
    """The figures of one group.

    Attributes:
        group: Its value for each of the report's `by`, or `None` where it has no such value.
        outcomes: How many of its turns stand at each reason, or are `running`.
        latency_mean: Seconds that a turn ran, without its waits; in a tool's row, a call.
        latency_p50: The median of that, as `latency_p95` is the 95th percentile, within 20%.
        cost: In dollars, or `None` if any request has no known price.
        known_cost: The cost of the requests that have one.
        cut_off_requests: The requests that were cut off, and may have cost more than is counted.
        tool_failures: The calls that ended as `error` or `unknown`.
    """

    group: dict[str, str | None]
    turns: int
    outcomes: dict[str, int]
    latency_mean: float | None
    latency_p50: float | None
    latency_p95: float | None
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: float | None
    known_cost: float
    unpriced_requests: int
    cut_off_requests: int
    tool_calls: int
    tool_failures: int
    ratings_up: int
    ratings_down: int


class Report(Record, frozen=True, omit_defaults=False):
    """A row for each group, in the order of their values, and the total of all."""

    by: tuple[str, ...]
    rows: list[ReportRow]
    total: ReportRow

    def to_csv(self) -> str:
        """Write the report as CSV.

        Returns:
            The rows under a header. Text that a spreadsheet would run begins with an apostrophe.
        """
        file = io.StringIO()
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_as_text, [*self.by, *_figures(self.total)]))
        for row in self.rows:
            writer.writerow([*map(_as_text, row.group.values()), *_figures(row).values()])
        return file.getvalue()


def row_of(group: dict[str, str | None], sums: Sums) -> ReportRow:
    """The row that these sums make."""
    timed = ("call", "failure") if "tool" in group else ("turn",)
    numbers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    durations: dict[int, Amounts] = {}
    used = NOTHING
    for cell, amounts in sums:
        numbers[cell.kind][cell.name] += amounts.number
        if cell.kind in ("request", "unpriced"):
            used = used.plus(amounts)
        elif cell.kind in timed and cell.bucket:
            durations[cell.bucket] = durations.get(cell.bucket, NOTHING).plus(amounts)
    unpriced, failures = numbers["unpriced"].total(), numbers["failure"].total()
    return ReportRow(
        group=group,
        turns=numbers["turn"].total(),
        outcomes=dict(sorted(numbers["turn"].items())),
        latency_mean=_mean(durations.values()),
        latency_p50=_percentile(durations, 0.5),
        latency_p95=_percentile(durations, 0.95),
        requests=used.number,
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cached_tokens=used.cached_tokens,
        cost=None if unpriced else used.picodollars / PICO,
        known_cost=used.picodollars / PICO,
        unpriced_requests=unpriced,
        cut_off_requests=numbers["cut_off"].total(),
        tool_calls=numbers["call"].total() + failures,
        tool_failures=failures,
        ratings_up=numbers["rating"]["up"],
        ratings_down=numbers["rating"]["down"],
    )


def _mean(durations: Iterable[Amounts]) -> float | None:
    pairs = [(each.microseconds, each.number) for each in durations]
    return round(sum(t for t, _ in pairs) / sum(n for _, n in pairs) / MICRO, 6) if pairs else None


def _percentile(durations: Mapping[int, Amounts], share: float) -> float | None:
    """The mean of the bucket in which that share of the durations is reached."""
    left = math.ceil(share * sum(each.number for each in durations.values()))
    for bucket in sorted(durations):
        if (left := left - durations[bucket].number) <= 0:
            return _mean([durations[bucket]])
    return None


def _figures(row: ReportRow) -> dict[str, float | None]:
    figures = asdict(row)
    del figures["group"], figures["outcomes"]
    outcomes = {outcome: row.outcomes.get(outcome, 0) for outcome in OUTCOMES}
    return {"turns": row.turns} | outcomes | figures


def _as_text(value: str | None) -> str | None:
    return f"'{value}" if value and _FORMULA.match(value) else value
