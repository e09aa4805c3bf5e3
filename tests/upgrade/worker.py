"""A shop's worker that runs on any release of turnlog: `python worker.py URL FOLDER`.

Each line of its input names a method of `Shop`, with arguments. It prints the outcome as JSON.
"""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp
import msgspec
import uvicorn

import turnlog
from turnlog import Agent, Approve, Key, Provide, tool
from turnlog.server import create_app
from turnlog.testing import ScriptedModel, call

CALLS = {
    "refund": call("refund", cents=500),
    "date": call("pick_date"),
    "delegate": call("clerk", task="refund"),
    "ship": call("ship"),
    "track": call("track"),
}


def next_line(request):
    """Make the call that the user names. Otherwise, repeat the latest message or result."""
    last = request.messages[-1]
    if last.results:
        return f"{last.results[0].name}: {last.results[0].status}"
    return CALLS.get(last.text, f"heard {last.text}")


class Shop:
    def __init__(self, url, folder):
        async def effect(name):
            with Path(folder, "effects").open("a") as file:
                print(name, file=file)
            while Path(folder, "hold").exists():
                await asyncio.sleep(0.01)
            return "done"

        @tool(approval=True)
        async def refund(cents: int) -> str:
            return await effect("refund")

        @tool(external=True)
        def pick_date() -> str: ...

        async def ship() -> str:
            return await effect("ship")

        @tool(idempotent=True)
        async def track() -> str:
            return await effect("track")

        model = ScriptedModel(then=next_line)
        clerk = Agent(model, name="clerk", tools=[refund], store="memory://")
        tools = [refund, pick_date, ship, track, clerk]
        self.agent = Agent(model, tools=tools, store=url, lease_seconds=2)

    async def source(self):
        return turnlog.__file__

    async def say(self, session, text):
        result = await self.agent.run(text, session=session)
        return result.text or result.reason

    async def answer(self, session):
        [wait] = await self.agent.pending(session)
        answer = Approve(wait.id) if wait.kind == "approval" else Provide(wait.id, "Monday")
        return await self.say(session, answer)

    async def recover(self):
        return {
            result.session: result.text or result.reason for result in await self.agent.recover()
        }

    async def history(self, session):
        """Each message's role, text, and the names and statuses of its results."""
        return [
            [message.role, message.text, *(f"{r.name}: {r.status}" for r in message.results)]
            for message in await self.agent.history(session)
        ]

    async def listed(self):
        return {info.session: info.status for info in await self.agent.sessions()}

    async def fork(self, session):
        return await self.agent.fork(session)

    async def turn_tokens(self, session):
        return (await self.agent.latest_turn(session)).result.usage.total_tokens

    async def all_tokens(self):
        return (await self.agent.usage()).total_tokens

    async def pad(self, session, count):
        await self.agent.append(*map(str, range(count)), session=session)

    async def has_snapshot(self, session):
        return (await self.agent.store.read(Key("default", session, "snapshot"), 0, 0)).version > 0

    async def hold_lease(self, session, seconds):
        """Take a session's lease as soon as it is free. 0 seconds gives it back."""
        key = Key("default", session)
        while not await self.agent.store.lease(key, "a dead worker", seconds):
            await asyncio.sleep(0.02)

    async def delete(self, session):
        await self.agent.delete(session)

    async def steer(self, session, text):
        await self.agent.steer(text, session=session)

    async def cancel(self, session):
        return await self.agent.cancel(session)

    async def post(self, path, body=None):
        """The status of one request to this release's server."""
        app = create_app(self.agent, recover_every=None)
        server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 0, log_level="error"))
        serving = asyncio.create_task(server.serve())
        while not server.started:
            await asyncio.sleep(0.01)
        port = server.servers[0].sockets[0].getsockname()[1]
        url = f"http://127.0.0.1:{port}/api/sessions/{path}"
        async with aiohttp.request("POST", url, json=body) as response:
            await response.read()
        server.should_exit = True
        await serving
        return response.status


async def main(url, folder):
    shop = Shop(url, folder)
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, *arguments = json.loads(line)
        try:
            outcome = {"value": await getattr(shop, name)(*arguments)}
        except turnlog.TurnlogError as error:
            outcome = {"error": f"{type(error).__name__}: {error}"}
        print(msgspec.json.encode(outcome).decode(), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
