"""The commands that read and manage sessions."""

import json
import re
from pathlib import Path

import pytest


def names(result):
    return [info["session"] for info in json.loads(result.stdout)]


def test_sessions_are_paged_and_filtered(chat, turnlog):
    chat("hi", session="a")
    chat("pay 1", session="b")
    chat("hi", session="丙", user="mei")
    first = turnlog("sessions", "--json", "--limit", "2")
    cursor = re.search(r"--after (\S+)", first.stderr)[1]
    second = turnlog("sessions", "--json", "--limit", "2", "--after", cursor)
    assert (names(first), names(second), second.stderr) == (["丙", "b"], ["a"], "")
    assert names(turnlog("sessions", "--json", "--state", "waiting")) == ["b"]
    head, row = turnlog("sessions", "--user", "mei").stdout.splitlines()
    assert row.split()[:4] == ["丙", "mei", "idle", "1"]
    assert row.index("mei") + 1 == head.index("USER")  # 丙 is two columns wide


def test_show_nests_a_subagent_in_the_order_that_things_happened(chat, turnlog):
    chat("delegate", "y")
    lines = turnlog("show", "s").stdout.splitlines()[1:]
    starts = [
        "user> delegate", "→ support(", "│ support │ → look_up_order(", "│ support │ ← look_up",
        "│ support │ → refund(", "? support › refund(", "  call_", "· call_",
        "│ support │ ← refund ok", "│ support │ I have", "│ support │ · ended by respond",
        "← support ok", "got ok",
    ]  # fmt: skip
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_show_as_json_has_the_wait_and_no_result_for_it(chat, turnlog):
    chat("delegate")
    shown = json.loads(turnlog("show", "s", "--json").stdout)
    assert [message["role"] for message in shown["messages"]] == ["user", "assistant"]
    assert shown["pending"] == json.loads(turnlog("pending", "--json").stdout)
    assert [(wait["name"], wait["path"]) for wait in shown["pending"]] == [("refund", ["support"])]
    child = shown["subagents"][shown["messages"][1]["content"][0]["id"]]
    assert child[0]["content"] == [{"type": "text", "text": "refund A1001"}]


def test_cancel_settles_a_wait(chat, turnlog):
    chat("pay 1")
    assert "pay(cents=1)" in turnlog("pending", "s").stdout
    assert turnlog("cancel", "s").stderr == "Cancelled.\n"
    assert turnlog("cancel", "s").stderr == "No turn runs or waits.\n"
    assert turnlog("pending").stdout == ""


def test_cancel_and_steer_reach_another_process(spawn, turnlog, until, stored):
    process = spawn("chat", "tests.cli.agents", "--session", "s")
    print("hang", file=process.stdin, flush=True)
    until(Path("hanging").exists)
    assert "has not ended" in turnlog("show", "s").stdout
    turnlog("steer", "s", "Be brief.")
    turnlog("cancel", "s")
    assert "the turn ended: cancelled" in process.communicate("hi\n")[0]
    assert "Be brief." in [message.text for message in stored.history("s")]


def test_fork_delete_and_prune(chat, turnlog, stored):
    chat("one", "two", "pay 1")
    assert turnlog("fork", "s", "--turn", "2", "--to", "early").stdout == "early\n"
    assert [message.text for message in stored.history("early")] == ["one", "echo one"]
    copy = turnlog("fork", "s").stdout.strip()
    assert stored.pending(copy) == []
    turnlog("delete", copy)
    assert turnlog("prune", "--older-than", "1h").stdout == "Deleted 0 sessions.\n"
    assert turnlog("prune", "--older-than", "0s").stdout == "Deleted 1 session.\n"
    assert names(turnlog("sessions", "--json")) == ["s"]


