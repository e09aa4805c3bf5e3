"""The ways to run a turn. Each approves whatever waits, and gives back the text that it got."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from click.testing import CliRunner

from benchmarks.script import WORDS, Plan
from benchmarks.serving import Line, Post, Service, agui_client, events_in, serve
from turnlog import Agent, Approve, Result
from turnlog.cli.chat import chat
from turnlog.server import create_app

chatting: Agent | None = None  # where `turnlog chat` finds its agent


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


def ai_sdk_client(post: Post, session: str, message: str) -> str:
    """`POST /ai-sdk`, with its chunks read to their end."""
    said = {"id": "said", "role": "user", "parts": [{"type": "text", "text": message}]}
    chunks = events_in(post("/ai-sdk", {"id": session, "messages": [said]}))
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
        chunks = events_in(post("/ai-sdk", {"id": session, "messages": [said, reply]}))
    texts = [chunk for chunk in chunks if chunk["type"] == "text-delta"]
    return "".join(chunk["delta"] for chunk in texts if chunk["id"] == texts[-1]["id"])


def a2a_client(post: Post, session: str, message: str) -> str:
    """A2A's `SendStreamingMessage`, with its events read to their end."""

    def results_of(id: str, part: object) -> list[dict[str, Any]]:
        said = {"messageId": id, "contextId": session, "role": "ROLE_USER", "parts": [part]}
        call = {"method": "SendStreamingMessage", "params": {"message": said}}
        return [e["result"] for e in events_in(post("/a2a", {"jsonrpc": "2.0", "id": 1, **call}))]

    results = results_of("said", {"text": message})
    if asked := results[-1]["statusUpdate"]["status"].get("message"):
        waits = asked["parts"][1]["data"]["waits"]
        answers = [{"type": "approve", "id": wait["id"]} for wait in waits]
        results = results_of("answered", {"data": {"answers": answers}})
    return results[-2]["artifactUpdate"]["artifact"]["parts"][0]["text"]


def session_api_client(post: Post, session: str, message: str) -> str:
    """`POST /api/sessions/…/messages`, waiting for the result."""

    def result_of(path: str, **body: object) -> dict[str, Any]:
        return json.loads(post(f"/api/sessions/{session}/{path}", body | {"wait": True}))["result"]

    result = result_of("messages", text=message)
    if answers := [{"type": "approve", "id": wait["id"]} for wait in result["pending"]]:
        result = result_of("answers", answers=answers)
    return result["text"]


CLIENTS = {
    "AG-UI": agui_client,
    "AI SDK": ai_sdk_client,
    "A2A": a2a_client,
    "Session API": session_api_client,
}


async def front_end(name: str, agent: Agent, stack: AsyncExitStack) -> Line:
    """One of the server's front ends, and its client."""
    return serve(Service(create_app(agent, a2a=True), CLIENTS[name]), stack)


INTERFACES = {
    "`run`": run,
    "`stream`": stream,
    "`run_sync`": run_sync,
    "CLI": cli,
    **{name: partial(front_end, name) for name in CLIENTS},
}
