-- The store's tables, and its operations as functions. Each operation is one statement, so a
-- client that freezes holds no lock, and a transaction pooler may give each to another backend.

CREATE TABLE turnlog_schema (version integer PRIMARY KEY);
INSERT INTO turnlog_schema VALUES (1);

CREATE TABLE turnlog_logs (
    session text COLLATE "C",
    part text COLLATE "C",
    number bigint GENERATED ALWAYS AS IDENTITY,
    id text NOT NULL,
    version bigint NOT NULL,
    releases bigint NOT NULL DEFAULT 0,  -- Lets a watcher that polls see the lease come free.
    PRIMARY KEY (session, part)
);
CREATE TABLE turnlog_entries (log bigint, number bigint, body bytea NOT NULL, PRIMARY KEY (log, number));
CREATE TABLE turnlog_leases (
    session text COLLATE "C" PRIMARY KEY, owner text NOT NULL, expires timestamptz NOT NULL
);

CREATE UNLOGGED TABLE turnlog_watched (session text COLLATE "C" PRIMARY KEY, until timestamptz NOT NULL);

CREATE TABLE turnlog_sessions (
    id text COLLATE "C" PRIMARY KEY,
    user_id text COLLATE "C" NOT NULL,
    status text NOT NULL,
    updated_at float8 NOT NULL,
    due float8,
    info bytea NOT NULL
);
CREATE INDEX turnlog_by_time ON turnlog_sessions (updated_at, id);
CREATE INDEX turnlog_by_user ON turnlog_sessions (user_id, updated_at, id);
CREATE INDEX turnlog_by_status ON turnlog_sessions (status, updated_at, id) WHERE status <> 'idle';
CREATE INDEX turnlog_by_due ON turnlog_sessions (due) WHERE due IS NOT NULL;

-- Starts every write: one at a time for a session, each seeing those before it, and on the disk
-- before it is acknowledged.
CREATE FUNCTION turnlog_lock(_session text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'turnlog needs default_transaction_isolation = ''read committed''. Set it for its role.';
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended(_session, 0));
    IF current_setting('synchronous_commit') = 'off' THEN SET LOCAL synchronous_commit = on; END IF;
END $$;

