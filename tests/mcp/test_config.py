"""`mcpServers` files, as the usual clients and people write them."""

import json
import sys

import pytest

from tests.mcp.shops import SHOP, agent_with, use
from turnlog import InvalidInput
from turnlog.testing import call
from turnlog.tools.mcp import MCPConfig, MCPUnavailable


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mcp.json"


def write(file, **servers):
    file.write_text(json.dumps({"mcpServers": servers}))
    return file


async def names(config):
    try:
        return [each.name for each in await config.tools()]
    finally:
        await config.aclose()


async def test_the_servers_of_a_file_serve_one_agent(file, shop, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "s3cret-token")
    (shop.folder / "token").write_text("Bearer s3cret-token")
    variables = {"A": "${env:SHOP_TOKEN} ${UNSET:-or this} $HOME", "B": 8080, "C": True}
    write(
        file,
        local={"command": sys.executable, "args": [SHOP, "stdio"], "env": variables}
        | {"cwd": str(file.parent)},
        remote={"type": "http", "url": shop.url, "autoApprove": ["refund"]}
        | {"headers": {"Authorization": "Bearer ${SHOP_TOKEN}"}},
        off={"command": "${UNSET}", "disabled": True},
    )
    config = MCPConfig(file, {"local": {"approval": False}}, approval=True)
    async with agent_with(config) as agent:
        values = [(await use(agent, "local__variable", name=name)).output for name in variables]
        assert values == ["s3cret-token or this $HOME", "8080", "true"]
        agent.model.script.append(call("remote__refund", order="A", cents=1))
        assert (await agent.run("go")).reason == "suspended"
    assert list(config.servers) == ["local", "remote"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '\r\n{"mcpServers": {\r\n\r\n"店": {"url": "URL", "includeTools": ["pid"]}}}\r\n',
        '{"servers": {"店": {"Type": "Streamable-HTTP", "serverUrl": " URL ", "only": ["pid"]}}}',
        '{"mcp_servers": {"店": {"httpUrl": "URL", "env": {}, "args": null, "only": ["pid"]}}}',
    ],
)
async def test_other_spellings_and_encodings_read_the_same(file, shop, text, encoding):
    file.write_bytes(text.replace("URL", shop.url).encode(encoding))
    assert await names(MCPConfig(file)) == ["店__pid"]


@pytest.mark.parametrize(
    "text",
    [
        '{"$schema": "x", "s": {"type": "http", "url": "URL", "only": ["pid"]}}',
        '{"mcp": {"s": {"type": "remote", "url": "URL", "enabledTools": ["pid"]}}}',
        '{"editor.tabSize": 2, "mcp": {"servers": {"s": {"url": "URL", "tools": ["pid"]}}}}',
        '{"context_servers": {"s": {"url": "URL", "tools": ["*"], "only": ["pid"]}}}',
        '{"mcpServers": {"s": {"transport": {"type": "http", "url": "URL"}, "only": ["pid"]}}}',
        '{"mcp": {"allowed": ["s", "t"], "excluded": ["t"]}, "mcpServers": {'
        '"s": {"httpUrl": "URL", "only": ["pid"]}, "t": {"url": "URL"}, "u": {"url": "URL"}}}',
        '{"s": {"url": "URL", "only": ["pid"]}, "off": {"envFile": ".env", "enabled": false}}',
        """{ // "quoted
          "inputs": [{"id": "unused",},], /* // */
          "servers": {"s": {"url": "URL", "headers": {"A": "/* \\" ,}"}, "only": ["pid",],
          // "t": {},
        },},}""",
    ],
)
async def test_the_layouts_of_other_clients_read_the_same(file, shop, text):
    file.write_text(text.replace("URL", shop.url))
    assert await names(MCPConfig(file)) == ["s__pid"]


