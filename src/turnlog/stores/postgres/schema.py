"""Brings a Postgres database's tables up to date."""

from typing import TYPE_CHECKING, Any

from turnlog.stores import migrations

if TYPE_CHECKING:
    import asyncpg

STEPS = migrations.steps(__package__)

# The script is one message and so one transaction: a client that freezes holds no lock. Processes
# that start together wait at the lock, and then find everything in place. 0.1 takes the same lock,
# and leaves the tables of the first step with no record of it.
_PREAMBLE = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock(hashtextextended('turnlog_schema', 0));
DO $$ DECLARE _tables name[] := ARRAY(
    SELECT tablename FROM pg_tables WHERE schemaname = ANY (current_schemas(false))
); BEGIN
    IF 'turnlog_migrations' = ANY (_tables) THEN RETURN; END IF;
    CREATE TABLE turnlog_migrations (number integer PRIMARY KEY);
    GRANT SELECT ON turnlog_migrations TO PUBLIC;
    INSERT INTO turnlog_migrations SELECT 1 WHERE 'turnlog_schema' = ANY (_tables);
END $$;
"""
_STEP = """
DO $step$ BEGIN
INSERT INTO turnlog_migrations VALUES ({number}) ON CONFLICT DO NOTHING;
IF NOT FOUND THEN RETURN; END IF;
{sql}
END $step$;
"""
_TABLES = (
    "SELECT to_regclass('turnlog_schema') IS NOT NULL, "
    "to_regclass('turnlog_migrations') IS NOT NULL"
)


async def is_set_up(connection: "asyncpg.Connection[Any]") -> bool:
    """Whether the database has the tables of any version."""
    return bool(await connection.fetchval(_TABLES))


async def migrate(connection: "asyncpg.Connection[Any]", place: str) -> None:
    """Run the steps that the database lacks, unless a newer turnlog has closed it to this one."""
    [(has_tables, has_record)] = await connection.fetch(_TABLES)
    done: list[str] = []
    if has_tables:
        # As text, since asyncpg has to look up any other type of array, on each connection.
        record = (
            "ARRAY(SELECT number::text FROM turnlog_migrations)" if has_record else "'{}'::text[]"
        )
        [(version, done)] = await connection.fetch(
            f"SELECT max(version), {record} FROM turnlog_schema"
        )
        migrations.check_version(version, place)
    if missing := [
        _STEP.format(number=n, sql=sql) for n, sql in STEPS.items() if str(n) not in done
    ]:
        await connection.execute(_PREAMBLE + "".join(missing))
