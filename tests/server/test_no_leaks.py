"""Nothing that leaves the process carries what a guard removed, or what the policy hides."""

import asyncio
import json
import random
import re
from contextlib import suppress
from itertools import chain

import pytest

from tests.kit import agent_of
from tests.observe.sinks import Telemetry, receiving
from tests.server.agui.tabs import user
from tests.server.live import by_header, served
from turnlog import Context, Message, Middleware, ModelError, OutcomeUnknown, Text, Thinking, tool
from turnlog.observe import Webhook
from turnlog.server import Policy, create_app
from turnlog.testing import call

S = "/api/sessions/s"
CARD = "4417123456789113"
TOOLS = ["plain", "gated", "outside", "clerk", "respond", "later", "lost"]


class Mask(Middleware):
    async def on_input(self, ctx, message):
        return message.replace(content=(Text(message.text.replace(CARD, "MASKED")),))

    async def on_output(self, ctx, text):
        return text.replace(CARD, "MASKED")


def tool_named(name, **options):
    async def body(ctx: Context, note: str) -> str:
        ctx.progress(f"<results {name}>")
        return f"<results {name}>"

    return tool(body, name=name, **options)


@tool(terminal=True, stream="content")
def respond(content: str, note: str) -> str:
    return "<results respond>"


async def lost(ctx: Context, note: str) -> str:
    await ctx.schedule("<operator>", after=60, key="<operator>", unless_reply=True)
    raise OutcomeUnknown("<results lost>")


def agent_for(dice, **options):
    """Whatever may be hidden is marked with the grant that shows it, as `<results plain>`."""

    def asking(name):
        return call(name, note=f"<arguments {name}>")

    def line(request):
        talk = [Thinking(f"<reasoning> on {CARD}."), f"Your card is {CARD}. 卡号{CARD}。"]
        calls = [*map(asking, TOOLS[:3] + TOOLS[5:]), call("clerk", task="<arguments clerk>")]
        calls += [asking("once")] * any(spec.name == "once" for spec in request.tools) * 4
        answer = call("respond", content=f"It is {CARD}.", note="<arguments respond>")
        failure = ModelError("<operator> account closed", "auth")
        return dice.choice([talk, answer, [*talk, failure], *[talk + dice.sample(calls, 2)] * 3])

    def clerk(request):
        return "<results clerk>" if request.messages[-1].results else asking("gated")

    tools = [tool_named("plain"), tool_named("gated", approval=True)]
    child = agent_of(then=clerk, name="clerk", tools=tools)
    tools += [tool_named("outside", external=True), respond, child, lost]
    tools += [tool_named("later", approval=True, background=True, remind_after=0.001)]
    return agent_of(then=line, tools=tools, max_steps=4, **options)


def policy_for(dice):
    lists = {
        name: dice.sample(TOOLS, dice.choice([0, 0, 1, 3])) for name in ("arguments", "results")
    }
    answer = dice.sample(["gated", "outside", "later"], dice.choice([0, 0, 1]))
    return Policy(**lists, answer=answer, reasoning=dice.random() < 0.3, steer=True)


def granted(policy):
    marks = {f"<arguments {name}>" for name in [*policy.arguments, *policy.answer]}
    marks |= {f"<results {name}>" for name in policy.results}
    return marks | ({"<reasoning>"} if policy.reasoning else set())


def readable(text):
    """A response, and its deltas put together as a client would."""
    frames = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    pieces = (map(frame.get, ("delta", "text", "inputTextDelta")) for frame in frames)
    return text + "".join(piece for piece in chain(*pieces) if isinstance(piece, str))


class Reader:
    """A caller who keeps all that they are sent, errors too."""

    def __init__(self, client, query=""):
        self.client, self.query, self.got = client, query, []

    async def ask(self, method, path, body=None):
        async with self.client.request(method, f"{path}?{self.query}", json=body) as response:
            self.got.append(readable(await response.text()))

    async def follow(self, options):
        async with self.client.follow(f"{S}/stream?deltas=true&{options}{self.query}") as frames:
            self.got.append(readable((await frames.response.content.read()).decode()))

    async def look_everywhere(self):
        for part in ("", "/messages", "/conversation", "/events", "/timers", "/unresolved"):
            await self.ask("GET", S + part)
        for path in ("/api/sessions", "/api/waiting", "/api/unresolved"):
            await self.ask("GET", path)
        for path in ("/ai-sdk/s/messages", "/ai-sdk/s/stream"):
            await self.ask("GET", path)
        await self.a2a("ListTasks", includeArtifacts=True)

    async def a2a(self, method, **params):
        await self.ask(
            "POST", "/a2a", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        )

    async def agui(self, *messages):
        tools = [{"name": name} for name in ["once", *TOOLS]]
        body = {"threadId": "s", "runId": "r", "messages": messages}
        await self.ask("POST", "/agui", body | {"tools": tools[bool(messages) :]})


