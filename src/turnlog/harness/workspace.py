"""A workspace: the folder that a user's file and shell tools are confined to."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from turnlog import Context, InvalidInput, InvalidSetup, Key

MOUNT = "/workspace"  # where the sandbox shows it
PRIVATE = ".turnlog"  # the default store's folder, which no tool may see


class Workspace:
    """Gives each user a folder. Nothing is created until a tool is used.

    Args:
        root: The folder that holds the users' folders.
        shared: Every user works in `root` itself, as a coding agent does in a repository.

    Raises:
        InvalidInput: `root` is not a folder, or the system is neither Linux nor macOS.
    """

    def __init__(self, root: str | os.PathLike[str], *, shared: bool = False) -> None:
        if os.name != "posix":
            raise InvalidInput("A workspace needs Linux or macOS. On Windows, use WSL.")
        self.root, self.shared = Path(root).expanduser().resolve(), shared
        if (shared or self.root.exists()) and not self.root.is_dir():
            raise InvalidInput(f"The workspace {str(root)!r} is not a folder.")

    def folder(self, user: str = "default", *, tenant: Mapping[str, str] | None = None) -> Path:
        """Find a user's folder, and create it if need be.

        Args:
            user: The user's name.
            tenant: The labels of the scope in which the user's sessions begin, if they have one.

        Returns:
            Its path.
        """
        if self.shared:
            return self.root
        folder = self._path(user, tenant)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder

    def folder_for(self, ctx: Context) -> Path:
        """Find the folder of a run's user.

        Args:
            ctx: The run's context.

        Returns:
            Its path.

        Raises:
            InvalidSetup: The run's store is in that folder, where tools could read it.
        """
        folder, store = self.folder(ctx.user, tenant=ctx.tenant), store_folder(ctx)
        if store and store.is_relative_to(folder) and not store.is_relative_to(folder / PRIVATE):
            raise InvalidSetup(
                f"The store is inside the workspace {folder}, where tools could read every "
                f"session. Move it out, or into {folder / PRIVATE}."
            )
        return folder

    def erase(self, user: str, tenants: Sequence[Mapping[str, str]] | None = None) -> None:
        """Delete a user's folders. A shared workspace has none, and is left alone.

        Args:
            user: The user's name.
            tenants: Only those within these scopes, where `{}` is outside any. By default all.
        """
        if self.shared:
            return
        if tenants is None:
            folders = [*self.root.glob(f"{self._path(user, None).name}*")]
        else:
            folders = [self._path(user, tenant) for tenant in tenants]
        for folder in folders:
            _remove(folder)

    def _path(self, user: str, tenant: Mapping[str, str] | None) -> Path:
        # The digest tells users apart, also where the file system ignores letter case.
        label = re.sub(r"[^a-z0-9]+", "_", user.lower())[:24]
        name = f"{label}-{hashlib.sha256(user.encode()).hexdigest()[:32]}"
        return self.root / Key.of_user(user, name, tenant).part  # which tells tenants apart


def _remove(folder: Path) -> None:
    """Follows no link. A command may have left folders read-only, as Go's module cache is."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        folder.chmod(0o700)
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder)


def as_workspace(given: Workspace | str | os.PathLike[str]) -> Workspace:
    """A path stands for a workspace with a folder for each user."""
    return given if isinstance(given, Workspace) else Workspace(given)


def store_folder(ctx: Context) -> Path | None:
    """Where the run's store keeps its files, if it has any."""
    path = getattr(ctx.store, "path", None)
    return path.resolve().parent if isinstance(path, Path) else None
