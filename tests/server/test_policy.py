"""What an end user sees and may answer, through every door."""

import asyncio
import json

import pytest

from tests.kit import Gate, agent_of
from tests.server.live import agui_input, by_header, served
from turnlog import (
    Context,
    InvalidInput,
    Message,
    ModelError,
    Reply,
    Source,
    Suspend,
    Text,
    Thinking,
)
from turnlog.server import Policy, create_app
from turnlog.testing import call

S = "/api/sessions/s"
SECRETS = ["THOUGHT", "ORDER", "shipped", "441744174417", "NOTE", "TASK", "FINDING", "PROGRESS"]


def say(text="go"):
    return {"text": text, "wait": True}


def serving(agent, **policy):
    return served(create_app(agent, authenticate=by_header, policy=Policy(**policy)))


async def everything_seen(client, query=""):
    paths = [f"{S}{part}" for part in ("", "/messages", "/events")] + ["/api/waiting"]
    seen = [await client.get(path + query) for path in [*paths, "/api/sessions"]]
    async with client.follow(f"{S}/stream{query}") as frames:
        return json.dumps([seen, await frames.until("session.status_idle")])


async def secretive(shop):
    async def report(ctx: Context) -> None:
        ctx.progress("PROGRESS")

    child = agent_of("FINDING", name="child")
    calls = [call("lookup", order="ORDER"), call("child", task="TASK"), call("report")]
    first = [Thinking("THOUGHT", {"signature": "OPAQUE"}), Text("One moment.", {"k": "OPAQUE"})]
    script = first + calls, call("refund", cents=441744174417)
    agent = agent_of(*script, tools=[*shop.tools, child, report])
    await agent.append(Message("system", (Text("NOTE"),)), session="s", user="mei")
    return agent


def among(seen):
    return [secret for secret in SECRETS if secret in seen]


async def test_an_end_user_sees_text_names_and_waits_and_an_operator_everything(shop):
    async with serving(await secretive(shop)) as client:
        sent = json.dumps(await client.of("mei").post(f"{S}/messages", say()))
        seen = sent + await everything_seen(client.of("mei"))
        whole = await everything_seen(client.of("boss"), "?user=mei")
    assert among(seen) == []
    assert all(word in seen for word in ("One moment.", "lookup", "Refunds need a manager"))
    assert among(whole) == SECRETS[:-1]  # progress is never stored
    assert "OPAQUE" not in seen + whole


async def test_an_end_user_sees_no_more_over_ag_ui(shop):
    async with serving(await secretive(shop)) as client:
        response = await client.of("mei").request("POST", "/agui", json=agui_input("go"))
        seen = await response.text()
    assert "refund" in seen and among(seen) == []


@pytest.mark.parametrize(
    ("policy", "shown"),
    [
        ({"arguments": ["lookup"]}, ["ORDER"]),
        ({"results": ["child"]}, ["FINDING"]),
        ({"answer": ["refund"]}, ["441744174417"]),
        ({"reasoning": True}, ["THOUGHT"]),
        ({"arguments": True}, ["ORDER", "441744174417", "TASK"]),
    ],
)
async def test_the_application_shows_more_tool_by_tool(shop, policy, shown):
    async with serving(await secretive(shop), **policy) as client:
        await client.of("mei").post(f"{S}/messages", say())
        assert among(await everything_seen(client.of("mei"))) == shown


async def test_an_end_user_cannot_answer_their_own_refund_and_their_chat_goes_on(shop):
    agent = agent_of([call("refund", cents=5), call("pick_date")], "done", tools=shop.tools)
    async with serving(agent) as client:
        mei, boss = client.of("mei"), client.of("boss")
        refund, date = (await mei.post(f"{S}/messages", say()))["result"]["pending"]
        assert not refund["answerable"] and not date["answerable"]
        answers = [
            {"type": "approve", "id": refund["id"]},
            {"type": "provide", "id": date["id"], "output": "Monday"},
        ]
        for answer in [*answers, {"type": "deny", "id": refund["id"]}]:
            await mei.post(f"{S}/answers", {"answers": [answer]}, 403)
        queued = await mei.post(f"{S}/messages", say("any news?"))
        assert queued["result"]["reason"] == "suspended" and shop.ran == []
        await boss.post(f"{S}/answers?user=mei", {"answers": answers, "wait": True})
    assert shop.ran == ["refund 5"]
    assert agent.model.requests[-1].messages[-1].text == "any news?"
    log = await agent.events("s", user="mei")
    assert [event.answer.by for event in log if event.type == "answered"] == ["boss", "boss"]


