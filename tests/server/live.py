"""An app on a real uvicorn in the test's own loop, and a client for it."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import uvicorn
from yarl import URL

from turnlog.server import Caller
from turnlog.server.service import Service


def by_header(request):
    """An `authenticate` that believes the header `x-user`. The user `boss` is an operator."""
    user = request.headers.get("x-user")
    return Caller(user, operator=user == "boss") if user else None


def agui_input(text, id="m"):
    messages = [{"id": id, "role": "user", "content": text}]
    return {"threadId": "s", "runId": "r", "messages": messages}


def overtake(monkeypatch, act):
    """Have this happen after the next request has read the log, and before it runs."""
    run = Service.run

    async def late(*args, **options):
        monkeypatch.setattr(Service, "run", run)
        await act()
        async for batch in run(*args, **options):
            yield batch

    monkeypatch.setattr(Service, "run", late)


class Client:
    """Sends paths exactly as they are written."""

    def __init__(self, url, http, headers=None):
        self.url, self.http, self.headers = url, http, headers or {}

    def of(self, user):
        return Client(self.url, self.http, {"x-user": user})

    def request(self, method, path, headers=None, **options):
        url = URL(self.url + path, encoded=True)
        return self.http.request(method, url, headers=self.headers | (headers or {}), **options)

    async def call(self, method, path, status=None, **options):
        """The JSON of a response, which has this status, or else any that means success."""
        async with self.request(method, path, **options) as response:
            text = await response.text()
        assert response.status == status if status else response.ok, (response.status, text)
        return json.loads(text) if text else None

    async def get(self, path, status=None, **options):
        return await self.call("GET", path, status, **options)

    async def post(self, path, body=None, status=None, **options):
        return await self.call("POST", path, status, json=body, **options)

    @asynccontextmanager
    async def follow(self, path, **options):
        async with self.request("GET", path, **options) as response:
            assert response.status == 200, await response.text()
            yield Frames(response)


class Frames:
    """The events of an SSE response. `last_id` is what a browser would resume with."""

    def __init__(self, response):
        self.response, self.last_id = response, None

    async def next(self):
        """The next event, or None once the stream has ended."""
        async for line in self.response.content:
            if line.startswith(b"id: "):
                self.last_id = line[4:].strip().decode()
            elif line.startswith(b"data: "):
                return json.loads(line[6:])
        return None

    async def until(self, kind):
        events = [await self.next()]
        while events[-1]["type"] != kind:
            events.append(await self.next())
        return events


class _Server(uvicorn.Server):
    def __init__(self, config):
        super().__init__(config)
        self.ready = asyncio.Event()

    @contextmanager
    def capture_signals(self):
        yield

    async def startup(self, sockets=None):
        await super().startup(sockets)
        self.ready.set()


@asynccontextmanager
async def connected(url):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        yield Client(url, http)


@asynccontextmanager
async def served(app, **config):
    """Serve the app, with its lifespan, on a port of its own. Gives a `Client`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = _Server(
            uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2, ws="none", **config)
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        await server.ready.wait()
        try:
            async with connected(url) as client:
                yield client
        finally:
            server.should_exit = True
            await serving
