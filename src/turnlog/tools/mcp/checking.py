"""A tool whose arguments are checked against its JSON Schema, before anyone is asked to approve."""

import re
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, cast

from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from turnlog.tools.signals import ToolError
from turnlog.tools.tool import Tool

MAX_PROBLEMS = 10


class CheckedTool(Tool[..., Any]):
    """What cannot be checked here, such as a pattern in another dialect, is left to the server."""

    @property
    def takes_steps(self) -> bool:
        return True  # its server may ask a question

    def validate(self, args: dict[str, Any]) -> dict[str, Any]:
        args, problems = super().validate(args), []
        if self._validator:
            with suppress(Unresolvable, re.error, RecursionError):
                for error in islice(self._validator.iter_errors(args), MAX_PROBLEMS):
                    where = ".".join(map(str, error.absolute_path)) or "arguments"
                    problems.append(f"{where}: {_shortened(error.message)}")
        if problems:
            raise ToolError("Invalid arguments, so the tool did not run. " + "; ".join(problems))
        return args

    @cached_property
    def _validator(self) -> Validator | None:
        schema = self.schema or {}
        dialect: Any = validators.validator_for(schema, default=Draft202012Validator)
        try:
            dialect.check_schema(schema, format_checker=None)
        except SchemaError:
            return None
        # The default registry would fetch the URL of a `$ref`.
        return cast(Validator, dialect(schema, registry=Registry()))


def _shortened(message: str) -> str:
    """A message begins with the whole value, and ends with what is wrong with it."""
    return message if len(message) <= 400 else f"{message[:100]} … {message[-300:]}"
