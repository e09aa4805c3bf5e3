"""A caller with a scope reaches no other tenant's sessions, by any route."""

import pytest

from tests.kit import agent_of
from tests.server.live import agui_input, served
from turnlog.server import Caller, Limits, create_app
from turnlog.server.api import OPERATIONS
from turnlog.testing import call

BODIES = {
    "notices": {"text": "Hi"},
    "timers": {"text": "Hi", "after": 5},
    "redactions": {"message_id": "msg_1"},
    "messages": {"text": "Hi"},
    "notes": {"text": "Hi"},
    "steer": {"text": "Hi"},
    "replies": {"text": "Hi"},
    "answers": {"answers": [{"type": "approve", "id": "call_1"}]},
    "labels": {"labels": {"tenant": "acme"}},
}


def by_tenant(request):
    user, _, tenant = request.headers["x-user"].partition("@")
    return Caller(user, operator=user == "boss", scope={"tenant": tenant} if tenant else None)


@pytest.fixture
async def site(shop):
    agent = agent_of(call("refund", cents=5), then="Hello", tools=shop.tools)
    async with served(create_app(agent, authenticate=by_tenant)) as client:
        body = {"text": "A secret", "wait": True}
        await client.of("mei@globex").post("/api/sessions/s/messages", body)
        yield agent, client


async def listed(client, query=""):
    return [each["session"] for each in (await client.get(f"/api/sessions{query}"))["sessions"]]


async def test_no_route_reaches_another_tenants_session(site):
    agent, client = site
    before, boss = await agent.export("s", user="mei"), client.of("boss@acme")
    for op in OPERATIONS:
        if "{session}" in op.path:
            path, _, last = op.path.replace("{session}", "s").rpartition("/")
            body = BODIES.get(last, {}) if op.method == "POST" else None
            await boss.call(op.method, f"{path}/{last}?user=mei", 404, json=body)
    assert (await boss.get("/api/waiting"))["waiting"] == []
    for caller in boss, client.of("mei"):
        await caller.post("/api/feed", {"name": "audit"}, 403)
    for tenant, count in ("acme", 0), ("globex", 1):
        page = await client.of(f"boss@{tenant}").get("/api/search?q=secret")
        assert len(page["sessions"]) == count
    assert await listed(boss) == await listed(boss, "?label=tenant:globex") == []
    assert await agent.export("s", user="mei") == before
    assert await listed(client.of("boss@globex")) == await listed(client.of("boss")) == ["s"]


@pytest.mark.parametrize("messages", [agui_input("Hi")["messages"], []])
async def test_agui_keeps_to_the_scope(site, messages):
    agent, client = site
    before, body = await agent.export("s", user="mei"), agui_input("") | {"messages": messages}
    async with client.of("mei@acme").request("POST", "/agui", json=body) as response:
        text = await response.text()
    assert "secret" not in text and "refund" not in text
    assert await agent.export("s", user="mei") == before


async def test_a_session_begun_over_agui_gets_the_scope(site):
    _, client = site
    async with client.of("li@acme").request("POST", "/agui", json=agui_input("Hi")) as response:
        assert "RUN_FINISHED" in await response.text()
    [found] = (await client.of("boss@acme").get("/api/sessions"))["sessions"]
    assert (found["user"], found["labels"]) == ("li", {"tenant": "acme"})


async def test_an_operator_cannot_act_as_another_tenants_user(site):
    _, client = site
    await client.of("boss@acme").post("/api/sessions/new/messages?user=mei", {"text": "Hi"}, 404)
    await client.of("boss@globex").post("/api/sessions/new/messages?user=mei", {"text": "Hi"}, 202)


async def test_an_end_user_keeps_unlabeled_sessions_and_sees_no_labels(site):
    agent, client = site
    await agent.append("From before", session="old", user="mei")
    mei, boss = client.of("mei@globex"), client.of("boss@globex")
    assert (await listed(mei), await listed(boss)) == (["old", "s"], ["s"])
    await mei.get("/api/sessions/old/messages")

    await boss.post("/api/sessions/s/labels?user=mei", {"labels": {"risk": "high"}})
    assert await listed(boss, "?label=risk:high&reason=suspended&since=2020-01-01") == ["s"]
    assert "risk" not in str(await mei.get("/api/sessions"))
    await mei.get("/api/sessions?label=risk:high", 403)
    await mei.post("/api/sessions/s/labels", {"labels": {"risk": "low"}}, 403)
    await boss.get("/api/sessions?since=yesterday", 400)


async def test_users_of_one_name_in_two_tenants_have_limits_of_their_own():
    limits = Limits(requests_per_second=0.001)  # one request, and then none for a long time
    async with served(create_app(agent_of(), authenticate=by_tenant, limits=limits)) as client:
        await client.of("mei@acme").get("/api/sessions")
        await client.of("mei@acme").get("/api/sessions", 429)
        await client.of("mei@globex").get("/api/sessions")
