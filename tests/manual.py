"""Finding the Python examples in a page of the manual, and running them as a reader would."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent

RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
if coroutine := eval(code, globals()):
    asyncio.run(coroutine)
"""


def blocks_in(text, language="python"):
    blocks = re.findall(rf"^( *)```{language}\n(.*?)^\1```", text, re.M | re.S)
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


def run_blocks(blocks, name, folder, env):
    """Run a page's blocks as one program, and give what it printed."""
    return python("-c", RUNNER, name, cwd=folder, env=env, code="\n".join(blocks))
