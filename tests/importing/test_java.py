"""Saved states of AgentScope Java, and above all its suspended calls."""

from datetime import datetime

import pytest

from tests.importing.histories import java, message, placeholder, result, state, use, user
from tests.kit import results_of, statuses
from turnlog.importing import import_history

LEGACY = {"state": "running", "metadata": {"agentscope_suspended": True}}
GENERATED = {"agentscope_generate_reason": "TOOL_SUSPENDED"}


@pytest.mark.parametrize(
    ("encoding", "reason"),
    [
        (placeholder("c1"), None),
        (placeholder("c1") | {"state": "success"}, None),
        (placeholder("c1") | {"metadata": None}, None),
        (result("c1", "Ask Mei", **LEGACY), "Ask Mei"),
        (result("c1", "Ask Mei", state="suspended", metadata=GENERATED), "Ask Mei"),
        (result("c1", state="suspended"), None),
        (
            result("c1", state="SUSPENDED", metadata={"agentscope_suspend_reason": "Ask Mei"}),
            "Ask Mei",
        ),
    ],
)
@pytest.mark.parametrize("copied", [False, True])
async def test_a_suspended_call_waits_and_has_no_result(sessions, encoding, reason, copied):
    said = {"type": "text", "text": "One moment."}
    first = [message("ASSISTANT", said, use("c1"))] if copied else []
    made = await import_history(
        state(user("Book"), *first, message("ASSISTANT", said, use("c1"), encoding)), sessions
    )
    assert (made.session, made.user) == ("s7", "mei")
    assert [(w.name, w.args, w.kind, w.reason) for w in made.pending] == [
        ("pick_date", {"prompt": "When?"}, "external", reason)
    ]
    _, reply = await sessions.history("s7", user="mei")
    assert (reply.text, [call.wire_id for call in reply.calls]) == ("One moment.", ["c1"])
    assert b"Awaiting" not in await sessions.export("s7", user="mei")


async def test_several_suspended_calls_all_wait_beside_a_finished_one(sessions):
    made = await import_history(
        state(
            message("ASSISTANT", use("a"), use("b"), use("c")),
            message("TOOL", result("b", "done")),
            message("ASSISTANT", use("a"), placeholder("a"), use("c"), placeholder("c")),
        ),
        sessions,
    )
    assert len(made.pending) == 2
    assert await statuses(sessions, "s7", user="mei") == [("pick_date", "ok")]


async def test_a_finished_call_does_not_end_the_wait_of_one_before_it(sessions):
    blocks = use("a"), placeholder("a"), use("b"), result("b", "done"), use("c"), placeholder("c")
    made = await import_history(state(message("ASSISTANT", *blocks)), sessions)
    assert len(made.pending) == 2
    assert await statuses(sessions, "s7", user="mei") == [("pick_date", "ok")]


async def test_a_real_result_replaces_the_placeholder(sessions):
    suspended = message("ASSISTANT", use("c1"), placeholder("c1"))
    made = await import_history(state(suspended, message("TOOL", result("c1", "May"))), sessions)
    assert made.pending == []
    assert [r.output for r in await results_of(sessions, "s7", user="mei")] == ["May"]


@pytest.mark.parametrize(
    ("given", "text", "status", "output"),
    [
        ("running", "May", "ok", "May"),
        (None, "May", "ok", "May"),
        ("running", "[ERROR] no", "error", "[ERROR] no"),
        ("success", "[ERROR] count: 0", "ok", "[ERROR] count: 0"),
        ("error", "no", "error", "no"),
        ("denied", "no", "denied", None),
        ("interrupted", "stop", "unknown", None),
    ],
)
async def test_a_result_keeps_its_meaning(sessions, given, text, status, output):
    answered = message("TOOL", result("c1", text, state=given))
    await import_history(state(message("ASSISTANT", use("c1")), answered), sessions)
    [settled] = await results_of(sessions, "s7", user="mei")
    assert (settled.status, settled.output, settled.output or settled.reason) == (
        status,
        output,
        text,
    )


@pytest.mark.parametrize(
    ("call", "external", "kind"),
    [
        (use("c1", state="asking"), [], "approval"),
        (use("c1"), ["pick_date"], "external"),
        (use("c1"), ["other"], None),
        (use("c1", state="submitted"), [], None),
        (use("c1", input=None, content='{"prompt": "Wh'), ["pick_date"], None),
    ],
)
@pytest.mark.parametrize("last", [True, False])
async def test_a_call_with_no_result_waits_only_if_it_is_last_and_known_to(
    sessions, call, external, kind, last
):
    later = (
        [] if last else [user("Never mind"), message("ASSISTANT", {"type": "text", "text": "OK"})]
    )
    made = await import_history(
        state(message("ASSISTANT", call), *later), sessions, external=external
    )
    waits = [kind] if kind and last else []
    assert [wait.kind for wait in made.pending] == waits
    assert await statuses(sessions, "s7", user="mei") == [("pick_date", "unknown")] * (not waits)
    assert any("(c1) has no result" in note for note in made.notes) == (not waits)


async def test_turns_times_usage_and_the_summary_are_kept(sessions):
    made = await import_history(
        java() | {"summary": "Earlier: hello.", "user_id": "__anon__"}, sessions
    )
    assert made.user == "default"
    assert (await sessions.history("s7"))[0].text == "Earlier: hello."
    ends = [event for event in await sessions.events("s7") if event.type == "turn_finished"]
    assert [end.result.reason for end in ends] == ["completed", "suspended"]
    assert ends[0].result.usage.total_tokens == 15
    assert ends[0].at == datetime(2026, 3, 2, 9, 15, 0, 120000).timestamp()
