"""The file tools stay inside their user's folder, and change only the bytes asked for."""

import asyncio
import itertools
import os
import re
import threading

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.harness.using import error, output, use
from tests.kit import agent_of
from turnlog import InvalidInput
from turnlog.harness import Files, Workspace
from turnlog.harness.editing import replaced
from turnlog.testing import call

EVERY_TOOL = {
    "read_file": {},
    "write_file": {"content": "changed"},
    "edit_file": {"old": "secret", "new": "changed"},
    "list_files": {},
    "search_files": {"text": "secret"},
}


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path / "workspaces")


@pytest.fixture
def folder(files):
    return files.workspace.folder()


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/key").write_text("secret")
    yield tmp_path / "outside"
    assert [(p.name, p.read_text()) for p in (tmp_path / "outside").iterdir()] == [
        ("key", "secret")
    ]


async def test_a_file_is_written_read_listed_and_found(files, folder):
    await output(files, "write_file", path="文档/a b.txt", content="one\nTwo 二\n")
    await output(files, "write_file", path="top.py", content="")
    assert (folder / "文档/a b.txt").read_text() == "one\nTwo 二\n"
    assert await output(files, "read_file", path="/workspace/文档/a b.txt", line=2) == "Two 二\n"
    assert await output(files, "read_file", path="top.py") == ""
    assert await output(files, "list_files") == "top.py\n文档/"
    assert await output(files, "list_files", glob="*.txt") == "文档/a b.txt"
    assert await output(files, "list_files", glob="**/*.py") == "top.py"
    assert await output(files, "search_files", text="two") == "文档/a b.txt:2: Two 二"
    assert (
        await output(files, "search_files", text="two", glob="*.py") == "No line holds that text."
    )


async def test_each_user_has_a_folder_whatever_their_name(files):
    users = [
        "ann",
        "Ann",
        "",
        ".",
        "..",
        "../ann",
        "/",
        "a/b",
        "a_b",
        "\0",
        "张三",
        "李四",
        "x" * 4000,
    ]
    for number, user in enumerate(users):
        await output(files, "write_file", user=user, path=f"{number}", content="mine")
    for number, user in enumerate(users):
        assert await output(files, "list_files", user=user) == f"{number}"
    assert len(list(files.workspace.root.iterdir())) == len(users)
    theirs = f"../{files.workspace.folder('ann').name}/0"
    assert "outside the workspace" in await error(files, "read_file", user="Ann", path=theirs)


@pytest.mark.parametrize("tool", EVERY_TOOL)
async def test_no_path_or_link_leads_out(files, folder, outside, tool):
    (folder / "to_folder").symlink_to(outside)
    (folder / "to_file").symlink_to("../../outside/key")
    (folder / "dangling").symlink_to(outside / "new")
    for path in "../../outside/key", "a/../../../outside/key", f"{outside}/key", "/workspace/..":
        assert "outside the workspace" in await error(files, tool, path=path, **EVERY_TOOL[tool])
    for path in "to_folder", "to_folder/key", "to_folder/new/file", "to_file", "dangling":
        assert "symbolic link" in await error(files, tool, path=path, **EVERY_TOOL[tool])


async def test_a_walk_does_not_follow_links(files, folder, outside):
    (folder / "to_folder").symlink_to(outside)
    (folder / "to_file").symlink_to(outside / "key")
    assert await output(files, "list_files", glob="*") == "to_file@\nto_folder@"
    assert await output(files, "search_files", text="secret") == "No line holds that text."


async def test_a_folder_swapped_for_a_link_during_a_call_leads_nowhere(files, folder, outside):
    (folder / "real").mkdir()
    (folder / "real/key").write_text("harmless")
    (folder / "link").symlink_to(outside)
    done, seen = threading.Event(), set()

    def swap():
        while not done.is_set():
            for name in "real", "link":
                os.rename(folder / name, folder / "here")
                os.rename(folder / "here", folder / name)

    swapping = asyncio.create_task(asyncio.to_thread(swap))
    try:
        for count in itertools.count():
            if count >= 150 and "harmless" in seen and any("link" in text for text in seen):
                break
            seen.add((await use(files, "read_file", path="here/key")).output)
            await use(files, "edit_file", path="here/key", old="secret", new="changed")
    finally:
        done.set()
        await swapping
    assert "secret" not in seen


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\r\nb\nc\r\nd", "b", "x\ny", b"a\r\nx\ny\nc\r\nd"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"\xef\xbb\xbfa\r\n", "a", "中", b"\xef\xbb\xbf\xe4\xb8\xad\r\n"),
        (b"caf\xe9 a\x0c\r", " a", "", b"caf\xe9\x0c\r"),
    ],
)
async def test_an_edit_keeps_line_endings_and_other_bytes(files, folder, before, old, new, after):
    (folder / "f").write_bytes(before)
    (folder / "f").chmod(0o750)
    await output(files, "edit_file", path="f", old=old, new=new)
    assert (folder / "f").read_bytes() == after
    assert (folder / "f").stat().st_mode & 0o777 == 0o750


