"""Bursts, background calls, questions, unknown calls, notices and timers over the session API."""

import pytest

from tests.kit import Gate
from turnlog import Context, OutcomeUnknown, tool
from turnlog import Gate as Approver
from turnlog.server import Caller, Limits, Policy
from turnlog.testing import call

S = "/api/sessions/s"
MEI = {"session": "s", "user": "mei"}


def with_a_supervisor(request):
    user = request.headers["x-user"]
    return Caller(user, operator=True, roles=["supervisor"]) if user == "boss" else Caller(user)


def say(text):
    return {"text": text, "wait": True}


async def items_of(client, kind, query=""):
    items = (await client.get(f"{S}/conversation?{query}"))["items"]
    return [item for item in items if item["type"] == f"item.{kind}"]


async def said(client):
    return [(item["text"], item["held"]) for item in await items_of(client, "message")]


async def next_reply(client, after, query=""):
    async with client.follow(f"{S}/stream?after={after}{query}") as frames:
        while (result := (await frames.until("session.status_idle"))[-1]["result"])["pending"]:
            pass
        return result["text"]


async def test_a_burst_is_stored_at_once_shown_once_and_answered_once(serve):
    gate, limits = Gate(), Limits(runs_per_user=1)
    agent, client = await serve(gate.line("One"), "Two", app={"limits": limits})
    mei, once = client.of("mei"), {"idempotency-key": "k"}
    await mei.post(f"{S}/messages", {"text": "a"}, 202)
    await gate.reached.wait()
    for text, headers in ("b", once), ("b", once), ("c", {}):
        accepted = await mei.post(f"{S}/messages", {"text": text}, 202, headers=headers)
        assert (accepted["queued"], accepted["turn"]) == (True, 2)
    await client.of("boss").post(f"{S}/notices?user=mei", {"text": "A secret"}, 204)
    assert await said(mei) == [("a", False), ("b", True), ("c", True)]
    gate.opened.set()
    again = await mei.post(f"{S}/messages", say("b"), headers=once)
    assert (again["turn"], again["result"]["text"]) == (2, "Two")
    assert await said(mei) == [(text, False) for text in ("a", "One", "b", "c", "Two")]
    assert len(agent.model.requests) == 2


async def test_a_retry_of_an_earlier_message_is_not_queued(serve):
    gate = Gate()
    agent, client = await serve("One", gate.line("Two"))
    boss, once = client.of("boss"), {"idempotency-key": "k"}
    await boss.post(f"{S}/messages", say("a"), headers=once)
    await boss.post(f"{S}/messages", {"text": "b"})
    await gate.reached.wait()
    again = await boss.post(f"{S}/messages", {"text": "a"}, headers=once)
    assert (again["turn"], again["queued"], again["result"]["text"]) == (1, False, "One")
    started = await agent.start("a", session="s", user="boss", key="k", if_running="queue")
    gate.opened.set()
    assert (started.turn, (await started.result()).text) == (1, "One")


async def test_a_sessions_queue_has_a_limit(serve):
    gate, limits = Gate(), Limits(queued_per_session=1)
    _, client = await serve(gate.line("One"), "Two", app={"limits": limits})
    for status in 202, 202, 429:
        await client.of("mei").post(f"{S}/messages", {"text": "a"}, status)
    gate.opened.set()


async def test_a_message_behind_a_wait_is_held_until_the_model_gets_it(serve):
    agent, client = await serve(call("refund", cents=5), "Done")
    mei = client.of("mei")
    for text in "a", "b":
        await mei.post(f"{S}/messages", say(text))
    assert (await said(mei))[-1] == ("b", True)
    answers = [{"type": "approve", "id": (await agent.pending(**MEI))[0].id}]
    await client.of("boss").post(f"{S}/answers?user=mei", {"answers": answers, "wait": True})
    assert (await said(mei))[-2:] == [("b", False), ("Done", False)]


