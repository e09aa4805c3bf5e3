-- An append that in the same write gives the entries at _numbers the bodies in _news. With no
-- _labels, the session's stay as they are.
CREATE FUNCTION turnlog_overwrite(
    _session text, _part text, _log_id text, _expected bigint, _owner text, _release boolean,
    _bodies bytea, _sizes text[],
    _user_id text, _status text, _updated_at float8, _due float8, _info bytea, _labels text[],
    _numbers text[], _news bytea, _new_sizes text[],
    OUT _inbox_version bigint, OUT _holder text, OUT _id text, OUT _version bigint
) LANGUAGE plpgsql AS $$ BEGIN
    IF _labels IS NULL THEN
        SELECT * INTO _inbox_version, _holder, _id, _version FROM turnlog_append(
            _session, _part, _log_id, _expected, _owner, _release, _bodies, _sizes,
            _user_id, _status, _updated_at, _due, _info
        );
    ELSE
        SELECT * INTO _inbox_version, _holder, _id, _version FROM turnlog_append_labeled(
            _session, _part, _log_id, _expected, _owner, _release, _bodies, _sizes,
            _user_id, _status, _updated_at, _due, _info, _labels
        );
    END IF;
    IF _inbox_version IS NULL THEN RETURN; END IF;
    UPDATE turnlog_entries AS entry SET body = substr(_news, new.start, new.size)
    FROM (
        SELECT number, size, (sum(size) OVER (ORDER BY place))::int - size + 1 AS start
        FROM unnest(_numbers::bigint[], _new_sizes::int[]) WITH ORDINALITY AS given (number, size, place)
    ) AS new
    WHERE entry.number = new.number
        AND entry.log = (SELECT number FROM turnlog_logs WHERE session = _session AND part = _part);
END $$;
