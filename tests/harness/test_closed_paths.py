"""A rule on a path holds for every tool that could show or change that file."""

import pytest

from tests.harness.using import sandboxed
from tests.kit import agent_of, results_of
from turnlog import Approve
from turnlog.harness import Files, Permissions, Rule, Workspace
from turnlog.testing import call


@pytest.fixture
def workspace(tmp_path):
    for name in ".env", "app/.ENV", "app/config/key", "app/code.py", "secrets/a":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("token = OPEN" if name.endswith(".py") else "token = SECRET")
    return Workspace(tmp_path, shared=True)


async def results(pieces, *calls):
    agent = agent_of(*calls, "Done.", middleware=pieces)
    await agent.run("Go.", session="s")
    return await results_of(agent)


CLOSED = [".env", "secrets/*", "/workspace/app/config/key"]


@pytest.mark.parametrize("kind", ["deny", "ask"])
@pytest.mark.parametrize("tool", ["*_file", "read_file", "*"])
async def test_a_search_and_a_listing_leave_it_out(workspace, kind, tool):
    pieces = [Files(workspace), Permissions(**{kind: [Rule(tool, path=CLOSED)]})]
    found, listed, direct = await results(
        pieces,
        call("search_files", text="token"),
        call("list_files", glob="*"),
        call("search_files", text="token", path="app/config/key"),
    )
    assert found.output == "app/code.py:1: token = OPEN"
    assert listed.output.split() == ["app/", "app/code.py", "app/config/"]
    assert direct.status == "error"


async def test_it_holds_in_a_subagent_and_for_a_function_however_the_path_is_written(workspace):
    rules = Permissions(deny=[Rule("read_file", path=lambda path: path == ".env")])
    calls = [call("read_file", path="./.env"), call("search_files", text="token", glob=".env")]
    child = agent_of(calls, "Done.", name="child", middleware=[Files(workspace)])
    agent = agent_of(call("child", task="Look."), "Done.", tools=[child], middleware=[rules])
    await agent.run("Go.", session="s")
    read, found = await results_of(agent, child=(await results_of(agent))[0].id)
    assert (read.status, found.output) == ("error", "No line holds that text.")


@pytest.mark.parametrize("tool", ["read_file", "write_file", "edit_file"])
async def test_neither_writer_gets_around_it(workspace, tool):
    found = await results(
        [Files(workspace), Permissions(deny=[Rule(tool, path=".env")])],
        call("write_file", path=".env", content=""),
        call("edit_file", path=".env", old="token", new=""),
        call("read_file", path=".env"),
    )
    reading = "denied" if tool == "read_file" else "ok"
    assert [result.status for result in found] == ["denied", "denied", reading]


async def test_an_approved_call_reaches_the_path_that_was_asked_about(workspace):
    pieces = [Files(workspace), Permissions(ask=[Rule("*_file", path=".env")])]
    agent = agent_of(call("read_file", path=".env"), "Done.", middleware=pieces)
    [wait] = (await agent.run("Go.", session="s")).pending
    await agent.run(Approve(wait.id), session="s")
    assert (await results_of(agent))[0].output == "token = SECRET"


@pytest.mark.parametrize("by_rule", [True, False])
async def test_a_command_can_neither_read_change_nor_move_it(workspace, by_rule):
    pieces = [sandboxed(workspace), Files(workspace, hide=[] if by_rule else CLOSED)]
    pieces += [Permissions(deny=[Rule("*_file", path=CLOSED)])] * by_rule
    commands = [
        "echo > .env; rm -rf secrets; ln .env hard; mv app/config c; mv app b; echo a > app/new",
        "grep -rs token . /proc/[0-9]*/root/workspace/.env; cat app/new",
    ]
    _, seen = await results(pieces, *(call("shell", command=each) for each in commands))
    assert seen.output == "./app/code.py:token = OPEN\na\n"
    for name in ".env", "secrets/a", "app/config/key":
        assert (workspace.root / name).read_text() == "token = SECRET"


async def test_a_rule_on_writing_leaves_a_path_readable_to_commands(workspace):
    rules = Permissions(deny=[Rule("write_file", path="app"), Rule("read_file", path="key")])
    command = "exec 2>&-; echo > app/code.py; touch app/config/new; cat app/code.py; ls app/config"
    pieces = [sandboxed(workspace), Files(workspace), rules]
    [seen] = await results(pieces, call("shell", command=command))
    assert seen.output == "token = OPENkey\n"
