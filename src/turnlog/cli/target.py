"""Finds the agent that `module:agent` names."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from turnlog.agent import Agent
from turnlog.cli.text import explain
from turnlog.errors import InvalidInput


def load_agent(target: str) -> Agent[Any, Any]:
    """The agent at `"package.module:name"` or `"path/to/file.py:name"`.

    The name defaults to `agent`. The current directory is importable, and so is a file's own.
    Raises `InvalidInput` with the cause if there is no such agent.
    """
    source, colon, name = target.rpartition(":")
    if not colon or name.endswith(".py"):  # the colon may be that of a Windows drive
        source, name = target, "agent"
    module = _load_module(source)
    found = getattr(module, name, None)
    if isinstance(found, Agent):
        return found
    problem = f"is a {type(found).__name__}, not an Agent" if found else "does not exist"
    agents = [f"{source}:{key}" for key, value in vars(module).items() if isinstance(value, Agent)]
    remedy = f"Use {' or '.join(agents)}." if agents else "Define one at the top of the module."
    raise InvalidInput(f"{source}:{name} {problem}. {remedy}")


def _load_module(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(source):
        raise InvalidInput(f"There is no file {source!r}.")
    if not source or (not is_file and (source.startswith(".") or os.sep in source)):
        raise InvalidInput(f"{source!r} names no module. Write module:agent, or file.py:agent.")
    _make_importable(Path.cwd())
    try:
        return _run_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InvalidInput(
                f"There is no module {source!r} in {Path.cwd()} or among the installed packages."
            ) from error
        raise InvalidInput(f"Could not import {source}: {explain(error)}") from error


def _run_file(path: Path) -> ModuleType:
    _make_importable(path.parent)
    # A file called `types.py`, say, must not take the place of the module of that name.
    name = f"turnlog_target_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
