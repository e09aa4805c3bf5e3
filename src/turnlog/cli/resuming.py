"""The commands that make a turn go on, and so need its agent: the four answers, and `recover`."""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from turnlog import Agent, Answer, Approve, Deny, Event, Pending, Provide, Resolve, Result
from turnlog import events as ev
from turnlog.cli.keyboard import arguments, json_value, typed_value
from turnlog.cli.options import (
    Duration,
    model_option,
    opened_agent,
    store_option,
    target_argument,
    user_option,
)
from turnlog.cli.screen import Screen
from turnlog.cli.target import load_agent
from turnlog.cli.text import one_line
from turnlog.cli.watching import Watcher


def _answering(function: Callable[..., None]) -> click.Command:
    by = click.option("--by", metavar="NAME", help="Who answers, for the record.")
    names = [target_argument, click.argument("session"), click.argument("id")]
    for add in reversed([*names, by, user_option, model_option, store_option]):
        function = add(function)
    return click.command()(function)


@_answering
@click.option("--args", metavar="JSON", help="Replaces all of the call's arguments.")
def approve(id: str, args: str | None, **where: Any) -> None:
    """Let the waiting call ID run, and go on with its turn. Saying so twice runs it once."""
    approval = Approve(id, None if args is None else arguments(args))
    _resume(lambda _: approval, **where)


@_answering
@click.option("--reason", help="What the model is told.")
def deny(id: str, reason: str | None, **where: Any) -> None:
    """Refuse the waiting call ID, and go on with its turn."""
    _resume(lambda _: Deny(id, reason), **where)


@_answering
@click.argument("output")
@click.option("--json", "is_json", is_flag=True, help="OUTPUT is JSON, not text.")
@click.option("--error", is_flag=True, help="The call failed, and OUTPUT says how.")
def provide(id: str, output: str, is_json: bool, error: bool, **where: Any) -> None:
    """Give the external call ID its result, or answer the question ID, and go on."""

    def provision(waits: list[Pending]) -> Answer:
        wait = next((wait for wait in waits if wait.id == id), None)
        return Provide(id, json_value(output) if is_json else typed_value(output, wait), error)

    _resume(provision, **where)


@_answering
@click.argument("output", required=False)
@click.option("--happened/--not-happened", default=None, help="Whether the call took effect.")
@click.option("--json", "is_json", is_flag=True, help="OUTPUT is JSON, not text.")
def resolve(
    id: str, output: str | None, happened: bool | None, is_json: bool, **where: Any
) -> None:
    """Say what became of the unknown call ID, and with OUTPUT what it returned. It is not run."""
    if happened is None and output is None:
        raise click.UsageError("Give the call's OUTPUT, --happened or --not-happened.")
    if happened is False and output is not None:
        raise click.UsageError("A call that did not happen has no OUTPUT.")
    value = json_value(output) if is_json and output is not None else output
    _resume(lambda _: Resolve(id, value, happened is not False), **where)


def _resume(
    answer: Callable[[list[Pending]], Answer],
    target: str,
    session: str,
    by: str | None,
    user: str,
    model: str | None,
    store: str | None,
) -> None:
    with opened_agent(load_agent(target), store, model) as agent:
        waits = agent.sync.pending(session, user=user)
        watcher = Watcher(agent, Screen(), session, user)
        watcher.run(answer(waits).replace(by=by))
        watcher.finish()


@click.command()
@target_argument
@click.option("--every", type=Duration("s"), help="Keep sweeping this often, such as 30s.")
@model_option
@store_option
def recover(target: str, every: float | None, model: str | None, store: str | None) -> None:
    """Finish the agent's work whose process died, settle expired waits, and fire timers.

    Any number of these may run at once. On Ctrl-C or SIGTERM, turns already taken over run to
    their end; a second signal leaves them for the next sweep.
    """
    if every == 0:
        raise click.UsageError("--every must be above 0.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with opened_agent(load_agent(target), store, model, create=bool(every)) as agent:
        if every:
            with suppress(KeyboardInterrupt):
                click.echo(f"Sweeping every {every:g} s.", err=True)
                agent.sync.recover(every=every)
            return
        results = _recovered(agent)
    for result in results:
        detail = f" ({result.stop_reason})" if result.stop_reason else ""
        click.echo(one_line(f"{result.session}: {result.reason}{detail}"))
    if not results:
        click.echo(
            "No turn needs recovery now. That of a dead worker will, once its lease lapses.",
            err=True,
        )
    if failed := sum(result.reason == "failed" for result in results):
        raise click.ClickException(f"{failed} of {len(results)} turns failed.")


def _recovered(agent: Agent[Any, Any]) -> list[Result[Any]]:
    """A sweep's turns, and those that answer the background calls which it took over."""
    begun: set[tuple[str, int]] = set()
    ended: list[Result[Any]] = []

    def note(event: Event) -> None:
        if isinstance(event, ev.TurnStarted):
            begun.add((event.session, event.turn))
        elif isinstance(event, ev.TurnFinished) and (event.session, event.result.turn) in begun:
            begun.remove((event.session, event.result.turn))
            ended.append(event.result)

    with agent.streaming_to(lambda key, outcome: note):
        results: list[Result[Any]] = agent.sync.recover()
        agent.sync.aclose()
    swept = {(result.session, result.turn) for result in results}
    return results + [result for result in ended if (result.session, result.turn) not in swept]
