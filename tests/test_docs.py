"""Every Python example in the README and the manual runs, and both languages have the same ones."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.models.mock import Call, MockProvider

ROOT = Path(__file__).parent.parent
TRANSLATIONS = sorted((ROOT / "docs/zh").glob("*.md"))

RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
if coroutine := eval(code, globals()):
    asyncio.run(coroutine)
"""


def examples(page):
    blocks = re.findall(r"^( *)```python\n(.*?)^\1```", page.read_text("utf-8"), re.M | re.S)
    return [textwrap.dedent(code) for _, code in blocks]


def python(*args, cwd, env, code=""):
    done = subprocess.run(
        [sys.executable, *args],
        input=code,
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_page(page, folder, env):
    return python("-c", RUNNER, page.name, cwd=folder, env=env, code="\n".join(examples(page)))


@pytest.mark.parametrize(
    "page",
    [page for page in sorted((ROOT / "docs").glob("*.md")) if examples(page)],
    ids=lambda page: page.stem,
)
def test_the_manual_runs(page, tmp_path):
    with MockProvider() as provider:
        run_page(page, tmp_path, provider.env)
    assert provider.requests == []


def test_the_readme_runs(tmp_path):
    with MockProvider(Call("refund", {"order": "A1", "cents": 500}), "Done.") as provider:
        assert run_page(ROOT / "README.md", tmp_path, provider.env) == "Done.\n"
    assert b"Refunded 500 cents on A1." in provider.requests[1].raw


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda page: page.stem)
def test_a_translation_has_the_same_examples(page):
    original = ROOT / "README.md" if page.stem == "index" else ROOT / "docs" / page.name
    assert examples(page) == examples(original) != []


def test_the_respond_example_takes_one_model_call_in_each_turn(tmp_path):
    with MockProvider(default=Call("respond", {"content": "你好！请问需要什么帮助？"})) as provider:
        for _ in range(2):
            printed = python(ROOT / "examples/respond.py", cwd=tmp_path, env=provider.env)
            assert printed == "你好！请问需要什么帮助？\nterminal_tool, model calls: 1\n"
    first, second = (request.body for request in provider.requests)
    assert (first["model"], first["stream"]) == ("qwen-plus", True)
    assert [m["role"] for m in second["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
    ]
    assert second["messages"][3]["content"].startswith("已答复")