@given(*[st.text("ab\n", max_size=size) for size in (20, 2, 4)], st.sampled_from(["\n", "\r\n"]))
def test_an_edit_is_a_plain_replacement_in_the_files_own_endings(text, old, new, ending):
    text += "\n"
    assume(old and old in text)
    expected = text.replace(old, new).replace("\n", ending).encode(), text.count(old)
    assert replaced(text.replace("\n", ending).encode(), old, new, True) == expected


async def test_an_edit_that_is_not_certain_changes_nothing(files, folder):
    (folder / "f").write_text("aaa b b")
    for old, problem in ("b", "more than once"), ("aa", "more than once"), ("c", "does not hold"):
        assert problem in await error(files, "edit_file", path="f", old=old, new="x")
    assert "is empty" in await error(files, "edit_file", path="f", old="", new="x")
    assert await output(files, "edit_file", path="f", old="b", new="x", every=True) == "Replaced 2."
    assert (folder / "f").read_text() == "aaa x x"


async def test_edits_from_several_sessions_are_all_kept(files, folder):
    (folder / "f").write_text("".join(f"<{n}>" for n in range(20)))
    edits = [output(files, "edit_file", path="f", old=f"<{n}>", new=".") for n in range(20)]
    await asyncio.gather(*edits)
    assert (folder / "f").read_text() == "." * 20


async def test_the_calls_of_one_reply_see_the_writes_before_them(files):
    write, read = call("write_file", path="f", content="a"), call("read_file", path="f")
    edit = call("edit_file", path="f", old="a", new="b")
    agent = agent_of([write, read, edit, read], "Done.", middleware=[files])
    await agent.run("Go.")
    assert [r.output for r in agent.model.requests[1].messages[-1].results[1::2]] == ["a", "b"]


async def test_a_write_that_fails_leaves_the_old_file_and_no_draft(files, folder, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (folder / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in await error(files, "write_file", path="f", content="new")
    assert [(p.name, p.read_text()) for p in folder.iterdir()] == [("f", "old")]


async def test_a_long_file_and_a_long_line_are_read_in_bounded_pages(files, folder):
    text = "short line\n" * 9000 + "长" * 120_000 + "\nend"
    (folder / "f").write_text(text)
    pages, at = [], {}
    while page := await output(files, "read_file", path="f", **at):
        note = re.search(r"\n\[The file goes on at line=(\d+), column=(\d+).\]$", page)
        pages.append(page[: note.start()] if note else page)
        if not note:
            break
        at = {"line": int(note[1]), "column": int(note[2])}
    assert "".join(pages) == text
    assert max(map(len, pages)) <= 50_000


async def test_a_search_is_bounded_and_says_what_it_left(files, folder):
    (folder / "a").write_text("x" * 100_000 + "needle" + "x" * 100_000)
    (folder / "binary").write_bytes(b"needle\0")
    (folder / "huge").touch()
    os.truncate(folder / "huge", 2**33)
    match, note = (await output(files, "search_files", text="needle")).splitlines()
    assert "needle" in match and len(match) < 400
    assert note.endswith("not searched: 1]")
    (folder / "b").write_text("needle\n" * 100_000)
    found = await output(files, "search_files", text="needle")
    assert len(found) < 51_000 and "There is more" in found
    assert "the limit is" in await error(files, "read_file", path="huge")


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({"path": "missing"}, "No such file"),
        ({"path": "."}, "is a folder"),
        ({"path": "pipe"}, "not a regular file"),
        ({"path": "wide"}, "not UTF-8"),
        ({"path": "wide/x"}, "Not a directory"),
        ({"path": "a\0b"}, "not a path"),
        ({"path": "x" * 300}, "too long"),
        ({"path": "one", "line": 10**30}, "has no line"),
        ({"path": "one", "line": 0}, "has no line"),
    ],
)
async def test_a_bad_read_names_its_cause_and_not_the_hosts_path(files, folder, args, problem):
    os.mkfifo(folder / "pipe")
    (folder / "wide").write_text("text", "utf-16")
    (folder / "one").write_text("line\n")
    message = await error(files, "read_file", **args)
    assert problem in message and str(folder) not in message


