"""One careless user meets a limit, and nobody else notices."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack

import pytest

from tests.kit import agent_of
from tests.server.agui.tabs import post, user
from tests.server.live import agui_input, by_header, served
from turnlog import StoreError
from turnlog.server import Limits, Policy, create_app

S = "/api/sessions/s"
MIB = 2**20


def serving(agent, policy=None, **limits):
    app = create_app(agent, authenticate=by_header, policy=policy, limits=Limits(**limits))
    return served(app)


def code(body):
    return body["error"]["code"]


@pytest.mark.parametrize("value", ["[]", '""', "0", '{"a":"\\\\"}', '"\\""'])
async def test_a_body_of_too_many_values_is_refused(value):
    async with serving(agent_of(), body_values=100) as client:
        body = '{"text": "hi", "media": [%s]}' % ",".join([value] * 101)  # noqa: UP031
        for path in (f"{S}/messages", "/agui"):
            assert code(await client.of("mei").call("POST", path, 413, data=body)) == "too_large"


async def test_commas_brackets_and_quotes_within_text_are_not_values():
    table = '"a",[1],{2}\\\n' * 1000 + "\\"
    async with serving(agent := agent_of("ok"), body_values=100) as client:
        await client.of("mei").post(f"{S}/messages", {"text": table, "wait": True})
    assert (await agent.history("s", user="mei"))[0].text == table


async def test_one_request_cannot_store_any_number_of_messages():
    async with serving(agent := agent_of(), inputs=3) as client:
        assert (await post(client, *map(user, "abcd"), name="mei")).error == "too_large"
    assert await agent.sessions() == []


async def test_requests_past_the_rate_are_told_when_to_come_back():
    async with serving(agent_of(), requests_per_second=0.001) as client:
        await client.of("mei").get("/api/me")
        async with client.of("mei").request("GET", "/api/me") as response:
            assert response.status == 429 and 900 < int(response.headers["retry-after"]) <= 1000
        for name in ("omar", "boss", "boss"):
            await client.of(name).get("/api/me")


async def test_a_user_has_only_so_many_streams_and_gets_each_back():
    await (agent := agent_of("hi")).run("go", session="s", user="mei")
    async with serving(agent, streams_per_user=2) as client, AsyncExitStack() as stack:
        mei = client.of("mei")
        for _ in range(2):
            frames = await stack.enter_async_context(mei.follow(f"{S}/stream"))
        assert code(await mei.get(f"{S}/stream", 429)) == "too_many_streams"
        assert code(await mei.post("/agui", agui_input("more"), 429)) == "too_many_streams"
        await stack.enter_async_context(client.of("boss").follow(f"{S}/stream?user=mei"))
        await agent.delete("s", user="mei")
        await frames.response.read()
        assert (await post(client, name="mei")).outcome == {"type": "success"}


async def test_messages_and_forks_count_towards_what_a_user_may_store():
    agent, text = agent_of(then="ok"), "x" * 4000
    async with serving(agent, Policy(fork=True), stored_bytes_per_hour=10_000) as client:
        mei = client.of("mei")
        await mei.post(f"{S}/messages", {"text": text * 3}, 413)
        await mei.post(f"{S}/messages", {"text": text, "wait": True})
        await mei.post(f"{S}/fork")
        assert code(await mei.post(f"{S}/fork", None, 429)) == "storage_limit"
        assert code(await mei.post(f"{S}/messages", {"text": text}, 429)) == "storage_limit"
        assert (await post(client, user(text), name="mei")).error == "storage_limit"
        await client.of("omar").post(f"{S}/messages", {"text": text, "wait": True})
    assert len(await agent.sessions(user="mei")) == 2


async def unread(client, method, path, body=None):
    """Sends a request of mei's, and gives its socket once the response has begun."""
    loop, data = asyncio.get_running_loop(), json.dumps(body).encode() if body else b""
    head = f"{method} {path} HTTP/1.1\r\nhost: h\r\nx-user: mei\r\ncontent-length: {len(data)}"
    reader = socket.socket()
    reader.setblocking(False)
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    await loop.sock_connect(reader, ("127.0.0.1", int(client.url.split(":")[2])))
    await loop.sock_sendall(reader, head.encode() + b"\r\n\r\n" + data)
    await loop.sock_recv(reader, 12)
    return reader


READS = [
    ("GET", f"{S}/stream"),
    ("GET", f"{S}/messages"),
    ("POST", "/agui", {"threadId": "s", "runId": "r", "messages": []}),
]


@pytest.mark.parametrize("read", READS, ids=["stream", "messages", "snapshot"])
async def test_a_client_that_reads_nothing_is_hung_up_on(read):
    await (agent := agent_of()).append("x" * 20 * MIB, session="s", user="mei")
    async with serving(agent, stall_seconds=0.1) as client:
        before = asyncio.all_tasks()
        with await unread(client, *read) as reader:
            while serving_it := asyncio.all_tasks() - before:
                await asyncio.wait(serving_it)
            size = 0
            while data := await asyncio.get_running_loop().sock_recv(reader, MIB):
                size += len(data)
    assert size < 10 * MIB  # what the kernel had taken, and none of the server's own buffer


async def test_unread_responses_hold_no_more_than_their_users_share():
    await (agent := agent_of()).append("x" * 20 * MIB, session="s", user="mei")
    async with serving(agent, buffered_bytes_per_user=MIB) as client:
        mei = client.of("mei")
        assert len((await mei.get(f"{S}/messages"))["messages"]) == 1  # alone, any size passes
        with await unread(client, "GET", f"{S}/messages"):
            assert code(await mei.get(f"{S}/messages", 429)) == "too_much_buffered"
            async with mei.follow(f"{S}/stream") as frames:
                assert code(await frames.next()) == "too_much_buffered"
            await mei.post(f"{S}/messages", {"text": "x" * 100_000}, 429)
            await mei.get(S)


async def test_readiness_follows_the_store_and_liveness_does_not():
    async def away(*args):
        raise StoreError("password=hunter2")

    async with served(create_app(agent := agent_of(), token="t", recover_every=None)) as client:
        assert await client.get("/readyz") == {"status": "ok"}
        agent.store.read = away
        failure = await client.get("/readyz", 503)
        assert code(failure) == "store_unavailable" and "hunter2" not in str(failure)
        assert await client.get("/healthz") == {"status": "ok"}
        del agent.store.read
        await client.get("/readyz")
