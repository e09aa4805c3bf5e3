"""Arguments that a model has put in quotes, though their schema asks for something else."""

from typing import Any, Literal

import pytest
from pydantic import BaseModel

from tests.kit import agent_of, results_of
from turnlog import Approve, Tool, ToolError, tool
from turnlog.testing import call


class Line(BaseModel):
    sku: str
    tags: list[str] = []
    parts: list["Line"] = []


def read(kind, value):
    def function(given): ...

    function.__annotations__["given"] = kind
    return tool(function).validate({"given": value})["given"]


@pytest.mark.parametrize(
    ("kind", "given", "meant"),
    [
        (list[Line], '[{"sku": "M1"}]', [Line(sku="M1")]),
        (list[Line], ['{"sku": "M1"}'], [Line(sku="M1")]),
        (list[Line] | None, "null", None),
        (Line, {"sku": "[1]", "tags": '["[]"]'}, Line(sku="[1]", tags=["[]"])),
        (
            Line,
            '{"sku": "1", "parts": "[{\\"sku\\": \\"2\\"}]"}',
            Line(sku="1", parts=[{"sku": "2"}]),
        ),
        (dict[str, list[int]], {"a": "[1]"}, {"a": [1]}),
        (tuple[str, list[int]], '["[1]", "[1]"]', ("[1]", [1])),
        (set[str], '"[\\"a\\"]"', {"a"}),
        (Literal[1, 2], "2", 2),
    ],
)
def test_a_string_is_decoded_where_the_schema_allows_none(kind, given, meant):
    assert read(kind, given) == meant


@pytest.mark.parametrize("kind", [str, Any, list[str] | str, str | None, Literal["[1]", 1]])
def test_a_string_stays_one_where_it_may_be_one(kind):
    assert read(tuple[kind, list[int]], ["[1]", "[1]"]) == ("[1]", [1])


@pytest.mark.parametrize(
    ("given", "complaint"),
    [("[{'sku': 'M1'}]", "given: .* valid array"), ("[{}]", "given.0.sku: Field required")],
)
def test_what_is_still_wrong_is_named(given, complaint):
    with pytest.raises(ToolError, match=complaint):
        read(list[Line], given)


async def test_a_tool_runs_and_an_output_is_read_from_quoted_json():
    def order(lines: list[Line]) -> str:
        return lines[0].sku

    quoted = '[{"sku": "M1"}]'
    script = call("order", lines=quoted), call("final_result", result=quoted)
    async with agent_of(*script, tools=[order], output=list[Line]) as agent:
        assert (await agent.run("go", session="s")).value == [Line(sku="M1")]
        assert [each.output for each in await results_of(agent)] == ["M1", [{"sku": "M1"}]]


async def test_an_outside_executor_gets_the_decoded_arguments_of_an_approved_call():
    @tool(external=True, approval=True)
    def order(lines: list[Line]) -> str: ...

    async with agent_of(call("order", lines='[{"sku": "M1"}]'), tools=[order]) as agent:
        (approval,) = (await agent.run("go", session="s")).pending
        (wait,) = (await agent.run(Approve(approval.id), session="s")).pending
    assert (wait.kind, wait.args) == ("external", {"lines": [{"sku": "M1"}]})


@pytest.mark.parametrize(
    ("field", "meant"),
    [
        ({"type": ["array", "null"]}, [1]),
        ({"allOf": [{"$ref": "#/definitions/list"}, {"minItems": 1}]}, [1]),
        ({"oneOf": [{"type": "array"}, {"type": "string"}]}, "[1]"),
        ({"$ref": "#/properties/given"}, "[1]"),
        ({"$ref": "elsewhere.json"}, "[1]"),
        ({"anyOf": 5, "enum": "x", "items": "y"}, "[1]"),
    ],
)
def test_a_tool_with_a_schema_of_any_shape_gets_decoded_arguments(field, meant):
    schema = {"properties": {"given": field}, "definitions": {"list": {"type": "array"}}}
    made = Tool.from_schema(schema, lambda ctx, args: None, name="made")
    assert made.validate({"given": "[1]"}) == {"given": meant}


@pytest.mark.parametrize(
    ("kind", "given"), [(int, "true"), (float, "false"), (float, float("inf"))]
)
def test_a_flag_or_an_infinity_does_not_pass_for_a_number(kind, given):
    with pytest.raises(ToolError):
        read(kind, given)
