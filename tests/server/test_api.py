"""The session API: its verbs, its names, its limits and its document."""

import asyncio
from urllib.parse import quote

import jsonschema
import pytest
from openapi_spec_validator import validate

from tests.kit import Gate, Process, agent_of, statuses, texts
from tests.server.live import by_header, served
from turnlog import Middleware, ModelError, Thinking
from turnlog.server import Limits, create_app
from turnlog.testing import call

S = "/api/sessions/s"


def say(text="go"):
    return {"text": text, "wait": True}


async def ended(client, accepted):
    async with client.follow(f"{S}/stream?after={accepted['after']}") as frames:
        return (await frames.until("session.status_idle"))[-1]["result"]


async def test_a_turn_outlives_its_request_and_its_follower(shop):
    async with served(create_app(agent_of(call("slow"), "done", tools=shop.tools))) as client:
        accepted = await client.post(f"{S}/messages", {"text": "go"}, 202)
        assert (accepted["turn"], accepted["result"]) == (1, None)
        async with client.follow(f"{S}/stream") as frames:
            await frames.until("agent.tool_use")
        assert (await client.get(S))["status"] == "running"
        shop.gate.opened.set()
        assert (await ended(client, accepted))["text"] == "done"


async def test_a_retried_post_starts_one_turn():
    agent = agent_of((gate := Gate()).line("first"), "second")
    async with served(create_app(agent)) as client:

        def post(key):
            return client.post(f"{S}/messages", {"text": "go"}, headers={"idempotency-key": key})

        first = await post("k")
        assert await post("k") == first  # at once, though the turn holds the session
        gate.opened.set()
        await ended(client, first)
        await asyncio.gather(*(post("other") for _ in range(4)))
        late = await post("k")
    assert (late["turn"], late["result"]["text"]) == (1, "first")
    assert await texts(agent) == ["go", "first", "go", "second"]


async def test_answers_edit_deny_provide_and_repeat(shop):
    calls = [call("refund", cents=500), call("refund", cents=9), call("pick_date")]
    async with served(create_app(agent := agent_of(calls, "done", tools=shop.tools))) as client:
        await client.post(f"{S}/messages", say())
        a, b, c = (wait["id"] for wait in (await client.get("/api/waiting"))["waiting"])
        await client.post(f"{S}/messages", {"text": "x", "if_pending": "raise"}, 409)
        for wrong in ({"id": a, "args": {"cents": "lots"}}, {"id": c}, {"id": "call_0"}):
            await client.post(f"{S}/answers", {"answers": [{"type": "approve"} | wrong]}, 409)
        answers = [
            {"type": "approve", "id": a, "args": {"cents": 5}},
            {"type": "deny", "id": b, "reason": "twice"},
            {"type": "provide", "id": c, "output": {"day": 3}},
        ]
        for _ in range(2):
            done = await client.post(f"{S}/answers", {"answers": answers, "wait": True})
            assert done["result"]["text"] == "done"
    assert shop.ran == ["refund 5"]
    assert await statuses(agent) == [("refund", "ok"), ("refund", "denied"), ("pick_date", "ok")]


async def test_a_message_that_cancels_a_wait_reports_its_own_turn(shop):
    agent = agent_of(call("refund", cents=5), Gate().line("never"), tools=shop.tools)
    async with served(create_app(agent)) as client:
        await client.post(f"{S}/messages", say())
        accepted = await client.post(f"{S}/messages", {"text": "no", "if_pending": "cancel"})
        assert (accepted["turn"], accepted["result"]) == (2, None)
        assert await client.post(f"{S}/cancel") == {"cancelled": True}
        assert (await ended(client, accepted))["reason"] == "cancelled"