async def test_an_answer_sent_before_its_call_waits_is_still_not_the_users_to_give():
    gate, refused = Gate(), asyncio.Event()

    async def check_payment() -> str:
        await gate.hold()
        raise Suspend("The bank will confirm")

    agent = agent_of(call("check_payment"), "paid", tools=[check_payment])
    watch = agent.store.watch

    def noting_waiters(key, wake):
        if not key.part:
            refused.set()
        return watch(key, wake)

    agent.store.watch = noting_waiters
    async with serving(agent) as client:
        await client.of("mei").post(f"{S}/messages", {"text": "go"})
        await gate.reached.wait()
        id = (await agent.history("s", user="mei"))[-1].calls[0].id
        early = {"answers": [{"type": "provide", "id": id, "output": "paid"}]}
        answering = asyncio.create_task(client.of("mei").post(f"{S}/answers", early, 403))
        await refused.wait()
        gate.opened.set()
        await answering
    assert len(await agent.pending("s", user="mei")) == 1


async def test_an_end_user_answers_the_tools_that_the_policy_names(shop):
    agent = agent_of(call("pick_date"), "booked", tools=shop.tools)
    async with serving(agent, answer=["pick_date"]) as client:
        mei = client.of("mei")
        [wait] = (await mei.post(f"{S}/messages", say()))["result"]["pending"]
        answer = {"type": "provide", "id": wait["id"], "output": "Monday"}
        await mei.post(f"{S}/answers", {"answers": [answer | {"by": "boss"}]}, 400)
        done = await mei.post(f"{S}/answers", {"answers": [answer], "wait": True})
    assert wait["answerable"] and done["result"]["text"] == "booked"


@pytest.mark.parametrize(("allowed", "status", "stored"), [(False, 403, 2), (True, 204, 3)])
async def test_steering_passes_no_guard_so_an_end_user_needs_leave(allowed, status, stored):
    await (agent := agent_of("hi")).run("go", session="s", user="mei")
    async with serving(agent, steer=allowed) as client:
        await client.of("mei").post(f"{S}/steer", {"text": "psst"}, status)
    assert len(await agent.history("s", user="mei")) == stored


async def test_an_end_user_reaches_only_their_own_sessions(shop):
    agent = agent_of(call("refund", cents=5), tools=shop.tools)
    await agent.run("private", session="s", user="mei")
    before = await agent.events("s", user="mei")
    bodies = {"messages": say(), "steer": {"text": "x"}, "replies": {"text": "x"}}
    bodies["answers"] = {"answers": [{"type": "deny", "id": "call_1"}]}
    async with serving(agent) as client:
        omar = client.of("omar")
        assert (await omar.get("/api/sessions"))["sessions"] == []
        assert (await omar.get("/api/waiting"))["waiting"] == []
        for path, methods in (await client.get("/openapi.json"))["paths"].items():
            for method in methods if path != "/api/me" else ():
                body = bodies.get(path.split("/")[-1], {})
                await omar.call(
                    method, path.replace("{session}", "s") + "?user=mei", 403, json=body
                )
        for part in ("", "/messages", "/events", "/stream"):
            await omar.get(S + part, 404)
        await client.of("mei").get(f"{S}/events?child=call_1", 403)
        for part in ("takeover", "replies", "handback"):
            await client.of("mei").post(f"{S}/{part}", bodies.get(part), 403)
    assert await agent.events("s", user="mei") == before


async def test_a_providers_words_about_a_failure_are_for_operators():
    agent = agent_of(ModelError("account ACME-7 is closed", "auth"))
    async with serving(agent) as client:
        failure = await client.of("mei").post(f"{S}/messages", say(), 502)
        assert failure["error"]["code"] == "model_auth"
        assert "ACME" not in str(failure) + await everything_seen(client.of("mei"))
        assert "ACME" in await everything_seen(client.of("boss"), "?user=mei")


def test_a_bare_name_is_not_taken_for_a_list_of_letters():
    with pytest.raises(InvalidInput, match="list of tool names"):
        Policy(answer="refund")


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("results", [[], ["search"], True])
async def test_a_cited_passage_is_shown_only_with_its_tools_results(shop, results, terminal):
    def search() -> Source:
        return Source("PASSAGE", "HEADING", "https://wiki.example/ADDRESS", "a")

    said = call("respond", content="Yes [^a].") if terminal else Text("Yes [^a].")
    own = Source("QUOTE", "News", "https://news.example"), Source("CHUNK", "Prices", "gs://BUCKET")
    script = [call("search"), Reply((said,), sources=own)] * 2
    agent = agent_of(*script, tools=[search, shop.respond])
    async with serving(agent, results=results) as client:
        mei = client.of("mei")
        sent = json.dumps(await mei.post(f"{S}/messages", say()))
        parts = [json.dumps(await mei.get(f"{S}/{part}")) for part in ("messages", "events")]
        streamed = await (await mei.request("POST", "/agui", json=agui_input("go"))).text()

    for seen in sent, *parts, streamed:
        assert all(word in seen for word in ("QUOTE", "Prices"))
        assert {word in seen for word in ("PASSAGE", "HEADING", "ADDRESS")} == {bool(results)}
        assert {word in seen for word in ("CHUNK", "BUCKET")} == {results is True}
