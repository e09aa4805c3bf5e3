-- Appends and reads, many in one statement. They succeed turnlog_append and turnlog_read, which 0.1
-- calls. To start a statement costs more than a row does, so the usual case runs as few as it can.

-- A request with a log_id is an append, and any other a read. Either follows the entry numbered
-- `after`. Its integer[] are bounds in the statement's bytes: of n pieces, n + 1 offsets from 0.
CREATE TYPE turnlog_request AS (
    place integer, session text COLLATE "C", part text COLLATE "C", owner text, after bigint,
    most bigint, seconds float8,
    log_id text, entries integer[], release boolean, replaced bigint[], replacements integer[],
    user_id text, status text, updated_at float8, due float8, info integer[], labels text[]
);
CREATE TYPE turnlog_reply AS (
    place integer, inbox_version bigint, log_id text, version bigint, holder text, now float8,
    number bigint, body bytea
);

CREATE FUNCTION turnlog_piece(_bytes bytea, _bounds integer[], _n integer)
RETURNS bytea LANGUAGE sql IMMUTABLE AS $$
    SELECT substr(_bytes, _bounds[_n] + 1, _bounds[_n + 1] - _bounds[_n])
$$;

-- Gives the inbox's version or, if the append is refused, the state that it was checked against.
CREATE FUNCTION turnlog_put(_r turnlog_request, _bytes bytea)
RETURNS turnlog_reply LANGUAGE plpgsql AS $$ DECLARE
    _count integer := cardinality(_r.entries) - 1;
    _log bigint; _watched boolean; _reply turnlog_reply;
BEGIN
    _reply.place := _r.place;
    LOOP  -- a second time, once it has created the log
        UPDATE turnlog_logs SET version = version + _count, releases = releases + _r.release::integer
        WHERE session = _r.session AND part = _r.part AND id = _r.log_id AND version = _r.after
            AND (_r.owner IS NULL
                OR _r.owner = (SELECT owner FROM turnlog_leases WHERE session = _r.session))
        RETURNING number,
            (SELECT TRUE FROM turnlog_watched WHERE session = _r.session),
            coalesce((SELECT version FROM turnlog_logs WHERE session = _r.session AND part = 'inbox'), 0)
        INTO _log, _watched, _reply.inbox_version;
        EXIT WHEN FOUND;
        SELECT owner INTO _reply.holder FROM turnlog_leases WHERE session = _r.session;
        SELECT id, version INTO _reply.log_id, _reply.version
        FROM turnlog_logs WHERE session = _r.session AND part = _r.part;
        IF FOUND OR _r.after <> 0 OR _r.owner IS NOT NULL AND _r.owner IS DISTINCT FROM _reply.holder
        THEN RETURN _reply; END IF;
        INSERT INTO turnlog_logs (session, part, id, version)
        VALUES (_r.session, _r.part, _r.log_id, 0);
    END LOOP;
    IF _r.part = 'inbox' THEN _reply.inbox_version := _r.after + _count; END IF;

    INSERT INTO turnlog_entries
    SELECT _log, _r.after + n, turnlog_piece(_bytes, _r.entries, n)
    FROM (SELECT generate_series(1, _count)) AS numbers (n);
    FOR _n IN 1..coalesce(cardinality(_r.replaced), 0) LOOP
        UPDATE turnlog_entries SET body = turnlog_piece(_bytes, _r.replacements, _n)
        WHERE log = _log AND number = _r.replaced[_n];
    END LOOP;
    IF _r.info IS NOT NULL THEN
        INSERT INTO turnlog_sessions VALUES (
            _r.session, _r.user_id, _r.status, _r.updated_at, _r.due, turnlog_piece(_bytes, _r.info, 1)
        ) ON CONFLICT (id) DO UPDATE
        SET status = _r.status, updated_at = _r.updated_at, due = _r.due, info = excluded.info;
    END IF;
    IF _r.labels IS NOT NULL THEN
        DELETE FROM turnlog_labels WHERE session = _r.session AND label <> ALL (_r.labels);
        INSERT INTO turnlog_labels SELECT _r.session, unnest(_r.labels), _r.updated_at
        ON CONFLICT (session, label) DO UPDATE SET time = _r.updated_at;
    END IF;
    IF _r.release AND _r.part = '' THEN
        DELETE FROM turnlog_leases WHERE session = _r.session;
    ELSIF _r.release THEN
        PERFORM turnlog_release(_r.session);
    END IF;
    IF _watched OR _r.part = 'inbox' THEN PERFORM turnlog_announce(_r.session, _r.part); END IF;
    RETURN _reply;
END $$;

-- Answers requests, which come in the order of their sessions so that statements cannot deadlock.
--
-- A read has a reply for each entry until they make up _page_bytes, or one with no entry.
-- With an owner it takes the lease first, and has no reply if it cannot.
--
-- The settings are for plans that are made while the tables are small, and then kept.
CREATE FUNCTION turnlog_serve(_requests json, _bytes bytea, _page_bytes bigint)
RETURNS SETOF turnlog_reply LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$ DECLARE
    _r turnlog_request; _reply turnlog_reply; _locked text;
BEGIN
    FOREACH _r IN ARRAY ARRAY(SELECT json_populate_recordset(NULL::turnlog_request, _requests)) LOOP
        IF _r.log_id IS NOT NULL OR _r.owner IS NOT NULL THEN
            _locked := CASE WHEN _locked IS NULL THEN turnlog_lock(_r.session)  -- it checks once
                ELSE pg_advisory_xact_lock(hashtextextended(_r.session, 0)) END;
        END IF;
        IF _r.log_id IS NOT NULL THEN
            RETURN NEXT turnlog_put(_r, _bytes);
            CONTINUE;
        END IF;
        IF _r.owner IS NOT NULL THEN
            INSERT INTO turnlog_leases AS lease
            VALUES (_r.session, _r.owner, clock_timestamp() + make_interval(secs => _r.seconds))
            ON CONFLICT (session) DO UPDATE SET owner = _r.owner, expires = excluded.expires
            WHERE lease.owner = _r.owner OR lease.expires <= clock_timestamp();
            CONTINUE WHEN NOT FOUND;
        END IF;
        IF _r.part = 'inbox' THEN  -- each turn looks for one, and few sessions have any
            PERFORM FROM turnlog_logs WHERE session = _r.session AND part = 'inbox';
            IF NOT FOUND THEN
                _reply.place := _r.place;
                _reply.now := date_part('epoch', clock_timestamp());
                RETURN NEXT _reply;
                CONTINUE;
            END IF;
        END IF;
        RETURN QUERY
        SELECT _r.place,
            (SELECT version FROM turnlog_logs WHERE session = _r.session AND part = 'inbox'),
            id, version, NULL::text, date_part('epoch', clock_timestamp()), entry.number, body
        FROM (SELECT) AS one
        LEFT JOIN turnlog_logs AS log ON session = _r.session AND part = _r.part
        LEFT JOIN LATERAL (
            SELECT number, body,
                sum(octet_length(body)) OVER (ORDER BY number) - octet_length(body) AS bytes_before
            FROM turnlog_entries
            WHERE turnlog_entries.log = log.number
                AND number > _r.after AND number <= _r.after + least(_r.most, log.version)
        ) AS entry ON bytes_before < _page_bytes
        ORDER BY entry.number;
    END LOOP;
END $$;
