"""Tools: their schemas, their arguments, their outputs and their limits."""

import asyncio
import datetime
import enum
import functools
import sqlite3
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from tests.kit import S, agent_of, results_of, statuses
from turnlog import Context, InvalidInput, Media, OutcomeUnknown, Tool, ToolError, result_text, tool
from turnlog.testing import call


async def outcome(function, *raw, **args):
    each = tool(function, name="it")
    agent = agent_of(call("it", *raw, **args), "OK", tools=[each])
    await agent.run("Go", **S)
    [result] = await results_of(agent_of(store=agent.store))
    assert result == agent.model.requests[1].messages[-1].results[0]
    return result


class Size(enum.Enum):
    SMALL = "s"


class Item(BaseModel):
    size: Size
    by: datetime.date


def test_the_schema_comes_from_annotations_and_the_docstring():
    @tool
    def order(
        ctx: Context[int],
        title: str,
        count: Annotated[int, Field(ge=1)] = 1,
        mode: Literal["a", "b"] = "a",
    ):
        """Place an order.

        Args:
            title: What to call it.
        """
        return title * count

    assert (order.spec.name, order.spec.description) == ("order", "Place an order.")
    assert order.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["title"],
        "properties": {
            "title": {"type": "string", "description": "What to call it."},
            "count": {"type": "integer", "minimum": 1, "default": 1},
            "mode": {"type": "string", "enum": ["a", "b"], "default": "a"},
        },
    }
    assert order(None, "ab", 2) == "abab"


async def test_arguments_arrive_as_the_users_own_types():
    def buy(item: Item, ctx: Context | None = None, note: str = Field("none", max_length=9)):
        return [item.size is Size.SMALL, item.by.year, ctx.session, note]

    assert (await outcome(buy, item={"size": "s", "by": "2030-01-02"})).output == [
        True,
        2030,
        "s",
        "none",
    ]


async def test_partials_and_callable_objects_are_tools():
    def greet(secret: str, name: str):
        return f"{secret} {name}"

    class Greeter:
        async def __call__(self, name: str):
            return name

    bound = functools.partial(greet, secret="hi")
    assert (await outcome(bound, name="Mei")).output == "hi Mei"
    assert (await outcome(bound, name="Mei", secret="x")).status == "error"
    assert (await outcome(Greeter(), name="Mei")).output == "Mei"


@pytest.mark.parametrize(
    ("raw", "complaint"),
    [
        ('{"path": "a.txt", "body": "Dear', "incomplete"),
        ("[1]", "JSON object"),
        ('{"path": NaN}', "JSON object"),
        ('{"path":' + "[" * 200 + "]" * 200 + "}", "JSON object"),
        ("[" * 100_000, "JSON object"),
        ('{"path": 7}', "path: Input should be a valid string"),
        ('{"path": "a", "mode": "x"}', "mode: Extra inputs"),
        ("", "path: Field required"),
    ],
    ids=lambda value: value[:20],
)
async def test_bad_arguments_never_run(raw, complaint):
    def write(path: str):
        raise SystemError

    result = await outcome(write, raw)
    assert result.status == "error" and complaint in result.output


@pytest.mark.parametrize("raw", ["", " ", "null"])
async def test_empty_arguments_are_no_arguments(raw):
    assert (await outcome(lambda: "noon", raw)).output == "noon"


async def test_an_unknown_tool_is_an_error_that_lists_the_real_ones(shop):
    agent = agent_of(call("teleport"), "OK", tools=[shop.lookup])
    await agent.run("Go", **S)
    assert (await results_of(agent))[0].output == "There is no tool 'teleport'. Use: lookup"


@pytest.mark.parametrize("error", [RuntimeError, TimeoutError, SystemExit, StopIteration])
async def test_an_exception_shows_the_model_only_its_type(error, caplog):
    def leak():
        raise error("password=hunter2")

    result = await outcome(leak)
    assert result.status == "error" and "hunter2" not in result_text(result)
    assert "hunter2" in caplog.text


@pytest.mark.parametrize("error", [OutcomeUnknown, asyncio.CancelledError])
async def test_a_tool_that_loses_touch_with_its_work_is_unknown(error):
    async def remote():
        raise error

    assert (await outcome(remote)).status == "unknown"


IMAGE = Media("image/png", b"\x89PNG")


