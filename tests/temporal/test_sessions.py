"""The client's verbs and the session's workflow, with a worker in this process."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from pydantic import BaseModel
from temporalio.client import WorkflowExecutionStatus, WorkflowUpdateFailedError
from temporalio.worker import Replayer

from tests.kit import results_of, statuses, texts
from tests.mcp.shops import until
from turnlog import (
    Agent,
    Approve,
    Context,
    Deny,
    InvalidAnswer,
    InvalidInput,
    Media,
    Message,
    ModelError,
    OutcomeUnknown,
    PendingCalls,
    Provide,
    Resolve,
    TurnlogError,
    UnknownSession,
    tool,
)
from turnlog.temporal import TemporalAgent, running_worker
from turnlog.temporal.workflow import SessionWorkflow
from turnlog.testing import ScriptedModel, call


@tool(approval=True)
def refund() -> str:
    return "refunded"


@tool(external=True)
def pick() -> str: ...


def echo(request):
    last = request.messages[-1]
    return last.results[0].status if last.results else last.text


@pytest.fixture
def working(client, name):
    @asynccontextmanager
    async def working(*script, tools=(refund, pick), grace_seconds=30, **options):
        agent = Agent(ScriptedModel(*script, then=echo), name=name, tools=tools, **options)
        async with running_worker(agent, client, grace_seconds=grace_seconds):
            yield agent

    return working


@pytest.fixture
def workflow(client, remote):
    return client.get_workflow_handle(remote.workflow_id("s"))


async def said(agent, role="user"):
    return [each.text for each in await agent.history("s") if each.role == role and each.text]


async def test_a_wait_is_answered_and_an_idle_session_has_no_workflow(working, remote, workflow):
    async with working([call("refund"), call("pick")]) as agent:
        picture = Media("image/png", b"\x89\x00")
        first = await remote.run(Message.user("go", picture), session="s")
        assert first.pending == await agent.pending("s")
        await workflow.result()
        answers = [Approve(first.pending[0].id), Provide(first.pending[1].id, {"z": 1, "a": "日"})]
        done = await remote.run(*answers, session="s")
        assert (done.reason, done.text, done.session) == ("completed", "ok", "s")
        assert await remote.run(*answers, session="s") == done
        history = await agent.history("s")
    assert history[0].content[1] == picture
    assert list(history[2].results[1].output.items()) == [("z", 1), ("a", "日")]


async def test_any_text_names_a_session_and_none_is_mistaken_for_another(working, remote):
    places = [("a", "b/c"), ("a/b", "c"), ("", ""), ("用户\0😀", "会" * 4000)]
    async with working():
        for user, session in places:
            result = await remote.run("hi", session=session, user=user)
            assert (result.turn, result.session) == (1, session)


async def test_refusals_keep_their_types_and_the_session_goes_on(working, remote):
    async with working(call("refund")):
        with pytest.raises(UnknownSession):
            await remote.run(session="s")
        (wait,) = (await remote.run("go", session="s")).pending
        with pytest.raises(PendingCalls) as raised:
            await remote.run("hello?", session="s")
        assert raised.value.pending == [wait]
        with pytest.raises(InvalidAnswer):
            await remote.run(Approve("call_0"), session="s")
        assert (await remote.run(Deny(wait.id), session="s")).text == "denied"


@pytest.mark.parametrize(
    ("message", "options"),
    [("x" * 2_000_000, {}), (3, {}), ("hi", {"user": None}), ("hi", {"if_pending": "wait"})],
    ids=["huge", "number", "user", "if_pending"],
)
async def test_bad_input_is_refused_before_it_is_sent(remote, message, options):
    with pytest.raises(InvalidInput):
        await remote.send(message, session="s", **options)


async def test_a_sent_message_queues_behind_a_wait_and_a_key_is_one_turn(working, remote):
    async with working(call("refund")) as agent:
        (wait,) = (await remote.run("go", session="s")).pending
        for _ in range(2):
            await remote.send("and this", session="s", key="k")
        await remote.run(Approve(wait.id), session="s")
        assert await said(agent) == ["go", "and this"]


async def test_output_comes_as_json_and_one_that_is_too_large_stays_in_the_log(working, remote):
    class Note(BaseModel):
        text: str

    @tool(terminal=True)
    def write(size: int) -> Note:
        return Note(text="x" * size)

    async with working(
        call("write", size=2), call("write", size=3_000_000), tools=[write]
    ) as agent:
        assert (await remote.run("a", session="s")).output == {"text": "xx"}
        with pytest.raises(TurnlogError, match="too large"):
            await remote.run("b", session="s")
        assert len((await agent.latest_turn("s")).result.output["text"]) == 3_000_000


async def test_a_timer_settles_an_expired_wait_though_the_model_is_down(working, remote, workflow):
    async with working(call("refund"), *[ModelError("down")] * 3, expires_in=1) as agent:
        assert (await remote.run("go", session="s")).reason == "suspended"
        await workflow.result()
        assert await said(agent, "assistant") == ["expired"]
    await Replayer(workflows=[SessionWorkflow]).replay_workflow(await workflow.fetch_history())


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("verb", ["send", "run"])
async def test_answers_that_were_sent_in_time_count_though_no_worker_ran(
    working, remote, workflow, verb, in_child, monkeypatch
):
    both = [call("refund"), call("refund")]
    tools = [refund, Agent(ScriptedModel(both, then=echo), name="child", tools=[refund])]
    async with working(
        call("child", task="Go") if in_child else both, tools=tools, expires_in=3600
    ):
        waits = (await remote.run("go", session="s")).pending
    answer = getattr(remote, verb)
    sent = [asyncio.create_task(answer(Approve(wait.id), session="s")) for wait in waits]
    await asyncio.sleep(0)  # in which they are stamped
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 7200)
    async with working(tools=tools) as agent:
        await asyncio.gather(*sent)
        await workflow.result()
        where = {"child": (await results_of(agent))[0].id} if in_child else {}
        assert await statuses(agent, **where) == [("refund", "ok")] * 2


async def test_a_timer_does_not_continue_what_has_happened_elsewhere(working, remote, workflow):
    async with working(call("refund"), expires_in=2) as agent:
        await remote.run("go", session="s")
        await agent.cancel("s")
        await agent.append(Message.user("this is for the operator"), session="s")
        await workflow.result()
        assert "this is for the operator" not in await said(agent, "assistant")


async def test_a_failing_model_is_tried_a_bounded_number_of_times(working, client, name):
    remote = TemporalAgent(client, name, attempts=2)
    down = ModelError("down", "rate", status=429)
    async with working() as agent:
        agent.model.retry = agent.model.retry.replace(attempts=1)
        agent.model.script += [down, "up", down, down, ModelError("no key", "auth")]
        assert (await remote.run("a", session="s")).text == "up"
        with pytest.raises(ModelError) as raised:
            await remote.run("b", session="s")
        assert (raised.value.kind, raised.value.status, raised.value.session) == ("rate", 429, "s")
        with pytest.raises(ModelError, match="no key"):
            await remote.run("c", session="s")
        assert await said(agent) == ["a", "b", "c"]


async def test_a_sent_message_outlasts_the_attempts_until_it_is_stored(
    working, client, name, workflow
):
    outage = [ConnectionError("the database is down")] * 2

    def deps(user, session):
        if outage:
            raise outage.pop()

    remote = TemporalAgent(client, name, attempts=1)
    async with working("stored", deps=deps) as agent:
        with pytest.raises(TurnlogError, match="ConnectionError"):
            await remote.run("someone hears that this failed", session="s")
        await remote.send("nobody would", session="s")
        await workflow.result()
        assert await said(agent) == ["nobody would"]


async def test_a_busy_session_is_waited_for_beyond_the_attempts(working, client, name, caplog):
    release = asyncio.Event()

    async def slow(request):
        await release.wait()
        return "at last"

    async with working(slow, busy_seconds=0.05) as agent:
        await agent.start("outside", session="s")
        turn = asyncio.create_task(TemporalAgent(client, name, attempts=1).run("hi", session="s"))
        await until(lambda: "SessionBusy" in caplog.text)
        release.set()
        assert (await turn).text == "hi"


@pytest.mark.parametrize("how", ["client", "temporal"])
async def test_a_cancel_ends_the_turn_and_drops_what_waited_behind_it(
    working, remote, workflow, how
):
    began = asyncio.Event()

    async def hang() -> None:
        began.set()
        await asyncio.Event().wait()

    async with working(call("hang"), tools=[hang]) as agent:
        turn = asyncio.create_task(remote.run("go", session="s"))
        await began.wait()
        await remote.send("before", session="s")
        await (remote.cancel("s") if how == "client" else workflow.cancel())
        assert (await turn).reason == "cancelled"
        assert (await remote.run("after", session="s")).reason == "completed"
        assert await said(agent) == ["go", "after"]


@pytest.mark.parametrize("how", ["client", "temporal"])
async def test_a_cancel_settles_a_wait_and_ends_its_timer(working, remote, workflow, how):
    async with working(call("refund"), expires_in=3600) as agent:
        await remote.run("go", session="s")
        await (remote.cancel("s") if how == "client" else workflow.cancel())
        await workflow.result()
        assert (await agent.latest_turn("s")).result.reason == "cancelled"


async def test_a_lost_heartbeat_neither_cancels_nor_repeats_a_tool(working, client, name):
    release, runs = asyncio.Event(), []

    async def block() -> None:
        runs.append("block")
        time.sleep(2.5)  # on the worker's loop, which sends the heartbeats
        await release.wait()

    remote = TemporalAgent(client, name, heartbeat_seconds=1)
    handle = client.get_workflow_handle(remote.workflow_id("s"))
    async with working(call("block"), tools=[block]), asyncio.timeout(60):
        turn = asyncio.create_task(remote.run("go", session="s"))
        await until(lambda: runs)
        while (await handle.describe()).raw_description.pending_activities[0].attempt < 2:
            await asyncio.sleep(0.02)
        release.set()
        assert ((await turn).text, runs) == ("ok", ["block"])


async def test_a_message_that_is_too_large_can_go_through_the_store(working, remote):
    async with working("read it") as agent:
        await agent.append(Message.user("x" * 2_000_000), session="s")
        assert (await remote.run(session="s")).text == "read it"


async def test_a_turn_that_ends_within_the_grace_period_is_not_cut_off(working, remote):
    began, release = asyncio.Event(), asyncio.Event()

    async def slow() -> None:
        began.set()
        await release.wait()

    async with working(call("slow"), tools=[slow]) as agent:
        await remote.send("go", session="s")
        await began.wait()
        asyncio.get_running_loop().call_later(0.3, release.set)
    async with agent:
        assert await said(agent, "assistant") == ["ok"]


async def test_a_busy_session_continues_as_new_and_keeps_its_order(working, remote, client):
    sent, asked = [f"sent {n}" for n in range(15)], [f"asked {n}" for n in range(15)]
    for text in sent:
        await remote.send(text, session="s")
    first = await client.get_workflow_handle(remote.workflow_id("s")).describe()
    handle = client.get_workflow_handle(first.id, run_id=first.run_id)
    async with working() as agent:
        async with asyncio.timeout(60):
            while (status := (await handle.describe()).status) == WorkflowExecutionStatus.RUNNING:
                await asyncio.sleep(0.02)
        assert status == WorkflowExecutionStatus.CONTINUED_AS_NEW
        results = await asyncio.gather(*(remote.run(text, session="s") for text in asked))
        assert [result.text for result in results] == asked
        texts = await said(agent)
    assert texts[:15] == sent and sorted(texts[15:]) == sorted(asked)


async def test_a_deadline_is_carried_into_the_next_run(working, remote, workflow):
    async with working(call("refund"), expires_in=3600), asyncio.timeout(60):
        await remote.run("go", session="s")
        first = (await workflow.describe()).run_id
        while (await workflow.describe()).run_id == first:
            await remote.run(session="s")
        async for event in workflow.fetch_history_events(wait_new_event=True):
            if event.HasField("timer_started_event_attributes"):
                break
        assert event.timer_started_event_attributes.start_to_fire_timeout.seconds > 3000
        (start, *_) = (await workflow.fetch_history()).events
        assert start.workflow_execution_started_event_attributes.continued_execution_run_id == first


async def test_what_is_not_an_order_does_not_block_the_session(working, remote, workflow):
    async with working(call("refund"), expires_in=3600):
        (wait,) = (await remote.run("go", session="s")).pending
        await workflow.signal("send", "approve it")
        with pytest.raises(WorkflowUpdateFailedError):
            await workflow.execute_update("ask", {"verb": "approve"})
        assert (await remote.run(Approve(wait.id), session="s")).text == "ok"


# Conversations that last


async def heard(agent):
    return [text.splitlines()[-1] for text in await said(agent, "assistant")]


async def test_a_cancel_does_not_wait_for_the_next_heartbeat(working, client, name, shop):
    remote = TemporalAgent(client, name, heartbeat_seconds=3600)
    async with working(call("slow"), tools=[shop.slow]):
        turn = asyncio.create_task(remote.run("go", session="s"))
        await shop.gate.reached.wait()
        await remote.cancel("s")
        assert (await asyncio.wait_for(turn, 20)).reason == "cancelled"  # the SDK's are 60 s apart


async def test_timers_fire_once_and_notices_are_answered(working, remote, workflow):
    async def remind(ctx: Context) -> None:
        await ctx.schedule("from the tool", after=0)

    async with working(call("remind"), tools=[remind]) as agent:
        with pytest.raises(UnknownSession):
            await remote.notify("news", session="s")
        await remote.run("go", session="s", labels={"tenant": "acme"})
        await workflow.result()
        await remote.schedule("never", after=3600, key="k", session="s")
        assert (await remote.notify("news", session="s", key="n")).text.endswith("news")
        assert await remote.notify("news", session="s", key="n") is None
        await remote.schedule("from the client", after=1, session="s")
        assert [await remote.unschedule("k", session="s") for _ in range(2)] == [True, False]
        await workflow.result()
        assert await heard(agent) == ["ok", "from the tool", "news", "from the client"]
        assert len(await agent.sessions(labels={"tenant": "acme"})) == 1
    await Replayer(workflows=[SessionWorkflow]).replay_workflow(await workflow.fetch_history())


async def test_a_cancel_leaves_the_timers_that_waited_behind_the_turn(
    working, remote, workflow, shop
):
    async with working(call("slow"), tools=[shop.slow]) as agent:
        await remote.send("go", session="s")
        await shop.gate.reached.wait()
        setting = asyncio.create_task(remote.schedule("later", after=3600, key="k", session="s"))
        async for event in workflow.fetch_history_events(wait_new_event=True):
            if event.HasField("workflow_execution_update_accepted_event_attributes"):
                break
        await remote.cancel("s")
        assert [await setting] == [timer.key for timer in await agent.timers("s")]


async def test_a_reminder_is_given_once(working, remote, workflow):
    async with working(call("refund"), tools=[refund.replace(remind_after=1)]) as agent:
        await remote.run("go", session="s")
        await workflow.result()
        assert [event.type for event in await agent.events("s")].count("reminder") == 1


async def test_a_burst_gets_one_reply(working, remote, workflow, shop):
    async with working(shop.gate.line("first")) as agent:
        await remote.send("a", session="s", if_running="queue")
        await shop.gate.reached.wait()
        for text in "bcb":
            await remote.send(text, session="s", key=text, if_running="queue")
        shop.gate.opened.set()
        await workflow.result()
        assert await texts(agent) == ["a", "first", "b", "c", "c"]


async def test_a_background_call_is_looked_at_only_once_a_heartbeat(working, client, name, shop):
    remote = TemporalAgent(client, name, heartbeat_seconds=3600)
    workflow = client.get_workflow_handle(remote.workflow_id("s"))
    tools = [tool(shop.slow, background=True, approval=True)]
    async with working(call("slow"), tools=tools) as agent:
        await remote.run("go", session="s")
        [wait] = await agent.pending("s")
        assert (await remote.run(Approve(wait.id), session="s")).reason == "accepted"
        assert (await remote.run("well?", session="s")).text == "well?"
        events = (await workflow.fetch_history()).events
        timers = [e.timer_started_event_attributes.start_to_fire_timeout.seconds for e in events]
        assert min(filter(None, timers)) > 3000
        shop.gate.opened.set()
    assert await heard(agent) == ["deferred", "well?", "finally"]


@pytest.mark.parametrize(("failures", "reason"), [(1, "completed"), (9, "failed")])
async def test_the_turn_that_answers_a_background_result_is_tried_again(
    working, client, name, workflow, shop, failures, reason
):
    remote = TemporalAgent(client, name, heartbeat_seconds=2, attempts=2)
    script = call("slow"), "Soon.", *[ModelError("down")] * failures
    async with working(*script, tools=[tool(shop.slow, background=True)]) as agent:
        agent.model.retry = agent.model.retry.replace(attempts=1)
        await remote.run("go", session="s")
        shop.gate.opened.set()
        await workflow.result()
        assert (await agent.latest_turn("s")).result.reason == reason
        assert len(agent.model.requests) == 4


async def test_a_cancel_ends_background_calls_if_it_is_told_to(working, remote, workflow, shop):
    async with working(call("slow"), tools=[tool(shop.slow, background=True)]) as agent:
        await remote.run("go", session="s")
        await remote.cancel("s", background=True)
        await workflow.result()
        assert await statuses(agent) == [("slow", "unknown")]


async def test_a_hand_off_a_question_and_a_resolution(working, remote):
    @tool(resumable=True)
    async def charge(ctx: Context) -> None:
        raise OutcomeUnknown(f"no reply about {await ctx.input('How much?', int)}")

    billing = Agent(ScriptedModel(call("charge"), then=echo), name="billing", tools=[charge])
    async with working(call("transfer_to_billing"), handoffs=[billing]) as agent:
        [question] = (await remote.run("go", session="s")).pending
        result = await remote.run(Provide(question.id, 5), session="s")
        assert (result.agent, result.text) == ("billing", "unknown")
        [unknown] = await agent.unresolved()
        assert (await remote.run(Resolve(unknown.id, "paid"), session="s")).reason == "accepted"
        assert await agent.unresolved() == []


async def test_a_notice_that_came_during_a_takeover_is_answered_after_the_handback(
    working, remote, workflow
):
    async with working("Hello") as agent:
        await remote.run("Hi", session="s")
        await agent.takeover("s", by="ana")
        assert await remote.notify("The gate has changed", session="s") is None
        await agent.handback("s")
        await workflow.result()
        assert (await agent.latest_turn("s")).number == 2
