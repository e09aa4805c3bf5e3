"""`redact` takes one message out of the store, and leaves a session that is whole."""

import asyncio

import pytest

from tests.kit import Process, S, agent_of, on_entry, results_of, texts
from turnlog import (
    Agent,
    Approve,
    Deny,
    InvalidInput,
    Key,
    Media,
    Message,
    Middleware,
    ModelError,
    OutcomeUnknown,
    Provide,
    Resolve,
    Sessions,
    Source,
    StoreError,
    Thinking,
    UnknownSession,
    tool,
)
from turnlog.session.redaction import MARK
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel, call

CARD = Message.user("My card is SECRET_card_", Media("image/png", b"1", name="SECRET_x_"), id="m")


class Quoting(Middleware):
    """Quotes the conversation in the system prompt and, when asked, in a summary."""

    hold = None

    async def on_system_prompt(self, ctx, prompt):
        return f"They began with: {ctx.messages[0].text}"

    async def on_reasoning(self, ctx, request, next):
        if request.messages[-1].text == "Summarise":
            ctx.compact(" ".join(m.text for m in request.messages), len(request.messages) - 1)
        return await next(request.replace(messages=ctx.messages))


async def seqs(agent):
    return [(event.seq, event.type, event.at) for event in await agent.events("s")]


async def test_no_copy_of_a_message_is_left(database):
    async with agent_of(then="OK", store=database.url, middleware=[Quoting()]) as agent:
        for said in CARD, "SECRET_other_", "Summarise", "Summarise":
            await agent.run(said, **S)
        await agent.rewind(turn=3, **S)  # which copies what the summaries had replaced
        await agent.run("Summarise", **S)
        before = await seqs(agent)
        assert database.secrets() == {"card", "x", "other"}

        await agent.redact("s", "m")

        assert database.secrets() == {"other"}
        *same, last = await seqs(agent)
        assert (same, last[1]) == (before, "redacted")
        assert [info.title for info in await agent.sessions()] == [MARK]
        await agent.run("Go on", **S)
        seen = [message.text for message in agent.model.requests[-1].messages]
        assert seen == [MARK, "OK", "SECRET_other_", "OK", "Summarise", "OK", "Go on"]
        assert (await agent.requests("s"))[-1].system == f"They began with: {MARK}"
        await agent.restore(await agent.export("s"), session="copy")
        assert await texts(agent, "copy") == await texts(agent)


async def test_what_the_end_of_a_turn_quotes_goes_too(database):
    class Strict(Middleware):
        async def after_acting(self, ctx, results):
            ctx.stop(f"Not with {ctx.messages[0].text}")

    refusal = ModelError("Cannot read SECRET_card_", "bad_request", retryable=False)
    clerk = agent_of(refusal, name="clerk")
    script = [call("clerk", task="SECRET_card_"), refusal]
    options = {"tools": [clerk.as_tool()], "middleware": [Strict()], "store": database.url}
    async with agent_of(*script, **options) as agent:
        assert (await agent.run(CARD, **S)).reason == "stopped"
        with pytest.raises(ModelError):
            await agent.run("Please", **S)
        for message in (await agent.history("s"))[:2]:
            await agent.redact("s", message.id)
        assert database.secrets() == set()
        ends = [event.result for event in await agent.events("s") if event.type == "turn_finished"]
        assert [(end.reason, end.stop_reason) for end in ends] == [
            ("stopped", MARK),
            ("failed", MARK),
        ]


async def test_a_steered_message_goes_from_the_inbox_too(database):
    async with agent_of(then="OK", store=database.url) as agent:
        await agent.run("Hi", **S)
        await agent.steer(CARD, **S)
        await agent.redact("s", "m")
        assert database.secrets() == set()
        await agent.steer("Be brief", **S)
        assert await texts(agent) == ["Hi", "OK", MARK, "Be brief"]


