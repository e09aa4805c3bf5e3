-- One row for each entry until they make up _bytes, or one with no entry. With an owner it takes
-- the lease first, and gives no row if it cannot. It succeeds turnlog_read, which 0.1 calls.
CREATE FUNCTION turnlog_read_page(
    _session text, _part text, _after bigint, _limit bigint, _bytes bigint,
    _owner text, _seconds float8
) RETURNS TABLE (
    _id text, _version bigint, _inbox_version bigint, _now float8, _number bigint, _body bytea
) LANGUAGE plpgsql AS $$ BEGIN
    IF _owner IS NOT NULL THEN
        PERFORM turnlog_lock(_session);
        INSERT INTO turnlog_leases AS lease
        VALUES (_session, _owner, clock_timestamp() + make_interval(secs => _seconds))
        ON CONFLICT (session) DO UPDATE SET owner = _owner, expires = excluded.expires
        WHERE lease.owner = _owner OR lease.expires <= clock_timestamp();
        IF NOT FOUND THEN RETURN; END IF;
    END IF;
    _now := date_part('epoch', clock_timestamp());
    RETURN QUERY
    SELECT coalesce(log.id, ''), coalesce(log.version, 0), coalesce(inbox.version, 0), _now,
        entry.number, entry.body
    FROM (SELECT) AS one
    LEFT JOIN turnlog_logs AS log ON log.session = _session AND log.part = _part
    LEFT JOIN turnlog_logs AS inbox ON inbox.session = _session AND inbox.part = 'inbox'
    LEFT JOIN LATERAL (
        SELECT number, body,
            sum(octet_length(body)) OVER (ORDER BY number) - octet_length(body) AS bytes_before
        FROM turnlog_entries
        WHERE turnlog_entries.log = log.number
            AND number > _after AND number <= _after + least(_limit, log.version)
    ) AS entry ON entry.bytes_before < _bytes
    ORDER BY entry.number;
END $$;

-- Renews many leases, and gives the owners who still hold theirs. It takes no session's lock, since
-- Postgres has room for only a few thousand. Rows are locked in order, so batches cannot deadlock.
CREATE FUNCTION turnlog_renew_many(_sessions text[], _owners text[], _seconds float8)
RETURNS TABLE (_session text, _owner text) LANGUAGE sql AS $$
    UPDATE turnlog_leases SET expires = clock_timestamp() + make_interval(secs => _seconds)
    WHERE session IN (
        SELECT session FROM turnlog_leases
        JOIN unnest(_sessions, _owners) AS wanted (session, owner) USING (session, owner)
        ORDER BY session FOR UPDATE OF turnlog_leases
    )
    RETURNING session, owner
$$;
