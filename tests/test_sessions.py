"""Naming, steering, listing, copying and removing sessions."""

import asyncio
import codecs

import pytest

from tests.kit import Gate, Process, S, agent_of, statuses, texts
from turnlog import (
    Approve,
    InvalidAnswer,
    InvalidInput,
    Message,
    Middleware,
    Sessions,
    Settings,
    StoreError,
    ToolResult,
    UnknownSession,
    tool,
)
from turnlog.stores import Batch, Key
from turnlog.testing import ScriptedModel, call


@pytest.mark.parametrize(
    "where", [{"user": None}, {"user": 7}, {"session": b"s"}, {"user": "\ud83d"}]
)
async def test_names_are_unicode_text_and_nothing_else(where):
    with pytest.raises(InvalidInput, match="Unicode text"):
        await agent_of().run("Hi", **where)


@pytest.mark.parametrize(
    "item", [None, 7, Message("tool", (ToolResult("c", "t", "ok"),)), Message("boss", ())]
)
async def test_inputs_that_are_not_messages_store_nothing(item):
    agent = agent_of()
    with pytest.raises(InvalidInput):
        await agent.run("Hi", item, **S)
    assert await agent.sessions() == []


def test_settings_are_checked_before_anything_runs():
    for wrong in ({"thinking": "max"}, {"max_tokens": 0}):
        with pytest.raises(InvalidInput):
            Settings(**wrong)
    with pytest.raises(InvalidInput, match="Settings"):
        agent_of(settings={"temperature": 0})


def test_a_middleware_is_not_taken_for_an_observer():
    with pytest.raises(InvalidInput, match="middleware="):
        agent_of(observers=[Middleware()])


async def test_a_session_belongs_to_its_user():
    agent = agent_of("Hello")
    await agent.run("Hi", user="ana", **S)
    for read in (
        agent.history,
        agent.pending,
        agent.events,
        agent.cancel,
        agent.export,
        agent.delete,
    ):
        with pytest.raises(UnknownSession):
            await read("s", user="bob")
    with pytest.raises(UnknownSession):
        await agent.run(user="bob", **S)


async def test_the_same_key_is_the_same_turn():
    agent = agent_of("a", "b")
    first = await agent.run("1", key="k", **S)
    await agent.run("2", key="other", **S)
    assert await agent.run("1", key="k", **S) == first
    assert (await agent.start("1", key="k", **S)).turn == 1
    assert await texts(agent) == ["1", "a", "2", "b"]


async def test_append_adds_without_the_model_and_run_answers_what_is_left():
    agent = agent_of("Back")
    for _ in range(2):
        await agent.append("An operator here.", Message.user("Thanks"), by="ana", key="k", **S)
    assert (await agent.run(**S)).text == "Back"
    assert [(m.role, m.text) for m in agent.model.requests[0].messages] == [
        ("assistant", "An operator here."),
        ("user", "Thanks"),
    ]
    assert (await agent.run(**S)).text == "Back"


async def test_a_steer_reaches_the_next_step(shop):
    agent = agent_of(call("slow"), "OK", tools=shop.tools)
    turn = await agent.start("Go", **S)
    await shop.gate.reached.wait()
    await Sessions(agent.store).steer("In French", **S)
    shop.gate.opened.set()
    await turn.result()
    assert agent.model.requests[1].messages[-1].text == "In French"


async def test_a_steer_is_not_lost_at_the_end_of_a_turn_or_between_turns():
    gate = Gate()
    agent = agent_of(gate.line("Hello"), "Bonjour", "Salut")
    turn = await agent.start("Hi", **S)
    await gate.reached.wait()
    await agent.steer("In French", **S)
    gate.opened.set()
    assert (await turn.result()).text == "Bonjour"
    await agent.steer("Shorter", **S)
    await agent.run("Hi", **S)
    assert [m.text for m in agent.model.requests[2].messages[-2:]] == ["Shorter", "Hi"]


async def test_listing_and_what_waits(shop, store_url):
    async with agent_of(
        call("refund", cents=5), then="OK", tools=shop.tools, store=store_url
    ) as agent:
        for n in range(5):
            await agent.run(f"Question {n}", session=f"s{n}", user="ana" if n < 4 else "bob")
        first = await agent.sessions(user="ana", limit=3)
        rest = await agent.sessions(user="ana", after=first[-1])
        assert [info.session for info in first + rest] == ["s3", "s2", "s1", "s0"]
        assert [(i.title, i.reason) for i in await agent.sessions(status="waiting")] == [
            ("Question 0", "suspended")
        ]
        assert [(w.user, w.session) for w in await agent.waiting()] == [("ana", "s0")]
        assert await agent.prune(3600) == 0
        assert await agent.prune(0) == 4
        assert [info.session for info in await agent.sessions()] == ["s0"]


