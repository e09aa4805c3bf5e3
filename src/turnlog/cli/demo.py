"""`turnlog demo`."""

import os
import subprocess
import sys

import click

from turnlog import InvalidInput, Pending
from turnlog.cli.options import is_in_memory, opened_agent, store_option
from turnlog.cli.screen import Screen
from turnlog.cli.watching import Watcher
from turnlog.demo import agent
from turnlog.demo.script import SupportScript
from turnlog.session.messages import new_id
from turnlog.verbs.connected import DEFAULT_USER

TARGET = "turnlog.demo:agent"
MESSAGE = "My teapot arrived broken. Please refund order A1001."
NARRATION = "magenta"


@click.command()
@store_option
def demo(store: str | None) -> None:
    """Watch a support agent look up an order, wait for approval of a refund, and be resumed by a
    second process. It uses TURNLOG_MODEL if that is set, and otherwise a script."""
    screen, session = Screen(), new_id("demo")
    with opened_agent(agent, store, None, create=True):
        if is_in_memory(agent.store):
            raise InvalidInput("The demo needs a store that two processes share, not memory://.")
        screen.line(_introduction(), NARRATION)
        screen.line(f"\n1. Process {os.getpid()} takes a customer's message.\n", NARRATION)
        screen.line(f"user> {MESSAGE}", "bold")
        waits = Watcher(agent, screen, session, DEFAULT_USER).run(MESSAGE).pending
        if not waits:
            screen.line("\nThe model asked for no refund, so nothing waits.", NARRATION)
        step = 2
        while waits:
            screen.line(
                f"\n{step}. The turn is suspended. The call has no result, and no process holds "
                "the session,\n   so the answer could come in a day. The demo gives it now, "
                "from a second process.\n",
                NARRATION,
            )
            _answer_elsewhere(screen, waits[0], store)
            waits, step = agent.sync.pending(session), step + 1
    same_store = " --store …" if store else ""
    screen.line("\nThe whole turn is in the log. Next:\n", NARRATION)
    screen.line(f"  turnlog show {session}{same_store}\n  turnlog chat {TARGET}")


def _introduction() -> str:
    model = f"The model is {agent.model.id}."
    if isinstance(agent.model, SupportScript):
        model = "The model is scripted. For a real one, set TURNLOG_MODEL, as dashscope:qwen-plus."
    place = getattr(agent.store, "path", None) or type(agent.store).__name__
    return f"A support agent, with its sessions in {place}.\n{model}"


def _answer_elsewhere(screen: Screen, wait: Pending, store: str | None) -> None:
    verb, *output = ["approve"] if wait.kind == "approval" else ["provide", "tomorrow"]
    words = [verb, TARGET, wait.session, wait.id, *output]
    screen.line(f"$ turnlog {' '.join(words)}", "bold")
    env = os.environ | ({"TURNLOG_STORE": store} if store else {})  # a URL may hold a password
    if code := subprocess.run([sys.executable, "-m", "turnlog", *words], env=env).returncode:
        raise click.exceptions.Exit(code)
