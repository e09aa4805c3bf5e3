"""No message is stored, and no text is read, before the guards have seen it."""

import asyncio
import json
import logging
from dataclasses import dataclass, field
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kit import Gate, S, agent_of, collect, results_of, standing_text, statuses, texts, until
from turnlog import (
    Approve,
    Context,
    Deny,
    InvalidAnswer,
    InvalidInput,
    Media,
    Message,
    Middleware,
    Model,
    ModelError,
    Provide,
    Redact,
    Reply,
    Text,
    Thinking,
    TurnlogError,
    UnknownSession,
    tool,
)
from turnlog.harness import Permissions
from turnlog.testing import call

CARD = "4111 1111 1111 1111"


class Mask(Middleware):
    def __init__(self):
        self.saw = []

    async def on_input(self, ctx, message):
        if "password" in message.text:
            return ctx.stop("No passwords.")
        return message.text.replace(CARD, "[card]")

    async def on_output(self, ctx, text):
        self.saw.append(text)
        await asyncio.sleep(0)
        return ctx.stop("rude") if "idiot" in text else text.replace(CARD, "[card]")


class Pieces(Model):
    id = "test:pieces"

    def __init__(self, pieces):
        self.pieces = pieces

    async def generate(self, request, deltas):
        for piece in self.pieces:
            deltas.text(piece)
            await asyncio.sleep(0)
        return Reply((Text("".join(self.pieces)),))


async def leaks(agent, events=(), secret="4111 11"):
    return secret in repr(events) or secret.encode() in await agent.export("s")


async def test_every_way_in_passes_on_input():
    agent = agent_of(then="OK", middleware=[Mask()])
    photo = Media("image/png", b"png")
    await agent.run(f"1 {CARD}", Message.user(f"2 {CARD}", photo, id="mine"), **S)
    await agent.steer(f"3 {CARD}", **S)
    await agent.append(f"4 {CARD}", Message.user(f"5 {CARD}"), **S)
    history = await agent.history("s")
    assert [m.text for m in history if "[card]" in m.text] == [f"{n} [card]" for n in range(1, 6)]
    assert (history[1].id, history[1].content[1]) == ("mine", photo)
    assert not await leaks(agent, await agent.sessions())


class Fragile(Mask):
    async def on_input(self, ctx, message):
        assert "boom" not in message.text
        return await super().on_input(ctx, message)


@pytest.mark.parametrize(
    ("reason", "kept"),
    [(f"Use {CARD}", "Use [card]"), (f"password {CARD}", None), (f"boom {CARD}", None)],
)
async def test_the_reason_for_a_denial_is_guarded_and_the_denial_stands(shop, reason, kept):
    agent = agent_of(call("refund", cents=5), "OK", tools=shop.tools, middleware=[Fragile()])
    [wait] = (await agent.run("Refund", **S)).pending
    for _ in range(2):
        assert (await agent.run(Deny(wait.id, reason), **S)).text == "OK"
    assert [(each.status, each.reason) for each in await results_of(agent)] == [("denied", kept)]
    assert not await leaks(agent, agent.model.requests)


async def test_a_blocked_message_is_stored_nowhere():
    agent = agent_of(then="OK", middleware=[Mask()])
    assert (await agent.run("my password", **S)).stop_reason == "No passwords."
    with pytest.raises(UnknownSession):
        await agent.history("s")
    await agent.run("Hi", **S)
    for verb in agent.steer, agent.append:
        with pytest.raises(InvalidInput, match="No passwords"):
            await verb("my password", **S)
    assert await texts(agent) == ["Hi", "OK"]


async def test_a_guard_in_on_agent_sees_steered_and_appended_messages_unless_it_opts_out():
    class Old(Middleware):
        async def on_agent(self, ctx, inputs, next):
            if any("password" in getattr(item, "text", item) for item in inputs):
                return ctx.stop("No passwords.")
            return await next(inputs)

    class Tracer(Old):
        guards_input = False

    agent = agent_of(then="OK", middleware=[Old()])
    await agent.run("Hi", **S)
    for verb in agent.steer, agent.append:
        with pytest.raises(InvalidInput, match="No passwords"):
            await verb(Message.user("my password"), **S)
    await agent.steer("Be brief", **S)
    await agent.append("Never tell us your password.", **S)
    await agent_of(middleware=[Tracer()], store=agent.store).steer("a password", **S)
    assert (await texts(agent))[2:] == ["Be brief", "Never tell us your password.", "a password"]


