"""The commands that change sessions and run no turn."""

import getpass

import click

from turnlog.cli.options import (
    Duration,
    agent_option,
    any_user_option,
    opened_for_text,
    opened_store,
    scope_option,
    store_option,
    user_option,
    within,
)
from turnlog.cli.progress import counting
from turnlog.cli.text import one_line

_operator_option = click.option(
    "--by", metavar="NAME", default=getpass.getuser, help="Who does it. By default your login name."
)


@click.command()
@click.argument("session")
@click.option("--background", is_flag=True, help="Cancel its background calls too.")
@click.option("--call", "calls", metavar="ID", multiple=True, help="Only this background call.")
@user_option
@store_option
def cancel(
    session: str, background: bool, calls: tuple[str, ...], user: str, store: str | None
) -> None:
    """Cancel the turn that runs or waits in SESSION, in whatever process."""
    with opened_store(store) as opened:
        cancelled = opened.sync.cancel(session, user=user, background=calls or background)
    nothing = "No such call is in the background." if calls else "No turn runs or waits."
    click.echo("Cancelled." if cancelled else nothing, err=True)


@click.command()
@click.argument("session")
@click.argument("text")
@agent_option
@user_option
@store_option
def steer(session: str, text: str, target: str | None, user: str, store: str | None) -> None:
    """Give the model TEXT at its next step. If no turn runs, it is kept for the next one."""
    with opened_for_text(target, store, session, user) as opened:
        opened.sync.steer(text, session=session, user=user)


@click.command()
@click.argument("session")
@_operator_option
@click.option("--force", is_flag=True, help="Take it from another operator.")
@user_option
@store_option
def takeover(session: str, by: str, force: bool, user: str, store: str | None) -> None:
    """Take SESSION over, once no turn runs in it. Until the handback the agent is silent."""
    with opened_store(store) as opened:
        opened.sync.takeover(session, user=user, by=by, force=force)


@click.command()
@click.argument("session")
@click.argument("text")
@_operator_option
@agent_option
@user_option
@store_option
def reply(
    session: str, text: str, by: str, target: str | None, user: str, store: str | None
) -> None:
    """Add TEXT to SESSION as a person's reply. No model is called."""
    with opened_for_text(target, store, session, user) as opened:
        opened.sync.append(text, session=session, user=user, by=by)


@click.command()
@click.argument("session")
@user_option
@store_option
def handback(session: str, user: str, store: str | None) -> None:
    """Give SESSION back to the agent."""
    with opened_store(store) as opened:
        opened.sync.handback(session, user=user)


@click.command()
@click.argument("session")
@click.argument("rating", type=click.Choice(["up", "down", "none"], case_sensitive=False))
@click.option("--comment", metavar="TEXT", help="What was good or bad.")
@click.option("--message", metavar="ID", help="The reply. By default the latest.")
@click.option("--by", metavar="NAME", help="Who gives it. By default the session's user.")
@user_option
@store_option
def rate(
    session: str,
    rating: str,
    comment: str | None,
    message: str | None,
    by: str | None,
    user: str,
    store: str | None,
) -> None:
    """Rate a reply in SESSION. `none` with no comment withdraws an earlier opinion."""
    given = None if rating == "none" else rating
    with opened_store(store) as opened:
        opened.sync.rate(session, given, comment=comment, message_id=message, by=by, user=user)


@click.command()
@click.argument("session")
@click.option("--turn", type=int, help="Copy only what came before this turn.")
@click.option("--to", metavar="NAME", help="The copy's name. By default a new one.")
@user_option
@store_option
def fork(session: str, turn: int | None, to: str | None, user: str, store: str | None) -> None:
    """Copy SESSION, and print the copy's name. Calls that wait are cancelled in the copy."""
    with opened_store(store) as opened:
        click.echo(one_line(opened.sync.fork(session, user=user, turn=turn, to=to)))


@click.command()
@click.argument("session")
@user_option
@store_option
def delete(session: str, user: str, store: str | None) -> None:
    """Delete SESSION and all that belongs to it, once no turn runs in it."""
    with opened_store(store) as opened:
        opened.sync.delete(session, user=user)


@click.command()
@click.option("--older-than", type=Duration(), required=True, help="Such as 12h or 30d.")
@click.option("--waiting", is_flag=True, help="Also those that wait, or whose worker has died.")
@click.option("--notes", is_flag=True, help="Also a user's notes, with their last session.")
@any_user_option
@scope_option
@store_option
def prune(
    older_than: float,
    waiting: bool,
    notes: bool,
    user: str | None,
    scope: dict[str, str],
    store: str | None,
) -> None:
    """Delete the idle sessions not written for so long. One in which a turn runs is kept."""
    with opened_store(store) as opened, counting("Sessions deleted") as progress:
        count = within(scope, opened).sync.prune(
            older_than, user=user, waiting=waiting, notes=notes, progress=progress
        )
    click.echo(f"Deleted {count} session{'' if count == 1 else 's'}.")
