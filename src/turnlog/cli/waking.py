"""The commands that give an agent something to answer that no user wrote: notices and timers."""

import click

from turnlog.cli.options import (
    Duration,
    agent_option,
    json_option,
    model_option,
    opened_agent,
    opened_for_text,
    opened_store,
    store_option,
    target_argument,
    user_option,
)
from turnlog.cli.screen import Screen
from turnlog.cli.target import load_agent
from turnlog.cli.text import json_list, one_line, when
from turnlog.cli.watching import Watcher


@click.command()
@target_argument
@click.argument("session")
@click.argument("text")
@click.option("--key", help="Makes it safe to send twice.")
@user_option
@model_option
@store_option
def notify(
    target: str,
    session: str,
    text: str,
    key: str | None,
    user: str,
    model: str | None,
    store: str | None,
) -> None:
    """Wake the agent in SESSION with TEXT, which the user does not see, and print its reply."""
    with opened_agent(load_agent(target), store, model) as agent:
        watcher = Watcher(agent, Screen(), session, user)
        agent.sync.notify(text, session=session, user=user, key=key)
        watcher.finish()


@click.command()
@click.argument("session")
@click.argument("text")
@click.option("--after", type=Duration(), required=True, help="Such as 90s, 12h or 3d.")
@click.option("--key", help="Names the timer, and replaces one of that name.")
@click.option("--unless-reply", is_flag=True, help="Drop it when the user next writes.")
@agent_option
@user_option
@store_option
def schedule(
    session: str,
    text: str,
    after: float,
    key: str | None,
    unless_reply: bool,
    target: str | None,
    user: str,
    store: str | None,
) -> None:
    """Set a timer that notifies the agent of TEXT, and print its key.

    It fires from `serve`, from `recover`, or from a `chat` that has SESSION open.
    """
    with opened_for_text(target, store, session, user) as opened:
        key = opened.sync.schedule(
            text, after=after, key=key, unless_reply=unless_reply, session=session, user=user
        )
    click.echo(one_line(str(key)))


@click.command()
@click.argument("session")
@click.argument("key")
@user_option
@store_option
def unschedule(session: str, key: str, user: str, store: str | None) -> None:
    """Drop the timer KEY in SESSION."""
    with opened_store(store) as opened:
        dropped = opened.sync.unschedule(key, session=session, user=user)
    click.echo("Dropped." if dropped else "No timer has that key.", err=True)


@click.command()
@click.argument("session")
@user_option
@json_option
@store_option
def timers(session: str, user: str, as_json: bool, store: str | None) -> None:
    """List the timers that are set in SESSION, the earliest first."""
    with opened_store(store) as opened:
        found = opened.sync.timers(session, user=user)
    if as_json:
        click.echo(json_list(found))
    elif found:
        rows = [[t.key, when(t.due), "yes" if t.unless_reply else "no", t.text] for t in found]
        Screen().table(["KEY", "DUE", "UNLESS REPLY", "TEXT"], rows)
    else:
        click.echo("No timer is set.", err=True)
