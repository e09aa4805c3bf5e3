"""Who is let in: loopback by default, and otherwise a token or the application's own check."""

import pytest
from fastapi import FastAPI, HTTPException

from tests.kit import Gate, agent_of
from tests.server.live import agui_input, by_header, served
from turnlog import InvalidInput
from turnlog.server import Caller, Limits, create_app

SEND = "/api/sessions/s/messages"
HELLO = {"text": "hello", "wait": True}


async def code_of(client, path, status, **options):
    return (await client.get(path, status, **options))["error"]["code"]


@pytest.mark.parametrize("host", ["127.0.0.1:80", "localhost", "LOCALHOST:3000", "[::1]:8000"])
async def test_a_direct_caller_on_loopback_is_the_operator(host):
    async with served(create_app(agent_of())) as client:
        me = await client.get("/api/me", headers={"host": host})
    assert me == {"user": "default", "operator": True, "agent": "agent"}


async def test_another_host_or_a_proxy_is_refused_without_credentials():
    doubts = [
        {"host": "rebound.example"},
        {"host": "localhost.example:8000"},
        {"host": "127.0.0.1.example"},
        {"x-forwarded-for": "127.0.0.1"},
        {"x-forwarded-proto": "https"},
        {"forwarded": "for=192.0.2.1"},
        {"x-real-ip": "192.0.2.1"},
        {"via": "1.1 proxy"},
        {"x-client-ip": "192.0.2.1"},
        {"x-envoy-expected-rq-timeout-ms": "15000"},
        {"referer": "http://chat.example/"},
        {"referer": "https://chat.example/", "sec-fetch-site": "same-origin"},
        {"origin": "https://chat.example", "sec-fetch-site": "same-origin"},
        {"upgrade-insecure-requests": "1"},
    ]
    async with served(create_app(agent := agent_of("hi"))) as client:
        for headers in doubts:
            assert await code_of(client, "/api/me", 403, headers=headers) == "not_local"
            await client.post("/agui", {}, 403, headers=headers)
            await client.post(SEND, HELLO, 403, headers=headers)
    assert await agent.sessions() == []


async def test_a_browser_that_calls_loopback_itself_is_the_operator():
    listed = {"origin": "https://app.example", "referer": "https://app.example/chat"}
    async with served(create_app(agent_of(), origins=["https://app.example"])) as client:
        for headers in (
            {"upgrade-insecure-requests": "1", "sec-fetch-site": "none"},
            {"referer": "http://localhost:8000/?a=b", "sec-fetch-site": "same-origin"},
            {"origin": "http://[::1]:5173", "sec-fetch-site": "same-origin"},
            listed | {"sec-fetch-site": "cross-site"},
        ):
            assert (await client.get("/api/me", headers=headers))["operator"]
        proxied = listed | {"sec-fetch-site": "same-origin"}
        assert await code_of(client, "/api/me", 403, headers=proxied) == "not_local"


@pytest.mark.parametrize(
    "ends", [{"client": ("192.0.2.1", 9)}, {"server": None}, {"http_version": "1.0"}]
)
async def test_a_connection_that_may_come_from_elsewhere_is_refused(ends):
    app = create_app(agent_of())

    async def elsewhere(scope, receive, send):
        await app(scope | ends, receive, send)

    async with served(elsewhere) as client:
        assert await code_of(client, "/api/me", 403) == "not_local"


@pytest.mark.parametrize("prefix", ["/chat", "", "/%E5%AE%A2%E6%9C%8D/v1"])
async def test_a_mounted_app_needs_credentials_and_works_with_them(prefix):
    def mounting(app):
        outer = FastAPI(lifespan=app.lifespan, openapi_url=None)
        outer.mount(prefix.replace("%E5%AE%A2%E6%9C%8D", "客服"), app)
        return served(outer)

    async with mounting(create_app(agent_of())) as client:
        assert await code_of(client, f"{prefix}/api/me", 403) == "not_local"
    async with mounting(create_app(agent_of("hi"), authenticate=by_header)) as client:
        sent = await client.of("mei").post(f"{prefix}/api/sessions/a%2Fb/messages", HELLO)
        assert (sent["session"], sent["result"]["text"]) == ("a/b", "hi")
        assert await code_of(client, f"{prefix}/nothing", 404) == "http_404"
        async with client.request("GET", f"{prefix}/") as page:
            assert page.content_type == "text/html"


