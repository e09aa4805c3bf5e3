"""The operation that gives the tools' schemas, from which a front end makes its forms."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from turnlog.runtime.config import Toolbox
from turnlog.runtime.subagent import Subagent
from turnlog.server.api.operation import Call, Operations

operations = Operations()


class DescribedTool(Struct):
    """A tool, with the names of the sub-agents between the session's agent and it."""

    path: tuple[str, ...]
    name: str
    parameters: dict[str, Any]


class DescribedTools(Struct):
    """The tools that are known before a turn runs. A toolset's are not."""

    tools: list[DescribedTool]


@operations.at("GET", "/tools")
async def list_tools(call: Call) -> DescribedTools:
    """Give the schemas of the agent's tools and its sub-agents'. Operators only."""
    call.require_operator("list the tools")
    return DescribedTools(list(_tools_in(call.agent._config.toolbox, ())))


def _tools_in(toolbox: Toolbox, path: tuple[str, ...]) -> Iterator[DescribedTool]:
    for name, tool in toolbox.tools.items():
        yield DescribedTool(path, name, tool.spec.parameters)
        if isinstance(tool, Subagent) and name not in path:
            yield from _tools_in(tool.function().toolbox, (*path, name))
