"""Agno's AgentOS: its own route for a streamed run, with sessions in memory."""

from contextlib import AsyncExitStack
from urllib.parse import urlencode

from agno.os import AgentOS

from benchmarks.runtimes import Setup
from benchmarks.runtimes.agno import make_agent
from benchmarks.serving import Post, Service, events_in


def client(post: Post, session: str, message: str) -> str:
    form = urlencode({"message": message, "session_id": session, "stream": "true"})
    events = events_in(post("/agents/support/runs", form))
    return "".join(e.get("content") or "" for e in events if e["event"] == "RunContent")


async def service(setup: Setup, stack: AsyncExitStack) -> Service:
    return Service(
        AgentOS(agents=[await make_agent(setup, stack)], telemetry=False).get_app(), client
    )
