"""A2A, through `a2a-sdk`'s own client; and on the wire, the specification's rules for JSON-RPC."""

import asyncio
import json
import re
import uuid
from contextlib import AsyncExitStack

import httpx
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict

from tests.kit import Shop, agent_of, held_elsewhere, results_of, statuses, until
from tests.server.dictated import Dictated
from tests.server.live import by_header, served
from turnlog import Approve, Context, Gate, Media, Middleware, ModelError, Redact, tool
from turnlog.server import Caller, Limits, Policy, create_app
from turnlog.server.a2a.context import Context as A2AContext
from turnlog.testing import call

ON = {"a2a": True}
AT = {"session": "s", "user": "mei"}
REFUNDS = Policy(answer=["refund"])


def message(*parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts} | fields


def answering(task, type, **fields):
    [wait] = task["status"]["message"]["parts"][1]["data"]["waits"]
    return {"data": {"answers": [{"type": type, "id": wait["id"]} | fields]}}


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def reply(task):
    return "".join(p["text"] for a in task.get("artifacts", ()) for p in a["parts"] if "text" in p)


def folded(results):
    """The task that a client holds after a stream."""
    task, *updates = results
    task = task["task"]
    artifacts = {each["artifactId"]: each for each in task.get("artifacts", ())}
    for update in updates:
        if status := update.get("statusUpdate"):
            task = task | {"status": status["status"]}
        else:
            new = update["artifactUpdate"]["artifact"]
            old = artifacts[new["artifactId"]] if update["artifactUpdate"].get("append") else {}
            artifacts[new["artifactId"]] = new | {"parts": old.get("parts", []) + new["parts"]}
    return task | {"artifacts": list(artifacts.values())}


class Peer:
    """Another agent. The SDK refuses any field that the protocol does not have."""

    def __init__(self, client):
        self.client = client

    async def stream(self, message, **configuration):
        params = {"message": message, "configuration": configuration}
        async for each in self.client.send_message(ParseDict(params, a2a.SendMessageRequest())):
            yield MessageToDict(each)

    async def send(self, *parts, configuration=None, **fields):
        results = [x async for x in self.stream(message(*parts, **fields), **configuration or {})]
        return results[0].get("message") or folded(results)

    async def subscribe(self, task):
        async for each in self.client.subscribe(a2a.SubscribeToTaskRequest(id=task["id"])):
            yield MessageToDict(each)

    async def get(self, task, **options):
        return MessageToDict(
            await self.client.get_task(a2a.GetTaskRequest(id=task["id"], **options))
        )

    async def cancel(self, task):
        return MessageToDict(await self.client.cancel_task(a2a.CancelTaskRequest(id=task["id"])))

    async def list(self, **params):
        return MessageToDict(
            await self.client.list_tasks(ParseDict(params, a2a.ListTasksRequest()))
        )


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def connect(client, name="mei", streaming=True):
            http = httpx.AsyncClient(headers={"x-user": name}, trust_env=False, verify=False)
            config = ClientConfig(streaming=streaming, httpx_client=http)
            return Peer(await stack.enter_async_context(await create_client(client.url, config)))

        yield connect


@pytest.fixture(params=[True, False], ids=["streaming", "blocking"])
def peer_of(request, connect):
    return lambda client, name="mei": connect(client, name, request.param)


async def test_a_context_is_a_session_and_a_task_is_a_turn(serve, peer_of):
    agent, client = await serve(["Looking.", call("lookup")], "Shipped.", "Bye.", app=ON)
    peer = await peer_of(client)
    first = await peer.send("Where is it?", {"data": {"order": "A1"}})
    second = await peer.send("Thanks", contextId=first["contextId"])
    assert [(state(t), reply(t)) for t in (first, second)] == [
        ("COMPLETED", "Shipped."), ("COMPLETED", "Bye."),
    ]  # fmt: skip
    assert first["id"] != second["id"]
    stored = await peer.get(first)
    assert [m["parts"][0]["text"] for m in stored["history"]] == [
        'Where is it?\n{"order":"A1"}', "Looking.", "Shipped.",
    ]  # fmt: skip
    assert (stored["status"], stored["artifacts"]) == (first["status"], first["artifacts"])
    assert (await peer.get(first, history_length=1))["history"] == stored["history"][-1:]
    assert "history" not in await peer.get(first, history_length=0)
    assert (await agent.latest_turn(first["contextId"], user="mei")).number == 2


