"""Aistio, against a stand-in that reads and writes protobuf by field number, with no schema."""

import asyncio
import json
import os
import subprocess
import sys
from collections import defaultdict

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HTTPServer
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.kit import Gate, Shop, agent_of
from tests.server.live import served
from turnlog import Approve, InvalidInput, Message, tool
from turnlog.server import Aistio, create_app
from turnlog.testing import call

TOKEN = {"X-Builder-Internal-Token": "secret"}
AT = {"session": "s/1~", "user": "梅"}
ID = "~E6~A2~85:s~2F1~7E"
SESSION, SEQ, TYPE, CONTENT, TOOL, INPUT, OUTPUT, TOKENS_IN, META = 1, 2, 3, 6, 7, 8, 9, 10, 13


def fields(data):
    found = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(data)):
        found[field.field_number].append(field.data)
    return found


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def packed(*pairs):
    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for number, value in pairs
    )


class ControlPlane:
    """Keeps each event once, by its session and number, as the real one does."""

    def __init__(self):
        self.known, self.posts, self.events, self.beats = set(), [], {}, 0
        self.faults, self.acks, self.changed = [], True, asyncio.Condition()
        self.context = None

    async def until(self, test):
        async with self.changed:
            await self.changed.wait_for(test)

    async def _notify(self):
        async with self.changed:
            self.changed.notify_all()

    @property
    def story(self):
        """Its events, which must be numbered without a gap."""
        assert [seq for _, seq in self.events] == list(range(1, len(self.events) + 1))
        texts = (
            [e.get(n, b"").decode() for n in (TYPE, TOOL, CONTENT, OUTPUT)]
            for e in self.events.values()
        )
        return [" ".join(filter(None, words)) for words in texts]  # fmt: skip

    async def post(self, request):
        assert request.headers["X-Builder-Internal-Token"] == "secret"
        self.posts.append(body := await request.json())
        self.known |= {body["instanceId"]} if body else set()
        status = 200 if body or request.match_info["id"] in self.known else 404
        await self._notify()
        return web.Response(status=status)

    async def connect(self, upstream, context):
        assert dict(context.invocation_metadata())["x-builder-internal-token"] == "secret"
        self.context = context
        async for data in upstream:
            message = fields(data)
            assert fields(message[1][0])[1] == [b"desk"]
            if 10 in message:
                await context.write(packed((10, packed((1, 1)))))
            elif 14 in message:
                self.beats += 1
            elif (fault := self.faults.pop(0) if self.faults else None) == "hang_up":
                return
            else:
                await self._store(fields(message[15][0]), fault, context)
            await self._notify()

    async def _store(self, report, fault, context):
        if isinstance(fault, Gate):
            await fault.hold()
        events = [{n: values[0] for n, values in fields(each).items()} for each in report[1]]
        stored = events[: len(events) // 2] if fault == "half" else events
        for event in stored:
            assert self.events.setdefault((event[SESSION], event[SEQ]), event) == event
        lasts = {event[SESSION]: event[SEQ] for event in stored}
        cursors = [(2, packed((1, session), (2, seq))) for session, seq in lasts.items()]
        if self.acks:
            await context.write(packed((16, packed((1, report[2][0]), *cursors))))


@pytest.fixture
async def plane():
    plane, app, servers = ControlPlane(), web.Application(), []
    app.router.add_post("/api/v1/dataplanes/register", plane.post)
    app.router.add_post("/api/v1/dataplanes/{id}/heartbeat", plane.post)
    methods = {"Connect": grpc.stream_stream_rpc_method_handler(plane.connect)}
    service = "agentscope.protocol.v1.AgentDataPlaneService"

    async def listen(credentials=None):
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, methods)])
        if credentials:
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        servers.append(server)
        return f"127.0.0.1:{port}"

    target = await listen()
    async with HTTPServer(app) as http:

        def join(agent, **options):
            options = {"grpc": target, "heartbeat_seconds": 0.02, "acks": plane.acks} | options
            aistio = Aistio(plane.url, token="secret", base_url="http://me", **options)
            return served(create_app(agent, token="other", aistio=aistio, recover_every=None))

        plane.join, plane.listen, plane.url = join, listen, str(http.make_url(""))
        yield plane
    for server in servers:
        await server.stop(None)


async def test_it_registers_sends_heartbeats_and_registers_again_when_forgotten(plane):
    async with plane.join(agent_of(name="desk"), instance="pod-1"):
        await plane.until(lambda: len(plane.posts) > 2 and plane.beats)
        [first] = filter(None, plane.posts)
        plane.known.clear()
        await plane.until(lambda: plane.known)
    assert (first["agentName"], first["instanceId"], first["baseUrl"]) == (
        "desk",
        "pod-1",
        "http://me",
    )


