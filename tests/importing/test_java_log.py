"""AgentScope Java's `sessions/<id>.log.jsonl`, in which each call and each result is a line."""

import json

import pytest

from tests.kit import results_of
from turnlog.importing import import_history

AT = 1798871141.97


def log(*entries, at=AT):
    lines = [
        {"id": str(n), "parentId": str(n - 1), "timestamp": at} | entry
        for n, entry in enumerate(entries, 1)
    ]
    return "\n".join(map(json.dumps, lines)).encode()


def said(role, content):
    return {"type": "message", "role": role, "content": content}


def use(id, **fields):
    call = {"type": "tool_use", "toolCallId": id, "name": "look_up", "input": {"order": id}}
    return call | {"truncated": False} | fields


def result(id, output, **fields):
    line = {"type": "tool_result", "toolCallId": id, "name": "look_up", "output": output}
    return line | {"truncated": False} | fields


@pytest.mark.parametrize("at", [AT, round(AT * 1000), "2027-01-02T06:25:41.970Z"])
async def test_results_are_paired_by_the_calls_id_and_not_the_lines(sessions, at):
    file = log(
        said("USER", "Where are they?"),
        said("ASSISTANT", "Looking."),
        use("c1"),
        use("c2"),
        result("c2", "[ERROR] lost"),
        result("c1", "shipped"),
        use("c3"),
        said("TOOL", "found") | {"toolCallId": "c3"},
        said("ASSISTANT", "All found."),
        at=at,
    )
    made = await import_history(file, sessions, session="s")
    assert (made.notes, made.pending) == ([], [])
    history = await sessions.history("s")
    orders = {call.id: call.args["order"] for message in history for call in message.calls}
    assert {orders[r.id]: (r.status, r.output) for r in await results_of(sessions)} == {
        "c1": ("ok", "shipped"),
        "c2": ("error", "[ERROR] lost"),
        "c3": ("ok", "found"),
    }
    replies = [(m.text, len(m.calls)) for m in history if m.role == "assistant"]
    assert replies == [("Looking.", 2), ("", 1), ("All found.", 0)]
    assert (await sessions.events("s"))[0].at == AT


async def test_a_suspended_call_waits(sessions):
    file = log(said("USER", "Go"), use("c1"), result("c1", "[Awaiting external execution]"))
    (wait,) = (await import_history(file, sessions)).pending
    assert (wait.kind, wait.args) == ("external", {"order": "c1"})


async def test_what_the_log_cut_short_does_not_pass_for_whole(sessions):
    cut = {"truncated": True, "originalSize": 5000}
    preview = {"_preview": '{"order": "', "_truncated": True}
    file = log(use("c1"), result("c1", "ship", **cut), use("c2", input=preview, **cut))
    made = await import_history(file, sessions, session="s", external=["look_up"])
    first, second = await results_of(sessions)
    assert first.output.startswith("ship\n[") and "only this much" in first.output
    assert (second.status, made.pending) == ("unknown", [])
    assert any("only the start" in note for note in made.notes)


async def test_only_what_was_said_becomes_a_message(sessions):
    file = log(
        {"type": "summary", "summary": "Earlier."},
        said("ASSISTANT", "Hello."),
        said("USER", "<system-reminder>Answer now.</system-reminder>"),
        {"type": "summary", "summary": "Greetings."},
        {"type": "compaction", "firstKeptEntryId": "6", "summaryEntryId": "4"},
        said("USER", "Bye"),
    )
    await import_history(file, sessions, session="s")
    assert [m.text for m in await sessions.history("s")] == ["Earlier.", "Hello.", "Bye"]
