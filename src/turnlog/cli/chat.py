"""`turnlog chat`."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import click

from turnlog import Agent, InvalidInput, Pending, PendingCalls, UnknownSession
from turnlog.agent import Input
from turnlog.cli.keyboard import Keyboard
from turnlog.cli.options import model_option, opened_agent, store_option, user_option
from turnlog.cli.printer import Printer
from turnlog.cli.screen import Screen
from turnlog.cli.target import load_agent
from turnlog.cli.text import explain, one_line
from turnlog.cli.watching import Watcher
from turnlog.session.messages import new_id


@click.command()
@click.argument("target", metavar="[MODULE:AGENT]", required=False)
@model_option
@click.option("--session", help="Go on with this session, or begin it. By default a new one.")
@user_option
@store_option
def chat(
    target: str | None, model: str | None, session: str | None, user: str, store: str | None
) -> None:
    """Talk to an agent, or to the model that --model or TURNLOG_MODEL names.

    Ctrl-C cancels the turn and keeps the session. Ctrl-D or /quit leaves; a call that waits goes
    on waiting. /retry goes on with a turn that failed, or whose process died. /answer asks
    again about the calls that wait in the background.
    """
    if target is not None:
        agent = load_agent(target)
    elif name := model or os.environ.get("TURNLOG_MODEL"):
        agent, model = Agent(name, store=store), None
    else:
        raise InvalidInput(
            "Name an agent as module:agent, or a model with --model or TURNLOG_MODEL. "
            "With no key, try: turnlog chat turnlog.demo:agent"
        )
    screen = Screen()
    with opened_agent(agent, store, model, create=True):
        session = new_id("session") if session is None else session
        Chat(agent, session, user, screen, Keyboard(screen)).run()


@dataclass
class Chat:
    """A conversation. A person may go on after an error or Ctrl-C; piped input stops there."""

    agent: Agent[Any, Any]
    session: str
    user: str
    screen: Screen
    keyboard: Keyboard

    def __post_init__(self) -> None:
        self._watcher = Watcher(self.agent, self.screen, self.session, self.user)
        self._put_off = self._watcher.late_waits  # or a line meant as a message would answer one

    def run(self) -> None:
        """Talk until the input ends, and then until its background calls have."""
        click.secho(one_line(f"{self.agent.model.id}, session {self.session}"), dim=True, err=True)
        Printer(self.screen).waits(self._pending())
        with suppress(EOFError):
            while True:
                self._watcher.catch_up()
                self._attempt([wait for wait in self._pending() if wait.id not in self._put_off])
        self._watcher.finish()
        if self.keyboard.interactive or self._pending():
            hint = f"To go on, add: --session {self.session}"
            click.secho(one_line(hint), dim=True, err=True)

    def _attempt(self, waits: list[Pending]) -> None:
        try:
            if waits:
                self._answer(waits)
            else:
                self._say()
        except EOFError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            if not self.keyboard.interactive:
                raise
            if isinstance(error, PendingCalls):  # from another process, while the user typed
                Printer(self.screen).waits(error.pending)
                self.screen.line("Your message was not sent. Answer first.", "red")
            elif isinstance(error, Exception):
                self.screen.line(f"Error: {explain(error)}", "red")

    def _say(self) -> None:
        attended = self._watcher.meanwhile(self.keyboard.set_aside)
        try:
            with attended if self.keyboard.interactive else nullcontext():
                line = self.keyboard.read("user> ")
        except KeyboardInterrupt:
            if self.keyboard.interactive:
                self.screen.line("Ctrl-D or /quit leaves.", "dim")
            raise
        if line.lower() == "/answer":
            self._watcher.catch_up()
            self._put_off.clear()
        else:
            self._watcher.run(*([] if line.lower() == "/retry" else [line]))

    def _answer(self, waits: list[Pending]) -> None:
        """Ask about each wait, and go on with all the answers in one run."""
        answers: list[Input] = []
        try:
            for wait in waits:
                if answer := self.keyboard.answer(wait):
                    answers.append(answer.replace(by=self.user))
                else:
                    self._put_off.add(wait.id)
        except KeyboardInterrupt:
            self._put_off |= {wait.id for wait in waits if wait.background}
            if self.agent.sync.cancel(self.session, user=self.user):
                self._watcher.catch_up()
            raise
        except (EOFError, InvalidInput):  # the answers so far still count
            if answers:
                self._watcher.run(*answers)
            raise
        if answers:
            self._watcher.run(*answers)

    def _pending(self) -> list[Pending]:
        try:
            waits: list[Pending] = self.agent.sync.pending(self.session, user=self.user)
        except UnknownSession:
            return []
        return waits