@pytest.mark.parametrize(
    ("place", "entry", "field"),
    [
        (".vscode/mcp.json", {"type": "local", "command": [sys.executable, SHOP, "stdio"]}, "env"),
        (
            ".mcp.json",
            {"command": {"path": sys.executable, "args": [SHOP, "stdio"]}},
            "environment",
        ),
    ],
)
async def test_commands_and_the_variables_of_editors(tmp_path, monkeypatch, place, entry, field):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("WORD", "${not expanded again}")
    variables = "${workspaceFolder}${/}a ${CLAUDE_PLUGIN_ROOT} ${userHome} {env:WORD} {kept}"
    (file := tmp_path / place).parent.mkdir(exist_ok=True)
    write(file, s=entry | {field: {"A": variables}, "cwd": "${workspaceFolder}"})
    async with agent_with(MCPConfig(file)) as agent:
        told = (await use(agent, "s__variable", name="A")).output
    assert told == f"{tmp_path}/a {tmp_path} {home} ${{not expanded again}} {{kept}}"


async def test_a_file_for_all_projects_does_not_hand_a_server_the_home_folder(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (file := tmp_path / ".cursor/mcp.json").parent.mkdir()
    write(file, files={"command": "x", "args": ["${workspaceFolder}"]})
    with pytest.raises(InvalidInput, match="belongs to no project"):
        await names(MCPConfig(file))


@pytest.mark.parametrize("shop", ["sse"], indirect=True)
async def test_a_url_that_ends_in_sse_means_the_older_transport(file, shop):
    write(file, s={"url": f"{shop.url}?key=1", "only": ["pid"]})
    assert await names(MCPConfig(file)) == ["s__pid"]
    write(file, s={"httpUrl": shop.url})
    with pytest.raises(MCPUnavailable, match=r'HTTP 405.*"type": "sse"'):
        await names(MCPConfig(file))


async def test_a_whole_command_line_is_an_error_that_says_what_to_change(file):
    with pytest.raises(MCPUnavailable, match='belong in "args"'):
        await names(MCPConfig(write(file, s={"command": "no-such-program -y shop"})))


async def test_the_caller_cannot_bring_back_a_tool_that_the_file_leaves_out(file, shop):
    chosen = {"includeTools": ["pid", "fail", "pack", "grow"], "disabledTools": ["pack"]}
    write(file, s={"url": shop.url, **chosen})
    config = MCPConfig(file, only=["pid", "fail", "pack", "refund"], exclude="fail")
    assert await names(config) == ["s__pid"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "line 1 column 1"),
        ('{"mcpServers": { /* a\ncomment */ oops}}', "not JSON.*line 2 column 12"),
        ("[]", "Expected a JSON object"),
        ('{"shop": {"program": "x"}}', 'no "mcpServers"'),
        ('{"a": {"command": "x"}, "b": {"program": "x"}}', "server 'b'.*either a command"),
        ('{"a": {"command": "${input:key}"}}', "'input:key'.*environment variable"),
        ('{"a": {"command": "{file:./key}"}}', "'file:./key'.*environment variable"),
        ('{"a": {"url": "http://a", "headersHelper": "x"}}', "not supported"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is given twice"),
        ('{"mcpServers": {"a": {}}}', "server 'a'.*either a command"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y"}}}', r"server 'a'.*\$\.args"),
        ('{"mcpServers": {"a": {"command": "${UNSET}"}}}', "variable UNSET, which is not set"),
        ('{"mcpServers": {"a": {"command": "x", "type": "ws"}}}', "not 'ws'"),
        ('{"mcpServers": {"a": {"command": "x", "approval": true}}}', "Give it to MCPConfig"),
        ('{"mcpServers": {"a": {"command": "x", "envFile": ".env"}}}', "not supported"),
    ],
)
async def test_a_bad_file_is_named_with_the_cause(file, text, complaint):
    file.write_text(text)
    with pytest.raises(InvalidInput, match=f"mcp.json.*{complaint}"):
        await names(MCPConfig(file))


async def test_a_missing_file_is_an_error_only_at_first_use(file):
    async with agent_with(MCPConfig(file)) as agent:
        with pytest.raises(InvalidInput, match=r"mcp\.json cannot be read"):
            await agent.run("go")


async def test_a_misspelt_server_is_an_error(file):
    config = MCPConfig(write(file, shop={"command": "x"}), {"shpo": {"approval": True}})
    with pytest.raises(InvalidInput, match="no server 'shpo'"):
        await names(config)
