"""Every Python example in the manual runs: today's, in both languages, and those of 0.1."""

import re
import subprocess

import pytest

from tests.manual import ROOT, blocks_in, python, run_blocks
from tests.models.mock import Call, MockProvider
from tests.upgrade.release import RELEASE

TRANSLATIONS = sorted((ROOT / "docs/zh").glob("*.md"))
RELEASED_PAGES = [
    "ag-ui", "ending-a-turn", "events", "harness", "importing", "index", "log-format", "mcp",
    "middleware", "models", "observers", "server", "sessions", "stores", "temporal", "testing",
    "tools", "waiting",
]  # fmt: skip


def examples(page):
    return blocks_in(page.read_text("utf-8"))


def original_of(page):
    return ROOT / "README.md" if page.stem == "index" else ROOT / "docs" / page.name


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    if done.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    return done.stdout


def check_page(blocks, name, folder):
    assert blocks
    with MockProvider() as provider:
        run_blocks(blocks, name, folder, provider.env)
    assert provider.requests == []


def check_readme(blocks, folder):
    with MockProvider(Call("refund", {"order": "A1", "cents": 500}), "Done.") as provider:
        assert run_blocks(blocks, "README.md", folder, provider.env) == "Done.\n"
    assert b"Refunded 500 cents on A1." in provider.requests[1].raw


@pytest.mark.parametrize(
    "page",
    [p for p in sorted((ROOT / "docs").glob("*.md")) if examples(p) and p.stem != "tutorial"],
    ids=lambda page: page.stem,
)
def test_the_manual_runs(page, tmp_path):
    check_page(examples(page), page.name, tmp_path)


def test_the_readme_runs(tmp_path):
    check_readme(examples(ROOT / "README.md"), tmp_path)


@pytest.mark.parametrize("page", RELEASED_PAGES)
def test_the_released_manual_runs_unchanged(page, tmp_path):
    check_page(blocks_in(git("show", f"{RELEASE}:docs/{page}.md")), page, tmp_path)


def test_the_released_readme_runs_unchanged(tmp_path):
    check_readme(blocks_in(git("show", f"{RELEASE}:README.md")), tmp_path)


def test_no_released_page_is_left_out():
    found = git("grep", "--files-with-matches", "```python", RELEASE, "--", ":(glob)docs/*.md")
    assert found.split() == [f"{RELEASE}:docs/{page}.md" for page in RELEASED_PAGES]


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda page: page.stem)
def test_a_translation_has_the_same_examples(page):
    assert examples(page) == examples(original_of(page)) != []


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda page: page.stem)
def test_a_translation_has_the_same_sections_and_rows(page):
    def outline(path):
        text = path.read_text("utf-8")
        if page.stem == "index":
            text = text[: text.rindex("\n## ")]  # each language lists its own pages
        return re.findall(r"^(?:## |\||- |```\w+)", text, re.M)

    assert outline(page) == outline(original_of(page))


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