async def test_hidden_paths_are_not_opened_listed_or_searched(files, folder):
    (folder / "app/keys").mkdir(parents=True)
    for name in ".env", "app/.env.local", "app/keys/a", "app/main.py":
        (folder / name).write_text("secret")
    files = Files(files.workspace, hide=[".env*", "app/keys"])
    assert await output(files, "search_files", text="secret") == "app/main.py:1: secret"
    assert await output(files, "list_files", glob="*") == "app/\napp/main.py"
    for tool, args in EVERY_TOOL.items():
        for path in "app/../.env", "/workspace/app//keys/a":
            assert "closed" in await error(files, tool, path=path, **args)


async def test_a_read_only_file_is_not_replaced(files, folder):
    (folder / "f").write_bytes(b"a\r\n")
    (folder / "f").chmod(0o444)
    assert "read-only" in await error(files, "write_file", path="f", content="b")
    assert await output(files, "read_file", path="f") == "a\r\n"


async def test_the_default_store_is_hidden_in_a_shared_workspace(tmp_path):
    files, store = Files(Workspace(tmp_path, shared=True)), f"sqlite:///{tmp_path}/.turnlog/s.db"
    assert await output(files, "list_files", store=store, glob="*") == "Nothing is there."
    for path in ".turnlog/s.db", "a/../.TurnLog/s.db":
        assert "closed" in await error(files, "write_file", store=store, path=path, content="")


async def test_a_workspace_that_holds_the_store_elsewhere_is_refused(tmp_path, caplog):
    files = Files(Workspace(tmp_path, shared=True))
    await error(files, "list_files", store=f"sqlite:///{tmp_path}/data/s.db")
    assert "The store is inside the workspace" in caplog.text


def test_read_only_leaves_out_the_tools_that_write(tmp_path):
    tools = agent_of(middleware=[Files(tmp_path / "new", read_only=True)]).tools
    assert list(tools) == ["read_file", "list_files", "search_files"]
    assert not (tmp_path / "new").exists()


def test_a_shared_workspace_must_exist(tmp_path):
    with pytest.raises(InvalidInput, match="is not a folder"):
        Workspace(tmp_path / "typo", shared=True)


@pytest.mark.parametrize("glob", ["*.{py,ts}", "{src,lib}/*.{py,ts}", "/workspace/src/*", ""])
async def test_globs_as_models_write_them_find_the_file(files, glob):
    await output(files, "write_file", path="src/a.ts", content="needle")
    assert await output(files, "search_files", text="needle", glob=glob) == "src/a.ts:1: needle"


async def test_a_glob_with_too_many_alternatives_is_refused(files):
    assert "simpler" in await error(files, "list_files", glob="{a,b}" * 50)


@pytest.mark.parametrize(("path", "cause"), [("docs/", "a folder"), ("~/notes.md", "outside")])
async def test_a_path_that_means_something_else_makes_no_file(files, path, cause):
    assert cause in await error(files, "write_file", path=path, content="x")
    assert await output(files, "list_files") == "Nothing is there."


@pytest.mark.parametrize(
    ("encoding", "tool", "args"),
    [
        ("gbk", "edit_file", {"old": "name", "new": "名字"}),
        ("gbk", "edit_file", {"old": "價", "new": "price"}),
        ("gbk", "edit_file", {"old": "r", "new": "R"}),  # the second byte of 價
        ("gbk", "write_file", {"content": "title = \ufffdr\n"}),
        ("utf-16", "edit_file", {"old": "name", "new": "title"}),
    ],
)
async def test_a_change_that_would_damage_another_encoding_is_refused(
    files, folder, encoding, tool, args
):
    (folder / "f").write_bytes(before := "name = 價\n".encode(encoding))
    assert "not UTF-8" in await error(files, tool, path="f", **args)
    assert (folder / "f").read_bytes() == before


async def test_reading_and_searching_say_that_a_file_is_in_another_encoding(files, folder):
    (folder / "f").write_bytes("name = 价格\n".encode("gbk"))
    assert "not UTF-8" in await output(files, "read_file", path="f")
    for path in ".", "f":
        assert "not UTF-8" in await output(files, "search_files", text="价格", path=path)
