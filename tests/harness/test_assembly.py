"""The assembled harness has the pieces that were asked for, and stands on the public API."""

import ast
import subprocess
import sys
from pathlib import Path

import turnlog.harness
from tests.kit import agent_of, statuses
from turnlog import Message, Middleware
from turnlog.harness import Permissions, assemble
from turnlog.testing import call

FILE_TOOLS = {"read_file", "write_file", "edit_file", "list_files", "search_files"}


def tools(*workspace, **options):
    return set(agent_of(middleware=assemble(*workspace, **options)).tools) - {"read_result"}


def test_each_piece_can_be_left_out(tmp_path):
    (tmp_path / "SKILL.md").write_text("---\ndescription: A skill.\n---\n")
    assert tools() == {"save_note", "delete_note"}
    assert tools(tmp_path, notes=False) == {*FILE_TOOLS, "shell"}
    assert tools(tmp_path, notes=False, shell=False) == FILE_TOOLS
    assert tools(tmp_path, notes=False, files=False, skills=tmp_path) == {"shell", "load_skill"}


async def test_the_pieces_work_together(tmp_path):
    calls = [
        call("write_file", path="big", content="word " * 9000),
        call("read_file", path="big"),
        call("save_note", name="file", text="big"),
        call("shell", command="ls"),
    ]
    pieces = assemble(tmp_path, max_tokens=4000, permissions=Permissions(deny=["shell"]))
    agent = agent_of(calls, then="Done.", middleware=pieces)
    await agent.run("Go.", session="s")
    await agent.run("Again.", session="s")
    assert [status for _, status in await statuses(agent)] == ["ok", "ok", "ok", "denied"]
    assert [request.purpose for request in agent.model.requests].count("summary") >= 1
    assert '"file": "big"' in agent.model.requests[-1].system


async def test_no_piece_holds_a_reply_back_or_takes_part_in_a_side_request(tmp_path):
    class Titling(Middleware):
        async def on_reasoning(self, ctx, request, next):
            side = request.replace(system="A title.", messages=[Message.user("x" * 9000)])
            await ctx.ask(side.replace(purpose="title", tools=()))
            return await next(request)

    (tmp_path / "SKILL.md").write_text("---\ndescription: A skill.\n---\n")
    pieces = assemble(tmp_path, max_tokens=2000, skills=tmp_path, permissions=Permissions())
    assert {piece.hold for piece in pieces} == {None}
    assert {type(piece).on_agent for piece in pieces} == {Middleware.on_agent}
    agent = agent_of("Title", "Hi.", middleware=[Titling(), *pieces])
    assert (await agent.run("Hi.")).text == "Hi."
    side, step = agent.model.requests
    assert (side.system, side.messages[0].text, step.purpose) == ("A title.", "x" * 9000, "step")


def test_the_harness_imports_only_public_names():
    for file in Path(turnlog.harness.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "turnlog":
                assert {alias.name for alias in node.names} <= set(turnlog.__all__)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("turnlog."):
                assert node.module.split(".")[1] in ("harness", "errors")


def test_importing_it_loads_nothing_heavy_or_unix_only():
    program = (
        "import sys; sys.modules.update(fcntl=None, pwd=None, resource=None, termios=None);"
        "import turnlog.harness; print({'aiohttp', 'pydantic', 'yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
