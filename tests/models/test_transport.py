"""Connections, limits, keys and proxies."""

import asyncio
import base64
import errno
import gzip
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
import traceback

import pycurl
import pytest

from tests.models.conversation import Heard, answer, ask, error_of
from tests.models.mock import Fail, MockProvider, Raw, Say
from tests.models.streams import aws_frame, chunk, sse
from turnlog.loops import background_loop
from turnlog.models import Deltas, OpenAIChat, resolve
from turnlog.models.proxies import proxy_for

KEY = "sk-a-secret-key"


async def test_one_connection_serves_request_after_request(provider, model):
    provider.script("One.", Fail(500), "Two.")
    assert [(await answer(model)).text for _ in range(2)] == ["One.", "Two."]
    assert len({request.port for request in provider.requests}) == 1


async def test_a_kept_connection_that_the_server_closes_costs_no_attempt(provider):
    def hang_up(request):
        raise ConnectionError

    provider.script("One.", hang_up, "Two.", hang_up, hang_up)
    model = provider.model()

    assert [(await ask(model)).text for _ in range(2)] == ["One.", "Two."]
    assert (await error_of(ask(model))).kind == "unavailable"


async def test_a_closed_model_can_be_used_again(provider, model):
    provider.script("One.", "Two.")
    await ask(model)
    await model.aclose()
    assert (await ask(model)).text == "Two."


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "bedrock"])  # a last event
@pytest.mark.parametrize("end", ["stall", "drop"])
async def test_a_whole_reply_stands_though_its_stream_never_closes(provider, model, end):
    provider.script(lambda request: Raw(request.frames("Whole."), end))
    assert (await asyncio.wait_for(ask(model), 30)).text == "Whole."


async def test_text_is_passed_on_before_the_reply_ends(provider):
    seen = threading.Event()

    class Watcher(Deltas):
        def text(self, piece):
            seen.set()

    provider.script(Raw([*sse(chunk(content="a")), seen, *sse(chunk("stop"))]))
    assert (await asyncio.wait_for(ask(provider.model(), deltas=Watcher()), 30)).text == "a"


async def test_a_slow_stream_may_outlast_the_timeout_but_comments_are_silence(provider):
    def paced(frame):
        for _ in range(50):
            yield frame
            provider.stopping.wait(0.03)
        yield from sse(chunk("stop"))

    provider.script(Raw(paced(sse(chunk(content="a"))[0])), Raw(paced(b": waiting\n\n")))

    assert (await ask(provider.model(timeout=1.2))).text == "a" * 50
    assert "nothing arrived" in str(await error_of(ask(provider.model(timeout=0.2))))


@pytest.mark.parametrize("drip", ["", " "])
async def test_deltas_that_add_nothing_are_silence(provider, protocol, drip):
    def dripping(request):
        frames = request.frames(Say("a@", piece=1))
        at = next(at for at, frame in enumerate(frames) if b'"@"' in frame)
        yield from frames[:at]
        empty = frames[at].replace(b'"@"', f'"{drip}"'.encode())
        if protocol == "bedrock":
            empty = aws_frame("contentBlockDelta", {"delta": {"text": drip}})
        while not provider.stopping.wait(0.01):
            yield empty

    provider.script(lambda request: Raw(dripping(request)))
    asking = ask(provider.model(protocol, timeout=0.2))
    assert "nothing arrived" in str(await asyncio.wait_for(error_of(asking), 30))


async def test_more_than_a_hundred_requests_run_at_once(provider):
    everyone = threading.Barrier(120, timeout=60)
    provider.default = lambda request: f"Number {everyone.wait()}"
    model = provider.model()
    replies = await asyncio.gather(*[ask(model) for _ in range(120)])
    assert len({reply.text for reply in replies}) == 120


async def test_requests_past_the_limit_wait_their_turn(provider):
    provider.default = "Fine."
    model = provider.model(max_concurrency=3)
    await asyncio.gather(*[ask(model) for _ in range(20)])
    assert len({request.port for request in provider.requests}) == 3


async def test_a_cancelled_request_frees_its_place(provider):
    provider.script(Raw(sse(chunk(content="a")), "stall"), "Next.")
    model, heard = provider.model(max_concurrency=1), Heard()
    first = asyncio.create_task(ask(model, deltas=heard))
    while not heard.said:
        await asyncio.sleep(0.005)
    first.cancel()
    assert (await ask(model)).text == "Next."


async def test_one_hint_slows_every_request(provider):
    provider.script(Fail(429, headers={"Retry-After": "0.3"}), "Fine.")
    model = provider.model()

    await error_of(ask(model))
    await ask(model)

    assert provider.requests[1].time - provider.requests[0].time >= 0.3