async def test_steer_reaches_the_next_step(shop):
    agent = agent_of(call("slow"), "done", tools=shop.tools)
    async with served(create_app(agent)) as client:
        accepted = await client.post(f"{S}/messages", {"text": "go"})
        await shop.gate.reached.wait()
        await client.post(f"{S}/steer", {"text": "in French"}, 204)
        shop.gate.opened.set()
        await ended(client, accepted)
    assert agent.model.requests[1].messages[-1].text == "in French"


async def test_continue_tries_a_failed_turn_again():
    async with served(create_app(agent_of(ModelError("no", "quota"), "yes"))) as client:
        await client.post(f"{S}/messages", say(), 502)
        assert (await client.post(f"{S}/continue", {"wait": True}))["result"]["text"] == "yes"


async def test_what_a_guard_blocks_is_reported_and_not_stored():
    class Guard(Middleware):
        async def on_agent(self, ctx, inputs, next):
            ctx.stop("off topic")

    async with served(create_app(agent_of(middleware=[Guard()]))) as client:
        blocked = await client.post(f"{S}/messages", {"text": "go"})
        assert (blocked["turn"], blocked["result"]["stop_reason"]) == (0, "off topic")
        await client.get(S, 404)


async def test_fork_delete_and_pages_of_sessions(store_url):
    async with served(create_app(agent := agent_of(then="hi", store=store_url))) as client:
        for text in "ab":
            await client.post(f"{S}/messages", say(text))
        assert await client.post(f"{S}/fork", {"turn": 2, "to": "t"}, 201) == {"session": "t"}
        assert await texts(agent, "t") == ["a", "hi"]
        await client.post(f"{S}/fork", {"to": "t"}, 400)
        copy = (await client.post(f"{S}/fork"))["session"]
        first = await client.get("/api/sessions?limit=2")
        rest = await client.get(f"/api/sessions?limit=2&cursor={first['next']}")
        names = [info["session"] for info in first["sessions"] + rest["sessions"]]
        assert sorted(names) == sorted(["s", "t", copy]) and rest["next"] is None
        await client.call("DELETE", S, 204)
        await client.call("DELETE", S, 404)
        for query in ("limit=0", "limit=x", "cursor=x", "cursor=%C3%A9", "status=asleep"):
            await client.get(f"/api/sessions?{query}", 400)


async def test_a_session_may_have_any_name():
    names = ["a/b", "a%2Fb", "/", "s/events", "会话 😀", "a\nb\x00", "?#&+=", "字" * 4096]
    async with served(create_app(agent := agent_of(then="hi"))) as client:
        for name in names:
            path = f"/api/sessions/{quote(name, safe='')}"
            await client.post(f"{path}/messages", say(name))
            assert (await client.get(path))["session"] == name
            assert await texts(agent, name) == [name, "hi"]
        for name in ("", ".", ".."):
            await client.post(f"/api/sessions/-/messages?session={name}", say())
            assert await texts(agent, name) == ["go", "hi"]
        await client.get("/api/sessions/%FF", 400)
        await client.get(f"/api/sessions/{'x' * 4097}", 400)


async def test_runs_are_limited_for_each_user_and_in_all_until_they_end():
    agent = agent_of(then=(gate := Gate()).line("hi"))
    app = create_app(agent, authenticate=by_header, limits=Limits(runs=2, runs_per_user=1))
    async with served(app) as client:
        mei = client.of("mei")
        accepted = await mei.post(f"{S}/messages", {"text": "go"})
        await mei.post("/api/sessions/t/messages", {"text": "go"}, 429)
        await client.of("omar").post(f"{S}/messages", {"text": "go"})
        await client.of("lena").post(f"{S}/messages", {"text": "go"}, 429)
        gate.opened.set()
        await ended(mei, accepted)
        await mei.post("/api/sessions/t/messages", say())


async def test_a_store_failure_is_a_503_that_quotes_nothing():
    (store := Process()).dead = True
    async with served(create_app(agent_of(store=store))) as client:
        for failure in (await client.get(S, 503), await client.post(f"{S}/messages", say(), 503)):
            assert "dead" not in str(failure)


