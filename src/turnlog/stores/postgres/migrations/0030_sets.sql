-- What turnlog_serve does, for requests of different sessions: one statement makes all the appends,
-- and one all the reads. No table is joined, so a plan that was made while it was small stays good.

-- No append replaces entries, and only one to a session's own log releases the lease.
-- An append's `most` is the highest version that the inbox may have, which turnlog_serve ignores.
CREATE FUNCTION turnlog_put_set(_appends json, _bytes bytea)
RETURNS SETOF turnlog_reply LANGUAGE plpgsql AS $$ BEGIN
    RETURN QUERY WITH checked AS (
        SELECT *, (owner IS NULL OR owner IS NOT DISTINCT FROM holder)
            AND coalesce(id = log_id AND version = after, after = 0)
            AND (most IS NULL OR coalesce(mail, 0) <= most) AS is_accepted
        FROM json_populate_recordset(NULL::turnlog_request, _appends) AS r
        LEFT JOIN LATERAL (
            SELECT owner AS holder FROM turnlog_leases WHERE session = r.session LIMIT 1
        ) AS lease ON TRUE
        LEFT JOIN LATERAL (
            SELECT id, version FROM turnlog_logs WHERE session = r.session AND part = r.part LIMIT 1
        ) AS log ON TRUE
        LEFT JOIN LATERAL (
            SELECT version AS mail FROM turnlog_logs WHERE session = r.session AND part = 'inbox' LIMIT 1
        ) AS inbox ON TRUE
    ), accepted AS NOT MATERIALIZED (
        SELECT * FROM checked WHERE is_accepted
    ), logs AS (
        INSERT INTO turnlog_logs AS log (session, part, id, version, releases)
        SELECT session, part, log_id, after + cardinality(entries) - 1, release::integer FROM accepted
        ON CONFLICT (session, part) DO UPDATE
        SET version = excluded.version, releases = log.releases + excluded.releases
        RETURNING session, number
    ), entries AS (
        INSERT INTO turnlog_entries
        SELECT number, after + n, turnlog_piece(_bytes, entries, n) FROM (
            SELECT number, after, entries, generate_series(1, cardinality(entries) - 1) AS n
            FROM accepted JOIN logs USING (session)
        ) AS numbered
    ), listed AS (
        INSERT INTO turnlog_sessions
        SELECT session, user_id, status, updated_at, due, turnlog_piece(_bytes, info, 1)
        FROM accepted WHERE info IS NOT NULL
        ON CONFLICT (id) DO UPDATE SET status = excluded.status, updated_at = excluded.updated_at,
            due = excluded.due, info = excluded.info
    ), unlabeled AS (
        DELETE FROM turnlog_labels AS had
        WHERE session = ANY (ARRAY(SELECT session FROM accepted WHERE labels IS NOT NULL))
            AND label <> ALL ((SELECT labels FROM accepted WHERE session = had.session)::text[])
    ), labeled AS (
        INSERT INTO turnlog_labels SELECT session, unnest(labels), updated_at FROM accepted
        ON CONFLICT (session, label) DO UPDATE SET time = excluded.time
    ), released AS (
        DELETE FROM turnlog_leases WHERE session = ANY (ARRAY(SELECT session FROM accepted WHERE release))
    )
    SELECT place, CASE WHEN NOT is_accepted THEN NULL
        WHEN part = 'inbox' THEN after + cardinality(entries) - 1 ELSE coalesce(mail, 0)
    END, id, version, CASE WHEN NOT is_accepted THEN holder
        WHEN part = 'inbox' OR (SELECT TRUE FROM turnlog_watched WHERE session = r.session)
        THEN turnlog_announce(session, part)::text  -- for its effect
    END, NULL::float8, NULL::bigint, NULL::bytea
    FROM checked AS r;
END $$;

-- A lease that is plainly another's is not even locked, since an older worker's turnlog_renew_many
-- may be on its way from that row to one that this transaction has released.
CREATE FUNCTION turnlog_read_set(_reads json, _page_bytes bigint)
RETURNS SETOF turnlog_reply LANGUAGE plpgsql AS $$ BEGIN
    RETURN QUERY WITH reads AS (
        SELECT * FROM json_to_recordset(_reads) AS r (
            place integer, session text COLLATE "C", part text COLLATE "C", after bigint, most bigint,
            owner text, seconds float8
        )
    ), taken AS (
        INSERT INTO turnlog_leases AS lease
        SELECT session, owner, clock_timestamp() + make_interval(secs => seconds) FROM reads AS r
        WHERE owner IS NOT NULL AND (
            SELECT owner = r.owner OR expires <= clock_timestamp() FROM turnlog_leases
            WHERE session = r.session
        ) IS NOT FALSE
        ON CONFLICT (session) DO UPDATE SET owner = excluded.owner, expires = excluded.expires
        WHERE lease.owner = excluded.owner OR lease.expires <= clock_timestamp()
        RETURNING session
    )
    SELECT place, (SELECT version FROM turnlog_logs WHERE session = r.session AND part = 'inbox'),
        id, version, NULL::text, date_part('epoch', clock_timestamp()), entry.number, body
    FROM reads AS r
    LEFT JOIN LATERAL (
        SELECT id, version, number FROM turnlog_logs WHERE session = r.session AND part = r.part LIMIT 1
    ) AS log ON TRUE
    LEFT JOIN LATERAL (
        SELECT number, body,
            sum(octet_length(body)) OVER (ORDER BY number) - octet_length(body) AS bytes_before
        FROM turnlog_entries
        WHERE turnlog_entries.log = log.number
            AND number > after AND number <= after + least(most, log.version)
    ) AS entry ON bytes_before < _page_bytes
    WHERE owner IS NULL OR session IN (SELECT session FROM taken)
    ORDER BY place, entry.number;
END $$;

-- _written names the sessions to lock. All three lists are in the order of their sessions.
CREATE FUNCTION turnlog_serve_sets(
    _written text[], _appends json, _reads json, _bytes bytea, _page_bytes bigint
) RETURNS SETOF turnlog_reply LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$ BEGIN
    IF _written <> '{}' THEN
        PERFORM turnlog_lock(_written[1]);  -- it checks once
        PERFORM pg_advisory_xact_lock(hashtextextended(unnest(_written), 0));
    END IF;
    IF _appends IS NOT NULL THEN RETURN QUERY SELECT * FROM turnlog_put_set(_appends, _bytes); END IF;
    IF _reads IS NOT NULL THEN RETURN QUERY SELECT * FROM turnlog_read_set(_reads, _page_bytes); END IF;
END $$;

-- A set releases some leases and then takes others, so it does not lock them in order. This succeeds
-- turnlog_renew_many, and waits for no row, so that it is in no deadlock. It gives the owners who
-- hold their leases, and says which it has renewed.
CREATE FUNCTION turnlog_renew_unlocked(_sessions text[], _owners text[], _seconds float8)
RETURNS TABLE (_session text, _owner text, _is_renewed boolean) LANGUAGE sql AS $$
    WITH renewed AS (
        UPDATE turnlog_leases SET expires = clock_timestamp() + make_interval(secs => _seconds)
        WHERE session IN (
            SELECT session FROM turnlog_leases
            JOIN unnest(_sessions, _owners) AS wanted (session, owner) USING (session, owner)
            FOR UPDATE OF turnlog_leases SKIP LOCKED
        )
        RETURNING session, owner
    )
    SELECT session, owner, (session, owner) IN (SELECT * FROM renewed)
    FROM turnlog_leases JOIN unnest(_sessions, _owners) AS wanted (session, owner) USING (session, owner)
$$;
