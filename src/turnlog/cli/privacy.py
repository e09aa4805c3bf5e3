"""The commands that export, erase, redact and encrypt users' data."""

import click

from turnlog.cli.import_export import write_export
from turnlog.cli.options import (
    opened_agent_or_store,
    opened_store,
    scope_option,
    store_option,
    user_option,
    within,
)
from turnlog.cli.progress import counting
from turnlog.sync import block_on


@click.command("export-user")
@click.argument("user")
@click.option("-o", "--output", metavar="FILE", help="A new file, in place of standard output.")
@scope_option
@store_option
def export_user(user: str, output: str | None, scope: dict[str, str], store: str | None) -> None:
    """Write all of USER's sessions and notes as JSON Lines."""
    with opened_store(store) as opened, counting("Sessions read") as progress:
        data = within(scope, opened).sync.export_user(user, progress=progress)
    write_export(data, output)


@click.command("erase-user")
@click.argument("user")
@click.option("--agent", metavar="MODULE:AGENT", help="Also erase what it keeps, such as files.")
@scope_option
@store_option
def erase_user(user: str, agent: str | None, scope: dict[str, str], store: str | None) -> None:
    """Delete all of USER's sessions and notes. A running turn is cancelled."""
    with opened_agent_or_store(agent, store) as opened, counting("Sessions deleted") as progress:
        count = within(scope, opened).sync.erase_user(user, progress=progress)
    click.echo(f"Deleted {count} session{'' if count == 1 else 's'}, and any notes.")


@click.command()
@click.argument("session")
@click.argument("message_id")
@user_option
@store_option
def redact(session: str, message_id: str, user: str, store: str | None) -> None:
    """Remove what one message said from SESSION. `turnlog show --json` gives the ids."""
    with opened_store(store) as opened:
        opened.sync.redact(session, message_id, user=user)


@click.command("rotate-keys")
@store_option
def rotate_keys(store: str | None) -> None:
    """Encrypt the whole store with the first key in TURNLOG_KEYS. Turns may go on meanwhile."""
    with opened_store(store) as opened, counting("Logs and rows checked") as progress:
        count = opened.sync.rotate_keys(progress=progress)
    click.echo(f"Rewrote {count} entries and rows. Only the first key is needed now.")


@click.command()
@store_option
def purge(store: str | None) -> None:
    """Rewrite a SQLite file, so that it holds no scrap of deleted text. Writers wait meanwhile."""
    with opened_store(store) as opened:
        block_on(lambda: opened.store.purge(force=True))
