"""One round: inject faults, let the sessions come to rest, and check them."""

import asyncio
import logging
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from chaos import checker, disk
from chaos.faults import Site
from chaos.ledger import Acknowledged, Effect, Lagged, Ledger, Wrong
from chaos.shop import LEASE_SECONDS, shop
from chaos.stores import connect
from chaos.worker import Caller
from turnlog import Agent, InvalidAnswer, UnknownSession
from turnlog.errors import UnreadableLog
from turnlog.session.events import Durable

# How many of each fault are among 1,000. The slow ones are rare, so that a round takes minutes.
DECK = {
    "kill": 240,
    "pause": 190,
    "race_approvals": 150,
    "race_messages": 150,
    "cut": 80,
    "lose_reply": 80,
    "restart": 30,
    "skew": 30,
    "black_hole": 14,
    "full_disk": 10,
    "failover": 10,
    "lagging_failover": 10,
    "outage": 6,
}
NEED_A_SERVER = {"lose_reply", "skew", "black_hole", "failover", "lagging_failover"}
PATIENCE = 90
CONTROL_PATIENCE = 20  # logs that were written without fencing may never come to rest


@dataclass
class Report:
    """What a round did, and what it found."""

    store: str
    seconds: float
    faults: Counter[str]
    evidence: Counter[str]
    violations: list[Wrong]

    def __str__(self) -> str:
        def counts(counter: Counter[str]) -> str:
            return ", ".join(f"{count:,} {name}" for name, count in sorted(counter.items()))

        broken = Counter(wrong.rule for wrong in self.violations)
        return (
            f"{self.store}: {self.faults.total():,} faults in {self.seconds:.0f} s\n"
            f"  faults:     {counts(self.faults)}\n"
            f"  seen:       {counts(self.evidence)}\n"
            f"  violations: {counts(broken) or 'none'}"
        )

    def examples(self) -> str:
        """The first few violations of each rule."""
        rules = dict.fromkeys(wrong.rule for wrong in self.violations)
        firsts = [w for r in rules for w in [w for w in self.violations if w.rule == r][:3]]
        return "\n".join(f"  {wrong.rule}: {wrong.detail}" for wrong in firsts)


async def run_round(
    store: str, faults: int, seed: int, *, fenced: bool = True, seconds: float = math.inf
) -> Report:
    """Run a round on a store of its own. The seed fixes the faults, though not their timing.

    No fault is injected after `seconds`, and the report says how many were.
    Without fencing the only fault is a pause, so that nothing else can be what breaks a rule.
    """
    return await disk.on_a_small_disk(_run_round, store, faults, seed, fenced, seconds)


def _plan(store: str, faults: int, fenced: bool, dice: random.Random) -> list[str]:
    """The faults in order. If there is room, each kind is among them."""
    deck = Counter(DECK if fenced else {"pause": 1})
    for fault in NEED_A_SERVER if store == "sqlite" else ():
        del deck[fault]
    plan, rest = list(deck), list((deck - Counter(deck.keys())).elements())
    while len(plan) < faults:
        plan += dice.sample(rest, len(rest)) + list(deck)
    return dice.sample(plan[:faults], faults)


async def _run_round(
    small_disk: Path, store: str, faults: int, seed: int, fenced: bool, seconds: float
) -> Report:
    logging.basicConfig(level=logging.ERROR)  # What the engine warns of, the checker reports.
    dice, began = random.Random(seed), time.monotonic()
    plan = _plan(store, faults, fenced, dice)
    with tempfile.TemporaryDirectory(prefix="turnlog-chaos-") as folder:
        ledger = Ledger(Path(folder, "ledger.jsonl"))
        tempfile.tempdir = str(small_disk)  # for the servers' folders
        with Site(store, small_disk, ledger, seed, fenced) as site:
            in_time = takewhile(lambda _: time.monotonic() < began + seconds, plan)
            injected = await _inject(site, in_time, ledger, dice)
            site.stop_workers()
            async with shop(connect(site.url, timeout=PATIENCE), ledger, PATIENCE) as agent:
                logs = None
                with suppress(TimeoutError) if not fenced else nullcontext():
                    async with asyncio.timeout(None if fenced else CONTROL_PATIENCE):
                        logs = await _settle(agent, ledger)
        lines = ledger.lines()
    if logs is None:  # only what was seen on the way counts, and not the lack of rest
        found, evidence = [line for line in lines if isinstance(line, Wrong)], Counter[str]()
    else:
        found, evidence = list(checker.violations(logs, lines)), checker.evidence(logs, lines)
    return Report(store, time.monotonic() - began, injected, evidence, found)


