"""No span holds what a guard removed, wherever the guard stands and however it is listed."""

import asyncio
import json

import pytest

from tests.kit import S, agent_of
from tests.observe.sinks import Telemetry
from turnlog import Message, Middleware, Reply, tool
from turnlog.testing import call

CARD = "4111111111111111"
SAID, MASKED = f"It is {CARD}.", "It is [card]."


def mask(text):
    return text.replace(CARD, "[card]")


class OnOutput(Middleware):
    async def on_output(self, ctx, text):
        return mask(text)


class AfterAgent(Middleware):
    async def on_agent(self, ctx, inputs, next):
        result = await next(inputs)
        return result.replace(text=mask(result.text))


class AfterModel(Middleware):
    async def on_model_call(self, ctx, request, next):
        reply = await next(request)
        return reply.replace(content=Reply.of(mask(reply.text)).content)


class AfterReasoning(Middleware):
    on_reasoning = AfterModel.on_model_call


class AsksAgain(Middleware):
    async def on_model_call(self, ctx, request, next):
        if CARD not in (reply := await next(request)).text:
            return reply
        quoted = [Message.assistant(reply.text), Message.user(f"Leave out {CARD}.")]
        return await next(request.replace(messages=[*request.messages, *quoted]))


class AsksAJudge(Middleware):
    async def on_reasoning(self, ctx, request, next):
        text = (await next(request)).text
        question = request.replace(system=text, messages=[Message.user(text)], purpose="judge")
        return Reply.of(mask((await ctx.ask(question)).text))


class OnInput(Middleware):
    async def on_input(self, ctx, message):
        return mask(message.text)


class BeforeAgent(Middleware):
    async def on_agent(self, ctx, inputs, next):
        return await next([mask(each) for each in inputs])


class BeforeModel(Middleware):
    async def on_model_call(self, ctx, request, next):
        messages = [m.replace(content=Reply.of(mask(m.text)).content) for m in request.messages]
        return await next(request.replace(messages=messages))


class Blocks(Middleware):
    async def on_model_call(self, ctx, request, next):
        await next(request)
        ctx.stop("a card number")


@pytest.fixture(params=["tracer first", "tracer last"])
def traced(request):
    """Runs two turns, so that the first is in a prompt, and gives the spans as text."""

    async def run(guard, message, *script, **options):
        otel = Telemetry()
        middleware = [otel.middleware(content=True), guard][
            :: 1 if "first" in request.param else -1
        ]
        async with agent_of(*script, then="Bye.", middleware=middleware, **options) as agent:
            result = await agent.run(message, **S)
            await agent.run("Thanks.", **S)
        assert [span.name for span in otel.spans() if CARD in span.to_json()] == []
        assert len(otel.spans("invoke_agent")) == 2
        assert len(otel.spans("chat")) == len(agent.model.requests)
        return otel, result

    return run


def texts(span, attribute):
    messages = json.loads(span.attributes.get(f"gen_ai.{attribute}.messages", "[]"))
    return [part.get("content") for message in messages for part in message["parts"]]


@pytest.mark.parametrize(
    ("guard", "script", "outputs"),
    [
        (OnOutput, [SAID], [[MASKED]]),
        (AfterAgent, [SAID], [[MASKED]]),
        (AfterModel, [SAID], [[MASKED]]),
        (AfterReasoning, [SAID], [[MASKED]]),
        (AsksAgain, [SAID, MASKED], [[], [MASKED]]),
        (AsksAJudge, [SAID, SAID], [[MASKED], []]),
        (Blocks, [SAID], [[]]),
    ],
)
async def test_a_reply_is_traced_as_it_was_committed(traced, guard, script, outputs):
    otel, _ = await traced(guard(), "Which card?", *script)
    assert [texts(span, "output") for span in otel.spans("chat")[: len(script)]] == outputs


@pytest.mark.parametrize("guard", [OnInput, BeforeAgent, BeforeModel])
async def test_a_prompt_is_traced_as_it_was_sent(traced, guard):
    otel, _ = await traced(guard(), SAID, "Noted.")
    assert texts(otel.spans("chat")[1], "input") == [MASKED, "Noted.", "Thanks."]


@pytest.mark.parametrize("stream", ["text", None])
@pytest.mark.parametrize("guard", [OnOutput, AfterAgent])
async def test_a_terminal_tools_words_are_traced_as_the_turn_ended_with_them(traced, guard, stream):
    @tool(terminal=True, stream=stream)
    def say(text: str) -> str:
        return text

    otel, result = await traced(guard(), "Which card?", call("say", text=SAID), tools=[say])
    assert texts(otel.spans("invoke_agent")[0], "output") == [result.text] == [MASKED]
    assert otel.spans("execute_tool")[0].attributes["turnlog.tool.status"] == "ok"


async def test_a_guard_that_is_still_at_work_when_the_terminal_call_is_committed(traced):
    committed = asyncio.Event()

    class Slow(Middleware):
        async def on_agent(self, ctx, inputs, next):
            result = await next(inputs)
            await committed.wait()
            return result.replace(text=mask(result.text))

        def on_event(self, ctx, event):
            if event.type == "tool_result":
                committed.set()

    say = tool(lambda: SAID, name="say", terminal=True)
    otel, _ = await traced(Slow(), "Which card?", call("say"), tools=[say])
    assert texts(otel.spans("invoke_agent")[0], "output") == [MASKED]


async def test_tracing_holds_no_text_back():
    otel, seen = Telemetry(), []

    class Watch(Middleware):
        hold = None

        async def on_model_call(self, ctx, request, next):
            reply = await next(request)
            await streamed.wait()
            return reply

    streamed = asyncio.Event()
    async with agent_of("Hello there.", middleware=[otel.middleware(), Watch()]) as agent:
        async for event in agent.stream("Hi", **S):
            if event.type == "text_delta":
                seen.append(event.text)
                streamed.set()
        await agent.append("A note.", **S)
    assert "".join(seen) == "Hello there."
    assert len(otel.spans("invoke_agent")) == 1  # an appended message is no run


@pytest.mark.parametrize("order", [1, -1])
async def test_a_call_is_traced_with_the_arguments_that_it_ran_with(order):
    class Mask(Middleware):
        async def on_acting(self, ctx, call, next):
            return await next(call.replace(args={"text": mask(call.args["text"])}))

    otel, note = Telemetry(), tool(lambda text: text, name="note")
    middleware = [otel.middleware(content=True), Mask()][::order]
    await agent_of(call("note", text=SAID), "Done.", tools=[note], middleware=middleware).run("Hi")
    [span] = otel.spans("execute_tool")
    assert json.loads(span.attributes["gen_ai.tool.call.arguments"]) == {"text": MASKED}
