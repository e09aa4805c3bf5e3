"""Rules decide by tool and by argument, and are not fooled by another way of writing it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from uuid import UUID

import pytest

from tests.kit import Shop, agent_of, results_of, statuses
from turnlog import Approve, Gate, InvalidInput, tool
from turnlog.harness import Permissions, Rule
from turnlog.testing import call


async def shell(command: str | list[str]) -> str:
    return "ran"


async def write(path: str = "default.txt", size: int = 0) -> str:
    return "ran"


async def remove(paths: list[Path]) -> str:
    return "ran"


TOOLS = [shell, write, remove]


async def decision(rules, tool, **args):
    agent = agent_of(call(tool, **args), "Done.", tools=TOOLS, middleware=[rules])
    if (await agent.run("Go.", session="s")).pending:
        return "ask"
    [(_, status)] = await statuses(agent)
    return {"ok": "allow", "denied": "deny"}.get(status, status)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"allow": ["write"], "ask": ["write"], "deny": ["w*"]}, "deny"),
        ({"allow": ["write"], "ask": ["*"]}, "ask"),
        ({"allow": ["write"], "default": "deny"}, "allow"),
        ({"allow": ["shell"]}, "ask"),
        ({"allow": []}, "ask"),
        ({"deny": ["shell"]}, "allow"),
        ({"deny": "write"}, "deny"),
        ({"default": "deny"}, "deny"),
        ({"ask": ["write"], "default": "deny"}, "ask"),
        ({"deny": [Rule("write", path="default.txt")]}, "deny"),
        ({"deny": [Rule("*", command="*")]}, "allow"),
        ({"allow": [Rule("write", path="*.txt", size=lambda size: size > 9)]}, "ask"),
        ({"allow": [Rule("write", path="*.txt", size=[0, 1])]}, "allow"),
    ],
)
async def test_deny_wins_then_ask_then_allow(options, expected):
    assert await decision(Permissions(**options), "write") == expected


PATHS = {
    "allow": ["src/a.py", "./src//deep/a.py", "README.md", "src/a..b"],
    "ask": ["src/../b", "src/a/../../b", "../src/a", "srcs/a", "/src/a", "src/..\\b", "/a.md"],
    "deny": [
        ".env", "./.env", "src/../.env", "src/.ENV", "/workspace/.env", ".env/", "src\\.env",
        "secrets", "secrets/a/b", "src/../secrets/./a", "/etc/x", "//etc/x", "a/../../../etc/x",
    ],
}  # fmt: skip


@pytest.mark.parametrize("expected", PATHS)
async def test_paths_are_judged_by_where_they_lead(expected):
    rules = Permissions(
        allow=[Rule("write", path=["src/*", "*.md"])],
        deny=[Rule("write", path=[".env", "secrets/*", "/etc/*"])],
    )
    found = {path: await decision(rules, "write", path=path) for path in PATHS[expected]}
    assert found == dict.fromkeys(PATHS[expected], expected)


async def test_a_list_is_allowed_by_all_of_its_items_and_denied_by_any():
    rules = Permissions(allow=[Rule("remove", paths="tmp/*")], deny=[Rule("remove", paths=".git")])
    assert await decision(rules, "remove", paths=["tmp/a", "tmp/b"]) == "allow"
    assert await decision(rules, "remove", paths=["tmp/a", "b"]) == "ask"
    assert await decision(rules, "remove", paths=["tmp/a", ".git/HEAD"]) == "deny"


COMMANDS = {
    "allow": [
        "git status", " git  'status' -s", "git status && ls -l | ls", "ls 2>&1", "ls 'a;(b)'",
        'ls "a b"\nls', ["ls", "a; b"], "ls firm", "ls >/dev/null",
    ],
    "ask": [
        "git statusx", "git status; make", "git status && make", "ls || make", "ls | make",
        "ls & make", "ls\nmake", "ls $(make)", "ls `make`", 'ls "$(make)"', "ls <(make)", "ls > f",
        "ls >/dev/null/../f", "ls \\'; make #'", "ls #'\nmake\n'", "ls 'open", "X=1 ls", "", ";",
        "ls ../up", "./ls", ["make", "ls"],
    ],
    "deny": [
        "rm", "rm -r a", "ls; rm a", "ls&&rm a", "ls\nrm a", "ls $(rm a)", "ls `rm a`", "(rm a)",
        "/bin/rm a", "sudo rm a", "X=1 rm a", "r'm' a", "\\rm a", "r\\\nm a", "sh -c 'rm a'",
        "ls | xargs rm", "rm>f a", "git  push origin", "{ rm a; }", "rm\ta", ["rm", "a"],
    ],
}  # fmt: skip


@pytest.mark.parametrize("expected", COMMANDS)
async def test_each_command_of_a_line_is_judged(expected):
    rules = Permissions(
        allow=[Rule("shell", command=["git status *", "ls *"])],
        deny=[Rule("shell", command=["rm *", "git push"])],
    )
    found = [(each, await decision(rules, "shell", command=each)) for each in COMMANDS[expected]]
    assert found == [(each, expected) for each in COMMANDS[expected]]


async def test_a_command_that_might_be_a_denied_one_asks():
    rules = Permissions(deny=[Rule("shell", command="rm *")])
    for command in "$X a", "r${none}m a", "/bin/r? a", "ls; {r,}m a", "$'\\x72m' a":
        assert await decision(rules, "shell", command=command) == "ask"
    assert await decision(rules, "shell", command="ls *.py") == "allow"


async def test_edited_arguments_are_checked_again():
    rules = Permissions(ask=["write"], deny=[Rule("write", path=".env")])
    agent = agent_of(*[call("write", path="a")] * 2, "Done.", tools=TOOLS, middleware=[rules])
    [wait] = (await agent.run("Go.", session="s")).pending
    edit = Approve(wait.id, {"path": "a/../.env"}, always=True)
    [wait] = (await agent.run(edit, session="s")).pending
    await agent.run(Approve(wait.id, {"path": "b"}), session="s")
    assert await statuses(agent) == [("write", "denied"), ("write", "ok")]


async def asks(store, session, line, **answer):
    """Whether a call asks, in an agent that has nothing cached. It is then approved."""
    rules = Permissions(allow=["child", "refund"], ask=[Rule("write", path="*.lock")])
    child = agent_of(call("write"), "Done.", name="child", tools=TOOLS)
    tools = [*TOOLS, child, Shop().refund]
    async with agent_of(line, "Done.", tools=tools, middleware=[rules], store=store) as agent:
        waits = (await agent.run("Go.", session=session)).pending
        if waits:
            await agent.run(Approve(waits[0].id, **answer), session=session)
        assert (await results_of(agent, session))[-1].status == "ok"
    return bool(waits)


async def test_always_lasts_for_the_session_and_for_what_was_asked(sqlite_url):
    assert await asks(sqlite_url, "s", call("write", path="a"))
    assert await asks(sqlite_url, "s", call("write", path="a"), always=True)
    assert not await asks(sqlite_url, "s", call("write", path="b"))
    assert not await asks(sqlite_url, "s", call("child", task="Write."))
    assert await asks(sqlite_url, "s", call("write", path="uv.lock"))
    assert await asks(sqlite_url, "other", call("write", path="a"))


async def test_always_for_a_command_is_for_that_command(sqlite_url):
    assert await asks(sqlite_url, "s", call("shell", command="make"), always=True)
    assert not await asks(sqlite_url, "s", call("shell", command="make"))
    assert await asks(sqlite_url, "s", call("shell", command="make; curl"))


async def test_always_given_to_a_subagent_is_kept_by_the_session(sqlite_url):
    assert await asks(sqlite_url, "s", call("child", task="Write."), always=True)
    assert not await asks(sqlite_url, "s", call("child", task="Write."))


async def test_a_tools_own_approval_yields_to_always_and_not_to_allow(sqlite_url):
    assert await asks(sqlite_url, "s", call("refund", cents=1), always=True)
    assert not await asks(sqlite_url, "s", call("refund", cents=1))


@pytest.mark.parametrize("line", [call("write"), call("refund", cents=1)])
async def test_an_end_user_cannot_grant_always(sqlite_url, line):
    assert await asks(sqlite_url, "s", line, always=True, operator=False)
    assert await asks(sqlite_url, "s", line)


@pytest.mark.parametrize(
    ("approval", "again"),
    [(True, []), ("Ask a manager.", ["Ask a manager."]), ([Gate("boss", "Large.")], ["Large."])],
)
async def test_always_passes_no_gate_that_was_not_shown_or_has_a_role(approval, again):
    tools, rules = [tool(write, approval=approval)], Permissions(ask=["write"])
    agent = agent_of(call("write"), call("write"), "Done.", tools=tools, middleware=[rules])
    [wait] = (await agent.run("Go.", session="s")).pending
    waits = (await agent.run(Approve(wait.id, always=True), session="s")).pending
    assert [wait.reason for wait in waits] == again
    if waits:
        waits = (await agent.run(Approve(waits[0].id, always=True), session="s")).pending
        assert [wait.role for wait in waits] == ["boss"] * isinstance(approval, list)


async def test_always_ends_when_the_tool_changes(sqlite_url):
    async def waits(version):
        options = {"tools": [tool(write, version=version)], "store": sqlite_url}
        rules = Permissions(ask=["write"])
        async with agent_of(call("write"), "Done.", middleware=[rules], **options) as agent:
            if pending := (await agent.run("Go.", session="s")).pending:
                await agent.run(Approve(pending[0].id, always=True), session="s")
        return bool(pending)

    assert [await waits(1), await waits(1), await waits(2)] == [True, False, True]


FINGERPRINTS = """
import re
from decimal import Decimal
from functools import partial
from operator import lt
from turnlog.harness import Permissions, Rule

