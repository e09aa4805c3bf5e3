"""Uses the feature of one extra, for `check-install.sh`. It reaches no server but its own."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from turnlog import Agent, ModelError
from turnlog.stores import Encrypted, open_store
from turnlog.testing import ScriptedModel, call

MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop")
@server.tool()
def ping() -> str:
    return "pong"
server.run()
"""


async def take_a_turn(*script, store="memory://", **options):
    async with Agent(ScriptedModel(*script, "Done."), store=store, **options) as agent:
        assert (await agent.run("Hi", session="s")).text == "Done."
        results = [result for message in await agent.history("s") for result in message.results]
    assert [result.status for result in results] == ["ok"] * len(script)


@asynccontextmanager
async def provider():
    """Gives a URL that refuses each request, with its Authorization header as the reason."""

    async def refuse(request):
        scheme = request.headers["authorization"].split()[0]
        return web.json_response({"error": {"message": scheme}, "message": scheme}, status=400)

    await (runner := web.ServerRunner(web.Server(refuse))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


async def refusal_of(model):
    async with Agent(model, store="memory://") as agent:
        try:
            await agent.run("Hi")
        except ModelError as error:
            return str(error)


async def use(extra):
    match extra:
        case "redis":
            open_store("redis://127.0.0.1")  # loads the driver, and connects to nothing
        case "postgres":
            open_store("postgresql://127.0.0.1/shop")
        case "temporal":
            from turnlog.temporal import running_worker

            assert callable(running_worker)
        case "server":
            from turnlog.server import create_app

            create_app(Agent(ScriptedModel()), a2a=True)
        case "aistio":
            from turnlog.server import Aistio

            Aistio("http://127.0.0.1", token="t", base_url="http://127.0.0.1", grpc="127.0.0.1:1")
        case "mcp":
            from turnlog.tools.mcp import MCPServer

            shop = MCPServer("shop", command=sys.executable, args=["-c", MCP_SERVER])
            await take_a_turn(call("shop__ping"), tools=[shop])
        case "otel":
            from turnlog.observe import OpenTelemetry

            await take_a_turn(middleware=[OpenTelemetry()])
        case "encryption":
            await take_a_turn(store=Encrypted("memory://", keys=[os.urandom(32)]))
        case "skills":
            from turnlog.harness import Skills

            Path("skill").mkdir(exist_ok=True)
            Path("skill/SKILL.md").write_text("---\nname: greet\ndescription: Greet.\n---\nSay hi.")
            await take_a_turn(call("load_skill", name="greet"), middleware=[Skills("skill")])
        case "bedrock":
            from botocore.credentials import Credentials

            from turnlog.models import Bedrock

            async with provider() as url:
                model = Bedrock("m", url, region="us-east-1", credentials=Credentials("id", "key"))
                assert "AWS4-HMAC-SHA256" in await refusal_of(model)
        case "vertex":
            from google.oauth2.credentials import Credentials

            from turnlog.models import VertexGemini

            async with provider() as url:
                model = VertexGemini("m", url, project="shop", credentials=Credentials("a-token"))
                assert "Bearer" in await refusal_of(model)
        case _:
            sys.exit(f"Add a case for the extra {extra!r} to {__file__}.")


asyncio.run(use(sys.argv[1]))
