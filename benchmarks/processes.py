"""The processes that a benchmark starts: the mock, and workers in each runtime's environment."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import venv
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from benchmarks.contenders import UVLOOP, Contender

ROOT = Path(__file__).parent.parent
CACHE = ROOT / ".cache" / "bench"
TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "RESTATE_DISABLE_TELEMETRY": "true",
}


def interpreter(contender: Contender) -> Path:
    """The Python that runs a contender. A peer's environment is built when its pins change."""
    if not contender.pins:
        return Path(sys.executable)
    home = CACHE / contender.name
    python, stamp = home / "bin" / "python", home / "pins.txt"
    pins = [*contender.pins, UVLOOP]
    wanted = "\n".join([sys.version, *pins])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {contender.title} in {home}", file=sys.stderr)
        venv.create(home, clear=True, symlinks=True, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, *pins], check=True)
        stamp.write_text(wanted)
    return python


def node_modules(package: str) -> Path:
    """The folder in which npm has installed a package, without running any script of it."""
    home = CACHE / package.rpartition("/")[2]
    if not (home / "package-lock.json").exists():
        print(f"Installing {package} in {home}", file=sys.stderr)
        install = ["npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--prefix"]
        subprocess.run([*install, home, package], check=True)
    return home / "node_modules"


def sources_at(commit: str) -> Path:
    """turnlog's sources as they were at a commit."""
    home = CACHE / commit
    if not (home / "src").exists():
        home.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-xC", home], input=archive, check=True)
    return home / "src"


def compile_sources() -> None:
    """Compile the checkout to bytecode, as pip has done for the peers."""
    for folder in ("src", "benchmarks"):
        compileall.compile_dir(ROOT / folder, quiet=1)


@contextmanager
def scratch() -> Iterator[Path]:
    """A directory for databases. It is in the checkout, since /tmp is often not a real disk."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="run-") as directory:
        yield Path(directory)


def _start(*command: str | Path, **variables: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=os.environ | TELEMETRY_OFF | variables,
    )


@contextmanager
def mock(record: Path | None = None) -> Iterator[str]:
    """Run the mock provider, and give its address."""
    with _start(sys.executable, "-m", "benchmarks.mock", *([record] if record else [])) as process:
        yield process.stdout.readline().strip()


class JobFailed(Exception):
    """A job raised, or its worker died."""


class Worker:
    """A process that runs coroutine functions of this package, one at a time.

    Attributes:
        profile: If it is `profiled`, where the time of its last job went.
    """

    def __init__(self, contender: Contender, profiled: bool = False) -> None:
        flags = ["--profile"] if profiled else []
        self.profile = ""
        self._title = contender.title
        path = {"PYTHONPATH": str(sources_at(contender.commit))} if contender.commit else {}
        self._process = _start(interpreter(contender), "-m", "benchmarks.worker", *flags, **path)

    def begin(self, job: Callable[..., Awaitable[Any]], **arguments: object) -> None:
        """Start a job. Paths among its arguments arrive as text."""
        request = json.dumps([job.__module__, job.__name__, arguments], default=str)
        print(request, file=self._process.stdin, flush=True)

    def finish(self) -> Any:
        """Wait for the value of the job that was begun."""
        answer = json.loads(self._process.stdout.readline() or '{"error": "the worker died"}')
        if "error" in answer:
            raise JobFailed(f"{self._title}: {answer['error']}")
        self.profile = answer.get("profile", "")
        return answer["value"]

    def run(self, job: Callable[..., Awaitable[Any]], **arguments: object) -> Any:
        """Run a job and return its value."""
        self.begin(job, **arguments)
        return self.finish()

    def kill(self) -> None:
        """End the process as `kill -9` does."""
        self._process.kill()
        self._process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            self.kill()