async def test_behind_a_proxy_that_strips_a_prefix_a_token_works():
    async with served(create_app(agent_of("hi"), token="t"), root_path="/outer") as client:
        headers = {"authorization": "Bearer t", "host": "chat.example", "via": "1.1 proxy"}
        assert (await client.post(SEND, HELLO, headers=headers))["result"]["text"] == "hi"


async def test_a_token_is_needed_on_every_operation_even_on_loopback():
    async with served(create_app(agent_of(), token="s3cret")) as client:
        paths = (await client.get("/openapi.json"))["paths"] | {"/agui": {"post": {}}}
        for path, methods in paths.items():
            for method in methods:
                await client.call(method, path.replace("{session}", "s"), 401)
        for wrong in ("Bearer s3cre", "Bearer", "s3cret", "Basic s3cret", "Bearer é"):
            await client.get("/api/me", 401, headers={"authorization": wrong})
        await client.get("/api/me?token=s3cret", 401)
        assert (await client.get("/api/me", headers={"authorization": "bearer s3cret"}))["operator"]


async def test_authenticate_may_be_async_and_a_wrong_one_lets_nobody_in():
    async def authenticate(request):
        match request.headers.get("x-user"):
            case "raises":
                raise RuntimeError("password=hunter2")
            case "truthy":
                return True
            case "nameless":
                return Caller(None)
            case "stringly":
                return Caller("mei", "false")
        return by_header(request)

    async with served(create_app(agent_of(), authenticate=authenticate)) as client:
        assert (await client.of("mei").get("/api/me"))["operator"] is False
        await client.get("/api/me", 401)
        for user in ("raises", "truthy", "nameless", "stringly"):
            assert "hunter2" not in str(await client.of(user).get("/api/me", 500))


async def test_only_our_own_pages_and_the_listed_origins_may_call():
    agent, frontend = agent_of(then="hi"), "http://localhost:3000"
    async with served(create_app(agent, origins=[frontend + "/"])) as client:
        for origin in ("https://other.example", "null", "http://localhost:3001"):
            await client.post(SEND, HELLO, 403, headers={"origin": origin})
        assert await agent.sessions() == []
        await client.post(SEND, HELLO, headers={"origin": client.url})
        asking = {"origin": frontend, "access-control-request-method": "POST"}
        asking["access-control-request-headers"] = "content-type, idempotency-key"
        async with client.request("OPTIONS", "/agui", headers=asking) as preflight:
            assert preflight.ok and preflight.headers["access-control-allow-origin"] == frontend
        async with client.request("POST", SEND, {"origin": frontend}, json=HELLO) as response:
            assert response.ok and response.headers["access-control-allow-origin"] == frontend


@pytest.mark.parametrize(
    "options",
    [
        {"token": ""},
        {"token": "a b"},
        {"origins": ["*"]},
        {"origins": "http://localhost"},
        {"origins": ["localhost:3000"]},
        {"recover_every": 0},
    ],
)
def test_a_setting_that_would_not_do_what_it_says_is_refused(options):
    with pytest.raises(InvalidInput):
        create_app(agent_of(), **options)


