-- The index of sessions by label. `time` repeats the session's `updated_at`.
CREATE TABLE turnlog_labels (
    session text COLLATE "C" REFERENCES turnlog_sessions ON DELETE CASCADE,
    label text COLLATE "C",
    time float8 NOT NULL,
    PRIMARY KEY (session, label)
);
CREATE INDEX turnlog_by_label ON turnlog_labels (label, time, session);

-- turnlog_append, for a session that has labels.
CREATE FUNCTION turnlog_append_labeled(
    _session text, _part text, _log_id text, _expected bigint, _owner text, _release boolean,
    _bodies bytea, _sizes text[],
    _user_id text, _status text, _updated_at float8, _due float8, _info bytea, _labels text[],
    OUT _inbox_version bigint, OUT _holder text, OUT _id text, OUT _version bigint
) LANGUAGE plpgsql AS $$ BEGIN
    SELECT * INTO _inbox_version, _holder, _id, _version FROM turnlog_append(
        _session, _part, _log_id, _expected, _owner, _release, _bodies, _sizes,
        _user_id, _status, _updated_at, _due, _info
    );
    IF _inbox_version IS NULL THEN RETURN; END IF;
    DELETE FROM turnlog_labels WHERE session = _session AND label <> ALL (_labels);
    INSERT INTO turnlog_labels SELECT _session, unnest(_labels), _updated_at
    ON CONFLICT (session, label) DO UPDATE SET time = _updated_at;
END $$;
