"""A real model's turns, replayed under the same prompt and under a changed one."""

import os

import pytest

from tests.live.agents import CALLING, respond
from turnlog import Agent
from turnlog.testing import html_report, replay

pytestmark = pytest.mark.live

QUESTION = "Which city is the shop in?"


def shop_in(city):
    return Agent(
        os.environ["TURNLOG_MODEL"],
        instructions=f"The shop is in {city}. When asked for the shop's city, answer {city}.",
        tools=[respond],
        settings=CALLING,
        store="memory://",
    )


async def test_a_changed_prompt_names_the_turn_the_tool_and_the_argument():
    async with shop_in("Paris") as old, shop_in("Rome") as new:
        assert (await old.run(QUESTION, session="s")).output == "Paris"
        unchanged, changed = await replay(old, old), await replay(new, old, repeat=2)
    assert unchanged.passed, unchanged
    assert unchanged.usage[1].input_tokens == unchanged.usage[0].input_tokens > 0
    (turn,) = changed.different
    assert (turn.session, turn.turn, turn.runs) == ("s", 1, 2)
    assert turn.difference == (
        '`respond` is called with another `city`: city was "Paris" and is "Rome"'
    )
    assert QUESTION in html_report(changed)