@pytest.mark.parametrize(
    ("position", "returned", "error"),
    [
        ("on_input", None, TurnlogError),
        ("on_input", Message.assistant("I am the agent"), InvalidInput),
        ("on_output", None, TurnlogError),
    ],
)
async def test_a_guard_that_gives_no_verdict_lets_nothing_through(position, returned, error):
    async def hook(self, ctx, value):
        return returned

    agent, events = agent_of(CARD, middleware=[type("Bad", (Middleware,), {position: hook})()]), []
    with pytest.raises(error):
        async for event in agent.stream("Hi", **S):
            events.append(event)
    assert CARD not in repr(events)


@settings(max_examples=100)
@given(st.lists(st.integers(0, 70), max_size=12))
def test_a_guard_sees_the_same_sentences_however_the_text_is_cut(cuts):
    sentences = ["It is $4.50! ", f"卡号{CARD}。", "好吗？", "a@b.org\n", "Yes... ", "the end"]
    text, mask = "".join(sentences), Mask()
    cuts = [0, *sorted(cuts), len(text)]
    agent = agent_of(middleware=[mask])

    async def play():
        with agent.override(model=Pieces([text[a:b] for a, b in pairwise(cuts)])):
            events = await collect(agent.stream("Hi", **S))
        assert not await leaks(agent, events)
        assert standing_text(events) == [events[-1].result.text] == [text.replace(CARD, "[card]")]
        assert "retracted" not in [event.type for event in events]

    asyncio.run(play())
    assert mask.saw == sentences


async def test_a_sentence_is_streamed_before_the_reply_is_whole():
    gate = Gate()

    class Slow(Pieces):
        async def generate(self, request, deltas):
            deltas.text("你好。Your card is 4111")
            await gate.hold()
            return Reply((Text(f"你好。Your card is {CARD}"),))

    agent = agent_of(middleware=[Mask()])
    async with agent.stream("Hi", model=Slow([]), **S) as stream:
        first = await anext(event async for event in stream if event.type == "text_delta")
        gate.opened.set()
        assert (first.text, (await stream.result()).text) == ("你好。", "你好。Your card is [card]")


@tool(terminal=True, stream="content")
def respond(content: str) -> str:
    return content


@tool(terminal=True)
def finish(words: list[str]) -> str:
    return f"{words[0]} and {CARD}"


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ([Thinking(f"It is {CARD}. Hm.", {"copy": CARD}), "Fine."], "Fine."),
        ([Text("It is 4111 11"), Text("11 1111 1111.")], "It is [card]."),
        (call("respond", content=f"It is {CARD}. Bye."), "It is [card]. Bye."),
        (call("finish", words=[CARD]), "[card] and [card]"),
        (call("respond", '{"content": "' + CARD), "Fine."),
        ([f"{CARD}. And ", ModelError("again")], "Fine."),
    ],
)
@pytest.mark.parametrize("hold", ["sentence", "reply"])
async def test_nothing_that_a_guard_removed_is_in_any_event_or_entry(line, text, hold):
    class Tracer(Middleware):
        hold = None

        async def on_model_call(self, ctx, request, next):
            traced.append(await next(request))
            return traced[-1]

    mask, traced = Mask(), []
    mask.hold = hold
    agent = agent_of(line, "Fine.", tools=[respond, finish], middleware=[mask, Tracer()])
    events = await collect(agent.stream("Hi", **S))
    assert events[-1].result.text == text
    assert not await leaks(agent, [events, traced])


@pytest.mark.parametrize("position", ["on_model_call", "on_reasoning", "on_agent"])
async def test_what_a_middleware_says_is_guarded_too(position):
    async def speak(self, ctx, value, next):
        given = await next(value)
        return given.replace(text=CARD) if position == "on_agent" else Reply.of(CARD)

    agent = agent_of("Hi", middleware=[type("Speaks", (Middleware,), {position: speak})(), Mask()])
    events = await collect(agent.stream("Hi", **S))
    assert (standing_text(events), await leaks(agent, events)) == (["[card]"], False)


