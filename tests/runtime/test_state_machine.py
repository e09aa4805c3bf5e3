"""Random replies, stops, answers, cancels, withdrawals and crashes, and what must still hold."""

import asyncio
import itertools
from collections import Counter, deque

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.kit import Process, S, standing_text
from turnlog import (
    Agent,
    Approve,
    Context,
    Deny,
    InvalidAnswer,
    Key,
    Message,
    Middleware,
    ModelError,
    PendingCalls,
    Provide,
    Sessions,
    StoreError,
    Suspend,
    UnknownSession,
    tool,
)
from turnlog.harness import Compaction
from turnlog.runtime.writer import send
from turnlog.session.commands import Queue, Withdraw
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel, call, check_paired

KEY = Key("default", "s")
POSITIONS = ["on_agent", "on_reasoning", "on_model_call", "on_acting", "after_acting", "tool"]
TOOLS = ["plain", "safe", "guarded", "outside", "suspends", "fails", "respond", "child", "missing"]

replies = st.lists(
    st.one_of(
        st.lists(st.sampled_from([*TOOLS, "broken"]), min_size=1, max_size=3),
        st.sampled_from(
            [["child"], ["guarded", "respond"], "text", "passing error", "final error"]
        ),
    ),
    max_size=5,
)
interruptions = st.none() | st.tuples(
    st.sampled_from(["stop", "stop", "cancel", "steer"]), st.sampled_from(POSITIONS), st.booleans()
)
faults = st.none() | st.tuples(
    st.integers(0, 7), st.sampled_from(["fail", "lose_reply", "die_before", "die_after"])
)
circumstances = st.tuples(replies, interruptions, faults)


