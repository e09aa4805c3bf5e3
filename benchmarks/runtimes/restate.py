"""Pydantic AI on Restate: a virtual object for each session, which holds its conversation."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import wraps

import aiohttp
import restate
from hypercorn import Config
from hypercorn.asyncio import serve
from pydantic_ai import Conversation
from restate.ext.pydantic import PydanticTypeAdapter, RestateAgent, restate_context

from benchmarks.runtimes import Heard, Runtime, Setup
from benchmarks.runtimes.durable import Answer, hear, make_agent, take_turn

STORED = PydanticTypeAdapter(Conversation)
QUIET_SECONDS = 1.5


def journaled(tool: Callable[[str], Awaitable[str]]) -> Callable[[str], Awaitable[str]]:
    @wraps(tool)
    async def run(order: str) -> str:
        return await restate_context().run_typed(tool.__name__, tool, order=order)

    return run


async def connect(setup: Setup, stack: AsyncExitStack) -> Runtime:
    ingress, admin, port, prefix = setup.database.split()
    # `auto_wrap_tools` fails on a call that an earlier run left waiting for approval.
    inner = await make_agent(setup, stack, journaled if setup.desk else lambda tool: tool)
    agent = RestateAgent(inner, auto_wrap_tools=not setup.desk)
    sessions, active_at = restate.VirtualObject("sessions"), 0.0

    @sessions.handler()
    async def turn(ctx: restate.ObjectContext, given: dict) -> Answer:
        nonlocal active_at
        active_at = time.monotonic()
        stored = await ctx.get("conversation", serde=STORED)
        before = stored or Conversation(conversation_id=ctx.key())
        conversation, answer = await take_turn(agent, before, given["message"])
        ctx.set("conversation", conversation, serde=STORED)
        return answer

    async def stop() -> None:
        # This process may be running the other's turn.
        while setup.desk and time.monotonic() < active_at + QUIET_SECONDS:
            await asyncio.sleep(0.05)
        stopping.set()
        await serving

    # Processes share the port, as replicas share an address.
    listener = socket.create_server(("127.0.0.1", int(port)), reuse_port=True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = Config.from_mapping(
        bind=[f"fd://{listener.detach()}"],
        loglevel="ERROR",
        graceful_timeout=0,
        h2_max_concurrent_streams=2**20,
        keep_alive_max_requests=2**30,
    )
    stopping = asyncio.Event()
    app = restate.app([sessions])
    serving = asyncio.create_task(serve(app, config, shutdown_trigger=stopping.wait))
    stack.push_async_callback(stop)
    client = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
    async with client.post(f"{admin}/deployments", json={"uri": f"http://127.0.0.1:{port}"}):
        pass

    async def say(session: str, message: str | None, heard: Heard) -> None:
        address = f"{ingress}/sessions/{prefix}-{session}/turn"
        async with client.post(address, json={"message": message}) as response:
            hear(await response.json(), heard)

    return Runtime(say, lambda session, heard: say(session, None, heard))