async def test_a_context_that_is_begun_anew_has_other_task_ids(serve, peer_of):
    agent, client = await serve("Old.", "New.", "Later.", app=ON)
    peer = await peer_of(client)
    old = await peer.send("Hello", contextId="s")
    await agent.delete("s", user="mei")
    new = await peer.send("Hello", contextId="s")
    with pytest.raises(errors.TaskNotFoundError):
        await peer.get(old)
    await agent.append(*map(str, range(600)), **AT)  # so that its beginning is not in its tail
    later = await peer.send("And now?", contextId="s")
    assert [reply(await peer.get(task)) for task in (new, later)] == ["New.", "Later."]
    assert [task["id"] for task in (await peer.list())["tasks"]] == [later["id"], new["id"]]


async def test_a_task_keeps_its_id_if_another_request_has_just_begun_its_context(
    serve, peer_of, monkeypatch
):
    agent, client = await serve("First.", "Second.", app=ON)
    read = A2AContext.read

    async def overtaken(context):
        monkeypatch.undo()
        await read(context)
        await agent.run("Hello", **AT)

    monkeypatch.setattr(A2AContext, "read", overtaken)
    peer = await peer_of(client)
    assert reply(await peer.get(await peer.send("Me too", contextId="s"))) == "Second."


async def test_files_and_a_typed_output_are_artifacts_if_the_policy_shows_them(serve, peer_of):
    def chart() -> Media:
        return Media("image/png", b"png")

    @tool(terminal=True)
    def total() -> dict:
        return {"cents": 5}

    agent, client = await serve(*[call("chart"), call("total")] * 2, tools=[chart, total], app=ON)
    picture = {"raw": "cG5n", "mediaType": "image/png"}
    task = await (await peer_of(client, "boss")).send("Sum it", picture)
    assert [each["parts"] for each in task["artifacts"]] == [[picture], [{"data": {"cents": 5}}]]
    assert agent.model.requests[0].messages[0].content[1].data == b"png"
    assert (await (await peer_of(client)).send("Sum it"))["artifacts"] == []


async def test_a_wait_survives_a_restart_and_its_answer_takes_effect_once(peer_of, tmp_path):
    shop = Shop()

    def replica(*script):
        agent = agent_of(*script, tools=shop.tools, store=f"sqlite:///{tmp_path}/s.db")
        return served(create_app(agent, authenticate=by_header, policy=REFUNDS, a2a=True))

    async with replica(call("refund", cents=5)) as client:
        task = await (await peer_of(client)).send("Refund me")
    assert (state(task), task["artifacts"]) == ("INPUT_REQUIRED", [])
    async with replica("Done.") as client:
        peer = await peer_of(client)
        assert (await peer.get(task))["status"] == task["status"]
        for _ in range(2):
            done = await peer.send(answering(task, "approve"), taskId=task["id"])
            assert (done["id"], state(done), reply(done)) == (task["id"], "COMPLETED", "Done.")
        for late in (answering(task, "deny"), "More"):
            with pytest.raises(errors.UnsupportedOperationError):
                await peer.send(late, taskId=task["id"])
    assert shop.ran == ["refund 5"]


async def test_plain_text_answers_one_question_once_and_approves_nothing(serve, peer_of, shop):
    @tool(resumable=True)
    async def book(ctx: Context) -> list:
        return [await ctx.input("Which seat?"), await ctx.input("How many bags?", int)]

    script = call("book"), call("refund", cents=5), "Fine."
    agent, client = await serve(*script, tools=[book], policy=REFUNDS, app=ON)
    peer = await peer_of(client)
    task = await peer.send("Book", contextId="s")
    for _ in range(2):
        asked = await peer.send("12A", taskId=task["id"], messageId="seat")
        assert asked["status"]["message"]["parts"][0] == {"text": "How many bags?"}
    with pytest.raises(errors.InvalidParamsError):
        await peer.send("many", taskId=task["id"])
    await peer.send("2", taskId=task["id"])
    assert state(await peer.send("yes", taskId=task["id"])) == "COMPLETED"
    assert (await results_of(agent, **AT))[0].output == ["12A", 2]
    assert (await statuses(agent, **AT))[1] == ("refund", "denied") and shop.ran == []
    heard = [each.text for each in agent.model.requests[-1].messages if each.role == "user"]
    assert heard == ["Book", "yes"]
    history = [each["parts"][0]["text"] for each in (await peer.get(task))["history"]]
    assert history == ["Book", "12A", "2", "yes", "Fine."]


