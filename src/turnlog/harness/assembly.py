"""The pieces of the harness, put together."""

import os
from collections.abc import Sequence

from turnlog import Middleware
from turnlog.harness.compaction import Compaction
from turnlog.harness.files import Files
from turnlog.harness.notes import Notes
from turnlog.harness.permissions import Permissions
from turnlog.harness.shell import Shell
from turnlog.harness.skills import Skills
from turnlog.harness.workspace import Workspace


def assemble(
    workspace: Workspace | str | os.PathLike[str] | None = None,
    *,
    max_tokens: int = 100_000,
    files: bool | Files = True,
    shell: bool | Shell = True,
    skills: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    notes: bool = True,
    permissions: Permissions | None = None,
) -> list[Middleware]:
    """Put the whole harness together.

    Args:
        workspace: Where the file and shell tools work. Without one there are neither.
        max_tokens: The budget of `Compaction`.
        files: A `Files` of your own, or whether to have the usual one.
        shell: A `Shell` of your own, or whether to have the usual one.
        skills: The folders of `Skills`.
        notes: Whether to have `Notes`.
        permissions: The rules for calls, if any.

    Returns:
        The list for an agent's `middleware=`.
    """
    pieces: list[Middleware] = [Compaction(max_tokens)]
    for given, usual in (files, Files), (shell, Shell):
        if isinstance(given, Middleware):
            pieces.append(given)
        elif given and workspace is not None:
            pieces.append(usual(workspace))
    if skills:
        pieces.append(Skills(skills) if isinstance(skills, str | os.PathLike) else Skills(*skills))
    if notes:
        pieces.append(Notes())
    if permissions:
        pieces.append(permissions)
    return pieces
