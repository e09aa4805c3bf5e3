"""One user's text goes into every feature that can hold any, and none of it is left."""

import pytest

from tests.kit import Gate, agent_of
from tests.privacy.database import NEW, OLD
from turnlog import (
    Agent,
    Approve,
    Batch,
    Context,
    Key,
    Message,
    Middleware,
    OutcomeUnknown,
    Price,
    Provide,
    Resolve,
    Source,
    tool,
)
from turnlog.feed.terms import hashed
from turnlog.feed.worklist import all_work
from turnlog.harness import Budget, Notes
from turnlog.server.draft_log import PART
from turnlog.testing import ScriptedModel, call

ADA = {"session": "s", "user": "ada"}
SAID = {
    "title", "prompt", "query", "passage", "asked", "edit", "provided", "task", "child", "summary",
    "reply", "comment", "steer", "operator", "rewound", "timer", "queued", "step", "question",
    "input", "job", "done", "paid", "resolved",
}  # fmt: skip
KEPT_APART = {"label", "note", "state"}  # from any message, so that no redaction removes them


class Remembering(Middleware):
    hold = None

    async def on_system_prompt(self, ctx, prompt):
        return "SECRET_prompt_" if "SECRET" in ctx.messages[0].text else prompt

    async def on_reasoning(self, ctx, request, next):
        if request.messages[-1].text == "Summarise":
            ctx.compact("SECRET_summary_", len(request.messages) - 1)
        return await next(request.replace(messages=ctx.messages))


def find(ctx: Context, query: str) -> list[Source]:
    ctx.state["seen"] = "SECRET_state_"
    return [Source("SECRET_passage_", id="a")]


@tool(approval=True)
def send(text: str) -> str:
    return text


@tool(external=True)
def pick() -> str:
    raise AssertionError("an external tool's body ran")


@tool(resumable=True)
async def book(ctx: Context) -> str:
    await ctx.step("hold", lambda: "SECRET_step_")
    return await ctx.input("SECRET_question_")


@tool(background=True)
async def report(topic: str) -> str:
    return "SECRET_done_"


def pay(card: str) -> str:
    raise OutcomeUnknown("the bank did not answer")


def shop(store):
    clerk = Agent(ScriptedModel(then="SECRET_child_"), name="clerk", store="memory://")
    calls = [
        call("find", query="SECRET_query_"),
        call("send", text="SECRET_asked_"),
        call("pick"),
        call("clerk", task="SECRET_task_"),
        call("book"),
        call("report", topic="SECRET_job_"),
        call("pay", card="SECRET_paid_"),
    ]
    gate = Gate()

    async def later(request):
        if request.messages[-1].text == "Hold":
            await gate.hold()
        return "OK"

    agent = agent_of(
        calls,
        call("save_note", name="diet", text="SECRET_note_"),
        "SECRET_reply_ [^a]",
        then=later,
        store=store,
        tools=[find, send, pick, clerk, book, report, pay],
        middleware=[Remembering(), Notes(), Budget(100, per="user")],
    )
    agent.model.price = clerk.model.price = Price(input=1, output=1)
    agent.gate = gate
    return agent


async def use_everything(agent):
    await anext(agent.feed("warehouse", follow=False), None)
    first = Message.user("SECRET_title_ zanzibar")
    sent, picked, asked = (await agent.run(first, labels={"mail": "SECRET_label_"}, **ADA)).pending
    await agent.aclose()  # which waits for the background call
    answers = Approve(sent.id, {"text": "SECRET_edit_"}), Provide(picked.id, "SECRET_provided_")
    assert (await agent.run(*answers, Provide(asked.id, "SECRET_input_"), **ADA)).sources
    [unknown] = await agent.unresolved()
    await agent.run(Resolve(unknown.id, "SECRET_resolved_"), **ADA)
    await agent.schedule("SECRET_timer_", after=0, **ADA)
    await agent.recover()
    await agent.rate(rating="down", comment="SECRET_comment_", **ADA)
    await agent.steer("SECRET_steer_", **ADA)
    await agent.append("SECRET_operator_", by="ana", **ADA)
    await agent.start("Hold", **ADA)
    await agent.gate.reached.wait()
    await agent.start("SECRET_queued_", if_running="queue", **ADA)
    agent.gate.opened.set()
    await agent.aclose()
    await agent.run("Summarise", **ADA)
    turn = (await agent.run("SECRET_rewound_", **ADA)).turn
    await agent.rewind(turn=turn, **ADA)
    await agent.run("Summarise", **ADA)
    await agent.run("Hello", user="bo")
    assert await catch_up(agent) == ["s"]


