"""A coding agent fixes a failing test in a scratch repository, with one approval.

    python examples/coding_agent.py                           # a scripted model; real tools
    python examples/coding_agent.py --model dashscope:qwen-plus

It reads files and runs the tests freely, in the sandbox, and asks before it changes a file. Where
bubblewrap does not work, it also asks before each command.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from turnlog import Agent, Answer, Approve, Deny, Model, Pending, Request, result_text
from turnlog.harness import Permissions, Rule, Shell, Workspace, assemble
from turnlog.testing import ScriptedModel, call

TEST = "python3 -B -m unittest"

REPOSITORY = {
    "prices.py": """\
def discounted(cents, percent):
    return cents * percent // 100
""",
    "test_prices.py": """\
import unittest

from prices import discounted


class Prices(unittest.TestCase):
    def test_ten_percent_off(self):
        self.assertEqual(discounted(2000, 10), 1800)
""",
}


def coding_agent(model: str | Model, repository: Path) -> Agent:
    workspace, python = Workspace(repository, shared=True), Path(sys.base_prefix)
    shell = Shell(workspace, visible=[python], env={"PATH": f"{python / 'bin'}:/usr/bin:/bin"})
    reading = ["read_file", "list_files", "search_files", "read_result"]
    rules = Permissions(
        allow=[*reading, Rule("shell", command=[f"{TEST} *", "ls *"])],
        deny=[Rule("write_file", path=".git")],
    )
    return Agent(
        model,
        instructions=f"You fix code. Run the tests with `{TEST}`. Do not change the tests.",
        middleware=assemble(workspace, shell=shell, notes=False, permissions=rules),
        store="memory://",
    )


def scripted() -> Model:
    def report(request: Request) -> str:
        passed = request.messages[-1].results[0].status == "ok"
        return "Fixed: the tests pass." if passed else "The tests still fail."

    return ScriptedModel(
        call("shell", command=TEST),
        call("search_files", text="def discounted"),
        call("read_file", path="prices.py"),
        call("edit_file", path="prices.py", old="* percent", new="* (100 - percent)"),
        call("shell", command=TEST),
        report,
    )


def decide(wait: Pending) -> Answer:
    print(f"{wait.name} {wait.args!a}: {wait.reason} Allow it? [y/N] ", end="", flush=True)
    return Approve(wait.id) if sys.stdin.readline().strip().lower() == "y" else Deny(wait.id)


async def fix(agent: Agent) -> None:
    result = await agent.run("A test fails. Fix the code.")
    while result.reason == "suspended":
        result = await agent.run(*map(decide, result.pending), session=result.session)
    print()
    for message in await agent.history(result.session):
        for each in message.results:
            print(f"{each.name}: {each.status}: {result_text(each).strip()[-60:]!a}")
    print(result.text)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    model = parser.parse_args().model or scripted()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in REPOSITORY.items():
            Path(folder, name).write_text(text)
        async with coding_agent(model, Path(folder)) as agent:
            await fix(agent)


if __name__ == "__main__":
    asyncio.run(main())
