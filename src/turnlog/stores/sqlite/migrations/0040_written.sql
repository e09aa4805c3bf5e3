-- A mark changes two more pages of the file, and a commit pays for each page. So a write only notes
-- its log in this table, which fits in one page.
--
-- base: how many entries the log had before the first of these writes.
CREATE TABLE turnlog_written (log INTEGER PRIMARY KEY, base INTEGER NOT NULL);

DROP TRIGGER turnlog_mark;
CREATE TRIGGER turnlog_mark AFTER INSERT ON turnlog_entries
WHEN EXISTS (SELECT 1 FROM turnlog_readers) BEGIN
    INSERT INTO turnlog_written VALUES (NEW.place / 4294967296, NEW.place % 4294967296 - 1)
    ON CONFLICT DO NOTHING;
END;

-- While there are notes, each reader has one mark that stands for them all, under the id of no
-- session. A worker that knows nothing of notes finds no session there, and so deletes the mark.
CREATE TRIGGER turnlog_mark_notes AFTER INSERT ON turnlog_written
WHEN (SELECT count(*) FROM turnlog_written) = 1 BEGIN
    INSERT INTO turnlog_feed (reader, session, marked)
    SELECT name, '00000000000000000000000000000000', (julianday('now') - 2440587.5) * 86400
    FROM turnlog_readers WHERE 1 ON CONFLICT DO NOTHING;
END;

-- To delete that mark turns the notes into marks. They get its time, and so its place in a backlog.
CREATE TRIGGER turnlog_mark_written AFTER DELETE ON turnlog_feed
WHEN OLD.session = '00000000000000000000000000000000' BEGIN
    INSERT INTO turnlog_feed (reader, session, marked, base)
    SELECT name, session, OLD.marked, CASE part WHEN '' THEN base END
    FROM turnlog_written CROSS JOIN turnlog_logs ON number = log CROSS JOIN turnlog_readers
    WHERE part = '' OR part GLOB 'call_*'
    ON CONFLICT (session, reader) DO UPDATE
    SET stamp = stamp + 1, marked = coalesce(marked, excluded.marked);
    DELETE FROM turnlog_written;
    DELETE FROM turnlog_feed WHERE session = OLD.session;
END;

CREATE TRIGGER turnlog_mark_many AFTER INSERT ON turnlog_written
WHEN (SELECT count(*) FROM turnlog_written) >= 256 BEGIN
    DELETE FROM turnlog_feed WHERE session = '00000000000000000000000000000000';
END;

-- A new reader must not be given what was written before it.
CREATE TRIGGER turnlog_mark_before_reader BEFORE INSERT ON turnlog_readers BEGIN
    DELETE FROM turnlog_feed WHERE session = '00000000000000000000000000000000';
END;

-- The number of a deleted log may be used again.
CREATE TRIGGER turnlog_mark_before_deletion BEFORE DELETE ON turnlog_logs
WHEN EXISTS (SELECT 1 FROM turnlog_written WHERE log = OLD.number) BEGIN
    DELETE FROM turnlog_feed WHERE session = '00000000000000000000000000000000';
END;
