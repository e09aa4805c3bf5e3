"""`turnlog export` and `turnlog import`."""

import os
import sys

import click

from turnlog import InvalidInput
from turnlog.cli.options import is_in_memory, opened_store, store_option, user_option
from turnlog.cli.text import one_line, plain
from turnlog.importing import import_history
from turnlog.importing.files import MAX_BYTES
from turnlog.sync import block_on
from turnlog.verbs.connected import DEFAULT_USER


@click.command()
@click.argument("session")
@click.option("-o", "--output", metavar="FILE", help="A new file, in place of standard output.")
@user_option
@store_option
def export(session: str, output: str | None, user: str, store: str | None) -> None:
    """Write SESSION as JSON Lines, which `turnlog import` reads into any store."""
    with opened_store(store) as opened:
        data = opened.sync.export(session, user=user)
    write_export(data, output)


def write_export(data: bytes, output: str | None) -> None:
    """Write to a new file that only its owner can read, or else to standard output."""
    if output is None or output == "-":
        click.echo(plain(data.decode()).encode(), nl=False)
        return
    try:
        with open(output, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(data)
    except OSError as error:
        raise InvalidInput(f"Cannot write {output!r}: {error.strerror}.") from error


@click.command("import")
@click.argument("file")
@click.option("--session", help="By default the file's own, or else a new one.")
@click.option("--user", help="By default the file's own, or else 'default'.")
@click.option(
    "--external",
    metavar="TOOL",
    multiple=True,
    help="A call of this tool in the last step waits for its result, if it has none. Repeatable.",
)
@store_option
def import_(
    file: str, session: str | None, user: str | None, external: tuple[str, ...], store: str | None
) -> None:
    """Make a session from FILE (- for standard input), and print its name.

    FILE is AgentScope's saved state (Java or Python), an OpenAI or Anthropic message list, or a
    turnlog export; as JSON or JSON Lines. What was mended or left out goes to standard error.
    """
    source = sys.stdin.buffer.read(MAX_BYTES + 1) if file == "-" else file
    with opened_store(store, create=True) as opened:
        if is_in_memory(opened.store):
            click.echo("The store is memory://, so this is a trial, and nothing is kept.", err=True)
        made = block_on(
            lambda: import_history(source, opened, session=session, user=user, external=external)
        )
    waits = [f"{wait.name} waits ({wait.kind}) as {wait.id}" for wait in made.pending]
    whose = (
        []
        if made.user in (user, DEFAULT_USER)
        else [f"the session belongs to the user {made.user!r}"]
    )
    for line in [*made.notes, *waits, *whose]:
        click.echo(one_line(line), err=True)
    click.echo(one_line(made.session))
