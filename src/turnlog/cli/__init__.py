"""The `turnlog` command. Each subcommand is imported only when it is run."""

import io
import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

import turnlog
from turnlog.cli.text import LogFormatter, explain, one_line

# For each command: where it is, and its line in the help, which thus imports none of them.
COMMANDS = {
    "Run an agent": {
        "demo": ("demo:demo", "Watch a refund wait for approval and resume in a second process."),
        "chat": ("chat:chat", "Talk to an agent or a model."),
        "serve": ("serve:serve", "Serve an agent over HTTP, with a console."),
        "worker": ("worker:worker", "Run an agent's turns for Temporal."),
        "recover": ("resuming:recover", "Finish the turns whose process died."),
    },
    "Test a change": {
        "replay": ("replaying:replay", "Run stored turns again under new code, with no tool run."),
        "check": ("replaying:check", "Check that new code can finish all that is unfinished."),
    },
    "Answer and control": {
        "pending": ("reading:pending", "List the calls that wait for an answer."),
        "approve": ("resuming:approve", "Let a waiting call run."),
        "deny": ("resuming:deny", "Refuse a waiting call."),
        "provide": ("resuming:provide", "Give a call its result, or answer its question."),
        "unresolved": ("reading:unresolved", "List the calls whose outcome is unknown."),
        "resolve": ("resuming:resolve", "Say what became of an unknown call."),
        "steer": ("managing:steer", "Give the model a message at its next step."),
        "rate": ("managing:rate", "Give feedback on a reply."),
        "cancel": ("managing:cancel", "Cancel the turn that runs or waits."),
        "takeover": ("managing:takeover", "Silence the agent, so that a person can reply."),
        "reply": ("managing:reply", "Reply in the agent's place."),
        "handback": ("managing:handback", "Give a session back to the agent."),
    },
    "Wake an agent": {
        "notify": ("waking:notify", "Give the agent news, which the user does not see."),
        "schedule": ("waking:schedule", "Set a timer."),
        "unschedule": ("waking:unschedule", "Drop a timer."),
        "timers": ("waking:timers", "List a session's timers."),
    },
    "Manage sessions": {
        "sessions": ("finding:sessions", "List sessions, latest first."),
        "search": ("finding:search", "Find sessions by the words in them."),
        "label": ("finding:label", "Label a session."),
        "show": ("reading:show", "Print a session."),
        "usage": ("report:usage", "Add up tokens and dollars."),
        "report": ("report:report", "Report on turns, spending, tools and feedback."),
        "fork": ("managing:fork", "Copy a session."),
        "delete": ("managing:delete", "Delete a session."),
        "prune": ("managing:prune", "Delete old idle sessions."),
        "feed": ("feed:feed", "Print the events of all sessions, from where a name left off."),
        "reindex": ("finding:reindex", "Build the search index anew."),
        "export": ("import_export:export", "Write a session as JSON Lines."),
        "import": ("import_export:import_", "Read an export, or a history from another runtime."),
    },
    "Protect users' data": {
        "export-user": ("privacy:export_user", "Write all of a user's sessions and notes."),
        "erase-user": ("privacy:erase_user", "Delete all of a user's sessions and notes."),
        "redact": ("privacy:redact", "Remove what one message said."),
        "rotate-keys": ("privacy:rotate_keys", "Encrypt the whole store with the newest key."),
        "purge": ("privacy:purge", "Clear a SQLite file of scraps of deleted text."),
    },
}
INTERRUPTED = 130

_WHOSE = " `turnlog sessions` lists each with its user, whom --user names."
_PLACES = {name: place for section in COMMANDS.values() for name, (place, _) in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_PLACES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _PLACES:
            return None
        module, name = _PLACES[cmd_name].split(":")
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:8}", line) for name, (_, line) in section.items()])

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and turn whatever goes wrong into one line."""
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            message = one_line(f"{error.format_message()} See `{command} --help`.")
            raise click.UsageError(message) from error
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("TURNLOG_DEBUG"):
                raise
            hint = _WHOSE if isinstance(error, turnlog.UnknownSession) else ""
            raise click.ClickException(explain(error) + hint) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(turnlog.__version__, prog_name="turnlog")
def main() -> None:
    """Run agents, and look after their sessions."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed, as by `<&-`
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    if logging.lastResort:
        logging.lastResort.setFormatter(LogFormatter())
