"""A real model, the one in TURNLOG_MODEL. Run these with `make test-live`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest

from tests.live.agents import BRIEF, CALLING, OPEN_A_CALL, TINY, respond
from turnlog import Agent, Approve, Gate, ModelError, tool
from turnlog.models import Anthropic, OpenAIResponses, resolve

pytestmark = pytest.mark.live

FRANCE = "What is the capital of France?"


def served_protocols():
    """The model, and if llama.cpp serves it, the same through its other protocols."""
    name = os.environ.get("TURNLOG_MODEL", "")
    makers = {"own": lambda: resolve(name)}
    if name.startswith("llama.cpp:"):
        root = os.environ.get("LLAMA_CPP_BASE_URL", "http://localhost:8080").removesuffix("/v1")
        name_there = name.partition(":")[2]
        makers["responses"] = lambda: OpenAIResponses(name_there, f"{root}/v1")
        makers["anthropic"] = lambda: Anthropic(name_there, root)
    return makers


@pytest.fixture(params=served_protocols())
async def model(request):
    model = served_protocols()[request.param]()
    yield model
    await model.aclose()


@pytest.fixture
async def agent():
    async with Agent(os.environ["TURNLOG_MODEL"], tools=[respond], settings=CALLING) as agent:
        yield agent


def test_it_chats_through_the_command_line():
    command = [Path(sys.executable).with_name("turnlog"), "chat", "tests.live.agents:chatty"]
    root = Path(__file__).parents[2]
    chat = subprocess.run(command, input=f"{FRANCE}\n", text=True, capture_output=True, cwd=root)
    assert chat.returncode == 0, chat.stderr
    assert "Paris" in chat.stdout


@pytest.mark.parametrize(("country", "city"), [("France", "Paris"), ("Italy", "Rome")])
async def test_a_terminal_tool_ends_the_turn_in_one_request(agent, country, city):
    result = await agent.run(f"What is the capital of {country}?")
    assert (result.reason, result.output, result.usage.requests) == ("terminal_tool", city, 1)


async def test_text_streams_through_each_protocol(model):
    async with Agent(model, instructions="Answer briefly.", settings=BRIEF) as agent:
        events = [event async for event in agent.stream(FRANCE)]
    result = events[-1].result
    assert "Paris" in result.text
    assert "".join(event.text for event in events if event.type == "text_delta") == result.text
    assert result.usage.input_tokens > 0 < result.usage.output_tokens


async def test_a_session_with_calls_moves_to_each_protocol_and_back(agent, model):
    # The earlier turns also teach the tiny model to call: Messages has no `logit_bias`.
    for country in ("Norway", "Italy") * 2:
        await agent.run(f"What is the capital of {country}?", session="s")

    there = await agent.run(FRANCE, session="s", model=model)
    back = await agent.run("What is the capital of Italy?", session="s")

    assert (there.output, back.output) == ("Paris", "Rome")


async def test_a_refund_waits_at_two_gates_and_is_paid_once():
    paid = []

    @tool(terminal=True, approval=[Gate("user", "Refund this?"), Gate("supervisor")])
    def refund(order: Literal["A1", "B2"]) -> str:
        """Refund an order."""
        paid.append(order)
        return "Refunded."

    async with Agent(os.environ["TURNLOG_MODEL"], tools=[refund], settings=CALLING) as agent:
        [first] = (await agent.run("Refund order A1.", session="s")).pending
        [second] = (await agent.run(Approve(first.id), session="s")).pending
        await agent.run(Approve(first.id), session="s")
        assert (first.role, second.role, paid) == ("user", "supervisor", [])
        assert (await agent.run(Approve(second.id), session="s")).text == "Refunded."
    assert paid == [first.args["order"]]


if TINY:

    async def test_an_overlong_prompt_is_an_overflow(model):
        async with Agent(model) as agent:
            with pytest.raises(ModelError) as raised:
                await agent.run("word " * 6000)
        assert raised.value.kind == "overflow"

    async def test_a_call_cut_off_by_the_limit_does_not_run(agent):
        endless = CALLING.replace(max_tokens=40, extra={"logit_bias": {OPEN_A_CALL: 50}})
        result = await agent.run(FRANCE, session="s", settings=endless)

        messages = await agent.history(result.session)
        assert messages[1].calls[-1].args is None
        assert [result.status for result in messages[2].results] == ["ok", "skipped"]
        assert (await agent.run(FRANCE, session="s")).reason == "terminal_tool"