async def test_a_bad_body_gets_its_cause_and_stores_nothing():
    async def endless():
        for _ in range(3):
            yield b" " * 150_000

    bodies = [
        (b'{"text": "' + b"x" * 300_000 + b'"}', 413, "too_large"),
        (endless(), 413, "too_large"),
        (b"[" * 100_000, 400, "too_deep"),
        (b'{"text":' + b"[" * 64 + b"]" * 64 + b"}", 400, "too_deep"),
        (b'{"text":' + b"[" * 63 + b"]" * 63 + b"}", 400, "invalid_input"),
        (b'{"text": ', 400, "invalid_json"),
        (b'{"text": NaN}', 400, "invalid_json"),
        (b'{"text": "\xff"}', 400, "invalid_json"),
        (b'{"text": 4}', 400, "invalid_input"),
        (b'{"text": " "}', 400, "invalid_input"),
        (b'{"text": "hi", "user": "mei"}', 400, "invalid_input"),
        (b'{"media": [{"mime_type": "image/png"}]}', 400, "invalid_input"),
    ]
    async with served(create_app(agent := agent_of(), limits=Limits(body_bytes=200_000))) as client:
        for data, status, code in bodies:
            assert (await client.call("POST", SEND, status, data=data))["error"]["code"] == code
    assert await agent.sessions() == []


async def test_a_byte_order_mark_and_half_an_emoji_are_read():
    async with served(create_app(agent := agent_of("hi"))) as client:
        await client.call("POST", SEND, data=b'\xef\xbb\xbf{"text": "a\\ud83d"}')
    assert (await agent.history("s"))[0].text == "a\ufffd"


async def test_an_http_exception_from_authenticate_keeps_its_headers():
    def basic(request):
        raise HTTPException(401, "Sign in.", {"WWW-Authenticate": 'Basic realm="shop"'})

    app = create_app(agent_of(), authenticate=basic)
    async with served(app) as client, client.request("GET", "/api/me") as response:
        assert response.status == 401
        assert response.headers.getall("www-authenticate") == ['Basic realm="shop"']


@pytest.mark.parametrize("lifespan", ["on", "off"])
async def test_a_missing_lifespan_is_reported_once(lifespan, caplog):
    async with served(create_app(agent_of()), lifespan=lifespan) as client:
        await client.get("/api/me")
        await client.get("/api/me")
    assert caplog.text.count("lifespan is not running") == (lifespan == "off")


def test_a_tool_with_no_schema_is_refused_before_any_caller_meets_it():
    def broken(*orders): ...

    with pytest.raises(InvalidInput, match="cannot be given a schema"):
        create_app(agent_of(tools=[broken]))


def rechecking(agent, logins):
    def authenticate(request):
        return logins.get(request.headers.get("x-user") or request.cookies.get("login"))

    limits = Limits(reauthenticate_seconds=0.05)
    return served(create_app(agent, authenticate=authenticate, limits=limits))


@pytest.mark.parametrize("now", [None, Caller("ann"), Caller("bob", operator=True)])
async def test_open_streams_end_when_their_caller_is_no_longer_the_same(now):
    gate, logins = Gate(), {"ann": Caller("ann", operator=True)}
    async with rechecking(agent_of(gate.line("secret")), logins) as client:
        ann = client.of("ann")
        async with ann.request("POST", "/agui", json=agui_input("go")) as run:
            await gate.reached.wait()
            async with ann.follow("/api/sessions/s/stream") as frames:
                logins["ann"] = now
                ends = [await frames.response.text(), await run.text()]
        gate.opened.set()
    assert all('"unauthenticated"' in text.splitlines()[-2] for text in ends)
    assert "RUN_ERROR" in ends[1]


async def test_a_stream_opened_with_a_cookie_ends_so_that_the_browser_shows_its_cookie_again():
    await (agent := agent_of("hi")).run("go", session="s", user="mei")
    async with rechecking(agent, {"mei": Caller("mei")}) as client:
        path = "/api/sessions/s/stream"
        async with client.of("mei").follow(path) as kept:
            async with client.follow(path, headers={"cookie": "login=mei"}) as frames:
                assert "error" not in await frames.response.text()
            await agent.append("later", session="s", user="mei")
            await kept.until("session.status_idle")
            assert (await kept.next())["text"] == "later"
