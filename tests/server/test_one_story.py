"""Whatever happens to a session, every front end tells the same story of it."""

import asyncio
import random
import re
from contextlib import suppress
from itertools import count
from operator import itemgetter

import pytest
from click.testing import CliRunner

from tests import kit
from tests.observe.sinks import receiving
from tests.server.agui.tabs import post
from tests.server.live import by_header, served
from turnlog import (
    Agent,
    Approve,
    Context,
    Deny,
    Gate,
    InvalidInput,
    Middleware,
    ModelError,
    OutcomeUnknown,
    Provide,
    Resolve,
    tool,
)  # fmt: skip
from turnlog.cli import main
from turnlog.observe import Webhook
from turnlog.server import create_app
from turnlog.testing import ScriptedModel, call

S = "/api/sessions/s"
AT = {"session": "s", "user": "boss"}
MARKS = "partial", "may_have_run"


class Life(Middleware):
    """Lives a random session. All that is said is one unique word, such as `w12`."""

    hold, guards_input = None, False

    def __init__(self, seed, store, url):
        self.random, self.words = random.Random(seed), (f"w{n}" for n in count())
        self.streamed = asyncio.Event()
        shop = kit.Shop()

        @tool(approval=[Gate("user"), Gate("supervisor")])
        def wire() -> str:
            return "wired"

        @tool(approval=[Gate("user"), Gate("supervisor")], background=True)
        def later() -> str:
            return "at last"

        @tool(resumable=True)
        async def ask(ctx: Context) -> str:
            await ctx.schedule("Follow up", after=3600, key="nudge", unless_reply=True)
            return await ctx.input("When?")

        def charge() -> str:
            raise OutcomeUnknown("the line went dead")

        def clerk(request):
            return "done" if request.messages[-1].results else [call("lookup"), call("wire")]

        child = kit.agent_of(then=clerk, name="clerk", tools=[shop.lookup, wire])
        model = Halting(self, then=self.line)
        tools = [*shop.tools, wire, later, ask, charge, child]
        self.agent = Agent(
            model, store=store, tools=tools, middleware=[self],
            handoffs=[Agent(model, name="billing", tools=tools)],
            observers=[Webhook(url)],
        )  # fmt: skip

    def line(self, request):
        calls = [call("lookup"), call("wire"), call("pick_date"), call("clerk", task="pay")]
        calls += map(call, ["later", "later", "ask", "charge", "transfer_to_billing"])
        return self.random.choice([
            next(self.words), call("respond", content=next(self.words)), ModelError("no", "auth"),
            self.random.sample(calls, 2), [next(self.words), self.random.choice(calls)],
        ])  # fmt: skip

    async def on_agent(self, ctx, inputs, next):
        result = await next(inputs)
        is_revised = result.reason not in ("taken_over", "accepted") and not result.pending
        if is_revised and self.random.random() < 0.4:
            return result.replace(text=self.words.__next__())
        return result

    async def run(self, *inputs, **options):
        await self.attend(self.agent.run(*inputs, **AT, **options))

    async def attend(self, work):
        """See the work through, and all the turns that follow from it."""
        running, turn = asyncio.create_task(work), None
        while not running.done() or (turn := await self.agent.latest_turn(**AT)).due == 0:
            if turn and turn.owes_turn:
                break
            if self.streamed.is_set():
                self.streamed.clear()
                for _ in range(self.random.randrange(3)):
                    await self.agent.start(next(self.words), **AT, if_running="queue")
                await self.agent.cancel(**AT)
            await asyncio.sleep(0.002)
        with suppress(ModelError, InvalidInput):  # the second, for a retry with nothing to retry
            await running
        if turn.owes_turn:  # which is left to a sweep
            await self.attend(self.agent.recover())

    async def step(self):
        agent, pick = self.agent, self.random.choice
        turn = await agent.latest_turn(**AT)
        rare = ["cancel", "retry", "rewind", "reply", "swap", "notify", "timer", "resolve"]
        move = pick(["say"] * 4 + ["answer"] * 6 + rare)
        if move == "answer" and (waits := await agent.pending(**AT)):
            wait = pick(waits)
            yes = Approve(wait.id) if wait.kind == "approval" else Provide(wait.id, "May")
            await self.run(pick([yes, yes, Deny(wait.id)]), by="ann")
        elif move == "cancel":
            await agent.cancel(**AT, background=pick([True, False]))
        elif move == "notify":
            await self.attend(agent.notify("It has shipped", **AT))
        elif move == "timer":
            await agent.schedule("Ask again", **AT, after=pick([0, 3600]), unless_reply=True)
            await self.attend(agent.recover())
        elif move == "resolve" and (unknown := await agent.unresolved(**AT)):
            await self.run(Resolve(unknown[0].id, "charged", pick([True, False])))
        elif move == "retry":
            await self.run()
        elif move == "rewind" and (turns := standing_turns(await agent.events(**AT))):
            await agent.rewind(**AT, turn=pick(turns[-3:]))
        elif move == "reply":
            await agent.append(next(self.words), **AT, by="ann")
        elif move == "swap":
            await (agent.handback(**AT) if turn.operator else agent.takeover(**AT, by="ann"))
            await self.attend(agent.recover())
        else:
            await self.run(next(self.words), if_pending=pick(["queue", "cancel"]))


