-- The feed: its readers, and for each the sessions that have changed. See stores/changes.py.

-- marked_to: the id up to which the sessions from before the reader are marked; NULL once all are.
CREATE TABLE turnlog_readers (
    name text COLLATE "C" PRIMARY KEY, since float8 NOT NULL, reads_past boolean NOT NULL,
    marked_to text COLLATE "C"
);
CREATE TABLE turnlog_feed (
    reader text COLLATE "C", session text COLLATE "C", stamp bigint NOT NULL DEFAULT 0,
    marked float8, base bigint, cursor text, deleted bytea, PRIMARY KEY (reader, session)
) WITH (fillfactor = 80);
CREATE INDEX turnlog_by_mark ON turnlog_feed (reader, marked) WHERE marked IS NOT NULL;
CREATE TABLE turnlog_projections (
    name text PRIMARY KEY, version integer NOT NULL, since float8 NOT NULL, batch bigint NOT NULL,
    tables text NOT NULL
);

-- The triggers run as their owner, so that a role with rights to only the older tables still writes.
-- Rows are locked in the order of the readers' names, so writers cannot deadlock.
CREATE FUNCTION turnlog_mark() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path FROM CURRENT AS $$ BEGIN
    IF NEW.version = 0 OR NEW.part <> '' AND NEW.part NOT LIKE 'call%' THEN RETURN NULL; END IF;
    IF NOT EXISTS (SELECT FROM turnlog_readers) THEN RETURN NULL; END IF;
    INSERT INTO turnlog_feed AS feed (reader, session, marked, base)
    SELECT name, NEW.session, date_part('epoch', clock_timestamp()),
        CASE NEW.part WHEN '' THEN coalesce(OLD.version, 0) END
    FROM turnlog_readers ORDER BY name
    ON CONFLICT (reader, session) DO UPDATE
    SET stamp = feed.stamp + 1, marked = coalesce(feed.marked, excluded.marked);
    RETURN NULL;
END $$;
CREATE TRIGGER turnlog_mark AFTER INSERT OR UPDATE OF version ON turnlog_logs
FOR EACH ROW EXECUTE FUNCTION turnlog_mark();

-- Of the session's row, only its names are kept, and only until the reader has been told.
CREATE FUNCTION turnlog_mark_deleted() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path FROM CURRENT AS $$ BEGIN
    INSERT INTO turnlog_feed AS feed (reader, session, marked, base, deleted)
    SELECT name, OLD.id, date_part('epoch', clock_timestamp()), 0,
        substr(OLD.info, 1, greatest(position(',"status":"'::bytea IN OLD.info) - 1, 0))
    FROM turnlog_readers ORDER BY name
    ON CONFLICT (reader, session) DO UPDATE
    SET stamp = feed.stamp + 1, marked = coalesce(feed.marked, excluded.marked), base = 0,
        deleted = excluded.deleted;
    RETURN NULL;
END $$;
CREATE TRIGGER turnlog_mark_deleted AFTER DELETE ON turnlog_sessions
FOR EACH ROW EXECUTE FUNCTION turnlog_mark_deleted();

-- The arrays are the columns of the acknowledgements.
CREATE FUNCTION turnlog_acknowledge(
    _reader text, _sessions text[], _stamps text[], _cursors text[], _done text[], _gone text[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
    FOR _n IN 1..cardinality(_sessions) LOOP
        IF _gone[_n]::boolean THEN
            DELETE FROM turnlog_feed
            WHERE reader = _reader AND session = _sessions[_n] AND stamp = _stamps[_n]::bigint;
        END IF;
        UPDATE turnlog_feed SET cursor = _cursors[_n], marked = CASE
            WHEN NOT _done[_n]::boolean THEN marked
            WHEN stamp <> _stamps[_n]::bigint THEN date_part('epoch', clock_timestamp())
        END WHERE reader = _reader AND session = _sessions[_n];
    END LOOP;
END $$;
