"""What a released version stored opens, whole, and goes on. The files here never change."""

import json
import shutil
import typing

import pytest

from tests.kit import results_of, statuses
from tests.stored.write import HERE, WHO, lasting_agent, shop_agent
from turnlog import Approve, Provide, Sessions
from turnlog.session.entries import FORMAT, Entry
from turnlog.testing import call

DONE = call("respond", content="Done")


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    copy = shutil.copy(HERE / f"format-{request.param}.db", tmp_path)
    return f"sqlite:///{copy}", (HERE / f"format-{request.param}.jsonl").read_bytes()


@pytest.fixture
def latest(tmp_path):
    return f"sqlite:///{shutil.copy(HERE / f'format-{FORMAT}.db', tmp_path)}"


async def test_the_latest_store_holds_every_kind_of_entry(latest):
    async with Sessions(latest) as store:
        exports = [await store.export(i.session, user=i.user) for i in await store.sessions()]
    kinds = {json.loads(line).get("type") for line in b"".join(exports).splitlines()} - {None}
    assert kinds == {kind.__name__.lower() for kind in typing.get_args(Entry)}


async def test_what_a_stored_session_still_owes_is_done(latest):
    async with lasting_agent(latest) as agent:
        assert [(r.session, r.agent) for r in await agent.recover()] == [("lasting", "billing")]
        assert [call.args for call in await agent.unresolved(session="lasting")] == [{"cents": 6}]
        [question] = await agent.pending("lasting")
        await agent.run(Provide(question.id, True), session="lasting")
    async with agent:
        assert (await results_of(agent, "lasting"))[1].output == [50, True]


@pytest.mark.parametrize("source", ["database", "export"])
async def test_a_stored_session_reads_whole_and_resumes(shop, stored, source):
    url, export = stored
    async with shop_agent(
        shop, url if source == "database" else "memory://", DONE, clerk=["OK"]
    ) as agent:
        if source == "export":
            await agent.restore(export)
        history = await agent.history(**WHO)
        assert [message.text for message in history if message.text] == [
            "It came broken \0😀", "Plain text", "Refused", "Accepted", "An operator here.",
            "Be brief", "Stop", "Summarise", "One more refund",
        ]  # fmt: skip
        assert history[0].content[1].data == b"\x89PNG"
        assert history[1].content[0].opaque == {"signature": "c2ln"}
        assert [(r.status, r.output, r.reason) for r in history[2].results] == [
            ("ok", "refunded 400", None),
            ("denied", None, "twice"),
            ("ok", {"day": 3}, None),
            ("error", "The tool failed with RuntimeError.", None),
        ]
        assert await agent.state(**WHO) == {"tier": "gold"}
        assert (await agent.run("again", key="first", **WHO)).text == "好的"
        first = history[1].calls[0].id
        assert (await agent.run(Approve(first, {"cents": 400}), **WHO)).turn == 1
        [wait] = await agent.pending(**WHO)
        assert (await agent.run(Approve(wait.id), **WHO)).text == "Done"
        assert (wait.path, shop.ran) == (("clerk",), ["refund 7", "respond"])
        assert agent.model.requests[0].messages[0].text.endswith("Mei asked for a refund.")


async def test_a_stored_crash_is_listed_and_recovered(shop, stored):
    async with shop_agent(shop, stored[0], DONE) as agent:
        assert [info.status for info in await agent.sessions() if info.agent == "agent"] == [
            "running",
            "waiting",
        ]
        await agent.recover()
        assert await statuses(agent, "crashed") == [("lookup", "unknown"), ("respond", "ok")]


async def test_any_stored_message_can_be_redacted_and_the_session_goes_on(shop, stored):
    async with shop_agent(shop, stored[0], DONE, clerk=["OK"]) as agent:
        events = await agent.events(**WHO)
        said = [event.message for event in events if event.type == "message"]  # rewound ones too
        results = [message for message in await agent.history(**WHO) if message.role == "tool"]
        for message in said[:-1] + results:  # the last reply has a call that waits
            await agent.redact(message_id=message.id, **WHO)
            await agent.restore(await agent.export(**WHO), session=message.id)
        after = await agent.events(**WHO, limit=len(events))
        assert [(e.seq, e.type) for e in after] == [(e.seq, e.type) for e in events]
        assert {message.text for message in await agent.history(**WHO)} == {"", "[redacted]"}
        export = (await agent.export(**WHO)).decode()
        assert not [word for word in ("broken", "好的", "twice", "Mei asked") if word in export]
        [wait] = await agent.pending(**WHO)
        assert (await agent.run(Approve(wait.id), **WHO)).text == "Done"