async def catch_up(agent):
    """Use all that is derived from the logs. Gives the sessions in which a rare word is found."""
    async for _ in agent.feed("warehouse", follow=False):
        pass
    await agent.report(by=["label:mail", "tool"])
    await all_work(agent._logs)
    return [info.session for info in await agent.search("zanzibar")]


def is_indexed(database):
    [term] = hashed("said", ["zanzibar"])
    return str(term)[-12:].encode() in database.dump()  # an index shortens the start of a term


async def test_erasure(database):
    async with shop(database.url) as agent:
        await use_everything(agent)
        await agent.fork(**ADA)
        await catch_up(agent)
        assert (database.secrets(), is_indexed(database)) == (SAID | KEPT_APART, True)
        export = await agent.export_user("ada")
        assert all(f"SECRET_{word}_".encode() in export for word in SAID | KEPT_APART)
        await agent.erase_user("ada")
        assert (database.secrets(), is_indexed(database)) == (set(), False)
        assert await catch_up(agent) == []


async def test_retention(database):
    async with shop(database.url) as agent:
        await use_everything(agent)
        await agent.prune(0, waiting=True, notes=True)
        assert (database.secrets(), is_indexed(database)) == (set(), False)


async def test_redaction(database):
    async with shop(database.url) as agent:
        await use_everything(agent)
        await agent.store.append(Key("ada", "s", PART), Batch("log", 0, [b"SECRET_draft_"]))
        events = await agent.events(**ADA)
        said = [event.message for event in events if event.type == "message"]
        for message in said + await agent.history(**ADA):
            await agent.redact(message_id=message.id, **ADA)
        assert (database.secrets(), is_indexed(database)) == (KEPT_APART, False)
        assert await catch_up(agent) == []
        assert (await agent.run("Go on", **ADA)).text == "OK"


@pytest.mark.parametrize("first", [OLD.hex(), None], ids=["encrypted", "plain"])
async def test_encryption(database, monkeypatch, first):
    if first:
        monkeypatch.setenv("TURNLOG_KEYS", first)
    async with shop(database.url) as agent:
        await use_everything(agent)
        export = await agent.export_user("ada")
        assert bool(database.secrets()) == is_indexed(database) == (first is None)
    monkeypatch.setenv("TURNLOG_KEYS", f"{NEW.hex()},{OLD.hex()}")
    async with shop(database.url) as agent:
        await agent.rotate_keys()
    monkeypatch.setenv("TURNLOG_KEYS", NEW.hex())
    async with shop(database.url) as agent:
        assert await agent.export_user("ada") == export
        assert [events async for events in agent.feed("warehouse", follow=False)] == []
        assert await catch_up(agent) == ["s"]
        assert (await agent.run("Hi", user="ada")).reason == "suspended"
        assert (database.secrets(), is_indexed(database)) == (set(), False)


async def test_an_index_from_before_encryption_does_not_keep_an_erased_user(database, monkeypatch):
    async with shop(database.url) as agent:
        await use_everything(agent)
    monkeypatch.setenv("TURNLOG_KEYS", NEW.hex())
    async with shop(database.url) as agent:
        await agent.erase_user("ada")
        assert (database.secrets(), is_indexed(database)) == (set(), False)