async def test_a_fork_at_any_turn_goes_its_own_way():
    agent = agent_of(then="OK")
    await agent.run("1", **S)
    await agent.steer("note", **S)
    await agent.run("2", **S)
    assert await texts(agent, await agent.fork("s", turn=1)) == []
    copy = await agent.fork("s", turn=2)
    await agent.steer("another note", session=copy)
    await agent.run("edited", session=copy)
    assert await texts(agent, copy) == ["1", "OK", "note", "another note", "edited", "OK"]
    with pytest.raises(InvalidInput, match="already has"):
        await agent.fork("s", to=copy)
    with pytest.raises(InvalidInput, match="no turn 9"):
        await agent.fork("s", turn=9)


async def test_a_fork_inherits_no_live_approval(shop):
    child = agent_of(call("refund", cents=5), "Done", name="clerk", tools=shop.tools)
    agent = agent_of(call("clerk", task="Refund"), "OK", tools=[child])
    [wait] = (await agent.run("Go", **S)).pending
    copy = await agent.fork("s")
    with pytest.raises(InvalidAnswer):
        await agent.run(Approve(wait.id), session=copy)
    [delegation] = (await agent.history(copy))[1].calls
    assert await statuses(agent, copy, child=delegation.id) == [("refund", "cancelled")]
    await agent.run(Approve(wait.id), **S)
    assert shop.ran == ["refund 5"]


async def test_a_rewind_hides_turns_but_not_their_effects(shop):
    agent = agent_of("a", call("lookup"), call("refund", cents=5), then="OK", tools=shop.tools)
    await agent.run("1", **S)
    await agent.run("2", **S)
    await agent.rewind("s", turn=2)
    assert await agent.pending("s") == []
    await agent_of("b", store=agent.store).run("edited", **S)
    assert await texts(agent) == ["1", "a", "edited", "b"]
    await agent.run("3", **S)
    note = agent.model.requests[-1].messages[2].text
    assert "lookup({}): ok" in note and "refund" not in note
    with pytest.raises(InvalidInput, match="no turn 2"):
        await agent.rewind("s", turn=2)


async def test_a_run_rewinds_once_and_only_together_with_its_message(shop):
    agent = agent_of("a", call("refund", cents=5), "b", tools=shop.tools)
    await agent.run("1", **S)
    [wait] = (await agent.run("2", **S)).pending
    for inputs, turn in (["edited"], 3), ([], 2), (["edited", Approve(wait.id)], 2):
        with pytest.raises(InvalidInput):
            await agent.run(*inputs, rewind=turn, **S)
    assert await agent.pending("s") == [wait]
    for _ in range(2):
        assert (await agent.run("edited", rewind=2, key="k", **S)).text == "b"
    assert (await texts(agent), await agent.pending("s")) == (["1", "a", "edited", "b"], [])


async def test_an_export_moves_a_waiting_session_to_another_store(shop, store_url):
    child = agent_of(call("refund", cents=5), "Done", name="clerk", tools=shop.tools)
    agent = agent_of(call("clerk", task="Refund"), tools=[child])
    await agent.run("Go", **S)
    export = await agent.export("s")
    async with agent_of("OK", tools=[child], store=store_url) as other:
        await other.restore(codecs.BOM_UTF8 + export.replace(b"\n", b"\r\n\r\n"))
        assert await other.export("s") == export
        [wait] = await other.pending("s")
        assert (await other.run(Approve(wait.id), **S)).text == "OK"


async def test_a_damaged_export_is_refused_whole():
    agent = agent_of("Hello")
    await agent.run("Hi", **S)
    lines = (await agent.export("s")).splitlines()
    with pytest.raises(InvalidInput, match="Line 3"):
        await agent.restore(b"\n".join([*lines[:2], lines[2][:-5]]), session="t")
    with pytest.raises(InvalidInput, match="valid log"):
        await agent.restore(b"\n".join([lines[0], *lines[:0:-1]]), session="t")
    with pytest.raises(InvalidInput, match="cut short"):
        await agent.restore(b"\n".join(lines[:-1]), session="t")
    assert len(await agent.sessions()) == 1


