"""The command line: in this process where that is enough, and as a real process."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from turnlog import Sessions
from turnlog.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    sys.modules.pop("tests.cli.agents", None)  # an agent keeps the store that it was made with
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for name in ("TURNLOG_MODEL", "TURNLOG_DEBUG", "FORCE_COLOR", "COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def turnlog():
    def run(*args, input=None, code=0):
        result = CliRunner().invoke(main, args, input, catch_exceptions=False, prog_name="turnlog")
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def chat(turnlog):
    def run(*lines, session="s", user="default", code=0):
        names = ("--session", session, "--user", user)
        return turnlog("chat", "tests.cli.agents", *names, input="\n".join(lines), code=code)

    return run


@pytest.fixture
def stored():
    sessions = Sessions().sync
    yield sessions
    sessions.aclose()


@pytest.fixture
def spawn():
    processes = []

    def start(*args, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-m", "turnlog", *args]
        processes.append(subprocess.Popen(command, **pipes | {"encoding": "utf-8"} | options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + 90
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return found

    return wait
