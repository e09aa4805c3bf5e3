"""Vertex AI: its addresses, its forms of Gemini and Claude, and google-auth's tokens."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.oauth2.credentials import Credentials

from tests.models.conversation import HELLO, READ, ask, error_of, stored
from tests.models.mock import Call, Fail, Say, Think
from tests.models.test_families import HISTORY
from tests.models.vendor_types import validate
from turnlog.models import VertexClaude, VertexGemini, resolve

CLAUDE, GEMINI = "claude-haiku-4-5@20251001", "gemini-3.8-flash"


class TokenServer(HTTPServer):
    issued, seconds = 0, 3600


class Tokens(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.issued += 1
        token = {"access_token": f"access-{self.server.issued}", "expires_in": self.server.seconds}
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(token).encode())


@pytest.fixture(scope="module")
def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


@pytest.fixture
def tokens(provider, monkeypatch, tmp_path, private_key):
    """A service account in the environment, whose tokens come from a server of our own."""
    with TokenServer(("127.0.0.1", 0), Tokens) as server:
        account = {
            "type": "service_account",
            "project_id": "shop",
            "client_email": "agent@shop.example",
            "private_key": private_key,
            "token_uri": f"http://127.0.0.1:{server.server_port}/token",
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", provider.url)
        provider.default = "Fine."
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "path"),
    [
        (CLAUDE, f"anthropic/models/{CLAUDE}:streamRawPredict"),
        (GEMINI, f"google/models/{GEMINI}:streamGenerateContent?alt=sse"),
    ],
)
async def test_a_session_goes_on_with_one_token(provider, tokens, name, path):
    provider.script(Say(Think("Hmm."), Call("read")))
    model, options = resolve(f"vertex:{name}"), {"tools": [READ], "system": "Be kind."}
    history = [*HISTORY, HELLO]

    history += stored(await ask(model, *history, **options))
    await asyncio.gather(*[ask(model, *history, **options) for _ in range(5)])

    for request in provider.requests:
        assert request.path == f"/v1/projects/shop/locations/global/publishers/{path}"
        assert request.headers["authorization"] == "Bearer access-1"
        validate(request)
    assert b"sig0" in request.raw
    assert (b"cache_control" in request.raw) == (name == CLAUDE)


async def test_a_token_is_renewed_as_it_expires_and_is_in_no_error(provider, tokens):
    tokens.seconds = 1
    provider.script("Fine.", lambda r: Fail(401, r.headers["authorization"].encode()))
    model = resolve(f"vertex:{GEMINI}")

    await ask(model)
    error = await error_of(ask(model))

    assert provider.requests[1].headers["authorization"] == "Bearer access-2"
    assert "access-2" not in str(error)


async def test_the_environments_token_goes_to_no_other_host(provider, tokens, monkeypatch):
    monkeypatch.delenv("GOOGLE_VERTEX_BASE_URL")
    await ask(VertexGemini(GEMINI, provider.url, project="shop"))
    assert ("authorization" in provider.requests[0].headers, tokens.issued) == (False, 0)


async def test_credentials_and_a_place_can_be_given_in_code(provider):
    provider.script("Fine.")
    given = {"project": "p", "location": "us-east5", "credentials": Credentials("mine")}
    await ask(VertexClaude(CLAUDE, f"{provider.url}/v1", **given))
    assert provider.requests[0].path.startswith("/v1/projects/p/locations/us-east5/publishers/")
    assert provider.requests[0].headers["authorization"] == "Bearer mine"


async def test_an_api_key_needs_no_project(provider):
    provider.script("Fine.")
    await ask(VertexGemini(GEMINI, provider.url, "the-key"))
    assert provider.requests[0].path.startswith("/v1/publishers/google/")
    assert provider.requests[0].headers["x-goog-api-key"] == "the-key"


async def test_missing_credentials_are_named(provider, monkeypatch):
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", provider.url)
    error = await error_of(ask(resolve(f"vertex:{GEMINI}")))
    assert (error.kind, "GOOGLE_APPLICATION_CREDENTIALS" in str(error)) == ("auth", True)


@pytest.mark.parametrize(
    ("location", "host"),
    [(None, "aiplatform"), ("eu", "aiplatform.eu.rep"), ("us-east5", "us-east5-aiplatform")],
)
def test_the_address_follows_the_location(location, host):
    assert VertexClaude(CLAUDE, location=location).address == (f"{host}.googleapis.com", 443)
