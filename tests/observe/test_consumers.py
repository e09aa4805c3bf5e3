"""A call that waits has no result anywhere, and afterwards has exactly its real one everywhere."""

import pytest

from tests.kit import Shop, agent_of
from tests.observe.sinks import Telemetry, receiving
from tests.server.agui.tabs import post, resolved, user
from tests.server.live import by_header, served
from turnlog import Suspend
from turnlog.observe import Webhook
from turnlog.server import create_app
from turnlog.testing import call


def ask_bank() -> str:
    raise Suspend("The bank has to confirm")


@pytest.mark.parametrize(
    ("asked", "payload", "real"),
    [
        (call("refund", cents=5), {"approved": True}, "refunded 5"),
        (call("pick_date"), "3 May", "3 May"),
        (call("ask_bank"), "confirmed", "confirmed"),
    ],
)
async def test_no_consumer_sees_a_result_until_there_is_one(asked, payload, real):
    async def seen():
        await agent.aclose()  # flushes the webhook
        events = (await client.of("boss").get("/api/sessions/s/events"))["events"]
        snapshots = (await post(client)).of("MESSAGES_SNAPSHOT")
        spans = [span.attributes for span in otel.spans("execute_tool")]
        return {
            "AG-UI": [event["content"] for event in run.of("TOOL_CALL_RESULT")],
            "snapshot": [m["content"] for m in snapshots[-1]["messages"] if m["role"] == "tool"],
            "session events": [e["output"] for e in events if e["type"] == "agent.tool_result"],
            "webhook": [event["output"] for event in receiver.of("tool_result")],
            "spans": [
                each.get("gen_ai.tool.call.result")
                for each in spans
                if {"gen_ai.tool.call.result", "turnlog.tool.status", "error.type"} & each.keys()
            ],
        }

    otel = Telemetry()
    async with receiving() as receiver:
        watchers = {
            "observers": [Webhook(receiver.url)],
            "middleware": [otel.middleware(content=True)],
        }
        agent = agent_of(asked, "Done", tools=[*Shop().tools, ask_bank], **watchers)
        async with served(create_app(agent, authenticate=by_header)) as client:
            run = await post(client, user("Go"))
            before = await seen()
            assert len(receiver.of("wait")) == len(otel.spans("execute_tool")) == 1
            run = await post(client, resume=[resolved(*run.outcome["interrupts"], payload)])
            after = await seen()
    assert before == {consumer: [] for consumer in before}
    assert after == {consumer: [real] for consumer in before}
