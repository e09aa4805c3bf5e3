"""What SQLite leaves undone for its WAL: a lock on it, and room in it ahead of the commits."""

import os
import sqlite3
import sys
from contextlib import suppress

if sys.platform != "win32":
    import fcntl

GROWTH_BYTES = 2**19


class WAL:
    """The WAL of an open connection. As a context manager, a lock on it.

    Before 3.51.3, a checkpoint that starts just as another connection resets the WAL can lose
    commits: https://sqlite.org/wal.html#walresetbug. A checkpoint runs at the end of a commit,
    after SQLite has given up its own write lock, so this lock is held around both. A process with
    a later SQLite takes it too, as it may share the file with one that has not. SQLite itself
    locks the other two files only.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._file: int | None = None
        if sys.platform != "win32":
            [(path,)] = db.execute("SELECT file FROM pragma_database_list WHERE name = 'main'")
            self._file = os.open(f"{path}-wal", os.O_WRONLY | os.O_APPEND)

    def __enter__(self) -> None:
        """Take the lock, or fail as busy."""
        try:
            if self._file is not None:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise wal_in_use() from None

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def grow(self) -> None:
        """Add zeros up to a round size, since a sync costs twice as much if its file has grown.

        It is what SQLite does under `SQLITE_FCNTL_CHUNK_SIZE`, which Python cannot set. Call it
        only in a write transaction, when no other connection can be adding to the file.
        """
        if self._file is not None and (gap := -os.lseek(self._file, 0, os.SEEK_END) % GROWTH_BYTES):
            with suppress(OSError):  # the commit may need less than the disk has left
                os.write(self._file, bytes(gap))

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)


def wal_in_use() -> sqlite3.Error:
    """The error that makes a job wait for another process."""
    error = sqlite3.OperationalError("the WAL is in use")
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    return error
