"""Refusing, before it is stored, an answer that could not be acted on."""

from turnlog.errors import InvalidAnswer
from turnlog.runtime.config import Toolbox
from turnlog.runtime.subagent import tool_at
from turnlog.session.answers import CANNOT_GO_ON, Answer, Approve, Pending, Provide
from turnlog.tools.signals import ToolError


def check_answer(toolbox: Toolbox, wait: Pending, answer: Answer) -> None:
    """Raise `InvalidAnswer` unless these tools can go on with the answer."""
    is_input = wait.schema is not None and isinstance(answer, Provide)
    if not (is_input or isinstance(answer, Approve)):
        return
    if (first := (*wait.path, wait.name)[0]) not in toolbox.tools:
        why = f"This agent has no tool {first!r} to run. Pass it in tools=."
        raise InvalidAnswer(why, CANNOT_GO_ON)
    if isinstance(answer, Provide):
        _check_input(wait, answer.output)
    elif isinstance(answer, Approve) and answer.args is not None:
        try:
            if tool := tool_at(toolbox, wait.path, wait.name):
                tool.validate(answer.args)
        except ToolError as error:
            why = f"The edit of {wait.name} ({wait.id}) is refused. {error}"
            raise InvalidAnswer(why) from None


def _check_input(wait: Pending, value: object) -> None:
    from jsonschema import Draft202012Validator as Validator  # which `import turnlog` spares
    from jsonschema.exceptions import best_match
    from referencing import Registry

    checker = Validator.FORMAT_CHECKER  # and an empty registry, so that no `$ref` is fetched
    validator = Validator(wait.schema or {}, registry=Registry(), format_checker=checker)
    if error := best_match(validator.iter_errors(value)):
        where = ".".join(map(str, error.absolute_path)) or "the value"
        raise InvalidAnswer(
            f"The answer to {wait.reason!r:.80} does not fit. {where}: {error.message:.200}"
        )
