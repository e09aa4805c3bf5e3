"""A2A: a cancelled task never runs, a repeat takes effect once, and no question is lost."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from a2a.utils import errors

from tests import kit
from tests.kit import agent_of, results_of, statuses, until
from tests.server.live import Frames, by_header, served
from tests.server.test_a2a import AT, ON, REFUNDS, answering, connect, peer_of, reply, state
from turnlog import Approve, Context, Gate, Message, tool
from turnlog.observe.notices import Notices
from turnlog.server import Policy, create_app
from turnlog.testing import call, replay

__all__ = ["connect", "peer_of"]

SOON = {"returnImmediately": True}


@tool(resumable=True)
async def book(ctx: Context) -> str:
    return await ctx.input("Which seat?")


def heard(agent):
    return [each.text for each in agent.model.requests[-1].messages if each.role == "user"]


def told(task):
    return " ".join(part.get("text", "") for part in task["status"]["message"]["parts"])


@pytest.fixture
def replica(shop, connect, tmp_path):
    @asynccontextmanager
    async def replica(*script):
        agent = agent_of(*script, tools=shop.tools, store=f"sqlite:///{tmp_path}/s.db")
        app = create_app(agent, authenticate=by_header, policy=REFUNDS, recover_every=None, **ON)
        async with served(app) as client:
            try:
                yield agent, await connect(client, streaming=False)
            finally:
                shop.gate.opened.set()

    return replica


@pytest.fixture
async def busy(serve, connect, shop):
    """Serves a script whose first turn is held in a tool."""

    async def busy(*script):
        agent, client = await serve(call("slow"), *script, policy=REFUNDS, app=ON)
        peer = await connect(client, streaming=False)
        running = await peer.send("One", contextId="s", configuration=SOON)
        await shop.gate.reached.wait()
        return agent, client, peer, running

    return busy


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_submitted_task_is_cancelled_from_any_replica_and_never_runs(
    replica, shop, elsewhere
):
    async with AsyncExitStack() as stack:
        agent, here = await stack.enter_async_context(replica(call("slow"), "First."))
        _, there = await stack.enter_async_context(replica())
        running = await here.send("One", contextId="s", configuration=SOON)
        await shop.gate.reached.wait()
        queued = await here.send("Two", contextId="s", messageId="2", configuration=SOON)
        cancelled = await (there if elsewhere else here).cancel(queued)
        assert (cancelled["id"], state(cancelled)) == (queued["id"], "CANCELED")
        assert state(await there.get(running)) == "WORKING"
        shop.gate.opened.set()
        await until(agent, "turn_finished", **AT)
    async with replica(*["Fine."] * 8) as (agent, peer):
        for _ in range(8):
            await peer.send("More", contextId="s")
        assert heard(agent) == ["One", *["More"] * 8]
        assert "Two" not in [each.text for each in await agent.history(**AT)]
        again = await peer.send("Two", contextId="s", messageId="2")
        assert await peer.get(queued) == cancelled and again == cancelled | {"artifacts": []}
        listed = await peer.list(status="TASK_STATE_CANCELED")
        assert [task["id"] for task in listed["tasks"]] == [queued["id"]]
        with pytest.raises(errors.TaskNotCancelableError):
            await peer.cancel(queued)


@pytest.mark.parametrize("which", [0, 1])
async def test_a_cancel_ends_its_senders_wait_and_leaves_other_queued_tasks(
    busy, peer_of, shop, which
):
    agent, client, peer, _ = await busy("First.", "Second.")
    sendings, tasks = [], []
    for text in "AB":
        head, sender = await agent.head(**AT), await peer_of(client)
        sendings.append(asyncio.create_task(sender.send(text, contextId="s", messageId=text)))
        await until(agent, "queued", **AT, after=head)
        tasks.append(await peer.send(text, contextId="s", messageId=text, configuration=SOON))
    await peer.cancel(tasks[which])
    assert state(await sendings[which]) == "CANCELED"
    shop.gate.opened.set()
    done = await sendings[1 - which]
    assert (done["id"], reply(done)) == (tasks[1 - which]["id"], "Second.")
    assert heard(agent) == ["One", "BA"[which]]


async def test_a_run_whose_message_is_withdrawn_ends_as_cancelled(busy, shop):
    agent, _, peer, _ = await busy("First.")
    run = asyncio.create_task(agent.run("Two", **AT, key="2", if_running="queue"))
    await until(agent, "queued", **AT)
    await peer.cancel((await peer.list())["tasks"][0])
    shop.gate.opened.set()
    assert (await run).reason == (await agent.run("Two", **AT, key="2")).reason == "cancelled"
    assert heard(agent) == ["One"]


async def test_a_queued_task_that_joined_a_wait_is_cancelled_alone(busy, shop):
    agent, _, peer, running = await busy(call("refund", cents=5), "Paid.")
    sending = asyncio.create_task(peer.send("Two", contextId="s"))
    await until(agent, "queued", **AT)
    shop.gate.opened.set()
    joined = await sending
    assert state(await peer.cancel(joined)) == "CANCELED"
    done = await peer.send(answering(await peer.get(running), "approve"), taskId=running["id"])
    assert (reply(done), heard(agent)) == ("Paid.", ["One"])
    assert state(await peer.get(joined)) == "CANCELED"


@pytest.mark.parametrize("then", ["runs", "cancelled"])
@pytest.mark.parametrize("through", ["a2a", "agent"])
async def test_a_queued_task_outlives_a_cancel_of_the_wait_that_it_joined(
    busy, shop, through, then
):
    agent, _, peer, running = await busy(call("refund", cents=5), "Next.")
    sending = asyncio.create_task(peer.send("Two", contextId="s"))
    await until(agent, "queued", **AT)
    shop.gate.opened.set()
    joined = await sending
    await (peer.cancel(running) if through == "a2a" else agent.cancel(**AT))
    assert [state(await peer.get(task)) for task in (running, joined)] == ["CANCELED", "SUBMITTED"]
    if then == "cancelled":
        await peer.cancel(joined)
    await agent.recover()
    task = await peer.get(joined)
    expected = ("COMPLETED", "Next.", 3) if then == "runs" else ("CANCELED", "", 2)
    assert (state(task), reply(task), len(agent.model.requests)) == expected


async def test_a_cancelled_task_takes_its_unread_messages_with_it(serve, peer_of):
    agent, client = await serve(call("refund", cents=5), "Hello.", app=ON)
    peer = await peer_of(client)
    task = await peer.send("Refund me", contextId="s")
    assert (await peer.send("And more", taskId=task["id"], messageId="m"))["id"] == task["id"]
    assert state(await peer.cancel(task)) == "CANCELED"
    await agent.recover()
    assert state(await peer.send("And more", contextId="s", messageId="m")) == "CANCELED"
    assert reply(await peer.send("Hi", contextId="s")) == "Hello."
    assert heard(agent) == ["Refund me", "Hi"]


async def test_an_unread_message_is_the_next_task_after_a_cancel_from_elsewhere(serve, peer_of):
    agent, client = await serve(call("refund", cents=5), "Next.", app=ON)
    peer = await peer_of(client)
    task = await peer.send("Refund me", contextId="s")
    await peer.send("And more", contextId="s", messageId="m")
    await agent.cancel(**AT)
    [owed] = (await peer.list(status="TASK_STATE_SUBMITTED"))["tasks"]
    assert owed["id"] in told(await peer.get(task))
    await agent.recover()
    done = await peer.send("And more", contextId="s", messageId="m")
    assert (done["id"], reply(done)) == (owed["id"], "Next.")


async def test_a_held_message_that_the_model_is_reading_goes_with_its_cancelled_task(
    serve, peer_of
):
    gate = kit.Gate()
    script = call("refund", cents=5), gate.line(call("lookup"))
    agent, client = await serve(*script, policy=REFUNDS, app=ON)
    peer = await peer_of(client)
    task = await peer.send("Refund me", contextId="s")
    await peer.send("And more", contextId="s")
    sending = asyncio.create_task(peer.send(answering(task, "approve"), taskId=task["id"]))
    await gate.reached.wait()
    assert state(await peer.cancel(task)) == state(await sending) == "CANCELED"
    assert (await agent.recover(), len(agent.model.requests)) == ([], 2)


async def test_a_cancel_ends_the_tasks_background_calls_and_no_others(serve, peer_of):
    @tool(background=True, approval=Gate("user"))
    def upgrade(seat: str) -> str:
        return "upgraded"

    script = call("upgrade", seat="1A"), "Asked.", call("upgrade", seat="2B"), call("book")
    agent, client = await serve(*script, tools=[upgrade, book], app=ON)
    peer = await peer_of(client)
    await peer.send("Upgrade me", contextId="s")
    await peer.cancel(await peer.send("And my friend", contextId="s"))
    assert [wait.args for wait in await agent.pending(**AT)] == [{"seat": "1A"}]


async def test_a_withdrawn_message_is_gone_for_every_reader(busy, shop):
    script = call("refund", cents=5), "Paid."
    agent, client, peer, running = await busy(*script)
    tasks = [await peer.send(text, contextId="s", configuration=SOON) for text in ("Two", "Three")]
    async with client.of("mei").follow("/api/sessions/s/stream") as frames:
        await peer.cancel(tasks[0])
        *_, event = await frames.until("session.messages_withdrawn")
    assert event["message_ids"] == [tasks[0]["history"][0]["messageId"]]
    shop.gate.opened.set()
    await until(agent, "suspended", **AT)
    await peer.cancel(tasks[1])
    await peer.send(answering(await peer.get(running), "approve"), taskId=running["id"])
    assert [each.text for each in await agent.history(**AT) if each.role == "user"] == ["One"]
    with Notices().telling(await agent.events(**AT)) as notices:
        withdrawn = [each["message_ids"] for each in notices if each["type"] == "withdrawn"]
    assert withdrawn == [[task["history"][0]["messageId"]] for task in tasks]
    again = agent_of(call("slow"), *script, tools=shop.tools)
    assert [turn.same for turn in (await replay(again, agent)).turns] == [True]
    assert heard(again) == heard(agent) == ["One"]


async def test_a_reloaded_ag_ui_chat_stops_waiting_for_a_withdrawn_message(busy, shop):
    _, client, peer, _ = await busy("First.")
    queued = await peer.send("Two", contextId="s", configuration=SOON)
    body = {"threadId": "s", "runId": "r", "messages": []}
    async with client.of("mei").request("POST", "/agui", json=body) as response:
        frames = Frames(response)
        assert "Two" in str(await frames.until("MESSAGES_SNAPSHOT"))
        await peer.cancel(queued)
        shop.gate.opened.set()
        rest = await frames.until("RUN_FINISHED")
    *_, last = (each for each in rest if each["type"] == "MESSAGES_SNAPSHOT")
    assert "Two" not in str(last)


@pytest.mark.parametrize("later", [0, 8])
@pytest.mark.parametrize("change", ["edit", "regenerate", "rewind"])
@pytest.mark.parametrize("where", [{}, {"contextId": "s"}], ids=["first", "named"])
async def test_a_message_that_was_taken_back_is_still_a_repeat(
    serve, peer_of, where, change, later
):
    agent, client = await serve("Original.", then="Other.", app=ON)
    peer = await peer_of(client)
    task = await peer.send("Hi", messageId="m", **where)
    at = {"session": task["contextId"], "user": "mei"}
    for _ in range(later):
        await agent.run("More", **at)
    if change == "rewind":
        await agent.rewind(**at, turn=1)
    else:
        await agent.run(Message.user("Bye" if change == "edit" else "Hi", id="m"), **at, rewind=1)
    asked = len(agent.model.requests)
    again = await peer.send("Hi", messageId="m", **where)
    assert (again["id"], reply(again)) == (task["id"], "Original.")
    assert len(agent.model.requests) == asked


@pytest.mark.parametrize("asks", [call("book"), call("refund", cents=5)], ids=["input", "approval"])
async def test_text_that_names_no_task_leaves_its_wait_open_and_says_so(serve, peer_of, shop, asks):
    agent, client = await serve(asks, "Done.", tools=[book], policy=REFUNDS, app=ON)
    peer = await peer_of(client)
    task = await peer.send("Go", contextId="s")
    waits = await agent.pending(**AT)
    kept = await peer.send("yes", contextId="s")
    assert (kept["id"], state(kept)) == (task["id"], "INPUT_REQUIRED")
    assert "taskId" in told(kept) and "taskId" not in told(task)
    assert (await agent.pending(**AT), shop.ran) == (waits, [])
    answer = "12A" if waits[0].kind == "input" else answering(task, "approve")
    assert reply(await peer.send(answer, taskId=task["id"])) == "Done."
    assert [result.status for result in await results_of(agent, **AT)] == ["ok"]
    assert heard(agent) == ["Go", "yes"]


async def test_a_status_tells_of_the_waits_that_a_message_has_denied(serve, peer_of):
    script = [call("book"), call("refund", cents=5)], "Fine."
    agent, client = await serve(*script, tools=[book], policy=REFUNDS, app=ON)
    peer = await peer_of(client)
    task = await peer.send("Go", contextId="s")
    done = await peer.send("12A", taskId=task["id"])
    assert sorted(await statuses(agent, **AT)) == [("book", "denied"), ("refund", "denied")]
    assert "book" in told(done) and "refund" in told(done)


@pytest.mark.parametrize("how", ["approve", "deny", "elsewhere", "goes on", "worked", "cancelled"])
async def test_a_first_message_is_a_repeat_after_its_wait_was_answered(serve, peer_of, how):
    script = {
        "goes on": [call("book"), call("book")],
        "worked": [call("book"), call("lookup")],
        "cancelled": [call("lookup"), call("book")],
    }.get(how, [call("refund", cents=5)])
    agent, client = await serve(*script, then="Done.", tools=[book], policy=REFUNDS, app=ON)
    peer = await peer_of(client)
    task = await peer.send("Hi", messageId="m")
    at = {"session": task["contextId"], "user": "mei"}
    if how == "cancelled":
        await peer.cancel(task)
    elif how == "elsewhere":
        await agent.run(Approve((await agent.pending(**at))[0].id), **at, by="mei")
    else:
        answer = answering(task, how) if how in ("approve", "deny") else "12A"
        await peer.send(answer, taskId=task["id"])
    assert (await peer.send("Hi", messageId="m"))["id"] == task["id"]
    assert len(await agent.sessions()) == 1


async def test_a_first_message_is_a_repeat_if_the_tool_that_asked_has_taken_a_step(serve, peer_of):
    charges = []

    @tool(resumable=True)
    async def buy(ctx: Context) -> str:
        await ctx.step("charge", lambda: charges.append(5))
        return await ctx.input("Which seat?")

    _, client = await serve(call("buy"), "Done.", call("buy"), tools=[buy], app=ON)
    peer = await peer_of(client)
    task = await peer.send("Hi", messageId="m")
    await peer.send("12A", taskId=task["id"])
    assert ((await peer.send("Hi", messageId="m"))["id"], charges) == (task["id"], [5])


@pytest.mark.parametrize("asks", ["book", "pick_date", "refund"])
async def test_a_first_message_that_only_drew_a_question_may_be_used_again(serve, peer_of, asks):
    """The conformance suite makes each task that is to wait with the very same request."""
    asking = call(asks, **{"cents": 5} if asks == "refund" else {})
    script = asking, "Done.", asking, asking
    _, client = await serve(*script, tools=[book], policy=Policy(answer=True), app=ON)
    peer = await peer_of(client, "boss")
    first = await peer.send("Hi", messageId="m")
    assert state(await peer.send("Finish", taskId=first["id"])) == "COMPLETED"
    second = await peer.send("Hi", messageId="m")
    assert (await peer.send("Hi", messageId="m"))["id"] == second["id"]
    assert state(await peer.cancel(second)) == "CANCELED"
    assert state(await peer.send("Hi", messageId="m")) == "INPUT_REQUIRED"


async def test_other_words_under_a_first_messages_id_take_effect_once(serve, peer_of):
    _, client = await serve("One", "Two", "Three", app=ON)
    peer = await peer_of(client)
    replies = [reply(await peer.send(text, messageId="m")) for text in "abcabc"]
    assert replies == ["One", "Two", "Three"] * 2