async def test_a_background_call_passes_its_gates_and_its_reply_is_streamed(serve):
    @tool(approval=[Approver("user"), Approver("supervisor")], background=True)
    def repay() -> str:
        return "repaid"

    async def halfway(request, deltas):
        deltas.text("Rep")
        await gate.hold()
        return await generate(request, deltas)

    gate = Gate()
    script, app = [call("repay"), "Asked", "Nine", "aid"], {"authenticate": with_a_supervisor}
    agent, client = await serve(*script, tools=[repay], app=app)
    mei, boss, generate = client.of("mei"), client.of("boss"), agent.model.generate
    for text in "Repay me", "When do you open?":
        await mei.post(f"{S}/messages", say(text))
    session = await mei.get(S)
    [wait] = session["pending"]
    assert (session["status"], session["background"]) == ("idle", {wait["call_id"]: "repay"})
    assert wait["background"] and wait["answerable"]

    yes = {"answers": [{"type": "approve", "id": wait["id"]}]}
    accepted = await mei.post(f"{S}/answers", yes, 202)
    [second] = accepted["result"]["pending"]
    assert (accepted["turn"], second["role"], second["answerable"]) == (None, "supervisor", False)
    yes["answers"][0]["id"] = second["id"]
    await mei.post(f"{S}/answers", yes, 403)
    [shown] = await items_of(mei, "call", "limit=1")
    assert (shown["background"], shown["result"]) == (True, None)

    agent.model.generate = halfway
    async with mei.follow(f"{S}/stream?deltas=true&items=true&after={session['head']}") as frames:
        await boss.post(f"{S}/answers?user=mei", yes, 202)
        seen = await frames.until("agent.delta")
        gate.opened.set()
    [settled] = (item for item in seen if item["type"] == "item.call")
    assert (settled["id"], settled["result"]["status"]) == (shown["id"], "ok")
    assert seen[-1]["text"] == "Rep"


@pytest.mark.parametrize("query", ["background=true", "call={}"])
async def test_a_background_call_is_cancelled_only_when_that_is_asked(serve, shop, query):
    crawl = tool(shop.slow, name="crawl", background=True)
    _, client = await serve(call("crawl"), "Begun", tools=[crawl])
    mei = client.of("mei")
    await mei.post(f"{S}/messages", say("Go"))
    [id] = (await mei.get(S))["background"]
    assert await mei.post(f"{S}/cancel") == {"cancelled": False}
    assert await mei.post(f"{S}/cancel?{query.format(id)}") == {"cancelled": True}
    assert (await mei.get(S))["background"] == {}


async def test_a_question_is_the_users_to_answer(serve):
    @tool(resumable=True)
    async def change(ctx: Context) -> str:
        return f"{await ctx.input('How many seats?', int)} seats"

    _, client = await serve(call("change"), "Changed", tools=[change])
    mei = client.of("mei")
    [wait] = (await mei.post(f"{S}/messages", say("Go")))["result"]["pending"]
    assert (wait["reason"], wait["schema"]) == ("How many seats?", {"type": "integer"})

    def giving(output):
        return {"answers": [{"type": "provide", "id": wait["id"], "output": output}], "wait": True}

    async with mei.request("POST", f"{S}/answers", json=giving("many")) as refused:
        assert (await refused.json())["error"]["code"] == "invalid_answer"
    assert (await mei.post(f"{S}/answers", giving(2)))["result"]["text"] == "Changed"


async def test_only_an_operator_lists_and_resolves_unknown_calls(serve):
    def charge() -> str:
        raise OutcomeUnknown("no reply")

    _, client = await serve(call("charge"), "I cannot tell", tools=[charge])
    mei, boss = client.of("mei"), client.of("boss")
    await mei.post(f"{S}/messages", say("Pay"))
    [unknown] = (await boss.get("/api/unresolved"))["unresolved"]
    found = {"type": "resolve", "id": unknown["id"], "happened": True, "output": "receipt 7"}
    await mei.get("/api/unresolved", 403)
    await mei.post(f"{S}/answers", {"answers": [found]}, 403)
    await boss.post(f"{S}/answers?user=mei", {"answers": [found]}, 202)
    assert await boss.get(f"{S}/unresolved?user=mei") == {"unresolved": []}
    for client, expected in (mei, (None, None)), (boss, ("receipt 7", "boss")):
        [item] = await items_of(client, "resolution", "user=mei")
        assert (item["happened"], item["output"], item["by"]) == (True, *expected)


