"""Compaction shortens what the model sees, and never breaks the next request or the history."""

import asyncio
import re

import pytest

from tests.models.mock import PROTOCOLS, Call, Fail, MockProvider, Say, Think
from turnlog import (
    Agent,
    Approve,
    InvalidInput,
    Key,
    Media,
    Message,
    Middleware,
    ModelError,
    Reply,
    Settings,
    Text,
    Usage,
    result_text,
    tool,
)
from turnlog.harness import Compaction
from turnlog.testing import ScriptedModel, call

WORDS = "word " * 80  # 100 tokens


def echo(text: str, times: int = 1) -> str:
    """Repeat the text."""
    return text * times


def model(*steps, then="Fine.", summary="SUMMARY", window=None):
    """Gives `steps` in order and `summary` for each summary, and overflows past `window`."""
    script = list(steps)

    def answer(request):
        if window and len(shown(request)) > window:
            return ModelError("The prompt is too long.", "overflow", status=400)
        line = summary if request.purpose == "summary" else script.pop(0) if script else then
        return line(request) if callable(line) else line

    return ScriptedModel(then=answer)


def agent_with(model, max_tokens, **options):
    options = {"tools": [echo], "store": "memory://"} | options
    return Agent(model, middleware=[Compaction(max_tokens=max_tokens)], **options)


def shown(request):
    return "\n".join(m.text + "".join(map(result_text, m.results)) for m in request.messages)


def asked(agent, purpose):
    return [request for request in agent.model.requests if request.purpose == purpose]


async def summaries(agent, **where):
    return [e.summary for e in await agent.events("s", **where) if e.type == "compacted"]


async def chat(agent, turns, text=WORDS):
    for n in range(turns):
        await agent.run(f"turn {n}: {text}", session="s")


async def test_below_the_budget_nothing_changes():
    agent = agent_with(model(), 5000)
    await chat(agent, 10)
    assert asked(agent, "step")[-1].messages == (await agent.history("s"))[:-1]
    assert not asked(agent, "summary")


async def test_requests_stay_within_the_budget_and_history_stays_whole():
    agent = agent_with(model(), 1000)
    await chat(agent, 40)
    assert max(len(shown(request)) for request in asked(agent, "step")) <= 4 * 1000
    assert 4 <= len(await summaries(agent)) == len(asked(agent, "summary")) <= 8
    assert len(await agent.history("s")) == 80
    read = "".join(map(shown, [*asked(agent, "summary"), asked(agent, "step")[-1]]))
    assert re.findall(r"turn (\d+):", read) == [str(n) for n in range(40)]
    assert "SUMMARY" in shown(asked(agent, "summary")[1])


async def test_at_every_limit_a_group_of_calls_is_kept_whole_or_summarised_whole():
    outcomes = set()
    for limit in [*range(1, 300, 7), *range(300, 2400, 13)]:
        calls = [call("echo", text=letter, times=100) for letter in "ABC"]
        agent = agent_with(model("Yes.", calls, "Done."), limit)
        await agent.run(WORDS * 15, session="s")
        await agent.run("Three at once.", session="s")
        before = (await agent.store.read(Key("default", "s"), 0, 999)).entries
        await agent.run(WORDS, session="s")
        kept = [r.output[0] for m in asked(agent, "step")[-1].messages for r in m.results]
        read = "".join(map(shown, asked(agent, "summary")))
        summarised = re.findall(r"result of echo: (.)", read)
        assert sorted([kept, summarised]) == [[], ["A", "B", "C"]]
        assert (await agent.store.read(Key("default", "s"), 0, len(before))).entries == before
        outcomes.add((bool(read), bool(kept)))
    assert outcomes == {(False, True), (True, True), (True, False)}


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_every_protocol_takes_the_summary_request_and_the_ones_after_it(protocol):
    def answer(request):
        if b"Write the summary now" in request.raw:
            assert not {"tools", "tool_choice", "response_format"} & request.body.keys()
            return "SUMMARY"
        if request.number < 12:
            return Say(Think("Hm."), Call("echo", {"text": "x", "times": 600}))
        return "Done."

    with MockProvider(default=answer) as provider:
        settings = Settings(tool_choice="auto")
        remote = provider.model(protocol, api_key="key")
        async with agent_with(remote, 900, settings=settings) as agent:
            assert (await agent.run("Go.", session="s")).text == "Done."
            assert len(await summaries(agent)) >= 2