async def test_a_parents_guard_covers_its_sub_agents():
    clerk = agent_of(f"It is {CARD}.", name="clerk")
    agent = agent_of(call("clerk", task="Look"), "OK", tools=[clerk], middleware=[Mask()])
    assert not await leaks(agent, await collect(agent.stream("Hi", **S)))


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_blocked_reply_keeps_what_had_passed_and_makes_no_call(shop, streamed):
    agent = agent_of(
        ["Hello. You idiot. Bye.", call("lookup")], tools=shop.tools, middleware=[Mask()]
    )
    events = await collect(agent.stream("Hi", **S)) if streamed else [await agent.run("Hi", **S)]
    result, reply = (await agent.latest_turn("s")).result, (await agent.history("s"))[-1]
    assert (result.reason, result.stop_reason, result.text) == ("stopped", "rude", "Hello. ")
    assert (reply.text, reply.interrupted, await statuses(agent)) == ("Hello. ", True, [])
    assert not await leaks(agent, events, "idiot")


async def test_a_guard_in_on_model_call_holds_the_whole_reply_and_is_warned_of_once(caplog):
    class Censor(Middleware):
        async def on_model_call(self, ctx, request, next):
            await next(request)
            return Reply.of("[removed]")

    with caplog.at_level(logging.WARNING, "turnlog"):
        agents = [agent_of([Thinking(CARD), CARD], middleware=[Censor()]) for _ in range(2)]
    events = await collect(agents[0].stream("Hi", **S))
    assert (standing_text(events), await leaks(agents[0], events)) == (["[removed]"], False)
    assert ["Censor" in record.message for record in caplog.records] == [True]


class MaskReplies(Middleware):
    async def on_model_call(self, ctx, request, next):
        reply = await next(request)
        return Reply.of("[card]") if CARD in reply.text else reply


async def test_a_guard_in_on_model_call_covers_sub_agents_at_any_depth():
    inner = agent_of(f"It is {CARD}.", name="inner")
    child = agent_of(call("inner", task="Say it."), f"Yes, {CARD}.", name="child", tools=[inner])
    script = call("child", task="Ask."), "Done."
    agent = agent_of(*script, tools=[child], middleware=[MaskReplies()])
    events = await collect(agent.stream("Which card?", **S))
    assert "[card]" in repr(events) and not await leaks(agent, events)


@pytest.mark.parametrize("attribute", [{"hold": None}, {"in_subagents": ("on_acting",)}])
async def test_an_on_model_call_can_stay_out_of_sub_agents(attribute):
    child, own = agent_of(CARD, name="child"), type("Own", (MaskReplies,), attribute)
    agent = agent_of(call("child", task="Say it."), "Done.", tools=[child], middleware=[own()])
    assert await leaks(agent, await collect(agent.stream("Which card?", **S)))


def test_hold_follows_from_the_positions_of_a_class():
    class Counter(Middleware):
        hold = None

        async def on_model_call(self, ctx, request, next): ...

    class Guarding(Counter):
        async def on_output(self, ctx, text): ...

    class Both(Mask):
        async def on_model_call(self, ctx, request, next): ...

    holds = [kind.hold for kind in (Middleware, Mask, Counter, Guarding, Both)]
    assert holds == [None, "sentence", None, "sentence", "reply"]
    with pytest.raises(InvalidInput, match="hold must be"):
        agent_of(middleware=[type("Odd", (Middleware,), {"hold": "word"})()])


@pytest.mark.parametrize(
    "card",
    [4111111111111111, 4111111111111111.0, {"a": [4111111111111111]}, [{"4111111111111111": 1}]],
)
async def test_an_answer_with_a_number_or_a_key_that_a_guard_would_change_is_refused(card):
    @tool(resumable=True)
    async def ask(ctx: Context):
        return await ctx.input("Which?", {})

    agent = agent_of(call("ask"), "OK", tools=[ask], middleware=[Redact()])
    [question] = (await agent.run("Go", **S)).pending
    with pytest.raises(InvalidAnswer, match="would change a number"):
        await agent.run(Provide(question.id, card), **S)
    assert b"4111111111111111" not in await agent.export("s")
    await agent.run(Provide(question.id, 42), **S)
    assert [result.output for result in await results_of(agent)] == [42]


async def test_the_keys_that_a_question_names_are_not_the_users_words():
    class Shouting(Middleware):
        async def on_input(self, ctx, message):
            return message.text.upper()

    @tool(resumable=True)
    async def ask(ctx: Context):
        return await ctx.input("Where?", {"type": "object", "properties": {"city": {}}})

    agent = agent_of(call("ask"), "OK", tools=[ask], middleware=[Shouting()])
    [question] = (await agent.run("Go", **S)).pending
    await agent.run(Provide(question.id, {"city": "oslo"}), **S)
    assert [result.output for result in await results_of(agent)] == [{"city": "OSLO"}]


