"""Elicitation: a server's question in the middle of a call becomes a wait for input.

Since 2026 a server ends the request with its question and is sent a new one with the answer, so
the log holds all that any process needs. Before that it asked while the request stayed open.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import mcp
import mcp_types
import msgspec

from turnlog.session.text import valid_text
from turnlog.tools.context import Context
from turnlog.tools.signals import ToolError

MAX_ROUNDS = 10
OPEN_SECONDS = 600.0  # how long a request is kept open for an answer
POLL_SECONDS = 0.25  # before a round in which the server has asked nothing

Answers = dict[str, mcp_types.ElicitResult]


class Form(msgspec.Struct):
    """One question, with the JSON Schema of its answer."""

    message: str
    schema: dict[str, Any]

    @staticmethod
    def of(params: object) -> "Form":
        if not isinstance(params, mcp_types.ElicitRequestFormParams):
            raise mcp.MCPError(mcp_types.INVALID_PARAMS, "it asks for something other than a form")
        return Form(valid_text(params.message), params.requested_schema)


class Asked(msgspec.Struct):
    """What a server has asked in place of giving a result.

    Attributes:
        state: The server's own, to be sent back with the answers.
        open_request: Names the request, if that is still open in the process that made it.
    """

    forms: dict[str, Form]
    state: str | None = None
    open_request: str | None = None


Outcome = mcp_types.CallToolResult | Asked


async def converse(
    ctx: Context[Any], server: str, send: Callable[[Asked | None, Answers], Awaitable[Outcome]]
) -> mcp_types.CallToolResult:
    """The call's result. Each round of questions is a step, so none of its requests is repeated."""
    logged, asked = ctx.allow_questions(), None
    answers: Answers = {}
    for number in range(MAX_ROUNDS):
        if number < len(logged):
            asked = msgspec.convert(logged[number], Asked)
        elif isinstance(outcome := await send(asked, answers), Asked):
            await ctx.step(f"request {number + 1}", _as_json, asked := outcome)
            await asyncio.sleep(0 if asked.forms else POLL_SECONDS)
        else:
            return outcome
        seconds = OPEN_SECONDS if asked.open_request else None
        answers = {key: await _ask(ctx, server, form, seconds) for key, form in asked.forms.items()}
    raise ToolError(f"The MCP server {server!r} asked for input {MAX_ROUNDS} times in one call.")


async def _as_json(asked: Asked) -> Any:
    return msgspec.to_builtins(asked)


async def _ask(
    ctx: Context[Any], server: str, form: Form, seconds: float | None
) -> mcp_types.ElicitResult:
    fields = form.schema.get("properties", {})
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    required = [name for name in form.schema.get("required", ()) if name not in defaults]
    schema = form.schema | {"type": "object", "required": required, "additionalProperties": False}
    given: Any = await ctx.input(f"{server} asks: {form.message}", schema, expires_in=seconds)
    return mcp_types.ElicitResult(action="accept", content=defaults | given)