async def test_the_document_is_valid_and_every_operation_does_as_it_says(shop):
    first = [Thinking("hm"), "Well.", call("refund", cents=5), call("pick_date")]
    agent = agent_of(first, then=call("respond", content="done"), tools=shop.tools)
    async with served(create_app(agent)) as client:
        validate(document := await client.get("/openapi.json"))
        untried = {(m, path) for path, methods in document["paths"].items() for m in methods}

        def check(value, content):
            schema = next(iter(content.values()))["schema"]
            jsonschema.validate(value, schema | {"components": document["components"]})

        async def attempt(method, path, body=None):
            path = path if path.startswith("/api") else "/api/sessions/{session}" + path
            untried.discard((method, path))
            operation = document["paths"][path][method]
            (status, response), (_, refusal) = operation["responses"].items()
            url = path.replace("{session}", "s") + ("?user=default" if "/user" in path else "")
            url = url.replace("search", "search?q=well").replace("timers", "timers?key=k")
            if body:
                check(body, operation["requestBody"]["content"])
            if url.endswith(("stream", "changes")):
                async with client.follow(url) as frames:
                    check(await frames.next(), response["content"])
                return None
            if url.endswith(".csv"):
                async with client.request(method, url) as table:
                    assert [table.content_type] == list(response["content"])
                return None
            reply = await client.call(method, url, int(status), json=body)
            assert (reply is None) == ("content" not in response)
            if reply:
                check(reply, response["content"])
            check(await client.call(method, url, 403, headers={"via": "x"}), refusal["content"])
            return reply

        picture = {"type": "media", "mime_type": "image/png", "data": "aGk="}
        sent = await attempt("post", "/messages", say() | {"media": [picture]})
        a, b = (wait["id"] for wait in sent["result"]["pending"])
        for path in ("/api/me", "/api/sessions", "/api/search", "/api/waiting", ""):
            await attempt("get", path)
        await attempt("post", "/notes", {"text": "Called back"})
        await attempt("get", "/api/index")
        for path in ("/api/inbox", "/api/changes", "/api/tools", "/notes", "/timeline", "/export"):
            await attempt("get", path)
        answers = [{"type": "approve", "id": a}, {"type": "provide", "id": b, "output": 1}]
        await attempt("post", "/answers", {"answers": answers, "wait": True})
        for path in ("/continue", "/cancel", "/fork", "/takeover", "/handback"):
            await attempt("post", path)
        for path in ("/steer", "/replies"):
            await attempt("post", path, {"text": "hi"})
        await attempt("post", "/timers", {"text": "Ask", "after": 60, "key": "k"})
        for path in ("/timers", "/unresolved", "/api/unresolved"):
            await attempt("get", path)
        await attempt("delete", "/timers")
        await attempt("post", "/notices", {"text": "Shipped"})
        await attempt("post", "/feedback", {"rating": "up", "comment": "Quick"})
        for path in ("/messages", "/conversation", "/events", "/stream", "/feedback", "/requests"):
            await attempt("get", path)
        await attempt("post", "/api/feed", {"name": "audit"})
        await attempt("post", "/labels", {"labels": {"tenant": "acme"}})
        first = (await client.get("/api/sessions/s/messages"))["messages"][0]
        await attempt("post", "/redactions", {"message_id": first["id"]})
        await attempt("get", "/api/user/export")
        for path in ("/usage", "/api/usage", "/api/report", "/api/report.csv"):
            await attempt("get", path)
        await attempt("delete", "")
        await attempt("delete", "/api/user")
    assert not untried


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/x", 404), ("PUT", S, 405)])
async def test_a_wrong_route_gets_the_same_kind_of_error(method, path, status):
    async with served(create_app(agent_of())) as client:
        assert (await client.call(method, path, status))["error"]["code"] == f"http_{status}"
