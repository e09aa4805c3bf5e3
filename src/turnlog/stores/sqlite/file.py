"""Opens the SQLite file, creates it, brings its tables up to date, and rewrites it whole."""

import logging
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from turnlog.stores import migrations
from turnlog.stores.forks import fork_safe_lock
from turnlog.stores.sqlite.wal import wal_in_use

logger = logging.getLogger("turnlog")

STEPS = migrations.steps(__package__)
MAX_VACUUM_BYTES = 256 * 2**20  # a larger file could hold writers up beyond their time-out

# Closing any descriptor of a file drops all of this process's locks on it. So no thread may
# connect while another has the new file open to set its mode.
_creating = fork_safe_lock()


def connect(path: Path, hide: bool, busy_seconds: float) -> sqlite3.Connection:
    """A connection to a file with current tables. `hide` keeps the file's folder out of git."""
    with _creating:
        _create(path, hide)
    db = sqlite3.connect(path, timeout=busy_seconds, isolation_level=None, check_same_thread=False)
    try:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            "PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 16777216"
        )
        _migrate(db, path)
    except BaseException:
        db.close()
        raise
    return db


def is_set_up(path: Path, busy_seconds: float) -> bool:
    """Whether the file is there and has the tables of any version. It is left as it is."""
    with _creating:
        if not path.exists():
            return False
    with closing(sqlite3.connect(path, timeout=busy_seconds)) as db:
        return _has_table(db, "turnlog_schema")


def vacuum(db: sqlite3.Connection, force: bool) -> None:
    """Rewrite the file. `secure_delete` misses the copy of a row that once moved between pages."""
    [(size,)] = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
    if force or size <= MAX_VACUUM_BYTES:
        db.execute("VACUUM")
    else:
        logger.warning(
            "The SQLite file is too large to rewrite while it is in use, so scraps of deleted text "
            "may remain in its unused space. Run `turnlog purge` at a quiet time."
        )


def empty_wal(db: sqlite3.Connection) -> None:
    """Move the WAL into the file, or fail as busy while another process has a transaction open."""
    [(busy, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    if busy:
        raise wal_in_use()


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    if _has_table(db, "turnlog_schema"):
        [(version,)] = db.execute("SELECT max(version) FROM turnlog_schema")
        migrations.check_version(version, path)
    db.execute("CREATE TABLE IF NOT EXISTS turnlog_migrations (number INTEGER PRIMARY KEY)")
    for number, sql in STEPS.items():
        if _is_done(db, number):
            continue
        record = f"INSERT INTO turnlog_migrations VALUES ({number})"
        try:
            db.executescript(f"BEGIN IMMEDIATE; {record};\n{sql}\nCOMMIT;")
        except sqlite3.IntegrityError:
            db.execute("ROLLBACK")
            if not _is_done(db, number):  # or else another process was first
                raise


def _is_done(db: sqlite3.Connection, step: int) -> bool:
    return bool(db.execute("SELECT 1 FROM turnlog_migrations WHERE number = ?", (step,)).fetchall())


def _has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())


def _create(path: Path, hide: bool) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if hide and not path.exists():
        path.with_name(".gitignore").write_text("*\n")
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
