"""The measurements of turnlog's features. Each is a job that runs inside a worker."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Any

from benchmarks.script import Plan, answer, lookup
from benchmarks.wide.features import FEATURES, Case
from benchmarks.workloads import MESSAGES_A_TURN, TURN, end_set_up, peak_mib
from turnlog import Agent, Reply, Request, Sessions, ToolCall, Usage
from turnlog.models import Deltas, Model

ENTRIES_A_TURN = 11

Action = Callable[[], Awaitable[object]]


async def _nothing() -> None:
    pass


async def cost(
    action: Action, prepare: Action = _nothing, clock: Callable[[], float] = time.process_time
) -> float:
    """The median CPU seconds of an action, over 0.15 s or three runs, after one to warm up."""
    samples: list[float] = []
    deadline = 0.0
    while len(samples) < 4 or time.monotonic() < deadline:
        await prepare()
        began = clock()
        await action()
        samples.append(clock() - began)
        deadline = deadline or time.monotonic() + 0.15
    return statistics.median(samples[1:])


async def turn(agent: Agent, plan: Plan, session: str | None = None) -> None:
    """Run a turn, and check its text."""
    plan.check((await agent.run(plan.message, session=session)).text)


async def feature(url: str, name: str, size: int, interface: str) -> float:
    """CPU seconds for a turn that uses one feature, through one interface."""
    from benchmarks.wide.interfaces import INTERFACES  # other jobs weigh a process without them

    case = FEATURES[name].case(size, url)
    names, session = (f"session-{number}" for number in itertools.count()), ""
    async with case.agent(url) as agent, AsyncExitStack() as stack:
        line = await INTERFACES[interface](agent, stack)

        async def prepare() -> None:
            nonlocal session
            session = next(names)
            if case.earlier:
                await agent.append(*case.earlier, session=session)

        async def talk() -> None:
            said = await line.talk(session, case.plan.message)
            if case.goes_on:
                await _answered(agent, session, case.plan.calls)
                said = said[-len(answer(case.plan.tokens)) :]  # the model may have replied twice
            case.plan.check(said)

        end_set_up()
        return await cost(talk, prepare, line.clock)


async def _answered(agent: Agent, session: str, results: int) -> None:
    """Wait for this many results, and for the end of a turn after them."""
    async with aclosing(agent.follow(session)) as events:
        async for event in events:
            results -= event.type == "tool_result"
            if event.type == "turn_finished" and not results:
                return


class Instant(Model):
    """Makes the mock's usual turn without a request, so that long sessions are quick to store."""

    id = "instant"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        usage = Usage(input_tokens=25 * len(request.messages), requests=1)
        if request.purpose != "step" or request.messages[-1].role == "tool":
            return Reply.of(answer(TURN.tokens)).replace(usage=usage)
        arguments = [f'{{"order":"A-{index}"}}' for index in range(TURN.calls)]
        calls = [ToolCall(deltas.call("lookup"), "lookup", each) for each in arguments]
        return Reply(tuple(calls), usage)


async def long_session(url: str, store: str, entries: int, compacted: bool) -> dict[str, float]:
    """CPU seconds for each use of a session that has this many entries."""
    turns, options = entries // ENTRIES_A_TURN + 1, dict[str, Any]()
    if compacted:
        from turnlog.harness import Compaction

        options["middleware"] = [Compaction(max_tokens=32_000)]
    async with Agent(Instant(), tools=[lookup], store="memory://", **options) as author:
        for _ in range(turns):
            await turn(author, TURN, "long")
        export = await author.export("long")
    case = Case(Plan(history=1 if compacted else turns * MESSAGES_A_TURN), options=options)
    async with case.agent(url, store) as agent:
        await agent.restore(export)
        del author, export
        end_set_up()

        def cold() -> Awaitable[None]:
            fresh = Agent(agent.model, tools=[*agent.tools.values()], store=agent.store, **options)
            return turn(fresh, case.plan, "long")

        return {
            "warm": await cost(lambda: turn(agent, case.plan, "long")),
            "cold": await cost(cold),
            "history": await cost(lambda: agent.history("long")),
        }


async def in_store(url: str, store: str, name: str, size: int) -> float:
    """CPU seconds for a feature's turn in a new session of this store."""
    case = FEATURES[name].case(size, url)
    async with case.agent(url, store) as agent:
        return await cost(lambda: turn(agent, case.plan))


async def _listing(sessions: Sessions) -> float:
    async def pages() -> None:
        first = await sessions.sessions(limit=50)
        found = [*first, *await sessions.sessions(after=first[-1], limit=50)]
        if len({info.session for info in found}) != 100 or await sessions.waiting():
            raise AssertionError("the listing is wrong")

    return await cost(pages)


async def endurance(url: str, store: str, marks: list[int]) -> list[dict[str, float]]:
    """Run turns in new sessions, 200 at once, and report at each mark. One in ten calls tools."""
    plans = itertools.cycle([TURN, *[Plan(calls=0)] * 9])
    reports = []
    async with Case().agent(url, store) as agent:

        async def work(share: Any) -> None:
            for plan in share:
                await turn(agent, plan)

        for done, mark in itertools.pairwise([0, *marks]):
            share, began = itertools.islice(plans, mark - done), time.process_time()
            await asyncio.gather(*(work(share) for _ in range(200)))
            each = (time.process_time() - began) / (mark - done)
            reports.append({"turn": each, "memory": peak_mib(), "listing": await _listing(agent)})
    return reports


async def stall(url: str, store: str, sessions: int) -> float:
    """The longest gap in seconds between the ticks of a 1 ms timer, while this many turns run."""
    async with Case().agent(url, store) as agent:
        await turn(agent, TURN)
        loop, ticks = asyncio.get_running_loop(), [time.perf_counter()]

        def tick() -> None:
            nonlocal timer
            ticks.append(time.perf_counter())
            timer = loop.call_later(0.001, tick)

        timer = loop.call_later(0.001, tick)
        await asyncio.gather(*(turn(agent, TURN) for _ in range(sessions)))
        timer.cancel()
        return max(after - before for before, after in itertools.pairwise(ticks))
