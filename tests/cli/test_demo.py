"""`turnlog demo`, and the scripted agent behind it."""

import os
import subprocess

import pytest

from tests.models.mock import Call, MockProvider
from turnlog import Approve, Deny, Provide
from turnlog.demo import agent


def test_the_demo_refunds_in_a_second_process_with_no_input(spawn, stored):
    process = spawn("demo", stdin=subprocess.DEVNULL)
    out, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    story = ["scripted", "→ look_up_order", "? refund", "$ turnlog approve", "I have refunded"]
    assert sorted(story, key=out.index) == story
    [info] = stored.sessions()
    results = [(r.name, r.status) for m in stored.history(info.session) for r in m.results]
    assert results == [("look_up_order", "ok"), ("refund", "ok"), ("respond", "ok")]


def test_both_processes_use_the_model_and_the_store_that_are_named(spawn):
    replies = Call("refund", {"order": "A1001", "cents": 9}), Call("respond", {"content": "Done."})
    with MockProvider(*replies) as provider:
        env = os.environ | provider.env | {"TURNLOG_MODEL": "dashscope:qwen-plus"}
        out, errors = spawn("demo", "--store", "sqlite:///demo.db", env=env).communicate()
    assert "dashscope:qwen-plus" in out and "scripted" not in out and "\nDone.\n" in out
    assert (len(provider.requests), errors) == (2, "")


@pytest.fixture
def support(monkeypatch):
    monkeypatch.setattr("turnlog.demo.script.PIECE_SECONDS", 0)
    with agent.override(store="memory://"):
        yield agent


@pytest.mark.parametrize(
    ("inputs", "reply"),
    [
        (["What is the weather?"], "I am a scripted stand-in"),
        (["你好"], "按脚本回答"),
        ([""], "I am a scripted stand-in"),
        (["where's a1002?"], "Order A1002 ($59.00) is on its way."),
        (["订单A1001到哪了"], "已送达"),
        (["Refund B777, thanks"], "could not find"),
        (["我要退款", "A1001", Approve], "订单 A1001 已退款 $34.00"),
        (["refund A1001", Approve, "refund it again"], "already been refunded"),
        (["refund A1001", lambda id: Deny(id, "too late")], "not made: too late"),
        (["refund A1001", lambda id: Approve(id, {"order": "A1001", "cents": 0})], "not made"),
        (["Book a pickup", lambda id: Provide(id, "{Friday}")], "{Friday}"),
        (["Thanks!"], "welcome"),
    ],
)
async def test_the_script_answers_sensibly(support, inputs, reply):
    result = None
    for input in inputs:
        given = input(result.pending[0].id) if callable(input) else input
        result = await support.run(given, session="s")
    assert result.reason == "terminal_tool" and reply in result.text
