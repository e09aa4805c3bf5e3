"""Invented conversations, as AgentScope 2.0.11 and 1.0.21 saved them after running on a mock."""

from pathlib import Path

import pytest

from tests.kit import Shop, statuses
from tests.models.mock import MockProvider
from turnlog import Agent, Deny
from turnlog.importing import import_history

STATES = Path(__file__).with_name("agentscope")
FIRST_TURN = [("look_up", "ok"), ("broken", "error")]


@pytest.mark.parametrize(
    ("name", "results", "waits"),
    [
        ("python2-finished", FIRST_TURN, []),
        ("python2-asking", FIRST_TURN, [("refund", "approval")]),
        ("python2-submitted", [*FIRST_TURN, ("refund", "denied")], [("pick_date", "external")]),
        ("python2-interrupted", [*FIRST_TURN, ("refund", "denied"), ("pick_date", "unknown")], []),
        ("python1-session", FIRST_TURN[:1], []),
    ],
)
async def test_a_saved_state_imports_and_goes_on(name, results, waits):
    with MockProvider("Done.") as provider:
        async with Agent(provider.model("anthropic"), tools=Shop().tools) as agent:
            made = await import_history(STATES / f"{name}.json", agent, session="s")
            assert await statuses(agent) == results
            assert [(wait.name, wait.kind) for wait in made.pending] == waits
            inputs = [Deny(wait.id) for wait in made.pending] or ["Go on"]
            assert (await agent.run(*inputs, session="s")).text == "Done."
    assert "已发货".encode() in provider.requests[0].raw


async def test_compressed_messages_stay_in_the_history_and_the_model_sees_their_summary():
    with MockProvider("Done.") as provider:
        async with Agent(provider.model()) as agent:
            await import_history(STATES / "python1-compressed.json", agent, session="s")
            await agent.run("Go on", session="s")
            assert "Where is A1?" in [message.text for message in await agent.history("s")]
    sent = provider.requests[0].raw
    assert b"A1 has shipped." in sent and b"Thanks" in sent and b"Where is A1?" not in sent
