"""An MCP server whose tool asks a question: `python asker.py http|sessions PORT`."""

import sys

import mcp_types as types
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel
from shop import front, note

asker = MCPServer("asker", log_level="CRITICAL")


class Seat(BaseModel):
    row: int
    side: str = "aisle"


@asker.tool()
async def book(
    name: str, ctx: Context, times: int = 1, apart: bool = False
) -> str | types.InputRequiredResult:
    question = f"Which seat for {name}?"
    if ctx.protocol_version < "2026":
        note(f"begun {name}")
        if apart:  # from the call's own stream, as every question is over stdio
            given = await ctx.session.elicit_form(question, Seat.model_json_schema())
            return "{row} {side};".format(**given.content)
        seats = [(await ctx.elicit(question, Seat)).data for _ in range(times)]
        return "".join(f"{seat.row} {seat.side};" for seat in seats)
    seats = ctx.request_state or ""
    if ctx.input_responses:
        seats += "{row} {side};".format(**ctx.input_responses["seat"].content)
    else:
        note(f"begun {name}")
    if seats.count(";") == times:
        return seats
    form = types.ElicitRequestFormParams(
        message=question, requested_schema=Seat.model_json_schema()
    )
    return types.InputRequiredResult(
        input_requests={"seat": types.ElicitRequest(params=form)}, request_state=seats or None
    )


if __name__ == "__main__":
    kind = sys.argv[1]
    app = asker.streamable_http_app()
    uvicorn.run(front(app, kind == "sessions"), port=int(sys.argv[2]), log_level="critical")
