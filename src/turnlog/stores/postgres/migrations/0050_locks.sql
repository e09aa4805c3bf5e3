-- turnlog_serve locks each session as it comes to it, and so waits for one while it holds rows of
-- the feed. A set that has that session may be waiting for a reader, who waits for those rows.
-- This locks all of its sessions first, as turnlog_serve_sets does. _written names them, in order.
CREATE FUNCTION turnlog_serve_many(_written text[], _requests json, _bytes bytea, _page_bytes bigint)
RETURNS SETOF turnlog_reply LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(unnest(_written), 0));
    RETURN QUERY SELECT * FROM turnlog_serve(_requests, _bytes, _page_bytes);
END $$;
