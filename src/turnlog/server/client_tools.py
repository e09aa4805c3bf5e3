"""The tools that a user's own front end declares, and runs."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct

from turnlog import Agent, Tool
from turnlog.server.policy import CLIENT_RUNS_IT


class ClientTool(Struct, frozen=True):
    """A tool that the client runs."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    description: str = ""
    parameters: dict[str, Any] | None = None

    def tool(self) -> Tool:
        """A tool whose calls wait for the client."""
        schema = self.parameters or {"type": "object", "properties": {}}
        return Tool.from_schema(
            schema,
            name=self.name,
            description=self.description,
            external=CLIENT_RUNS_IT,
            client=True,
        )


def tools_for(agent: Agent[Any, Any], declared: Iterable[ClientTool]) -> list[Tool]:
    """What a run is given. A client's tool never replaces one of the agent's."""
    own = agent.tools
    return [each.tool() for each in declared if each.name not in own]