@pytest.mark.parametrize("asks", [False, True])
async def test_text_ends_only_a_wait_that_its_sender_was_shown(serve, peer_of, asks):
    @tool(approval=[Gate("supervisor"), *[Gate("user", "Accept?")] * (not asks)], resumable=True)
    async def credit(ctx: Context) -> str:
        return await ctx.input("Accept?")

    agent, client = await serve(call("credit"), "Fine.", tools=[credit], app=ON)
    peer = await peer_of(client)
    task = await peer.send("Credit me", contextId="s")
    [wait] = await agent.pending(**AT)
    await agent.run(Approve(wait.id), **AT, by="ann")
    asked = await peer.send("News?", taskId=task["id"])
    assert asked["status"]["message"]["parts"][0] == {"text": "Accept?"}
    assert reply(await peer.send("No", taskId=task["id"])) == "Fine."
    assert await statuses(agent, **AT) == [("credit", "ok" if asks else "denied")]


async def test_a_caller_reaches_only_their_own_tasks_and_waits(serve, connect, shop):
    _, client = await serve(call("refund", cents=777), app=ON)
    mei, bo = await connect(client), await connect(client, "bo")
    task = await mei.send("Refund me")
    assert "777" not in str(task["status"]["message"]["parts"][1]["data"]["waits"][0].get("args"))
    for attempt in (bo.get(task), bo.cancel(task), bo.send("Hi", taskId=task["id"])):
        with pytest.raises(errors.TaskNotFoundError):
            await attempt
    assert "tasks" not in await bo.list()
    approval = message(answering(task, "approve"), taskId=task["id"])
    await rpc(client, "SendMessage", {"message": approval}, status=403)
    assert shop.ran == []


async def test_a_scope_holds(serve, connect):
    def tenant(request):
        return Caller("ann", operator=True, scope={"tenant": request.headers["x-user"]})

    _, client = await serve("Hi", app=ON | {"authenticate": tenant})
    task, other = await (await connect(client, "a")).send("Hi"), await connect(client, "b")
    with pytest.raises(errors.TaskNotFoundError):
        await other.get(task)
    assert "tasks" not in await other.list()


@pytest.mark.parametrize("where", [{}, {"contextId": "s"}])
async def test_a_repeated_message_is_the_same_task(serve, peer_of, where):
    agent, client = await serve("One", "Two", app=ON)
    peer = await peer_of(client)
    tasks = await asyncio.gather(*(peer.send("Hi", messageId="m", **where) for _ in range(2)))
    tasks.append(await peer.send("Hi", messageId="m", **where))
    assert {(task["id"], reply(task)) for task in tasks} == {(tasks[0]["id"], "One")}
    assert len(agent.model.requests) == 1


async def test_a_first_message_whose_task_was_acted_on_may_be_used_again(serve, peer_of):
    _, client = await serve(then=call("refund", cents=5), app=ON)
    peer = await peer_of(client)
    first = await peer.send("Hi", messageId="m")
    assert state(await peer.cancel(first)) == "CANCELED"
    assert state(await peer.send("Hi", messageId="m")) == "INPUT_REQUIRED"


@pytest.mark.parametrize("since", ["supervisor", "notice", "message"])
async def test_a_first_message_is_a_repeat_whatever_else_has_happened(serve, peer_of, shop, since):
    first = call("refund", cents=5) if since == "supervisor" else "Hello."
    agent, client = await serve(first, then="Noted.", app=ON)
    peer = await peer_of(client)
    task = await peer.send("Hi", messageId="m")
    where = {"session": task["contextId"], "user": "mei"}
    if since == "supervisor":
        await agent.run(Approve((await agent.pending(**where))[0].id), **where, by="ann")
    elif since == "notice":
        head = await agent.head(**where)
        await agent.notify("It is late.", **where)
        await until(agent, "turn_finished", **where, after=head)
    else:
        for _ in range(8):
            await peer.send("More", contextId=task["contextId"])
    assert (await peer.send("Hi", messageId="m"))["id"] == task["id"]


