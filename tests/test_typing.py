"""A user's own code is typed from end to end, under both checkers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

USER_CODE = Path(__file__).parent / "typed_agent.py"


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_deps_output_tools_and_events_are_typed(checker):
    if checker[0] == "pyright" and not shutil.which("node"):
        pytest.skip("pyright needs node, which is not installed")
    done = subprocess.run(
        [sys.executable, "-m", *checker, USER_CODE], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
