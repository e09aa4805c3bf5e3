-- Acknowledges a batch of the feed in one statement, rather than in one for each session.
--
-- The acknowledgements come in the order of their sessions, and the settings leave only plans that
-- lock the rows in that order, as appends do. The reader's name is joined to each of them, so that
-- stale statistics cannot make it look cheap to go through all of the reader's rows.
CREATE FUNCTION turnlog_acknowledge(_reader text, _read json) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_custom_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$ DECLARE _gone text[]; BEGIN
    WITH moved AS (
        UPDATE turnlog_feed AS feed SET cursor = read.cursor, marked = CASE
            WHEN NOT is_done THEN marked
            WHEN feed.stamp <> read.stamp THEN date_part('epoch', clock_timestamp())
        END
        FROM (
            SELECT _reader AS reader, * FROM json_to_recordset(_read)
            AS (id text, stamp bigint, cursor text, is_done boolean, is_gone boolean) OFFSET 0
        ) AS read
        WHERE feed.reader = read.reader AND session = id
        RETURNING id, is_gone AND feed.stamp = read.stamp AS is_gone
    )
    SELECT array_agg(id) INTO _gone FROM moved WHERE is_gone;
    FOR _n IN 1..coalesce(cardinality(_gone), 0) LOOP
        DELETE FROM turnlog_feed WHERE reader = _reader AND session = _gone[_n];
    END LOOP;
END $$;
