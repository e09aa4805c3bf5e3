"""The commands that read the feed."""

from contextlib import closing
from functools import partial

import click

from turnlog.cli.options import opened_store, store_option
from turnlog.cli.text import json_text, one_line
from turnlog.session.events import feed_json


@click.command()
@click.argument("name", required=False)
@click.option("--follow", is_flag=True, help="Wait for new events, until Ctrl-C.")
@click.option("--drop", is_flag=True, help="Forget NAME, and all that the store keeps for it.")
@store_option
def feed(name: str | None, follow: bool, drop: bool, store: str | None) -> None:
    """Print the events that NAME has not had yet, as JSON Lines. With no NAME, list the names."""
    if name is None and (follow or drop):
        raise click.UsageError("--follow and --drop need a NAME.")
    with opened_store(store) as opened:
        if name is None:
            for each in opened.sync.feeds():
                click.echo(one_line(each))
        elif drop:
            opened.sync.drop_feed(name)
        else:
            notice = f"Another process is reading {name!r}. Waiting for it to stop."
            on_wait = partial(click.echo, notice, err=True)
            with closing(opened.sync.feed(name, follow=follow, on_wait=on_wait)) as batches:
                for events in batches:
                    click.echo("\n".join(json_text(feed_json(event)) for event in events))
