"""Closing an agent ends its feeds and frees their names. A follower holds nothing, and goes on."""

import asyncio
import subprocess
import sys
from contextlib import aclosing

import pytest

from tests.feed.reading import drained, said
from tests.kit import S
from turnlog import Sessions

BREAK = """
import asyncio, contextlib, sys, turnlog

async def main(url, ending):
    sessions = turnlog.Sessions(url, lease_seconds=600)
    async with sessions if ending == "closed" else contextlib.nullcontext():
        await sessions.append("One", session="s")
        async for event in sessions.follow("s"):
            break
        async for events in sessions.feed("audit"):
            break

if sys.argv[2] == "blocking":
    sessions = turnlog.Sessions(sys.argv[1], lease_seconds=600).sync
    sessions.append("One", session="s")
    next(feed := sessions.feed("audit"))
else:
    asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("ending", ["closed", "left open", "blocking"])
async def test_a_program_that_breaks_out_and_ends_leaves_the_name_free(shared_store_url, ending):
    command = [sys.executable, "-c", BREAK, shared_store_url, ending]
    ended = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    async with Sessions(shared_store_url, busy_seconds=0) as sessions:
        assert said(await drained(sessions)) == ["One"]


async def test_a_feed_outlasts_a_scoped_copy_of_its_agent():
    sessions = Sessions("memory://")
    await sessions.append("One", **S)
    async with aclosing(sessions.feed("audit")) as feed:
        await anext(feed)
        async with sessions.scoped({"tenant": "acme"}) as acme:
            await acme.append("Two", session="other")
        assert said(await anext(feed, [])) == ["Two"]


async def test_a_feed_that_is_left_open_ends_with_the_agent_and_its_batch_comes_again(store):
    async with Sessions(store, lease_seconds=600) as sessions:
        await sessions.append("One", **S)
        batch = await anext(feed := sessions.feed("audit"))
    assert await drained(Sessions(store, busy_seconds=0)) == batch
    assert await anext(feed, None) is None


async def test_a_feed_that_another_task_waits_on_ends_with_the_agent(store):
    reader, waits = Sessions(store), asyncio.Event()
    await reader.append("One", **S)
    async with aclosing(reader.feed("audit", on_wait=pytest.fail)) as first:
        await anext(first)
        async with Sessions(store) as standby:
            second = asyncio.ensure_future(anext(standby.feed("audit", on_wait=waits.set), None))
            await waits.wait()
        assert await second is None


async def test_a_break_frees_the_name_while_the_agent_stays_open(store):
    sessions = Sessions(store, lease_seconds=600)
    await sessions.append("One", **S)
    async for _ in sessions.feed("audit"):
        break
    assert said(await drained(sessions)) == ["One"]


def test_a_blocking_feed_ends_with_the_agent(sqlite_url):
    sessions, other = Sessions(sqlite_url).sync, Sessions(sqlite_url, busy_seconds=0)
    sessions.append("One", **S)
    batch = next(feed := sessions.feed("audit"))
    sessions.aclose()
    assert list(other.sync.feed("audit", follow=False)) == [batch]
    assert list(feed) == []
    other.sync.aclose()


async def test_a_follower_goes_on_after_its_agent_is_closed(store_url):
    sessions = Sessions(store_url)
    await sessions.append("One", **S)
    async with sessions, aclosing(sessions.follow("s")) as follower:
        await anext(follower)
        second = asyncio.ensure_future(anext(follower))
        await sessions.aclose()
        await sessions.append("Two", **S)
        assert (await second).text == "Two"
