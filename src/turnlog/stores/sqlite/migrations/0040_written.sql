-- A mark changes two more pages of the file, and a commit pays for each page. So a write only notes
-- its log in this table, which fits in one page. To delete a note turns it into marks, which is done
-- for all notes at once: when there are many, and before a reader looks for marks.
--
-- base: how many entries the log had before the first of these writes.
CREATE TABLE turnlog_written (log INTEGER PRIMARY KEY, base INTEGER NOT NULL);

DROP TRIGGER turnlog_mark;
CREATE TRIGGER turnlog_mark AFTER INSERT ON turnlog_entries
WHEN EXISTS (SELECT 1 FROM turnlog_readers) BEGIN
    INSERT INTO turnlog_written VALUES (NEW.place / 4294967296, NEW.place % 4294967296 - 1)
    ON CONFLICT DO NOTHING;
END;

CREATE TRIGGER turnlog_mark_written AFTER DELETE ON turnlog_written BEGIN
    INSERT INTO turnlog_feed (reader, session, marked, base)
    SELECT name, session, (julianday('now') - 2440587.5) * 86400, CASE part WHEN '' THEN OLD.base END
    FROM turnlog_logs CROSS JOIN turnlog_readers
    WHERE number = OLD.log AND (part = '' OR part GLOB 'call_*')
    ON CONFLICT (session, reader) DO UPDATE SET stamp = stamp + 1;
END;

CREATE TRIGGER turnlog_mark_many AFTER INSERT ON turnlog_written
WHEN (SELECT count(*) FROM turnlog_written) >= 256 BEGIN
    DELETE FROM turnlog_written;
END;

-- A new reader must not be given what was written before it.
CREATE TRIGGER turnlog_mark_before_reader BEFORE INSERT ON turnlog_readers BEGIN
    DELETE FROM turnlog_written;
END;

-- The number of a deleted log may be used again.
CREATE TRIGGER turnlog_mark_before_deletion BEFORE DELETE ON turnlog_logs BEGIN
    DELETE FROM turnlog_written WHERE log = OLD.number;
END;
