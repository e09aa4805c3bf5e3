"""What the live tests ask of a real model."""

import os
from typing import Literal

from turnlog import Agent, tool
from turnlog.models import Settings

TINY = bool(os.environ.get("TURNLOG_TINY_MODEL"))
BRIEF = Settings(temperature=0, max_tokens=60) if TINY else Settings()

# The tiny model needs a push: toward the token that opens a call, and toward ending after it.
OPEN_A_CALL, END = "31854", "2"
CALLING = Settings(tool_choice="required")
if TINY:
    CALLING = BRIEF | CALLING.replace(extra={"logit_bias": {OPEN_A_CALL: 50, END: 100}})


@tool(terminal=True)
def respond(city: Literal["Paris", "Rome", "Oslo"]) -> str:
    """Answer with a city."""
    return city


chatty = Agent(os.environ.get("TURNLOG_MODEL") or "llama.cpp:smol", settings=BRIEF)
