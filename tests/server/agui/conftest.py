"""An agent on a real server, and tabs of the real client to talk to it."""

import shutil
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tests.kit import Shop, agent_of
from tests.server.agui.tabs import Tab
from tests.server.live import by_header, served
from turnlog.server import create_app

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def driver():
    if not (shutil.which("node") and (HERE / "node_modules" / "@ag-ui" / "client").exists()):
        pytest.skip("needs Node, and `npm install --no-package-lock` in tests/server/agui")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", HERE / "driver.mjs"], **pipes) as node:
        yield f"http://127.0.0.1:{int(node.stdout.readline())}"


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def serve(shop):
    """Serves a script. Gives the agent and an HTTP client."""
    async with AsyncExitStack() as stack:

        async def serve(*script, policy=None, tools=(), **options):
            agent = agent_of(*script, tools=[*shop.tools, *tools], **options)
            app = create_app(agent, authenticate=by_header, policy=policy, recover_every=None)
            return agent, await stack.enter_async_context(served(app))

        yield serve
        shop.gate.opened.set()


@pytest.fixture
def chat(driver, serve):
    """Serves a script. Gives the agent and a tab, by default of the operator `boss`."""

    async def chat(*script, name="boss", **options):
        agent, client = await serve(*script, **options)
        return agent, Tab(driver, client, name)

    return chat
