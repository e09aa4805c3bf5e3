"""Session events, as pages and as a stream that resumes."""

import asyncio
import socket

from tests.kit import Gate, agent_of
from tests.server.dictated import Dictated
from tests.server.live import by_header, served
from turnlog import Approve, Model, ModelError, Reply, Text, Thinking
from turnlog.server import Limits, create_app
from turnlog.testing import call

S = "/api/sessions/s"
SPAN = ["span.model_request_start", "span.model_request_end"]


async def all_events(client, query=""):
    return (await client.get(f"{S}/events?limit=1000{query}"))["events"]


async def test_a_waiting_call_has_no_result_until_it_has_its_real_one(shop):
    agent = agent_of(call("refund", cents=5), call("respond", content="Done"), tools=shop.tools)
    [wait] = (await agent.run("go", session="s")).pending
    async with served(create_app(agent)) as client, client.follow(f"{S}/stream") as frames:
        before = await frames.until("session.status_idle")
        await agent.run(Approve(wait.id), session="s")
        after = await frames.until("session.status_idle")
        assert before + after == await all_events(client)
    assert [event["type"] for event in before] == [
        "session.status_running", "user.message", *SPAN, "agent.tool_use",
        "session.requires_action", "session.status_idle",
    ]  # fmt: skip
    assert [event["type"] for event in after] == [
        "session.status_running", "user.tool_confirmation", "agent.tool_result", *SPAN,
        "agent.tool_use", "agent.tool_result", "agent.message", "session.status_idle",
    ]  # fmt: skip
    assert (after[2]["tool_use_id"], after[2]["output"]) == (wait.id, "refunded 5")
    assert after[-2]["text"] == "Done"


async def test_pages_and_streams_resume_from_every_event(shop):
    first = [Thinking("hm"), "Well.", call("lookup"), call("lookup", order="B")]
    await (agent := agent_of(first, "done", tools=shop.tools)).run("go", session="s", user="mei")
    async with served(create_app(agent, authenticate=by_header)) as client:
        mei = client.of("mei")
        events = await all_events(mei)
        for n, event in enumerate(events[:-1], 1):
            page = await mei.get(f"{S}/events?after={event['event_id']}&limit=2")
            assert page == {"events": events[n : n + 2], "more": n + 2 < len(events)}
            last = {"last-event-id": str(event["event_id"])}
            async with mei.follow(f"{S}/stream?after=0", headers=last) as frames:
                assert await frames.until("session.status_idle") == events[n:]
                assert frames.last_id == str(events[-1]["event_id"])
        assert await all_events(mei, f"&after={(await mei.get(S))['head']}") == []
        for wrong in ("x", "-1", "9" * 15, "9" * 5000):
            await mei.get(f"{S}/stream", 400, headers={"last-event-id": wrong})


async def test_a_follower_who_comes_late_gets_the_text_so_far_and_then_the_rest():
    agent = agent_of()
    with agent.override(model=(model := Dictated())):
        async with served(create_app(agent, authenticate=by_header)) as client:
            mei, path = client.of("mei"), f"{S}/stream?deltas=true"
            await mei.post(f"{S}/messages", {"text": "go"})
            async with mei.follow(path) as early, mei.follow(f"{S}/stream") as plain:
                model.say(Thinking("secret"), "One ")
                seen = await early.until("agent.delta")
                assert [event.get("text") for event in seen] == [None, "go", "One "]
                model.say("two ")
                assert (await early.next())["text"] == "two "
                async with mei.follow(path) as late:
                    assert (await late.until("agent.delta"))[-1]["text"] == "One two "
                    model.say(None)
                    whole = (await late.until("agent.message"))[-1]
                assert whole["message_id"] == seen[-1]["message_id"]
                assert await plain.until("session.status_idle") == await all_events(mei)


async def test_text_of_a_request_that_fails_is_retracted():
    agent = agent_of()
    with agent.override(model=(model := Dictated())):
        async with served(create_app(agent)) as client:
            await client.post(f"{S}/messages", {"text": "go"})
            async with client.follow(f"{S}/stream?deltas=true") as frames:
                model.say("Refunded")
                id = (await frames.until("agent.delta"))[-1]["message_id"]
                model.say(ModelError("gone", "auth"))
                assert await frames.next() == {"type": "agent.retracted", "message_id": id}
                assert (await frames.next())["result"]["reason"] == "failed"


async def test_a_sub_agents_log_is_read_by_the_id_of_its_call(shop):
    child = agent_of(call("lookup"), "found", name="child", tools=shop.tools)
    await (agent := agent_of(call("child", task="find"), "ok", tools=[child])).run(
        "go", session="s"
    )
    async with served(create_app(agent)) as client:
        [id] = (e["id"] for e in await all_events(client) if e["type"] == "agent.tool_use")
        inner = await all_events(client, f"&child={id}")
        async with client.follow(f"{S}/stream?child={id}") as frames:
            assert await frames.until("session.status_idle") == inner
        await client.get(f"{S}/stream?child=call_0", 404)
        await client.get(f"{S}/events?child=inbox", 400)
    assert [event["text"] for event in inner if "text" in event] == ["find", "found"]


async def test_a_quiet_stream_is_kept_alive_and_ends_when_its_session_is_deleted():
    await (agent := agent_of("hi")).run("go", session="s")
    app = create_app(agent, limits=Limits(keep_alive_seconds=0.05))
    async with served(app) as client, client.follow(f"{S}/stream") as frames:
        await frames.response.content.readuntil(b": keep-alive\n\n")
        await agent.delete("s")
        assert (await frames.next())["error"]["code"] == "unknown_session"
        assert await frames.next() is None


async def test_followers_who_leave_leave_no_task_behind():
    await (agent := agent_of("hi")).run("go", session="s")
    async with served(create_app(agent)) as client:
        before = asyncio.all_tasks()
        async with client.follow(f"{S}/stream?deltas=true") as frames:
            await frames.until("session.status_idle")
            serving = asyncio.all_tasks() - before
        assert serving
        await asyncio.wait(serving)
        assert asyncio.all_tasks() <= before


async def test_a_reader_that_stalls_is_dropped_and_holds_neither_the_turn_nor_its_place():
    agent, gate = agent_of(), Gate()

    class Flood(Model):
        id = "flood"

        async def generate(self, request, deltas):
            for _ in range(200):
                deltas.text("x" * 100_000)
                await asyncio.sleep(0)
            gate.reached.set()
            return Reply((Text("done"),))

    limits = Limits(runs=1, keep_alive_seconds=0.05, stall_seconds=0.1)
    body = b'{"threadId":"s","runId":"r","messages":[{"id":"m","role":"user","content":"go"}]}'
    head = b"POST /agui HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
    with agent.override(model=Flood()):
        async with served(create_app(agent, limits=limits)) as client:
            before = asyncio.all_tasks()
            with socket.create_connection(("127.0.0.1", int(client.url.split(":")[2]))) as reader:
                reader.sendall(head + body)
                await gate.reached.wait()
                await asyncio.wait(asyncio.all_tasks() - before)
                assert (await client.post(f"{S}/continue"))["result"]["text"] == "done"


async def test_a_stream_does_not_go_on_from_the_page_of_a_session_that_was_begun_anew():
    await (agent := agent_of("Old", "New")).run("Before", session="s")
    async with served(create_app(agent)) as client:
        page = await client.get(f"{S}/conversation")
        await agent.delete("s")
        await agent.run("After", session="s")
        refusal = await client.get(f"{S}/stream?after={page['head']}&log_id={page['log_id']}", 404)
    assert refusal["error"]["code"] == "unknown_session"
