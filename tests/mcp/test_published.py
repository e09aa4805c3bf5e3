"""The reference server that MCP's makers publish, `@modelcontextprotocol/server-everything`."""

import shutil
from pathlib import Path

import pytest

from tests.mcp.shops import agent_with, use
from turnlog import Approve
from turnlog.testing import call
from turnlog.tools.mcp import MCPServer

NAME = "mcp-server-everything"
INSTALLED = Path(__file__).parents[2] / ".cache/mcp/node_modules/.bin"


@pytest.fixture
def everything():
    return (
        shutil.which(NAME)
        or shutil.which(NAME, path=INSTALLED)
        or pytest.skip(f"{NAME} is not installed; `make test` installs it")
    )


async def test_text_images_progress_and_approval(everything):
    server = MCPServer("all", command=everything, approval=["get-sum"])
    async with agent_with(server) as agent:
        assert (await use(agent, "all__echo", message="你好")).output == "Echo: 你好"
        assert "required" in (await use(agent, "all__echo")).output
        (image,) = (await use(agent, "all__get-tiny-image")).media
        assert image.mime_type == "image/png" and image.data.startswith(b"\x89PNG")

        agent.model.script.append(
            call("all__trigger-long-running-operation", duration=0.3, steps=3)
        )
        events = [event async for event in agent.stream("go")]
        reports = [(event.done, event.total) for event in events if event.type == "tool_progress"]
        assert reports[:2] == [(1, 3), (2, 3)]  # the last one races with the result

        agent.model.script.append(call("all__get-sum", a=2, b=40))
        (wait,) = (await agent.run("go", session="s")).pending
        await agent.run(Approve(wait.id), session="s")
        assert "42" in agent.model.requests[-1].messages[-1].results[0].output
