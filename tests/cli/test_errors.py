"""Loading an agent, and what the command line says when something is wrong."""

import subprocess
import sys
from pathlib import Path

import pytest

from turnlog import InvalidInput
from turnlog.cli import COMMANDS
from turnlog.cli.target import load_agent

SOURCE = """
from dataclasses import dataclass
from turnlog import Agent
@dataclass
class Deps:
    name: "str"
bot = Agent("openai:any", name={name})
"""


def test_an_agent_is_found_in_the_current_directory_or_by_its_path():
    Path("app").mkdir()
    Path("my_shop.py").write_text(SOURCE.format(name="'here'"))
    Path("app/my_names.py").write_text("NAME = 'there'")
    Path("app/types.py").write_text("from my_names import NAME" + SOURCE.format(name="NAME"))
    types = sys.modules["types"]
    assert load_agent("my_shop:bot").name == "here"
    assert load_agent("app/types.py:bot").name == "there"
    assert sys.modules["types"] is types


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        (SOURCE.format(name="'a'"), "a.py", "a.py:agent does not exist. Use a.py:bot."),
        ("agent = 'text'", "a.py:agent", "is a str, not an Agent"),
        ("\nimport not_installed", "a.py", r"No module named 'not_installed' \(.*a.py, line 2\)"),
        ("def (", "a.py", r"SyntaxError: .*a.py, line 1"),
        ("raise SystemExit(3)", "a.py", "SystemExit: 3"),
        ("", "b.py:agent", "There is no file 'b.py'"),
        ("", "nowhere.deep:agent", "There is no module 'nowhere.deep'"),
        ("", ":agent", "names no module"),
    ],
)
def test_a_target_that_is_no_agent_says_why(source, target, cause):
    Path("a.py").write_text(source)
    with pytest.raises(InvalidInput, match=cause):
        load_agent(target)


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("show nothing", 1, "has no session 'nothing'"),
        ("sessions --store mysql://u:secret@host", 1, "unknown scheme"),
        ("sessions --after 123", 1, "--after takes the cursor"),
        ("sessions --state asleep", 2, "turnlog sessions --help"),
        ("prune --older-than 30", 2, "a number and a unit"),
        ("fork s --turn 9", 1, "no turn 9"),
        ("approve tests.cli.agents s call_0", 1, "No call 'call_0' waits"),
        ("approve tests.cli.agents typo call_0", 1, "has no session 'typo'"),
        ("recover tests.cli.agents --every 0", 2, "above 0"),
        ("chat --model gpt", 1, "provider:name"),
        ("demo --store memory://", 1, "two processes"),
        ("sow", 2, "No such command"),
    ],
)
def test_an_error_is_one_line(chat, turnlog, command, code, cause):
    chat("hi")
    result = turnlog(*command.split(), code=code)
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ") and cause in line and "secret" not in line
    assert result.stdout == ""


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_missing_extra_names_its_install_command():
    done = run_python(
        "import sys; sys.modules['asyncpg'] = None\n"
        "from turnlog.cli import main; main(['sessions', '--store', 'postgresql:///unused'])"
    )
    assert done.returncode == 1
    assert done.stderr == 'Error: asyncpg is not installed. Run: pip install "turnlog[postgres]"\n'


def test_the_help_loads_no_command():
    done = run_python(
        "import sys; from turnlog.cli import main; main(['--help'], standalone_mode=False)\n"
        "print([m for m in sys.modules if m.startswith(('turnlog.cli.', 'rich', 'aiohttp'))])"
    )
    assert done.stdout.splitlines()[-1] == "['turnlog.cli.text']"


@pytest.mark.parametrize("name", [name for section in COMMANDS.values() for name in section])
def test_every_listed_command_exists(turnlog, name):
    assert turnlog(name, "--help").stdout.startswith(f"Usage: turnlog {name}")


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("chat tests.cli.agents --session s <&-", 0, "session s"),
        ("chat tests.cli.agents --session s >&-", 0, "session s"),
        ("import - <&-", 1, "Error: The file is empty."),
    ],
)
def test_a_closed_stream_is_an_empty_one(command, code, said):
    shell = ["sh", "-c", f'"$0" -m turnlog {command}', sys.executable]
    done = subprocess.run(shell, input="hi\n", capture_output=True, text=True)
    assert done.returncode == code and done.stderr.rstrip().endswith(said)


def test_a_session_that_is_not_found_may_be_another_users(turnlog, chat):
    chat("hi", user="mei")
    assert "--user" in turnlog("show", "s", code=1).stderr


def test_a_workers_log_is_text_to_the_terminal(spawn):
    noisy = "import logging; logging.warning('\\x1b[2J')"
    Path("a.py").write_text(noisy + SOURCE.format(name="'a'"))
    _, log = spawn("worker", "a.py:bot", "--store", "memory://").communicate()
    assert log.startswith("WARNING root: \\u001b[2J\n")
