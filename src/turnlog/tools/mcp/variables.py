"""The variables in an MCP config file: the environment's, and those that editors define."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from turnlog.errors import InvalidInput

_OPENING = r"\$\{(?:env:)?|\{env:|\{(?=file:)"
_VARIABLE = re.compile(rf"(?:{_OPENING})" r"((?:[^{}:]|:(?!-))++)(?::-([^{}]*))?\}")


def expanded(value: object, file: Path) -> str:
    """A value of this file as text, with its variables put in."""
    if not isinstance(value, str):
        return json.dumps(value)
    return _VARIABLE.sub(lambda found: _lookup(found[1], found[2], file), value)


def _lookup(name: str, default: str | None, file: Path) -> str:
    if os.environ.get(name):
        return os.environ[name]
    if name in _BUILT_IN:
        return str(_BUILT_IN[name](file))
    if default is not None:
        return default
    if name in os.environ:
        return ""
    if ":" in name or "." in name:  # such as input:token, for which an editor prompts
        raise InvalidInput(
            f"Only its own client can fill in {name!r}. Put the value in an environment variable, "
            'and write "${NAME}" in its place.'
        )
    raise InvalidInput(f"It needs the environment variable {name}, which is not set.")


def _project(file: Path) -> Path:
    """The file's folder, or the one above an editor's, such as `.vscode` or `.kiro/settings`."""
    folder = file.parent.parent if file.parent.name == "settings" else file.parent
    project = folder.parent if folder.name.startswith(".") else file.parent
    if project == Path.home():  # a server that was meant for one project would get every file
        raise InvalidInput(
            "The file belongs to no project, so it has no workspace folder. Write the folder's "
            "path in place of the variable."
        )
    return project


_BUILT_IN: dict[str, Callable[[Path], object]] = {
    "workspaceFolder": _project,
    "workspaceRoot": _project,
    "workspacePath": _project,
    "workspaceFolderBasename": lambda file: _project(file).name,
    "CLAUDE_PROJECT_DIR": _project,
    "CLAUDE_PLUGIN_ROOT": _project,
    "extensionPath": _project,
    "userHome": lambda _: Path.home(),
    "pathSeparator": lambda _: os.sep,
    "/": lambda _: os.sep,
}