@pytest.mark.parametrize("faults", [[], ["hang_up", "half"], "no acks"])
async def test_a_call_that_waits_has_no_result_and_a_restart_loses_nothing(plane, tmp_path, faults):
    plane.acks = faults != "no acks"
    plane.faults = list(faults) * plane.acks

    def desk(*script):
        return agent_of(
            *script, name="desk", tools=Shop().tools, store=f"sqlite:///{tmp_path}/s.db"
        )

    async with plane.join(agent := desk([call("lookup"), call("refund", cents=5)])):
        [wait] = (await agent.run("Refund me", **AT)).pending
        await plane.until(lambda: len(plane.events) == 5)
    before = [
        "session_start", "message Refund me", "tool_call lookup", "tool_call refund",
        "tool_result lookup A1 shipped",
    ]  # fmt: skip
    assert plane.story == before
    await (agent := desk("Done.")).run(Approve(wait.id), **AT)  # while no server runs
    async with plane.join(agent):
        await plane.until(lambda: len(plane.events) >= 7)
    assert plane.story == [*before, "tool_result refund refunded 5", "message Done."]
    asked, settled = (list(plane.events.values())[seq - 1] for seq in (4, 6))
    assert json.loads(asked[INPUT]) == {"cents": 5}
    assert json.loads(settled[META]) == {"toolCallId": wait.call_id, "status": "ok"}
    spent = (await agent.usage(**AT)).input_tokens
    assert sum(event.get(TOKENS_IN, 0) for event in plane.events.values()) == spent
    await agent.aclose()


async def test_a_background_call_has_one_result_and_a_huge_one_is_cut(plane):
    @tool(background=True)
    async def export() -> str:
        await shop.gate.hold()
        return "done"

    shop, huge = Shop(), "字" * 2_000_000
    agent = agent_of(call("export"), "Started.", huge, name="desk", tools=[export])
    async with plane.join(agent):
        await agent.run("Export", **AT)
        await plane.until(lambda: len(plane.events) == 4)
        assert plane.story[2:] == ["tool_call export", "message Started."]
        shop.gate.opened.set()
        await plane.until(lambda: "字" in plane.story[-1])
    assert [line for line in plane.story if "tool_result" in line] == ["tool_result export done"]
    assert json.loads(list(plane.events.values())[-1][META])["truncated"]


async def test_the_contract_shows_sessions_only_to_the_token(plane):
    shop, path = Shop(), f"/agentscope/sessions/{ID}"
    agent = agent_of(["Checking.", call("refund", cents=5)], name="desk", tools=shop.tools)
    async with plane.join(agent, grpc=None) as client:
        await agent.run("Refund me", **AT)
        assert (await client.get("/agentscope/info"))["contractLevel"] == 2
        await client.get("/agentscope/health")
        for headers in ({}, {"X-Builder-Internal-Token": "other"}):
            for where in ("/agentscope/sessions", f"{path}/state", f"{path}/messages"):
                await client.get(where, 401, headers=headers)
            await client.post(f"{path}/abort", status=401, headers=headers)

        client.headers = TOKEN
        await client.get("/api/sessions", 401)
        [listed] = (await client.get("/agentscope/sessions"))["sessions"]
        assert (listed["id"].rpartition(":")[0], listed["phase"]) == (ID, "idle")
        state = await client.get(f"{path}/state")
        assert await client.get(f"{path.replace(':', '%3A')}/state") == state
        assert [wait["toolName"] for wait in state["frameworkState"]["waits"]] == ["refund"]
        page = await client.get(f"{path}/messages?offset=1&limit=5")
        assert [(m["seq"], m["role"], m.get("toolName")) for m in page["messages"]] == [
            (2, "assistant", None), (3, "assistant", "refund"),
        ]  # fmt: skip
        assert (await client.post(f"{path}/abort"))["result"] == {"cancelled": True}
        assert (await client.get(f"{path}/messages"))["total"] == page["total"] + 1
        await client.get(f"{path}/messages?limit=x", 400)
        for stranger in ("a:b", "a", "~FF:b", ":", "::1", "a:~00:1", f"{ID}:", f"{ID}:1"):
            await client.get(f"/agentscope/sessions/{stranger}/state", 404)
    assert shop.ran == []