class Halting(ScriptedModel):
    """Now and then it stops in the middle of a reply, until it is cancelled."""

    def __init__(self, life, **options):
        super().__init__(**options)
        self.life = life

    async def generate(self, request, deltas):
        if self.life.random.random() < 0.1:
            deltas.text(next(self.life.words))
            self.life.streamed.set()
            await asyncio.Event().wait()
        return await super().generate(request, deltas)


def standing_turns(events):
    turns = []
    for event in events:
        if event.type == "turn_started":
            turns.append(event.turn)
        elif event.type == "rewound":
            del turns[turns.index(event.turn) :]
    return turns


class Story:
    """What a reader makes of a front end: who said what, and how each call ended."""

    def __init__(self):
        self.facts, self.starts = {}, {}

    def begin(self, turn):
        self.starts.setdefault(turn, len(self.facts))

    def rewind(self, turn):
        self.facts = dict(list(self.facts.items())[: self.starts[turn]])

    def say(self, id, role, text, interrupted=False):
        if text and role != "system":
            self.facts["said", id] = role, text, bool(interrupted)

    def defer(self, id):
        self.facts["call", id] = None  # its result belongs here, whenever that comes

    def settle(self, id, status, partial, may_have_run):
        self.facts["call", id] = status, bool(partial), bool(may_have_run)

    def told(self):
        said = sorted(fact for (kind, _), fact in self.facts.items() if kind == "said")
        return said, {
            id: fact for (kind, id), fact in self.facts.items() if kind == "call" and fact
        }

    @property
    def words(self):
        return [fact[1] for (kind, _), fact in self.facts.items() if kind == "said"]


def of_history(messages):
    story = Story()
    for message in messages:
        story.say(message.id, message.role, message.text, message.interrupted)
        for result in message.results:
            story.settle(result.id, result.status, result.partial, result.may_have_run)
            story.say(result.id, "assistant", result.answer)
    return story


def of_items(items):
    story = Story()
    for item in items:
        if item["type"] == "item.message":
            story.say(item["id"], item["role"], item["text"], item["interrupted"])
        elif item["type"] == "item.call" and (result := item["result"]):
            story.settle(item["call_id"], result["status"], *map(result.get, MARKS))
    return story


def of_events(events):
    story = Story()
    for event in events:
        match event["type"]:
            case "session.status_running":
                story.begin(event["turn"])
            case "session.rewound":
                story.rewind(event["turn"])
            case "user.message":
                story.say(event["message_id"], "user", event["text"])
            case "agent.message":
                story.say(event["message_id"], "assistant", event["text"], event["interrupted"])
            case "agent.tool_deferred":
                story.defer(event["tool_use_id"])
            case "agent.tool_result":
                story.settle(event["tool_use_id"], event["status"], *itemgetter(*MARKS)(event))
    return story


def of_snapshot(messages):
    story = Story()
    for message in messages:
        marks = message.get("metadata", {})
        if message["role"] == "tool":
            story.settle(message["toolCallId"], marks["status"], *map(marks.get, MARKS))
            assert not (marks.get("partial") and "did not run" in message["content"])
        else:
            story.say(
                message["id"], message["role"], message.get("content"), marks.get("interrupted")
            )
    return story


def of_ui_messages(messages):
    """The AI SDK has fewer states than a call has statuses, so calls are compared apart."""
    parts = [part for message in messages for part in message["parts"]]
    settled = {p["toolCallId"]: p["state"] for p in parts if p.get("state", "").startswith("out")}
    succeeded = {id: state == "output-available" for id, state in settled.items() if ":" not in id}
    return [part["text"] for part in parts if part["type"] == "text"], succeeded


def of_webhook(notices, events):
    """A notice does not say which turn it is of, so the log's own events mark the starts."""
    began = [event for event in events if event.type == "turn_started"]
    starts = [{"type": "start", "seq": event.seq, "turn": event.turn} for event in began]
    story = Story()
    for notice in sorted([n for n in notices if not n["path"]] + starts, key=lambda n: n["seq"]):
        match notice["type"]:
            case "start":
                story.begin(notice["turn"])
            case "rewind":
                story.rewind(notice["turn"])
            case "message":
                story.say(*(notice[name] for name in ("message_id", "role", "text", "interrupted")))
            case "deferred":
                story.defer(notice["call_id"])
            case "tool_result":
                story.settle(notice["call_id"], notice["status"], *itemgetter(*MARKS)(notice))
    return story


