"""The state machine for what outlasts a turn: two workers race and crash on one session."""

import asyncio
import itertools
import logging
import random
import re
from collections import Counter, deque
from contextlib import suppress

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import turnlog
from tests.kit import S
from tests.runtime.simulation import NEVER_SECONDS, Simulation, Worker
from turnlog import Agent, Approve, Context, Deny, Gate, Key, Provide, Resolve, Sessions, tool
from turnlog.harness import Compaction
from turnlog.log.logs import read_all
from turnlog.session.fold import fold
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel, call, check_paired

KEY = Key("default", "s")
BODIES = ["plain", "safe", "guarded", "asks", "pays", "reminds"]
TOOLS = [*BODIES, "child", *(f"{name}_later" for name in [*BODIES, "child"]), "hand_off"]
FAULTS = ["fail", "lose_reply", "die_before", "die_after", "freeze"]
REFUSALS = (
    turnlog.StoreError, turnlog.SessionBusy, turnlog.PendingCalls, turnlog.InvalidAnswer,
    turnlog.TakenOver,
)  # fmt: skip


class World(logging.Handler):
    """The store, the workers, and what has really happened outside them.

    Attributes:
        effects: How often each call's body, or each of its steps, has run.
        promised: The texts of messages, notices and timers that a caller was told are stored.
    """

    def __init__(self, seed):
        super().__init__(logging.WARNING)
        self.shared, self.dice, self.numbers = MemoryStore(), random.Random(seed), itertools.count()
        self.reader, self.script, self.seen = Sessions(self.shared), deque(), set()
        self.effects, self.promised, self.dropped = Counter(), [], set()
        self.errors, self.tasks = [], []
        self.agents = [self.boot(), self.boot()]

    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        if error and not isinstance(error, turnlog.StoreError | turnlog.SessionBusy):
            self.errors.append(error)

    # The agent

    def boot(self):
        worker = Worker(self.shared, self.dice)

        def agent(name, tools, **options):
            async def reply(request):
                await worker.pass_time(1)
                return self.reply(request)

            return Agent(ScriptedModel(then=reply), name=name, tools=tools, **options)

        own = self.tools(worker)
        child = agent("child", [*own, agent("child", own, store="memory://")], store="memory://")
        own += [child.as_tool()]
        own += [each.replace(name=f"{each.name}_later", background=True) for each in own]
        return agent(
            "desk", own, handoffs=[agent("expert", own, store="memory://")], store=worker,
            middleware=[Compaction(max_tokens=900)], lease_seconds=NEVER_SECONDS,
        )  # fmt: skip

    def reply(self, request):
        text = " ".join(message.text for message in request.messages)
        self.seen |= {*re.findall(r"\w+", text), *re.findall(r'task\d+"}\) has ended', text)}
        offered = [each.name for each in request.tools]
        names = self.script.popleft() if self.script and offered else []
        transfer = next((name for name in offered if name.startswith("transfer")), "plain")
        names = [transfer if name == "hand_off" else name for name in names]
        names = [name if name in offered else name.removesuffix("_later") for name in names]
        return [call(name, task=f"task{next(self.numbers)}") for name in names] or "Some text."

    def tools(self, worker):
        async def effect(ctx, name="body"):
            await worker.pass_time(1)
            self.effects[ctx.call_id, name] += 1
            with suppress(turnlog.StoreError):
                await worker.pass_time(2)
            return f"real {ctx.call_id}"

        async def plain(ctx: Context, task: str):
            return await effect(ctx)

        async def asks(ctx: Context, task: str):
            async def first():
                await ctx.schedule(f"timer_{ctx.call_id}", after=self.dice.choice([0, 20]))
                await effect(ctx, "first")

            await ctx.step("first", first)
            await ctx.input("Sure?", expires_in=200, remind_after=10)
            return await ctx.step("second", effect, ctx)

        async def pays(ctx: Context, task: str):
            await effect(ctx)
            raise turnlog.OutcomeUnknown

        async def reconcile(ctx, args):
            if self.dice.random() < 0.4:
                raise turnlog.StoreError("The bank is away.")
            if not self.effects[ctx.call_id, "body"]:
                raise turnlog.NotDone
            return f"real {ctx.call_id}"

        async def reminds(ctx: Context, task: str):
            await ctx.schedule(f"timer_{ctx.call_id}", after=self.dice.choice([0, 20]))
            return await effect(ctx)

        return [
            tool(plain),
            tool(plain, name="safe", idempotent=True),
            tool(plain, name="guarded", approval=[Gate("user"), Gate("boss", expires_in=100)]),
            tool(asks, resumable=True),
            tool(pays, reconcile=reconcile),
            tool(reminds, idempotent=True),
        ]

    # What callers do

    def agent(self, which):
        if self.agents[which].store.dead:
            self.tasks.append(asyncio.create_task(self.agents[which].aclose(timeout=0)))
            self.agents[which] = self.boot()
        return self.agents[which]

    async def begin(self, action, which, seconds, *arguments):
        """Set a caller to work, and let so much time pass."""

        async def act():
            agent = self.agent(which)
            try:
                await action(agent, *arguments)
            except REFUSALS:
                pass
            except asyncio.CancelledError:
                if not agent.store.dead:
                    raise

        self.tasks.append(asyncio.create_task(act()))
        await asyncio.sleep(seconds)

    async def send(self, agent, script, options):
        self.script += script
        text = f"message{next(self.numbers)}"
        await agent.start(text, key=text, **options, **S)
        self.promised.append(text)

    async def notify(self, agent):
        text = f"notice{next(self.numbers)}"
        for _ in range(2):
            await Sessions.notify(agent, text, key=text, **S)
            self.promised.append(text)

    async def schedule(self, agent, after, is_dropped):
        text = f"timer_{next(self.numbers)}"
        await agent.schedule(text, after=after, key=text, **S)
        if is_dropped:
            await agent.unschedule(text, **S)
            self.dropped |= {text} if after > 100 else set()
        else:
            self.promised.append(text)

    async def answer(self, agent, yes=True):
        for wait in (await self.reader.pending("s"))[:1]:
            consent = Approve(wait.id) if wait.kind == "approval" else Provide(wait.id, "yes")
            await agent.run(consent if yes else Deny(wait.id), by="operator", **S)

    async def resolve(self, agent):
        for unknown in (await self.reader.unresolved(**S))[:1]:
            await agent.run(Resolve(unknown.id, "by hand"), by="operator", **S)

    async def rewind(self, agent):
        with suppress(turnlog.InvalidInput):  # that turn has been taken back already
            await agent.rewind("s", turn=(await agent.latest_turn("s")).number)

    async def fork(self, agent):
        copy = await self.reader.fork("s")
        [info] = [info for info in await self.reader.sessions() if info.session == copy]
        assert (info.status, info.due, await self.reader.timers(copy)) == ("idle", None, [])
        check_paired(await self.reader.history(copy))
        await self.reader.delete(copy)

    # What must hold

    async def log(self, child=None):
        """The events of the session, and then those of its sub-agents."""
        events = []
        with suppress(turnlog.UnknownSession):
            events = await self.reader.events("s", child=child)
        for id in [e.id for e in events if e.type == "tool_call" and e.name.startswith("child")]:
            events += await self.log(id)
        return events

    async def check(self):
        for task in [task for task in self.tasks if task.done()]:
            task.result()
        if self.errors:
            raise self.errors[0]
        log, entries = await self.log(), await read_all(self.shared, KEY)
        names = {e.id: e.name.removesuffix("_later") for e in log if e.type == "tool_call"}
        for (id, _), count in self.effects.items():
            assert count <= 1 or names[id] in ("safe", "reminds")
        answered = {event.answer.id for event in log if event.type == "answered"}
        assert not answered & {wait.id for wait in fold(entries).pending}
        approved = Counter(e.answer.by for e in log if e.type == "answered")
        ran = {id for (id, _), count in self.effects.items() if count}
        assert 2 * sum(names[id] == "guarded" for id in ran) <= approved["operator"]
        results = [event for event in log if event.type == "tool_result"]
        assert len({result.id for result in results}) == len(results)
        assert not [result for result in results if "failed with" in str(result.output)]
        for result in (result for result in results if names[result.id] in BODIES):
            if result.status == "ok":
                assert (result.output, result.id in ran) == (f"real {result.id}", True)
            elif result.status not in ("unknown", "error") and not result.partial:
                assert result.id not in ran
        said = Counter(e.text for e in log if e.type == "message" and e.role != "assistant")
        assert all(n == 1 for text, n in said.items() if not text.startswith("task")), said
        for cache in (agent._logs.cache for agent in self.agents):
            if warm := cache.take(KEY):
                assert warm.state == fold(entries[: warm.state.version])
                cache.put(KEY, warm)

    async def sweep_to_rest(self):
        """Sweeps alone, from a new worker, must do all that is owed and then find nothing."""
        for _ in range(12):
            await asyncio.sleep(250)
            await self.boot().recover()
            if [info.due for info in await self.reader.sessions()] == [None]:
                return
        pytest.fail("The sweep does not come to rest.")

    async def wind_up(self):
        self.script.clear()
        for agent in self.agents:
            agent.store.faults.clear()
        await asyncio.sleep(100)
        if (await self.reader.latest_turn("s")).operator:
            await self.reader.handback("s")
        await self.sweep_to_rest()
        queued = {e.message.text for e in await self.log() if e.type == "queued"}
        said = {e.text for e in await self.log() if e.type == "message"}
        assert said >= queued | set(self.promised) and not said & self.dropped
        while await self.reader.pending("s"):
            await self.answer(self.boot())
            await self.sweep_to_rest()
        assert all(task.done() for task in self.tasks)
        await self.check()
        await self.check_that_all_has_ended()
        self.check_that_all_was_answered(await self.reader.events("s"))

    async def check_that_all_has_ended(self):
        log = await self.log()
        results = {event.id: event for event in log if event.type == "tool_result"}
        assert results.keys() == {event.id for event in log if event.type == "tool_call"}
        said = {event.text for event in log if event.type == "message"}
        for id, result in results.items():
            if result.status == "ok" and result.name.startswith(("reminds", "asks")):
                assert f"timer_{id}" in said
        unknown = {id for id, r in results.items() if r.status == "unknown" and r.name[0] != "c"}
        unknown -= {event.id for event in log if event.type == "resolved"}
        assert {each.id for each in await self.reader.unresolved()} == unknown
        assert await self.reader.timers("s") == []

    def check_that_all_was_answered(self, log):
        """A turn ends after each notice and result. If it ends well, the model has seen that."""
        deferred, owed = {event.id for event in log if event.type == "deferred"}, set()
        tasks = {event.id: event.args["task"] for event in log if event.type == "tool_call"}
        is_taken_over = False
        for event in log:
            if event.type in ("taken_over", "handed_back"):
                is_taken_over = event.type == "taken_over"
            elif event.type == "message" and event.role != "assistant":
                owed |= set() if is_taken_over and event.role == "user" else {event.text}
            elif event.type == "tool_result" and event.id in deferred:
                was_cancelled = "cancelled" in (event.reason or "")
                owed |= set() if was_cancelled else {f'{tasks[event.id]}"}}) has ended'}
            elif event.type == "rewound":
                owed.clear()
            elif event.type == "turn_finished" and event.result.reason != "suspended":
                assert event.result.reason != "completed" or owed <= self.seen
                owed.clear()
        assert not owed


