"""What a webhook's receiver gets, and that its troubles stay its own."""

import asyncio
import json

import pytest
import standardwebhooks

from tests.kit import Gate, S, Shop, agent_of
from tests.observe.sinks import receiving
from tests.stores.processes import Child
from turnlog import Approve, InvalidInput
from turnlog.observe import Webhook
from turnlog.stores import open_store
from turnlog.testing import call


def hooked(receiver, *script, tools=(), **options):
    hook = Webhook(receiver.url, **{"delay": 0} | options)
    return agent_of(*script, tools=[*Shop().tools, *tools], observers=[hook])


async def test_a_turn_arrives_in_order_with_an_id_for_each_fact():
    script = call("lookup", order="B2"), call("respond", content="好"), "Hi"
    async with receiving() as receiver, hooked(receiver, *script) as agent:
        await agent.run("Where?", **S)
        await agent.run("Again", **S)
    assert [event["type"] for event in receiver.events] == [
        *("session_start", "message", "tool_call", "tool_result", "tool_call", "tool_result"),
        *("message", "turn_end", "message", "message", "turn_end"),
    ]
    assert [event["text"] for event in receiver.of("message")] == ["Where?", "好", "Again", "Hi"]
    asked, result = receiver.of("tool_call")[0], receiver.of("tool_result")[0]
    assert asked["args"] == {"order": "B2"}
    assert (result["call_id"], result["output"]) == (asked["call_id"], "B2 shipped")
    assert len({event["id"] for event in receiver.events}) == len(receiver.events)
    assert len(receiver.requests) < len(receiver.events)


async def test_a_wait_that_is_listed_again_keeps_its_id():
    refunds = [call("refund", cents=1), call("refund", cents=2)]
    async with receiving() as receiver, hooked(receiver, refunds) as agent:
        first, _ = (await agent.run("Refund", **S)).pending
        await agent.run(Approve(first.id), **S)
    one, two, again = receiver.of("wait")
    assert one["id"] != two["id"] == again["id"]
    assert (one["kind"], one["reason"]) == ("approval", "Refunds need a manager")


async def test_the_end_of_a_turn_says_if_its_usage_is_a_lower_bound():
    gate = Gate()
    async with receiving() as receiver, hooked(receiver, "Hello", gate.line("Never")) as agent:
        await agent.run("Hi", **S)
        turn = await agent.start("Again", **S)
        await gate.reached.wait()
        await agent.cancel("s")
        await turn.result()
    assert [end.get("cut_off_requests") for end in receiver.of("turn_end")] == [None, 1]


async def test_a_session_that_is_made_again_has_new_ids():
    async with receiving() as receiver, hooked(receiver, "a", "a") as agent:
        await agent.run("Hi", **S)
        await agent.delete("s")
        await agent.run("Hi", **S)
    assert len({event["id"] for event in receiver.of("session_start")}) == 2
    assert [event["session"] for event in receiver.of("deleted")] == ["s"]


async def test_a_sub_agents_events_carry_their_path_and_its_wait_comes_once():
    child = agent_of(call("refund", cents=5), name="clerk", tools=Shop().tools)
    script = call("clerk", task="Pay")
    async with receiving() as receiver, hooked(receiver, script, tools=[child]) as agent:
        await agent.run("Refund", **S)
    outer, inner = receiver.of("tool_call")
    assert (inner["path"], inner["parent_call_id"]) == (["clerk"], outer["call_id"])
    assert [wait["path"] for wait in receiver.of("wait")] == [["clerk"]]
    assert len(receiver.of("session_start")) == 1


async def test_a_batch_is_sent_again_unchanged_until_it_is_taken():
    async def hang_up(request):
        request.transport.close()
        return 500

    async with receiving(503, hang_up, 429) as receiver, hooked(receiver, "Hi") as agent:
        await agent.run("Hello", **S)
    assert len({body for _, body in receiver.requests[:4]}) == 1
    assert len(receiver.events) == 4


@pytest.mark.parametrize("status", [400, 401, 307, 500])
async def test_a_batch_is_never_given_up_and_the_log_has_no_token(status, caplog):
    async with receiving(*[status] * 4) as receiver, hooked(receiver, attempts=3) as agent:
        await agent.append("One", **S)
    assert [event["text"] for event in receiver.events] == ["One"]
    [record] = [each for each in caplog.records if each.name == "turnlog.observe"]
    assert record.getMessage() == (
        f"The webhook at 127.0.0.1 has failed 3 times, and goes on trying: HTTP {status}"
    )


