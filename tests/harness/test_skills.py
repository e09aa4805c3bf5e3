"""Skills are named in the prompt, loaded on demand, and read as people save them."""

import re
import sys

import pytest

from tests.harness.using import error, output, sandboxed
from tests.kit import agent_of, results_of
from turnlog import Approve, InvalidInput, MissingExtra
from turnlog.harness import Shell, Skills
from turnlog.testing import call

SKILL = """\
---
name: 退款
description: >
  处理退款: how to
  refund an order.
---
# Refunds

Check the order first.

---
Then pay.
"""
BODY = "# Refunds\n\nCheck the order first.\n\n---\nThen pay."


def saved(root, content=SKILL, folder="refunds", name="SKILL.md"):
    (root / folder).mkdir(exist_ok=True)
    (root / folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


async def test_only_the_description_is_in_the_prompt(tmp_path):
    agent = agent_of("Hi.", instructions="Be kind.", middleware=[Skills(saved(tmp_path))])
    await agent.run("Hi.")
    first, _, _, line = agent.model.requests[0].system.splitlines()
    assert (first, line) == ("Be kind.", "- 退款: 处理退款: how to refund an order.")


async def test_a_skill_and_its_files_are_loaded_on_demand(tmp_path):
    folder = saved(tmp_path) / "refunds"
    (folder / "forms").mkdir()
    (folder / "forms/a.md").write_bytes(b"\xef\xbb\xbfForm\r\n")
    for secret in tmp_path / "key", folder / ".env":
        secret.write_text("secret")
    (folder / "link").symlink_to(tmp_path / "key")
    skills = Skills(folder)
    assert await output(skills, "load_skill", name="退款") == f"{BODY}\n\n[Its files: forms/a.md]"
    assert await output(skills, "load_skill", name="退款", file="./forms/a.md") == "Form\n"
    for file in "../key", str(tmp_path / "key"), "link", ".env":
        assert "has no file" in await error(skills, "load_skill", name="退款", file=file)
    assert "Use: 退款" in await error(skills, "load_skill", name="other")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + SKILL,
        "\ufeff" + SKILL.replace("\n", "\r\n"),
        SKILL.replace("\n", "\r"),
        "\n \n" + SKILL + "\n\n",
        SKILL.replace("---\n", "--- \n", 2),
        SKILL.replace("name:", "\nName:").replace("description:", "\nDESCRIPTION:"),
        SKILL.replace("name: 退款", 'name: "退款"\nmetadata:\n  version: 1.0'),
        SKILL.rstrip(),
        SKILL.replace("name: ", "name:\xa0"),
    ],
)
@pytest.mark.parametrize("name", ["SKILL.md", "skill.MD"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content, name):
    [skill] = Skills(saved(tmp_path, content, name=name)).skills.values()
    assert skill[:3] == ("退款", "处理退款: how to refund an order.", BODY)


def test_a_name_is_text_and_by_default_the_folders(tmp_path):
    saved(tmp_path, "---\nname: no\ndescription: 2024\n---", "a")
    saved(tmp_path, "---\ndescription: B\n---", "b")
    assert [s[:2] for s in Skills(tmp_path).skills.values()] == [("no", "2024"), ("b", "B")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "must begin with front matter"),
        ("# Title\n" + SKILL, "must begin with front matter"),
        ("---\nname: a\n", "must begin with front matter"),
        ("---\nname: a\n---\n", "needs `name:` and `description:`"),
        ("---\ndescription: [a]\n---\n", "as text"),
        ("---\nname: a\ndescription: Use when: b\n---\n", '(?s)"quotes".*line 3'),
        ("---\nname: " + "[" * 5000 + "\n---\n", "not YAML"),
        (SKILL.encode("gbk"), "not UTF-8"),
        (SKILL.encode("utf-16"), "not UTF-8"),
        (SKILL * 20_000, "the limit is"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_names_itself_and_the_cause(tmp_path, content, cause):
    with pytest.raises(InvalidInput, match=cause) as caught:
        Skills(saved(tmp_path, content))
    assert "SKILL.md" in str(caught.value)


def test_a_wrong_folder_or_a_name_used_twice_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="is not a folder"):
        Skills(tmp_path / "typo")
    with pytest.raises(InvalidInput, match=r"no SKILL\.md"):
        Skills(tmp_path)
    with pytest.raises(InvalidInput, match="both hold"):
        Skills(saved(saved(tmp_path), folder="copy"))


def test_without_pyyaml_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(MissingExtra, match=r"turnlog\[skills\]"):
        Skills(saved(tmp_path))


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize("order", [1, -1])
async def test_the_model_is_told_where_a_script_is_and_can_run_it(tmp_path, sandbox, order):
    folder = saved(tmp_path, folder="my refunds") / "my refunds"
    (folder / "scripts").mkdir()
    (folder / "scripts/label.sh").write_text('ls -AR "$(dirname "$0")/.."; echo label > made')
    for secret in ".env", "scripts/.env":
        (folder / secret).write_text("secret")

    def run_it(request):
        place = re.search(r"they are in (.*): give", request.messages[-1].results[0].output)[1]
        return call("shell", command=f"sh {place}scripts/label.sh")

    shell = sandboxed(tmp_path / "work") if sandbox else Shell(tmp_path / "work", sandbox=False)
    pieces = [shell, Skills(folder)][::order]
    agent = agent_of(call("load_skill", name="退款"), run_it, "Done.", middleware=pieces)
    if waits := (await agent.run("Go.", session="s")).pending:
        await agent.run(Approve(waits[0].id), session="s")
    assert (shell.workspace.folder() / "made").read_text() == "label\n"
    assert (".env" in (await results_of(agent))[-1].output) != sandbox
