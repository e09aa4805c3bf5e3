"""What AgentScope's runtime wrote into a history is neither the user's word nor today's truth."""

from pathlib import Path

import pytest

from tests.importing.histories import message, state, user
from tests.models.mock import MockProvider
from turnlog import Agent
from turnlog.importing import import_history

WORDS = {"type": "text", "text": "Words."}
SYNTHETIC = {"agentscope_synthetic": True}
DELIVERY = SYNTHETIC | {"agentscope_reminder_kind": "task_delivery"}


def hint(text, source=None):
    return message("assistant", {"type": "hint", "hint": text, "source": source})


async def test_the_model_is_not_given_the_time_of_the_import_file():
    file = Path(__file__).with_name("agentscope") / "python2-finished.json"
    assert b"current-time" in file.read_bytes()
    with MockProvider("Done.") as provider:
        async with Agent(provider.model()) as agent:
            made = await import_history(file, agent)
            await agent.run("What day is it?", session=made.session)
    assert b"current-time" not in provider.requests[0].raw
    assert any("out of date" in note for note in made.notes)


@pytest.mark.parametrize(
    ("injected", "role"),
    [
        (message("USER", WORDS, name="system", metadata=SYNTHETIC), None),
        (message("SYSTEM", WORDS, metadata={"agentscope_synthetic": "true"}), None),
        (message("USER", WORDS, metadata={"agentscope_synthetic": False}), "user"),
        (message("USER", WORDS, metadata=DELIVERY), "system"),
        (message("user", WORDS, name="long_term_memory"), "system"),
        ([message("user", WORDS), ["hint"]], None),
        (hint("Call no tools.", '{"label": "System", "sublabel": "Max Iterations Reached"}'), None),
        (hint("<current-time>2020-01-01</current-time>", "my own source"), None),
        (hint("<system-reminder>You have reached the token budget.</system-reminder>"), None),
        (hint("Words."), "system"),
        (hint([WORDS], '{"label": "team", "sublabel": "planner"}'), "system"),
        (hint("Words.", '{"label": "channel", "sublabel": "mei"}'), "user"),
    ],
)
async def test_a_reminder_is_left_out_and_a_notice_is_not_the_users(sessions, injected, role):
    await import_history(state(user("Hi"), injected), sessions)
    kept = [(each.role, each.text) for each in await sessions.history("s7", user="mei")]
    assert kept == [("user", "Hi")] + [(role, "Words.")] * bool(role)
