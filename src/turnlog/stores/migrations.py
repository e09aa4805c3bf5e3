"""The numbered steps that build a SQL store's tables, and which versions of turnlog may use them.

A step is a file `migrations/NNNN_name.sql` in the store's package. It runs once for a database, in
a transaction, and is recorded in `turnlog_migrations`. To change the tables, add a file; never edit
a released one. Workers of the previous release go on running meanwhile, so a step is quick, and
only adds: new tables, indexes and functions. It adds no column to a table that they insert into.

A step that older workers cannot live with raises `turnlog_schema.version`, and `SCHEMA_VERSION`
with it. They then refuse the database.
"""

from importlib.resources import files

from turnlog.errors import StoreError

SCHEMA_VERSION = 1


def steps(package: str) -> dict[int, str]:
    """The SQL of each step, in order of their numbers."""
    found = sorted(files(package).joinpath("migrations").iterdir(), key=lambda file: file.name)
    return {
        int(file.name[:4]): file.read_text("utf-8") for file in found if file.name.endswith(".sql")
    }


def check_version(version: int, place: object) -> None:
    """Raise `StoreError` if the tables at `place` are closed to this turnlog."""
    if version != SCHEMA_VERSION:
        raise StoreError(
            f"{place} has schema version {version}, and this turnlog reads version "
            f"{SCHEMA_VERSION}. Upgrade turnlog."
        )
