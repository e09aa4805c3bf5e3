"""A shop's support agent to try turnlog with. It uses `TURNLOG_MODEL`, or else a script."""

import os
from typing import Any

from turnlog import Agent, Context, ToolError, tool
from turnlog.demo.script import SupportScript

ORDERS: dict[str, dict[str, Any]] = {
    "A1001": {"item": "teapot", "cents": 3400, "status": "delivered"},
    "A1002": {"item": "desk lamp", "cents": 5900, "status": "shipped"},
}

INSTRUCTIONS = """\
You are the support agent of a small shop. Look an order up before you say anything about it.
If the customer asks for a refund, call `refund` for the full price; a person will review it.
Finish every turn by calling `respond` once, on its own, in the customer's language."""


@tool(idempotent=True)
def look_up_order(ctx: Context, order: str) -> dict[str, Any]:
    """Find an order by its number, such as A1001."""
    if order not in ORDERS:
        raise ToolError(f"There is no order {order}.")
    return {"order": order, **ORDERS[order], "refunded": f"refunded {order}" in ctx.state}


@tool(approval="A person checks every refund.")
def refund(ctx: Context, order: str, cents: int) -> dict[str, Any]:
    """Pay the customer back for an order."""
    found = look_up_order(ctx, order)
    if found["refunded"]:
        raise ToolError(f"The order {order} was already refunded.")
    if not 0 < cents <= found["cents"]:
        raise ToolError(f"A refund of {order} is from 1 to {found['cents']} cents.")
    ctx.state[f"refunded {order}"] = cents
    return {"order": order, "cents": cents}


@tool(external=True)
def pick_date(question: str) -> str:
    """Have the customer choose the day on which a courier collects a return."""
    raise NotImplementedError  # an external tool's body never runs


@tool(terminal=True, stream="content")
def respond(content: str) -> str:
    """Give the customer your answer. This ends the turn."""
    return "sent"


agent: Agent[None, Any] = Agent(
    os.environ.get("TURNLOG_MODEL") or SupportScript(),
    name="support",
    instructions=INSTRUCTIONS,
    tools=[look_up_order, refund, pick_date, respond],
    require_terminal=True,
)
