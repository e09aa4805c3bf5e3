"""The comparison of behaviour: six situations, judged from outside the runtime.

The evidence is what the mock was sent, what the tools did, and what the caller heard.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders import DBOS, RESTATE, Contender
from benchmarks.page import table
from benchmarks.processes import Worker, mock, scratch
from benchmarks.runtimes import Heard, Setup, connected
from benchmarks.script import Desk, Plan, answer

HELLO = Plan(calls=0, note="hello")
FOLLOW_UP = Plan(calls=0, note="follow-up")
REFUND = Plan("refund", calls=1)


async def act(
    name: str, url: str, home: str, database: str, message: str | None, at: float
) -> dict[str, Any]:
    """In a worker: at the time `at`, send a message, or with none approve the waiting call."""
    setup = Setup(url, database, desk=Desk(Path(home, "effects")))
    heard, error = Heard(), None
    async with connected(name, setup) as runtime:
        await asyncio.sleep(at - time.time())
        try:
            await (runtime.say("s", message, heard) if message else runtime.approve("s", heard))
        except Exception as raised:
            error = type(raised).__name__
    answered = answer(Plan.tokens) in "".join(heard.text)
    return {"answered": answered, "results": len(heard.results), "error": error}


class Verdict(NamedTuple):
    """Whether a runtime passed, and what was seen that a bare yes or no would hide."""

    passed: bool
    remark: str = ""

    def __str__(self) -> str:
        word = "pass" if self.passed else "**fail**"
        return f"{word}: {self.remark}" if self.remark else word


class Scene:
    """Two processes of one runtime, which share a new database and a session in it."""

    def __init__(
        self, name: str, workers: Sequence[Worker], url: str, home: Path, database: str
    ) -> None:
        self.first, self.second = workers
        self._place = {"name": name, "url": url, "home": home, "database": database}
        self._home = home

    def begin(self, worker: Worker, plan: Plan | None, at: float = 0) -> None:
        """Start to send a message, or with none an approval."""
        worker.begin(act, **self._place, message=plan and plan.message, at=at)

    def do(self, worker: Worker, plan: Plan | None) -> dict[str, Any]:
        """Send a message or an approval, and wait for the run to end."""
        self.begin(worker, plan)
        return worker.finish()

    def race(self, first: Plan | None, second: Plan | None) -> list[dict[str, Any]]:
        """Have both processes act at the same moment."""
        at = time.time() + 2
        self.begin(self.first, first, at)
        self.begin(self.second, second, at)
        return [self.first.finish(), self.second.finish()]

    def _lines(self, name: str) -> list[str]:
        path = self._home / name
        return path.read_text(encoding="utf-8").splitlines() if path.exists() else []

    @property
    def runs(self) -> int:
        """How many times a tool's body began."""
        return len(self._lines("effects"))

    @property
    def requests(self) -> list[list[list[str]]]:
        """The conversation of each request that reached the model."""
        return [json.loads(line) for line in self._lines("requests")]

    def seen(self, kind: str, request: int = -1) -> list[str]:
        """The texts of one kind in a request, by default the last."""
        return [text for said, text, _ in self.requests[request] if said == kind]

    def has_result(self, text: str) -> bool:
        """Whether the last request holds one result, and with this text in it."""
        return [text in result for result in self.seen("result")] == [True]

    def was_sent(self, plan: Plan, request: int = -1) -> bool:
        """Whether a request holds this message."""
        return any(plan.message in text for text in self.seen("user", request))


def _judge(faults: dict[str, object], remark: str = "") -> Verdict:
    """Fail with the first fault that holds."""
    fault = next((fault for fault, holds in faults.items() if holds), None)
    return Verdict(False, fault) if fault else Verdict(True, remark)


def _follow_up(scene: Scene) -> dict[str, object]:
    outcome = scene.do(scene.second, FOLLOW_UP)
    unpaired = len(scene.seen("call")) != len(scene.seen("result"))
    return {
        "the next request has a call without its result, and gets a 400": unpaired,
        f"the next message fails with `{outcome['error']}`": not outcome["answered"],
    }


def terminal_tool(scene: Scene) -> Verdict:
    """The turn ends after one request, and the next turn shows the model the tool's result."""
    scene.do(scene.first, Plan("respond", calls=1))
    faults = {"the model is called again": len(scene.requests) != 1} | _follow_up(scene)
    kept = len(scene.seen("result")) == 1 and scene.runs == 1
    remark = "" if scene.has_result("answered A-0") else "the runtime's text replaces the result"
    return _judge(faults | {"the call is lost": not kept}, remark)