callers = st.tuples(st.integers(0, 1), st.sampled_from([0, 0.05, 0.3, 1, 2, 4, 15]))
scripts = st.lists(st.lists(st.sampled_from(TOOLS), min_size=1, max_size=3), min_size=1, max_size=3)
faults = st.none() | st.tuples(st.integers(0, 8), st.sampled_from(FAULTS))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.simulation, self.world = Simulation(), World(seed=0)
        logging.getLogger("turnlog").addHandler(self.world)
        self.simulation.run(self.world.agents[0].run("Hello", **S))

    def act(self, action, caller, fault, *arguments):
        if fault:
            self.world.agents[caller[0]].store.faults = [None] * fault[0] + [fault[1]]
        self.simulation.run(self.world.begin(action, *caller, *arguments))

    @rule(
        caller=callers,
        fault=faults,
        script=scripts,
        if_pending=st.sampled_from(["raise", "cancel", "queue"]),
        if_running=st.sampled_from(["wait", "queue"]),
    )
    def send(self, caller, fault, script, **options):
        self.act(self.world.send, caller, fault, script, options)

    @rule(caller=callers, fault=faults, script=scripts)
    def notify(self, caller, fault, script):
        self.world.script += script
        self.act(self.world.notify, caller, fault)

    @rule(caller=callers, fault=faults, yes=st.sampled_from([True, True, True, False]))
    def answer(self, caller, fault, yes):
        self.act(self.world.answer, caller, fault, yes)

    @rule(caller=callers, fault=faults, after=st.sampled_from([0, 5, 900]), drop=st.booleans())
    def schedule(self, caller, fault, after, drop):
        self.act(self.world.schedule, caller, fault, after, drop)

    @rule(caller=callers, fault=faults)
    def sweep(self, caller, fault):
        self.act(lambda agent: agent.recover(), caller, fault)

    @rule(caller=callers, fault=faults, background=st.booleans())
    def cancel(self, caller, fault, background):
        self.act(lambda agent: agent.cancel("s", background=background), caller, fault)

    @rule(caller=callers, fault=faults, verb=st.sampled_from(["resolve", "rewind", "fork"]))
    def manage(self, caller, fault, verb):
        self.act(getattr(self.world, verb), caller, fault)

    @rule(caller=callers, fault=faults, verb=st.sampled_from(["takeover", "handback", "handback"]))
    def step_in(self, caller, fault, verb):
        self.act(lambda agent: getattr(agent, verb)("s"), caller, fault)

    @rule(caller=callers, how=st.sampled_from(["die", "freeze"]))
    def strike(self, caller, how):
        self.act(lambda agent: getattr(agent.store, how)(), caller, None)

    @invariant()
    def the_session_is_whole_and_true(self):
        self.simulation.run(self.world.check())

    def teardown(self):
        try:
            self.simulation.run(self.world.wind_up())
        finally:
            logging.getLogger("turnlog").removeHandler(self.world)
            self.simulation.end()


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=80,
    stateful_step_count=25,
    phases=[Phase.generate],  # shrinking a failure takes minutes
)


@pytest.mark.parametrize("fault", FAULTS[1:])
@pytest.mark.parametrize(
    "script",
    [[["asks_later", "hand_off"]], [["guarded_later", "pays"]], [["child_later"], [], ["asks"]]],
    ids=lambda script: script[0][0],
)
def test_a_fault_at_every_append_of_a_background_call(script, fault):
    for at in itertools.count():
        machine = Machine()
        worker = machine.world.agents[0].store
        machine.send((0, 15), (at, fault), script)
        for _ in range(2):
            machine.answer((0, 15), None, True)
            machine.sweep((1, 15), None)
        is_past_the_last = bool(worker.faults)
        machine.teardown()
        if is_past_the_last:
            break
    assert at > 6
