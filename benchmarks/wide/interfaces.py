"""The ways to run a turn. Each approves whatever waits, and gives back the text that it got."""

import asyncio
import http.client
import json
import re
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from typing import Any, NamedTuple

import uvicorn
from click.testing import CliRunner

from benchmarks.script import WORDS, Plan
from turnlog import Agent, Approve, Result
from turnlog.cli.chat import chat
from turnlog.server import create_app

Post = Callable[[str, dict[str, Any]], str]

chatting: Agent | None = None  # where `turnlog chat` finds its agent


class Line(NamedTuple):
    """`talk(session, message)` runs a turn. `clock` gives the CPU seconds that count so far."""

    talk: Callable[[str, str], Awaitable[str]]
    clock: Callable[[], float] = time.process_time


def _until_answered(run: Callable[..., Awaitable[Result[Any]]]) -> Line:
    async def talk(session: str, message: str) -> str:
        result = await run(message, session=session)
        if result.pending:
            result = await run(*(Approve(wait.id) for wait in result.pending), session=session)
        return result.text

    return Line(talk)


async def run(agent: Agent, stack: AsyncExitStack) -> Line:
    """`Agent.run`."""
    return _until_answered(agent.run)


async def stream(agent: Agent, stack: AsyncExitStack) -> Line:
    """`Agent.stream`, read to its end. The text is that of the deltas."""

    async def read(*inputs: Any, session: str) -> Result[Any]:
        events = [event async for event in agent.stream(*inputs, session=session)]
        text = "".join(event.text for event in events if event.type == "text_delta")
        return events[-1].result.replace(text=text)

    return _until_answered(read)


async def run_sync(agent: Agent, stack: AsyncExitStack) -> Line:
    """`Agent.run_sync`."""

    async def block(*inputs: Any, session: str) -> Result[Any]:
        return agent.run_sync(*inputs, session=session)

    return _until_answered(block)


async def cli(agent: Agent, stack: AsyncExitStack) -> Line:
    """`turnlog chat` with piped input, from its arguments to its exit, in this process."""
    global chatting
    chatting = agent

    async def talk(session: str, message: str) -> str:
        plan = Plan.read(message)
        typed = f"{message}\n" + "y\n" * (plan.calls if plan.tool == "refund" else 0)
        arguments = [f"{__name__}:chatting", "--session", session]
        shown = CliRunner().invoke(chat, arguments, typed, catch_exceptions=False).stdout
        return re.search(f"{WORDS[0]}.*", shown.splitlines()[-1])[0]

    return Line(talk)


async def _served(
    agent: Agent, stack: AsyncExitStack, client: Callable[[Post, str, str], str]
) -> Line:
    """Serve the agent with uvicorn. The client runs in a thread whose time does not count."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(create_app(agent, a2a=True), log_config=None, ws="none"))
    serving = asyncio.create_task(server.serve([listener]))
    stack.push_async_callback(asyncio.wait, [serving])
    stack.callback(setattr, server, "should_exit", True)
    connection = stack.enter_context(closing(http.client.HTTPConnection(*listener.getsockname())))
    spent = 0.0

    def post(path: str, body: dict[str, Any]) -> str:
        connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
        if response.status >= 300:
            raise RuntimeError(f"POST {path} got {response.status}: {text[:500]}")
        return text

    def talk(session: str, message: str) -> str:
        nonlocal spent
        began = time.thread_time()
        text = client(post, session, message)
        spent += time.thread_time() - began
        return text

    return Line(lambda *turn: asyncio.to_thread(talk, *turn), lambda: time.process_time() - spent)


def _events(stream: str) -> list[dict[str, Any]]:
    return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", stream)]


async def agui(agent: Agent, stack: AsyncExitStack) -> Line:
    """`POST /agui`, with its events read to their end."""

    def client(post: Post, session: str, message: str) -> str:
        said = {"id": "said", "role": "user", "content": message}

        def events_of(run: str, **more: object) -> list[dict[str, Any]]:
            stream = post("/agui", {"threadId": session, "runId": run, "messages": [said], **more})
            return _events(stream)

        events = events_of("first")
        if waits := events[-1].get("outcome", {}).get("interrupts"):
            approved = {"status": "resolved", "payload": {"approved": True}}
            events = events_of(
                "second", resume=[approved | {"interruptId": w["id"]} for w in waits]
            )
        texts = [event for event in events if event["type"] == "TEXT_MESSAGE_CONTENT"]
        return "".join(e["delta"] for e in texts if e["messageId"] == texts[-1]["messageId"])

    return await _served(agent, stack, client)


async def ai_sdk(agent: Agent, stack: AsyncExitStack) -> Line:
    """`POST /ai-sdk`, with its chunks read to their end."""

    def client(post: Post, session: str, message: str) -> str:
        said = {"id": "said", "role": "user", "parts": [{"type": "text", "text": message}]}
        chunks = _events(post("/ai-sdk", {"id": session, "messages": [said]}))
        approved = [
            {
                "toolCallId": chunk["toolCallId"],
                "state": "approval-responded",
                "approval": {"id": chunk["approvalId"], "approved": True},
            }
            for chunk in chunks
            if chunk["type"] == "tool-approval-request"
        ]
        if approved:
            reply = {"id": chunks[0]["messageId"], "role": "assistant", "parts": approved}
            chunks = _events(post("/ai-sdk", {"id": session, "messages": [said, reply]}))
        texts = [chunk for chunk in chunks if chunk["type"] == "text-delta"]
        return "".join(chunk["delta"] for chunk in texts if chunk["id"] == texts[-1]["id"])

    return await _served(agent, stack, client)


async def a2a(agent: Agent, stack: AsyncExitStack) -> Line:
    """A2A's `SendStreamingMessage`, with its events read to their end."""

    def client(post: Post, session: str, message: str) -> str:
        def results_of(id: str, part: object) -> list[dict[str, Any]]:
            said = {"messageId": id, "contextId": session, "role": "ROLE_USER", "parts": [part]}
            call = {"method": "SendStreamingMessage", "params": {"message": said}}
            return [e["result"] for e in _events(post("/a2a", {"jsonrpc": "2.0", "id": 1, **call}))]

        results = results_of("said", {"text": message})
        if asked := results[-1]["statusUpdate"]["status"].get("message"):
            waits = asked["parts"][1]["data"]["waits"]
            answers = [{"type": "approve", "id": wait["id"]} for wait in waits]
            results = results_of("answered", {"data": {"answers": answers}})
        return results[-2]["artifactUpdate"]["artifact"]["parts"][0]["text"]

    return await _served(agent, stack, client)


async def session_api(agent: Agent, stack: AsyncExitStack) -> Line:
    """`POST /api/sessions/…/messages`, waiting for the result."""

    def client(post: Post, session: str, message: str) -> str:
        def result_of(path: str, **body: object) -> dict[str, Any]:
            return json.loads(post(f"/api/sessions/{session}/{path}", body | {"wait": True}))[
                "result"
            ]

        result = result_of("messages", text=message)
        if answers := [{"type": "approve", "id": wait["id"]} for wait in result["pending"]]:
            result = result_of("answers", answers=answers)
        return result["text"]

    return await _served(agent, stack, client)


INTERFACES = {
    "`run`": run,
    "`stream`": stream,
    "`run_sync`": run_sync,
    "CLI": cli,
    "AG-UI": agui,
    "AI SDK": ai_sdk,
    "A2A": a2a,
    "Session API": session_api,
}
