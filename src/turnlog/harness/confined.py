"""File access that cannot leave a folder, whatever another process does to it meanwhile.

No path is checked and then used. Each name is opened in its parent's descriptor, and a symbolic
link is never followed, so there is no moment at which one could be slipped in.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from turnlog import ToolError
from turnlog.harness.workspace import MOUNT, PRIVATE

MAX_FILE_BYTES = 32 * 2**20
MAX_PATH = 4096
MAX_DEPTH = 64
MAX_ENTRIES = 100_000

UNSEARCHED = {".git", ".hg", ".venv", "node_modules", "__pycache__"}


class Place(NamedTuple):
    """A name in an open folder, and its path from the root."""

    folder: int
    name: str
    path: str

    def read(self) -> bytes:
        """The bytes of a regular file."""
        with self._open(os.O_NONBLOCK) as descriptor:  # a named pipe would block
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
                raise ToolError(f"{self.path!r} is {kind}.")
            self._check_size(status.st_size)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)

    def write(self, data: bytes) -> None:
        """Replace the file at one stroke, and durably. It keeps its permissions."""
        self._check_size(len(data))
        mode, folder = self.mode(), self.folder
        if mode and not stat.S_ISREG(mode):
            self.read()  # raises, and says what is there
        if mode and not mode & stat.S_IWUSR:
            raise ToolError(f"{self.path!r} is read-only.")
        draft = f".{os.urandom(8).hex()}.tmp"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                if mode:
                    os.fchmod(descriptor, mode & 0o777)
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, self.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise
        os.fsync(folder)

    def mode(self) -> int:
        """The type and permissions of what is there, or 0 if nothing is."""
        try:
            return os.lstat(self.name, dir_fd=self.folder).st_mode
        except FileNotFoundError:
            return 0

    def children(self) -> Iterator["Place"]:
        """What the folder holds, by name. Each is valid until the next is taken."""
        with self._open(os.O_DIRECTORY) as folder, os.scandir(folder) as entries:
            names = [entry.name for entry in islice(entries, MAX_ENTRIES + 1)]
            if len(names) > MAX_ENTRIES:
                raise ToolError(f"{self.path!r} holds over {MAX_ENTRIES:,} names.")
            for name in sorted(names):
                if not _is_private(name):
                    yield Place(folder, name, posixpath.normpath(f"{self.path}/{name}"))

    def walk(self, depth: int = MAX_DEPTH) -> Iterator["Place"]:
        """Everything below the folder, but for what is in `UNSEARCHED` folders."""
        for child in self.children():
            yield child
            if depth and child.name not in UNSEARCHED and stat.S_ISDIR(child.mode()):
                with suppress(OSError):  # it is not ours to read, or has just gone
                    yield from child.walk(depth - 1)

    def descriptor(self, flags: int) -> int:
        """A descriptor of what is there, which the caller closes."""
        try:
            return os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | flags, dir_fd=self.folder)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENOTDIR) and stat.S_ISLNK(self.mode()):
                target = os.readlink(self.name, dir_fd=self.folder)
                raise ToolError(
                    f"{self.path!r} is a symbolic link to {target!r}, and links are not followed. "
                    "If that is in the workspace, use its own path."
                ) from None
            raise

    @contextmanager
    def _open(self, flags: int) -> Iterator[int]:
        descriptor = self.descriptor(flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _check_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise ToolError(f"{self.path!r} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}.")


@contextmanager
def located(root: Path, path: str, *, create: bool = False) -> Iterator[Place]:
    """The place that a model's path names. `create` makes the folders that lead to it.

    An `OSError` in the block becomes a `ToolError` that does not show where the root is.
    """
    names = names_of(root, path)
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for depth, name in enumerate(names[:-1], 1):
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                    os.fsync(folder)
            inner = Place(folder, name, "/".join(names[:depth])).descriptor(os.O_DIRECTORY)
            os.close(folder)
            folder = inner
        yield Place(folder, names[-1], "/".join(names))
    except OSError as error:
        raise ToolError(f"{path!r}: {error.strerror}.") from error
    finally:
        os.close(folder)


def names_of(root: Path, path: str) -> Sequence[str]:
    """The names that lead from the root to a model's path. Raises if it is out of bounds."""
    if len(path) > MAX_PATH or "\0" in path:
        raise ToolError(f"{path!r:.80} is not a path: it is too long, or holds U+0000.")
    given = Path(posixpath.normpath(path))
    for prefix in root, Path(MOUNT):
        if given.is_relative_to(prefix):
            given = given.relative_to(prefix)
    if given.is_absolute() or ".." in given.parts or Path(path).parts[:1] == ("~",):
        raise ToolError(f"{path!r} is outside the workspace. Give a path relative to it.")
    if any(map(_is_private, given.parts)):
        raise ToolError(f"{PRIVATE} is the runtime's own folder, and is closed to tools.")
    return given.parts or ["."]


def _is_private(name: str) -> bool:
    return name.casefold() == PRIVATE