async def test_a_summary_is_asked_for_as_plain_text():
    def answer(request):
        structured = "response_format" in request.body
        is_summary = b"Write the summary now" in request.raw
        return Fail(400) if structured and is_summary else "SUMMARY" if is_summary else "{}"

    settings = Settings(extra={"response_format": {"type": "json_object"}})
    with MockProvider(default=answer) as provider:
        async with agent_with(provider.model(api_key="key"), 600, settings=settings) as agent:
            await chat(agent, 7)
            assert await summaries(agent) == ["SUMMARY"]


@pytest.mark.parametrize(
    "failure",
    [
        ModelError("No.", "bad_request", status=400),
        " \n",
        call("echo", text="x"),
        Reply((Text("The user asked"),), finish="length"),
    ],
)
async def test_a_failed_summary_is_reported_and_loses_nothing(failure, caplog):
    agent = agent_with(model(summary=failure), 600)
    await chat(agent, 40)
    assert await summaries(agent) == []
    assert asked(agent, "step")[-1].messages == (await agent.history("s"))[:-1]
    assert caplog.text.count("The summary for session 's' failed") == len(asked(agent, "summary"))
    assert 2 <= len(asked(agent, "summary")) <= 7


async def test_a_cancel_during_the_summary_stores_none():
    began = asyncio.Event()

    async def hang():
        began.set()
        await asyncio.Event().wait()

    agent = agent_with(model(summary=lambda _: hang()), 600)
    await chat(agent, 1, WORDS * 4)
    turn = await agent.start(WORDS * 2, session="s")
    await began.wait()
    await agent.cancel("s")
    await agent.aclose()
    assert (await agent.run(session=turn.session)).reason == "cancelled"
    assert await summaries(agent) == []
    assert len(await agent.history("s")) == 3


async def test_an_overflow_compacts_though_the_budget_is_not_reached():
    agent = agent_with(model(window=3000), 100_000)
    await chat(agent, 30)
    assert len(await summaries(agent)) >= 4
    assert len(await agent.history("s")) == 60


async def test_a_summary_request_that_overflows_goes_in_pieces():
    taken = []

    def summary(request):
        taken.append(shown(request))
        return f"SUMMARY {len(taken)}"

    agent = agent_with(model(summary=summary, window=3000), 100_000)
    for n in range(30):
        await agent.append(Message.user(f"turn {n}: {WORDS}"), "Fine.", session="s")
    assert (await agent.run("Go on.", session="s")).text == "Fine."
    pieces = [re.search(r"<conversation>\n(.*)\n</conv", text, re.S)[1] for text in taken]
    read = "".join(pieces) + shown(asked(agent, "step")[-1])
    assert re.findall(r"turn (\d+):", read) == [str(n) for n in range(30)]
    assert "SUMMARY 1" in taken[1]


async def test_an_overflow_with_a_failed_summary_fails_the_turn_which_can_be_retried():
    lines = [ModelError("No.", "quota"), "SUMMARY"]
    agent = agent_with(model(summary=lambda _: lines.pop(0), window=1000), 100_000)
    with pytest.raises(ModelError, match="too long"):
        await chat(agent, 3)
    assert (await agent.run(session="s")).text == "Fine."
    assert "turn 2:" in shown(asked(agent, "step")[-1])


async def test_a_summary_that_fails_for_a_while_costs_no_message():
    lines = [ModelError("No.", "quota"), "SUMMARY"]
    agent = agent_with(model(summary=lambda _: lines.pop(0), window=1000), 100_000)
    with pytest.raises(ModelError, match="summary to make room failed") as raised:
        await chat(agent, 3)
    assert raised.value.kind == "quota"
    await agent.run("Hello?", session="s")
    assert "turn 2:" in shown(asked(agent, "step")[-1])