async def move(dice, agent, mei, boss):
    text, where = f"My card is {CARD}", {"session": "s", "user": "mei"}
    waits = await agent.pending(**where)
    sends = ["say", "agui", "ai-sdk", "a2a", "steer", "python"]
    match dice.choice([*sends, "snapshot", "cancel", "wake", "burst", "resolve", *["answer"] * 4]):
        case "wake":
            await boss.ask("POST", f"{S}/timers", {"text": f"<operator> {CARD}", "after": 0})
            await agent.recover()
        case "burst":
            for _ in range(2):
                await mei.ask("POST", f"{S}/messages", {"text": text})
                await boss.ask("POST", f"{S}/notices", {"text": f"<operator> {CARD}"})
            await mei.ask("POST", f"{S}/messages", {"text": text, "wait": True})
        case "resolve" if unknown := await agent.unresolved(**where):
            found = {"type": "resolve", "happened": True, "output": "<results lost>"}
            await boss.ask("POST", f"{S}/answers", {"answers": [found | {"id": unknown[0].id}]})
        case "answer" if waits:
            wait = dice.choice(waits)
            yes = {"type": "approve", "args": {"note": f"<arguments {wait.name}>!"}}
            if wait.kind == "external":
                yes = {"type": "provide", "output": f"<results {wait.name}>"}
            no = {"type": "deny", "reason": f"<results {wait.name}>"}
            answers = [dice.choice([yes, yes, no]) | {"id": wait.id}]
            await boss.ask("POST", f"{S}/answers", {"answers": answers, "wait": True})
        case "agui":
            await mei.agui(user(text))
        case "ai-sdk":
            said = user(text) | {"parts": [{"type": "text", "text": text}]}
            await mei.ask("POST", "/ai-sdk", {"id": "s", "messages": [said]})
        case "a2a":
            said = {"messageId": user(text)["id"], "role": "ROLE_USER", "parts": [{"text": text}]}
            await mei.a2a("SendStreamingMessage", message=said | {"contextId": "s"})
        case "snapshot":
            await mei.agui()
        case "steer":
            await mei.ask("POST", f"{S}/steer", {"text": text})
        case "cancel":
            await mei.ask("POST", f"{S}/cancel")
        case "python":
            with suppress(ModelError):
                await agent.run(text, **where, tools=[tool_named("once")], if_pending="cancel")
        case _:
            await mei.ask("POST", f"{S}/messages", {"text": text, "wait": True})


@pytest.mark.parametrize("seed", range(20))
async def test_no_reader_gets_what_a_guard_removed_or_the_policy_hides(seed):
    dice, otel = random.Random(seed), Telemetry()
    policy = policy_for(dice)
    async with receiving() as receiver:
        guard_and_tracer = dice.sample([Mask(), otel.middleware(content=True)], 2)
        agent = agent_for(dice, middleware=guard_and_tracer, observers=[Webhook(receiver.url)])
        await agent.append(Message("system", (Text("<operator>"),)), session="s", user="mei")
        app = create_app(agent, authenticate=by_header, policy=policy, recover_every=None, a2a=True)
        async with served(app) as client, asyncio.TaskGroup() as following:
            mei, boss = Reader(client.of("mei")), Reader(client.of("boss"), "user=mei")
            for reader in (mei, boss):
                for options in ("", "items=true&"):
                    following.create_task(reader.follow(options))
            for _ in range(16):
                await move(dice, agent, mei, boss)
                await mei.look_everywhere()
            await mei.ask("POST", f"{S}/messages", {"text": CARD, "wait": True})
            await mei.agui()
            await boss.look_everywhere()
            await agent.delete("s", user="mei")  # which ends the streams
    spans = [span.to_json() for span in otel.spans()]
    outputs = {"mei": mei.got, "boss": boss.got, "webhook": receiver.events, "spans": spans}
    for name, output in outputs.items():
        assert CARD not in str(output) and "MASKED" in str(output), name

    def marks(reader):
        return set(
            re.findall(r"<(?:arguments \w+|results \w+|reasoning|operator)>", str(reader.got))
        )

    assert marks(mei) <= granted(policy)
    assert marks(boss) - granted(policy) > {"<operator>"}