async def test_subscribers_follow_a_task_through_its_wait_to_its_end(serve, connect, shop):
    script = call("slow"), ["Asking.", call("refund", cents=5)], "Done."
    _, client = await serve(*script, policy=REFUNDS, app=ON)
    peer = await connect(client, streaming=False)
    task = await peer.send("Go", configuration={"returnImmediately": True})
    assert state(task) == "WORKING"
    await shop.gate.reached.wait()
    streams = [(await connect(client)).subscribe(task) for _ in range(2)]
    heard = [[await anext(stream)] for stream in streams]
    shop.gate.opened.set()
    while state(folded(heard[0])) != "INPUT_REQUIRED":
        heard[0].append(await anext(streams[0]))
    await peer.send(answering(folded(heard[0]), "approve"), taskId=task["id"])
    for results, stream in zip(heard, streams, strict=True):
        results += [each async for each in stream]
    assert heard[0] == heard[1]
    assert (state(folded(heard[0])), reply(folded(heard[0]))) == ("COMPLETED", "Done.")
    with pytest.raises(errors.UnsupportedOperationError):
        await anext((await connect(client)).subscribe(task))


async def test_a_message_sent_while_a_task_runs_is_the_next_task(serve, connect, shop):
    _, client = await serve(call("slow"), "First.", "Second.", app=ON)
    peer, soon = await connect(client, streaming=False), {"returnImmediately": True}
    await peer.send("One", contextId="s", configuration=soon)
    await shop.gate.reached.wait()
    queued = await peer.send("Two", contextId="s", messageId="2", configuration=soon)
    assert state(await peer.get(queued)) == "SUBMITTED"
    shop.gate.opened.set()
    done = await peer.send("Two", contextId="s", messageId="2")
    assert (done["id"], reply(done)) == (queued["id"], "Second.")


async def test_a_background_calls_wait_outlives_its_task(serve, peer_of):
    @tool(background=True, approval=Gate("user"))
    def upgrade() -> str:
        return "upgraded"

    agent, client = await serve(call("upgrade"), "Asked.", "Upgraded.", tools=[upgrade], app=ON)
    peer = await peer_of(client)
    task = await peer.send("Upgrade me", contextId="s")
    assert state(task) == "COMPLETED" and await results_of(agent, **AT) == []
    told = await peer.send(answering(await peer.get(task), "approve"), contextId="s")
    assert told["metadata"] == {"reason": "accepted"}
    async for event in agent.follow(**AT):
        if event.type == "turn_finished" and event.result.turn == 2:
            break
    assert reply((await peer.list(includeArtifacts=True))["tasks"][0]) == "Upgraded."


@pytest.mark.parametrize("verdict", ["approve", "deny"])
async def test_an_answer_for_the_background_gets_the_same_reply_each_time(serve, peer_of, verdict):
    @tool(background=True, approval=Gate("user"))
    def upgrade() -> str:
        return "upgraded"

    agent, client = await serve(call("upgrade"), then="Noted.", tools=[upgrade], app=ON)
    peer = await peer_of(client)
    answer = answering(await peer.send("Upgrade me", contextId="s"), verdict)
    first = await peer.send(answer, contextId="s", messageId="m")
    async for event in agent.follow(**AT):
        if event.type == "turn_finished" and event.result.turn == 2:
            break
    assert await peer.send(answer, contextId="s", messageId="m") == first
    for _ in range(8):
        await peer.send("More", contextId="s")
    assert await peer.send(answer, contextId="s", messageId="m") == first
    assert first["metadata"] == {"reason": "accepted"} and len(await results_of(agent, **AT)) == 1


async def test_text_that_is_taken_back_is_replaced_and_a_cancel_ends_the_stream(serve, connect):
    class Censor(Middleware):
        hold = None

        async def on_model_call(self, ctx, request, next):
            await next(request)
            return await next(request)

    agent, client = await serve(middleware=[Censor()], app=ON)
    peer, results = await connect(client), []
    with agent.override(model=(model := Dictated())):
        stream = peer.stream(message("Hi"))
        for pieces, shown in (["Wro"], "Wro"), (["ng"], "Wrong"), ([None, "Right"], "Right"):
            model.say(*pieces)
            while not results or reply(folded(results)) != shown:
                results.append(await anext(stream))
        cancelled = await peer.cancel(folded(results))
        task = folded(results + [each async for each in stream])
    assert (
        (state(task), reply(task)) == (state(cancelled), reply(cancelled)) == ("CANCELED", "Right")
    )
    with pytest.raises(errors.TaskNotCancelableError):
        await peer.cancel(task)