@pytest.mark.parametrize(
    "reply",
    [
        Fail(401, {"error": {"message": f"Incorrect key: {KEY}", "code": KEY}}),
        Fail(500, b"x" * 1990 + KEY.encode()),
        Fail(200, KEY.encode()),
        Fail(307, headers={"Location": f"/elsewhere?key={KEY}"}),
        Fail(200, headers={"Bad header": KEY}),
        Raw(sse({"type": "error", "error": {"message": KEY}})),
        Raw(sse(KEY)),
    ],
)
async def test_an_echoed_key_is_in_no_error(provider, protocol, reply, caplog):
    caplog.set_level("DEBUG")
    provider.script(reply)
    model = provider.model(protocol, api_key=f" {KEY}\n")

    error = await error_of(ask(model))

    shown = [*traceback.format_exception(error), repr(error), repr(vars(model)), caplog.text]
    assert KEY[:8] not in "".join(shown)
    assert error.__context__ is None
    assert any(value.endswith(KEY) for value in provider.requests[0].headers.values())


async def test_a_key_that_cannot_be_a_header_is_not_shown(provider):
    error = await error_of(ask(provider.model(api_key=f"{KEY}\nX-Other: 1")))
    assert (error.kind, KEY in str(error), provider.requests) == ("auth", False, [])


async def test_a_redirect_is_not_followed(provider, model):
    with MockProvider() as elsewhere:
        provider.script(Fail(307, headers={"Location": f"{elsewhere.url}/v1/chat/completions"}))
        assert "redirect" in str(await error_of(answer(model)))
        assert elsewhere.requests == []


async def test_the_environments_key_is_not_sent_to_another_host(pointed, protocol):
    with MockProvider(Fail(401)) as other:
        error = await error_of(ask(other.model(protocol, api_key=None)))
    assert "mock-api-key" not in str(other.requests[0].headers)
    assert "Pass api_key=" in str(error)


async def test_headers_replace_the_usual_ones(pointed):
    pointed.script("Fine.")
    await ask(OpenAIChat("any", headers={"authorization": "Basic abc", "X-Team": "blue"}))
    headers = pointed.requests[0].headers
    assert (headers["authorization"], headers["x-team"]) == ("Basic abc", "blue")


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_a_proxy_is_used_unless_the_host_is_exempt(provider, monkeypatch, variable):
    provider.script("Direct.")
    with MockProvider("Proxied.") as proxy:
        monkeypatch.setenv(variable, proxy.url.replace("//", "//me:se@c r%2Fet@"))
        assert (await ask(provider.model())).text == "Proxied."
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await ask(provider.model())).text == "Direct."

    (request,) = proxy.requests
    assert request.path == f"{provider.url}/v1/chat/completions"
    assert request.headers["proxy-authorization"][6:] == base64.b64encode(b"me:se@c r/et").decode()


@pytest.mark.parametrize(
    ("exempt", "url", "direct"),
    [
        ("127.0.0.0/8", "http://127.0.0.1:80", True),
        ("a.example, 127.0.0.0/8", "http://localhost", True),
        ("10.0.0.0/8", "http://127.0.0.1", False),
        ("10.0.0.0/8", "http://10.example", False),
        ("::1", "http://[::1]:8000", True),
        ("fd00::/8", "http://[fd00::7]", True),
        ("*.Corp.example", "http://llm.corp.example", True),
        ("*.corp.example", "http://notcorp.example", False),
        ("a.example,*", "http://b.example", True),
    ],
)
def test_no_proxy_is_read_in_all_its_forms(monkeypatch, exempt, url, direct):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.example")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert (proxy_for(url) is None) == direct


