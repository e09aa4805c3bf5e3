"""The races that need more than a worker: against pi, over HTTP, and on a database server."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from benchmarks import load, page, serving, workloads
from benchmarks.contenders import DBOS, PI, PREVIOUS, RESTATE, SERVERS, TURNLOG, Contender
from benchmarks.processes import ROOT, Worker, compile_sources, mock, node_modules
from benchmarks.script import INSTRUCTIONS, answer, shipped
from benchmarks.servers import server_of

T = TypeVar("T")

WARM_TURNS = 1000
SERVED_TURNS = 100

Figures = dict[str, float]


def _ms(seconds: float) -> str:
    return page.number(seconds * 1000)


def _cpu(figures: Figures) -> float:
    return figures["own"] + figures["server"]


class Track:
    """Runs each race against one mock. Each gives its tables."""

    def __init__(self, url: str, repeats: int) -> None:
        self._url, self._repeats = url, repeats

    def pi(self) -> str:
        """A warm turn, against the leanest loop that we know of in any language."""
        ours = partial(
            self._run, TURNLOG, workloads.turns, database=None, plan={}, least=WARM_TURNS
        )
        seconds = self._medians({"turnlog": ours, f"pi {PI.rpartition('@')[2]}": self._pi})
        return _cheapest("A warm turn in memory", seconds, 2.5)

    def served(self) -> str:
        """A streamed turn over HTTP."""
        run = partial(self._run, job=serving.served_turns, count=SERVED_TURNS)
        seconds = self._medians({who.title: partial(run, who) for who in (TURNLOG, *SERVERS)})
        return _cheapest("A streamed turn over HTTP", seconds, 5)

    def fronts(self) -> str:
        """The same turn through each front end, against `Agent.stream`."""
        from benchmarks import fronts  # only now, to keep this process small for the other races

        def run() -> Figures:
            with Worker(TURNLOG) as worker:
                return worker.run(fronts.turns, url=self._url)

        runs = [run() for _ in range(self._repeats)]
        rows, worst = [], 0.0
        for way in runs[0]:
            times = statistics.median(each[way] / each[fronts.STREAM] for each in runs)
            rows.append([way, _ms(statistics.median(each[way] for each in runs)), f"{times:.2f}"])
            worst = max(worst, times)
        table = page.table(["The usual turn", "CPU (ms)", "Times `stream`"], rows)
        return (
            f"{table}\n\nThe target of twice `stream` is {'met' if worst <= 2 else '**missed**'}."
        )

    def durable(self) -> str:
        """Durable turns, with the CPU time of every process."""
        loads = self._loads(load.streamed, [TURNLOG, DBOS, RESTATE], "Postgres")
        ours, *peers = loads.values()
        by_cpu = min(map(_cpu, peers)) / _cpu(ours)
        by_wall = min(peer["wall"] for peer in peers) / ours["wall"]
        return (
            f"{_rates('Durable turns', loads)}\n\nAgainst the better peer, for each second of CPU: "
            f"{page.verdict(by_cpu, 5)}. By the clock: {page.verdict(by_wall, 5)}."
        )

    def postgres(self) -> str:
        """The store on Postgres, against the previous release."""
        return self._against_previous("Postgres", 2.5)

    def redis(self) -> str:
        """The store on Redis, against the previous release."""
        return self._against_previous("Redis", None)

    def _against_previous(self, store: str, target: float | None) -> str:
        loads = self._loads(load.instant, [TURNLOG, PREVIOUS], store)
        ours, before = loads.values()
        most = round(1 / ours["server"], -2)
        return (
            f"{_rates(f'On {store}', loads)}\n\nTurns a second against 0.1: "
            f"{page.verdict(before['wall'] / ours['wall'], target)}. By the server's own CPU time, "
            f"one core of {store} tops out at about {most:,.0f} turns a second."
        )

    def _loads(self, job: Any, contenders: Sequence[Contender], store: str) -> dict[str, Figures]:
        def run(contender: Contender) -> Figures:
            with server_of(contender, store) as (empty, pid):
                return self._run(contender, job, database=empty(), server=pid)

        samples = self._samples({who.title: partial(run, who) for who in contenders})
        return {
            title: {name: statistics.median(each[name] for each in runs) for name in runs[0]}
            for title, runs in samples.items()
        }

    def _medians(self, runners: dict[str, Callable[[], float]]) -> Figures:
        return {title: statistics.median(runs) for title, runs in self._samples(runners).items()}

    def _samples(self, runners: dict[str, Callable[[], T]]) -> dict[str, list[T]]:
        samples: dict[str, list[T]] = {title: [] for title in runners}
        for repeat in range(self._repeats):
            for title in reversed(runners) if repeat % 2 else runners:
                samples[title].append(runners[title]())
                print(f"{title}: {samples[title][-1]}", file=sys.stderr)
        return samples

    def _run(self, contender: Contender, job: Any, **arguments: object) -> Any:
        with Worker(contender) as worker:
            return worker.run(job, name=contender.name, url=self._url, **arguments)

    def _pi(self) -> float:
        script = {
            "modules": str(node_modules(PI)),
            "url": self._url,
            "instructions": INSTRUCTIONS,
            "message": workloads.TURN.message,
            "answer": answer(workloads.TURN.tokens),
            "shipped": shipped("{}"),
            "turns": WARM_TURNS,
        }
        driver = ROOT / "benchmarks" / "runtimes" / "pi.mjs"
        return float(subprocess.check_output(["node", driver, json.dumps(script)]))


def _cheapest(title: str, seconds: Figures, target: float) -> str:
    ours, *peers = seconds.values()
    table = page.table([title, "CPU (ms)"], [[who, _ms(each)] for who, each in seconds.items()])
    return f"{table}\n\nBest peer / turnlog: {page.verdict(min(peers) / ours, target)}."


def _rates(title: str, loads: dict[str, Figures]) -> str:
    head = [title, "Turns a second", "Worker's CPU (ms)", "Server's CPU (ms)", "Turns a CPU second"]
    rows = [
        [who, page.number(1 / f["wall"]), _ms(f["own"]), _ms(f["server"]), page.number(1 / _cpu(f))]
        for who, f in loads.items()
    ]
    return page.table(head, rows)


NAMES = ["pi", "served", "fronts", "durable", "postgres", "redis"]


def measure(names: Sequence[str], repeats: int) -> Iterator[tuple[str, str]]:
    """Run the races of these names. Gives each name with its tables, as Markdown."""
    compile_sources()
    with mock() as url:
        for name in names:
            yield name, f"{getattr(Track(url, repeats), name)()} {page.load()}"