async def test_a_failure_is_a_failed_task_and_what_begins_no_turn_gets_a_message(serve, peer_of):
    class Guard(Middleware):
        async def on_input(self, ctx, message):
            return ctx.stop("Off topic.") if message.text == "bad" else message

    agent, client = await serve(ModelError("key=1", "auth"), middleware=[Guard()], app=ON)
    peer = await peer_of(client)
    for _ in range(2):  # a repeat does not bring it back to life
        task = await peer.send("Hi", contextId="s", messageId="m")
        assert state(task) == "FAILED" and "key=1" not in str(task)
    assert (await peer.send("bad", contextId="s"))["parts"] == [{"text": "Off topic."}]
    await agent.takeover(**AT, by="ann")
    assert (await peer.send("Help", contextId="s"))["metadata"] == {"reason": "taken_over"}
    await agent.append("Ann here", **AT, by="ann")
    assert (await peer.get(task))["history"][-1]["metadata"] == {"by": "ann"}


async def test_a_message_queued_during_a_takeover_is_no_task(serve, peer_of):
    agent, client = await serve("Hello", app=ON)
    peer = await peer_of(client)
    await peer.send("Hi", contextId="s")
    await agent.takeover(**AT, by="ann")
    async with held_elsewhere(agent, **AT):
        assert (await peer.send("Help", contextId="s"))["metadata"] == {"reason": "taken_over"}


async def test_during_a_takeover_text_answers_the_users_question_and_denies_nothing(serve, peer_of):
    @tool(resumable=True)
    async def book(ctx: Context) -> str:
        return await ctx.input("Which seat?")

    agent, client = await serve(call("book"), tools=[book], app=ON)
    peer = await peer_of(client)
    task = await peer.send("Book", contextId="s")
    await agent.takeover(**AT, by="ann")
    assert (await peer.send("Help", contextId="s"))["metadata"] == {"reason": "taken_over"}
    await peer.send("12A", taskId=task["id"])
    assert [result.output for result in await results_of(agent, **AT)] == ["12A"]
    assert len(agent.model.requests) == 1


async def test_two_tenants_users_of_one_name_may_send_the_same_first_message(serve, connect):
    def by_tenant(request):
        return Caller("mei", scope={"tenant": request.headers["x-user"]})

    _, client = await serve("One", "Two", app=ON | {"authenticate": by_tenant})
    peers = [await connect(client, tenant) for tenant in ("acme", "globex")]
    tasks = [await peer.send("Hi", messageId="m") for peer in peers * 2]
    assert [reply(task) for task in tasks] == ["One", "Two", "One", "Two"]


async def test_tasks_are_listed_latest_first_in_pages(serve, connect):
    _, client = await serve(*"abcdef", call("refund", cents=5), app=ON)
    peer = await connect(client)
    tasks = [await peer.send("Hi", contextId=context) for context in "xyxzyxz"][::-1]
    listed, token = [], ""
    while token is not None:
        page = await peer.list(pageSize=3, pageToken=token)
        listed, token = listed + page["tasks"], page.get("nextPageToken")
        assert page["totalSize"] == 7
    assert [task["id"] for task in listed] == [task["id"] for task in tasks]
    for params, count in [
        ({"contextId": "x"}, 3),
        ({"status": "TASK_STATE_INPUT_REQUIRED"}, 1),
        ({"statusTimestampAfter": tasks[-1]["status"]["timestamp"]}, 7),
        ({"statusTimestampAfter": "2999-01-01T00:00:00Z"}, 0),
    ]:
        assert len((await peer.list(**params)).get("tasks", ())) == count
    raw = (await rpc(client, "ListTasks", {"context_id": "y", "history_length": 0}))["result"]
    assert raw["nextPageToken"] == "" and raw["tasks"][0].keys() == {"id", "contextId", "status"}
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", raw["tasks"][0]["status"]["timestamp"])


