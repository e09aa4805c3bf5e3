"""Which of turnlog's features are timed at which sizes, and the tables that they make."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from benchmarks import page
from benchmarks.contenders import TURNLOG
from benchmarks.processes import Worker, mock, scratch
from benchmarks.wide import jobs
from benchmarks.wide.features import FEATURES
from benchmarks.wide.interfaces import INTERFACES
from benchmarks.wide.repeats import REPEATS, repeated

GROWTH = 10
LONGEST_STALL = 0.02
TURNS = [10_000, 50_000]


def _ms(seconds: float) -> str:
    return page.number(seconds * 1000)


def _pair(small: float, large: float) -> str:
    return f"{_ms(small)} → {_ms(large)}"


class Survey:
    """Runs jobs against one mock, each group of them in a fresh process."""

    def __init__(self, url: str, profiled: bool) -> None:
        self._url, self._profiled = url, profiled
        self.profiles: dict[str, str] = {}

    @contextmanager
    def worker(self, name: str) -> Iterator[Callable[..., Any]]:
        """A function that runs a job, and keeps its profile if that was asked for."""
        print(f"Timing {name}", file=sys.stderr)
        with Worker(TURNLOG, self._profiled) as worker:

            def run(job: Callable[..., Any], **arguments: object) -> Any:
                value = worker.run(job, url=self._url, **arguments)
                if worker.profile:
                    self.profiles[f"{name} {[*arguments.values()]}"] = worker.profile
                return value

            yield run

    def features(self, names: Sequence[str]) -> str:
        """Each feature through each interface."""
        rows = []
        for name in names:
            sizes = (FEATURES[name].size, FEATURES[name].size * GROWTH)
            with self.worker(name) as run:
                cells = [
                    _pair(*(run(jobs.feature, name=name, size=n, interface=way) for n in sizes))
                    for way in INTERFACES
                ]
            rows.append([FEATURES[name].title.format("{:,} → {:,}".format(*sizes)), *cells])
        return page.table(["CPU for a turn, in memory (ms)", *INTERFACES], rows)

    def stores(self) -> str:
        """Each store, with new sessions, stored ones and a large result."""
        head = ["CPU of the client (ms)", "New session, 10 → 100 calls", "A result of 1 → 10 MB"]
        head += [f"1,000 → 10,000 entries, {state}" for state in ("warm", "cold")]
        rows = []
        for title, empty in _stores():
            with self.worker(title) as run:
                cells = [
                    _pair(*(run(jobs.in_store, store=empty(), name=name, size=n) for n in sizes))
                    for name, sizes in [("calls", (10, 100)), ("result", (1, 10))]
                ]
                small, large = (
                    run(jobs.long_session, store=empty(), entries=entries, compacted=False)
                    for entries in (1000, 10_000)
                )
            rows.append([title, *cells, *(_pair(small[k], large[k]) for k in ("warm", "cold"))])
        return page.table(head, rows)

    def sessions(self) -> str:
        """Very long sessions on SQLite."""
        rows = []
        for title, compacted in [("Without compaction", False), ("Compacted at 32,000", True)]:
            with self.worker(title) as run, _sqlite() as empty:
                small, large = (
                    run(jobs.long_session, store=empty(), entries=entries, compacted=compacted)
                    for entries in (10_000, 100_000)
                )
            rows.append([title, *(_pair(small[use], large[use]) for use in small)])
        head = ["10,000 → 100,000 entries on SQLite (ms)", "Turn, warm", "Turn, cold", "`history`"]
        return page.table(head, rows)

    def repeats(self) -> str:
        """One thing, done to one session again and again."""
        rows = []
        for name, repeat in REPEATS.items():
            counts = (repeat.count, repeat.count * GROWTH)
            with self.worker(name) as run:
                _, few, many = (run(repeated, name=name, count=n) for n in (5, *counts))
            costs = (_pair(few[use], many[use]) for use in ("each", "cold"))
            rows.append([repeat.title, "{:,} → {:,}".format(*counts), *costs])
        head = ["Again and again, in memory (ms)", "Times", "Each time", "A cold load afterwards"]
        return page.table(head, rows)

    def endurance(self) -> str:
        """One process that goes on and on."""
        with self.worker("endurance") as run, _sqlite() as empty:
            reports = run(jobs.endurance, store=empty(), marks=TURNS)
        head = ["Turns so far, each a new session", "CPU for a turn (ms)", "Peak memory (MiB)"]
        rows = [
            [f"{mark:,}", _ms(seen["turn"]), page.number(seen["memory"]), _ms(seen["listing"])]
            for mark, seen in zip(TURNS, reports, strict=True)
        ]
        return page.table([*head, "Listing two pages, and all waits (ms)"], rows)

    def stalls(self) -> str:
        """How long the event loop is kept from other work."""
        with self.worker("stalls") as run, _sqlite() as sqlite:

            def longest(empty: Callable[[], str], sessions: int) -> float:
                runs = [run(jobs.stall, store=empty(), sessions=sessions) for _ in range(3)]
                return statistics.median(runs)

            rows = []
            for title, empty in [("SQLite", sqlite), ("Memory", lambda: "memory://")]:
                few, many = longest(empty, 200), longest(empty, 2000)
                rows.append(
                    [title, _pair(few, many), "met" if few <= LONGEST_STALL else "**missed**"]
                )
        head = ["Longest stall of the event loop (ms)", "200 → 2,000 at once"]
        return page.table([*head, f"Target: {LONGEST_STALL * 1000:g} ms with 200"], rows)


@contextmanager
def _sqlite() -> Iterator[Callable[[], str]]:
    with ExitStack() as stack:
        yield lambda: f"sqlite:///{stack.enter_context(scratch())}/sessions.db"


def _stores() -> Iterator[tuple[str, Callable[[], str]]]:
    """Each store whose server is installed, as a function that gives the URL of an empty one."""
    from tests.servers import NotInstalled, PostgresServer, RedisServer

    yield "Memory", lambda: "memory://"
    with _sqlite() as empty:
        yield "SQLite", empty
    for title, kind in [("Redis", RedisServer), ("Postgres", PostgresServer)]:
        try:
            with kind() as server:
                yield title, server.empty_store
        except NotInstalled as error:
            print(f"Leaving out {title}: {error}", file=sys.stderr)


GROUPS = {
    "stores": Survey.stores,
    "sessions": Survey.sessions,
    "repeats": Survey.repeats,
    "endurance": Survey.endurance,
    "stalls": Survey.stalls,
}
NAMES = [*FEATURES, *GROUPS]


def measure(names: Sequence[str], profiled: bool) -> str:
    """Time the features and groups of these names, and give the tables as Markdown."""
    with mock() as url:
        survey = Survey(url, profiled)
        features = [name for name in names if name in FEATURES]
        tables = [survey.features(features)] if features else []
        tables += [group(survey) for name, group in GROUPS.items() if name in names]
    return "\n\n".join([*tables, page.machine()]) + page.profiles(survey.profiles)
