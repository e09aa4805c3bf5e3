"""The process in which a runtime is measured: it runs the jobs that arrive on its input."""

import asyncio
import importlib
import json
import os
import sys
import traceback
from typing import Any

import uvloop


def run(runner: asyncio.Runner, module: str, name: str, arguments: dict[str, Any]) -> Any:
    """The value of one job."""
    return runner.run(getattr(importlib.import_module(module), name)(**arguments))


def main() -> None:
    """Answer each line `[module, coroutine function, arguments]` with its value or its error."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some runtimes log to standard output
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for line in sys.stdin:
            try:
                if "--profile" in sys.argv:
                    from benchmarks.profiler import profiled

                    value, profile = profiled(run, runner, *json.loads(line))
                    answer = {"value": value, "profile": profile}
                else:
                    answer = {"value": run(runner, *json.loads(line))}
            except Exception:
                answer = {"error": traceback.format_exc()}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