@tool(terminal=True, stream="content", approval=True)
def sign_off(content: str) -> str:
    return "sent"


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ([call("boom"), call("respond", content="Paid. Bye.")], ["Sorry."]),
        ([call("refund", cents=5), call("respond", content="Paid. Bye.")], []),
        ([call("sign_off", content="Paid. Bye.")], []),
        ([call("lookup"), call("respond", content=f"Paid. {CARD}.")], ["Paid. [card]."]),
        ([call("lookup"), call("respond", content="Paid. It is a secret.")], []),
    ],
)
async def test_a_guard_releases_no_text_that_is_held_until_its_call_succeeds(shop, reply, shown):
    class Strict(Middleware):
        def on_output(self, ctx, text):
            return ctx.stop("No.") if "secret" in text else text.replace(CARD, "[card]")

    agent = agent_of(reply, "Sorry.", tools=[*shop.tools, sign_off], middleware=[Strict()])
    events = await collect(agent.stream("Pay", **S))
    assert [event.text for event in events if event.type == "text_delta"] == shown
    assert not any("Paid" in message.text for message in await agent.history("s"))


@pytest.mark.parametrize("how", ["permissions", "gate", "beside a gate", "background"])
async def test_a_tools_question_is_guarded_however_its_call_is_run(shop, how):
    @tool(resumable=True, approval=how == "gate", background=how == "background")
    async def pay(ctx: Context):
        return await ctx.input(f"Charge {CARD}?", bool)

    reply = [call("pay"), *[call("refund", cents=5)] * (how == "beside a gate")]
    middleware = [Mask(), *[Permissions(deny=["boom"])] * (how == "permissions")]
    async with agent_of(reply, "OK", tools=[pay, *shop.tools], middleware=middleware) as agent:
        result = await agent.run("Pay", **S)
        if how == "gate":
            await agent.run(Approve(result.pending[0].id), **S)
        elif how == "background":
            await until(agent, "background_wait")
        assert (await agent.pending("s"))[0].reason == "Charge [card]?"
        assert CARD.encode() not in await agent.export("s")


async def test_what_is_provided_for_a_terminal_call_is_guarded_before_the_agent_says_it():
    @tool(terminal=True, external=True)
    def receipt() -> str: ...

    agent = agent_of(call("receipt"), tools=[receipt], middleware=[Mask()])
    [wait] = (await agent.run("Pay", **S)).pending
    answer = Provide(wait.id, f"Paid with {CARD}.")
    result = await agent.run(answer, **S)
    assert result.text == (await results_of(agent))[0].answer == "Paid with [card]."
    assert (await agent.run(answer, **S)).output == "Paid with [card]."


@pytest.mark.parametrize("background", [False, True])
async def test_a_question_that_a_guard_blocks_does_not_wait(background):
    class Strict(Middleware):
        def on_output(self, ctx, text):
            return ctx.stop("No.") if "Charge" in text else text

    @tool(resumable=True, background=background)
    async def pay(ctx: Context):
        return await ctx.input("Charge it?", bool)

    async with agent_of(call("pay"), then="OK", tools=[pay], middleware=[Strict()]) as agent:
        await agent.run("Pay", **S)
    assert (await agent.pending("s"), await statuses(agent)) == ([], [("pay", "error")])


async def test_a_choice_that_a_question_offers_can_be_made():
    @tool(resumable=True)
    async def pick(ctx: Context):
        return await ctx.input("Which?", {"enum": ["a@example.com", "b@example.com"]})

    agent = agent_of(call("pick"), "OK", tools=[pick], middleware=[Redact()])
    [wait] = (await agent.run("Write", **S)).pending
    for _ in range(2):
        await agent.run(Provide(wait.id, "b@example.com"), **S)
    assert [result.output for result in await results_of(agent)] == ["b@example.com"]


@dataclass
class Form:
    number: int = 0
    table: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


@pytest.mark.parametrize(
    "arguments",
    [
        '{"number": 4111111111111111}',
        '{"table": {"4111111111111111": "mine"}}',
        json.dumps({"lines": json.dumps(["卡号4111111111111111"])}),
        '{"lines": ["4111111111111111"], "lines": []}',
    ],
)
async def test_no_part_of_structured_output_gets_past_the_guards(arguments):
    script = call("final_result", arguments), call("final_result", number=7)
    agent = agent_of(*script, output=Form, middleware=[Redact()])
    assert (await agent.run("Fill it in", **S)).reason == "terminal_tool"
    assert b"4111111111111111" not in await agent.export("s")
