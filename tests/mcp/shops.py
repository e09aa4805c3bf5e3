"""The test server on each transport, and shorthands for calling its tools through an agent."""

import asyncio
import os
import sys
from pathlib import Path

import httpx2

from tests.servers import Server
from turnlog import Agent, Provide
from turnlog.testing import ScriptedModel, call
from turnlog.tools.mcp import MCPServer

SHOP = str(Path(__file__).with_name("shop.py"))


class Ledger:
    def noted(self, word):
        """The lines of the server's ledger that begin with a word."""
        ledger = self.folder / "ledger"
        lines = ledger.read_text().splitlines() if ledger.exists() else []
        return [line for line in lines if line.startswith(word)]


class StdioShop(Ledger):
    def __init__(self, folder):
        self.folder = folder

    def toolset(self, name="shop", **options):
        command = {"command": sys.executable, "args": [SHOP, "stdio"], "cwd": self.folder}
        return MCPServer(name, **command, **options)


class HttpShop(Ledger, Server):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.url = f"http://127.0.0.1:{self.port}/{'sse' if kind == 'sse' else 'mcp'}"

    def command(self):
        return [sys.executable, SHOP, self.kind, str(self.port)]

    def toolset(self, name="shop", **options):
        return MCPServer(name, url=self.url, sse=self.kind == "sse", **options)

    def reset(self):
        for name in ("ledger", "go", "status", "token", "endless"):
            (self.folder / name).unlink(missing_ok=True)
        self.start()
        return self


def agent_with(*tools, **options):
    return Agent(ScriptedModel(then="done"), tools=tools, **options)


async def use(agent, name, /, **args):
    """Have the model call a tool, and return the call's result. Forms keep their defaults."""
    agent.model.script.append(call(name, **args))
    turn = await agent.run("go")
    if turn.pending and turn.pending[0].kind == "input":
        await agent.run(Provide(turn.pending[0].id, {}), session=turn.session)
    (result,) = [each for message in await agent.history(turn.session) for each in message.results]
    return result


async def browse(url):
    """Stands for a person whose browser opens a sign-in page, and who agrees at once."""
    async with httpx2.AsyncClient(follow_redirects=True, timeout=60) as browser:
        await browser.get(url)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
