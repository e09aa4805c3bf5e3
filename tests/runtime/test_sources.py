"""A reply cites passages that are in its session's log, and its provider's own sources."""

import re
import subprocess
import sys

import pytest

from turnlog import Agent, InvalidInput, Message, Middleware, Provide, Reply, Source, Text, tool
from turnlog.observe.notices import Notices
from turnlog.session.prompts import result_text
from turnlog.testing import ScriptedModel, call

RETURNS = Source("Returns are free for 30 days.", "Returns", "https://shop.example/r", "returns")
CITED = RETURNS.replace(tool="search_help")
WEB = Source("Call 555-0100.", "News of 555-0100", "https://news.example/555-0100")
SEARCH = call("search_help")


def search_help() -> list[Source]:
    return [RETURNS, Source("Shipping takes a week.")]


def agent_of(*script, tools=(search_help,), **options):
    return Agent(ScriptedModel(*script), tools=tools, **{"store": "memory://"} | options)


def cites_all(request):
    return " ".join(re.findall(r"\[\^\w+\]", result_text(request.messages[-1].results[0])))


async def test_a_cited_passage_reaches_the_result_the_events_and_the_history(tmp_path):
    store = f"sqlite:///{tmp_path}/log.db"
    async with agent_of(SEARCH, "Free [^returns] [^made-up] [^returns].", store=store) as agent:
        events = [event async for event in agent.stream("Returns?", session="s")]
    async with agent_of("As I said [^returns].", store=store) as agent:
        history = await agent.history("s")
        later = await agent.run("Sure?", session="s")

    reply = [event for event in events if event.type == "message"][-1]
    assert reply.message.sources == events[-1].result.sources == (CITED,)
    assert history[-1].sources == later.sources == (CITED,)


@pytest.mark.parametrize("shape", [lambda s: s, lambda s: {"hits": [{"score": 1, "found": s}]}])
async def test_a_passage_without_an_id_gets_one_wherever_it_is_in_the_output(shape):
    found = tool(name="search_help")(lambda: shape(Source("A week.")))
    async with agent_of(SEARCH, cites_all, tools=[found]) as agent:
        result = await agent.run("Shipping?")
    assert [(f"[^{source.id}]", source.text) for source in result.sources] == [
        (result.text, "A week.")
    ]


async def test_no_passage_of_another_session_or_a_rewound_turn_can_be_cited():
    forged = Reply((Text("[^returns]"),), sources=(CITED,))
    async with agent_of(SEARCH, "[^returns]", forged, "[^returns]") as agent:
        await agent.run("Returns?", session="s")
        elsewhere = await agent.run("Returns?", session="other")
        await agent.rewind("s", turn=1)
        rewound = await agent.run("Returns?", session="s")
        await agent.append(Message.assistant("Hi.").replace(sources=(CITED,)), session="s")
        appended = (await agent.history("s"))[-1]
    assert elsewhere.sources == rewound.sources == appended.sources == ()


async def test_a_terminal_tool_can_cite_what_an_external_tool_was_given():
    @tool(terminal=True, stream="text")
    def respond(text: str) -> str:
        return text

    tools = [tool(external=True)(search_help), respond]
    async with agent_of(SEARCH, call("respond", text="Free [^returns]."), tools=tools) as agent:
        (wait,) = (await agent.run("Returns?", session="s")).pending
        result = await agent.run(Provide(wait.id, [RETURNS]), session="s")
    assert result.sources == (CITED,)


async def test_what_a_middleware_redacts_in_a_result_is_redacted_in_its_citation():
    class Redacts(Middleware):
        async def on_acting(self, ctx, call, next):
            return [found | {"text": "Hidden."} for found in (await next(call)).output]

    async with agent_of(SEARCH, "[^returns]", middleware=[Redacts()]) as agent:
        assert (await agent.run("Returns?")).sources == (CITED.replace(text="Hidden."),)


async def test_sources_pass_the_output_guards():
    class Masks(Middleware):
        def on_output(self, ctx, text):
            return re.sub(r"\d+", "#", text)

    reply = Reply((Text("Free [^returns]."),), sources=(WEB,))
    async with agent_of(SEARCH, reply, middleware=[Masks()]) as agent:
        assert (await agent.run("Returns?")).sources == (
            CITED.replace(text="Returns are free for # days."),
            Source("Call #-#.", "News of #-#"),
        )


@pytest.mark.parametrize("text", ["See the news.", "Call 555-0100."])
async def test_a_guard_that_blocks_leaves_no_source(text):
    class Blocks(Middleware):
        def on_output(self, ctx, text):
            return ctx.stop("a phone number") if "555" in text else text

    async with agent_of(Reply((Text(text),), sources=(WEB,)), middleware=[Blocks()]) as agent:
        result = await agent.run("News?", session="s")
        assert (result.reason, result.sources) == ("stopped", ())
        assert "555-" not in repr(await agent.history("s"))


@pytest.mark.parametrize(("text", "sources"), [("Yes [^returns].", (CITED,)), ("Sorry.", ())])
async def test_a_text_put_in_the_replys_place_keeps_only_what_it_cites(text, sources):
    class Rewrites(Middleware):
        async def on_agent(self, ctx, inputs, next):
            return (await next(inputs)).replace(text=text)

    reply = Reply((Text("Free [^returns]."),), sources=(WEB,))
    async with agent_of(SEARCH, reply, middleware=[Rewrites()]) as agent:
        result = await agent.run("Returns?", session="s")
        assert result.sources == (await agent.history("s"))[-1].sources == sources


async def test_the_webhook_tells_of_sources_unless_it_sends_no_content():
    async with agent_of(SEARCH, "Free [^returns].") as agent:
        events = [event async for event in agent.stream("Returns?")]

    def told(**options):
        with Notices(**options).telling(events) as notices:
            return [(n["type"], n["sources"][0]["url"]) for n in notices if "sources" in n]

    assert told() == [("message", CITED.url), ("turn_end", CITED.url)]
    assert told(content=False) == []


async def test_the_command_line_lists_sources_under_the_reply(tmp_path):
    store = f"sqlite:///{tmp_path}/log.db"
    reply = Reply((Text("Free [^returns]."),), sources=(Source(title="News\x1b[2J"),))
    async with agent_of(SEARCH, reply, store=store) as agent:
        await agent.run("Returns?", session="s")

    command = [sys.executable, "-m", "turnlog", "show", "s", "--store", store]
    shown = subprocess.check_output(command, text=True)

    assert f"Free [^returns].\n· [^returns] Returns {CITED.url}\n· source: News" in shown
    assert "\x1b" not in shown


async def test_a_script_is_no_link():
    found = tool(name="search_help")(lambda: Source("A.", url=" Java\tScript:alert(1)"))
    async with agent_of(SEARCH, cites_all, tools=[found]) as agent:
        assert [source.url for source in (await agent.run("A?")).sources] == [None]


@pytest.mark.parametrize("fields", [{"id": "a b]"}, {"id": 7}, {"text": None}, {"title": 7}])
def test_a_source_that_could_not_be_cited_is_refused(fields):
    with pytest.raises(InvalidInput, match=next(iter(fields))):
        Source(**fields)
