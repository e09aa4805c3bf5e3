"""Disk space that is set aside beside the file, because SQLite needs some even to delete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LEAST, _MOST = 2**17, 2**24
_OVERHEAD = 2**16  # the pages that a commit rewrites


class Headroom:
    """A file of zeros about as large as the database, up to a limit."""

    def __init__(self, database: Path) -> None:
        self._path = str(database.with_name(f"{database.stem}-turnlog.headroom"))
        self._measured = [str(database), f"{database}-wal"]
        self._slack = 0.0  # how much the database can grow before this is too small

    def written(self, size: float) -> None:
        """Keep up with a commit of so many bytes, which may be infinite if they are not known."""
        self._slack -= size + _OVERHEAD
        if self._slack < 0:
            self._top_up()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Free the space for the block, and then take back as much as there is."""
        with suppress(OSError):
            os.truncate(self._path, 0)
        try:
            yield
        finally:
            self._top_up()

    def _top_up(self) -> None:
        """Grow with the database, as far as the disk allows."""
        wanted, held = min(max(sum(map(_size, self._measured)), _LEAST), _MOST), _size(self._path)
        self._slack = held * 4 // 3 - wanted
        if self._slack < 0:
            with suppress(OSError), open(self._path, "ab", opener=_private) as file:
                file.write(bytes(wanted - held))


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
