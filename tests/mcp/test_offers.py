"""What reaches the model beside a tool's text: resources, instructions and structured content."""

import json
import sys
from pathlib import Path

import pytest

from tests.mcp.shops import agent_with, use
from tests.servers import Server
from turnlog import Media
from turnlog.testing import call
from turnlog.tools.mcp import MCPConfig, MCPServer

ORDERS = {"orders": ["A1", "A2"], "more": False}


class Library(Server):
    def command(self):
        return [sys.executable, str(Path(__file__).with_name("library.py")), str(self.port)]

    def toolset(self, **options):
        return MCPServer("lib", url=f"http://127.0.0.1:{self.port}/mcp", **options)


@pytest.fixture(scope="module")
def library():
    with Library() as server:
        yield server


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["find", "titles"]),
        ({"only": ["find", "confirm"]}, ["find"]),
        ({"resources": True, "only": ["find"]}, ["list_resources", "read_resource", "find"]),
        ({"resources": True, "exclude": ["list_resources", "find"]}, ["read_resource", "titles"]),
    ],
)
async def test_an_apps_own_tools_are_never_offered_and_resources_only_if_asked(
    library, options, names
):
    async with library.toolset(prefix="", **options) as server:
        assert [each.name for each in await server.tools()] == names


async def test_the_model_cannot_call_an_apps_own_tool(library):
    async with agent_with(library.toolset()) as agent:
        assert (await use(agent, "lib__confirm")).status == "error"


async def test_the_model_lists_and_reads_resources(library):
    async with agent_with(library.toolset(resources=True)) as agent:
        listed = json.loads((await use(agent, "lib__list_resources")).output)
        assert [(each["uri"], each["description"]) for each in listed["resources"]] == [
            ("library://rules", "How to borrow.")
        ]
        assert [each["uri_template"] for each in listed["templates"]] == ["library://covers/{isbn}"]
        rules = await use(agent, "lib__read_resource", uri="library://rules")
        assert rules.output == "[Resource library://rules]\nThree weeks."
        cover = await use(agent, "lib__read_resource", uri="library://covers/7")
        assert cover.media == (Media("image/png", b"\x89PNG7", name="library://covers/7"),)
        missing = await use(agent, "lib__read_resource", uri="library://none")
        assert missing.status == "error" and "library://none" in missing.output


@pytest.mark.parametrize("approval", [True, ["read_resource"]])
async def test_reading_a_resource_can_wait_for_approval(library, approval):
    async with agent_with(library.toolset(resources=True, approval=approval)) as agent:
        agent.model.script.append(call("lib__read_resource", uri="library://rules"))
        assert (await agent.run("go")).reason == "suspended"


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    ("texts", "data", "added"),
    [
        (["Found 2 orders."], ORDERS, True),
        (['["A1", "A2"]'], ORDERS, True),
        (["Found 2 orders."], {"result": ["A1", "A2"]}, True),
        ([json.dumps(ORDERS, indent=2)], ORDERS, False),
        (["Found 2 orders.", json.dumps(ORDERS)], ORDERS, False),
        (["A1", "A2"], {"content": "A1\nA2"}, False),
        (['{"n": 1}', '{"n": 2}'], {"result": [{"n": 1}, {"n": 2}]}, False),
    ],
)
async def test_structured_content_reaches_the_model_once(library, texts, data, added, fails):
    async with agent_with(library.toolset()) as agent:
        result = await use(agent, "lib__find", texts=texts, data=data, fails=fails)
    assert result.output == "\n".join(texts + [json.dumps(data, separators=(",", ":"))] * added)


PASSAGE = {"title": "Loans", "text": "Three weeks.", "cite_as": "[^loans]"}


@pytest.mark.parametrize(
    ("texts", "data", "output"),
    [
        ([json.dumps(PASSAGE)], PASSAGE, PASSAGE),
        ([json.dumps(PASSAGE)] * 2, {"result": [PASSAGE] * 2}, [PASSAGE] * 2),
        (["Found 1.", json.dumps([PASSAGE])], None, ["Found 1.", [PASSAGE]]),
        (["Found 1."], {"hits": [PASSAGE]}, ["Found 1.", {"hits": [PASSAGE]}]),
    ],
)
async def test_passages_can_be_cited_beside_any_text(library, texts, data, output):
    async with agent_with(library.toolset()) as agent:
        agent.model.script += [call("lib__find", texts=texts, data=data), "Three weeks. [^loans]"]
        result = await agent.run("How long?")
    assert [source.title for source in result.sources] == ["Loans"]
    assert agent.model.requests[-1].messages[-1].results[0].output == output


async def test_a_list_from_the_sdks_server_is_not_doubled(library):
    async with agent_with(library.toolset()) as agent:
        assert (await use(agent, "lib__titles")).output == "Emma\n1984"


async def test_quoted_json_is_decoded_where_the_servers_schema_allows_no_string(library):
    async with agent_with(library.toolset()) as agent:
        result = await use(agent, "lib__find", texts='["[1]"]', data='{"a": "2"}', fails="false")
    assert (result.status, result.output) == ("ok", '[1]\n{"a":"2"}')


async def test_a_servers_instructions_follow_the_agents_under_its_name(library, tmp_path):
    url = f"http://127.0.0.1:{library.port}/mcp"
    (file := tmp_path / "mcp.json").write_text(json.dumps({"filed": {"url": url}}))
    silent = library.toolset(instructions=False, prefix="a_"), library.toolset(only=[])
    async with agent_with(library.toolset(), MCPConfig(file), *silent, instructions="Hi.") as agent:
        await agent.run("go")
    assert agent.model.requests[0].system.split("\n\n") == ["Hi."] + [
        f"The MCP server '{name}' says this of its tools, whose names here begin with {name}__:\n"
        "Call find before you lend."
        for name in ("lib", "filed")
    ]