async def rpc(client, method, params, status=200, headers=None):
    body = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
    headers = {"a2a-version": "1.0"} | (headers or {})
    response = await client.of("mei").post("/a2a", body, status, headers=headers)
    assert (response["jsonrpc"], response["id"]) == ("2.0", 7)
    return response


async def test_each_mistake_has_the_protocols_own_error_and_stores_nothing(serve):
    agent, client = await serve("Hi", app=ON)
    id = (await rpc(client, "SendMessage", {"message": message("Hi")}))["result"]["task"]["id"]
    push = {"taskPushNotificationConfig": {"url": "https://example.com"}}
    sends = [
        ({}, -32602),
        ({"message": message()}, -32602),
        ({"message": message({})}, -32602),
        ({"message": message({"text": "a", "url": "b"})}, -32602),
        ({"message": message("Hi", role="ROLE_AGENT")}, -32602),
        ({"message": message("Hi", messageId="")}, -32602),
        ({"message": message({"raw": "?", "mediaType": "image/png"})}, -32602),
        ({"message": message({"data": {"answers": 1}}, taskId=id)}, -32602),
        ({"message": message("Hi", taskId=id, contextId="other")}, -32602),
        ({"message": message("Hi", taskId="none")}, -32001),
        ({"message": message("Hi"), "configuration": push}, -32003),
        ({"message": message("Hi", taskId=id)}, -32004),
        ({"message": message({"raw": "eA==", "mediaType": "application/x-odd"})}, -32005),
    ]
    by_id = "GetTask", "CancelTask", "SubscribeToTask"
    strangers = ["none", "cw.0.1", "_w.0.1", "AA.0.1", "A.0.1", id + "0"]
    for method, params, code in [
        *((m, *send) for m in ("SendMessage", "SendStreamingMessage") for send in sends),
        *((m, {"id": x}, -32001) for m in by_id for x in strangers),
        ("GetTask", {"id": id, "historyLength": -1}, -32602),
        ("GetTask", [id], -32602),
        ("ListTasks", {"pageSize": 101}, -32602),
        ("ListTasks", {"pageToken": "x"}, -32602),
        ("ListTasks", {"status": "busy"}, -32602),
        ("CancelTask", {"id": id}, -32002),
        ("ListTaskPushNotificationConfigs", {}, -32003),
        ("GetExtendedAgentCard", {}, -32004),
        ("Dance", {}, -32601),
    ]:  # fmt: skip
        error = (await rpc(client, method, params))["error"]
        assert error["code"] == code, (method, params, error)
        assert error["message"] and error["data"][0]["domain"] == "a2a-protocol.org"
    for method, version in ("GetTask", "99.0"), ("GetTask", "0.3"), ("tasks/get", ""):
        refused = await rpc(client, method, {"id": id}, headers={"a2a-version": version})
        assert refused["error"]["code"] == -32009
    for body, type, code in [
        ("{", "application/json", -32700),
        ("[]", "application/json", -32600),
        (json.dumps({"jsonrpc": "1.0", "id": 1, "method": "GetTask"}), "application/json", -32600),
        (json.dumps({"jsonrpc": "2.0", "id": {}, "method": "GetTask"}), "application/json", -32600),
        ("{}", "text/plain", -32005),
    ]:
        refused = await client.of("mei").post("/a2a/", data=body, headers={"content-type": type})
        assert refused["error"]["code"] == code
    assert [info.turns for info in await agent.sessions()] == [1]


async def test_limits_hold(serve):
    _, client = await serve(app=ON | {"limits": Limits(stored_bytes_per_hour=100)})
    await rpc(client, "SendMessage", {"message": message("x" * 200)}, status=413)


async def test_other_words_under_a_used_id_are_not_dropped_as_a_repeat(serve, peer_of):
    _, client = await serve(call("refund", cents=5), "Hello", app=ON)
    peer = await peer_of(client)
    waiting = await peer.send("Refund me", messageId="m")
    done = await peer.send("Hi", messageId="m")
    assert reply(done) == "Hello" and done["contextId"] != waiting["contextId"]
    with pytest.raises(errors.UnsupportedOperationError):
        await peer.send("More", messageId="m", taskId=done["id"])


