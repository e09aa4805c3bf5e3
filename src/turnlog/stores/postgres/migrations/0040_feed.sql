-- The feed's work on many sessions, in one statement rather than in one for each.

-- A page of each log, with newlines between its entries. An entry that is larger than its share of
-- _page_bytes is left out. The sizes are oid[], since asyncpg has to look up integer[].
CREATE FUNCTION turnlog_read_many(_wanted json, _most bigint, _page_bytes bigint)
RETURNS TABLE (_id text, _version bigint, _lines bytea, _sizes oid[]) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$ BEGIN
    RETURN QUERY SELECT coalesce(id, ''), coalesce(version, 0), page.*
    FROM ROWS FROM (json_to_recordset(_wanted) AS (session text, part text, after bigint))
        WITH ORDINALITY AS wanted
    LEFT JOIN LATERAL (
        SELECT id, version, number FROM turnlog_logs
        WHERE session = wanted.session AND part = wanted.part LIMIT 1
    ) AS log ON TRUE
    CROSS JOIN LATERAL (
        SELECT coalesce(string_agg(body, decode('0a', 'hex')), ''),
            coalesce(array_agg(octet_length(body)::oid), '{}')
        FROM (
            SELECT body FROM turnlog_entries AS entry
            WHERE entry.log = log.number AND entry.number > after AND entry.number <= after + _most
                AND octet_length(body) * least(version - after, _most) <= _page_bytes
            ORDER BY entry.number
        ) AS ordered
    ) AS page
    ORDER BY ordinality;
END $$;

-- Acknowledges a batch.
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
