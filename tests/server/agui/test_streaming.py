"""What the real client shows of text, reasoning, calls, failures and sub-agents."""

import json

import pytest

from tests.kit import Gate, agent_of
from tests.server.agui.tabs import post, resolved, user
from turnlog import Context, Media, Middleware, ModelError, Source, Thinking
from turnlog.server import Policy
from turnlog.server.agui import current_input
from turnlog.testing import call

AWKWARD = '你好 100%s 🙂\n\ndata: {"type":"RUN_ERROR"}\r\n\n\u2028\x00'


async def test_text_streams_in_pieces_and_stays_text(chat):
    _, tab = await chat(AWKWARD)
    run = await tab.say("Hi")
    assert tab.chat == ["Hi", AWKWARD]
    assert len(run.of("TEXT_MESSAGE_CONTENT")) > 1
    assert run.outcome == {"type": "success"}
    assert run[-1]["usage"][0]["outputTokens"] > 0
    assert "MESSAGES_SNAPSHOT" not in run.types


async def test_text_after_a_call_opens_a_new_message(chat):
    _, tab = await chat(["Looking", call("lookup", order="B2"), "Wait"], "Shipped", "Bye")
    run = await tab.say("Where?")
    assert len({event["messageId"] for event in run.of("TEXT_MESSAGE_START")}) == 3
    assert tab.chat == ["Where?", "Looking", "Wait", "Shipped"]
    assert json.loads(tab.messages[1]["toolCalls"][0]["function"]["arguments"]) == {"order": "B2"}
    assert [event["content"] for event in run.of("TOOL_CALL_RESULT")] == ["B2 shipped"]
    assert "MESSAGES_SNAPSHOT" not in run.types + (await tab.say("Thanks")).types


@pytest.mark.parametrize("name", ["boss", "mei"])
@pytest.mark.parametrize("tool", ["respond", "sign_off"])
async def test_a_terminal_tools_answer_is_the_assistants_reply(chat, shop, name, tool):
    sign_off = shop.respond.replace(name="sign_off", stream=None)
    _, tab = await chat(call(tool, content="All done here"), name=name, tools=[sign_off])
    await tab.say("Hi")
    shown = ["Hi", "All done here" if tool == "respond" else "said: All done here"]
    assert tab.chat == shown
    tab.messages = []
    await tab.run()
    assert tab.chat == shown


async def test_the_result_is_that_of_the_terminal_call_that_ran(chat):
    _, tab = await chat([call("respond", content="One"), call("respond", content="Two")])
    assert (await tab.say("Hi"))[-1]["result"] == "said: One"


async def test_an_answer_that_rests_on_a_denied_call_is_taken_back(chat):
    _, tab = await chat([call("respond", content="Refunded!"), call("refund", cents=5)], "Sorry")
    run = await tab.say("Refund")
    assert "MESSAGES_SNAPSHOT" in run.types
    assert tab.chat == ["Refund"]
    await tab.run(resume=[resolved(tab.interrupts[0], {"approved": False})])
    assert tab.chat == ["Refund", "Sorry"]


async def test_a_failed_attempt_is_taken_back_with_its_reasoning_and_its_call(chat):
    cut = [Thinking("Hmm"), "Wrong", call("lookup"), ModelError("lost")]
    _, tab = await chat("One", cut, "Right")
    await tab.say("First")
    await tab.say("Second")
    assert [m["content"] for m in tab.messages if m["content"]] == [
        "First",
        "One",
        "Second",
        "Right",
    ]
    assert not any(message.get("toolCalls") for message in tab.messages)


async def test_a_model_failure_is_an_error_and_the_same_request_retries(chat):
    agent, tab = await chat(["Half an", ModelError("key sk-hunter2", "auth")], "Whole")
    run = await tab.say("Hi")
    assert run.error == "model_auth"
    assert "hunter2" not in str(run)
    assert tab.chat == ["Hi"]
    assert (await tab.run()).outcome == {"type": "success"}
    assert tab.chat == [m.text for m in await agent.history("s", user="boss")] == ["Hi", "Whole"]


async def test_a_cancelled_turn_ends_as_cancelled(chat, shop):
    async def cancel(request):
        await agent.cancel("s", user="boss")
        await Gate().hold()

    agent, tab = await chat(cancel)
    assert (await tab.say("Hi")).outcome == {"type": "cancelled"}


@pytest.mark.parametrize(
    ("policy", "sees"),
    [(None, False), (Policy(arguments=True, results=True, reasoning=True), True)],
)
async def test_an_end_user_sees_only_what_the_policy_allows(chat, policy, sees):
    async def track(ctx: Context, order: str) -> str:
        ctx.progress("secret-progress")
        return "secret-result"

    script = [Thinking("secret-thought"), call("track", order="secret-order")], "Shipped"
    _, tab = await chat(*script, name="mei", policy=policy, tools=[track])
    run = await tab.say("Where?")
    assert ("secret-progress" in str(run)) == sees
    assert ("secret" in str(run)) == sees
    live, tab.messages = tab.messages, []
    await tab.run()
    for messages in (live, tab.messages):
        assert "track" in str(messages)
        for secret in ("thought", "order", "result"):
            assert (f"secret-{secret}" in str(messages)) == sees


