"""`turnlog replay`, `turnlog check`, and an export as a pytest case."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

AGENTS = """
from turnlog import Agent, tool
from turnlog.testing import ScriptedModel, call

@tool(approval=True)
def refund(order: str) -> str:
    return "<img src=x onerror=alert(1)>"

def refunding(request):
    last = request.messages[-1]
    return call("refund", order=last.text) if last.role == "user" and last.text != "hi" else "OK"

old = Agent(ScriptedModel(then=refunding), tools=[refund])
new = Agent(ScriptedModel(then="</p><script>alert(2)</script>"))
"""
HOSTILE = '"><script>alert(3)</script>\x1b[2J'


@pytest.fixture(autouse=True)
def shop_store(elsewhere, turnlog):
    Path("shop.py").write_text(AGENTS)
    turnlog("chat", "shop.py:old", "--session", HOSTILE, input=f"hi\n{HOSTILE}\ny\n")
    turnlog("chat", "shop.py:old", "--session", "s", input="A1\ny\nA2\n")
    turnlog("label", "s", "tenant:red")


def test_replay_groups_the_differences_and_sets_the_exit_status(turnlog):
    assert "4 same, 0 different" in turnlog("replay", "shop.py:old", "--since", "7d").stdout
    shown = turnlog("replay", "shop.py:new", code=1).stdout
    assert "`refund` is no longer called: 3 turns" in shown and "\x1b" not in shown
    report = json.loads(
        turnlog("replay", "shop.py:new", "--label", "tenant=red", "--json", code=1).stdout
    )
    assert (report["same"], report["different"], report["spent"]["requests"]) == (0, 2, 2)
    assert report["groups"] == [{"group": "`refund` is no longer called", "turns": 2}]
    assert "0 turns" in turnlog("replay", "shop.py:old", "--since", "2999-01-01", code=1).stdout
    assert "Cannot write" in turnlog("replay", "shop.py:old", "--html", "no/r.html", code=1).stderr


def test_the_page_stands_alone_and_users_text_stays_text(turnlog):
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    turnlog("replay", "shop.py:new", "--html", "report.html", code=1)
    with sync_playwright() as playwright:
        page, loaded = playwright.chromium.launch(executable_path=path).new_page(), []
        page.on("request", lambda request: loaded.append(request.url))
        page.goto(url := Path("report.html").resolve().as_uri())
        assert page.locator("h2").all_inner_texts() == ["refund is no longer called: 3 turns"]
        assert (page.locator("script, img").count(), loaded) == (0, [url])
        text = page.text_content("body")
        assert all(each in text for each in (HOSTILE, "<img src=x", "</p><script>alert(2)"))
        left, right = (each.bounding_box() for each in page.locator("[open] ol").all())
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]


def test_an_export_is_a_pytest_case_in_one_line(turnlog):
    turnlog("export", "s", "-o", "s.jsonl")
    Path("test_shop.py").write_text(
        "from shop import new, old\n"
        "from turnlog.testing import replay_test\n"
        "test_old = replay_test(old, 's.jsonl')\n"
        "test_new = replay_test(new, 's.jsonl')\n"
    )
    run = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, text=True)
    assert "1 failed, 1 passed" in run.stdout and "FAILED test_shop.py::test_new" in run.stdout
    assert "Session 's', turn 1: `refund` is no longer called" in run.stdout


def test_check_lists_what_cannot_be_finished(turnlog):
    assert "can finish everything" in turnlog("check", "shop.py:old").stderr
    _, row = turnlog("check", "shop.py:new", code=1).stdout.splitlines()
    assert row.split()[:3] == ["s", "default", "refund"] and "no such tool" in row
    (found,) = json.loads(turnlog("check", "shop.py:new", "--json", code=1).stdout)
    assert (found["session"], found["blocks"]) == ("s", True)
