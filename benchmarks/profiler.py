"""A short account of where a job's CPU time goes: by thread, by package and by function."""

import cProfile
import pstats
import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import after_set_up

LINES = 12


def _place(path: str) -> str:
    """A file's path from its package on."""
    if path == "~":
        return "built-in"
    return re.sub(r"^.*/(site-packages/|src/|python3\.\d+/|(?=benchmarks/))", "", path)


def profiled(function: Callable[..., Any], *arguments: object) -> tuple[Any, str]:
    """Call a function under cProfile, and return its value and the account."""
    profile = cProfile.Profile(time.thread_time)
    process = thread = 0.0

    def begin() -> None:
        nonlocal process, thread
        profile.clear()
        process, thread = time.process_time(), time.thread_time()

    after_set_up[:] = [begin]
    begin()
    value = profile.runcall(function, *arguments)
    process, thread = time.process_time() - process, time.thread_time() - thread
    functions, packages = Counter[str](), Counter[str]()
    for (path, _, name), (_, _, seconds, *_) in pstats.Stats(profile).stats.items():
        functions[name if path == "~" else f"{_place(path)}: {name}"] += seconds
        packages[_place(path).partition("/")[0].removesuffix(".py")] += seconds
    total = functions.total()
    shares = ", ".join(f"{name} {part / total:.0%}" for name, part in packages.most_common(5))
    lines = [
        f"Other threads: {1 - thread / process:.0%} of the CPU time under the profiler.",
        f"The event loop's thread, by own time: {shares}.",
        *(f"{part / total:6.1%}  {name[:90]}" for name, part in functions.most_common(LINES)),
    ]
    return value, "\n".join(lines)