def test_an_export_moves_a_waiting_subagent_to_another_store(chat, turnlog, stored):
    chat("delegate", user="mei")
    there = ("--store", "sqlite:///there.db")
    turnlog("export", "s", "--user", "mei", "-o", "s.jsonl")
    assert Path("s.jsonl").read_bytes() == stored.export("s", user="mei")
    assert Path("s.jsonl").stat().st_mode & 0o077 == 0
    assert "exists" in turnlog("export", "s", "--user", "mei", "-o", "s.jsonl", code=1).stderr
    assert turnlog("import", "s.jsonl", *there).stdout == "s\n"
    piped = turnlog("export", "s", "--user", "mei").stdout
    assert turnlog("import", "-", "--session", "t", *there, input=piped).stdout == "t\n"
    [wait] = stored.pending("s", user="mei")
    done = turnlog("approve", "tests.cli.agents", "s", wait.id, "--user", "mei", *there)
    assert "I have refunded" in done.stdout


def test_import_prints_only_the_name_and_says_the_rest_on_standard_error(turnlog):
    calls = [{"id": n, "function": {"name": n, "arguments": "{}"}} for n in ("pick", "pay")]
    Path("h.json").write_text(json.dumps([{"role": "assistant", "tool_calls": calls}]))
    result = turnlog("import", "h.json", "--session", "s", "--external", "pick")
    assert result.stdout == "s\n"
    mended, waits = result.stderr.splitlines()
    assert mended.startswith("[0].tool_calls[1]: the call pay (pay) has no result")
    done = turnlog("provide", "tests.cli.agents", "s", waits.split()[-1], "Friday")
    assert "got ok 'Friday', unknown" in done.stdout


@pytest.mark.parametrize(
    "command",
    [
        "sessions", "pending", "show s", "export s", "cancel s", "steer s hi", "fork s", "delete s",
        "prune --older-than 1d", "import missing.json", "approve turnlog.demo s call_1",
    ],
)  # fmt: skip
def test_no_store_is_created_by_a_command_that_needs_one(turnlog, monkeypatch, tmp_path, command):
    monkeypatch.delenv("TURNLOG_STORE")
    for store in ([], ["--store", "sqlite:///typo/a.db"]):
        if store or "demo" not in command:
            assert len(turnlog(*command.split(), *store, code=1).stderr.splitlines()) == 1
    assert list(tmp_path.iterdir()) == []


def test_an_operator_takes_over_replies_and_hands_back(chat, turnlog):
    chat("one")
    turnlog("takeover", "s", "--by", "ann")
    assert "An operator has this session" in turnlog("takeover", "s", "--by", "bob", code=1).stderr
    assert chat("two").stdout.endswith(
        "· an operator has this session, and will read the message\n"
    )
    turnlog("reply", "s", "Ann here", "--by", "ann")
    turnlog("handback", "s")
    assert chat("three").stdout.endswith("echo three\n")
    assert turnlog("show", "s").stdout.splitlines()[3:7] == [
        "· taken over by 'ann'", "user> two", "ann> Ann here", "· handed back to the agent"
    ]  # fmt: skip


def test_a_waits_role_is_shown(chat, turnlog):
    printed = chat("wire", "y").stdout
    assert "approve wire as user?" in printed and "by the role 'supervisor'" in printed
    assert " supervisor " in turnlog("pending").stdout


def test_show_prints_what_the_model_saw(chat, turnlog):
    chat("hi \x1b[2J", "again")
    shown = turnlog("show", "s", "--requests").stdout
    assert "── turn 1, step, scripted:model: answered" in shown
    assert "user hi \\u001b[2J" in shown and "tools as before" in shown
    (last,) = json.loads(turnlog("show", "s", "--requests", "--turn", "2", "--json").stdout)
    assert (last["turn"], last["messages"][-1]["content"][0]["text"]) == (2, "again")


@pytest.mark.parametrize("command", [["steer"], ["reply"], ["schedule", "--after", "1h"]])
def test_text_reaches_a_guarded_session_only_through_its_agent(turnlog, stored, command):
    target, words = "tests.cli.agents:guarded", [*command, "s", "Mail ann@example.com"]
    turnlog("chat", target, "--session", "s", input="Hi")
    before = stored.export("s")
    assert "--agent MODULE:AGENT" in turnlog(*words, code=1).stderr
    assert stored.export("s") == before
    turnlog(*words, "--agent", target)
    assert b"Mail [email address]" in stored.export("s") and b"ann@" not in stored.export("s")