async def test_a_session_with_the_name_of_a_deleted_one_is_another_session(plane):
    agent = agent_of("Hello.", call("refund", cents=5), name="desk", tools=Shop().tools)
    async with plane.join(agent) as client:
        await agent.run("Hi", **AT)
        await plane.until(lambda: len(plane.events) == 3)
        await agent.erase_user(AT["user"])
        await agent.run("Refund me", **AT)
        await plane.until(lambda: len(plane.events) == 6)
        old, new = (id.decode() for id, seq in plane.events if seq == 1)
        assert plane.events[new.encode(), 2][CONTENT] == b"Refund me"

        client.headers = TOKEN
        assert [s["id"] for s in (await client.get("/agentscope/sessions"))["sessions"]] == [new]
        await client.get(f"/agentscope/sessions/{old}/messages", 404)
        await client.post(f"/agentscope/sessions/{old}/abort", status=404)
        assert (await client.post(f"/agentscope/sessions/{new}/abort"))["result"]["cancelled"]


async def test_what_is_erased_while_a_report_waits_is_in_no_later_one(plane):
    agent, before = agent_of(name="desk"), [f"message {n}" for n in range(12)]
    await agent.append(*map(str, range(12)), Message.user("Card 4111", id="m"), **AT)
    await agent.append("My address", session="s", user="gone")
    plane.faults = [gate := Gate()]
    async with plane.join(agent):
        await gate.reached.wait()
        await agent.redact(message_id="m", **AT)
        await agent.erase_user("gone")
        await agent.append("Last", **AT)
        gate.opened.set()
        await plane.until(lambda: any(e.get(CONTENT) == b"Last" for e in plane.events.values()))
    assert plane.story == ["session_start", *before, "message [redacted]", "message Last"]


async def test_reports_go_on_after_the_agent_is_closed_and_used_again(plane):
    async with plane.join(agent := agent_of(name="desk")):
        await agent.append("One", **AT)
        await plane.until(lambda: len(plane.events) == 2)
        await agent.aclose()
        await agent.append("Two", **AT)
        await plane.until(lambda: len(plane.events) == 3)
    assert plane.story == ["session_start", "message One", "message Two"]


async def test_an_abort_over_the_stream_cancels_the_turn(plane):
    shop = Shop()
    async with plane.join(agent := agent_of(call("slow"), name="desk", tools=shop.tools)):
        running = asyncio.create_task(agent.run("Go", **AT))
        await plane.until(lambda: len(plane.events) == 3)
        for session in (b"nobody", ID.encode()):
            await plane.context.write(packed((12, packed((1, session), (2, b"abort")))))
        assert (await running).reason == "cancelled"


JOIN_WITH_TLS = """
import asyncio, sys
from turnlog import Agent
from turnlog.server import Aistio
from turnlog.testing import ScriptedModel

async def main(url, target):
    agent = Agent(ScriptedModel("Hello."), name="desk", store="memory://")
    await agent.run("Hi")
    await Aistio(url, token="secret", base_url="http://me", grpc=target, tls=True).attend(agent)

asyncio.run(main(*sys.argv[1:]))
"""


def certificate(folder, name):
    """The paths of a new key, and of its certificate for the loopback address."""
    key, pem = folder / f"{name}.key", folder / f"{name}.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    command = ["openssl", "req", *options.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", pem], check=True, capture_output=True)
    return key, pem


@pytest.mark.parametrize("server", ["trusted", "stranger", "plain"])
async def test_with_tls_only_a_trusted_control_plane_is_told_anything(plane, tmp_path, server):
    """In a process of its own, since gRPC reads its authorities only once."""
    pairs = {name: certificate(tmp_path, name) for name in ("trusted", "stranger")}
    own = [tuple(path.read_bytes() for path in pairs[server])] if server in pairs else None
    target = await plane.listen(own and grpc.ssl_server_credentials(own))
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", JOIN_WITH_TLS, plane.url, target,
        env=os.environ | {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(pairs["trusted"][1])},
        stderr=subprocess.PIPE,
    )  # fmt: skip
    try:
        if server == "trusted":
            await plane.until(lambda: len(plane.events) == 3)
            assert plane.story == ["session_start", "message Hi", "message Hello."]
        else:
            await process.stderr.readuntil(b"The stream to Aistio failed")
            assert plane.context is None
    finally:
        process.kill()
        await process.communicate()


@pytest.mark.parametrize("wrong", [{"token": ""}, {"base_url": "me"}, {"heartbeat_seconds": 0}])
def test_a_wrong_setting_is_refused(wrong):
    with pytest.raises(InvalidInput, match=next(iter(wrong))):
        Aistio("http://aistio", **{"token": "t", "base_url": "http://me"} | wrong)
