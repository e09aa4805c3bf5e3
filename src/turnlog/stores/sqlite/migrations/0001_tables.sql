-- The store's tables. A file that 0.1 made has them already, with no record of this step.

CREATE TABLE IF NOT EXISTS turnlog_schema (version INTEGER PRIMARY KEY);
INSERT OR IGNORE INTO turnlog_schema VALUES (1);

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
