"""What the core's tests share: a shop with a ledger, a gate to hold work at, and a faulty store."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from unittest.mock import patch

from turnlog import Agent, Conflict, Context, Key, Store, StoreError, tool
from turnlog.stores import MemoryStore
from turnlog.testing import ScriptedModel

S = {"session": "s"}


def agent_of(*script, then=None, **options):
    return Agent(ScriptedModel(*script, then=then), **{"store": "memory://"} | options)


async def results_of(agent, session="s", **where):
    return [result for m in await agent.history(session, **where) for result in m.results]


async def statuses(agent, session="s", **where):
    return [(r.name, r.status) for r in await results_of(agent, session, **where)]


async def texts(agent, session="s"):
    return [m.text for m in await agent.history(session) if m.text]


async def collect(stream):
    return [event async for event in stream]


async def until(agent, kind, session="s", **where):
    """The session's first event of this kind, once there is one."""
    async with aclosing(agent.follow(session, **where)) as events:
        return await anext(event async for event in events if event.type == kind)


@asynccontextmanager
async def held_elsewhere(agent, session, user):
    """Another process has the session's lease, until a message has been queued behind it."""
    store, key, append = agent.store, Key(user, session), agent.store.append

    async def append_and_release(where, batch):
        stored = await append(where, batch)
        if where != key:  # its inbox
            await store.renew(key, "elsewhere", 0)
        return stored

    while not await store.lease(key, "elsewhere", 60):
        await asyncio.sleep(0)
    with patch.object(store, "append", append_and_release):
        yield


def standing_text(events):
    """What a reader's screen shows after these events."""
    shown = {}
    for event in events:
        if event.type == "text_delta":
            shown[event.attempt] = shown.get(event.attempt, "") + event.text
        elif event.type == "retracted":
            shown.pop(event.attempt, None)
    return list(shown.values())


class Gate:
    """Holds whoever passes until it is opened, and tells the test when someone has come."""

    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def hold(self):
        self.reached.set()
        await self.opened.wait()

    def line(self, line):
        async def held(request):
            await self.hold()
            return line

        return held


def held_before_building(monkeypatch, projection):
    """A gate at which the building of an index stands still."""
    gate, read = Gate(), projection.read

    async def held(logs, changes):
        await gate.hold()
        return await read(logs, changes)

    monkeypatch.setattr(projection, "read", held)
    return gate


class Shop:
    """Tools that write what they did to `ran`."""

    def __init__(self):
        self.ran, self.gate = [], Gate()
        self.tools = [self.lookup, self.refund, self.pick_date, self.respond, self.slow, self.boom]

    async def lookup(self, order: str = "A1") -> str:
        self.ran.append("lookup")
        return f"{order} shipped"

    @tool(approval="Refunds need a manager")
    async def refund(self, cents: int) -> str:
        self.ran.append(f"refund {cents}")
        return f"refunded {cents}"

    @tool(external=True)
    def pick_date(self, prompt: str = "") -> str:
        raise AssertionError("an external tool's body ran")

    @tool(terminal=True, stream="content")
    async def respond(self, content: str) -> str:
        self.ran.append("respond")
        return f"said: {content}"

    async def slow(self, ctx: Context) -> str:
        self.ran.append("slow")
        await self.gate.hold()
        return "finally"

    async def boom(self) -> str:
        raise RuntimeError("password=hunter2")


class Process(Store):
    """One process's way to a shared store, on which an append can go wrong.

    `fault(batch)` gives None; "fail" or "lose_reply" for that try alone; or "die_before" or
    "die_after", after which nothing gets through and the lease runs out at once.
    """

    def __init__(self, shared=None, fault=lambda batch: None):
        self.shared, self.fault = shared or MemoryStore(), fault
        self.dead, self.appends, self.entries_read = False, [], 0

    async def append(self, key, batch):
        self._check()
        fault = None if batch.owner is None else self.fault(batch)
        if fault not in ("fail", "die_before"):
            mail = await self.shared.append(key, batch)
            self.appends.append(batch)
        if fault in ("die_before", "die_after"):
            self.dead = True
            await self.shared.renew(key, batch.owner, 0)
        self._check()
        if fault:
            raise StoreError(fault)
        return mail

    async def read(self, key, after, limit):
        self._check()
        page = await self.shared.read(key, after, limit)
        self.entries_read += len(page.entries)
        return page

    async def lease(self, key, owner, seconds):
        self._check()
        return await self.shared.lease(key, owner, seconds)

    async def renew(self, key, owner, seconds):
        self._check()
        return await self.shared.renew(key, owner, seconds)

    async def delete(self, key):
        self._check()
        await self.shared.delete(key)

    async def sessions(self, query):
        self._check()
        return await self.shared.sessions(query)

    def watch(self, key, wake):
        return self.shared.watch(key, wake)

    def _check(self):
        if self.dead:
            raise Conflict("this process is dead")  # the one error that is not retried


def on_entry(kind, fault, times=1):
    """A fault for the first appends that hold an entry of this kind."""
    left = [fault] * times

    def decide(batch):
        if left and any(data.startswith(b'{"type":"%s"' % kind.encode()) for data in batch.entries):
            return left.pop()
        return None

    return decide