async def test_what_a_receiver_refuses_during_a_restart_arrives_afterwards(
    store_url, monkeypatch, shop
):
    monkeypatch.setattr("turnlog.feed.subscription.CLOSE_SECONDS", 0.2)
    store = open_store(store_url)
    async with receiving(*[503] * 1000) as receiver:
        options = {"tools": shop.tools, "store": store}
        script = [call("refund", cents=n) for n in range(5)]
        async with agent_of(*script, observers=[Webhook(receiver.url)], **options) as agent:
            for n in range(5):
                await agent.run("Refund", session=str(n))
        assert not receiver.events
        monkeypatch.undo()
        receiver.replies.clear()
        async with agent_of(observers=[Webhook(receiver.url)], **options):
            pass
    assert sorted(wait["args"]["cents"] for wait in receiver.of("wait")) == [0, 1, 2, 3, 4]


async def _write_and_hang(url, hook):
    agent = agent_of("Hi", store=url, observers=[Webhook(hook)], lease_seconds=1)
    await agent.run("Hello", **S)
    await asyncio.Event().wait()


async def test_what_a_killed_process_was_sending_arrives_from_another(shared_store_url):
    gate, taken = Gate(), Gate()
    async with receiving(gate.line(503), taken.line(204)) as receiver:
        with Child(_write_and_hang, shared_store_url, receiver.url):
            await gate.reached.wait()
        gate.opened.set()
        taken.opened.set()
        async with agent_of(store=shared_store_url, observers=[Webhook(receiver.url)]):
            await taken.reached.wait()
    assert [event["type"] for event in receiver.events[:2]] == ["session_start", "message"]


async def test_a_batch_that_is_too_large_is_split():
    async with receiving(413) as receiver, hooked(receiver) as agent:
        await agent.append("One", "Two", **S)
    assert [len(json.loads(body)["events"]) for _, body in receiver.requests] == [2, 1, 1]


async def test_turns_go_on_while_the_receiver_hangs():
    gate = Gate()
    async with receiving(gate.line(204)) as receiver, hooked(receiver, "a", "b") as agent:
        await agent.run("One", **S)
        await gate.reached.wait()
        assert (await agent.run("Two", **S)).text == "b"
        assert not receiver.events
        gate.opened.set()
    assert len(receiver.of("turn_end")) == 2


@pytest.mark.parametrize(
    ("secret", "key"),
    [("whsec_c2VjcmV0IQ==",) * 2, ("c2VjcmV0",) * 2, (b"k", b"k"), ("my secret", b"my secret")],
)
async def test_a_request_is_signed_and_may_leave_content_out(secret, key):
    options = {"secret": secret, "content": False, "headers": {"X-Team": "a"}}
    script = call("lookup", order="4417"), "4417"
    async with receiving() as receiver, hooked(receiver, *script, **options) as agent:
        await agent.run("4417", **S)
    assert receiver.of("tool_result")[0]["status"] == "ok"
    assert not {"text", "args", "output"} & {name for event in receiver.events for name in event}
    for headers, body in receiver.requests:
        assert standardwebhooks.Webhook(key).verify(body, dict(headers))["events"]
        assert headers["X-Team"] == "a"
        with pytest.raises(standardwebhooks.WebhookVerificationError):
            standardwebhooks.Webhook(b"another").verify(body, dict(headers))


@pytest.mark.parametrize("secret", ["", b"", "whsec_", "whsec_not base64"])
def test_a_bad_secret_is_refused_at_once(secret):
    with pytest.raises(InvalidInput, match="secret"):
        Webhook("http://127.0.0.1/x", secret=secret)


async def test_long_values_are_cut_and_bodies_stay_under_a_megabyte():
    async with receiving() as receiver, hooked(receiver) as agent:
        await agent.append(*["汉" * 70_000] * 12, **S)
    assert [len(event["text"]) for event in receiver.events] == [65_536] * 12
    assert json.loads(receiver.requests[0][1])["events"][0]["truncated"] == {"text": 70_000}
    assert max(len(body) for _, body in receiver.requests) < 1_000_000


@pytest.mark.parametrize("headers", [{"X-Key": None}, {"X-Key": "hunter2\n"}, {"X-Key ": "a"}])
def test_a_header_that_cannot_be_sent_is_refused_at_once(headers):
    with pytest.raises(InvalidInput, match="X-Key") as refusal:
        Webhook("http://127.0.0.1/x", headers=headers)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "url", ["", "hooks/x", "ftp://127.0.0.1/x", "http://", "http://127.0.0.1:port/", "http://[::1/"]
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(InvalidInput, match="http://"):
        Webhook(url)