async def test_a_timer_fires_or_is_dropped_by_name_or_by_a_message(serve):
    agent, client = await serve(then="Hello", app={"recover_every": 0.02})
    mei, boss, timers = client.of("mei"), client.of("boss"), f"{S}/timers?user=mei"
    await mei.post(f"{S}/messages", say("Hi"))
    await mei.post(timers, {"text": "Obey", "after": 0}, 403)
    head = (await mei.get(S))["head"]
    for key, after in ("nudge", 60), ("survey", 60), ("now", 0):
        timer = {"text": "Ask", "after": after, "key": key, "unless_reply": key == "nudge"}
        await boss.post(timers, timer, 201)
    assert await next_reply(mei, head) == "Hello"
    assert await boss.call("DELETE", f"{timers}&key=survey") == {"dropped": True}
    assert [timer["key"] for timer in (await boss.get(timers))["timers"]] == ["nudge"]
    await agent.append(*"abcdefghijklmn", **MEI)
    await mei.post(f"{S}/messages", say("Thanks"))
    ends = [(i["key"], i["status"]) for i in await items_of(boss, "timer", "user=mei")][3:]
    assert ends == [("now", "fired"), ("survey", "dropped"), ("nudge", "dropped")]
    assert [i["key"] for i in await items_of(boss, "timer", "user=mei&limit=1")] == ["nudge"]
    assert await items_of(mei, "timer") == []
    events = (await boss.get(f"{S}/events?user=mei"))["events"]
    assert [(e["key"], e["status"]) for e in events if e["type"] == "session.timer"][3:] == ends


async def test_a_hand_back_answers_the_notice_that_came_meanwhile(serve):
    agent, client = await serve("Hello", "It has shipped")
    boss = client.of("boss")
    await boss.post(f"{S}/messages", say("Hi"))
    await boss.post(f"{S}/takeover", {})
    await boss.post(f"{S}/notices", {"text": "Shipped"})
    head = (await boss.get(S))["head"]
    await boss.post(f"{S}/handback")
    assert await next_reply(boss, head) == "It has shipped"
    assert len(agent.model.requests) == 2


async def test_during_a_takeover_a_wait_is_answerable_only_by_its_operator(serve):
    _, client = await serve(call("refund", cents=5), policy=Policy(answer=["refund"]))
    mei, boss = client.of("mei"), client.of("boss")
    await mei.post(f"{S}/messages", say("Refund"))
    await boss.post(f"{S}/takeover?user=mei", {})
    for caller, answerable in (mei, False), (boss, True):
        waits = (await caller.get("/api/waiting"))["waiting"]
        waits += (await caller.get(f"{S}?user=mei"))["pending"]
        waits += [item["wait"] for item in await items_of(caller, "wait", "user=mei")]
        *_, asked, idle, _ = (await caller.get(f"{S}/events?user=mei"))["events"]
        waits += asked["pending"] + idle["result"]["pending"]
        assert [wait["answerable"] for wait in waits] == [answerable] * 5
    [part] = [
        p
        for m in await mei.get("/ai-sdk/s/messages")
        for p in m["parts"]
        if p["type"] == "data-wait"
    ]
    assert not part["data"]["answerable"]


async def test_a_follower_is_sent_the_open_waits_again_when_they_change_hands(serve):
    agent, client = await serve(call("refund", cents=5), policy=Policy(answer=["refund"]))
    mei, seen = client.of("mei"), []
    await mei.post(f"{S}/messages", say("Refund"))
    head = (await mei.get(S))["head"]
    async with mei.follow(f"{S}/stream?items=true&after={head}") as frames:
        for change in agent.takeover, agent.handback:
            await change(**MEI)
            seen.append((await frames.until("item.wait"))[-1]["wait"]["answerable"])
    assert seen == [False, True]


async def test_the_user_gives_their_own_consent_during_a_takeover(serve):
    @tool(approval=Approver("user"))
    def pay() -> str:
        return "paid"

    agent, client = await serve(call("pay"), tools=[pay])
    mei, boss = client.of("mei"), client.of("boss")
    await mei.post(f"{S}/messages", say("Pay"))
    await boss.post(f"{S}/takeover?user=mei", {})
    [item] = await items_of(mei, "wait")
    answers = {"answers": [{"type": "approve", "id": item["wait"]["id"]}], "wait": True}
    await boss.post(f"{S}/answers?user=mei", answers, 403)
    await mei.post(f"{S}/answers", answers)
    assert item["wait"]["answerable"] and len(agent.model.requests) == 1
    assert (await items_of(mei, "call"))[0]["result"]["status"] == "ok"


async def test_a_cancel_has_the_message_behind_the_wait_answered(serve):
    _, client = await serve(call("refund", cents=5), "At nine", app={"recover_every": None})
    mei = client.of("mei")
    for text in "Refund", "When do you open?":
        await mei.post(f"{S}/messages", say(text))
    head = (await mei.get(S))["head"]
    await mei.post(f"{S}/cancel", None, 200)
    async with mei.follow(f"{S}/stream?after={head}") as frames:
        assert (await frames.until("agent.message"))[-1]["text"] == "At nine"
