"""Conversations that turnlog 0.2 did not write: a real model's, imported, and those of 0.1."""

import json
from pathlib import Path

import pytest

from tests.stored.write import HERE
from turnlog import Agent, Sessions, Tool
from turnlog.importing import import_history
from turnlog.testing import ScriptedModel, call, replay

AIRLINE = Path(__file__).parents[3] / "shared" / "tau-airline" / "conversations.jsonl"


def never(ctx, args):
    pytest.exit("A tool ran in a replay.")


@pytest.fixture
async def airline():
    if not AIRLINE.exists():
        pytest.skip("the conversations in ../shared are not here")
    source, conversations = Sessions("memory://"), {}
    for n, line in enumerate(AIRLINE.read_text(encoding="utf-8").splitlines()):
        conversations[str(n)] = messages = json.loads(line)["messages"]
        await import_history(messages, source, session=str(n))
    return source, conversations


def repeating(conversations):
    """An agent whose model says what the recording does, going by its count of earlier replies."""
    replies = {
        session: [message for message in messages if message["role"] == "assistant"]
        for session, messages in conversations.items()
    }

    def line(request):
        reply = replies[request.system][sum(m.role == "assistant" for m in request.messages)]
        calls = [call(c["name"], c["arguments"]) for c in functions([reply])]
        return [reply["content"], *calls] if reply.get("content") else calls

    names = {c["name"] for each in replies.values() for c in functions(each)}
    tools = [Tool.from_schema({"type": "object"}, never, name=name) for name in sorted(names)]
    return Agent(ScriptedModel(then=line), instructions=lambda ctx: ctx.session, tools=tools)


def functions(messages):
    return [each["function"] for message in messages for each in message.get("tool_calls") or ()]


async def test_a_hundred_real_conversations_replay_as_the_same(airline):
    source, conversations = airline
    report = await replay(agent := repeating(conversations), source)
    everything = [message for messages in conversations.values() for message in messages]
    assert report.passed and report.counts["same"] == len(report.turns), report
    assert len({turn.session for turn in report.turns}) == len(conversations) == 100
    assert len(agent.model.requests) == sum(m["role"] == "assistant" for m in everything)


async def test_one_changed_argument_is_reported_in_exactly_its_turn(airline):
    source, conversations = airline
    session, place, function = next(
        (session, place, function)
        for session, messages in conversations.items()
        for place, message in enumerate(messages)
        for function in functions([message])
        if function["name"] == "cancel_reservation"
    )
    old = json.loads(function["arguments"])["reservation_id"]
    function["arguments"] = json.dumps({"reservation_id": "OTHER1"})
    report = await replay(repeating(conversations), source)
    number = sum(message["role"] == "user" for message in conversations[session][:place])
    assert [(turn.session, turn.turn) for turn in report.turns if not turn.same] == [
        (session, number)
    ]
    assert report.different[0].difference == (
        "`cancel_reservation` is called with another `reservation_id`: "
        f'reservation_id was "{old}" and is "OTHER1"'
    )


@pytest.mark.parametrize("stored", ["format-1.jsonl", "format-2.jsonl"])
async def test_every_kind_of_stored_entry_can_be_replayed(stored):
    await (source := Sessions("memory://")).restore((HERE / stored).read_bytes())
    report = await replay(Agent(ScriptedModel(then="No.")), source)
    assert {turn.group for turn in report.turns} >= {"`refund` is no longer called"}
    assert not report.problems and not any("fails" in group for group in report.groups)
