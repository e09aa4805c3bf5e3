"""The mounts that keep a command from a workspace's closed and read-only paths."""

import os
import posixpath
from pathlib import Path

from turnlog import ToolError
from turnlog.harness.access import Access
from turnlog.harness.workspace import MOUNT, PRIVATE

MAX_MASKS = 1000  # bubblewrap takes 9,000 arguments


def masks(folder: Path, access: Access) -> list[str]:
    """Bubblewrap's arguments for the paths that exist now. The folders above them cannot move."""
    found: dict[str, list[str]] = {}
    waiting = [("", False)] if access.closed or access.read_only else []
    for parent, is_fixed in waiting:
        try:
            with os.scandir(folder / parent) as listing:
                entries = [entry for entry in listing if not entry.is_symlink()]
        except FileNotFoundError:
            continue
        except PermissionError:  # a command could unlock it, and find a closed file there
            found[parent] = _hidden(parent, is_folder=True)
            continue
        for entry in entries:
            path = posixpath.join(parent, entry.name)
            if path == PRIVATE:
                continue
            if access.is_closed(folder, path):
                found[path] = _hidden(path, entry.is_dir())
                continue
            if fixes := not is_fixed and access.is_read_only(folder, path):
                found[path] = _bound("--ro-bind", path)
            if entry.is_dir():
                waiting.append((path, is_fixed or fixes))
    fixed = {path for path, is_fixed in waiting if is_fixed}
    for path in list(found):  # or a command could rename a folder, and the next one read the file
        while path := posixpath.dirname(path):
            found.setdefault(path, _bound("--ro-bind" if path in fixed else "--bind", path))
    if len(found) > MAX_MASKS:
        raise ToolError(f"No command can run: over {MAX_MASKS:,} paths would have to be closed.")
    return [word for path in sorted(found) for word in found[path]]


def _hidden(path: str, is_folder: bool) -> list[str]:
    at = f"{MOUNT}/{path}"
    return ["--tmpfs", at, "--remount-ro", at] if is_folder else ["--ro-bind", os.devnull, at]


def _bound(option: str, path: str) -> list[str]:
    return [option, f"{MOUNT}/{path}", f"{MOUNT}/{path}"]
