"""`turnlog chat` with piped input."""

import signal
from pathlib import Path

import pytest

from tests.cli.agents import HOSTILE
from tests.models.mock import MockProvider

AGENT = "tests.cli.agents:agent"


def test_each_line_is_a_turn_of_one_session(chat, stored):
    assert chat("\ufeffone\r", "", "二").stdout == "user> one\necho one\nuser> 二\necho 二\n"
    assert [m.text for m in stored.history("s")] == ["one", "echo one", "二", "echo 二"]


@pytest.mark.parametrize(
    ("answer", "told", "paid"),
    [
        (["Y"], "got ok 'paid 5'", "5\n"),
        (["n too much"], "got denied 'too much'", None),
        (["e", '{"cents": 3}'], "got ok 'paid 3'", "3\n"),
    ],
)
def test_an_approval_is_asked_for(chat, answer, told, paid):
    assert chat("pay 5", *answer).stdout.endswith(told + "\n")
    assert (Path("ledger").read_text() if Path("ledger").exists() else None) == paid


@pytest.mark.parametrize("answer", ["yes but only half", 'e {"cents": "lots"}', "e [1]", "e {"])
def test_an_unclear_answer_stops_piped_input_and_keeps_the_wait(chat, stored, answer):
    result = chat("pay 5", answer, "y", code=1)
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert len(stored.pending("s")) == 1 and not Path("ledger").exists()


@pytest.mark.parametrize(
    ("line", "told"),
    [("n", "ok 'n'"), ("/error down", "error 'down'"), ("/deny late", "denied 'late'")],
)
def test_an_external_result_is_asked_for(chat, line, told):
    assert chat("pick", line).stdout.endswith(f"got {told}\n")


def test_the_waits_of_a_session_are_picked_up_later(chat, stored):
    assert "--session s" in chat("pay 1 2", "y").stderr
    assert [wait.args for wait in stored.pending("s")] == [{"cents": 2}]
    assert chat("n").stdout.startswith("? pay(cents=2)\n")
    assert Path("ledger").read_text() == "1\n"


def test_a_subagent_is_nested_and_its_wait_is_answered_here(chat):
    lines = chat("delegate", "y").stdout.splitlines()
    assert lines[1:3] == [
        '→ support(task="refund A1001")',
        '│ support │ → look_up_order(order="A1001")',
    ]
    assert '? support › refund(order="A1001", cents=3400)' in lines
    assert lines[-1].startswith("got ok 'I have refunded $34.00")


def test_retracted_text_never_reaches_a_pipe(chat):
    assert chat("flaky 3").stdout == "user> flaky 3\necho flaky 3\n"


def test_a_failed_turn_is_one_line_and_can_be_retried(chat):
    failed = chat("refuse", "never sent", code=1)
    assert failed.stderr.splitlines()[-1] == "Error: The key is not valid. (session 's')"
    assert chat("/retry", "/quit", "never sent").stdout.endswith("\necho refuse\nuser> /quit\n")


def test_text_stays_text_in_every_command(chat, turnlog, spawn):
    printed = [
        chat("hostile", session=HOSTILE, user=HOSTILE).output,
        chat(HOSTILE).output,
        turnlog("show", HOSTILE, "--user", HOSTILE).output,
        turnlog("show", HOSTILE, "--user", HOSTILE, "--json").output,
        turnlog("export", HOSTILE, "--user", HOSTILE).output,
        turnlog("sessions").output,
        turnlog("pending").output,
        turnlog("show", HOSTILE, code=1).output,
        spawn("chat", AGENT).communicate("boom\n")[1],
    ]
    for text in printed:
        assert "[bold]x[/bold] :smile:" in text
        assert not set(text) & set("\x1b\x07\x9b\r\u202e")


def test_a_bare_model_comes_from_the_option_or_the_environment(turnlog, monkeypatch):
    assert "TURNLOG_MODEL" in turnlog("chat", code=1).stderr
    with MockProvider(default="Hello.") as provider:
        for name, value in (provider.env | {"TURNLOG_MODEL": "openai:first"}).items():
            monkeypatch.setenv(name, value)
        assert turnlog("chat", input="hi").stdout.endswith("Hello.\n")
        turnlog("chat", "--model", "openai:second", input="hi")
        turnlog("chat", AGENT, "--model", "openai:third", input="hi")
        assert turnlog("chat", AGENT, input="hi").stdout.endswith("echo hi\n")
    assert [request.model for request in provider.requests] == ["first", "second", "third"]


def test_an_interrupt_cancels_the_turn_and_stops_piped_input(spawn, until, stored):
    process = spawn("chat", AGENT, "--session", "s")
    print("hang\nnever sent", file=process.stdin, flush=True)
    until(Path("hanging").exists)
    process.send_signal(signal.SIGINT)
    out, errors = process.communicate()
    assert process.returncode == 130 and "Traceback" not in errors
    assert out.endswith("← hang unknown: the turn was cancelled\n! the turn ended: cancelled\n")
    assert [(info.turns, info.reason) for info in stored.sessions()] == [(1, "cancelled")]


@pytest.mark.parametrize("message", ["pick", "pay 5"])
@pytest.mark.parametrize(("command", "code"), [("/quit", 0), ("/QUIT", 0), ("/retry", 1)])
def test_a_command_is_never_taken_for_an_answer(chat, stored, message, command, code):
    chat(message, command, "y", code=code)
    assert len(stored.pending("s")) == 1


def test_the_waits_of_one_step_are_answered_in_one_run(chat, stored):
    assert chat("pay 1 2 3", "y", "n", "y").stdout.endswith("denied None, ok 'paid 3'\n")
    assert [event.type for event in stored.events("s")].count("turn_resumed") == 1
