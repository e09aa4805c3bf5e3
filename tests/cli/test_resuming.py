"""Answering waits, and recovering turns, from the command line."""

import signal
from pathlib import Path

import pytest

AGENT = "tests.cli.agents:agent"


@pytest.mark.parametrize(
    ("message", "verb", "words", "told"),
    [
        ("pay 5", "approve", ["--args", '{"cents": 2}'], "ok 'paid 2'"),
        ("pay 5", "deny", ["--reason", "no"], "denied 'no'"),
        ("pick", "provide", ["12"], "ok '12'"),
        ("pick", "provide", ["--json", '{"day": 12}'], "ok {'day': 12}"),
        ("pick", "provide", ["--error", "down"], "error 'down'"),
    ],
)
def test_an_answer_makes_the_turn_go_on(chat, turnlog, stored, message, verb, words, told):
    chat(message)
    [wait] = stored.pending("s")
    assert turnlog(verb, AGENT, "s", wait.id, *words, "--by", "Lin").stdout.endswith(f"{told}\n")
    assert [e.answer.by for e in stored.events("s") if e.type == "answered"] == ["Lin"]


def test_two_processes_that_approve_at_once_pay_once(chat, spawn, turnlog, stored):
    chat("pay 5")
    [wait] = stored.pending("s")
    processes = [spawn("approve", AGENT, "s", wait.id) for _ in range(2)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert all(output.endswith("got ok 'paid 5'\n") for output in outputs)
    assert Path("ledger").read_text() == "5\n"
    assert "already answered" in turnlog("deny", AGENT, "s", wait.id, code=1).stderr


@pytest.fixture
def crashed(spawn, until):
    process = spawn("chat", AGENT, "--session", "s")
    print("hang", file=process.stdin, flush=True)
    until(Path("hanging").exists)
    process.kill()
    process.wait()


def test_recover_finishes_a_killed_turn(crashed, spawn, until, turnlog):
    assert until(lambda: spawn("recover", AGENT).communicate()[0]) == "s: completed\n"
    assert "← hang unknown: the process that ran it crashed" in turnlog("show", "s").stdout


def test_a_periodic_sweep_recovers_and_stops_on_sigterm(crashed, spawn, until, stored):
    sweeper = spawn("recover", AGENT, "--every", "0.1")
    until(lambda: stored.sessions()[0].reason == "completed")
    sweeper.send_signal(signal.SIGTERM)
    assert sweeper.communicate()[1] == "Sweeping every 0.1 s.\n"
    assert sweeper.returncode == 0
