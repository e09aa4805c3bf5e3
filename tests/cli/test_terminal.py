"""`turnlog chat` on a pseudo-terminal, judged by what an emulator of one shows."""

import os
import sys
from pathlib import Path

import pexpect
import pyte
import pytest

ROWS, COLUMNS = 30, 70


class Terminal:
    def __init__(self):
        self.screen = pyte.Screen(COLUMNS, ROWS)
        self.printed = ""
        self._feed = pyte.Stream(self.screen).feed
        self.process = pexpect.spawn(
            sys.executable,
            ["-m", "turnlog", "chat", "tests.cli.agents", "--session", "s"],
            dimensions=(ROWS, COLUMNS),
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"},
            encoding="utf-8",
        )
        self.until("user>")

    @property
    def rows(self):
        rows = ("".join(self.screen.buffer[y][x].data for x in range(COLUMNS)) for y in range(ROWS))
        return [row.rstrip() for row in rows if row.strip()]

    def type(self, keys, until):
        self.process.send(keys)
        self.until(*until)

    def until(self, *last_rows):
        while self.rows[-len(last_rows) :] != list(last_rows):
            self.printed += (text := self.process.read_nonblocking(65536, timeout=90))
            self._feed(text)


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    terminal.process.close(force=True)


APPROVE = "approve pay? (y)es, (n)o [reason], (e)dit>"


def test_streamed_text_that_is_retracted_leaves_the_screen(terminal):
    terminal.type("flaky 40\r", until=["echo flaky 40", "user>"])
    assert "wrong" in terminal.printed
    assert terminal.rows[1:] == ["user> flaky 40", "echo flaky 40", "user>"]
    notice = "! the unfinished text above is taken back"
    terminal.type("flaky 400\r", until=[notice, "echo flaky 400", "user>"])


def test_ctrl_c_cancels_the_turn_and_the_chat_goes_on(terminal, stored):
    cancelled = ["! the turn ended: cancelled", "user>"]
    terminal.type("hang\r", until=["· hang: hanging"])
    terminal.type("\x03", until=["← hang unknown: the turn was cancelled", *cancelled])
    terminal.type("pay 5\r", until=[APPROVE])
    terminal.type("\x03", until=cancelled)
    terminal.type("refuse\r", until=["Error: The key is not valid. (session 's')", "user>"])
    terminal.type("/retry\r", until=["echo refuse", "user>"])
    terminal.type("\x04", until=["To go on, add: --session s"])
    assert terminal.process.wait() == 0
    assert [r.status for m in stored.history("s") for r in m.results] == ["unknown", "cancelled"]


def test_an_edit_begins_with_the_arguments_and_a_slip_is_asked_again(terminal):
    terminal.type("pay 500\r", until=[APPROVE])
    terminal.type(
        "ok\r", until=["Error: pay waits for approval, and 'ok' is not y, n or e.", APPROVE]
    )
    terminal.type("e\r", until=[prompt := "arguments (Up to edit the model's)>"])
    terminal.type("\x1b[A", until=[prompt + ' {"cents": 500}'])
    terminal.type("\x7f\x7f}\r", until=["got ok 'paid 50'", "user>"])
    assert Path("ledger").read_text() == "50\n"


def test_a_later_reply_appears_above_the_line_that_is_being_typed(terminal, stored):
    terminal.type("crawl\r", until=["got deferred None", "user>"])
    terminal.type("hel", until=["user> hel"])
    Path("go").touch()
    terminal.until("← crawl ok: crawled", "heard crawled", "user> hel")
    stored.schedule("wake up", after=0, session="s")
    terminal.until("heard wake up", "user> hel")
    terminal.type("lo\r", until=["user> hello", "echo hello", "user>"])