-- Transactions that notify commit one at a time, each with its own sync. So apart from the inbox,
-- which is rarely written, a change is announced only if a listener has asked for its session.
CREATE FUNCTION turnlog_announce(_session text, _part text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF _part = 'inbox' THEN
        PERFORM pg_notify('turnlog_inbox', _session || _part);
    ELSIF EXISTS (SELECT FROM turnlog_watched WHERE session = _session AND until > now()) THEN
        PERFORM pg_notify('turnlog_' || _session, _session || _part);
    END IF;
END $$;

CREATE FUNCTION turnlog_watch(_sessions text[], _seconds float8) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO turnlog_watched AS watched
    SELECT session, clock_timestamp() + make_interval(secs => _seconds)
    FROM unnest(_sessions) AS session ORDER BY session
    ON CONFLICT (session) DO UPDATE SET until = greatest(watched.until, excluded.until);
    DELETE FROM turnlog_watched
    WHERE session IN (SELECT session FROM turnlog_watched WHERE until < now() FOR UPDATE SKIP LOCKED);
END $$;

-- Waits for the writes under way, which may have found their session unwatched.
CREATE FUNCTION turnlog_await_writers(_sessions text[])
RETURNS void LANGUAGE plpgsql AS $$ DECLARE _session text; BEGIN
    FOREACH _session IN ARRAY _sessions LOOP
        PERFORM pg_advisory_lock(hashtextextended(_session, 0));
        PERFORM pg_advisory_unlock(hashtextextended(_session, 0));
    END LOOP;
END $$;

CREATE FUNCTION turnlog_release(_session text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM turnlog_leases WHERE session = _session;
    UPDATE turnlog_logs SET releases = releases + 1 WHERE session = _session AND part = '';
    PERFORM turnlog_announce(_session, '');
END $$;

-- One row for each entry, or one with no body. With an owner it takes the lease first, and gives
-- no row if it cannot.
CREATE FUNCTION turnlog_read(
    _session text, _part text, _after bigint, _limit bigint, _owner text, _seconds float8
) RETURNS TABLE (_id text, _version bigint, _mail bigint, _body bytea) LANGUAGE plpgsql AS $$ BEGIN
    IF _owner IS NOT NULL THEN
        PERFORM turnlog_lock(_session);
        INSERT INTO turnlog_leases AS lease
        VALUES (_session, _owner, clock_timestamp() + make_interval(secs => _seconds))
        ON CONFLICT (session) DO UPDATE SET owner = _owner, expires = excluded.expires
        WHERE lease.owner = _owner OR lease.expires <= clock_timestamp();
        IF NOT FOUND THEN RETURN; END IF;
    END IF;
    RETURN QUERY
    SELECT coalesce(log.id, ''), coalesce(log.version, 0), coalesce(inbox.version, 0), entry.body
    FROM (SELECT) AS one
    LEFT JOIN turnlog_logs AS log ON log.session = _session AND log.part = _part
    LEFT JOIN turnlog_logs AS inbox ON inbox.session = _session AND inbox.part = 'inbox'
    LEFT JOIN LATERAL (
        SELECT number, body FROM turnlog_entries
        WHERE turnlog_entries.log = log.number AND number > _after ORDER BY number LIMIT _limit
    ) AS entry ON TRUE
    ORDER BY entry.number;
END $$;

-- The entries come joined in _bodies, with their sizes. Gives the inbox's version, or none if the
-- write is refused, and the state that it was checked against.
CREATE FUNCTION turnlog_append(
    _session text, _part text, _log_id text, _expected bigint, _owner text, _release boolean,
    _bodies bytea, _sizes text[],
    _user_id text, _status text, _updated_at float8, _due float8, _info bytea,
    OUT _mail bigint, OUT _holder text, OUT _id text, OUT _version bigint
) LANGUAGE plpgsql AS $$ DECLARE _log bigint; BEGIN
    PERFORM turnlog_lock(_session);
    SELECT owner INTO _holder FROM turnlog_leases WHERE session = _session;
    SELECT id, version INTO _id, _version FROM turnlog_logs WHERE session = _session AND part = _part;
    IF _owner IS NOT NULL AND _owner IS DISTINCT FROM _holder
        OR coalesce(_version, 0) <> _expected OR _id <> _log_id
    THEN RETURN; END IF;

    INSERT INTO turnlog_logs (session, part, id, version)
    VALUES (_session, _part, _log_id, _expected + cardinality(_sizes))
    ON CONFLICT (session, part) DO UPDATE SET version = excluded.version
    RETURNING number INTO _log;
    INSERT INTO turnlog_entries
    SELECT _log, _expected + place, substr(_bodies, (sum(size) OVER (ORDER BY place))::int - size + 1, size)
    FROM unnest(_sizes::int[]) WITH ORDINALITY AS sizes (size, place);
    IF _info IS NOT NULL THEN
        INSERT INTO turnlog_sessions VALUES (_session, _user_id, _status, _updated_at, _due, _info)
        ON CONFLICT (id) DO UPDATE
        SET status = _status, updated_at = _updated_at, due = _due, info = _info;
    END IF;
    IF _release THEN PERFORM turnlog_release(_session); END IF;
    PERFORM turnlog_announce(_session, _part);
    SELECT coalesce(max(version), 0) INTO _mail
    FROM turnlog_logs WHERE session = _session AND part = 'inbox';
END $$;

CREATE FUNCTION turnlog_renew(_session text, _owner text, _seconds float8)
RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    PERFORM turnlog_lock(_session);
    UPDATE turnlog_leases SET expires = clock_timestamp() + make_interval(secs => _seconds)
    WHERE session = _session AND owner = _owner;
    IF NOT FOUND THEN RETURN FALSE; END IF;
    IF _seconds = 0 THEN PERFORM turnlog_release(_session); END IF;
    RETURN TRUE;
END $$;

CREATE FUNCTION turnlog_delete(_session text, _part text)
RETURNS void LANGUAGE plpgsql AS $$ DECLARE _log turnlog_logs; BEGIN
    PERFORM turnlog_lock(_session);
    FOR _log IN DELETE FROM turnlog_logs WHERE session = _session AND _part IN ('', part) RETURNING *
    LOOP
        DELETE FROM turnlog_entries WHERE log = _log.number;
        PERFORM turnlog_announce(_session, _log.part);
    END LOOP;
    IF _part = '' THEN
        DELETE FROM turnlog_sessions WHERE id = _session;
        PERFORM turnlog_release(_session);
    END IF;
END $$;
