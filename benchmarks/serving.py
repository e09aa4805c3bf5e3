"""An ASGI app on uvicorn, and a client of it whose own CPU time does not count."""

import asyncio
import http.client
import importlib
import json
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from typing import Any, NamedTuple

import uvicorn

from benchmarks.runtimes import Setup
from benchmarks.workloads import TURN, end_set_up

Post = Callable[[str, dict[str, Any] | str], str]  # a dict goes as JSON, and text as a form


class Line(NamedTuple):
    """`talk(session, message)` runs a turn. `clock` gives the CPU seconds that count so far."""

    talk: Callable[[str, str], Awaitable[str]]
    clock: Callable[[], float] = time.process_time


class Service(NamedTuple):
    """An app. `client(post, session, message)` has it run a turn, and gives the text."""

    app: Any
    client: Callable[[Post, str, str], str]


def listen(app: Any, stack: AsyncExitStack) -> int:
    """Serve the app in this process. Gives its port."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, http="h11", ws="none"))
    serving = asyncio.create_task(server.serve([listener.dup()]))
    stack.push_async_callback(asyncio.wait, [serving])
    stack.callback(setattr, server, "should_exit", True)
    return listener.getsockname()[1]


@contextmanager
def connected(port: int) -> Iterator[Post]:
    """A blocking client, on one connection."""

    def post(path: str, body: dict[str, Any] | str) -> str:
        kind = "x-www-form-urlencoded" if isinstance(body, str) else "json"
        data = body if isinstance(body, str) else json.dumps(body)
        connection.request("POST", path, data, {"content-type": f"application/{kind}"})
        response = connection.getresponse()
        text = response.read().decode()
        if response.status >= 300:
            raise RuntimeError(f"POST {path} got {response.status}: {text[:500]}")
        return text

    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        yield post


def serve(service: Service, stack: AsyncExitStack) -> Line:
    """Serve the app in this process. The client runs in a thread."""
    post, spent = stack.enter_context(connected(listen(service.app, stack))), 0.0

    def talk(session: str, message: str) -> str:
        nonlocal spent
        began = time.thread_time()
        text = service.client(post, session, message)
        spent += time.thread_time() - began
        return text

    return Line(lambda *turn: asyncio.to_thread(talk, *turn), lambda: time.process_time() - spent)


def events_in(stream: str) -> list[dict[str, Any]]:
    """The JSON of each server-sent event."""
    return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", stream)]


def agui_client(post: Post, session: str, message: str) -> str:
    """Run a turn by `POST /agui`, and approve whatever waits."""
    said = {"id": "said", "role": "user", "content": message}
    given = {"threadId": session, "messages": [said], "tools": [], "context": []}
    given |= {"state": {}, "forwardedProps": {}}
    events = events_in(post("/agui", given | {"runId": "first"}))
    if waits := events[-1].get("outcome", {}).get("interrupts"):
        approved = {"status": "resolved", "payload": {"approved": True}}
        resume = [approved | {"interruptId": wait["id"]} for wait in waits]
        events = events_in(post("/agui", given | {"runId": "second", "resume": resume}))
    texts = [event for event in events if event["type"] == "TEXT_MESSAGE_CONTENT"]
    return "".join(e["delta"] for e in texts if e["messageId"] == texts[-1]["messageId"])


async def served_turns(name: str, url: str, count: int) -> float:
    """A job: the CPU seconds that a runtime's server spends on a streamed turn."""
    async with AsyncExitStack() as stack:
        driver = importlib.import_module(f"benchmarks.runtimes.{name}")
        line = serve(await driver.service(Setup(url), stack), stack)

        async def talk(label: str, turns: int) -> None:
            for number in range(turns):
                TURN.check(await line.talk(f"{label}-{number}", TURN.message))

        await talk("warm", 10)
        end_set_up()
        began = line.clock()
        await talk("timed", count)
        return (line.clock() - began) / count
