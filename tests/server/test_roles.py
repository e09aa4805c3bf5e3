"""Who may answer which gate, with what arguments, and who may fork or delete."""

import pytest

from tests.kit import agent_of
from tests.server.live import served
from turnlog import Gate, InvalidInput, tool
from turnlog.server import Caller, Policy, create_app
from turnlog.testing import call

S = "/api/sessions/s"
CALLERS = {
    "mei": Caller("mei", roles=["supervisor"]),  # an end user, so the role counts for nothing
    "clerk": Caller("clerk", operator=True, roles=["user"]),
    "sue": Caller("sue", operator=True, roles=["supervisor"]),
}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def desk(paid):
    def desk(approval, **policy):
        @tool(approval=approval)
        def refund(cents: int) -> str:
            paid.append(cents)
            return "paid"

        agent = agent_of(call("refund", cents=500), then="Done", tools=[refund])
        return served(
            create_app(
                agent,
                token="t",
                authenticate=lambda request: CALLERS.get(request.headers.get("x-user")),
                policy=Policy(**policy),
            )
        )

    return desk


async def ask(client):
    sent = await client.of("mei").post(f"{S}/messages", {"text": "Refund", "wait": True})
    return sent["result"]["pending"][0]


async def answer(client, name, wait, status=202, type="approve", **fields):
    body = {"answers": [{"type": type, "id": wait["id"], **fields}], "wait": True}
    headers = {"authorization": "Bearer t"} if name == "token" else {"x-user": name}
    reply = await client.post(f"{S}/answers?user=mei", body, status, headers=headers)
    return reply.get("result")


@pytest.mark.parametrize("supervisor", ["sue", "token"])
async def test_each_gate_is_passed_only_by_a_holder_of_its_role(desk, paid, supervisor):
    async with desk([Gate("user"), Gate("supervisor")]) as client:
        first = await ask(client)
        assert (first["role"], first["args"], first["answerable"]) == ("user", {"cents": 500}, True)
        for name in ("clerk", "sue", "token"):
            await answer(client, name, first, 403)
            await answer(client, name, first, 403, "deny")
        [second] = (await answer(client, "mei", first))["pending"]
        assert (second["role"], second["args"], second["answerable"]) == ("supervisor", {}, False)
        await answer(client, "mei", first)  # a repeat
        for name in ("mei", "clerk"):
            await answer(client, name, second, 403)
        assert paid == []
        assert (await answer(client, supervisor, second))["text"] == "Done"
        events = (await client.of("mei").get(f"{S}/events"))["events"]
    answered = [(e["tool_use_id"], e["wait_id"]) for e in events if "wait_id" in e]
    assert (paid, answered) == ([500], [(first["id"], first["id"]), (first["id"], second["id"])])


async def test_a_grant_to_answer_does_not_reach_a_gate_with_a_role(desk):
    async with desk([Gate("supervisor")], answer=True, edit=True) as client:
        await answer(client, "mei", await ask(client), 403)


@pytest.mark.parametrize(("gate", "grant"), [(True, ["refund"]), ([Gate("user")], [])])
async def test_an_end_user_approves_what_they_were_shown_and_only_once(desk, paid, gate, grant):
    async with desk(gate, answer=grant) as client:
        wait = await ask(client)
        assert not wait["editable"]
        await answer(client, "mei", wait, 403, args={"cents": 9_999_999})
        await answer(client, "mei", wait, 403, always=True)
        await answer(client, "mei", wait, args={"cents": 500})
    assert paid == [500]


async def test_an_edit_needs_a_grant_of_its_own(desk, paid):
    async with desk(True, answer=["refund"], edit=["refund"]) as client:
        await answer(client, "mei", await ask(client), args={"cents": 300})
    assert paid == [300]


@pytest.mark.parametrize("allowed", [False, True])
async def test_an_end_user_forks_and_deletes_only_with_a_grant(desk, allowed):
    async with desk(True, fork=allowed, delete=allowed) as client:
        await ask(client)
        mei = client.of("mei")
        assert (await mei.get(S))["allowed"] == ["fork", "delete"] * allowed
        await mei.post(f"{S}/fork", {"to": "copy"}, 201 if allowed else 403)
        await mei.call("DELETE", S, 204 if allowed else 403)
        [left] = (await mei.get("/api/sessions"))["sessions"]
    assert left["session"] == ("copy" if allowed else "s")


async def test_a_second_operator_takes_a_session_only_by_force(desk):
    async with desk(True) as client:
        await ask(client)
        await client.of("clerk").post(f"{S}/takeover?user=mei")
        await client.of("sue").post(f"{S}/takeover?user=mei", None, 409)
        await client.of("sue").post(f"{S}/takeover?user=mei", {"force": True})
        events = (await client.of("mei").get(f"{S}/events"))["events"]
    assert [event["operator"] for event in events if "operator" in event] == ["clerk", "sue"]


def test_a_name_that_matches_no_tool_is_warned_of(shop, caplog):
    agent = agent_of(tools=[agent_of(name="clerk", tools=shop.tools)])
    create_app(agent, policy=Policy(results=["clerk", "lookup"], answer=["refund"]))
    assert not caplog.records
    create_app(agent, policy=Policy(results=["lookup"], edit=["refnud"]))
    assert "'refnud'" in caplog.text and "lookup" not in caplog.text


def test_a_grant_of_the_wrong_type_is_refused_and_not_taken_for_true():
    with pytest.raises(InvalidInput, match="True or False"):
        Policy(delete="false")
    with pytest.raises(TypeError, match="list of names"):
        Caller("ann", operator=True, roles="supervisor")
