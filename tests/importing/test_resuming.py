"""An imported session goes on, and a provider that checks every request takes it."""

import pytest

from tests.importing.histories import FORMATS, chat, java, message, use, user
from tests.kit import Shop, agent_of, statuses
from tests.models.mock import PROTOCOLS, MockProvider
from turnlog import Agent, Approve, Deny, Provide
from turnlog.importing import import_history

HERE = {"session": "s", "user": "u"}


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def provider():
    with MockProvider(default="Done.") as provider:
        yield provider


@pytest.fixture(params=PROTOCOLS)
async def agent(request, provider, shop):
    async with Agent(provider.model(request.param), tools=shop.tools, store="memory://") as agent:
        yield agent


@pytest.mark.parametrize("history", FORMATS)
async def test_a_wait_resumes_with_provide(agent, provider, shop, history):
    made = await import_history(history(), agent, external=["pick_date"], **HERE)
    assert await agent.recover() == []
    result = await agent.run(Provide(made.pending[0].id, "Friday"), **HERE)
    assert (result.reason, result.text, shop.ran) == ("completed", "Done.", [])
    [request] = provider.requests
    assert b"Friday" in request.raw and b"Awaiting" not in request.raw


async def test_an_approval_runs_its_tool_once_and_a_later_message_waits_behind_it(
    agent, provider, shop
):
    history = java()
    asking = use("c1", "refund", input={"cents": 5}, state="asking")
    history["context"][-1:] = [message("ASSISTANT", asking), user("Hurry")]
    made = await import_history(history, agent, **HERE)
    assert shop.ran == []
    for _ in range(2):
        assert (await agent.run(Approve(made.pending[0].id), **HERE)).text == "Done."
    assert shop.ran == ["refund 5"]
    assert provider.requests[0].raw.index(b"refunded 5") < provider.requests[0].raw.index(b"Hurry")


async def test_a_mended_history_is_taken_and_its_last_message_answered(agent, shop):
    broken = {"id": "c0", "function": {"name": "no such.tool", "arguments": '{"a": "\ud83d'}}
    history = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "tool_calls": [broken]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
        {"role": "tool", "tool_call_id": "nobody", "content": "?"},
        *chat(),
        {"role": "user", "content": [{"type": "input_file", "file_id": "f"}]},
    ]
    await import_history(history, agent, **HERE)
    assert ((await agent.run(**HERE)).text, shop.ran) == ("Done.", [])


@pytest.mark.parametrize(
    ("kind", "first", "sibling", "waits"),
    [
        ("tool_call", "asking", "pending", ["approval", "approval"]),
        ("tool_call", "submitted", "pending", ["external", "approval"]),
        ("tool_use", "asking", "allowed", ["approval", "approval"]),
        ("tool_use", "ASKING", "PENDING", ["approval", "approval"]),
        ("tool_call", "asking", "allowed", ["approval"]),  # Python may have been running it
        ("tool_use", "allowed", "allowed", []),
    ],
)
async def test_a_call_that_never_began_becomes_an_approval(kind, first, sibling, waits):
    sent = []

    def send(prompt: str) -> str:
        sent.append(prompt)
        return "sent"

    calls = use("a", type=kind, state=first), use("b", "send", type=kind, state=sibling)
    async with agent_of("Done.", tools=[send]) as agent:
        file = [user("Go"), message("ASSISTANT", *calls)]
        made = await import_history(file, agent, session="s")
        assert ([wait.kind for wait in made.pending], sent) == (waits, [])
        if len(waits) == 2:
            await agent.run(Deny(made.pending[0].id), Approve(made.pending[1].id), session="s")
        assert ("send", "ok" if len(waits) == 2 else "unknown") in await statuses(agent)
    assert sent == ["When?"] * (len(waits) == 2)