@pytest.mark.parametrize("how", ["before", "after", "on_model_call", "run", "function"])
async def test_summaries_go_to_the_tenants_model_however_it_was_chosen(how):
    class ForSteps(Middleware):
        async def on_reasoning(self, ctx, request, next):
            return await next(request.replace(model=private) if request.tools else request)

    class ForCalls(Middleware):
        hold = None

        async def on_model_call(self, ctx, request, next):
            return await next(request.replace(model=private))

    shared, private, compaction = model(), model(), Compaction(600)
    middleware = {
        "before": [ForSteps(), compaction],
        "after": [compaction, ForSteps()],
        "on_model_call": [compaction, ForCalls()],
    }.get(how, [compaction])
    chosen = (lambda ctx: private) if how == "function" else shared
    agent = Agent(chosen, middleware=middleware, store="memory://")
    for _ in range(8):
        await agent.run(WORDS, session="s", model=private if how == "run" else None)
    assert await summaries(agent) and shared.requests == []


async def test_a_reply_that_a_middleware_gives_in_the_models_place_is_never_the_summary():
    class Canned(Middleware):
        async def on_reasoning(self, ctx, request, next):
            is_off_topic = "poem" in request.messages[-1].text
            return Reply.of("I only do refunds.") if is_off_topic else await next(request)

    agent = Agent(model(), middleware=[Compaction(600), Canned()], store="memory://")
    await agent.run("A poem, please.", session="s")
    await chat(agent, 7)
    assert await summaries(agent) == ["SUMMARY"]


async def test_a_message_too_large_for_the_model_does_not_wedge_the_session():
    agent = agent_with(model(window=3000), 100_000)
    with pytest.raises(ModelError, match="too long"):
        await agent.run(WORDS * 20, session="s")
    assert not asked(agent, "summary")
    assert (await agent.run("Sorry.", session="s")).text == "Fine."


async def test_a_result_too_large_for_the_model_is_summarised():
    agent = agent_with(model(call("echo", text=WORDS, times=20), window=3000), 100_000)
    assert (await agent.run("Look it up.", session="s")).text == "Fine."
    assert shown(asked(agent, "step")[-1]).endswith("\nLook it up.")


@pytest.mark.parametrize("instructions", ["", WORDS * 10])
async def test_a_budget_that_cannot_be_met_does_not_summarise_at_every_step(instructions):
    agent = agent_with(model(), 20, instructions=instructions)
    await chat(agent, 40)
    assert 5 <= len(asked(agent, "summary")) <= 10


async def test_the_latest_message_survives_every_summary_of_a_long_turn():
    task = "把 订单 A-4417 退掉。\n\n  Keep this exactly."
    agent = agent_with(model(*[call("echo", text=WORDS)] * 30), 1000)
    await agent.run(task, "And this.", session="s")
    assert len(await summaries(agent)) > 3
    assert all(shown(r).count(f"{task}\nAnd this.") == 1 for r in asked(agent, "step"))
    await chat(agent, 10)
    assert task not in shown(asked(agent, "step")[-1])


async def test_the_latest_attachment_is_not_summarised_away():
    photo = Media("image/png", b"png")
    agent = agent_with(model("Fine.", *[call("echo", text=WORDS)] * 10), 2500)
    await agent.run(WORDS * 9, session="s")
    await agent.run("What is this?", photo, session="s")
    assert len(await summaries(agent)) == 1
    assert any(photo in message.content for message in asked(agent, "step")[-1].messages)


async def test_chinese_counts_about_a_token_a_character():
    agent = agent_with(model(), 1000)
    await chat(agent, 20, "请帮我查一下订单状态" * 10)
    assert max(len(shown(request)) for request in asked(agent, "step")) <= 1000


async def test_the_providers_count_overrides_a_low_estimate():
    agent = agent_with(model("One.", Reply((Text("Two."),), Usage(9000, 5))), 5000)
    await chat(agent, 4)
    assert [r.purpose for r in agent.model.requests] == ["step", "step", "summary", "step", "step"]


async def test_between_compactions_each_request_begins_with_the_one_before(sqlite_url):
    scripted = model(*[call("echo", text=WORDS, times=9), "Done."] * 10)
    for n in range(10):  # a new agent has nothing cached
        async with agent_with(scripted, 2000, store=sqlite_url) as agent:
            await agent.run(f"turn {n}", session="s")
    pairs = zip(scripted.requests, scripted.requests[1:], strict=False)
    steps = [(a, b) for a, b in pairs if a.purpose == b.purpose == "step"]
    assert 10 < len(steps) < 19
    assert all(b.messages[: len(a.messages)] == a.messages for a, b in steps)


