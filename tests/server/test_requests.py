"""Only an operator reads what the model saw."""

from tests.kit import agent_of
from tests.server.live import by_header, served
from turnlog import ModelError
from turnlog.server import create_app

PATH = "/api/sessions/s/requests"


async def test_an_operator_reads_a_turns_requests_and_their_failed_attempts(shop):
    script = ModelError("busy", status=503), "one", "two"
    agent = agent_of(*script, instructions="House rules", tools=shop.tools)
    for text in "first", "second":
        await agent.run(text, session="s", user="mei")
    async with served(create_app(agent, authenticate=by_header)) as client:
        await client.of("mei").get(PATH, 403)
        (latest,) = (await client.of("boss").get(f"{PATH}?user=mei"))["requests"]
        (first,) = (await client.of("boss").get(f"{PATH}?user=mei&turn=1"))["requests"]
    assert (latest["turn"], latest["system"], len(latest["messages"])) == (2, "House rules", 3)
    assert [tool["name"] for tool in latest["tools"]] == list(agent.tools)
    (failed,) = first["failed_attempts"]
    assert failed["status"] == 503 and failed["ended_at"] <= first["started_at"]