@pytest.mark.parametrize(
    ("value", "output", "media"),
    [
        (Item(size="s", by="2030-01-02"), {"size": "s", "by": "2030-01-02"}, ()),
        ({1: (2, float("nan"))}, {"1": [2, None]}, ()),
        ({"text": "\0\ud83d😀"}, {"text": "\0\ufffd😀"}, ()),
        ({"\ud83d": 1}, {"\ufffd": 1}, ()),
        (b"\xff", "_w==", ()),
        (2**80, 2**80, ()),
        (["A chart", IMAGE], "A chart", (IMAGE,)),
    ],
)
async def test_outputs_are_stored_as_they_will_read_back(value, output, media):
    result = await outcome(lambda: value)
    assert (result.status, result.output, result.media) == ("ok", output, media)


async def test_a_databases_rows_are_stored_with_their_values():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    rows = db.execute("SELECT 'A1' AS number, 5 AS cents").fetchall()
    db.close()
    assert (await outcome(lambda: rows)).output == [{"number": "A1", "cents": 5}]


async def test_a_bare_object_is_stored_as_its_type_and_reported(caplog):
    assert (await outcome(lambda: [1, object()])).output == [1, "<object object>"]
    assert "no form as JSON" in caplog.text


async def test_a_missing_await_is_not_stored_as_a_success():
    async def charge():
        raise ToolError("Declined.")

    async def pay():
        return charge()

    result = await outcome(pay)
    assert (result.status, result.output) == ("error", "Declined.")


@pytest.mark.parametrize(
    ("error", "told"),
    [(ToolError("Declined."), "Declined."), (OSError("key=1"), "The tool failed with OSError.")],
)
async def test_an_error_that_is_returned_counts_as_raised(error, told):
    result = await outcome(lambda: error)
    assert (result.status, result.output) == ("error", told)


@pytest.mark.parametrize("kind", ["circular", "huge", "untyped media"])
async def test_an_output_that_cannot_be_stored_still_counts_as_having_run(kind):
    value = ["x" * 2**26] if kind == "huge" else []
    value.append(value if kind == "circular" else 0)
    result = await outcome(lambda: Media(None, b"x") if kind == "untyped media" else value)
    assert (result.status, result.withheld) == ("ok", True)


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_call_that_times_out_is_unknown(is_async):
    release = threading.Event()

    async def wait_async():
        await asyncio.Event().wait()

    result = await outcome(tool(wait_async if is_async else lambda: release.wait(), timeout=0.05))
    release.set()
    assert (result.status, result.output) == ("unknown", None)
    assert "timed out" in result_text(result)


async def test_calls_run_at_once_even_if_many_block():
    barrier = threading.Barrier(50, timeout=60)
    agent = agent_of([call("meet")] * 50, "OK", tools=[tool(lambda: barrier.wait(), name="meet")])
    await agent.run("Go", **S)
    assert await statuses(agent) == [("meet", "ok")] * 50


async def test_a_tool_can_run_alone():
    seen = []

    async def work(n: int):
        seen.append(n)
        await asyncio.sleep(0)
        seen.append(-n)

    calls = [call("alone" if n == 3 else "work", n=n) for n in (1, 2, 3, 4)]
    await agent_of(calls, "OK", tools=[work, tool(work, name="alone", alone=True)]).run("Go")
    assert seen == [1, 2, -1, -2, 3, -3, 4, -4]


async def test_a_tool_from_a_schema_is_external_unless_it_has_a_function():
    tools = [
        Tool.from_schema({"type": "object"}, name="outside"),
        Tool.from_schema({"type": "object"}, lambda ctx, args: args, name="echo"),
    ]
    agent = agent_of([call("outside"), call("echo", a=1)])
    assert (await agent.run("Go", tools=tools, **S)).pending[0].kind == "external"
    assert (await results_of(agent))[0].output == {"a": 1}


def takes_a_thread(thread: threading.Thread): ...


def takes_anything(**options): ...


def yields():
    yield


@pytest.mark.parametrize(
    ("tools", "complaint"),
    [
        (lambda: [takes_a_thread], "takes_a_thread"),
        (lambda: [takes_anything], "'options'"),
        (lambda: [yields], "generator"),
        (lambda: [takes_anything, takes_anything], "Two tools"),
        (lambda: [tool(lambda: 0, stream="x")], "not terminal"),
        (lambda: [tool(lambda: 0, stream="x", terminal=True)], "no argument 'x'"),
        (lambda: ["lookup"], "A tool must be a function"),
    ],
)
async def test_a_tool_that_cannot_work_is_refused_by_name(tools, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        await agent_of(tools=tools()).run("Go")