@pytest.mark.parametrize("then", ["run", "read"])
async def test_another_process_drops_what_it_had_cached(store_url, then):
    async with agent_of(then="OK", store=store_url) as other:
        await other.run(CARD, **S)
        await other.run("Thanks", **S)
        await Sessions(other.store).redact("s", "m")
        if then == "read":
            await other.latest_turn("s")
        await other.run("Go on", **S)
        assert other.model.requests[-1].messages[0].text == MARK
        assert [info.title for info in await other.sessions()] == [MARK]


async def test_a_follower_goes_on_when_the_last_entry_it_saw_is_overwritten():
    agent = agent_of("SECRET_reply_")
    await agent.run("Hi", **S)
    following = agent.follow("s")
    while (await anext(following)).type != "turn_finished":
        pass
    reply = (await agent.history("s"))[-1]
    await agent.redact("s", reply.id)
    event = await anext(following)
    assert (event.type, event.message_id) == ("redacted", reply.id)
    assert (await agent.latest_turn("s")).result.text == MARK
    await following.aclose()


async def test_a_reply_loses_its_arguments_wherever_they_were_copied(file, shop):
    first = [Thinking("SECRET_thought_"), "SECRET_text_", call("pick_date", prompt="SECRET_arg_")]
    script = [*first, call("refund", cents=987654321), call("lookup", order="A1")], "Done", "OK"
    async with agent_of(*script, store=file.url, tools=shop.tools) as agent:
        date, refund = (await agent.run("Hi", **S)).pending
        reply = (await agent.history("s"))[1]
        with pytest.raises(InvalidInput, match="still open"):
            await agent.redact("s", reply.id)
        await agent.run(Provide(date.id, "SECRET_date_"), Approve(refund.id, {"cents": 5}), **S)
        await agent.rewind(turn=1, **S)  # its note lists the calls that were made

        await agent.redact("s", reply.id)
        assert file.secrets() == {"date"}
        assert b"987654321" not in file.dump()
        await agent.redact("s", f"{reply.id}_results")
        assert file.secrets() == set()
        assert (await agent.run("Again", **S)).text == "OK"


async def test_results_go_with_reasons_and_cited_passages(file, shop):
    def find() -> list[Source]:
        return [Source("SECRET_passage_", "SECRET_title_", id="a")]

    script = [call("find"), call("refund", cents=5)], "It says so [^a]."
    async with agent_of(*script, store=file.url, tools=[find, shop.refund]) as agent:
        [wait] = (await agent.run("Hi", **S)).pending
        assert (await agent.run(Deny(wait.id, "SECRET_why_"), **S)).sources
        await agent.redact("s", (await agent.history("s"))[2].id)
        assert file.secrets() == set()
        _, asked, results, reply = await agent.history("s")
        assert [(r.status, r.output) for r in results.results] == [("ok", MARK), ("denied", None)]
        assert (asked.calls[1].args, reply.text) == ({"cents": 5}, "It says so [^a].")


async def test_a_terminal_answer_goes_by_the_id_that_front_ends_show(file, shop):
    answer = call("respond", content="SECRET_answer_")
    async with agent_of(answer, store=file.url, tools=shop.tools) as agent:
        await agent.run("Hi", **S)
        await agent.redact("s", (await agent.history("s"))[1].calls[0].id)
        assert file.secrets() == set()
        assert (await agent.latest_turn("s")).result.text == MARK


@pytest.mark.parametrize(("whose", "left"), [("parent", set()), ("child", {"task"})])
async def test_sub_agents_are_covered(database, shop, whose, left):
    script = call("pick_date", prompt="SECRET_inner_"), "Booked"
    clerk = Agent(ScriptedModel(*script), name="clerk", tools=shop.tools, store="memory://")
    task = call("clerk", task="SECRET_task_")
    async with agent_of(task, "Done", store=database.url, tools=[clerk]) as agent:
        [wait] = (await agent.run("Hi", **S)).pending
        await agent.run(Provide(wait.id, "Monday"), **S)
        reply = (await agent.history("s"))[1]
        if whose == "child":
            reply = (await agent.history("s", child=reply.calls[0].id))[1]
        await agent.redact("s", reply.id)
        assert database.secrets() == left