async def test_a_refusal_by_way_of_a_proxy_names_the_proxy(provider, monkeypatch):
    with MockProvider(Fail(403, b"Forbidden")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert "The proxy 127.0.0.1 may be" in str(await error_of(ask(provider.model())))


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_function_gives_a_fresh_token_for_each_request(provider, asynchronous):
    tokens = iter(["first-token", "second-token"])

    async def later():
        return next(tokens)

    provider.script("Fine.", Fail(401, b"second-token has expired"))
    model = provider.model(provider="azure", api_key=later if asynchronous else tokens.__next__)

    await ask(model)
    error = await error_of(ask(model))

    sent = [request.headers["authorization"] for request in provider.requests]
    assert sent == ["Bearer first-token", "Bearer second-token"]
    assert "[redacted] has expired" in str(error)


@pytest.mark.parametrize("function", [lambda: None, lambda: 1 / 0, lambda: "a\nb"])
async def test_a_function_that_gives_no_key_is_named(provider, function):
    error = await error_of(ask(provider.model(api_key=function)))
    assert (error.kind, "function in api_key=" in str(error)) == ("auth", True)


async def test_a_token_server_that_is_down_for_a_moment_is_asked_again(provider):
    outages = [ConnectionRefusedError()]

    def token():
        if outages:
            raise outages.pop()
        return "the-token"

    provider.script("Fine.")
    assert (await answer(provider.model(api_key=token))).text == "Fine."


@pytest.fixture
def secure(tmp_path):
    """A provider behind TLS, whose certificate is `server.pem`."""
    pem, key = str(tmp_path / "server.pem"), str(tmp_path / "server.key")
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *options.split(), "-out", pem, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    with MockProvider(tls=context) as provider:
        provider.default = "Trusted."
        yield provider


def asked_in_a_new_process(url, platform="linux", **variables):
    program = f"""
import asyncio, sys
import turnlog.models.transport
from turnlog import ModelError
from turnlog.models import Deltas, OpenAIChat, Request, proxies
proxies.proxy_for("{url}")
model = OpenAIChat("m", "{url}")
async def ask():
    try:
        return (await model.generate(Request(model, "", []), Deltas())).text
    except ModelError as error:
        return "certificate" in str(error), error.retryable
async def main():
    sys.platform = "{platform}"
    print(*{{await ask(), *await asyncio.gather(ask(), ask(), ask())}})
asyncio.run(main())
"""
    return subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | variables, text=True
    )


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_only_a_certificate_that_the_system_trusts_is_accepted(secure, tmp_path, platform):
    """Windows is only named here, so that its thread for sockets is used."""
    trusting = {"SSL_CERT_FILE": str(tmp_path / "server.pem")}
    assert asked_in_a_new_process(secure.url, platform) == "(True, False)\n"
    assert asked_in_a_new_process(secure.url, platform, **trusting) == "Trusted.\n"


def test_a_certificate_for_another_name_is_refused(secure, tmp_path):
    url, pem = secure.url.replace("127.0.0.1", "localhost"), str(tmp_path / "server.pem")
    assert asked_in_a_new_process(url, SSL_CERT_FILE=pem) == "(True, False)\n"


def test_a_directory_of_certificates_is_trusted(secure, tmp_path):
    subprocess.run(["openssl", "rehash", tmp_path], check=True, capture_output=True)
    assert (
        asked_in_a_new_process(secure.url, SSL_CERT_DIR=f"{tmp_path}/none:{tmp_path}")
        == "Trusted.\n"
    )


async def test_a_header_cannot_add_another(provider):
    error = await error_of(ask(provider.model(headers={"X-A: 1\r\nX-B": "2"})))
    assert ("no header named" in str(error), provider.requests) == (True, [])


async def test_a_proxy_that_opens_no_tunnel_is_named_and_the_key_is_not_blamed(
    provider, monkeypatch
):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        error = await error_of(ask(OpenAIChat("m", provider.url.replace("http", "https"))))
    assert (error.kind != "auth", error.retryable) == (True, False)
    assert "the proxy refused to connect: 403" in str(error)


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("gzip", lambda frames: [gzip.compress(b"".join(frames))]),
        ("gzip", lambda frames: [*map(gzip.compress, frames)]),
        ("utf-8", list),
    ],
)
async def test_a_reply_is_read_whatever_its_encoding(provider, encoding, encode):
    headers = {"Content-Encoding": encoding}
    provider.script(lambda request: Raw(encode(request.frames("Small.")), headers=headers))
    assert (await ask(provider.model())).text == "Small."


async def test_an_attempt_is_sent_twice_at_most_and_then_on_a_new_connection(provider):
    def hang_up(request):
        raise ConnectionError

    everyone, model = threading.Barrier(8, timeout=60), provider.model()
    provider.default = lambda request: f"Number {everyone.wait()}"
    await asyncio.gather(*[ask(model) for _ in range(8)])
    kept, provider.default = {request.port for request in provider.requests}, hang_up

    await error_of(ask(model))

    assert [request.port in kept for request in provider.requests[8:]] == [True, False]


async def test_the_time_for_which_the_loop_was_blocked_is_no_silence(provider):
    unblocked = threading.Event()

    class Blocking(Deltas):
        def text(self, piece):
            if not unblocked.is_set():
                asyncio.get_running_loop().call_soon(block)

    def block():
        time.sleep(2.2)
        asyncio.get_running_loop().call_later(0.2, unblocked.set)

    first, *rest = sse(chunk(content="a"), chunk("stop"))
    provider.script(Raw([first, unblocked, *rest]))
    assert (await ask(provider.model(timeout=2), deltas=Blocking())).text == "a"


def test_the_connections_of_a_loop_that_was_only_closed_are_closed_later(provider):
    provider.default = "Fine."
    program = f"""
import asyncio, os
from turnlog.models import Deltas, OpenAIChat, Request
model, counts = OpenAIChat("m", "{provider.url}"), set()
for _ in range(5):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(model.generate(Request(model, "", []), Deltas()))
    loop.close()
    counts.add(len(os.listdir("/dev/fd")))
print(len(counts))
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1\n"


def run_on_a_bare_loop(secure, tmp_path, then):
    """The errors that a program prints. It has one request behind it, on a loop that is open."""
    program = f"""
