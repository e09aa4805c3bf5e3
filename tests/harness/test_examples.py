"""The examples run as a user runs them."""

import subprocess
import sys
from pathlib import Path

from tests.harness.using import sandboxed

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments, typed=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.check_output(command, input=typed, encoding="utf-8")


def test_the_coding_agent_fixes_the_test_with_one_approval(tmp_path):
    sandboxed(tmp_path)
    question, before, *_, after, report = run("coding_agent.py", typed="y\n").splitlines()
    assert question.startswith("edit_file") and question.count("Allow it?") == 1
    assert before.startswith("shell: error") and "FAILED (failures=1)" in before
    assert after.startswith("shell: ok") and "Ran 1 test" in after
    assert report == "Fixed: the tests pass."


def test_without_the_approval_the_test_still_fails(tmp_path):
    sandboxed(tmp_path)
    shown = run("coding_agent.py", typed="n\n")
    assert "edit_file: denied" in shown and shown.endswith("The tests still fail.\n")


def test_the_support_session_runs_with_no_key():
    assert run("long_support_session.py", "--turns", "60").endswith("has 180 messages.\n")
