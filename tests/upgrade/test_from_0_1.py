"""The released 0.1 and this turnlog on one store: one after the other, and side by side."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from tests.feed import reading
from tests.stores.logs import until
from turnlog import Sessions

ROOT = Path(__file__).parents[2]


class Refusal(Exception):
    """A worker raised one of turnlog's errors."""


class Worker:
    """A process that runs `worker.py`. Its attributes are the methods of `Shop` there."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        async def ask(*arguments):
            self.begin(name, *arguments)
            return await self.outcome()

        return ask

    def begin(self, *order):
        self._process.stdin.write(json.dumps(order).encode() + b"\n")

    async def outcome(self):
        outcome = json.loads(await self._process.stdout.readline())
        if "error" in outcome:
            raise Refusal(outcome["error"])
        return outcome["value"]

    async def kill(self):
        if self._process.returncode is None:
            self._process.kill()
        await self._process.communicate()


class Site:
    """A store, the workers of both releases, and what their tools have done."""

    def __init__(self, url, folder, released):
        self.url, self._folder, self._released = url, folder, released
        self.hold, self.workers = folder / "hold", []
        (folder / "effects").touch()

    @property
    def effects(self):
        return (self._folder / "effects").read_text().split()

    async def old(self):
        return await self._start(self._released)

    async def new(self):
        return await self._start(ROOT / "src")

    async def hold_in_tool(self, worker, session, tool):
        """Start a turn, and return once it is in its tool. It stays until `hold` is removed."""
        self.hold.touch()
        before = len(self.effects)
        worker.begin("say", session, tool)

        async def entered():
            return len(self.effects) > before

        await until(entered)

    async def _start(self, source):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, Path(__file__).with_name("worker.py"), self.url, self._folder),
            env=os.environ | {"PYTHONPATH": str(source)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.workers.append(worker := Worker(process))
        assert Path(await worker.source()).is_relative_to(source)
        return worker


@pytest.fixture
async def site(shared_store_url, tmp_path, released):
    yield (site := Site(shared_store_url, tmp_path, released))
    for worker in site.workers:
        await worker.kill()


async def test_all_that_it_stored_opens_and_resumes(site):
    old, *doomed = await asyncio.gather(*(site.old() for _ in range(4)))
    for name in "refund", "date", "delegate":
        assert await old.say(name, name) == "suspended"
    await doomed[0].pad("long", 600)
    await old.say("long", "hello")
    assert await old.has_snapshot("long")
    await old.say("taken", "hello")
    assert await old.post("taken/takeover") < 300
    crashes = {"unsafe": "ship", "safe": "track", "stopped": "ship"}
    for worker, (session, tool) in zip(doomed, crashes.items(), strict=True):
        await site.hold_in_tool(worker, session, tool)
    histories = {session: await old.history(session) for session in await old.listed()}
    for worker in doomed:
        await worker.kill()
    for session in crashes:  # The lease of a dead worker keeps what is sent in the inbox.
        await old.hold_lease(session, 600)
    await old.steer("safe", "hurry")
    assert await old.cancel("stopped")
    for session in crashes:
        await old.hold_lease(session, 0)
    listed = await old.listed()
    for worker in site.workers:
        await worker.kill()
    site.hold.unlink()

    new = await site.new()
    assert await new.listed() == listed
    for session, history in histories.items():
        assert await new.history(session) == history
    ended = await new.recover()
    assert ended == {"unsafe": "ship: unknown", "safe": "heard hurry", "stopped": "cancelled"}
    assert await new.answer("refund") == "refund: ok"
    assert await new.answer("date") == "pick_date: ok"
    assert await new.answer("delegate") == "clerk: ok"
    assert await new.say("long", "again") == "heard again"
    assert len(await new.history("long")) == 604
    assert await new.say("stopped", "again") == "heard again"
    assert ["tool", "", "ship: unknown"] in await new.history("stopped")
    assert await new.say("taken", "anyone?") == "taken_over"
    assert await new.post("taken/handback") < 300
    assert await new.say("taken", "again") == "heard again"
    assert sorted(site.effects) == ["refund", "refund", "ship", "ship", "track", "track"]


async def test_it_goes_on_working_beside_this_release(site):
    old = await site.old()
    await site.hold_in_tool(old, "s", "ship")
    new = await site.new()
    await new.steer("s", "hurry")  # its first use of the store, which migrates it
    assert await new.recover() == {}
    site.hold.unlink()
    assert await old.outcome() == "heard hurry"

    late = await site.old()
    for number, worker in enumerate([new, old, late, new, old]):
        assert await worker.say("s", str(number)) == f"heard {number}"
    for first, second in (old, new), (new, old):
        assert await first.say("s", "track") == "track: ok"
        assert await first.say("s", "date") == "suspended"
        assert await second.answer("s") == "pick_date: ok"
    await site.hold_in_tool(new, "s", "ship")
    assert await old.cancel("s")
    assert await new.outcome() == "cancelled"
    assert await old.history("s") == await new.history("s")
    assert await old.listed() == await new.listed() == {"s": "idle"}

    await new.pad("long", 600)
    for worker in old, new, late, await site.new():  # each may meet the other release's snapshot
        assert await worker.say("long", "hello") == "heard hello"
    assert await old.has_snapshot("long")


@pytest.mark.parametrize(
    ("request_", "reply"), [("refund", "refund: ok"), ("delegate", "clerk: ok")]
)
async def test_it_answers_this_releases_approvals_rightly_or_refuses(site, request_, reply):
    old, new = await asyncio.gather(site.old(), site.new())
    assert await new.say("s", request_) == "suspended"
    try:
        answered = await old.answer("s")
    except Refusal as refusal:
        assert ("Upgrade turnlog" in str(refusal), site.effects) == (True, [])
        answered = await new.answer("s")
    assert (answered, site.effects) == (reply, ["refund"])


async def test_it_never_speaks_in_a_session_that_this_release_took_over(site):
    old, new = await asyncio.gather(site.old(), site.new())
    await old.say("s", "hello")
    assert await new.post("s/takeover") < 300
    await old.post("s/messages", {"text": "ship", "wait": True})
    assert site.effects == []
    assert [role for role, *_ in await new.history("s")].count("assistant") == 1
    assert await old.say("other", "hello") == "heard hello"


async def test_the_feed_and_search_have_all_that_0_1_writes(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = await site.old()
    await old.say("before", "teapot")
    async with Sessions(site.url) as new, aclosing(new.feed("audit")) as feed:
        assert reading.said(await anext(feed)) == ["teapot", "heard teapot"]
        assert await reading.found(new, "teapot") == ["before"]
        await old.say("before", "kettle")
        assert await reading.found(new, "kettle") == ["before"]
        events = await reading.until(feed, lambda event: event.type == "turn_finished")
        assert reading.said(events) == ["kettle", "heard kettle"]

        await site.hold_in_tool(old, "live", "ship")
        await reading.until(feed, lambda event: event.type == "tool_call")
        site.hold.unlink()
        await old.outcome()
        await old.say("live", "delegate")
        await reading.until(feed, lambda event: event.type == "subagent")
        await old.delete("before")
        await reading.until(feed, lambda e: e.type == "deleted" and e.session == "before")


async def test_what_it_spent_counts_once_whoever_forked_it(site):
    old, new = await asyncio.gather(site.old(), site.new())
    await old.say("s", "delegate")
    await new.answer("s")
    for worker in old, new:
        assert await old.history(await worker.fork("s"))
    assert await new.all_tokens() == await old.turn_tokens("s") > 0