def above(limit):
    return lambda size: size > limit

class Above:
    def __init__(self, limit):
        self.limit = limit
    def __call__(self, size):
        return size > self.limit

for wanted in [
    "a", "b", {"a", "b", "c"}, 1, Decimal("1.5"), lambda n: n > 1, lambda n: n > 2, lambda n: n < 1,
    lambda n: n in {"x", "y", "z"}, above(1), above(2), Above(1), Above(2), partial(lt, 1),
    partial(lt, 2), re.compile("a").search, re.compile("b").search, str.isupper, str.islower,
]:
    for kind in "allow", "ask", "deny":
        print(Permissions(**{kind: [Rule("write", size=wanted)]}).fingerprint)
"""


def test_a_fingerprint_is_the_same_in_every_process_and_tells_rules_apart():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", lead + FINGERPRINTS], env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
        for lead, seed in [("", "1"), ("import json\n\n", "2")]
    )
    assert first == second and len(set(first)) == len(first) == 57
    assert Permissions(deny=["a", "b"]).fingerprint == Permissions(deny=["b", "a"]).fingerprint


async def test_a_rule_keeps_its_patterns_to_itself_and_the_tools_own_gate_follows():
    async def large(ctx, args):
        return args["size"] > 9 and "It is large."

    tools, rules = [tool(write, approval=large)], Permissions(ask=[Rule("write", path="*.txt")])
    agent = agent_of([call("write"), call("write", size=10)], tools=tools, middleware=[rules])
    waits = (await agent.run("Go.", session="s")).pending
    assert [wait.reason for wait in waits] == ["A permission rule asks for approval."] * 2
    result = await agent.run(*(Approve(wait.id) for wait in waits), session="s")
    assert [(w.call_id, w.reason) for w in result.pending] == [(waits[1].id, "It is large.")]


async def test_rules_cover_mcp_tools(tmp_path):
    mcp = pytest.importorskip("turnlog.tools.mcp")
    (tmp_path / "server.py").write_text(
        "from mcp.server import MCPServer\n"
        "server = MCPServer('disk')\n"
        "@server.tool()\n"
        "def read(path: str) -> str:\n"
        "    return 'text of ' + path\n"
        "server.run()\n"
    )
    server = mcp.MCPServer("disk", command=sys.executable, args=[str(tmp_path / "server.py")])
    rules = Permissions(allow=[Rule("disk__*", path="docs/*")], deny=[Rule("disk__*", path=".env")])
    calls = [call("disk__read", path=path) for path in ("docs/a", "docs/../.env", "b")]
    async with agent_of(calls, tools=[server], middleware=[rules]) as agent:
        [wait] = (await agent.run("Go.", session="s")).pending
        assert wait.args == {"path": "b"}
        assert [status for _, status in await statuses(agent)] == ["ok", "denied"]


@pytest.mark.parametrize("wanted", [UUID(int=7), str(UUID(int=7)), "0000*"])
async def test_a_uuid_is_matched_as_it_is_written(wanted):
    async def drop(id: UUID) -> str:
        return "ran"

    rules = Permissions(deny=[Rule("drop", id=wanted)])
    agent = agent_of(call("drop", id=str(UUID(int=7))), "Done.", tools=[drop], middleware=[rules])
    await agent.run("Go.", session="s")
    assert await statuses(agent) == [("drop", "denied")]


def test_rules_that_could_never_work_are_refused():
    for wanted in re.compile("a"), [range(9)]:
        with pytest.raises(InvalidInput, match="Use a function"):
            Rule("write", path=wanted)

    async def check(value):
        return False

    with pytest.raises(InvalidInput, match="tool's name"):
        Permissions(deny=["shell(rm *)"])
    with pytest.raises(InvalidInput, match="tool's name"):
        Permissions(deny=[shell])
    with pytest.raises(InvalidInput, match="not a command"):
        Rule("shell", command="echo 'a")
    with pytest.raises(InvalidInput, match="async"):
        Rule("write", path=check)
    with pytest.raises(InvalidInput, match="default"):
        Permissions(default="yes")
