"""`turnlog worker`: run an agent's turns for Temporal."""

import asyncio
import gc
import logging
import signal
import sys
from typing import Any

import click

from turnlog.agent import Agent
from turnlog.cli.options import (
    Duration,
    is_in_memory,
    model_option,
    opened_agent,
    store_option,
    target_argument,
)
from turnlog.cli.target import load_agent
from turnlog.cli.text import LogFormatter
from turnlog.errors import InvalidInput, TurnlogError, needs_extra


@click.command()
@target_argument
@click.option("--address", metavar="HOST:PORT", help="Else TEMPORAL_ADDRESS, else localhost:7233.")
@click.option("--namespace", help="Else TEMPORAL_NAMESPACE, else default.")
@click.option("--task-queue", help="By default turnlog- and the agent's name.")
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    default=100,
    show_default=True,
    help="The most turns at once.",
)
@click.option(
    "--grace",
    "grace_seconds",
    type=Duration("s"),
    default="30s",
    show_default=True,
    help="How long running turns get to end at a shutdown.",
)
@model_option
@store_option
def worker(
    target: str,
    address: str | None,
    namespace: str | None,
    model: str | None,
    store: str | None,
    **options: Any,
) -> None:
    """Run the agent's turns for Temporal.

    On Ctrl-C or SIGTERM, turns that outlast the grace period are left for another worker. TLS and
    API keys come from Temporal's own environment variables and configuration file.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter("%(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    with opened_agent(load_agent(target), store, model, create=True) as agent:
        if is_in_memory(agent.store):
            raise InvalidInput("A store in memory ends with its worker. Name another with --store.")
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(_work(agent, address, namespace, options))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    with needs_extra("temporal"):
        import uvloop
    return uvloop.new_event_loop()


async def _work(
    agent: Agent[Any, Any], address: str | None, namespace: str | None, options: dict[str, Any]
) -> None:
    with needs_extra("temporal"):
        from temporalio.client import Client
        from temporalio.envconfig import ClientConfig

    from turnlog.temporal import running_worker

    config = ClientConfig.load_client_connect_config()
    config["target_host"] = address = address or config.get("target_host") or "localhost:7233"
    config["namespace"] = namespace or config.get("namespace") or "default"
    try:
        client = await Client.connect(**config)
    except RuntimeError as error:
        raise TurnlogError(
            f"Temporal does not answer at {address}. Start it with `temporal server start-dev`, "
            f"or give --address. {error}"
        ) from None
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    stops = (signal.SIGINT, signal.SIGTERM)
    for number in stops:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    gc.freeze()  # or each full collection would stall the loop to walk all that is imported
    async with running_worker(agent, client, **options) as running:
        click.echo(f"Working on the task queue {running.task_queue!r} at {address}.", err=True)
        await stop.wait()
        for number in stops:  # a second signal ends it at once, which loses nothing
            signal.signal(number, signal.SIG_DFL)
