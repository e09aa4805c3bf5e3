"""The airline example does what its README says."""

import asyncio
import os
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import pytest

from examples.airline import Airline, Script, service_desk
from tests.kit import Process, S, on_entry, statuses, texts
from tests.models.mock import Call, MockProvider
from turnlog import Approve, Deny, Provide, StoreError
from turnlog.stores import MemoryStore


def tour(**env):
    command, root = [sys.executable, "-m", "examples.airline"], Path(__file__).parents[1]
    env = os.environ | {"TURNLOG_MODEL": ""} | env
    return subprocess.check_output(command, cwd=root, env=env, encoding="utf-8").splitlines()


@pytest.fixture
def airline():
    return Airline()


@pytest.fixture
def worker(airline):
    """Makes a desk that shares only the store and the airline with those before it."""
    shared = MemoryStore()

    def worker(fault=lambda batch: None, **options):
        return service_desk(Script(), airline, store=Process(shared, fault), **options)

    return worker


def test_the_tour_runs_with_no_key():
    lines, day = iter(tour()), date.today() + timedelta(weeks=3)
    for expected in [
        f"  (user is asked: Moving TL100 to {day} costs $50.00. Go ahead?)",
        f"flights: Done, for $50.00. TL100 leaves on {day}. Checked bags: 0.",
        f"billing: Done, for $35.00. TL100 leaves on {day}. Checked bags: 1.",
        "  (supervisor is asked: Cancel TL200, Oslo to Tokyo, and refund $810.00?)",
        "user: While we wait: which bookings do I have?",
        "  (supervisor says yes)",
        "billing: The refund for TL200 is on its way.",
        "billing: Has the refund for TL200 arrived?",
    ]:
        assert expected in lines  # in this order, since `in` uses the iterator up


def test_the_tour_runs_with_the_model_that_the_environment_names():
    with MockProvider(Call("transfer_to_flights", {}), default="Hello.") as provider:
        assert "flights: Hello." in tour(**provider.env, TURNLOG_MODEL="dashscope:qwen-plus")
    assert b"change_flight" in provider.requests[1].raw


async def test_a_refund_that_the_supervisor_denies_is_not_paid(worker, airline):
    await worker().run("Refund TL200", **S)
    for answer in Approve, Deny:
        async with worker() as desk:
            await desk.run(answer((await desk.pending("s"))[0].id), **S)
    assert (await texts(desk))[-1] == "The refund for TL200 was not confirmed."
    assert (airline.receipts, await desk.timers("s")) == ({}, [])


async def test_nobody_is_asked_about_a_booking_that_the_customer_lacks(worker):
    result = await worker().run("Refund TL999", **S)
    assert ("TL999 does not exist" in result.text, await worker().pending("s")) == (True, [])


@pytest.mark.parametrize("code", ["TL100", "TL200"])  # the second has no fee
async def test_a_change_that_is_declined_changes_nothing(worker, airline, code):
    [wait] = (await worker().run(f"Change {code}", **S)).pending
    result = await worker().run(Provide(wait.id, False), **S)
    assert (result.text, airline.receipts) == ("I have changed nothing.", {})


async def test_a_refund_that_a_crash_cut_off_is_followed_up(worker, airline):
    await worker().run("Refund TL200", **S)
    await worker().run(Approve((await worker().pending("s"))[0].id), **S)
    [wait] = await worker().pending("s")
    async with worker(on_entry("settled", "die_before"), lease_seconds=0.1) as dying:
        await dying.run(Approve(wait.id), **S)
    async with worker() as desk:
        while (await desk.latest_turn("s")).background:  # until the call's lease has run out
            await asyncio.sleep(0.05)
            await desk.recover()
    assert (len(airline.receipts), [t.key for t in await desk.timers("s")]) == (1, ["refund TL200"])


@pytest.mark.parametrize(
    ("at", "how", "status"), [("settled", "die_before", "ok"), ("started", "die_after", "error")]
)
async def test_a_payment_is_reconciled_after_a_crash(worker, airline, at, how, status):
    [wait] = (await worker().run("Add a bag", **S)).pending
    with pytest.raises(StoreError):
        await worker(on_entry(at, how)).run(Approve(wait.id), **S)
    await worker().recover()
    assert (await statuses(worker()))[-1] == ("add_bag", status)
    assert (len(airline.receipts), await worker().unresolved()) == (status == "ok", [])
