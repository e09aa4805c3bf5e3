"""The operations that serve a console: the inbox, the changes, notes and timelines."""

import asyncio

import pytest

from tests.kit import agent_of, held_before_building
from tests.server.live import by_header, served
from turnlog import Approve, Message, Middleware, ModelError
from turnlog.feed.worklist import WORKLIST
from turnlog.server import Caller, create_app
from turnlog.stores import MemoryStore
from turnlog.testing import call


def refunding(request):
    text = request.messages[-1].text
    return call("refund", cents=int(text)) if text.isdigit() else "ok"


def names(page):
    return [(item["user"], item["kind"]) for item in page["items"]]


async def test_the_inbox_follows_every_kind_of_change(store_url, shop):
    agent = agent_of(then=refunding, tools=shop.tools, store=store_url)
    for user, text in ("mei", "1"), ("omar", "Hi"), ("lena", "2"), ("kofi", "3"):
        await agent.run(text, session="s", user=user)
    async with served(create_app(agent)) as client:
        first = await client.get("/api/inbox?limit=2")
        assert (names(first), first["total"]) == ([("mei", "approval"), ("lena", "approval")], 3)
        await agent.takeover("s", user="omar", by="ann")
        for text in "Hello?", "Anyone?":
            await agent.run(text, session="s", user="omar")
        await agent.run(Approve(first["items"][0]["id"]), session="s", user="mei")
        await agent.delete("s", user="lena")
        rest = await client.get(f"/api/inbox?cursor={first['next']}")
        assert (names(rest), rest["next"]) == ([("kofi", "approval"), ("omar", "reply")], None)
        assert rest["items"][1]["message"] == "Hello?" and rest["ages"][0]["count"] == 2
        assert names(await client.get("/api/inbox?kind=reply")) == [("omar", "reply")]
        assert names(await client.get("/api/inbox?min_age=3600")) == []
        await agent.append("Ann here", session="s", user="omar", by="ann")
        assert (await client.get("/api/inbox"))["kinds"] == {"approval": 1}
        await client.get("/api/inbox?cursor=nonsense", 400)


async def test_a_page_reads_only_the_logs_that_it_shows(shop, monkeypatch):
    agent, read = agent_of(then=refunding, tools=shop.tools), set()
    for n in range(40):
        await agent.run(str(n) if n % 2 else "Hi", session=f"s{n}")
    original = MemoryStore.read

    async def noting(store, key, after, limit):
        read.add(key.session)
        return await original(store, key, after, limit)

    monkeypatch.setattr(MemoryStore, "read", noting)
    async with served(create_app(agent, recover_every=None)) as client:
        await client.get("/api/inbox?limit=2")
        assert "s39" in read and "s38" not in read  # the list is built from those that wait
        read.clear()
        await client.get("/api/inbox?limit=2")
    assert {name for name in read if name.startswith("s")} == {"s1", "s3"}


async def test_the_inbox_and_the_changes_keep_to_the_caller_and_the_scope(shop):
    def by_tenant(request):
        user, _, tenant = request.headers["x-user"].partition("@")
        return Caller(user, operator=user == "boss", scope={"tenant": tenant})

    agent = agent_of(then=refunding, tools=shop.tools)
    for user, tenant in ("mei", "acme"), ("omar", "acme"), ("lena", "globex"):
        await agent.run("987", session="s", user=user, labels={"tenant": tenant})
    async with served(create_app(agent, authenticate=by_tenant)) as client:
        await client.of("boss@globex").post("/api/sessions/s/notes?user=lena", {"text": "Hm"})
        for caller, users in ("boss@acme", ["mei", "omar"]), ("mei@acme", ["mei"]):
            page = await client.of(caller).get("/api/inbox")
            assert [user for user, _ in names(page)] == users and page["total"] == len(users)
            async with client.of(caller).follow("/api/changes?session=s&owner=lena") as frames:
                changes, *_, size = await frames.until("inbox")
            assert sorted(each["user"] for each in changes["sessions"]) == users
            assert (size["total"], changes["notes"]) == (len(users), 0)
        assert page["items"][0]["wait"]["args"] == {} and "acme" not in str(changes)


