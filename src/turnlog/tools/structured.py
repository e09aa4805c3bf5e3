"""Structured output: a terminal tool generated from a type."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from typing_extensions import TypedDict

from turnlog.models.protocol import ToolSpec
from turnlog.tools.arguments import decoded
from turnlog.tools.context import Context
from turnlog.tools.tool import Tool

if TYPE_CHECKING:
    from turnlog.tools.schema import Shape

NAME = "final_result"
DESCRIPTION = "Give the final result. This ends the turn."


class OutputTool(Tool[..., Any]):
    """Its arguments are the output. A type that is no JSON object is wrapped in one."""

    @staticmethod
    def of(kind: Any) -> OutputTool:
        return OutputTool(kind, NAME, terminal=True, idempotent=True)

    @cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(NAME, DESCRIPTION, self._arguments.schema)

    @property
    def annotations(self) -> None:
        return None

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        value = self._arguments.read(args)
        return {"result": value} if self._arguments is self._output else value

    async def invoke(self, ctx: Context[Any], args: dict[str, Any]) -> Any:
        return args["result"]

    def stored(self, value: Any, args: dict[str, Any]) -> Any:
        # What the model wrote is known to validate; the value's own JSON may not.
        args = decoded(args, self._arguments.schema)
        return args if self._arguments is self._output else args["result"]

    @property
    def _returns(self) -> Shape:
        return self._output

    @cached_property
    def _output(self) -> Shape:
        from turnlog.tools.schema import Shape

        return Shape(self.function)

    @cached_property
    def _arguments(self) -> Shape:
        from turnlog.tools.schema import Shape

        if "properties" in self._output.schema:
            return self._output
        return Shape(TypedDict("Output", {"result": self.function}))  # type: ignore[operator]
