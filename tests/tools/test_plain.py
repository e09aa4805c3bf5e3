"""Plain parameters need no pydantic, and behave just as they would with it."""

import inspect
import json
import subprocess
import sys
from typing import Annotated

from hypothesis import given
from hypothesis import strategies as st

from turnlog import ToolError, tool

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "7", "你"])
KINDS = st.sampled_from([str, int, float, bool, str | None, int | None, float | None, bool | None])
NAMES = st.sampled_from(["type", "default", "b", "a"])
PARAMETERS = st.dictionaries(NAMES, st.tuples(KINDS, st.just(inspect.Parameter.empty) | SCALARS))


def tool_with(parameters, annotate):
    def find(): ...

    find.__doc__ = "Find it.\n\nArgs:\n    a: The first."
    find.__signature__ = inspect.Signature(
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, annotation=annotate(kind), default=default
        )
        for name, (kind, default) in parameters.items()
    )
    return tool(find)


def schema_of(made):
    """With the parameters in their order, and as text, in which NaN equals itself."""
    schema = made.spec.parameters
    return list(schema["properties"]), json.dumps(schema, sort_keys=True)


def read(made, args):
    try:
        return repr(made.validate(args))
    except ToolError as error:
        return str(error)


@given(PARAMETERS, st.data())
def test_they_have_the_schema_and_the_checks_that_pydantic_gives(parameters, data):
    plain = tool_with(parameters, lambda kind: kind)
    checked = tool_with(parameters, lambda kind: Annotated[kind, 0])
    assert schema_of(plain) == schema_of(checked)
    fitting = {name: data.draw(st.from_type(kind)) for name, (kind, _) in parameters.items()}
    other = data.draw(st.dictionaries(NAMES, SCALARS))
    for args in {}, fitting, other, fitting | other:
        assert read(plain, args) == read(checked, args)


def test_a_turn_with_such_a_tool_does_not_load_pydantic():
    code = """
import sys
from turnlog import Agent
from turnlog.testing import ScriptedModel, call

def double(number: int, unit: str | None = None) -> int:
    return number * 2

agent = Agent(ScriptedModel(call("double", number=21), "Done"), tools=[double], store="memory://")
events = agent.sync.stream("Go")
print([e.output for e in events if e.type == "tool_result"], "pydantic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[42] False\n"