async def test_sub_agents_are_announced_nested_and_own_their_interrupts(chat, shop):
    script = [Thinking("So"), "Paying", call("refund", cents=5)], ["No", ModelError("lost")], "Paid"
    teller = agent_of(*script, name="teller", tools=shop.tools)
    clerk = agent_of(call("teller", task="Pay"), "Settled", name="clerk", tools=[teller])
    _, tab = await chat(call("clerk", task="Refund"), "Done", tools=[clerk])
    run = await tab.say("Refund")
    outer, inner = run.of("SUBAGENT_STARTED")
    [interrupt] = tab.interrupts
    assert inner["parentSubagentRunId"] == outer["subagentRunId"]
    assert interrupt["subagentRunId"] == inner["subagentRunId"]
    waiting = {"type": "suspended", "interruptIds": [interrupt["id"]]}
    assert [event["outcome"] for event in run.of("SUBAGENT_FINISHED")] == [waiting] * 2
    run = await tab.run(resume=[resolved(interrupt, {"approved": True})])
    assert [event["outcome"] for event in run.of("SUBAGENT_FINISHED")] == [{"type": "success"}] * 2
    said = [m.get("content") for m in tab.messages if m["role"] == "assistant"]
    assert "No" not in said
    assert "Paid" in said
    assert (tab.chat, shop.ran) == (["Refund", "Done"], ["refund 5"])


async def test_an_end_user_sees_that_a_sub_agent_ran_and_not_what_it_said(chat):
    clerk = agent_of(["secret", ModelError("secret", "auth")], name="clerk")
    _, tab = await chat(call("clerk", task="secret"), "Sorry", name="mei", tools=[clerk])
    run = await tab.say("Hi")
    assert [kind for kind in run.types if "SUB" in kind] == ["SUBAGENT_STARTED", "SUBAGENT_ERROR"]
    assert "secret" not in str(run)


class Guard(Middleware):
    async def on_agent(self, ctx, inputs, next):
        [message] = inputs
        if "forbidden" in message.text:
            ctx.stop("blocked")
            return (await next(inputs)).replace(text="Not that.")
        masked = message.user(message.text.replace("4417", "****"), id=message.id)
        result = await next([masked])
        return result.replace(text=result.text.replace("darn", "d**n"))


async def test_what_a_guard_blocks_or_changes_is_not_left_on_the_screen(chat):
    agent, tab = await chat("Oh darn", middleware=[Guard()])
    await tab.say("forbidden")
    assert tab.chat == ["Not that."]
    await tab.say("My code is 4417")
    assert tab.chat == ["My code is ****", "Oh d**n"]
    assert len(agent.model.requests[0].messages) == 1


async def test_an_image_reaches_the_model_and_comes_back_in_a_snapshot(chat):
    agent, tab = await chat("A dot")
    image = {"type": "image", "source": {"type": "data", "value": "AQID", "mimeType": "image/png"}}
    content = [{"type": "text", "text": "What?"}, image]
    await tab.say(content)
    assert agent.model.requests[0].messages[0].content[1] == Media("image/png", b"\1\2\3")
    tab.messages = []
    await tab.run()
    assert tab.chat == [content, "A dot"]


async def test_instructions_may_read_the_clients_context(serve):
    agent, client = await serve("Hi", instructions=lambda ctx: current_input().context[0]["value"])
    await post(client, user("Hi"), context=[{"description": "page", "value": "/cart"}])
    assert agent.model.requests[0].system == "/cart"
    assert current_input() is None


@pytest.mark.parametrize("terminal", [False, True])
async def test_a_reply_has_its_sources_live_and_after_a_reload(chat, terminal):
    def search() -> Source:
        return Source("Free.", "Returns", id="a")

    said = call("respond", content="Yes [^a].") if terminal else "Yes [^a]."
    _, tab = await chat(call("search"), said, name="boss", tools=[search])

    def cited():
        marks = [(m.get("content"), m.get("metadata", {}).get("sources")) for m in tab.messages]
        return [(text, sources) for text, sources in marks if sources]

    source = {"text": "Free.", "title": "Returns", "id": "a", "tool": "search"}
    assert "MESSAGES_SNAPSHOT" not in (await tab.say("Returns?")).types
    assert cited() == [("Yes [^a].", [source])]
    tab.messages = []
    await tab.run()
    assert cited() == [("Yes [^a].", [source])]