import asyncio, os, sys
from turnlog.models import Deltas, OpenAIChat, Request
model, loop = OpenAIChat("m", "{secure.url}"), asyncio.new_event_loop()
def ask():
    return model.generate(Request(model, "", []), Deltas())
loop.run_until_complete(ask())
{then}
"""
    trusting = os.environ | {"SSL_CERT_FILE": str(tmp_path / "server.pem")}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=trusting, check=True, capture_output=True).stderr


def test_a_closed_loops_tls_connection_is_closed_quietly(secure, tmp_path):
    """The server never answers its goodbye, so libcurl would like to watch the socket."""
    secure.script(lambda request: Raw(request.frames("Fine."), "freeze"))
    assert run_on_a_bare_loop(secure, tmp_path, "loop.close()\nasyncio.run(ask())") == b""


def test_a_forked_child_that_exits_leaves_its_parents_connection_open(secure, tmp_path):
    then = "os.fork() or sys.exit()\nos.wait()\nloop.run_until_complete(ask())"
    run_on_a_bare_loop(secure, tmp_path, then)
    first, second = secure.requests
    assert first.port == second.port


async def test_the_loop_goes_on_while_libcurl_waits_to_close(provider, monkeypatch):
    """It waits for a look-up of a name that is still under way."""
    loop, went_on = asyncio.get_running_loop(), []

    class Waiting(pycurl.CurlMulti):
        def close(self):
            loop.call_soon_threadsafe((turned := threading.Event()).set)
            went_on.append(turned.wait(30))
            super().close()

    monkeypatch.setattr(pycurl, "CurlMulti", Waiting)
    provider.script("Fine.")
    await ask(model := provider.model())
    await model.aclose()
    assert went_on == [True]


async def test_closing_spares_a_request_that_begins_meanwhile_on_another_loop(provider):
    other, model = background_loop("test"), provider.model()
    resumed, closed = threading.Event(), threading.Event()

    def ask_there():
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(model), other))

    provider.script("One.", lambda request: Raw([closed, *request.frames("Two.")]))
    await ask_there()
    other.call_soon_threadsafe(resumed.wait)
    asking = ask_there()
    asyncio.get_running_loop().call_soon(resumed.set)
    await model.aclose()
    closed.set()

    assert (await asking).text == "Two."
    await model.aclose()


async def test_a_failure_to_connect_gives_the_systems_reason():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        model = OpenAIChat("m", f"http://127.0.0.1:{unused.getsockname()[1]}")
        assert os.strerror(errno.ECONNREFUSED) in str(await error_of(ask(model)))


async def test_the_key_is_not_blamed_for_another_header(provider):
    error = await error_of(ask(provider.model(headers={"X-Title": "客服"})))
    assert error.message == "The X-Title header has a character that HTTP does not allow."
    assert not error.retryable


async def test_a_path_may_hold_any_text(provider):
    provider.script("Fine.")
    await ask(OpenAIChat("m", f"{provider.url}/模 型/v1"))
    assert provider.requests[0].path == "/%E6%A8%A1%20%E5%9E%8B/v1/chat/completions"


async def test_a_socks_proxy_is_refused_and_not_skipped(pointed, monkeypatch):
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("ALL_PROXY", pointed.url.replace("http", "socks5"))
    assert "socks5 proxy is not supported" in str(await error_of(answer(resolve("openai:any"))))


def test_nothing_heavy_is_imported_before_first_use():
    program = """
import sys, turnlog, turnlog.models
assert "turnlog.models.chat" not in sys.modules
turnlog.models.resolve("openai:any")
assert not {"pycurl", "botocore", "turnlog.models.gemini"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_models_that_are_never_closed_leave_quietly(provider):
    provider.default = "Fine."
    program = f"""
import asyncio, gc
from turnlog.models import Deltas, OpenAIChat, Request
async def ask(model):
    await model.generate(Request(model, "", []), Deltas())
async def main():
    await ask(OpenAIChat("dropped", "{provider.url}"))
    gc.collect()
    await ask(kept)
kept = OpenAIChat("kept", "{provider.url}")
asyncio.run(main())
asyncio.run(main())
"""
    ran = subprocess.run([sys.executable, "-Wdefault", "-c", program], capture_output=True)
    assert (ran.returncode, ran.stderr, len(provider.requests)) == (0, b"", 4)


async def test_a_proxy_is_not_blamed_for_what_the_provider_says_in_a_stream(provider, monkeypatch):
    with MockProvider(Raw(sse({"error": {"message": "No.", "code": "content_filter"}}))) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        error = await error_of(ask(provider.model()))
    assert (error.retryable, "proxy" in str(error)) == (False, False)
