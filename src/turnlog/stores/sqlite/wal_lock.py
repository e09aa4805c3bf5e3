"""Keeps one connection's checkpoint apart from another's commit, where SQLite does not.

Before 3.51.3, a checkpoint that starts just as another connection resets the WAL can lose commits:
https://sqlite.org/wal.html#walresetbug. A checkpoint runs at the end of a commit, after SQLite has
given up its own write lock, so this lock is held around both. A process with a later SQLite takes
it too, as it may share the file with one that has not.
"""

import os
import sqlite3
import sys

if sys.platform != "win32":
    import fcntl


class WALLock:
    """A lock on the WAL of an open connection. SQLite itself locks the other two files only."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._wal: int | None = None
        if sys.platform != "win32":
            [(path,)] = db.execute("SELECT file FROM pragma_database_list WHERE name = 'main'")
            self._wal = os.open(f"{path}-wal", os.O_RDONLY)

    def __enter__(self) -> None:
        """Take the lock, or fail as busy."""
        try:
            if self._wal is not None:
                fcntl.flock(self._wal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise wal_in_use() from None

    def __exit__(self, *_: object) -> None:
        if self._wal is not None:
            fcntl.flock(self._wal, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._wal is not None:
            os.close(self._wal)


def wal_in_use() -> sqlite3.Error:
    """The error that makes a job wait for another process."""
    error = sqlite3.OperationalError("the WAL is in use")
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    return error
