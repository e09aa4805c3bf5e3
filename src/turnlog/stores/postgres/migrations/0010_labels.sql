-- The index of sessions by label. `time` repeats the session's `updated_at`.
CREATE TABLE turnlog_labels (
    session text COLLATE "C" REFERENCES turnlog_sessions ON DELETE CASCADE,
    label text COLLATE "C",
    time float8 NOT NULL,
    PRIMARY KEY (session, label)
);
CREATE INDEX turnlog_by_label ON turnlog_labels (label, time, session);