def team(store, **options):
    """An agent whose clerk asks an archivist, whose tool finds a card."""

    def find() -> str:
        return "SECRET_card_ zanzibar"

    archivist = agent_of(call("find"), "SECRET_report_", name="archivist", tools=[find])
    clerk = agent_of(
        call("archivist", task="SECRET_task_"), "Done", name="clerk", tools=[archivist]
    )
    return agent_of(call("clerk", task="Go"), then="OK", store=store, tools=[clerk], **options)


async def archivists_messages(agent):
    messages = await agent.history("s")
    for _ in range(2):
        messages = await agent.history("s", child=messages[1].calls[0].id)
    return messages


async def news(agent):
    return [event async for events in agent.feed("warehouse", follow=False) for event in events]


async def test_search_and_the_feed_hear_of_a_redaction_in_a_sub_agent(database):
    async with team(database.url) as agent:
        await agent.run("Hi", **S)
        await agent.fork("s", to="copy")
        await news(agent)
        assert len(await agent.search("zanzibar")) == 2

        await agent.redact("s", (await archivists_messages(agent))[2].id)

        assert (database.secrets(), await agent.search("zanzibar")) == ({"task", "report"}, [])
        told = sorted((event.session, event.type) for event in await news(agent))
        assert told == [("copy", "redacted"), ("s", "redacted")]


async def test_a_second_try_tells_of_what_the_first_took_out_of_a_sub_agent():
    fault = on_entry("redacted", "fail")

    class Cut(MemoryStore):
        overwrite = MemoryStore.overwrite

        async def append(self, key, batch):
            if not key.part and fault(batch):
                raise StoreError("away")
            return await super().append(key, batch)

    agent = team(Cut(), store_retry_seconds=0)
    await agent.run("Hi", **S)
    assert await agent.search("zanzibar")
    found = (await archivists_messages(agent))[2]
    with pytest.raises(StoreError):
        await agent.redact("s", found.id)
    assert b"zanzibar" not in await agent.export("s")
    for _ in range(2):
        await agent.redact("s", found.id)
        assert await agent.search("zanzibar") == []
        assert [event.type for event in await agent.events("s")].count("redacted") == 1


@pytest.mark.parametrize(("place", "left"), [(0, {"card", "report"}), (-1, {"card", "task"})])
async def test_a_sub_agents_task_and_last_words_go_from_its_call_too(file, place, left):
    async with team(file.url) as agent:
        await agent.run("Hi", **S)
        await agent.fork("s", to="copy")
        await agent.redact("s", (await archivists_messages(agent))[place].id)
        assert file.secrets() == left


async def test_last_words_go_from_every_agent_that_passed_them_on(file):
    agent = agent_of("SECRET_report_", name="archivist")
    for name, store in ("clerk", "memory://"), ("desk", file.url):
        tools = [agent.as_tool(terminal=True)]
        agent = agent_of(call(agent.name, task="Go"), name=name, tools=tools, store=store)
    async with agent:
        assert (await agent.run("Hi", **S)).text == "SECRET_report_"
        await agent.redact("s", (await archivists_messages(agent))[-1].id)
        assert file.secrets() == set()


async def test_why_a_sub_agents_call_is_unknown_goes_with_its_result(file):
    def pay() -> str:
        raise OutcomeUnknown("no answer about SECRET_card_")

    clerk = agent_of(call("pay"), "Not sure", name="clerk", tools=[pay])
    async with agent_of(call("clerk", task="Go"), "OK", tools=[clerk], store=file.url) as agent:
        await agent.run("Hi", **S)
        [result] = await results_of(agent)
        await agent.redact("s", (await agent.history("s", child=result.id))[2].id)
        assert file.secrets() == set()


async def test_it_waits_for_the_turn_that_runs(shop):
    agent = agent_of(call("slow"), "Done", tools=shop.tools)
    turn = asyncio.create_task(agent.run(CARD, **S))
    await shop.gate.reached.wait()
    redaction = asyncio.create_task(agent.redact("s", "m"))
    shop.gate.opened.set()
    await asyncio.gather(turn, redaction)
    assert await texts(agent) == [MARK, "Done"]