def of_terminal(printed):
    story, reply = Story(), None
    for n, line in enumerate(printed.splitlines()):
        if found := re.match(r"── turn (\d+)", line):
            story.begin(found[1])
        elif found := re.match(r"· rewound to before turn (\d+)", line):
            story.rewind(found[1])
        elif found := re.fullmatch(r"(?:(\w+)> )?(w\d+)", line):
            story.say(n, "user" if found[1] == "user" else "assistant", found[2])
            reply = reply if found[1] else n
        elif line == "! the reply above is taken back":
            del story.facts["said", reply]
        elif line == "! the reply was interrupted":
            story.say(reply, *story.facts["said", reply][:2], True)
        elif found := re.match(r"← (?!later)\w+ (\w+)", line):
            story.settle(n, found[1], "what it did stands" in line, "may have run" in line)
    return story


async def all_items(client, limit):
    page = await client.get(f"{S}/conversation?limit={limit}")
    items = page["items"]
    while page["before"]:
        page = await client.get(f"{S}/conversation?limit={limit}&before={page['before']}")
        items = page["items"] + items
    return items


async def all_events(client, limit):
    events, more = [], True
    while more:
        after = events[-1]["event_id"] if events else 0
        page = await client.get(f"{S}/events?limit={limit}&after={after}")
        events, more = events + page["events"], page["more"]
    return events


async def kept_up(client, agent, page):
    """A page, brought up to date by its stream as the manual says, or `None` after a rewind."""
    await agent.append("the end", **AT, by="ann")
    items = {item["id"]: item for item in page["items"]}
    async with client.follow(f"{S}/stream?items=true&after={page['head']}") as frames:
        while (frame := await frames.next()).get("text") != "the end":
            if frame["type"] == "session.rewound":
                return None
            if frame["type"].startswith("item."):
                if (
                    frame["type"] == "item.message"
                    and items.get(frame["id"], frame)["at"] != frame["at"]
                ):
                    del items[frame["id"]]
                items[frame["id"]] = frame
    return list(items.values())


@pytest.mark.parametrize("seed", range(20))
async def test_every_front_end_tells_the_same_story(seed, tmp_path):
    store = f"sqlite:///{tmp_path}/sessions.db"
    async with receiving() as receiver:
        agent = (life := Life(seed, store, receiver.url)).agent
        async with served(
            create_app(agent, authenticate=by_header, recover_every=None, a2a=True)
        ) as client:
            client = client.of("boss")
            await life.run(next(life.words))
            for step in range(30):
                if step == 25:
                    page = await client.get(f"{S}/conversation?limit=1000")
                await life.step()
            while (result := (await agent.latest_turn(**AT)).result) and result.reason == "failed":
                await agent.handback(**AT)
                await life.run()
            await agent.aclose()  # flushes the webhook
            events, truth = await agent.events(**AT), of_history(await agent.history(**AT))
            items = await all_items(client, 3)
            stories = {
                "items": of_items(items),
                "events": of_events(await all_events(client, 7)),
                "AG-UI": of_snapshot((await post(client)).of("MESSAGES_SNAPSHOT")[-1]["messages"]),
                "webhook": of_webhook(receiver.events, events),
            }
            words, succeeded = of_ui_messages(await client.get("/ai-sdk/s/messages"))
            assert words == stories["items"].words
            assert succeeded == {id: fact[0] == "ok" for id, fact in truth.told()[1].items()}
            listing = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}
            tasks = (await client.post("/a2a", listing))["result"]["tasks"][::-1]
            told = [m["parts"][0]["text"] for task in tasks for m in task.get("history", ())]
            assert [word for word in told if word in words] == words  # it keeps rewound tasks
            assert await all_items(client, 1000) == items
            assert await kept_up(client, agent, page) in (items, None)
    for name, story in stories.items():
        assert story.told() == truth.told(), name
        assert story.words == stories["items"].words, name

    show = ["show", "s", "--user", "boss", "--store", store]
    said, calls = of_terminal(
        (await asyncio.to_thread(CliRunner().invoke, main, show)).stdout
    ).told()
    answers = {item["call_id"] for item in items if item["type"] == "item.message"}
    answers |= {item["call_id"] for item in items if item.get("name") == "later"}
    assert said == truth.told()[0]
    assert sorted(calls.values()) == sorted(
        fact for id, fact in truth.told()[1].items() if id not in answers
    )

    standing = standing_turns(events)
    ends = {x.result.turn: x.result for x in events if x.type == "turn_finished"}
    assert {ends[turn].text for turn in standing} - {""} <= set(truth.words)
    assert len(truth.words) == len(set(truth.words))
    waits = [i["wait"]["id"] for i in items if i["type"] == "item.wait" and i["status"] == "open"]
    assert sorted(waits) == sorted(wait.id for wait in await agent.pending(**AT))
    assert not any(item.get("held") for item in items) or (await agent.latest_turn(**AT)).pending
    await agent.aclose()
