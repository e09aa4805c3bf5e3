-- The feed: its readers, and for each the sessions that have changed. See stores/changes.py.

-- marked_to: the id up to which the sessions from before the reader are marked; NULL once all are.
CREATE TABLE turnlog_readers (
    name TEXT PRIMARY KEY, since REAL NOT NULL, reads_past INTEGER NOT NULL, marked_to TEXT
) WITHOUT ROWID;
-- A session's rows lie together, so that a write changes one page for all readers.
CREATE TABLE turnlog_feed (
    reader TEXT NOT NULL, session TEXT NOT NULL, stamp INTEGER NOT NULL DEFAULT 0, marked REAL,
    base INTEGER, cursor TEXT, deleted BLOB, PRIMARY KEY (session, reader)
) WITHOUT ROWID;
CREATE INDEX turnlog_by_mark ON turnlog_feed (reader, marked) WHERE marked IS NOT NULL;
CREATE TABLE turnlog_projections (
    name TEXT PRIMARY KEY, version INTEGER NOT NULL, since REAL NOT NULL, batch INTEGER NOT NULL,
    tables TEXT NOT NULL
);

CREATE TRIGGER turnlog_mark AFTER INSERT ON turnlog_entries
WHEN EXISTS (SELECT 1 FROM turnlog_readers) BEGIN
    INSERT INTO turnlog_feed (reader, session, marked, base)
    SELECT name, session, (julianday('now') - 2440587.5) * 86400,
        CASE part WHEN '' THEN NEW.place % 4294967296 - 1 END
    FROM turnlog_logs CROSS JOIN turnlog_readers
    WHERE number = NEW.place / 4294967296 AND (part = '' OR part GLOB 'call_*')
    ON CONFLICT (session, reader) DO UPDATE SET stamp = stamp + 1;
END;

-- It stands apart because a statement that names `marked` rewrites the index, changed or not.
CREATE TRIGGER turnlog_mark_again AFTER UPDATE OF stamp ON turnlog_feed
WHEN NEW.marked IS NULL BEGIN
    UPDATE turnlog_feed SET marked = (julianday('now') - 2440587.5) * 86400
    WHERE session = NEW.session AND reader = NEW.reader;
END;

-- Of the session's row, only its names are kept, and only until the reader has been told.
CREATE TRIGGER turnlog_mark_deleted AFTER DELETE ON turnlog_sessions BEGIN
    INSERT INTO turnlog_feed (reader, session, marked, base, deleted)
    SELECT name, OLD.id, (julianday('now') - 2440587.5) * 86400, 0,
        substr(info, 1, instr(info, CAST(',"status":"' AS BLOB)) - 1)
    FROM turnlog_readers, (SELECT CAST(OLD.info AS BLOB) AS info) WHERE 1
    ON CONFLICT (session, reader) DO UPDATE
    SET stamp = stamp + 1, base = 0, deleted = excluded.deleted;
END;
