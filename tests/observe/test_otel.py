"""Spans and metrics, as the SDK exports them."""

import datetime
import json

import pytest
from opentelemetry.trace import SpanKind, StatusCode

from tests.kit import S, Shop, agent_of
from tests.models.mock import Call, MockProvider, Raw
from tests.observe.sinks import Telemetry
from turnlog import Agent, Deny, Middleware, ModelError, Provide, Reply, Text, Usage
from turnlog.testing import call


@pytest.fixture
def otel():
    return Telemetry()


def settled(otel):
    spans = [span.attributes for span in otel.spans("execute_tool")]
    return [(a["gen_ai.tool.name"], a.get("turnlog.tool.status")) for a in spans]


@pytest.mark.parametrize("child_has_its_own", [False, True])
async def test_spans_nest_under_the_caller_through_tools_and_sub_agents(otel, child_has_its_own):
    def query() -> str:
        with otel.tracer.start_as_current_span("SELECT"):
            return "rows"

    own = [otel.middleware()] if child_has_its_own else []
    child = agent_of(call("query"), "Found", name="clerk", tools=[query], middleware=own)
    agent = agent_of(
        call("clerk", task="Go"), "Done", tools=[child], middleware=[otel.middleware()]
    )
    with otel.tracer.start_as_current_span("request"):
        await agent.run("Hi", **S)
    clerk = ["invoke_agent clerk", ["chat model", "execute_tool query", ["SELECT"], "chat model"]]
    turn = ["chat model", "execute_tool clerk", clerk, "chat model"]
    assert otel.tree() == ["request", ["invoke_agent agent", turn]]


async def test_each_attempt_has_a_span_and_is_measured(otel):
    reply = Reply((Text("Hi"),), Usage(30, 5, cached_tokens=20, cache_write_tokens=4))
    await agent_of(ModelError("slow down", "rate"), reply, middleware=[otel.middleware()]).run(
        "Hi", **S
    )
    failed, good = otel.spans("chat")
    assert (failed.status.status_code, failed.attributes["error.type"]) == (
        StatusCode.ERROR,
        "rate",
    )
    assert good.kind == SpanKind.CLIENT
    assert (
        dict(good.attributes).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "scripted",
            "gen_ai.conversation.id": "s",
            "gen_ai.usage.input_tokens": 30,
            "gen_ai.usage.cache_read.input_tokens": 20,
            "gen_ai.usage.cache_write.input_tokens": 4,
        }.items()
    )
    tokens = otel.points("gen_ai.client.token.usage")
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in tokens} == {"input": 30, "output": 5}
    times = [p.attributes for p in otel.points("gen_ai.client.operation.duration")]
    assert {(a["gen_ai.operation.name"], a.get("error.type")) for a in times} == {
        ("chat", "rate"),
        ("chat", None),
    }
    assert [p.attributes["turnlog.reason"] for p in otel.points("turnlog.runs")] == ["completed"]


async def test_a_request_names_its_server_and_response_and_each_duration_has_its_metric(otel):
    def dated(reply):
        named = b'"chatcmpl-1", "model": "dated"'
        return lambda request: Raw(
            [f.replace(b'"chatcmpl-1"', named) for f in request.frames(reply)]
        )

    with MockProvider(dated(Call("lookup", {})), dated("Done.")) as provider:
        model = provider.model("chat")
        async with Agent(model, tools=Shop().tools, middleware=[otel.middleware()]) as agent:
            await agent.run("Hi")
    span = otel.spans("chat")[0]
    said = span.attributes
    assert (said["server.address"], said["server.port"]) == model.address
    assert (said["gen_ai.response.id"], said["gen_ai.response.model"]) == ("chatcmpl-1", "dated")
    assert 0 < said["gen_ai.response.time_to_first_chunk"] < (span.end_time - span.start_time) / 1e9
    for name in "operation.duration", "operation.time_to_first_chunk":
        [point] = otel.points(f"gen_ai.client.{name}")
        assert point.count == 2
        assert point.attributes.keys() >= {"gen_ai.response.model", "server.address"}
    [run] = otel.points("gen_ai.invoke_agent.duration")
    [called] = otel.points("gen_ai.execute_tool.duration")
    assert (run.count, run.attributes["gen_ai.agent.name"]) == (1, "agent")
    assert (called.count, called.attributes["gen_ai.tool.name"]) == (1, "lookup")


async def test_a_run_that_stores_nothing_has_its_span(otel):
    class Block(Middleware):
        async def on_agent(self, ctx, inputs, next):
            ctx.stop("no")

    result = await agent_of(middleware=[otel.middleware(), Block()]).run("Hi")
    assert (result.reason, otel.tree()) == ("stopped", ["invoke_agent agent"])


async def test_no_content_is_exported_by_default(otel, monkeypatch):
    monkeypatch.delenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", raising=False)
    script = [call("lookup", order="hunter2"), call("boom")], ModelError("hunter2", "auth")
    options = {"instructions": "hunter2", "tools": Shop().tools, "middleware": [otel.middleware()]}
    with pytest.raises(ModelError):
        await agent_of(*script, **options).run("hunter2", **S)
    assert settled(otel) == [("lookup", "ok"), ("boom", "error")]
    assert otel.spans("invoke_agent")[0].attributes["error.type"] == "auth"
    assert not [span.name for span in otel.spans() if "hunter2" in span.to_json()]


async def test_content_on_request_has_the_result_that_was_stored(otel, monkeypatch):
    class Redact(Middleware):
        async def on_acting(self, ctx, call, next):
            return (await next(call)).replace(output="[redacted]")

    def card(day: datetime.date) -> str:
        return "hunter2"

    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    middleware = [Redact(), otel.middleware()]
    await agent_of(call("card", day="2030-01-02"), "Done", tools=[card], middleware=middleware).run(
        "Hi"
    )
    [tool] = otel.spans("execute_tool")
    assert tool.attributes["gen_ai.tool.call.arguments"] == '{"day":"2030-01-02"}'
    assert tool.attributes["gen_ai.tool.call.result"] == "[redacted]"
    last = otel.spans("chat")[-1].attributes
    roles = [message["role"] for message in json.loads(last["gen_ai.input.messages"])]
    assert roles == ["user", "assistant", "tool"]
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Done"


async def test_a_call_that_an_answer_settles_has_its_result_once(otel):
    calls = [call("lookup"), call("refund", cents=1), call("pick_date")]
    agent = agent_of(calls, "Done", tools=Shop().tools, middleware=[otel.middleware()])
    refund, date = (await agent.run("Hi", **S)).pending
    for _ in range(2):
        await agent.run(Deny(refund.id), Provide(date.id, "May"), **S)
    waits = [("refund", None), ("pick_date", None)]
    assert settled(otel) == [("lookup", "ok"), *waits, ("refund", "denied"), ("pick_date", "ok")]
    assert {span.status.status_code for span in otel.spans()} == {StatusCode.UNSET}


async def test_a_call_that_is_cut_off_is_unknown(otel):
    shop = Shop()
    agent = agent_of(call("slow"), tools=shop.tools, middleware=[otel.middleware()])
    turn = await agent.start("Hi", **S)
    await shop.gate.reached.wait()
    await agent.cancel("s")
    await turn.result()
    assert settled(otel) == [("slow", "unknown")]
    assert otel.spans("invoke_agent")[0].attributes["turnlog.reason"] == "cancelled"
