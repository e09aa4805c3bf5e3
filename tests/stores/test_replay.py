"""Requests, replay and the deploy check, on every store."""

from tests.kit import S, agent_of
from turnlog.testing import call, check, replay


async def test_a_store_keeps_requests_and_shows_its_turns_and_timers(store_url, shop):
    script = "Hi", call("refund", cents=5)
    old = agent_of(*script, name="shop", instructions="Be kind.", tools=shop.tools, store=store_url)
    await old.run("Hello", **S)
    await old.schedule("Follow up", after=10**8, key="nudge", **S)
    await old.run("Refund", session="waits")
    assert [request.system for request in await old.requests("s")] == ["Be kind."]
    assert {info.session for info in await old.sessions()} == {"s", "waits"}
    new = agent_of(then="Hi", name="renamed")
    assert {t.session: t.same for t in (await replay(new, old)).turns} == {
        "s": True,
        "waits": False,
    }
    assert {obstacle.session for obstacle in await check(new, source=old)} == {"s", "waits"}
    await old.aclose()
