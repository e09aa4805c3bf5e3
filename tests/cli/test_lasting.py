"""Background calls, questions, unknown calls, notices and timers on the command line."""

import json
from pathlib import Path

AGENT = "tests.cli.agents"


def test_chat_does_not_exit_under_a_background_call(spawn):
    process = spawn("chat", AGENT)
    process.stdin.write("crawl\nhello\n/quit\n")
    process.stdin.flush()
    assert any("Waiting for crawl" in line for line in iter(process.stderr.readline, ""))
    Path("go").touch()
    assert process.stdout.read().endswith(
        "echo hello\nuser> /quit\n← crawl ok: crawled\nheard crawled\n"
    )
    assert process.wait() == 0


def test_recover_tells_of_the_turn_that_answers_a_background_call(spawn, until):
    process = spawn("chat", AGENT, "--session", "s")
    process.stdin.write("crawl\n/quit\n")
    process.stdin.flush()
    assert any("Waiting for crawl" in line for line in iter(process.stderr.readline, ""))
    process.kill()
    process.wait()
    Path("go").touch()
    assert until(lambda: spawn("recover", AGENT).communicate()[0]) == "s: completed\n"


def test_a_background_wait_can_be_put_off_and_answered_later(chat):
    printed = chat("repay", "/later", "hello", "/answer", "y").stdout
    assert printed.index("echo hello") < printed.index("heard repaid")
    assert printed.count("← repay ok") == 1


def test_approving_a_background_wait_prints_its_result_and_the_reply(chat, turnlog, stored):
    chat("repay")
    assert "approval (background)" in turnlog("pending").stdout
    printed = turnlog("approve", AGENT, "s", stored.pending("s")[0].id).stdout
    assert printed == "← repay ok: repaid\nheard repaid\n"


def test_cancel_leaves_background_calls_unless_it_is_told(chat, turnlog, stored):
    chat("repay", "/later", "repay")
    turnlog("cancel", "s")
    first, second = stored.pending("s")
    turnlog("cancel", "s", "--call", first.call_id)
    assert stored.pending("s") == [second]
    turnlog("cancel", "s", "--background")
    assert stored.pending("s") == []


def test_a_question_takes_a_value_of_its_type(chat, turnlog, stored):
    chat("seats")
    assert "seats() asks: How many?" in turnlog("pending").stdout
    [wait] = stored.pending("s")
    turnlog("provide", AGENT, "s", wait.id, "many", code=1)
    turnlog("provide", AGENT, "s", wait.id, "2")
    assert chat("No").stdout.endswith("got ok [2, False]\n")


def test_an_unknown_call_is_listed_and_resolved(chat, turnlog):
    chat("charge")
    [call] = json.loads(turnlog("unresolved", "--json").stdout)
    assert call["id"] in turnlog("unresolved", "s").stdout
    turnlog("resolve", AGENT, "s", call["id"], code=2)
    printed = turnlog("resolve", AGENT, "s", call["id"], "--not-happened", "--by", "ann").stdout
    assert printed == f"· charge ({call['id']}) did not happen, says 'ann'\n"
    assert turnlog("unresolved").stdout == ""


def test_a_notice_and_a_timer_wake_the_agent(chat, turnlog):
    chat("hello")
    for printed in "heard shipped\n", "":
        assert turnlog("notify", AGENT, "s", "shipped", "--key", "k").stdout == printed
    turnlog("notify", AGENT, "nowhere", "shipped", code=1)
    for key, after in ("soon", "0s"), ("later", "3d"):
        assert turnlog("schedule", "s", key, "--after", after, "--key", key).stdout == f"{key}\n"
    assert turnlog("recover", AGENT).stdout == "s: completed\n"
    assert [t["key"] for t in json.loads(turnlog("timers", "s", "--json").stdout)] == ["later"]
    turnlog("unschedule", "s", "later")
    assert turnlog("timers", "s").stdout == ""
    shown = turnlog("show", "s").stdout
    assert "· timer 'soon' fired\nsystem> soon\n" in shown and "· timer 'later' dropped" in shown
