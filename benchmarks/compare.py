"""The comparison of speed: which workloads, in which order, and the tables that they make."""

import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import workloads
from benchmarks.contenders import PEERS, TURNLOG, Contender
from benchmarks.page import number, table
from benchmarks.processes import Worker, compile_sources, interpreter, mock, scratch

SESSIONS = 200
HISTORY = 1000
UNITS = {"µs": 1e6, "ms": 1e3, "s": 1, "MiB": 1}


class Row(NamedTuple):
    """A line of the table. `target` is how many times better than the best peer turnlog must be."""

    title: str
    unit: str
    target: float | None
    read: Callable[[Any], float] = float


class Workload(NamedTuple):
    """A job of `workloads`, and the rows that are read from its value.

    Its `store` is `memory`, a `new` SQLite file, or a copy of the one with the `long` session.
    """

    job: Callable[..., Any]
    store: str
    arguments: dict[str, Any]
    rows: Sequence[Row]


def _turn(store: str, row: Row, least: int = 20, **plan: float) -> Workload:
    return Workload(workloads.turns, store, {"plan": plan, "least": least}, [row])


def _tokens(title: str, target: float, count: int, least: int, pace: float = 0) -> Workload:
    row = Row(title, "µs", target, lambda seconds: seconds / count)
    return _turn("memory", row, least, calls=0, tokens=count, pace=pace)


def _long(title: str, target: float, cached: bool) -> Workload:
    arguments = {"messages": HISTORY, "cached": cached, "count": 8}
    return Workload(workloads.long_turns, "long", arguments, [Row(title, "ms", target)])


def _crowd(store: str, *rows: Row) -> Workload:
    return Workload(workloads.crowd, store, {"sessions": SESSIONS}, rows)


WORKLOADS = {
    "turn": _turn("memory", Row("A turn in memory", "ms", 7)),
    "burst": _tokens("A 2,000-token burst, a token", 25, count=2000, least=3),
    "paced": _tokens("A token every 2 ms, a token", 3.5, count=400, least=1, pace=0.002),
    "sqlite": _turn("new", Row("A turn on SQLite, new session", "ms", 5)),
    "long": _long("A turn on SQLite, 1,000 messages", 25, cached=True),
    "uncached": _long("The same, session not cached", 5, cached=False),
    "crowd": _crowd(
        "memory",
        Row("200 sessions at once", "ms", 8, lambda value: value["cpu"]),
        Row("200 sessions at once, peak memory", "MiB", 1, lambda value: value["memory"]),
    ),
    "crowd-sqlite": _crowd(
        "new",
        Row("200 sessions on SQLite", "ms", None, lambda value: value["cpu"]),
        Row("200 sessions on SQLite, wall", "ms", None, lambda value: value["wall"]),
    ),
    "start": Workload(
        workloads.first_turn, "memory", {}, [Row("Process start to first turn, wall", "ms", 4)]
    ),
}


@dataclass(frozen=True)
class Standing:
    """Every sample of one row."""

    workload: str
    row: Row
    samples: dict[Contender, list[float]]

    def median(self, contender: Contender) -> float:
        """A contender's figure."""
        return statistics.median(self.samples[contender])

    def shown(self, contender: Contender) -> str:
        """A contender's figure, in the row's unit."""
        return number(self.median(contender) * UNITS[self.row.unit])

    @property
    def best(self) -> Contender | None:
        """The peer that turnlog is held against, if both were run."""
        peers = [peer for peer in PEERS if peer in self.samples and TURNLOG in self.samples]
        return min(peers, key=self.median, default=None)

    @property
    def ratio(self) -> float:
        """The best peer's figure over turnlog's."""
        return self.median(self.best) / self.median(TURNLOG)

    @property
    def missed(self) -> bool:
        """Whether the row has a target, and falls short of it."""
        return bool(self.best and self.row.target and self.ratio < self.row.target)