async def test_a_waiting_call_is_left_alone():
    agent = agent_with(
        model("Fine.", call("echo", text="x")), 10, tools=[tool(echo, approval=True)]
    )
    await chat(agent, 2)
    [wait], before = await agent.pending("s"), len(agent.model.requests)
    await agent.run(WORDS, session="s", if_pending="queue")
    assert (await agent.pending("s"), len(agent.model.requests)) == ([wait], before)
    assert (await agent.run(Approve(wait.id), session="s")).text == "Fine."


async def test_what_an_outer_middleware_hides_stays_out_of_the_summary_request():
    class Redact(Middleware):
        async def on_reasoning(self, ctx, request, next):
            messages = [
                m.replace(content=(Text(m.text.replace("word", "****")),)) for m in request.messages
            ]
            return await next(request.replace(messages=[Message.user("Examples."), *messages]))

    agent = Agent(model(), middleware=[Redact(), Compaction(800)], store="memory://")
    await chat(agent, 12)
    assert not any("word" in shown(request) for request in agent.model.requests)
    read = "".join(map(shown, [*asked(agent, "summary"), asked(agent, "step")[-1]]))
    assert re.findall(r"turn (\d+):", read) == [str(n) for n in range(12)]


async def test_another_model_writes_the_summary_and_its_tokens_are_counted():
    small = ScriptedModel(then="SHORT")
    agent = Agent(model(), middleware=[Compaction(500, model=small)], store="memory://")
    await chat(agent, 1, WORDS * 4)
    assert (await agent.run(WORDS, session="s")).usage.requests == 2
    assert await summaries(agent) == ["SHORT"]


async def test_a_subagent_compacts_its_own_log():
    child = agent_with(model(*[call("echo", text=WORDS)] * 10), 800, name="child")
    agent = Agent(model(call("child", task="Work.")), tools=[child], store="memory://")
    await agent.run("Go.", session="s")
    [delegation] = (await agent.history("s"))[1].calls
    assert await summaries(agent, child=delegation.id)
    assert await summaries(agent) == []


@pytest.mark.parametrize("line", ["line {}\n", "第{}行🙂\n"])
async def test_a_large_result_is_stored_whole_shown_in_part_and_read_in_pages(line):
    document, pages = "".join(map(line.format, range(3000))), []

    def read_on(request):
        text = result_text(request.messages[-1].results[0])
        note = re.search(r'\n\[\d+ characters.*id="(.+)", offset=(\d+)\)\]', text)
        pages.append(text[: note.start()] if note else text)
        return call("read_result", id=note[1], offset=int(note[2])) if note else "Read."

    fetch = tool(lambda: document, name="fetch")
    agent = agent_with(model(call("fetch"), then=read_on), 4000, tools=[fetch])
    assert (await agent.run("Read it.", session="s")).text == "Read."
    assert "".join(pages) == document
    assert await summaries(agent)  # so later pages came from the history
    assert (await agent.history("s"))[2].results[0].output == document


async def test_the_results_of_one_step_share_the_limit_and_small_ones_stay_whole():
    calls = [call("echo", text="small"), *[call("echo", text=WORDS, times=9)] * 5]
    agent = agent_with(model(calls), 4000)
    await agent.run("Go.", session="s")
    small, *large = asked(agent, "step")[-1].messages[-1].results
    assert small.output == "small"
    assert 2000 < sum(len(result.output) for result in large) <= 4000


async def test_reading_what_is_not_there_says_so():
    def past_the_end(request):
        return call("read_result", id=request.messages[-1].results[0].id, offset=9999)

    agent = agent_with(model(call("read_result", id="call_0"), past_the_end), 4000)
    await agent.run("Go.", session="s")
    assert re.search(
        "No result has the id.*The offset is 9999", shown(asked(agent, "step")[-1]), re.S
    )


@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"max_tokens": "8k"}, {"model": "a:b"}])
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        Compaction(**options)