class World(Middleware):
    """The store, the tools' outside ledger, and whichever process is alive."""

    in_subagents = ()

    def __init__(self):
        self.shared, self.ledger = MemoryStore(), []
        self.reader = Sessions(self.shared)
        self.script, self.interruption, self.numbers = deque(), None, itertools.count()
        self.acknowledged, self.requests, self.answers = [], [], []
        self.appends, self.withdrawn = 0, set()
        self.boot()

    def boot(self):
        self.process = Process(self.shared)
        model = ScriptedModel(then=self.reply)
        model.generate = self.recording(model.generate)
        middleware = [self, Compaction(max_tokens=400)]
        child = Agent(model, name="child", tools=self.own_tools(), store="memory://", max_steps=3)
        self.agent = Agent(
            model,
            tools=[*self.own_tools(), child],
            middleware=middleware,
            store=self.process,
            max_steps=6,
        )

    def recording(self, generate):
        def record(request, deltas):
            self.requests.append(request)
            return generate(request, deltas)

        return record

    def reply(self, request):
        line = self.script.popleft() if self.script and request.purpose == "step" else "text"
        match line:
            case "text":
                return f"Some text, number {next(self.numbers)}."
            case "passing error" | "final error":
                return ["half a", ModelError(line, retryable=line == "passing error")]
        task = f"task {next(self.numbers) % 3}"
        return [
            call("plain", '{"task": "x') if name == "broken" else call(name, task=task)
            for name in line
        ]

    def own_tools(self):
        def made(name, error=None, **options):
            async def body(ctx: Context, task: str):
                self.ledger.append((ctx.call_id, name))
                await self.interrupt(ctx, "tool", True)
                if error:
                    raise error
                return f"real {ctx.call_id}"

            return tool(body, name=name, **options)

        return [
            made("plain"),
            made("safe", idempotent=True),
            made("guarded", approval=True),
            made("outside", external=True),
            made("suspends", Suspend()),
            made("fails", ValueError()),
            made("respond", terminal=True, stream="task"),
        ]

    async def interrupt(self, ctx, position, after):
        if not self.interruption or self.interruption[1:] != (
            position,
            after or position == "tool",
        ):
            return False
        how, self.interruption = self.interruption[0], None
        if how == "stop":
            ctx.stop()
        elif await self.reader.sessions():
            if how == "cancel":
                await self.reader.cancel("s")
            else:
                await self.reader.steer(text := f"steer {next(self.numbers)}", **S)
                self.acknowledged.append(text)
        return how == "stop"

    async def wrap(self, position, ctx, value, next):
        if await self.interrupt(ctx, position, False):
            return None
        given = await next(value)
        await self.interrupt(ctx, position, True)
        return given

    async def on_agent(self, ctx, inputs, next):
        return await self.wrap("on_agent", ctx, inputs, next)

    async def on_reasoning(self, ctx, request, next):
        return await self.wrap("on_reasoning", ctx, request, next)

    async def on_model_call(self, ctx, request, next):
        return await self.wrap("on_model_call", ctx, request, next)

    async def on_acting(self, ctx, call, next):
        return await self.wrap("on_acting", ctx, call, next)

    async def after_acting(self, ctx, results):
        await self.interrupt(ctx, "after_acting", True)

    async def log(self, child=None):
        try:
            return await self.reader.events("s", child=child)
        except UnknownSession:
            return []

    async def queue(self, text):
        """As a sender does who finds a turn running, and then goes away."""
        async with self.reader._logs.reading(KEY) as log:
            command = Queue(log.log_id, [Message.user(text, id=text)], text)
        await send(self.reader._logs, KEY, command)
        self.acknowledged.append(text)

    async def unread(self):
        async with self.reader._logs.reading(KEY) as log:
            return log.log_id, log.state.unread

    async def withdraw(self, place):
        log_id, unread = await self.unread()
        id, text = [*unread.items()][place % len(unread)]
        await send(self.reader._logs, KEY, Withdraw(log_id, (id,)))
        if id not in (await self.unread())[1]:
            self.withdrawn.add(text)

    async def run(self, inputs, script=(), interruption=None, fault=None, **options):
        """One run. Returns its result, or None if it raised one of the errors that it may."""
        self.script, self.interruption, first = deque(script), interruption, self.appends

        def decide(batch):
            self.appends += 1
            return fault[1] if fault and self.appends - 1 == first + fault[0] else None

        self.process.fault = decide
        before, events, result = await self.log(), [], None
        try:
            async for event in self.agent.stream(*inputs, **S, **options):
                events.append(event)
            result = events[-1].result
        except (PendingCalls, InvalidAnswer):
            assert not [e for e in (await self.log())[len(before) :] if e.type == "answered"]
        except ModelError:
            assert events[-1].result.reason == "failed"
        except StoreError:
            assert self.process.dead
        last = before[-1].seq if before else 0
        told = [event for event in events if getattr(event, "seq", 0) > last]
        stored = (await self.log())[len(before) :]
        assert told == stored[: len(told)]
        if not self.process.dead and not (interruption and interruption[0] != "stop"):
            assert told == stored
        said = [e.text for e in told if e.type == "message" and e.role == "assistant"]
        said += [e.answer for e in told if e.type == "tool_result"]
        assert sorted(standing_text(events)) == sorted(filter(None, said))
        if self.process.dead:
            self.boot()
        return result

    async def check(self):
        for request in self.requests:
            check_paired(request.messages)
            assert self.withdrawn.isdisjoint(message.text for message in request.messages)
        self.requests.clear()
        runs = Counter(self.ledger)
        assert all(count <= (3 if name == "safe" else 1) for (_, name), count in runs.items())
        if log := await self.log():
            waiting = {wait.id for wait in await self.reader.pending("s")}
            assert waiting == {wait.id for wait in await self.agent.pending("s")}
            await self.check_results(log, waiting, {id for id, _ in runs})

    async def check_results(self, log, waiting, ran):
        calls = {event.id: event for event in log if event.type == "tool_call"}
        results = [event for event in log if event.type == "tool_result"]
        approved = {
            e.answer.id for e in log if e.type == "answered" and isinstance(e.answer, Approve)
        }
        assert len({result.id for result in results}) == len(results)
        assert all(id in approved for id in ran if id in calls and calls[id].name == "guarded")
        for result in results:
            assert result.id in calls and result.id not in waiting
            if result.status == "ok" and result.name != "child" and not result.withheld:
                provided = result.name in ("outside", "suspends")
                assert result.output == f"{'provided' if provided else 'real'} {result.id}"
                assert provided or result.id in ran
            if result.status in ("denied", "skipped", "cancelled"):
                assert result.output is None
                assert result.id not in ran or result.name == "suspends"
        for id in (id for id, event in calls.items() if event.name == "child"):
            inner = await self.log(id)
            if inner and id in {result.id for result in results}:
                last = [event for event in inner if event.type.startswith("turn_")][-1]
                assert last.type == "turn_finished" and last.result.reason != "suspended"
            await self.check_results(inner, waiting, ran)

    async def wind_up(self):
        """However it stands, the session can be brought to rest with nothing lost."""
        assert (await self.run(["the end"], if_pending="cancel")).reason == "completed"
        history = await self.reader.history("s")
        check_paired(history)
        said = Counter(message.text for message in history)
        assert all(said[text] == (text not in self.withdrawn) for text in self.acknowledged)
        await self.check()


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner, self.world = asyncio.Runner(), World()
        self.do = self.runner.run

    def exists(self):
        return bool(self.do(self.world.log()))

    def waits(self):
        return self.exists() and self.do(self.world.reader.pending("s"))

    @rule(
        how=circumstances,
        if_pending=st.sampled_from(["raise", "cancel", "queue"]),
        again=st.booleans(),
    )
    def send(self, how, if_pending, again):
        text = f"message {next(self.world.numbers)} " + "blah " * 40
        result = self.do(self.world.run([text], *how, key=text, if_pending=if_pending))
        if again:
            result = self.do(self.world.run([text], key=text, if_pending=if_pending))
        if result and result.turn:
            self.world.acknowledged.append(text)

    @precondition(waits)
    @rule(how=circumstances, verdicts=st.lists(st.booleans(), min_size=1, max_size=3))
    def answer(self, how, verdicts):
        def answer(wait, yes):
            if not yes:
                return Deny(wait.id)
            return (
                Approve(wait.id)
                if wait.kind == "approval"
                else Provide(wait.id, f"provided {wait.id}")
            )

        answers = list(map(answer, self.waits(), verdicts))
        self.world.answers += answers
        self.do(self.world.run(answers, *how))

    @precondition(lambda self: self.world.answers)
    @rule(how=circumstances, data=st.data())
    def repeat_an_answer(self, how, data):
        which = data.draw(st.integers(0, len(self.world.answers) - 1))
        self.do(self.world.run([self.world.answers[which]], *how))

    @precondition(exists)
    @rule(how=circumstances)
    def go_on(self, how):
        self.do(self.world.run([], *how))

    @precondition(exists)
    @rule()
    def cancel(self):
        self.do(self.world.reader.cancel("s"))
        assert not self.waits()

    @precondition(exists)
    @rule()
    def queue(self):
        self.do(self.world.queue(f"queued {next(self.world.numbers)}"))

    @precondition(lambda self: self.exists() and self.do(self.world.unread())[1])
    @rule(place=st.integers(0, 3))
    def withdraw(self, place):
        self.do(self.world.withdraw(place))

    @invariant()
    def the_session_is_whole_and_true(self):
        self.do(self.world.check())

    def teardown(self):
        with self.runner:
            self.do(self.world.wind_up())


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=150,
    stateful_step_count=12,
    phases=[Phase.generate],  # shrinking a failure takes minutes
)


@pytest.mark.parametrize("how", ["die_before", "die_after", "lose_reply"])
async def test_a_crash_at_every_append_of_a_turn_with_a_sub_agent_and_an_approval(how):
    script = [["plain", "safe", "child"], ["guarded", "plain"], "text", ["respond"]]
    for crash_at in itertools.count():
        world, result = World(), None
        world.script += script
        while result is None or result.reason == "suspended":
            waits = await world.reader.pending("s") if await world.log() else []
            inputs = [Approve(wait.id) for wait in waits] or ["Go"]
            result = await world.run(
                inputs, world.script, None, (crash_at - world.appends, how), key="k"
            )
            await world.check()
        assert result.reason in ("terminal_tool", "completed")
        reached = world.appends > crash_at
        await world.wind_up()
        if not reached:
            break
    assert crash_at > 15
