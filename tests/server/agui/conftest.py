"""An agent on a real server, and tabs of the real client to talk to it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.server.agui.tabs import Tab

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def driver():
    if not (shutil.which("node") and (HERE / "node_modules" / "@ag-ui" / "client").exists()):
        pytest.skip("needs Node, and `npm install --no-package-lock` in tests/server/agui")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", HERE / "driver.mjs"], **pipes) as node:
        yield f"http://127.0.0.1:{int(node.stdout.readline())}"


@pytest.fixture
def chat(driver, serve):
    """Serves a script. Gives the agent and a tab, by default of the operator `boss`."""

    async def chat(*script, name="boss", **options):
        agent, client = await serve(*script, **options)
        return agent, Tab(driver, client, name)

    return chat