@pytest.mark.parametrize("asks", ["refund", "ask"])
@pytest.mark.parametrize("first_id", ["m", "other"])
async def test_each_text_under_one_id_is_taken_once(serve, peer_of, asks, first_id):
    @tool(external=True)
    def ask(cents: int) -> str: ...

    policy = Policy(answer=True)
    agent, client = await serve(then=call(asks, cents=5), tools=[ask], policy=policy, app=ON)
    peer = await peer_of(client)
    task = await peer.send("Zero", messageId=first_id)
    for text in "One", "Two", "One", "Two":
        await peer.send(text, messageId="m", taskId=task["id"])
    history = (await peer.get(task))["history"]
    assert [message["parts"][0]["text"] for message in history] == ["Zero", "One", "Two"]
    assert len(agent.model.requests) == 3


async def test_a_contexts_id_tells_nothing_of_what_a_guard_took_out(serve, connect):
    contexts = set()
    for card in "4111 1111 1111 1111", "5555 5555 5555 4444":
        agent, client = await serve("Noted.", app=ON, middleware=[Redact()])
        peer = await connect(client)
        for _ in range(2):
            contexts.add((await peer.send(f"It is {card}", messageId="m"))["contextId"])
        assert len(agent.model.requests) == 1
    assert len(contexts) == 1


async def test_it_is_off_by_default_and_only_the_card_is_public(serve):
    _, off = await serve()
    await off.of("mei").post("/a2a", {}, 404)
    await off.get("/.well-known/agent-card.json", 404)
    _, client = await serve(name="desk", app=ON | {"token": "t"})
    await client.post("/a2a", {}, 401)
    card = ParseDict(await client.get("/.well-known/agent-card.json"), a2a.AgentCard())
    assert (card.name, card.supported_interfaces[0].url) == ("desk", f"{client.url}/a2a")
    assert list(card.security_schemes) == ["bearer"] and "refund" not in str(card)
    async with client.request("GET", "/.well-known/agent-card.json") as response:
        assert {"cache-control", "etag", "last-modified"} <= set(map(str.lower, response.headers))


async def test_an_old_message_that_comes_again_gets_its_task_and_denies_nothing(serve, peer_of):
    script = *["Hello."] * 6, call("refund", cents=5), "Kept."
    agent, client = await serve(*script, app=ON, policy=REFUNDS)
    peer = await peer_of(client)
    old = await peer.send("Hi", contextId="s", messageId="1")
    for _ in range(6):
        last = await peer.send("More", contextId="s")
    assert (await peer.send("Hi", contextId="s", messageId="1"))["id"] == old["id"]
    assert len(await agent.pending(**AT)) == 1
    for _ in range(2):
        assert reply(await peer.send("Other words", taskId=last["id"], messageId="1")) == "Kept."


async def test_a_message_for_an_operator_is_no_task_when_it_comes_again(serve, peer_of):
    agent, client = await serve(then="Hello.", app=ON)
    peer = await peer_of(client)
    await peer.send("Hi", contextId="s")
    await agent.takeover(**AT, by="ann")
    for _ in range(2):
        kept = await peer.send("Help", contextId="s", messageId="2")
        assert kept["metadata"] == {"reason": "taken_over"}


async def test_a_queued_task_keeps_its_id_when_it_joins_a_turn_that_waits(serve, peer_of, shop):
    script = call("slow"), call("refund", cents=5), "Paid.", "Hello."
    agent, client = await serve(*script, app=ON, policy=REFUNDS)
    peer = await peer_of(client)
    await agent.start("Refund me", **AT)
    await shop.gate.reached.wait()
    sending = asyncio.create_task(peer.send("Soon", contextId="s"))
    await until(agent, "queued", **AT)
    queued, _ = (await peer.list())["tasks"]
    assert state(queued) == "SUBMITTED"
    shop.gate.opened.set()
    task = await sending
    assert (task["id"], state(task)) == (queued["id"], "INPUT_REQUIRED")
    done = await peer.send(answering(task, "approve"), taskId=task["id"])
    assert (done["id"], state(done), reply(done)) == (task["id"], "COMPLETED", "Paid.")
    assert (await peer.send("Hi", contextId="s"))["id"] != task["id"]
    assert reply(await peer.get(task)) == "Paid."
