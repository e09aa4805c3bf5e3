"""A strict provider on loopback that speaks every protocol, for tests in any folder.

    with MockProvider(Call("look_up", {"order": "A1"}), "It has shipped.") as provider:
        agent = Agent(provider.model("anthropic"), tools=[look_up])
        ...
    assert provider.requests[1].body["messages"]

Each request takes the next reply, and `default` when there is none left. A reply is text, a
`Call`, a `Say` of several parts, a `Fail`, a `Raw` stream, or a function of the request that
returns one of these. The server has threads of its own, so it serves sync code and child processes
too: give those `provider.env`, and name the model "openai:any" or "dashscope:qwen-plus".

A request that breaks the vendor's rules gets a 400, and fails the test when the block ends. Set
`provider.host` to a provider's name to add that host's own rules.

Requests to count tokens are kept apart, in `provider.counts`. They get `provider.count`: a number,
a `Fail` or a `Raw`.
"""

import json
import re
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.models.host_rules import enforce_host
from tests.models.rules import Refusal, enforce
from tests.models.streams import Call, Say, Think, frames
from turnlog import models
from turnlog.models.hosts import HOSTS

__all__ = ["PROTOCOLS", "Call", "Fail", "MockProvider", "Raw", "Received", "Say", "Think"]

_MODELS = {
    "chat": ("OpenAIChat", "chat-test", "/v1"),
    "responses": ("OpenAIResponses", "responses-test", "/v1"),
    "anthropic": ("Anthropic", "claude-test", ""),
    "gemini": ("Gemini", "gemini-test", ""),
    "bedrock": ("Bedrock", "us.anthropic.claude-test", ""),
}
PROTOCOLS = list(_MODELS)
SSE_PROTOCOLS = PROTOCOLS[:-1]
_ENDINGS = {
    "completions": "chat",
    "responses": "responses",
    "messages": "anthropic",
    "streamRawPredict": "anthropic",
    "converse-stream": "bedrock",
}
_COUNT_FIELDS = {
    "count_tokens": "input_tokens",
    "input_tokens": "input_tokens",
    "rawPredict": "input_tokens",
    "countTokens": "totalTokens",
    "count-tokens": "inputTokens",
}


@dataclass(frozen=True)
class Fail:
    """A response that is not a stream. `body` is JSON, or bytes."""

    status: int = 500
    body: object = field(default_factory=lambda: {"error": {"message": "Scripted failure."}})
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    """A stream of these pieces, where a `threading.Event` among them is waited for.

    It ends with a clean "close", a "drop" of the connection, or a "stall" until the mock stops.
    A "freeze" is a clean close, after which nothing more is read from the connection.
    """

    pieces: list
    end: str = "close"
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Received:
    """A request. Header names are in lower case, and `port` tells its connection."""

    number: int
    path: str
    headers: dict
    raw: bytes = field(repr=False)
    body: dict
    port: int
    time: float

    @property
    def protocol(self):
        return _ENDINGS.get(re.split("[/:]", self.path.partition("?")[0])[-1], "gemini")

    @property
    def model(self):
        return self.body.get("model") or unquote(re.search(r"models?/(.*)[:/]", self.path)[1])

    @property
    def messages(self):
        """The conversation, under whichever key the protocol has for it."""
        return self.body.get("messages") or self.body.get("input") or self.body["contents"]

    def frames(self, reply):
        """The frames of a reply to this request, to make a `Raw` from."""
        return frames(reply if isinstance(reply, Say) else Say(reply), self)


class MockProvider:
    def __init__(self, *replies, default=None, tls=None):
        self.replies = deque(replies)
        self.default = default
        self.host = None
        self.requests: list[Received] = []
        self.counts: list[Received] = []
        self.count = Fail(404)
        self.refusals: list[str] = []
        self.stopping = threading.Event()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.refusals, self.refusals

    @property
    def env(self):
        """Variables that point every provider here."""
        env = {"NO_PROXY": "127.0.0.1"}
        for host in HOSTS.values():
            root = "/v1" if host.protocol.startswith("OpenAI") else ""
            env |= {host.url_variables[0]: self.url + root, host.key_variables[0]: "mock-api-key"}
        return env

    def script(self, *replies):
        """Queue more replies."""
        self.replies.extend(replies)

    def model(self, protocol="chat", name=None, **options):
        """A model that talks to this mock, and retries without a pause."""
        kind, usual_name, root = _MODELS[protocol]
        options = {"retry": models.Retry(delay=0), "base_url": self.url + root} | options
        if protocol == "bedrock" and "credentials" not in options:
            options.setdefault("api_key", "mock-bedrock-key")
        return getattr(models, kind)(name or usual_name, **options)

    def answer(self, path, headers, raw, port):
        with self._lock:
            number = len(self.requests)
            request = Received(number, path, headers, raw, json.loads(raw), port, time.monotonic())
            if name := _COUNT_FIELDS.get(re.split("[/:]", path)[-1]):
                self.counts.append(request)
                return Fail(200, {name: self.count}) if type(self.count) is int else self.count
            self.requests.append(request)
            try:
                enforce(request)
                enforce_host(self.host, request)
                reply = self.replies.popleft() if self.replies else self.default
                if reply is None:
                    raise Refusal("the script has no more replies")
            except (Refusal, LookupError) as refusal:
                self.refusals.append(f"request {number}: {refusal!r}")
                error = {"type": "invalid_request_error", "message": repr(refusal)}
                return Fail(400, {"error": error})
        reply = reply(request) if callable(reply) else reply
        return reply if isinstance(reply, Fail | Raw) else Raw(request.frames(reply))


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client may leave at any time
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(raw := self.rfile.read(length)) < length:
            raise ConnectionError
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.provider.answer(self.path, headers, raw, self.client_address[1])
        if isinstance(reply, Fail):
            body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            usual = {"Content-Type": "application/json", "Content-Length": len(body)}
            self._begin(reply.status, usual | reply.headers)
            self.wfile.write(body)
        else:
            self._stream(reply)

    def _begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, reply):
        usual = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        self._begin(200, usual | reply.headers)
        for piece in reply.pieces:
            if isinstance(piece, threading.Event):
                piece.wait(60)
            elif piece:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if reply.end in ("close", "freeze"):
            self.wfile.write(b"0\r\n\r\n")
        if reply.end == "close":
            return
        if reply.end in ("stall", "freeze"):
            self.server.provider.stopping.wait()
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
