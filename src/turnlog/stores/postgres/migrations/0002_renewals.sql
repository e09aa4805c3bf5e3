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
