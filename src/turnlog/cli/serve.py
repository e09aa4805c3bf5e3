"""`turnlog serve`: an agent on uvicorn."""

import asyncio
import gc
import signal
import socket
from urllib.parse import quote

import click

from turnlog.cli.options import Duration, model_option, store_option
from turnlog.cli.target import load_agent
from turnlog.errors import InvalidInput, needs_extra
from turnlog.stores.protocol import Store

DEMO = "turnlog.demo:agent"
GRACE_SECONDS = 3  # after the drain, for the last responses to go out


@click.command()
@click.argument("target", metavar="[MODULE:AGENT]", default=DEMO)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--token", envvar="TURNLOG_TOKEN", show_envvar=True, help="Require this token.")
@click.option("--origin", "origins", multiple=True, metavar="URL", help="Allow this frontend.")
@click.option(
    "--drain",
    type=Duration("s"),
    default="25s",
    show_default=True,
    help="How long running turns may go on after SIGTERM.",
)
@click.option("--retain", type=Duration(), help="Delete idle sessions older than this, as 90d.")
@click.option("--prune-waiting", is_flag=True, help="With --retain: also sessions that wait.")
@click.option("--prune-notes", is_flag=True, help="With --retain: notes, with the last session.")
@click.option("--a2a", is_flag=True, help="Also serve other agents, by A2A.")
@click.option("--samples", is_flag=True, help="Show made-up conversations, kept in memory.")
@click.option("--open", "browse", is_flag=True, help="Open the console in a browser.")
@store_option
@model_option
def serve(
    target: str,
    host: str,
    port: int,
    token: str | None,
    origins: tuple[str, ...],
    drain: float,
    retain: float | None,
    prune_waiting: bool,
    prune_notes: bool,
    a2a: bool,
    samples: bool,
    browse: bool,
    store: str | None,
    model: str | None,
) -> None:
    """Serve an agent: AG-UI, the session API and the console. By default the demo agent."""
    with needs_extra("server"):
        import uvicorn

        from turnlog.server import Retention, create_app
        from turnlog.server.access import is_loopback

    if token is None and not is_loopback(host):
        raise InvalidInput(
            f"Others can reach --host {host!r}, so it needs a token. Set TURNLOG_TOKEN or --token."
        )
    retention = None
    if retain is not None:
        retention = Retention(retain, waiting=prune_waiting, notes=prune_notes)
    elif prune_waiting or prune_notes:
        raise click.UsageError("--prune-waiting and --prune-notes need --retain.")
    if samples and target != DEMO:
        raise click.UsageError("--samples is for the demo agent, so give it no MODULE:AGENT.")
    if samples and store is None:
        store = "memory://"  # the default store may hold real conversations
    agent = load_agent(target)
    app = create_app(
        agent, token=token, origins=origins, drain_seconds=drain, retention=retention, a2a=a2a
    )
    grace = int(drain) + GRACE_SECONDS
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=grace)
    with agent.override(store=store, model=model), _listening(host, port, config.backlog) as sock:
        if samples:
            asyncio.run(_add_samples(agent.store))
        # uvicorn raises the signal again when it has drained, which would kill the process.
        server = uvicorn.Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)
        url = f"http://{f'[{host}]' if ':' in host else host}:{sock.getsockname()[1]}/"
        click.echo(f"Serving {agent.name} at {url}")
        if browse:
            click.launch(url + (f"#token={quote(token, safe='')}" if token else ""))
        gc.freeze()  # or each full collection would stall the loop to walk all that is imported
        server.run([sock])


async def _add_samples(store: Store) -> None:
    from turnlog.demo.samples import add_samples

    try:
        await add_samples(store)
    finally:
        await store.aclose()  # the server runs on another loop


def _listening(host: str, port: int, backlog: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=backlog)
    except OSError as error:
        raise InvalidInput(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    # Connections inherit this. asyncio sets it only on sockets that it has made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
