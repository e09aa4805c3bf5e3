"""The shell runs in a sandbox that holds, or else says that it has none and asks."""

import asyncio
import fcntl
import shutil
import socket
import sys
from pathlib import Path

import pytest
import uvloop

from tests.harness.using import error, output, sandboxed
from tests.kit import agent_of, statuses
from turnlog import Approve, Deny, InvalidInput, Middleware
from turnlog.harness import Files, Permissions, Shell, Workspace
from turnlog.testing import call

# It detaches from its group and ignores signals, and holds a lock for as long as it lives.
STUBBORN = (
    "setsid flock lock sh -c 'trap \"\" TERM HUP; touch held; sleep 999' >/dev/null 2>&1 & "
    "until [ -e held ]; do sleep 0.01; done; "
)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "workspaces"


@pytest.fixture
def shell(root):
    return sandboxed(root)


@pytest.fixture(params=["missing", "broken"])
def no_bubblewrap(request, tmp_path, monkeypatch):
    """A PATH on which bubblewrap is missing, or cannot make its namespaces."""
    (tmp_path / "bin").mkdir()
    if request.param == "broken":
        (tmp_path / "bin/bwrap").write_text("#!/bin/sh\necho 'No permissions' >&2; exit 1\n")
        (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return {"missing": "not installed", "broken": "No permissions"}[request.param]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def lock_is_freed(folder):
    def free():
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    with (folder / "lock").open() as file:
        await until(free)


async def test_a_command_runs_in_the_workspace_with_no_approval(shell):
    command = "pwd; echo 你好 > note; cat note - >&2; printf '\\377'"
    assert await output(shell, "shell", command=command) == "/workspace\n你好\n\ufffd"
    assert (shell.workspace.folder() / "note").read_text() == "你好\n"


def test_a_command_can_open_its_own_output_on_uvloop(shell):
    command = "echo out > /dev/stdout; echo error > /dev/stderr"
    assert uvloop.run(output(shell, "shell", command=command)) == "out\nerror\n"


async def test_a_failure_gives_its_code_and_output(shell):
    assert await error(shell, "shell", command="echo no; exit 3") == "The exit code is 3.\nno\n"
    assert "U+0000" in await error(shell, "shell", command="a\0")
    assert "at most" in await error(shell, "shell", command=":" * 200_000)


async def test_only_the_workspace_is_writable(root, tmp_path):
    (tmp_path / "tools").mkdir()
    shell = sandboxed(root, visible=[tmp_path / "tools"])
    places = f"/ /usr /usr/bin /usr/lib /etc /dev /proc/sys/kernel/hostname {tmp_path}/tools ."
    command = f'for place in {places}; do [ -w "$place" ] && echo "$place"; done'
    assert await output(shell, "shell", command=command) == ".\n"
    assert "0000000000000000" in await output(shell, "shell", command="grep CapEff /proc/$$/status")
    scratch = Path((await output(shell, "shell", command="mktemp")).strip())
    assert scratch.parent == Path("/tmp") and not scratch.exists()
    await error(shell, "shell", command=f"cat {scratch}")


async def test_there_is_no_network(shell, root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "refused" in await error(shell, "shell", command=command)
        await output(Shell(root, sandbox=False), "shell", command=command, approve=True)


async def test_none_of_the_parents_environment_gets_in(root, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "made-up-value")
    shell = sandboxed(root, env={"GIVEN": "yes"})
    seen = await output(shell, "shell", command="env; cat /proc/[0-9]*/environ; true")
    assert "GIVEN=yes" in seen and "made-up-value" not in seen


@pytest.mark.parametrize("app_is_visible", [False, True])
async def test_homes_the_store_and_other_users_are_out_of_sight(
    tmp_path, monkeypatch, app_is_visible
):
    app = tmp_path / "app"
    for name in "home/key", "home/venv/python", "code.py":
        (app / name).parent.mkdir(parents=True, exist_ok=True)
        (app / name).touch()
    monkeypatch.setenv("HOME", str(app / "home"))
    shell = sandboxed(app / "workspaces", visible=[app / "home/venv"] + [app] * app_is_visible)
    (shell.workspace.folder("other") / "diary").touch()
    command = f"find {app} /home /root /workspace -type f -printf '%f\\n' 2>/dev/null | sort"
    seen = await output(shell, "shell", command=command, store=f"sqlite:///{app}/data/s.db")
    assert seen.split() == ["code.py"] * app_is_visible + ["python"]


async def test_the_store_in_a_shared_workspace_cannot_be_read_moved_or_removed(tmp_path):
    shell, store = (
        sandboxed(Workspace(tmp_path, shared=True)),
        f"sqlite:///{tmp_path}/.turnlog/s.db",
    )
    command = "(mv .turnlog moved; rm -rf .turnlog) 2>/dev/null; find . -type f | wc -l"
    assert await output(shell, "shell", command=command, store=store) == "0\n"
    assert (tmp_path / ".turnlog/s.db").exists()


async def test_a_link_that_the_shell_made_does_not_lead_the_file_tools_out(shell, root, tmp_path):
    (tmp_path / "key").write_text("secret")
    await output(shell, "shell", command=f"ln -s {tmp_path}/key key; ln -s ../.. up")
    for path in "key", "up/key":
        assert "symbolic link" in await error(Files(root), "read_file", path=path)


async def test_the_time_limit_ends_the_whole_tree(root):
    for timeout in 0.5, 3, 20:  # until the machine has had time to start it
        shell = sandboxed(root, timeout=timeout)
        message = await error(shell, "shell", command=f"{STUBBORN} echo begun; sleep 999")
        assert message.startswith(f"It was killed after {timeout} s")
        if message.endswith("begun\n"):
            break
    assert message.endswith("begun\n")
    await lock_is_freed(shell.workspace.folder())


async def test_nothing_outlives_a_command_that_ends(shell):
    await output(shell, "shell", command=STUBBORN + "true")
    await lock_is_freed(shell.workspace.folder())


async def test_a_cancel_ends_the_whole_tree(shell):
    agent = agent_of(call("shell", command=STUBBORN + "sleep 999"), middleware=[shell])
    await agent.start("Go.", session="s")
    await until((shell.workspace.folder() / "held").exists)
    await agent.cancel("s")
    await agent.aclose()
    assert await statuses(agent) == [("shell", "unknown")]
    await lock_is_freed(shell.workspace.folder())


async def test_nothing_outlives_a_killed_worker(shell, root):
    program = (
        "import asyncio, sys; from tests.harness.using import *;"
        "asyncio.run(use(Shell(sys.argv[1]), 'shell', command=sys.argv[2]))"
    )
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, root, STUBBORN + "sleep 999", cwd=Path(__file__).parents[2]
    )
    try:
        await until((shell.workspace.folder() / "held").exists)
    finally:
        worker.kill()
        await worker.wait()
    await lock_is_freed(shell.workspace.folder())


async def test_output_is_bounded_and_keeps_both_ends(root):
    command = "echo first; head -c 20000000 /dev/zero | tr '\\0' x; echo last"
    text = await output(sandboxed(root, max_output=1000), "shell", command=command)
    assert text.startswith("first\n") and text.endswith("last\n")
    assert "[19999011 bytes are left out here.]" in text and len(text) < 1100


@pytest.mark.parametrize("rules", [[], [Permissions(allow=["shell"])], [Permissions(allow=[])]])
async def test_with_no_sandbox_every_command_asks_and_says_why(root, no_bubblewrap, rules, caplog):
    shell, write = Shell(root), call("shell", command="echo ran >> log")
    agent = agent_of(write, write, "Done.", middleware=[*rules, shell])
    [first] = (await agent.run("Go.", session="s")).pending
    if rules and rules[0].default == "ask" and not rules[0].allow:
        [first] = (await agent.run(Approve(first.id, always=True), session="s")).pending
    assert "no sandbox" in first.reason and no_bubblewrap in first.reason
    assert not (shell.workspace.folder() / "log").exists()
    [second] = (await agent.run(Approve(first.id, always=True), session="s")).pending
    await agent.run(Deny(second.id), session="s")
    assert (shell.workspace.folder() / "log").read_text() == "ran\n"
    assert "no sandbox" in caplog.text


async def test_an_approval_for_another_reason_does_not_lift_the_sandbox(root, no_bubblewrap):
    class AskAlways(Middleware):
        async def on_acting(self, ctx, call, next):
            return call.ask("Company policy.")

    shell = Shell(root)
    agent = agent_of(call("shell", command="echo > ran"), "Done.", middleware=[AskAlways(), shell])
    [wait] = (await agent.run("Go.", session="s")).pending
    [second] = (await agent.run(Approve(wait.id), session="s")).pending
    assert "no sandbox" in second.reason
    assert not (shell.workspace.folder() / "ran").exists()


async def test_on_the_host_the_environment_and_the_group_are_still_managed(root, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "made-up-value")
    if not shutil.which("flock"):
        pytest.skip("flock is not installed")
    shell, command = Shell(root, sandbox=False), STUBBORN.removeprefix("setsid") + "env"
    assert "made-up-value" not in await output(shell, "shell", command=command, approve=True)
    await lock_is_freed(shell.workspace.folder())


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"visible": "/usr"}, {"visible": ["/"]}, {"visible": ["no/such"]}]
)
def test_bad_options_are_refused(root, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        Shell(root, **options)


async def test_the_user_and_localhost_have_names_that_are_not_the_hosts(shell):
    command = "whoami; getent passwd | wc -l; getent hosts localhost | wc -l"
    assert (await output(shell, "shell", command=command)).split() == ["sandbox", "1", "1"]


@pytest.mark.parametrize("option", [{"timeout": None}, {"env": {"CI": 1}}])
def test_an_option_of_the_wrong_type_is_refused_at_once(root, option):
    with pytest.raises(InvalidInput, match=next(iter(option))):
        Shell(root, **option)


async def test_all_of_etc_can_be_made_visible(shell):
    shell = Shell(shell.workspace, visible=["/etc"])
    assert shell.problem is None
    assert await output(shell, "shell", command="cat /etc/hosts") == Path("/etc/hosts").read_text()


MIB = 2**20


async def test_there_are_limits_by_default_which_a_command_cannot_raise(shell):
    command = "ulimit -f unlimited 2>&-; ulimit -f; ulimit -d; ulimit -u; df --output=size /tmp"
    file, memory, processes, _, scratch = (await output(shell, "shell", command=command)).split()
    assert (int(file), int(memory), int(scratch)) == (2**19, 2**21, 2**20)
    assert int(processes) <= 520


async def test_a_file_cannot_pass_its_limit(root):
    shell = sandboxed(root, max_file_size=MIB)
    assert "1,048,576 bytes" in await error(shell, "shell", command="head -c 3M /dev/zero > f")
    assert (shell.workspace.folder() / "f").stat().st_size == MIB


HOLD = (
    "head -c {}M /dev/zero | tr '\\0' x | sort | sleep 20"  # `sort` keeps it all until it is read
)


@pytest.mark.parametrize(
    ("limit", "command", "cause"),
    [
        ({"max_memory": 32 * MIB}, "x=$(head -c 64M /dev/zero | tr '\\0' x)", "cannot allocate"),
        (
            {"max_memory": 64 * MIB},
            f"for n in {{1..12}}; do {HOLD.format(8)} & done; wait",
            "bytes of memory",
        ),
        ({"max_processes": 10}, "for n in {1..12}; do sleep 20 & done; wait", "over 10 processes"),
        (
            {"min_free_disk": 2**60},
            "for n in {1..100}; do head -c 2M /dev/zero > $n; sleep 0.05; done",
            "disk is nearly full",
        ),
    ],
)
async def test_a_command_that_takes_too_much_is_ended(root, limit, command, cause):
    shell = sandboxed(root, **limit)
    assert cause in await error(shell, "shell", command=command)
    await output(shell, "shell", command="rm -f *")