class Bench:
    """The mock and the databases of one comparison."""

    def __init__(self, stack: ExitStack) -> None:
        self._url = stack.enter_context(mock())
        self._directory = stack.enter_context(scratch())

    def fill(self, contenders: Sequence[Contender]) -> None:
        """Have each contender store its long session. Nothing is timed, so all run at once."""
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(contender)) for contender in contenders]
            for contender, worker in zip(contenders, workers, strict=True):
                home = self._directory / contender.name
                home.mkdir()
                arguments = {"database": home / "sessions.db", "messages": HISTORY}
                worker.begin(workloads.fill, name=contender.name, url=self._url, **arguments)
            for worker in workers:
                worker.finish()

    def start(self, contender: Contender, stack: ExitStack) -> tuple[Worker, float]:
        """A new worker, and the seconds from its start to the end of its first turn."""
        began = time.time()
        worker = stack.enter_context(Worker(contender))
        return worker, worker.run(workloads.first_turn, name=contender.name, url=self._url) - began

    def run(self, workload: Workload, contender: Contender, worker: Worker) -> Any:
        """The value of one workload."""
        with scratch() as home:
            if workload.store == "long":
                shutil.copytree(self._directory / contender.name, home, dirs_exist_ok=True)
            database: Path | None = None if workload.store == "memory" else home / "sessions.db"
            place = {"name": contender.name, "url": self._url, "database": database}
            return worker.run(workload.job, **place, **workload.arguments)

    def round(
        self, names: Sequence[str], contenders: Sequence[Contender]
    ) -> Iterator[tuple[str, Contender, Any]]:
        """Run each workload once for each contender, in fresh processes."""
        with ExitStack() as stack:
            workers = {}
            for contender in contenders:
                workers[contender], seconds = self.start(contender, stack)
                yield "start", contender, seconds
            # The crowd goes first, so that the peak of memory is its own.
            for name in sorted(set(names) - {"start"}, key=lambda name: (name != "crowd", name)):
                for contender, worker in workers.items():
                    yield name, contender, self.run(WORKLOADS[name], contender, worker)

    def profile(self, name: str) -> str:
        """Where turnlog spends its time in one workload."""
        with Worker(TURNLOG, profiled=True) as worker:
            worker.run(workloads.first_turn, name=TURNLOG.name, url=self._url)
            if name != "start":
                self.run(WORKLOADS[name], TURNLOG, worker)
            return worker.profile


def measure(
    names: Sequence[str], contenders: Sequence[Contender], repeats: int, profile: bool
) -> tuple[list[Standing], dict[str, str]]:
    """The standings, and turnlog's profile in each workload if that is asked for."""
    compile_sources()
    for contender in contenders:
        interpreter(contender)
    values: dict[str, dict[Contender, list[Any]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        bench = Bench(stack)
        if any(WORKLOADS[name].store == "long" for name in names):
            bench.fill(contenders)
        for repeat in range(repeats):
            print(f"Round {repeat + 1} of {repeats}", file=sys.stderr)
            order = contenders[::-1] if repeat % 2 else contenders
            for name, contender, value in bench.round(names, order):
                values[name][contender].append(value)
        standings = [
            Standing(name, row, {who: [*map(row.read, values[name][who])] for who in contenders})
            for name in names
            for row in WORKLOADS[name].rows
        ]
        return standings, {name: bench.profile(name) for name in names if profile}


def _verdict(standing: Standing) -> list[str]:
    if not standing.best:
        return ["", ""]
    ratio, target = f"**{standing.ratio:.1f}x**", standing.row.target
    if target is None:
        return [ratio, "none"]
    return [ratio, f"{target}x, {'**missed**' if standing.missed else 'met'}"]


def tables(standings: Sequence[Standing], contenders: Sequence[Contender]) -> str:
    """The standings as Markdown. The best peer of each row is in italics."""
    head = ["Workload (CPU, unless noted)", *(contender.title for contender in contenders)]
    rows = [
        [
            f"{each.row.title} ({each.row.unit})",
            *(
                f"*{each.shown(who)}*" if who == each.best else each.shown(who)
                for who in contenders
            ),
            *_verdict(each),
        ]
        for each in standings
    ]
    spreads = [
        (max(samples) - min(samples)) / statistics.median(samples)
        for each in standings
        for samples in each.samples.values()
    ]
    repeats = len(standings[0].samples[contenders[0]])
    return (
        f"{table([*head, 'Best peer / turnlog', 'Target'], rows)}\n\n"
        f"Each figure is the median of {repeats} rounds. From the lowest round to the highest is "
        f"{statistics.median(spreads):.0%} of the figure in the median cell, and "
        f"{max(spreads):.0%} in the worst."
    )