@pytest.mark.parametrize(
    "entry", [b'{"type":"hologram","v":3}', b'{"type":"reminded","v":3,"at":1}']
)
async def test_an_entry_of_a_newer_format_is_refused(entry):
    agent = agent_of()
    await agent.store.append(Key("default", "s"), Batch("log", 0, [entry]))
    with pytest.raises(StoreError, match="Upgrade turnlog"):
        await agent.run("Hi", **S)


async def test_a_session_made_again_is_not_mistaken_for_the_old_one():
    agent = agent_of(then="OK")
    await agent.run("secret", **S)
    other = agent_of(then="OK", store=agent.store)
    await other.delete("s")
    await other.run("new", **S)
    await agent.run("more", **S)
    assert [m.text for m in agent.model.requests[-1].messages] == ["new", "OK", "more"]


async def test_override_tests_a_production_agent_with_no_key_and_no_store():
    from turnlog import Agent

    agent = Agent("openai:gpt-6-luna", store="postgresql://127.0.0.1:1/none")
    with agent.override(model=ScriptedModel("Hello"), store="memory://"):
        assert (await agent.run("Hi")).text == "Hello"
    assert agent.model.id == "openai:gpt-6-luna"


async def test_a_steer_that_is_heard_during_a_request_comes_after_its_reply():
    gate, heard = Gate(), asyncio.Event()

    class Listening(Process):
        async def read(self, key, after, limit):
            page = await super().read(key, after, limit)
            if key.part == "inbox" and page.entries:
                heard.set()
            return page

    agent = agent_of(gate.line("To Paris."), "To Rome.", store=Listening())
    turn = await agent.start("Ship it", **S)
    await gate.reached.wait()
    await Sessions(agent.store.shared).steer("No, Rome", **S)
    await heard.wait()
    gate.opened.set()
    await turn.result()
    assert await texts(agent) == ["Ship it", "To Paris.", "No, Rome", "To Rome."]


async def test_a_value_that_would_not_read_back_is_refused():
    agent = agent_of("Hello")
    await agent.run("Hi", **S)
    with pytest.raises(InvalidInput, match="by"):
        await agent.append("An operator here.", by=42, **S)
    assert await texts(agent) == ["Hi", "Hello"]


async def test_subclasses_of_str_are_text():
    class Name(str): ...

    async with agent_of("Hello", store=None, instructions=Name("Be kind.")) as agent:
        await agent.run(Name("Hi"), session=Name("s"), key=Name("k"))
        assert await texts(agent) == ["Hi", "Hello"]


async def test_callers_who_wait_for_a_session_are_served_in_order():
    gate = Gate()
    agent = agent_of(gate.line("OK"), then="OK")
    await agent.start("first", **S)
    callers = asyncio.gather(*(agent.run(str(n), **S) for n in range(30)))
    gate.opened.set()
    assert [result.turn for result in await callers] == list(range(2, 32))


async def test_callers_who_wait_for_a_session_do_not_read_it_again():
    agent = agent_of(then="OK", store=Process())
    await asyncio.gather(*(agent.run(str(n), **S) for n in range(10)))
    assert agent.store.entries_read < 10  # only the latest entry, to check the cache by


async def test_a_key_that_was_appended_belongs_to_the_turn_that_answers_it():
    agent = agent_of("a", "b", "c", "d")
    await agent.run("1", **S)
    await agent.append(Message.user("2"), key="k", **S)
    answered = await agent.run("2", key="k", **S)
    for text in "34":
        await agent.run(text, **S)
    assert answered.text == "b"
    assert await agent.run("2", key="k", **S) == answered


async def test_a_rewind_names_a_terminal_tool_that_did_more_than_reply():
    close = tool(lambda order: "Closed", name="close", terminal=True)
    agent = agent_of(call("close", order="A1"), "OK", tools=[close])
    await agent.run("1", **S)
    await agent.rewind("s", turn=1)
    await agent.run("again", **S)
    assert agent.model.requests[1].messages[0].text.endswith("close: ok")


async def test_an_argument_of_the_wrong_type_is_named():
    with pytest.raises(InvalidInput, match="bytes, not a str"):
        await agent_of().restore("{}")
    with pytest.raises(InvalidInput, match="number of seconds"):
        await agent_of().prune("30d")
    with pytest.raises(InvalidInput, match="instructions must be text"):
        agent_of(instructions=["Be brief."])
    with pytest.raises(InvalidInput, match="not a JSON Schema"):
        agent_of(output={"type": "object"})