class Failing(MemoryStore):
    """Its overwrites of a session's own log fail so many times."""

    failures = 0

    async def overwrite(self, key, batch, entries):
        if self.failures and not key.part:
            self.failures -= 1
            raise StoreError("away")
        await super().overwrite(key, batch, entries)


async def test_it_can_be_run_again_and_again():
    agent = agent_of(then="OK", store=Failing(), store_retry_seconds=0)
    await agent.run("Hi", **S)
    await agent.steer(CARD, **S)
    agent.store.failures = 1
    with pytest.raises(StoreError):
        await agent.redact("s", "m")
    assert (await agent.latest_turn("s")).number == 1
    agent.store.failures = 1
    await Sessions(agent.store, store_retry_seconds=60).redact("s", "m")
    assert (await texts(agent))[-1] == MARK
    done = await agent.export("s")
    await agent.redact("s", "m")
    assert await agent.export("s") == done
    assert b"SECRET" not in done


async def test_what_cannot_be_redacted_is_named_and_nothing_changes():
    agent = agent_of(then="OK", store=Process())
    await agent.run(CARD, **S)
    before = await agent.export("s")
    with pytest.raises(InvalidInput, match="Process needs an `overwrite` method"):
        await agent.redact("s", "m")
    with pytest.raises(InvalidInput, match="no message 'other'"):
        await agent.redact("s", "other")
    with pytest.raises(UnknownSession):
        await agent.redact("s", "m", user="bo")
    assert await agent.export("s") == before
    assert not (await agent.store.read(Key("bo", "s"), 0, 0)).version
    await agent.run("Go on", **S)
    assert agent.model.requests[-1].messages[0].text == CARD.text


async def test_an_unknown_call_keeps_the_arguments_that_stop_its_repeat():
    def pay(card: str) -> str:
        raise OutcomeUnknown("the bank did not answer")

    agent = agent_of(call("pay", card="4111"), "I will check", tools=[pay])
    await agent.run("Pay", **S)
    [unknown] = await agent.unresolved()
    with pytest.raises(InvalidInput, match="Resolve it first"):
        await agent.redact("s", unknown.id)
    assert await agent.unresolved() == [unknown]


async def test_a_timers_text_goes_from_a_fork_that_was_made_before_it_fired():
    agent = agent_of(then="OK")
    await agent.run("Hi", **S)
    await agent.schedule("SECRET_timer_", after=0, **S)
    await agent.fork("s", to="copy")
    await agent.recover()
    [notice] = [message for message in await agent.history("s") if message.role == "system"]

    await agent.redact("s", notice.id)

    assert b"SECRET" not in await agent.export("copy")
    assert (await agent.run("Again", session="copy")).text == "OK"


@pytest.mark.parametrize("within", [False, True])
async def test_a_rewind_keeps_no_copy_of_an_edit_or_a_resolution(file, within):
    @tool(approval=True)
    def wire(to: str):
        raise OutcomeUnknown

    asked = call("wire", to="me")
    clerk = agent_of(asked, "Not sure", name="clerk", tools=[wire])
    first = call("clerk", task="Wire") if within else asked
    async with agent_of(first, then="OK", tools=[wire, clerk], store=file.url) as agent:
        [wait] = (await agent.run("Go", **S)).pending
        await agent.run(Approve(wait.id, {"to": "SECRET_edit_"}), **S)
        await agent.run(Resolve(wait.id, "SECRET_found_"), **S)
        await agent.run("Again", rewind=1, **S)
        assert "SECRET_found_" in agent.model.requests[-1].messages[0].text
        await agent.redact("s", wait.id)
        assert file.secrets() == set()


async def test_a_rewind_keeps_no_copy_of_a_sub_agents_report(file):
    clerk = agent_of("SECRET_report_", name="clerk")
    async with agent_of(
        call("clerk", task="Go"), then="OK", tools=[clerk], store=file.url
    ) as agent:
        await agent.run("Go", **S)
        [result] = await results_of(agent)
        await agent.run("Again", rewind=1, **S)
        assert "SECRET_report_" in agent.model.requests[-1].messages[0].text
        await agent.redact("s", result.id)
        assert file.secrets() == set()