def failing_terminal_tool(scene: Scene) -> Verdict:
    """The turn goes on, and the model hears of the failure."""
    outcome = scene.do(scene.first, Plan("respond", calls=1, note="fail"))
    went_on = outcome["answered"] and len(scene.seen("result")) == 1 and scene.runs == 1
    return _judge({"the turn ends all the same": not went_on} | _follow_up(scene))


def waiting_call(scene: Scene) -> Verdict:
    """The call has no result while it waits. Another process approves, and it gets its real one."""
    waited = scene.do(scene.first, REFUND)
    faults: dict[str, object] = {
        "the tool runs unapproved": scene.runs,
        "the waiting call has a result": waited["results"] or len(scene.requests) > 1,
    }
    resumed = scene.do(scene.second, None)
    faults["the turn does not resume"] = not (resumed["answered"] and resumed["results"])
    faults |= _follow_up(scene)
    return _judge(faults | {"the real result is lost": not scene.has_result("refunded A-0")})


def two_approvals(scene: Scene) -> Verdict:
    """The tool runs once."""
    scene.do(scene.first, REFUND)
    scene.race(None, None)
    faults = {"the tool runs twice": scene.runs > 1, "the tool never runs": not scene.runs}
    faults |= _follow_up(scene)
    return _judge(faults | {"the result is lost": not scene.has_result("refunded A-0")})


def two_messages(scene: Scene) -> Verdict:
    """No turn that was answered is missing from the session afterwards."""
    plans = [Plan("charge", calls=1, note=note) for note in ("first", "second")]
    scene.do(scene.first, HELLO)
    errors = [outcome["error"] for outcome in scene.race(*plans)]
    in_turn = all(map(scene.was_sent, plans))
    faults = _follow_up(scene)
    faults["one turn is lost, with no error"] = any(
        not error and not scene.was_sent(plan) for plan, error in zip(plans, errors, strict=True)
    )
    faults["both fail"] = all(errors)
    if error := errors[0] or errors[1]:
        when = "after" if scene.runs == 2 else "before"
        return _judge(faults, f"one is refused with `{error}`, {when} its tool ran")
    return _judge(faults, "they take turns" if in_turn else "both are kept; neither sees the other")


def killed_in_a_tool(scene: Scene) -> Verdict:
    """The next message works, the tool does not run again, and the model sees the cut-off call."""
    plan = Plan("charge", calls=1)
    scene.do(scene.first, HELLO)
    scene.begin(scene.first, plan)
    deadline = time.monotonic() + 60
    while not scene.runs and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.2)  # writes that were already on their way may land
    scene.first.kill()
    faults = _follow_up(scene)
    return _judge(
        faults
        | {
            f"the tool runs {scene.runs} times": scene.runs != 1,
            "the message and the call are lost": not scene.was_sent(plan),
            "the message is kept, but the call is lost": not scene.seen("call"),
        }
    )


SITUATIONS: dict[str, Callable[[Scene], Verdict]] = {
    "Terminal tool": terminal_tool,
    "Failing terminal tool": failing_terminal_tool,
    "Waiting call": waiting_call,
    "Two approvals at once": two_approvals,
    "Two messages at once": two_messages,
    "`kill -9` in a tool": killed_in_a_tool,  # last, since it ends a worker
}


def observe(contender: Contender, empty: Callable[[], str] | None = None) -> list[Verdict]:
    """Put one runtime through every situation: on SQLite, or on what `empty` gives."""
    print(f"Behaviour of {contender.title}", file=sys.stderr)
    verdicts = []
    with Worker(contender) as first, Worker(contender) as second:
        for situation in SITUATIONS.values():
            with scratch() as home, mock(home / "requests") as url:
                database = empty() if empty else f"{home}/sessions.db"
                scene = Scene(contender.name, [first, second], url, home, database)
                verdicts.append(situation(scene))
    return verdicts


def tables(contenders: Sequence[Contender]) -> str:
    """Observe these runtimes, and give the verdicts as Markdown."""
    from benchmarks.servers import server_of  # which the peers' environments cannot import

    rows = []
    for contender in contenders:
        is_served = contender in (DBOS, RESTATE)
        with server_of(contender) if is_served else nullcontext([None]) as (empty, *_):
            rows.append([contender.title, *map(str, observe(contender, empty))])
    return table(["Runtime", *SITUATIONS], rows, align="---")
