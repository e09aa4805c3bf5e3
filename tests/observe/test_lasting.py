"""What the webhook and the tracer tell of work that outlasts its turn."""

from tests.kit import S, agent_of
from tests.observe.sinks import Telemetry, receiving
from turnlog import Approve, tool
from turnlog.observe import Webhook
from turnlog.testing import call


async def test_the_webhook_tells_of_a_background_call_its_wait_and_its_reminder(shop):
    later = tool(shop.lookup, background=True, approval=True, remind_after=1e-6)
    async with receiving() as receiver:
        options = {"tools": [later], "observers": [Webhook(receiver.url)]}
        async with agent_of(call("lookup"), "Asked", "Done", **options) as agent:
            await agent.run("Go", **S)
            await agent.recover()
            [wait] = await agent.pending("s")
            await agent.run(Approve(wait.id), **S)
    told = [event for event in receiver.events if "call_id" in event]
    kinds = ["tool_call", "deferred", "wait", "reminder", "tool_result"]
    assert [event["type"] for event in told] == kinds
    assert all(event["background"] and event["wait_id"] == wait.id for event in told[2:4])


async def test_a_background_calls_span_lasts_as_long_as_its_body(shop):
    otel, tools = Telemetry(), [tool(shop.slow, background=True)]
    options = {"tools": tools, "middleware": [otel.middleware()]}
    async with agent_of(call("slow"), "Begun", "Done", **options) as agent:
        await agent.run("Go", **S)
        [run], ended = otel.spans("invoke_agent"), otel.spans("execute_tool")
        shop.gate.opened.set()
    assert ([event.name for event in run.events], ended) == (["turnlog.deferred"], [])
    [span] = otel.spans("execute_tool")
    assert span.attributes["turnlog.tool.status"] == "ok"