async def test_a_partial_page_needs_no_index_and_keeps_to_the_caller(shop, monkeypatch):
    agent = agent_of(then=refunding, tools=shop.tools)
    for user, tenant in ("mei", "acme"), ("omar", "globex"), ("lena", "acme"), ("kofi", "acme"):
        await agent.run("1", session="s", user=user, labels={"tenant": tenant})

    def of_acme(request):
        user = request.headers["x-user"]
        return Caller(user, operator=user == "boss", scope={"tenant": "acme"})

    building = held_before_building(monkeypatch, WORKLIST)
    async with served(create_app(agent, authenticate=of_acme)) as client:
        for caller, users in ("boss", ["mei", "lena"]), ("kofi", ["kofi"]):
            page = await client.of(caller).get("/api/inbox?partial=true&limit=2")
            assert ([user for user, _ in names(page)], page["version"]) == (users, None)
        building.opened.set()
        whole = await client.of("boss").get("/api/inbox")
        async with client.of("boss").follow("/api/changes") as frames:
            *_, size = await frames.until("inbox")
        assert (whole["total"], whole["version"]) == (3, size["version"])
        await client.of("kofi").get("/api/index?name=report", 403)


async def test_notes_are_private_added_once_and_deleted_with_their_session():
    await (agent := agent_of(then="ok")).run("Hi", session="s", user="mei")
    path = "/api/sessions/s/notes?user=mei"
    async with served(create_app(agent, authenticate=by_header)) as client:
        boss, mei = client.of("boss"), client.of("mei")
        await asyncio.gather(*(boss.post(path, {"text": id, "id": id}) for id in "abab"))
        assert sorted(note["text"] for note in (await boss.get(path))["notes"]) == ["a", "b"]
        await boss.post(path, {"text": " "}, 400)
        await mei.post(path, {"text": "Mine"}, 403)
        for private in path, "/api/sessions/s/export", "/api/tools":
            await mei.get(private, 403)
        await agent.delete("s", user="mei")
        await agent.run("Hi", session="s", user="mei")
        assert await boss.get(path) == {"notes": []}


async def test_a_timeline_accounts_for_all_of_a_turn(shop):
    class Slow(Middleware):
        async def on_agent(self, ctx, inputs, next):
            result = await next(inputs)
            await asyncio.sleep(0.1)
            return result

    busy = ModelError("Slow down", "rate", status=429)
    clerk = agent_of(busy, call("refund", cents=5), "Inner", name="clerk", tools=shop.tools)
    agent = agent_of(call("clerk", task="Pay"), "Outer", tools=[clerk], middleware=[Slow()])
    [wait] = (await agent.run(Message.user("Go"), session="s", user="mei")).pending
    result = await agent.run(Approve(wait.id), session="s", user="mei")
    path = "/api/sessions/s/timeline?user=mei"
    async with served(create_app(agent, authenticate=by_header)) as client:
        timeline, own = await client.of("boss").get(path), await client.of("mei").get(path)
        await client.of("boss").get(f"{path}&turn=2", 400)

    def kinds(timeline, depth):
        spans = timeline["spans"]
        return [s["kind"] for s in spans if s["depth"] == depth and s["kind"] != "other"]

    assert kinds(timeline, 0) == ["model", "agent", "model"]
    assert kinds(timeline, 1) == ["attempt", "backoff", "model", "wait", "tool", "model"]
    assert timeline["input_tokens"] == result.usage.input_tokens
    reached = timeline["start"]
    for span in (each for each in timeline["spans"] if not each["depth"]):
        assert span["start"] - reached <= 0.05
        reached = max(reached, span["end"])
    assert reached == pytest.approx(timeline["end"], abs=0.05)
    assert kinds(own, 0) == ["model", "tool", "model"] and kinds(own, 1) == []
