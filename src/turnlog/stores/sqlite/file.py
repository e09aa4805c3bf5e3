"""Opens the SQLite file, and creates it and its tables if they are not there."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from turnlog.errors import StoreError
from turnlog.stores.forks import fork_safe_lock

SCHEMA_VERSION = 1

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS turnlog_schema (version INTEGER PRIMARY KEY);
INSERT OR IGNORE INTO turnlog_schema VALUES ({SCHEMA_VERSION});

CREATE TABLE IF NOT EXISTS turnlog_logs (
    number INTEGER PRIMARY KEY, session TEXT NOT NULL, part TEXT NOT NULL, id TEXT NOT NULL,
    UNIQUE (session, part)
);
-- An entry's place is its log's number times 2^32, plus its own number from 1.
CREATE TABLE IF NOT EXISTS turnlog_entries (place INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS turnlog_leases (
    session TEXT PRIMARY KEY, owner TEXT NOT NULL, expires REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS turnlog_changes (number INTEGER PRIMARY KEY, topic TEXT NOT NULL);

CREATE TABLE IF NOT EXISTS turnlog_sessions (
    id TEXT PRIMARY KEY, user_id TEXT NOT NULL, status TEXT NOT NULL,
    updated_at REAL NOT NULL, due REAL, info BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS turnlog_by_time ON turnlog_sessions (updated_at, id);
CREATE INDEX IF NOT EXISTS turnlog_by_user ON turnlog_sessions (user_id, updated_at, id);
CREATE INDEX IF NOT EXISTS turnlog_by_status ON turnlog_sessions (status, updated_at, id, user_id)
    WHERE status <> 'idle';
CREATE INDEX IF NOT EXISTS turnlog_by_due ON turnlog_sessions (due) WHERE due IS NOT NULL;
COMMIT;
"""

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
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'turnlog_schema'").fetchall():
            db.executescript(_SCHEMA)
        [(version,)] = db.execute("SELECT max(version) FROM turnlog_schema")
        if version != SCHEMA_VERSION:
            raise StoreError(
                f"{path} has schema version {version}, and this turnlog reads version "
                f"{SCHEMA_VERSION}. Upgrade turnlog."
            )
    except BaseException:
        db.close()
        raise
    return db


def _create(path: Path, hide: bool) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if hide and not path.exists():
        path.with_name(".gitignore").write_text("*\n")
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
