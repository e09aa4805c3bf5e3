-- The index of sessions by label. `time` repeats the session's `updated_at`.

CREATE TABLE turnlog_labels (
    session TEXT NOT NULL, label TEXT NOT NULL, time REAL NOT NULL, PRIMARY KEY (session, label)
) WITHOUT ROWID;
CREATE INDEX turnlog_by_label ON turnlog_labels (label, time, session);

CREATE TRIGGER turnlog_unlabel AFTER DELETE ON turnlog_sessions BEGIN
    DELETE FROM turnlog_labels WHERE session = OLD.id;
END;