async def _inject(
    site: Site, plan: Iterable[str], ledger: Ledger, dice: random.Random
) -> Counter[str]:
    injected: Counter[str] = Counter()
    try:
        for fault in plan:
            async with asyncio.timeout(PATIENCE):
                await _a_result(ledger)
                await asyncio.sleep(dice.uniform(0, 0.06))
                await getattr(site, fault)()
            injected[fault] += 1
        await asyncio.wait_for(_a_result(ledger), PATIENCE)
    except TimeoutError:
        ledger.note(Wrong("session stuck", f"No run ended for {PATIENCE} s."))
    return injected


async def _a_result(ledger: Ledger) -> None:
    """Wait until some caller gets a result, so that faults fall on workers that are at work."""
    with ledger.path.open("rb") as file:
        file.seek(0, 2)
        while b"Acknowledged" not in file.read():
            await asyncio.sleep(0.005)


async def _settle(agent: Agent, ledger: Ledger) -> checker.Logs:
    """Recover by the list alone, then use every session that anyone has heard of, and read it."""
    await asyncio.sleep(LEASE_SECONDS * 2)
    await _sweep_to_rest(agent, ledger)
    listed = {info.session: info.status for info in await agent.sessions(limit=10**6)}
    lines = ledger.lines()
    heard = {line.session for line in lines if isinstance(line, Acknowledged | Effect)}
    never_replicated = {line.session for line in lines if isinstance(line, Lagged)} - listed.keys()
    caller, logs, slots = Caller(agent, ledger, 0), {}, asyncio.Semaphore(32)

    async def settle(session: str) -> None:
        async with slots:
            try:
                pending = await agent.pending(session)
                last_seq = max((event.seq for event in await agent.events(session)), default=0)
                if listed.get(session) != ("waiting" if pending else "idle"):
                    raise AssertionError(f"it is listed as {listed.get(session)}")
                try:
                    await caller.answer(pending)
                except InvalidAnswer:  # Right only if a cancel was still in the inbox.
                    events = await agent.events(session)
                    ended = [e for e in events if e.type == "tool_result" and e.seq > last_seq]
                    if not any("cancelled" in (event.reason or "") for event in ended):
                        raise
                await agent.run(checker.LAST_MESSAGE, session=session, if_pending="queue")
            except Exception as error:
                if isinstance(error, UnknownSession) and session in never_replicated:
                    return
                ledger.note(Wrong("session stuck", f"{session}: {error!r}"))

    await asyncio.gather(*map(settle, heard | listed.keys()))
    for _ in range(10):  # an answer may wake the agent, whose next step waits again
        await _sweep_to_rest(agent, ledger)
        if not (waiting := await agent.sessions(status="waiting", limit=10**6)):
            break
        for info in waiting:
            with suppress(UnreadableLog):  # which has been noted
                await caller.guarded(caller.answer(await agent.pending(info.session)))
    for session in heard | listed.keys():
        with suppress(UnknownSession, UnreadableLog):
            logs[session] = await _events(agent, session)
    return logs


async def _sweep_to_rest(agent: Agent, ledger: Ledger) -> None:
    """Sweep until nothing is due but the deadlines of waits."""
    deadline = time.monotonic() + PATIENCE
    while True:
        await agent.recover()
        soon = time.time() + PATIENCE
        listed = await agent.sessions(limit=10**6)
        due = []
        for info in (info for info in listed if info.due is not None and info.due < soon):
            try:
                await agent.pending(info.session)
                due.append(info.session)
            except UnreadableLog as error:
                ledger.note(Wrong("session stuck", repr(error)))
        if not due:
            return
        if time.monotonic() > deadline:
            ledger.note(Wrong("session stuck", f"Sweeps find no rest in {due}."))
            return
        await asyncio.sleep(LEASE_SECONDS)


async def _events(agent: Agent, session: str) -> list[Durable]:
    events = await agent.events(session)
    for call in {e.id for e in events if e.type == "tool_call" and e.name.startswith("clerk")}:
        with suppress(UnknownSession):  # The call was cut off before its sub-agent began.
            events += await agent.events(session, child=call)
    return events
